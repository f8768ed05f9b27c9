//! One end of a call.

mod replicated;

use std::net::IpAddr;

use borough_api::{
    hosts::HostLabel,
    v1::{self, Direction, Resource, SeriesKey},
};
use borough_cluster::model::Workload;
use borough_config::{Namespace, PodUid, ServiceKey, ServiceName, connect::SESSION_KIND};
use borough_pki::{Principal, SpiffeId};

use crate::directory::{Directory, PodEntry};

/// The client or the server of a call. Any part can be unknown: the pod may be gone, or the call
/// may have found no endpoint.
#[derive(Debug, Clone, Default, PartialEq, Eq, Hash)]
pub(crate) struct CallEnd {
    pub(crate) namespace: Option<Namespace>,
    pub(crate) workload: Option<Workload>,
    pub(crate) pod: Option<(PodUid, String)>,
    /// The identity that this end proved. `None` for plaintext.
    pub(crate) identity: Option<SpiffeId>,
    /// Set for a pod of another namespace or plane. Then `workload` and `pod` are `None`. It is set for
    /// a session of `borough connect` too, whose `workload` marks it as one.
    pub(crate) foreign: Option<ForeignPod>,
    /// Set for plaintext with no pod of a member at this end.
    pub(crate) plaintext: Option<PlaintextEnd>,
}

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub(crate) enum PlaintextEnd {
    /// A caller from outside the members. Its address serves only to keep series apart.
    Outside(Option<IpAddr>),
    /// A Service that was called at its cluster address, so that the pod is not known.
    Service(Namespace, String),
    /// A server outside the mesh. The app may well speak TLS to it.
    Host(HostLabel),
}

/// A pod that is shown by its identity only. Its name and workload are for those who may read its
/// own namespace.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub(crate) struct ForeignPod {
    /// The name of the pod's Federation, or its trust domain if that Federation has been deleted.
    pub(crate) peer: Option<String>,
    /// Keeps the series of different pods apart, because each series has its own gauge of open
    /// connections.
    pod_uid: Option<PodUid>,
}

impl CallEnd {
    /// The end that observed a call to or from `peer`.
    pub(crate) fn observer(entry: &PodEntry, peer: &Self) -> Self {
        Self::of_pod(entry, entry.identity.clone()).towards(peer)
    }

    /// This end in a call with `peer`. If that was in plaintext, this end proved no identity either.
    pub(crate) fn towards(self, peer: &Self) -> Self {
        Self { identity: peer.identity.as_ref().and(self.identity), ..self }
    }

    /// A Service in place of a pod, which is not known.
    pub(crate) fn of_service(key: &str) -> Self {
        Self { plaintext: PlaintextEnd::service(key), ..Self::default() }
    }

    pub(crate) fn of_host(host: HostLabel) -> Self {
        Self { plaintext: Some(PlaintextEnd::Host(host)), ..Self::default() }
    }

    pub(crate) fn of_pod(entry: &PodEntry, identity: Option<SpiffeId>) -> Self {
        Self {
            namespace: Some(entry.pod.account.namespace.clone()),
            workload: Some(entry.pod.workload.clone()),
            pod: Some((entry.pod.uid.clone(), entry.pod.name.clone())),
            identity,
            foreign: None,
            plaintext: None,
        }
    }

    /// The far end, as a proxy in `here` reported it.
    pub(crate) fn peer(key: &SeriesKey, here: &Namespace, directory: &Directory) -> Self {
        let identity = key.peer_spiffe_id.parse::<SpiffeId>().ok();
        let pod_uid = key.peer_pod_uid.parse::<PodUid>().ok();
        let domain = identity.as_ref().map(|id| &id.trust_domain).filter(|domain| {
            **domain != directory.trust_domain
                && directory.siblings().all(|sibling| sibling != *domain)
        });
        let peer = domain.map(|domain| {
            directory.peer_of(domain).map_or(domain.as_str(), |(name, ..)| name.as_str()).to_owned()
        });
        if let Some(id) = &identity
            && pod_uid.as_ref().is_some_and(PodUid::is_connect_session)
        {
            return Self::of_session(id, ForeignPod { peer, pod_uid });
        }
        // A peer's pod is never looked up, because a peer's CA can put the UID of one of our pods
        // in a certificate.
        let entry = pod_uid.as_ref().filter(|_| peer.is_none()).and_then(|uid| {
            match identity.as_ref().and_then(SpiffeId::namespace) {
                Some(namespace) => directory.pod_in(namespace, uid),
                None => directory.pod(uid),
            }
        });
        let address = key.peer_address.parse().ok().filter(|_| identity.is_none());
        let entry = entry.or_else(|| directory.pod_at(address?));
        let pod_uid = pod_uid.or_else(|| Some(entry?.pod.uid.clone()));
        let pod_uid = shared(pod_uid, entry.map(|entry| &entry.pod.uid));
        let identity = shared(identity, entry.and_then(|entry| entry.identity.as_ref()));
        if identity.is_none() && pod_uid.is_none() {
            return Self { plaintext: PlaintextEnd::of(key, address), ..Self::default() };
        }
        let namespace = identity
            .as_ref()
            .and_then(SpiffeId::namespace)
            .or(entry.map(|entry| &entry.pod.account.namespace))
            .cloned();
        let is_foreign =
            peer.is_some() || namespace.as_ref().is_some_and(|namespace| namespace != here);
        match entry.filter(|entry| !is_foreign && entry.pod.account.namespace == *here) {
            Some(entry) => Self::of_pod(entry, identity),
            None => Self {
                namespace,
                identity,
                foreign: is_foreign.then_some(ForeignPod { peer, pod_uid }),
                ..Self::default()
            },
        }
    }

    fn of_session(id: &SpiffeId, foreign: ForeignPod) -> Self {
        let end = Self {
            namespace: id.namespace().cloned(),
            identity: Some(id.clone()),
            foreign: Some(foreign),
            ..Self::default()
        };
        let session = |name: &str| Workload { kind: SESSION_KIND.into(), name: name.into() };
        Self { workload: end.account().map(session), ..end }
    }

    pub(crate) fn account(&self) -> Option<&str> {
        match &self.identity.as_ref()?.principal {
            Principal::Workload { account, .. } => Some(account.as_str()),
            Principal::Plane | Principal::Gateway => None,
        }
    }

    pub(crate) fn host(&self) -> Option<&HostLabel> {
        match &self.plaintext {
            Some(PlaintextEnd::Host(host)) => Some(host),
            _ => None,
        }
    }

    pub(crate) fn peer_name(&self) -> Option<&str> {
        self.foreign.as_ref()?.peer.as_deref()
    }

    /// Where the directory would have this end's pod. A peer's pod is never there, whatever its UID.
    pub(crate) fn member_pod(&self) -> Option<(&Namespace, &PodUid)> {
        let uid = match &self.foreign {
            Some(ForeignPod { peer: Some(_), .. }) => return None,
            Some(ForeignPod { pod_uid, .. }) => pod_uid.as_ref()?,
            None => &self.pod.as_ref()?.0,
        };
        Some((self.namespace.as_ref()?, uid))
    }

    pub(crate) fn pod_is_gone(&self, directory: &Directory) -> bool {
        let pod = self.pod.as_ref().zip(self.namespace.as_ref());
        pod.is_some_and(|((uid, _), namespace)| directory.pod_in(namespace, uid).is_none())
    }

    pub(crate) fn is_one_foreign_pod(&self) -> bool {
        self.foreign.as_ref().is_some_and(|foreign| foreign.pod_uid.is_some())
    }

    /// This end as it is shown once its pod has been deleted.
    pub(crate) fn without_pod(self) -> Self {
        Self {
            pod: None,
            workload: self.workload.filter(|workload| &*workload.kind != "Pod"),
            foreign: self.foreign.map(|foreign| ForeignPod { pod_uid: None, ..foreign }),
            ..self
        }
    }

    pub(crate) fn pod_resource(&self) -> Option<Resource> {
        self.foreign_resource().or_else(|| self.resource("Pod", &self.pod.as_ref()?.1))
    }

    pub(crate) fn workload_resource(&self) -> Option<Resource> {
        let workload = self.workload.as_ref();
        self.foreign_resource()
            .or_else(|| workload.and_then(|workload| self.resource(&workload.kind, &workload.name)))
    }

    pub(crate) fn spiffe_id(&self) -> String {
        self.identity.as_ref().map(SpiffeId::to_string).unwrap_or_default()
    }

    pub(crate) fn to_message(&self) -> v1::Party {
        v1::Party {
            pod: self.pod.as_ref().map(|(_, name)| name.clone()).unwrap_or_default(),
            workload: self.workload_resource(),
            spiffe_id: self.spiffe_id(),
        }
    }

    fn foreign_resource(&self) -> Option<Resource> {
        let Some(namespace) = self.foreign.as_ref().and(self.namespace.as_ref()) else {
            return self.plaintext_resource();
        };
        match self.account() {
            Some(account) if self.workload.is_some() => self.resource(SESSION_KIND, account),
            Some(account) => self.resource("ServiceAccount", account),
            None => self.resource("Namespace", namespace.as_str()),
        }
    }

    fn plaintext_resource(&self) -> Option<Resource> {
        let (kind, namespace, name) = match self.plaintext.clone()? {
            PlaintextEnd::Outside(_) => ("Outside", String::new(), String::new()),
            PlaintextEnd::Service(namespace, name) => ("Service", namespace.to_string(), name),
            PlaintextEnd::Host(host) => return Some(host.to_resource()),
        };
        Some(Resource { kind: kind.into(), namespace, name, peer: String::new() })
    }

    fn resource(&self, kind: &str, name: &str) -> Option<Resource> {
        Some(Resource {
            kind: kind.into(),
            namespace: self.namespace.as_ref()?.to_string(),
            name: name.into(),
            peer: self.peer_name().unwrap_or_default().to_owned(),
        })
    }
}

impl PlaintextEnd {
    /// Returns `None` for an inbound socket that bypassed the proxy, because its unknown caller may
    /// well be the kubelet's probe.
    fn of(key: &SeriesKey, address: Option<IpAddr>) -> Option<Self> {
        match (key.direction(), key.went_round) {
            (Direction::Inbound, false) if !key.peer_address.is_empty() => {
                Some(Self::Outside(address))
            }
            (Direction::Outbound, _) if key.went_round || !key.peer_address.is_empty() => {
                Self::service(&key.service)
            }
            _ => None,
        }
    }

    fn service(key: &str) -> Option<Self> {
        let service = ServiceKey::split(key)?;
        Some(Self::Service(
            service.namespace.parse().ok()?,
            service.name.parse::<ServiceName>().ok()?.to_string(),
        ))
    }
}

/// Takes the directory's copy of a name in place of an equal one, so that a series has none of its own.
fn shared<T: Clone + PartialEq>(parsed: Option<T>, listed: Option<&T>) -> Option<T> {
    if parsed.as_ref() == listed { listed.cloned() } else { parsed }
}

/// Returns the client and then the server.
pub(crate) fn ends<T>(direction: v1::Direction, observer: T, peer: T) -> (T, T) {
    if direction == v1::Direction::Inbound { (peer, observer) } else { (observer, peer) }
}
