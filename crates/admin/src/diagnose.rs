//! The support bundle of `borough diagnose`: what goes into it, and what is kept out.

mod bundle;
mod collect;
mod redact;

pub use self::{bundle::Bundle, collect::add_cluster};
