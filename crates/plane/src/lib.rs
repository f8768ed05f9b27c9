//! The control plane: a CA, and gRPC services over a view of its member namespaces.
//!
//! The modules are in layers, and each imports only from its own layer and those above it here:
//!
//! 1. Basics: `config`, `limits`, `error`, `retry`, `tasks`, `scheduler`, `lifecycle`,
//!    `agents`, `election`, `freshness`.
//! 2. Data: `documents`, `controller_status`, `state`, `directory`.
//! 3. Security: `attest`, `audit`, `access`, `ca`.
//! 4. Telemetry: `metrics`, `taps`, `ingest`, `gateway_reports`, `replication`.
//! 5. Controllers: `policies`, `egress`, `routes`, `rollouts`, `projects`, `claims`, `auto_inject`,
//!    `status`, `membership`, `federation`, `trust`, `copies`, `tracings`.
//! 6. Serving: `grpc`, `server`, `control` for proxies, gateways and planes, `user_api` and `connect`
//!    for people, and `queries` over the metrics for both.
//! 7. `run`, which makes all of them and starts them in order.

mod access;
mod agents;
mod attest;
mod audit;
mod auto_inject;
mod ca;
mod claims;
mod config;
mod connect;
mod control;
mod controller_status;
mod copies;
mod directory;
mod documents;
mod egress;
mod election;
mod error;
mod federation;
mod freshness;
mod gateway_reports;
mod grpc;
mod ingest;
mod lifecycle;
mod limits;
mod membership;
mod metrics;
mod policies;
mod projects;
mod queries;
mod replication;
mod retry;
mod rollouts;
mod routes;
mod run;
mod scheduler;
mod server;
mod state;
mod status;
mod taps;
mod tasks;
mod tracings;
mod trust;
mod user_api;

pub use self::{
    ca::CaError,
    config::Config,
    projects::ProjectGrants,
    run::{Listeners, PlaneError, available_cores, run, runtime},
    state::{StateError, documents_in_force},
};
