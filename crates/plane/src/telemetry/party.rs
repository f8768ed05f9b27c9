//! One end of a call.

mod kept;

use std::net::IpAddr;

use borough_api::v1::{self, Direction, Resource, SeriesKey};
use borough_cluster::model::Workload;
use borough_config::{Namespace, PodUid, ServiceKey, ServiceName};
use borough_pki::{Principal, SpiffeId};

use crate::directory::{Directory, PodEntry};

/// Any part can be unknown: the pod may be gone, or a call may have found no endpoint.
#[derive(Debug, Clone, Default, PartialEq, Eq, Hash)]
pub(super) struct Party {
    pub(super) namespace: Option<Namespace>,
    pub(super) workload: Option<Workload>,
    pub(super) pod: Option<(PodUid, String)>,
    /// What it proved. `None` for plaintext.
    pub(super) identity: Option<SpiffeId>,
    /// Set for a pod of another namespace or plane, of which there is no `workload` or `pod`.
    pub(super) outsider: Option<Outsider>,
    /// Set for plaintext with no pod of a member at this end.
    pub(super) place: Option<Place>,
}

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub(super) enum Place {
    /// The address only keeps series apart.
    Outside(Option<IpAddr>),
    /// It was called at its cluster address, so the pod is not known.
    Service(Namespace, String),
}

/// The observer saw an identity. The names behind it are for readers of the other namespace.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub(super) struct Outsider {
    /// The name of its Federation, or its trust domain once that is gone.
    pub(super) peer: Option<String>,
    /// Keeps apart the series of its pods, which each say how many connections are open.
    pod_uid: Option<PodUid>,
}

impl Party {
    /// The pod that observed a call to or from `peer`. In plaintext it proved nothing either.
    pub(super) fn observer(entry: &PodEntry, peer: &Self) -> Self {
        Self::of_pod(entry, peer.identity.as_ref().and(entry.identity.clone()))
    }

    pub(super) fn of_pod(entry: &PodEntry, identity: Option<SpiffeId>) -> Self {
        Self {
            namespace: Some(entry.pod.account.namespace.clone()),
            workload: Some(entry.pod.workload.clone()),
            pod: Some((entry.pod.uid.clone(), entry.pod.name.clone())),
            identity,
            outsider: None,
            place: None,
        }
    }

    /// The far end, as a proxy in `here` reported it.
    pub(super) fn peer(key: &SeriesKey, here: &Namespace, directory: &Directory) -> Self {
        let (identity, pod_uid) =
            (key.peer_spiffe_id.parse::<SpiffeId>().ok(), key.peer_pod_uid.parse().ok());
        let domain = identity.as_ref().map(|id| &id.trust_domain).filter(|it| {
            **it != directory.trust_domain && directory.siblings().all(|sibling| sibling != *it)
        });
        let peer = domain.map(|domain| {
            directory.peer_of(domain).map_or(domain.as_str(), |(name, ..)| name.as_str()).to_owned()
        });
        // A peer's CA can put the UID of one of our pods in a certificate.
        let entry = pod_uid.as_ref().filter(|_| peer.is_none()).and_then(|uid| {
            match identity.as_ref().and_then(SpiffeId::namespace) {
                Some(namespace) => directory.pod_in(namespace, uid),
                None => directory.pod(uid),
            }
        });
        let address = key.peer_address.parse().ok().filter(|_| identity.is_none());
        let entry = entry.or_else(|| directory.pod_at(address?));
        let pod_uid = pod_uid.or_else(|| Some(entry?.pod.uid.clone()));
        if identity.is_none() && pod_uid.is_none() {
            return Self { place: Place::of(key, address), ..Self::default() };
        }
        let namespace = identity
            .as_ref()
            .and_then(SpiffeId::namespace)
            .or(entry.map(|it| &it.pod.account.namespace))
            .cloned();
        let is_outsider = peer.is_some() || namespace.as_ref().is_some_and(|it| it != here);
        match entry.filter(|entry| !is_outsider && entry.pod.account.namespace == *here) {
            Some(entry) => Self::of_pod(entry, identity),
            None => Self {
                namespace,
                identity,
                outsider: is_outsider.then_some(Outsider { peer, pod_uid }),
                ..Self::default()
            },
        }
    }

    pub(super) fn account(&self) -> Option<&str> {
        match &self.identity.as_ref()?.principal {
            Principal::Workload { account, .. } => Some(account.as_str()),
            Principal::Plane => None,
        }
    }

    pub(super) fn peer_name(&self) -> Option<&str> {
        self.outsider.as_ref()?.peer.as_deref()
    }

    pub(super) fn pod_is_gone(&self, directory: &Directory) -> bool {
        let pod = self.pod.as_ref().zip(self.namespace.as_ref());
        pod.is_some_and(|((uid, _), namespace)| directory.pod_in(namespace, uid).is_none())
    }

    /// What is left to say once the pod is gone.
    pub(super) fn without_pod(self) -> Self {
        Self {
            pod: None,
            workload: self.workload.filter(|workload| &*workload.kind != "Pod"),
            ..self
        }
    }

    pub(super) fn pod_resource(&self) -> Option<Resource> {
        self.outsider_resource().or_else(|| self.resource("Pod", &self.pod.as_ref()?.1))
    }

    pub(super) fn workload_resource(&self) -> Option<Resource> {
        let workload = self.workload.as_ref();
        self.outsider_resource()
            .or_else(|| workload.and_then(|it| self.resource(&it.kind, &it.name)))
    }

    pub(super) fn spiffe_id(&self) -> String {
        self.identity.as_ref().map(SpiffeId::to_string).unwrap_or_default()
    }

    pub(super) fn to_message(&self) -> v1::Party {
        v1::Party {
            pod: self.pod.as_ref().map(|(_, name)| name.clone()).unwrap_or_default(),
            workload: self.workload_resource(),
            spiffe_id: self.spiffe_id(),
        }
    }

    fn outsider_resource(&self) -> Option<Resource> {
        let Some(namespace) = self.outsider.as_ref().and(self.namespace.as_ref()) else {
            return self.place_resource();
        };
        match self.account() {
            Some(account) => self.resource("ServiceAccount", account),
            None => self.resource("Namespace", namespace.as_str()),
        }
    }

    fn place_resource(&self) -> Option<Resource> {
        let (kind, namespace, name) = match self.place.clone()? {
            Place::Outside(_) => ("Outside", String::new(), String::new()),
            Place::Service(namespace, name) => ("Service", namespace.to_string(), name),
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

impl Place {
    /// A socket that was only seen, with a stranger at its end, may well be the kubelet's probe.
    fn of(key: &SeriesKey, address: Option<IpAddr>) -> Option<Self> {
        match (key.direction(), key.went_round) {
            (Direction::Inbound, false) if !key.peer_address.is_empty() => {
                Some(Self::Outside(address))
            }
            (Direction::Outbound, _) if key.went_round || !key.peer_address.is_empty() => {
                let service = ServiceKey::split(&key.service)?;
                Some(Self::Service(
                    service.namespace.parse().ok()?,
                    service.name.parse::<ServiceName>().ok()?.to_string(),
                ))
            }
            _ => None,
        }
    }
}

/// Client first.
pub(super) fn ends<T>(direction: v1::Direction, observer: T, peer: T) -> (T, T) {
    if direction == v1::Direction::Inbound { (peer, observer) } else { (observer, peer) }
}
