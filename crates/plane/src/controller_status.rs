//! What the controllers have observed. Each writes its own part, and `status` and the user API
//! report it. None of it is stored, and none of it is sent to a proxy.

mod claims;
mod exposure;
mod gateways;
mod rollouts;
mod span_exports;
mod unseen_dials;

use std::collections::{BTreeMap, BTreeSet};

use borough_api::v1::{GatewayFault, Readiness, TracingReport};
use borough_config::{Capabilities, Namespace, PeerName, PodUid, ProjectName, document::Kind};
use borough_pki::{Fingerprint, ca::TrustAck};
use tokio::sync::watch;

pub(crate) use self::{
    claims::{ClaimOutcome, NotReady, NotReadyKind, ProviderStatus, TemplateStatus},
    exposure::Exposure,
    gateways::{GatewayStatus, GatewayStatuses},
    rollouts::RolloutReport,
    unseen_dials::UnseenDials,
};
use crate::documents::AdmissionResult;

pub(crate) type SharedStatus = watch::Sender<ControllerStatus>;

#[derive(Debug, Default)]
pub(crate) struct ControllerStatus {
    /// Whether each Member, Federation and Project was accepted.
    pub(crate) admissions: BTreeMap<Kind, Vec<AdmissionResult>>,
    pub(crate) offers: BTreeMap<Namespace, OfferState>,
    pub(crate) peers: BTreeMap<PeerName, PeerStatus>,
    pub(crate) gateways: GatewayStatuses,
    /// The other replicas by the names of their pods, each with the error of its connection.
    pub(crate) replicas: BTreeMap<String, Option<String>>,
    /// Has an entry for each member that consents to auto-injection.
    pub(crate) injections: BTreeMap<Namespace, InjectionProblems>,
    pub(crate) projects: ProjectsStatus,
    /// Has an entry for each member whose Templates have been read.
    pub(crate) providers: BTreeMap<Namespace, ProviderStatus>,
    pub(crate) rollouts: BTreeMap<Namespace, Vec<RolloutReport>>,
    pub(crate) exposures: BTreeMap<PodUid, Exposure>,
    pub(crate) unseen_dials: BTreeMap<PodUid, UnseenDials>,
    /// Has an entry for each proxy that adds spans to traces.
    pub(crate) span_exports: BTreeMap<PodUid, TracingReport>,
    /// The capabilities of each proxy that lacks some of this release's.
    pub(crate) older_proxies: BTreeMap<PodUid, Capabilities>,
    /// Why the plane's state cannot be read or stored.
    pub(crate) state_error: Option<String>,
    /// Why the plane's metrics cannot be stored.
    pub(crate) metrics_error: Option<String>,
    /// Why the copy of the CA is not up to date.
    pub(crate) ca_copy_error: Option<String>,
    /// Why the copy of one of the plane's ConfigMaps is not.
    pub(crate) copy_error: Option<String>,
}

/// Why each workload that asks for a proxy has none, by `KIND/NAME`.
pub(crate) type InjectionProblems = BTreeMap<String, String>;

#[derive(Debug, Clone, PartialEq)]
pub(crate) enum OfferState {
    /// Kubernetes has not answered, or its answer could not be stored.
    Unknown(String),
    /// The namespace has not consented, for this reason.
    Waiting(&'static str),
    Member,
    /// The namespace has withdrawn its consent since the plane last started.
    Left,
    /// The namespace of this name is not the one that the offer is pinned to.
    Replaced,
}

/// The state of the stream on which a peer's plane is followed.
#[derive(Debug, Clone, Default, PartialEq)]
pub(crate) struct PeerStatus {
    /// `None` while the stream is up.
    pub(crate) failure: Option<String>,
    /// Where the failure was, if it was on the way through the gateways.
    pub(crate) fault: Option<GatewayFault>,
    /// The ready replicas of the peer's gateway.
    pub(crate) gateway_replicas: Vec<PodUid>,
    /// Those of our namespaces that the peer's Federation lists.
    pub(crate) accepted: Vec<Namespace>,
    /// The sequence number of the roots that the peer last sent.
    pub(crate) sequence: u64,
    /// Those of our roots that the peer has acknowledged.
    pub(crate) held_roots: BTreeSet<Fingerprint>,
    /// Whether a sibling is ready for workloads to move. Other peers do not say.
    pub(crate) readiness: Option<Readiness>,
}

#[derive(Debug, Default)]
pub(crate) struct ProjectsStatus {
    pub(crate) admitted: BTreeMap<ProjectName, ProjectNamespaces>,
    /// Has an entry for each member that is in a Project, once its consent has been read.
    pub(crate) members: BTreeMap<Namespace, ProjectMemberStatus>,
    /// Why a Project's bindings in the plane's own namespace are not as they should be.
    pub(crate) home_problems: BTreeMap<ProjectName, String>,
}

#[derive(Debug, Clone, Default, PartialEq)]
pub(crate) struct ProjectNamespaces {
    pub(crate) namespaces: BTreeSet<Namespace>,
    /// The keys of the Project's roster that offer nothing, each with the reason.
    pub(crate) refused: BTreeMap<String, String>,
}

#[derive(Debug, Clone, Default, PartialEq)]
pub(crate) struct ProjectMemberStatus {
    pub(crate) consent: Option<ProjectConsent>,
    /// Why the member's bindings are not as they should be.
    pub(crate) problem: Option<String>,
}

#[derive(Debug, Clone, PartialEq)]
pub(crate) struct ProjectConsent {
    pub(crate) project: ProjectName,
    pub(crate) accepts_act_as_owner: bool,
}

impl ControllerStatus {
    /// Returns whether that changed anything.
    pub(crate) fn set_capabilities(&mut self, pod: &PodUid, capabilities: Capabilities) -> bool {
        if capabilities == Capabilities::all() {
            return self.older_proxies.remove(pod).is_some();
        }
        self.older_proxies.insert(pod.clone(), capabilities) != Some(capabilities)
    }

    pub(crate) fn ack_of_gateway(&self, pod: &PodUid) -> Option<TrustAck> {
        self.gateways.get(pod)?.ack()
    }

    /// A proxy that has not connected yet is taken to be of this release.
    pub(crate) fn capabilities_of(&self, pod: &PodUid) -> Capabilities {
        self.older_proxies.get(pod).copied().unwrap_or_else(Capabilities::all)
    }
}

impl PeerStatus {
    pub(crate) fn connecting() -> Self {
        Self { failure: Some("it has not answered yet".to_owned()), ..Self::default() }
    }
}
