//! The crate through its public API.

// Clippy's exception for tests does not reach the functions that they share.
#![allow(clippy::unwrap_used)]

mod anchors;
mod auto;
mod capture;
mod entrypoints;
mod fixtures;
mod gateway;
mod install;
mod layouts;
mod openapi;
mod preview;
mod properties;
mod qos;
mod refusals;
mod released;
mod sidecar;
mod skips;
mod updates;
mod workload_api;
mod writer;
