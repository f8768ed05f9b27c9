//! A member's Tracing documents, as the directory holds them, and what they mean for one pod.

use std::cmp::Reverse;

use borough_api::v1::{OtlpCollector, PodTracing, TracedPod};
use borough_config::document::{Labels, OtlpProtocol, Percent, TracingSpec};

use super::{Member, PodEntry};
use crate::documents::AdmissionResult;

/// One entry for each ConfigMap that is named as a Tracing's.
pub(crate) type Tracings = Vec<AdmittedTracing>;

#[derive(Debug, PartialEq)]
pub(crate) struct AdmittedTracing {
    pub(crate) name: String,
    /// The document, or else its last valid version.
    pub(crate) in_force: Option<TracingSpec>,
    pub(crate) admission: AdmissionResult,
}

impl Member {
    /// The one Tracing that applies to a pod of this member with these labels, and its name. Of those
    /// that select it, the one with the most labels wins, and then the first by name.
    pub(crate) fn tracing_for(&self, labels: &Labels) -> Option<(&str, &TracingSpec)> {
        let all = self.tracings.as_ref()?.iter();
        all.filter_map(|tracing| Some((tracing.name.as_str(), tracing.in_force.as_ref()?)))
            .filter(|(_, spec)| spec.selects(labels))
            .min_by_key(|(name, spec)| (Reverse(spec.selector.len()), *name))
    }

    /// What the proxy of one of this member's pods is told. No other member's document has a say in it.
    pub(super) fn pod_tracing(&self, entry: &PodEntry) -> Option<Box<PodTracing>> {
        let pod = &entry.pod;
        let (name, TracingSpec { collector, start_traces, .. }) = self.tracing_for(&pod.labels)?;
        Some(Box::new(PodTracing {
            document: name.to_owned(),
            collector: Some(OtlpCollector {
                endpoint: collector.endpoint.to_string(),
                is_grpc: collector.protocol == OtlpProtocol::Grpc,
                ca: collector.ca.clone().unwrap_or_default(),
            }),
            start_share: start_traces.map_or(0, Percent::millionths),
            pod: Some(TracedPod {
                namespace: pod.account.namespace.to_string(),
                name: pod.name.clone(),
                uid: pod.uid.to_string(),
                spiffe_id: entry.identity.as_ref()?.to_string(),
                workload_kind: pod.workload.kind.to_string(),
                workload_name: pod.workload.name.to_string(),
                node: pod.node.clone().unwrap_or_default(),
            }),
        }))
    }
}
