//! Where a CA is kept, as its plane and its admin see that.

use std::collections::BTreeMap;

use borough_api::LoginError;
use borough_config::{Namespace, SecretName};
use serde_json::Value;

use crate::{ClusterError, model::Pod};

/// In the CA's Secret.
pub(crate) const CA_KEY: &str = "ca.json";
pub(crate) const ORDER_PREFIX: &str = "order.";

/// The CA's Secret, as it was read. It has no `Debug`, for it holds keys.
#[derive(Clone, Default, PartialEq)]
pub struct CaSecret {
    /// `None` while it is empty.
    pub ca: Option<Vec<u8>>,
    /// By their IDs, which sort by age.
    pub orders: BTreeMap<String, Vec<u8>>,
    pub resource_version: String,
}

/// A Secret's data, by key.
pub type SecretData = BTreeMap<String, Vec<u8>>;

#[async_trait::async_trait]
pub trait CaStore: Send + Sync + 'static {
    /// `None` if there is no such Secret.
    async fn read_ca(&self) -> Result<Option<CaSecret>, ClusterError>;

    /// Stores `ca` and removes the order `done`, both or neither. False if the Secret has changed
    /// since it was `read`.
    async fn write_ca(
        &self,
        read: &CaSecret,
        ca: Option<&[u8]>,
        done: Option<&str>,
    ) -> Result<bool, ClusterError>;

    /// Another Secret of the plane's namespace.
    async fn read_secret(&self, name: &SecretName) -> Result<SecretData, ClusterError>;

    async fn write_report(&self, report: &[u8]) -> Result<(), ClusterError>;
}

/// What `borough ca` does, with the caller's own rights in the plane's namespace.
#[async_trait::async_trait]
pub trait CaAdmin: Send + Sync {
    /// Puts an order in the CA's Secret, and reads none of that.
    async fn submit(&self, id: &str, order: &[u8]) -> Result<(), LoginError>;

    async fn read_store(&self, store: crate::Store) -> Result<Option<Vec<u8>>, LoginError>;

    /// The stored CA, with its keys.
    async fn export(&self) -> Result<Option<Vec<u8>>, LoginError>;

    /// False if an object of that name is there, which stays as it is.
    async fn create(&self, object: &Value) -> Result<bool, LoginError>;

    /// Whether the plane is installed, and not scaled to zero.
    async fn is_meant_to_run(&self) -> Result<bool, LoginError>;

    async fn pods(&self, namespace: &Namespace) -> Result<Vec<Pod>, LoginError>;
}

impl CaSecret {
    pub(crate) fn of(mut data: SecretData, resource_version: String) -> Self {
        let ca = data.remove(CA_KEY);
        let order =
            |(key, order): (String, _)| Some((key.strip_prefix(ORDER_PREFIX)?.to_owned(), order));
        Self { ca, orders: data.into_iter().filter_map(order).collect(), resource_version }
    }
}
