//! The status of a Tracing.

use std::sync::Arc;

use borough_api::{
    coverage::INJECT_REMEDY,
    v1::{DocumentStatus, TracingReport},
};
use borough_cluster::model::ConfigMap;
use borough_config::{Capabilities, Capability, document::TracingSpec};

use super::{Reporter, capabilities::needs_newer_proxy, of_rejection, pending, ready};
use crate::directory::{Member, PodEntry};

const FAILING_REMEDY: &str = "Check the collector's port and protocol, and that its Policy, the pods' Egress and any NetworkPolicy allow the call.";

impl Reporter<'_> {
    pub(super) fn tracing(&self, config_map: &Arc<ConfigMap>) -> Option<DocumentStatus> {
        let member = self.directory.member(self.reader)?;
        let mut tracings = member.tracings.as_ref()?.iter();
        let tracing = tracings.find(|tracing| tracing.admission.config_map == *config_map)?;
        if let Some(rejection) = &tracing.admission.rejection {
            return Some(of_rejection(rejection));
        }
        let spec = tracing.in_force.as_ref()?;
        Some(match traced_pods(member, &tracing.name, spec) {
            Ok(pods) => self.exports_of(&pods, &tracing.name, spec),
            Err(status) => *status,
        })
    }

    fn exports_of(&self, pods: &[&PodEntry], name: &str, spec: &TracingSpec) -> DocumentStatus {
        let endpoint = &spec.collector.endpoint;
        let reports = Vec::from_iter(pods.iter().filter_map(|entry| {
            let report = self.controllers.span_exports.get(&entry.pod.uid)?;
            (report.document == name).then_some((&entry.pod.name, report))
        }));
        let counts = counts_in_words(reports.iter().map(|(_, report)| *report));

        let mut failing = reports.iter().filter(|(_, report)| !report.error.is_empty());
        if let Some((pod, report)) = failing.next() {
            let others = match failing.count() {
                0 => String::new(),
                count => format!(" and {count} more"),
            };
            let detail =
                format!("{pod}{others} cannot export to {endpoint} ({counts}): {}", report.error);
            return pending("CollectorFailing", detail, FAILING_REMEDY);
        }
        let required = Capabilities::from_iter([Capability::Tracing]);
        let effect = "such a proxy adds no span";
        needs_newer_proxy(required, pods.iter().copied(), self.controllers, effect).unwrap_or_else(
            || {
                let pods = match pods.len() {
                    1 => "1 pod".to_owned(),
                    count => format!("{count} pods"),
                };
                ready("Tracing", format!("the spans of {pods} go to {endpoint} ({counts})"))
            },
        )
    }
}

/// The meshed pods to which a Tracing applies, or else the status that says why there are none.
fn traced_pods<'a>(
    member: &'a Member,
    name: &str,
    spec: &TracingSpec,
) -> Result<Vec<&'a PodEntry>, Box<DocumentStatus>> {
    let mut pods = Vec::from_iter(member.pods.values().map(|entry| &**entry).filter(|entry| {
        let is_live = !entry.pod.finished && !entry.pod.is_terminating;
        is_live && !entry.is_borough_component() && spec.selects(&entry.pod.labels)
    }));
    if pods.is_empty() {
        let remedy = "Compare its selector with `kubectl get pods --show-labels`.";
        return Err(pending("NoPods", "it selects no pod", remedy).into());
    }
    // Every plane of a namespace reads its Tracings, so any plane's proxy will do.
    pods.retain(|entry| entry.pod.plane.is_some());
    let applied = |entry: &PodEntry| Some(member.tracing_for(&entry.pod.labels)?.0);
    let Some(first_applied) = pods.iter().find_map(|entry| applied(entry)) else {
        return Err(
            pending("NotMeshed", "no pod that it selects has a proxy", INJECT_REMEDY).into()
        );
    };
    pods.retain(|entry| applied(entry) == Some(name));
    if pods.is_empty() {
        let detail =
            format!("another Tracing, such as {first_applied}, applies to each of its pods");
        let remedy = "Give its selector more labels than the other's, or delete one of them.";
        return Err(pending("Overlaps", detail, remedy).into());
    }
    Ok(pods)
}

/// Such as `90 exported, 3 dropped over the rate limit`.
fn counts_in_words<'a>(reports: impl Iterator<Item = &'a TracingReport> + Clone) -> String {
    let sum =
        |count: fn(&TracingReport) -> u64| reports.clone().map(count).fold(0, u64::saturating_add);
    let mut words = format!("{} exported", sum(|report| report.exported));
    for (count, cause) in [
        (sum(|report| report.dropped_over_rate), "over the rate limit"),
        (sum(|report| report.dropped_queue_full), "for a full queue"),
        (sum(|report| report.dropped_undelivered), "as undelivered"),
    ] {
        if count > 0 {
            words += &format!(", {count} dropped {cause}");
        }
    }
    words
}
