//! The most that one manifest may ask of `inject`.

/// The size of a manifest, before injection and after.
pub const MAX_INPUT_BYTES: usize = 16 << 20;
/// How deep collections nest, through aliases too.
pub const MAX_DEPTH: usize = 128;
/// The number of keys and values that a manifest writes out.
pub const MAX_NODES: usize = 1_000_000;
/// The number of keys and values that a manifest's aliases repeat.
pub const MAX_ALIASED_NODES: usize = 100_000;
/// The text that a manifest's aliases repeat.
pub const MAX_ALIASED_BYTES: usize = 4 << 20;
/// The number of pod templates in a manifest.
pub const MAX_PODS: usize = 2_000;
