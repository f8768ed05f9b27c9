//! The one narrow interface through which a plane sees Kubernetes, and its two implementations: a
//! real [`kubernetes`] cluster, and a [`folder`] of manifests. Each also has a
//! [`Login`](borough_api::Login) for callers.

mod budget;
mod ca;
mod copies;
mod error;
pub mod folder;
mod interface;
mod json_filter;
pub mod kubernetes;
mod ledger;
pub mod model;
pub mod objects;
mod signing_keys;
mod store;
pub mod tokens;

pub use self::{
    ca::{CaAdmin, CaSecret, CaStore, SecretData},
    copies::Copies,
    error::ClusterError,
    interface::{Agent, Cluster, Consent, Event, Lease, Review, Workloads},
    signing_keys::SigningKeys,
    store::{MemberStore, Store},
};
