//! The data plane: a sidecar that carries its pod's calls over mutual TLS, and counts them.
//!
//! A call goes from `capture` or `takeover` through `outbound` and a `tunnel` to the other pod's
//! `inbound`. At both ends `relay` finds the protocol, and each HTTP request goes through `pipeline`.
//! `control` talks to the plane, and nothing on the data path waits for it. `docs/architecture.md` has
//! a map of the modules. [`gateway`] is a program of its own, which shares the tunnel.

mod admission;
mod app_port;
mod authz;
mod balance;
mod capture;
mod client_id;
mod config;
pub mod connect;
mod control;
mod egress;
mod enforce;
mod files;
pub mod gateway;
mod http1;
mod http2;
mod inbound;
mod io;
mod kernel;
mod memory;
mod metrics;
mod outbound;
mod pipeline;
mod ports;
mod readiness;
mod relay;
mod routing;
mod run;
mod span_export;
mod takeover;
mod tcp;
mod trace;
mod tunnel;
mod upstream;
mod view;
mod workers;
mod workload_api;

pub use self::{
    config::Config,
    kernel::nftables::redirect,
    memory::Memory,
    metrics::AccessLog,
    run::run,
    workers::{Work, Workers},
};

#[cfg(feature = "fuzz")]
pub mod fuzz {
    pub use crate::trace::fuzz_traceparent as traceparent;
    pub use crate::{
        capture::fuzz::{dns_answer, pod_files},
        gateway::fuzz::gateway,
        relay::fuzz::http,
        tunnel::fuzz::tunnel,
        workload_api::fuzz::workload_api_request,
    };
}
