//! The few fields of Kubernetes objects that a plane keeps. A change to any other field causes no
//! work.

mod candidates;
mod config_map;
mod convert;
mod convert_config_map;
mod followed;
mod footprint;
mod probes;
mod real_route;
mod rules;
mod shapes;

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
    net::IpAddr,
    sync::Arc,
};

use borough_api::v1::{CallRules, Fallback, Probe, Topology};
use borough_config::{AccountName, InjectRequest, Namespace, PeerName, PlaneRef, PodUid};

use tokio::sync::watch;

#[cfg(feature = "fuzz")]
pub use self::rules::fuzz as fuzz_annotations;
pub use self::{
    config_map::ConfigMap,
    real_route::{Condition, ParentConditions, RealRoute},
};
pub(crate) use self::{
    followed::{Followed, Observed, parse},
    footprint::Footprint,
    real_route::{GrpcRoute, HttpRoute},
    shapes::NAME_AND_VERSION,
};

/// Objects by name. `None` until they have been listed once.
pub type Listed<T> = Option<BTreeMap<String, Arc<T>>>;

/// One namespace, as last seen.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Snapshot {
    pub pods: Listed<Pod>,
    pub services: Listed<Service>,
    pub slices: Listed<Slice>,
    pub config_maps: Listed<ConfigMap>,
    /// Both are empty where the cluster lacks the kind, or the member has not granted the right.
    pub http_routes: Listed<RealRoute>,
    pub grpc_routes: Listed<RealRoute>,
    /// The workloads for auto-injection, by kind. Empty unless the plane may inject here.
    pub candidates: BTreeMap<&'static str, Listed<Candidate>>,
    /// The watches and other jobs that are failing now, each with its error.
    pub errors: BTreeMap<&'static str, String>,
    /// The kinds of which the namespace has too much, each with words that follow "NAMESPACE has".
    pub breaches: BTreeMap<&'static str, String>,
    /// The kinds that are empty here because of a breach, and not because there are none.
    pub withheld: BTreeSet<&'static str>,
}

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Account {
    pub namespace: Namespace,
    pub name: AccountName,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Pod {
    pub name: String,
    pub uid: PodUid,
    pub account: Account,
    pub workload: Workload,
    pub labels: BTreeMap<String, String>,
    pub address: Option<IpAddr>,
    /// The plane that the pod's proxy belongs to, if it has a proxy.
    pub plane: Option<PlaneRef>,
    /// The pod has succeeded or failed, and will not run again.
    pub finished: bool,
    /// The TCP ports that the app's containers declare, with their names.
    pub ports: Vec<(Option<String>, u16)>,
    pub probed_ports: BTreeSet<u16>,
    pub loopback_ports: BTreeSet<u16>,
    pub opaque_ports: BTreeSet<u16>,
    pub proxy_protocol_ports: BTreeSet<u16>,
    /// The second address of a dual-stack pod.
    pub other_address: Option<IpAddr>,
    /// The name of its node, once it is scheduled.
    pub node: Option<String>,
    pub node_addresses: Vec<IpAddr>,
    pub probes: Vec<Probe>,
    /// The pod declares a port that is not TCP.
    pub has_other_ports: bool,
    /// The pod shares its node's address.
    pub on_host_network: bool,
    /// The pod's proxy opens any port at which the app listens, declared or not.
    pub opens_any_port: bool,
    /// Every one of the app's containers has started, though it may have stopped since.
    pub has_started: bool,
    /// The pod has an address, is not known to be unready, and is not being deleted.
    pub is_ready: bool,
    pub is_terminating: bool,
    pub proxy_image: Option<String>,
    pub inject_request: Option<InjectRequest>,
    /// Set if the pod asks for the Workload API: the peers whose bundles it asks for too.
    pub workload_api: Option<BTreeSet<PeerName>>,
    /// The pod asks for more than one worker in its proxy.
    pub wants_workers: bool,
}

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct ObjectRef {
    pub api_version: &'static str,
    pub kind: &'static str,
    pub name: String,
    pub uid: String,
}

/// A workload that asks for auto-injection, or has had it.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Candidate {
    pub workload: ObjectRef,
    pub generation: i64,
}

/// What controls a pod. A pod with no controller is its own workload.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Workload {
    pub kind: Arc<str>,
    pub name: Arc<str>,
}

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Service {
    pub name: String,
    pub selector: BTreeMap<String, String>,
    /// The Service's TCP ports.
    pub ports: Vec<ServicePort>,
    pub has_other_ports: bool,
    pub headless: bool,
    pub opted_out: bool,
    pub sticky: bool,
    /// The peers to which the Service's owner agrees to export it.
    pub export_to: BTreeSet<PeerName>,
    pub addresses: Vec<IpAddr>,
    pub rules: Option<CallRules>,
    /// How many requests each of its pods takes at once.
    pub max_requests: Option<u32>,
    pub fallback: Option<Fallback>,
    /// The peers' namespaces that may send it the calls of their planes' other members.
    pub backend_for: Vec<(PeerName, Namespace)>,
    /// It has `internalTrafficPolicy: Local`.
    pub node_local: bool,
    /// A sentence for each of the Service's annotations that cannot be used.
    pub flaws: Vec<String>,
}

#[derive(Debug, Clone, PartialEq)]
pub struct ServicePort {
    /// Empty for the only port of a Service.
    pub name: String,
    pub port: u16,
    pub target: TargetPort,
}

#[derive(Debug, Clone, PartialEq)]
pub enum TargetPort {
    Number(u16),
    Name(String),
}

/// An EndpointSlice.
#[derive(Debug, Clone, PartialEq)]
pub struct Slice {
    pub service: String,
    /// The pods' own port, by the name of the Service's port.
    pub ports: BTreeMap<String, u16>,
    /// The endpoints that can take traffic.
    pub endpoints: Vec<SliceEndpoint>,
    /// The zone of each node that has one of its endpoints, whether that can take traffic or not.
    pub zones: BTreeMap<String, String>,
}

#[derive(Debug, Clone, PartialEq)]
pub struct SliceEndpoint {
    /// An EndpointSlice that someone wrote for a Service with no selector may name no pod.
    pub pod_uid: Option<PodUid>,
    /// `None` if the endpoint is a host name.
    pub address: Option<IpAddr>,
    /// False for a pod that is terminating and still serves.
    pub ready: bool,
    pub hostname: Option<String>,
    pub zone: Option<String>,
    /// Its node and its hints.
    pub topology: Topology,
}

impl Snapshot {
    /// Whether every kind has been listed.
    pub fn is_synced(&self) -> bool {
        self.pods.is_some()
            && self.services.is_some()
            && self.slices.is_some()
            && self.config_maps.is_some()
    }
}

impl Service {
    pub fn selects(&self, pod: &Pod) -> bool {
        !self.selector.is_empty()
            && self.selector.iter().all(|(key, value)| pod.labels.get(key) == Some(value))
    }
}

impl Pod {
    pub fn addresses(&self) -> impl Iterator<Item = IpAddr> {
        self.address.into_iter().chain(self.other_address)
    }

    pub fn to_ref(&self) -> ObjectRef {
        ObjectRef {
            api_version: "v1",
            kind: "Pod",
            name: self.name.clone(),
            uid: self.uid.to_string(),
        }
    }

    pub fn resolve(&self, target: &TargetPort) -> Option<u16> {
        match target {
            TargetPort::Number(port) => Some(*port),
            TargetPort::Name(name) => {
                let named =
                    self.ports.iter().find(|(port_name, _)| port_name.as_ref() == Some(name));
                named.map(|(_, port)| *port)
            }
        }
    }
}

impl Account {
    /// The groups that Kubernetes puts every ServiceAccount in.
    pub(crate) fn groups(&self) -> Vec<String> {
        vec![
            "system:serviceaccounts".to_owned(),
            format!("system:serviceaccounts:{}", self.namespace),
            "system:authenticated".to_owned(),
        ]
    }
}

/// The account's user name.
impl fmt::Display for Account {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "system:serviceaccount:{}:{}", self.namespace, self.name)
    }
}

/// Records or clears the failure of one job, and logs it unless it is the same as before.
pub fn set_error(snapshot: &watch::Sender<Snapshot>, what: &'static str, error: Option<String>) {
    snapshot.send_if_modified(|snapshot| match error {
        None => snapshot.errors.remove(what).is_some(),
        Some(error) if snapshot.errors.get(what) == Some(&error) => false,
        Some(error) => {
            tracing::warn!("{error}");
            snapshot.errors.insert(what, error);
            true
        }
    });
}
