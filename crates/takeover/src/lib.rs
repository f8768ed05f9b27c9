//! Port takeover: an app's wildcard `bind` is moved to loopback, so that its proxy can listen for
//! Services at the same port, and hold the pod's address there.
//!
//! The preloaded library does it for dynamically linked programs, and the launcher for any. Both ask
//! the proxy first, and leave the call as it was if that does not agree.

#[cfg(target_os = "linux")]
pub mod launcher;
// build.rs compiles it. This shows it to clippy and rustfmt.
#[cfg(clippy)]
mod preload;
pub mod wire;

/// One file for glibc and musl alike.
pub const LIBRARY: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/library.so"));
