//! The dashboard in real Chromium, against real planes and proxies on loopback. It needs
//! `chromium` and `chromedriver` on the path: `cargo test --workspace --test browser`.
#![allow(clippy::unwrap_used)]

mod access;
mod chromium;
mod fleet;
mod pages;
mod policy;
mod tap;
mod town;
