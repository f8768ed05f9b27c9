//! A whole mesh on loopback, with no root and no cluster.
//!
//! The plane and the proxies are the real ones, on real sockets. Only Kubernetes is replaced, by a
//! folder. The [`sandbox`] also carries the integration tests.

pub mod app;
pub mod sandbox;
mod shop;
mod tour;

pub use shop::{ADMIN, NEIGHBOUR, Shop, VIEWER};
pub use tour::{Exhibit, tour};
