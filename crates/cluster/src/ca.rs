//! The traits through which a plane and its admin reach the CA's Secret.

use std::collections::BTreeMap;

use borough_api::LoginError;
use borough_config::{Namespace, SecretName};
use serde_json::Value;

use crate::{error::ClusterError, model::Pod, store::Store};

/// The key of the CA's document in its Secret.
pub(crate) const CA_KEY: &str = "ca.json";
pub(crate) const COMMAND_PREFIX: &str = "order.";

/// The CA's Secret, as it was read. It has no `Debug`, for it holds keys.
#[derive(Clone, Default, PartialEq)]
pub struct CaSecret {
    /// `None` until a CA has been stored.
    pub ca: Option<Vec<u8>>,
    /// The admin's pending commands by their IDs, which sort by age.
    pub commands: BTreeMap<String, Vec<u8>>,
    pub resource_version: String,
}

/// A Secret's data, by key.
pub type SecretData = BTreeMap<String, Vec<u8>>;

#[async_trait::async_trait]
pub trait CaStore: Send + Sync + 'static {
    /// `None` if there is no such Secret.
    async fn read_ca(&self) -> Result<Option<CaSecret>, ClusterError>;

    /// Stores `ca` and removes the command `done` in one write. Returns false, and writes nothing,
    /// if the Secret has changed since it was `read`.
    async fn write_ca(
        &self,
        read: &CaSecret,
        ca: Option<&[u8]>,
        done: Option<&str>,
    ) -> Result<bool, ClusterError>;

    /// The copy of the CA's Secret, or `None` if there is no such Secret.
    async fn read_ca_copy(&self) -> Result<Option<CaSecret>, ClusterError>;

    /// Returns false, and writes nothing, if the copy has changed since it was `read`.
    async fn write_ca_copy(&self, read: &CaSecret, ca: &[u8]) -> Result<bool, ClusterError>;

    /// Reads another Secret of the plane's namespace.
    async fn read_secret(&self, name: &SecretName) -> Result<SecretData, ClusterError>;

    /// `None` while no report has been written.
    async fn read_report(&self) -> Result<Option<Vec<u8>>, ClusterError>;

    async fn write_report(&self, report: &[u8]) -> Result<(), ClusterError>;
}

/// What `borough ca` does, with the caller's own rights in the plane's namespace.
#[async_trait::async_trait]
pub trait CaAdmin: Send + Sync {
    /// Puts a command in the CA's Secret, without reading the Secret.
    async fn submit(&self, id: &str, command: &[u8]) -> Result<(), LoginError>;

    async fn read_store(&self, store: Store) -> Result<Option<Vec<u8>>, LoginError>;

    /// The stored CA, with its keys.
    async fn export(&self) -> Result<Option<Vec<u8>>, LoginError>;

    /// Creates the object. Returns false if one of that name exists, and leaves that as it is.
    async fn create(&self, object: &Value) -> Result<bool, LoginError>;

    /// Whether the plane is installed, and not scaled to zero.
    async fn is_meant_to_run(&self) -> Result<bool, LoginError>;

    async fn pods(&self, namespace: &Namespace) -> Result<Vec<Pod>, LoginError>;
}

impl CaSecret {
    /// The key under which the Secret holds a command.
    pub fn command_key(id: &str) -> String {
        format!("{COMMAND_PREFIX}{id}")
    }

    pub(crate) fn of(mut data: SecretData, resource_version: String) -> Self {
        let ca = data.remove(CA_KEY);
        let command = |(key, command): (String, _)| {
            Some((key.strip_prefix(COMMAND_PREFIX)?.to_owned(), command))
        };
        Self { ca, commands: data.into_iter().filter_map(command).collect(), resource_version }
    }
}
