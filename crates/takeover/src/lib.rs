//! The launcher, and what it shares with the proxy.
//!
//! The launcher runs an app under a seccomp filter, and so sees the few system calls by which any
//! program listens and dials. It closes the app's listeners to the network, so that the proxy can
//! stand in front of them, hands the app's dials to the proxy, and shows the app the addresses that
//! it would have seen with no mesh.

pub mod callers;
pub mod channel;
pub mod egress;
#[cfg(target_os = "linux")]
pub mod launcher;
// build.rs compiles it. This shows it to clippy and rustfmt.
#[cfg(all(clippy, target_os = "linux"))]
mod library;
pub mod local;
pub mod lookups;
pub mod marks;
pub mod snapshot;
pub mod upstream_dns;

/// Starts the program that loads it anew, under the launcher. One file serves every C library.
pub const LIBRARY: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/library.so"));
