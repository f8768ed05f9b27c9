//! The one narrow interface through which a plane sees Kubernetes, and its two implementations: a
//! real [`kubernetes`] cluster, and a [`folder`] of manifests. Each also has a
//! [`Login`](borough_api::Login) for callers.

mod ca;
pub mod folder;
pub mod kubernetes;
pub mod model;
pub mod objects;
pub mod tokens;

use std::{sync::Arc, time::Duration};

use borough_api::Token;
use borough_config::{
    Namespace, ObjectUid, PlaneRef, Right, Role, TemplateName, TrustRecord, TrustRecordError,
};
use serde_json::Value;
use tokio::sync::watch;

pub use self::ca::{CaAdmin, CaSecret, CaStore, SecretData};
use self::{
    model::{Account, ObjectRef, Snapshot},
    objects::{Failure, Objects},
    tokens::SigningKeys,
};

const POLICIES_KEY: &str = "policies.json";

/// What a plane does as itself.
#[async_trait::async_trait]
pub trait Cluster: CaStore {
    /// The keys that sign ServiceAccount tokens.
    async fn signing_keys(&self) -> Result<SigningKeys, ClusterError>;

    /// Asks, with a caller's own token, whether that caller holds `right` in `namespace`.
    async fn review_token(
        &self,
        token: &Token,
        right: Right,
        namespace: &Namespace,
    ) -> Result<Review, ClusterError>;

    /// What the plane has stored, or `None` while that ConfigMap is empty.
    async fn read_store(&self, store: Store) -> Result<Option<Vec<u8>>, ClusterError>;

    async fn write_store(&self, store: Store, content: &[u8]) -> Result<(), ClusterError>;

    /// Writes [`Store::State`], unless it no longer holds what was `read`. False then.
    async fn swap_state(&self, read: Option<&[u8]>, content: &[u8]) -> Result<bool, ClusterError>;

    /// The Lease of the replica that writes. It is made, with no holder, if it is missing.
    async fn read_lease(&self) -> Result<Lease, ClusterError>;

    /// False if the Lease has changed since it was `read`.
    async fn write_lease(&self, read: &Lease, holder: Option<&str>) -> Result<bool, ClusterError>;

    /// How long a Lease counts when it is not renewed.
    fn lease_duration(&self) -> Duration;

    /// The control port of another plane of this cluster, as `HOST:PORT`.
    fn control_address(&self, plane: &PlaneRef) -> String;

    /// Making an agent sends no request.
    fn agent(&self, member: &Namespace) -> Result<Arc<dyn Agent>, ClusterError>;

    /// How often to ask whether a namespace consents.
    fn consent_interval(&self) -> Duration;
}

/// What a plane does in one member, with the rights that the member's owner gave it.
#[async_trait::async_trait]
pub trait Agent: Send + Sync + 'static {
    /// Asks whether the namespace consents, and if so renews the login that the other methods use.
    /// With `pinned`, a namespace of another UID gives no login. An error means that nobody knows.
    ///
    /// A namespace that has not let the plane log in gets no request.
    async fn log_in(&self, pinned: Option<&ObjectUid>) -> Result<Consent, ClusterError>;

    /// Keeps `snapshot` equal to the namespace, until it is dropped.
    async fn follow(&self, snapshot: &watch::Sender<Snapshot>);

    async fn read_trust(&self) -> Result<Result<TrustRecord, TrustRecordError>, ClusterError>;

    async fn publish_trust(&self, record: &TrustRecord) -> Result<(), ClusterError>;

    /// What the plane has stored of this member's Policies. `None` if that ConfigMap is empty or gone.
    async fn read_policies(&self) -> Result<Option<String>, ClusterError>;

    async fn write_policies(&self, text: &str) -> Result<(), ClusterError>;

    /// Whether `account` holds `right` in this member.
    async fn review_account(&self, account: &Account, right: Right) -> Result<bool, ClusterError>;

    async fn record_event(&self, about: &ObjectRef, event: &Event) -> Result<(), ClusterError>;

    /// `None` unless the member lets the plane change its workloads.
    async fn workloads(&self) -> Result<Option<Arc<dyn Workloads>>, ClusterError>;

    /// The member's objects, with the agent's rights. `None` where nothing can be written.
    fn objects(&self) -> Option<Arc<dyn Objects>>;

    /// The same with the rights of a Template's account, for some minutes.
    async fn objects_as(&self, template: &TemplateName) -> Result<Arc<dyn Objects>, Failure>;
}

/// A member's Deployments, StatefulSets, DaemonSets and CronJobs.
#[async_trait::async_trait]
pub trait Workloads: Send + Sync + 'static {
    /// Keeps [`Snapshot::candidates`] equal to the namespace, until it is dropped.
    async fn follow(&self, snapshot: &watch::Sender<Snapshot>);

    /// The whole object, with the fields that this release does not know.
    async fn read(&self, workload: &ObjectRef) -> Result<Value, ClusterError>;

    /// What the API server has stored, or `None` if the workload has changed since it was read.
    async fn replace(
        &self,
        workload: &ObjectRef,
        object: &Value,
    ) -> Result<Option<Value>, ClusterError>;
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Lease {
    pub holder: Option<String>,
    /// Changes with each renewal.
    pub version: String,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Consent {
    /// By the namespace with this UID.
    Given(ObjectUid),
    /// What is missing, for people.
    Withheld(&'static str),
    /// By a namespace other than the one that was pinned.
    OfAnother,
}

/// A ConfigMap of the plane's own, which its install makes empty.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Store {
    /// Text.
    State,
    /// Bytes.
    Imports,
    /// Text.
    CaReport,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Event {
    pub is_warning: bool,
    pub reason: String,
    pub message: String,
}

impl Consent {
    const NOT_ENROLLED: Self = Self::Withheld("it has not enrolled");
    const NO_ACCOUNT: Self = Self::Withheld("it lacks the agent's ServiceAccount");
    const NO_ROLE: Self = Self::Withheld("its agent lacks its Role");
    const TERMINATING: Self = Self::Withheld("it is being deleted");

    fn of(uid: ObjectUid, pinned: Option<&ObjectUid>) -> Self {
        if pinned.is_some_and(|pinned| *pinned != uid) { Self::OfAnother } else { Self::Given(uid) }
    }
}

impl Store {
    pub fn role(self) -> Role {
        match self {
            Self::State => Role::State,
            Self::Imports => Role::Imports,
            Self::CaReport => Role::Ca,
        }
    }

    fn key(self) -> &'static str {
        match self {
            Self::State => "state.json",
            Self::Imports => "imports.pb",
            Self::CaReport => "status.json",
        }
    }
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
    pub fn new(action: impl Into<String>, cause: impl ToString) -> Self {
        Self { action: action.into(), cause: cause.to_string() }
    }
}
