//! The parts that pages are made of. maud escapes every value that goes into them.

pub mod chart;
pub mod icons;
pub mod names;
pub mod parts;
pub mod shell;
