//! A [`Party`] as one replica tells another of it.

use borough_api::v1::{KeptParty, kept_party::Elsewhere};
use borough_cluster::model::Workload;

use super::{Outsider, Party, Place};

impl Party {
    pub(in crate::telemetry) fn to_kept(&self) -> KeptParty {
        let pod_uid = self
            .pod
            .as_ref()
            .map(|(uid, _)| uid)
            .or(self.outsider.as_ref().and_then(|it| it.pod_uid.as_ref()));
        KeptParty {
            namespace: text(self.namespace.as_ref()),
            workload_kind: text(self.workload.as_ref().map(|it| &it.kind)),
            workload_name: text(self.workload.as_ref().map(|it| &it.name)),
            pod_uid: text(pod_uid),
            pod_name: text(self.pod.as_ref().map(|(_, name)| name)),
            spiffe_id: self.spiffe_id(),
            elsewhere: match (&self.outsider, &self.place) {
                (Some(outsider), _) => Some(Elsewhere::Outsider(text(outsider.peer.as_ref()))),
                (_, Some(Place::Outside(address))) => {
                    Some(Elsewhere::Outside(text(address.as_ref())))
                }
                (_, Some(Place::Service(namespace, name))) => {
                    Some(Elsewhere::Service(format!("{namespace}/{name}")))
                }
                (None, None) => None,
            },
        }
    }

    pub(in crate::telemetry) fn of_kept(kept: KeptParty) -> Self {
        let (pod_uid, filled) =
            (kept.pod_uid.parse().ok(), |text: String| (!text.is_empty()).then_some(text));
        let (outsider, place) = match kept.elsewhere {
            Some(Elsewhere::Outsider(peer)) => {
                (Some(Outsider { peer: filled(peer), pod_uid: pod_uid.clone() }), None)
            }
            Some(Elsewhere::Outside(address)) => (None, Some(Place::Outside(address.parse().ok()))),
            Some(Elsewhere::Service(key)) => (
                None,
                key.split_once('/').and_then(|(namespace, name)| {
                    Some(Place::Service(namespace.parse().ok()?, name.into()))
                }),
            ),
            None => (None, None),
        };
        Self {
            namespace: kept.namespace.parse().ok(),
            workload: filled(kept.workload_kind)
                .map(|kind| Workload { kind: kind.into(), name: kept.workload_name.into() }),
            pod: pod_uid.zip(filled(kept.pod_name)),
            identity: kept.spiffe_id.parse().ok(),
            outsider,
            place,
        }
    }
}

fn text(value: Option<&impl ToString>) -> String {
    value.map(ToString::to_string).unwrap_or_default()
}
