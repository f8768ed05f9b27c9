//! Borough's gRPC API: the generated types, what both of its ends compute from them, and a
//! [`Client`] for stat and tap.

mod answers;
pub mod batch;
pub mod catalog;
pub mod channel;
mod client;
pub mod codec;
pub mod connect;
pub mod coverage;
pub mod fleet;
pub mod gateway;
pub mod grpc_method;
pub mod handshake_limiter;
pub mod hops;
pub mod hosts;
pub mod keyed_semaphore;
pub mod latency;
pub mod listen;
mod login;
pub mod peer_access;
pub mod policy;
pub mod probes;
pub mod quota;
pub mod refusals;
pub mod release;
pub mod resource;
pub mod routes;
pub mod statuses;
mod survey;
pub mod text;
mod token;
pub mod units;

pub use client::{Client, ClientError, Connector, Heard, LastingTap, Tap};
pub use login::{Login, LoginError};
pub use survey::Survey;
pub use token::Token;

/// The package `borough.v1`.
#[allow(clippy::large_enum_variant, clippy::doc_lazy_continuation)]
pub mod v1 {
    tonic::include_proto!("borough.v1");

    /// The files of the services on the plane's `api` port, as a `FileDescriptorSet`.
    pub const API_DESCRIPTORS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/api.pb"));
}

/// The messages of the SPIFFE Workload API, which has no package.
pub mod spiffe {
    tonic::include_proto!("_");
}
