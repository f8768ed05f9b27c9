//! The traits through which a plane uses Kubernetes.

use std::{sync::Arc, time::Duration};

use borough_api::Token;
use borough_config::{
    Namespace, ObjectUid, PlaneRef, Right, TemplateName, TrustRecord, TrustRecordError,
};
use serde_json::Value;
use tokio::sync::watch;

use crate::{
    ca::CaStore,
    copies::Copies,
    error::ClusterError,
    model::{Account, ObjectRef, RealRoute, Snapshot},
    objects::{Failure, Objects},
    signing_keys::SigningKeys,
    store::{MemberStore, Store},
};

/// The requests that a plane makes as its own ServiceAccount.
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

    /// Writes [`Store::State`]. Returns false, and writes nothing, if it no longer holds what was
    /// `read`.
    async fn swap_state(&self, read: Option<&[u8]>, content: &[u8]) -> Result<bool, ClusterError>;

    /// The stored metrics, or `None` while their Secret is empty.
    async fn read_metrics(&self) -> Result<Option<Vec<u8>>, ClusterError>;

    /// Returns false, and writes nothing, if the Secret no longer holds what was `read`.
    async fn swap_metrics(&self, read: Option<&[u8]>, content: &[u8])
    -> Result<bool, ClusterError>;

    /// The Lease of the replica that writes. It is made, with no holder, if it is missing.
    async fn read_lease(&self) -> Result<Lease, ClusterError>;

    /// Sets the Lease's holder. Returns false, and writes nothing, if the Lease has changed since
    /// it was `read`.
    async fn write_lease(&self, read: &Lease, holder: Option<&str>) -> Result<bool, ClusterError>;

    /// How long a Lease is valid without a renewal.
    fn lease_duration(&self) -> Duration;

    /// The control port of another plane of this cluster, as `HOST:PORT`.
    fn control_address(&self, plane: &PlaneRef) -> String;

    /// Makes the client for one member. That alone sends no request.
    fn agent(&self, member: &Namespace) -> Result<Arc<dyn Agent>, ClusterError>;

    /// A namespace's objects, with the rights of the plane's own account. `None` where nothing can be
    /// written.
    fn objects_in(&self, namespace: &Namespace) -> Option<Arc<dyn Objects>>;

    /// How often to ask whether a namespace consents.
    fn consent_interval(&self) -> Duration;

    /// `None` where there is no install whose deletion could take the plane's ConfigMaps with it.
    fn copies(&self) -> Option<&dyn Copies> {
        None
    }
}

/// What a plane does in one member, with the rights that the member's owner gave it.
#[async_trait::async_trait]
pub trait Agent: Send + Sync + 'static {
    /// Asks whether the namespace consents, and if so renews the login that the other methods use.
    /// With `pinned`, a namespace of another UID gives no login. An error means that the answer is
    /// unknown, as it is when an API server that is still starting refuses a pinned namespace.
    ///
    /// A namespace that has not let the plane log in gets no request.
    async fn log_in(&self, pinned: Option<&ObjectUid>) -> Result<Consent, ClusterError>;

    /// Keeps `snapshot` up to date with the namespace, until the future is dropped.
    async fn follow(&self, snapshot: &watch::Sender<Snapshot>);

    async fn read_trust(&self) -> Result<Result<TrustRecord, TrustRecordError>, ClusterError>;

    async fn publish_trust(&self, record: &TrustRecord) -> Result<(), ClusterError>;

    /// What the plane has stored in this member. `None` if that key or its ConfigMap is missing.
    async fn read_stored(&self, store: MemberStore) -> Result<Option<String>, ClusterError>;

    /// Returns false, and writes nothing, if that key no longer holds what was `read`. A change to
    /// another key is no obstacle.
    async fn swap_stored(
        &self,
        store: MemberStore,
        read: Option<&[u8]>,
        text: &str,
    ) -> Result<bool, ClusterError>;

    /// Replaces `status.parents`. It writes nothing if the route has changed since it was seen, as
    /// the watch then brings the new version.
    async fn write_route_status(
        &self,
        route: &RealRoute,
        parents: &[Value],
    ) -> Result<(), ClusterError>;

    /// Whether `account` holds `right` in this member.
    async fn review_account(&self, account: &Account, right: Right) -> Result<bool, ClusterError>;

    async fn record_event(&self, about: &ObjectRef, event: &Event) -> Result<(), ClusterError>;

    /// `None` unless the member lets the plane change its workloads.
    async fn workloads(&self) -> Result<Option<Arc<dyn Workloads>>, ClusterError>;

    /// The member's objects, with the agent's rights. `None` where nothing can be written.
    fn objects(&self) -> Option<Arc<dyn Objects>>;

    /// The member's objects, with the rights of a Template's account. The login lasts some minutes.
    async fn objects_as(&self, template: &TemplateName) -> Result<Arc<dyn Objects>, Failure>;
}

/// A member's Deployments, StatefulSets, DaemonSets and CronJobs.
#[async_trait::async_trait]
pub trait Workloads: Send + Sync + 'static {
    /// Keeps [`Snapshot::candidates`] up to date with the namespace, until the future is dropped.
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
    /// The resource version, which changes with each renewal.
    pub version: String,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Consent {
    /// The namespace with this UID consents.
    Given(ObjectUid),
    /// The namespace does not consent. The text tells a person what is missing.
    Withheld(&'static str),
    /// A namespace of this name consents, but it is not the one that was pinned.
    OfAnother,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Event {
    pub is_warning: bool,
    pub reason: String,
    pub message: String,
}

impl Consent {
    pub(crate) const NOT_ENROLLED: Self = Self::Withheld("it has not enrolled");
    pub(crate) const NO_ACCOUNT: Self = Self::Withheld("it lacks the agent's ServiceAccount");
    pub(crate) const NO_ROLE: Self = Self::Withheld("its agent lacks its Role");
    pub(crate) const TERMINATING: Self = Self::Withheld("it is being deleted");

    pub(crate) fn of(uid: ObjectUid, pinned: Option<&ObjectUid>) -> Self {
        if pinned.is_some_and(|pinned| *pinned != uid) { Self::OfAnother } else { Self::Given(uid) }
    }
}

/// What Kubernetes says of a forwarded token.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Review {
    Unauthenticated,
    Known { user: String, allowed: bool },
}
