//! Real planes, proxies and the CLI on loopback, with a folder for a cluster. Needs no root.
#![allow(clippy::unwrap_used)]

mod capture;
mod cli;
mod control;
mod floods;
mod http2;
mod mesh;
mod renewal;
mod tcp;
mod telemetry;
mod tunnel;
