//! Converts a [`CallEnd`] to and from the message in which replicas exchange it.

use borough_api::{
    hosts::HostLabel,
    v1::{KeptParty, kept_party::Elsewhere},
};
use borough_cluster::model::Workload;

use super::{CallEnd, ForeignPod, PlaintextEnd};

impl CallEnd {
    pub(crate) fn to_replicated(&self) -> KeptParty {
        let pod_uid = self
            .pod
            .as_ref()
            .map(|(uid, _)| uid)
            .or(self.foreign.as_ref().and_then(|foreign| foreign.pod_uid.as_ref()));
        KeptParty {
            namespace: text(self.namespace.as_ref()),
            workload_kind: text(self.workload.as_ref().map(|workload| &workload.kind)),
            workload_name: text(self.workload.as_ref().map(|workload| &workload.name)),
            pod_uid: text(pod_uid),
            pod_name: text(self.pod.as_ref().map(|(_, name)| name)),
            spiffe_id: self.spiffe_id(),
            elsewhere: match (&self.foreign, &self.plaintext) {
                (Some(foreign), _) => Some(Elsewhere::Outsider(text(foreign.peer.as_ref()))),
                (_, Some(PlaintextEnd::Outside(address))) => {
                    Some(Elsewhere::Outside(text(address.as_ref())))
                }
                (_, Some(PlaintextEnd::Service(namespace, name))) => {
                    Some(Elsewhere::Service(format!("{namespace}/{name}")))
                }
                (_, Some(PlaintextEnd::Host(host))) => Some(Elsewhere::Host(host.as_str().into())),
                (None, None) => None,
            },
        }
    }

    pub(crate) fn of_replicated(kept: KeptParty) -> Self {
        let pod_uid = kept.pod_uid.parse().ok();
        let filled = |text: String| (!text.is_empty()).then_some(text);
        let (foreign, plaintext) = match kept.elsewhere {
            Some(Elsewhere::Outsider(peer)) => {
                (Some(ForeignPod { peer: filled(peer), pod_uid: pod_uid.clone() }), None)
            }
            Some(Elsewhere::Outside(address)) => {
                (None, Some(PlaintextEnd::Outside(address.parse().ok())))
            }
            Some(Elsewhere::Service(key)) => (
                None,
                key.split_once('/').and_then(|(namespace, name)| {
                    Some(PlaintextEnd::Service(namespace.parse().ok()?, name.into()))
                }),
            ),
            Some(Elsewhere::Host(host)) => (None, Some(PlaintextEnd::Host(HostLabel::read(&host)))),
            None => (None, None),
        };
        Self {
            namespace: kept.namespace.parse().ok(),
            workload: filled(kept.workload_kind)
                .map(|kind| Workload { kind: kind.into(), name: kept.workload_name.into() }),
            pod: pod_uid.zip(filled(kept.pod_name)),
            identity: kept.spiffe_id.parse().ok(),
            foreign,
            plaintext,
        }
    }
}

fn text(value: Option<&impl ToString>) -> String {
    value.map(ToString::to_string).unwrap_or_default()
}
