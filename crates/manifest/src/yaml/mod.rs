//! YAML text.

pub(crate) mod emit;
