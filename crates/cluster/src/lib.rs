//! The one narrow interface through which a plane sees Kubernetes, and its two implementations: a
//! real [`kubernetes`] cluster, and a [`folder`] of manifests. Each also has a
//! [`Login`](borough_api::Login) for callers.

pub mod folder;
pub mod kubernetes;
pub mod model;
pub mod tokens;

use std::sync::Arc;

use borough_api::Token;
use borough_config::{Namespace, Right, TrustRecord, TrustRecordError};
use tokio::sync::watch;

use self::{
    model::{Account, Snapshot},
    tokens::SigningKeys,
};

/// What a plane does as itself.
#[async_trait::async_trait]
pub trait Cluster: Send + Sync + 'static {
    /// The keys that sign ServiceAccount tokens.
    async fn signing_keys(&self) -> Result<SigningKeys, ClusterError>;

    /// The stored CA, or `None` while the plane's Secret is empty.
    async fn read_ca(&self) -> Result<Option<Vec<u8>>, ClusterError>;

    /// Stores `candidate` unless a CA is there by now, and returns whichever is stored.
    async fn initialize_ca(&self, candidate: Vec<u8>) -> Result<Vec<u8>, ClusterError>;

    /// Asks, with a caller's own token, whether that caller holds `right` in `namespace`.
    async fn review_token(
        &self,
        token: &Token,
        right: Right,
        namespace: &Namespace,
    ) -> Result<Review, ClusterError>;

    fn agent(&self, member: &Namespace) -> Result<Arc<dyn Agent>, ClusterError>;
}

/// What a plane does in one member, with the rights that the member's owner gave it.
#[async_trait::async_trait]
pub trait Agent: Send + Sync + 'static {
    /// Keeps `snapshot` equal to the namespace, until it is dropped.
    async fn follow(&self, snapshot: &watch::Sender<Snapshot>);

    async fn read_trust(&self) -> Result<Result<TrustRecord, TrustRecordError>, ClusterError>;

    async fn publish_trust(&self, record: &TrustRecord) -> Result<(), ClusterError>;

    /// Whether `account` holds `right` in this member.
    async fn review_account(&self, account: &Account, right: Right) -> Result<bool, ClusterError>;
}

/// What Kubernetes says of a forwarded token.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Review {
    Unauthenticated,
    Known { user: String, allowed: bool },
}

#[derive(Debug, Clone, thiserror::Error)]
#[error("cannot {action}: {cause}")]
pub struct ClusterError {
    action: String,
    cause: String,
}

impl ClusterError {
    pub(crate) fn new(action: impl Into<String>, cause: impl ToString) -> Self {
        Self { action: action.into(), cause: cause.to_string() }
    }
}
