//! One end of a call.

use borough_api::v1::{self, Resource, SeriesKey};
use borough_cluster::model::Workload;
use borough_config::{Namespace, PodUid};
use borough_pki::SpiffeId;

use crate::directory::{Directory, PodEntry};

/// Any part can be unknown: the pod may be gone, or a call may have found no endpoint.
#[derive(Debug, Clone, Default, PartialEq, Eq, Hash)]
pub(super) struct Party {
    pub(super) namespace: Option<Namespace>,
    pub(super) workload: Option<Workload>,
    pub(super) pod: Option<(PodUid, String)>,
    /// What it proved. `None` for plaintext.
    pub(super) identity: Option<SpiffeId>,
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
        }
    }

    /// The far end, as a proxy reported it.
    pub(super) fn peer(key: &SeriesKey, directory: &Directory) -> Self {
        let identity = key.peer_spiffe_id.parse::<SpiffeId>().ok();
        match key.peer_pod_uid.parse().ok().and_then(|uid| directory.pod(&uid)) {
            Some(entry) => Self::of_pod(entry, identity),
            None => Self {
                namespace: identity.as_ref().and_then(|id| id.namespace().cloned()),
                identity,
                ..Self::default()
            },
        }
    }

    pub(super) fn pod_is_gone(&self, directory: &Directory) -> bool {
        self.pod.as_ref().is_some_and(|(uid, _)| directory.pod(uid).is_none())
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
        self.resource("Pod", &self.pod.as_ref()?.1)
    }

    pub(super) fn workload_resource(&self) -> Option<Resource> {
        self.workload.as_ref().and_then(|workload| self.resource(&workload.kind, &workload.name))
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

    fn resource(&self, kind: &str, name: &str) -> Option<Resource> {
        Some(Resource {
            kind: kind.into(),
            namespace: self.namespace.as_ref()?.to_string(),
            name: name.into(),
        })
    }
}

/// Client first.
pub(super) fn ends<T>(direction: v1::Direction, observer: T, peer: T) -> (T, T) {
    if direction == v1::Direction::Inbound { (peer, observer) } else { (observer, peer) }
}
