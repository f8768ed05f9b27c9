//! The demo's app, which knows nothing of the mesh: three small servers and their clients.

mod clients;
mod servers;

pub use self::{
    clients::{Grpc, get, greet},
    servers::{serve_greeter, serve_grpc, serve_http},
};

/// The path at which the HTTP server fails.
pub const FAILING_PATH: &str = "/checkout";
const GREETING: &str = "ready\n";
