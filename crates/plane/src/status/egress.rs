//! The status of an Egress.

use std::sync::Arc;

use borough_api::{
    coverage::INJECT_REMEDY,
    v1::{DocumentStatus, EgressGap},
};
use borough_cluster::model::ConfigMap;
use borough_config::{Capability, document::Kind, egress::EgressInForce};

use super::{modes, not_in_force, pending, rejected};
use crate::{
    controller_status::ControllerStatus,
    directory::{AdmittedEgress, Member, PodEntry, egress_selecting},
    documents::Rejection,
};

const NEEDS_NEWER_PROXY: &str = "NeedsNewerProxy";

pub(super) fn status(
    member: &Member,
    controllers: &ControllerStatus,
    config_map: &Arc<ConfigMap>,
) -> Option<DocumentStatus> {
    let all = member.egress.as_ref()?;
    let AdmittedEgress { in_force, admission } =
        all.iter().find(|egress| egress.admission.config_map == *config_map)?;
    if let Some(rejection) = &admission.rejection {
        return Some(of_rejection(rejection, in_force));
    }
    let selected = Vec::from_iter(member.pods.values().filter(|entry| {
        !entry.pod.finished
            && !entry.is_borough_component()
            && in_force.spec.selects(&entry.pod.labels)
    }));
    if selected.is_empty() {
        return Some(modes::no_pods(in_force.is_enforcing()));
    }
    // There is nothing to mend in a pod that is being deleted.
    let staying = selected.iter().filter(|entry| !entry.pod.is_terminating);
    if let Some((reason, gap)) = staying.clone().find_map(|entry| gap_of(entry, controllers)) {
        return Some(of_gap(reason, &gap, in_force));
    }
    if in_force.is_enforcing() {
        return Some(modes::enforcing(selected.len()));
    }
    let others = staying
        .flat_map(|entry| egress_selecting(all, &entry.pod.labels))
        .map(|other| (other.name.as_str(), other.is_enforcing()))
        .filter(|(name, _)| *name != in_force.name);
    Some(modes::auditing(Kind::Egress, selected.len(), others))
}

/// Why some of the pod's calls outside the mesh would pass no Egress.
pub(crate) fn egress_gap(entry: &PodEntry, controllers: &ControllerStatus) -> Option<EgressGap> {
    gap_of(entry, controllers).map(|(_, gap)| gap)
}

/// With the reason that an Egress in audit has for it.
fn gap_of(entry: &PodEntry, controllers: &ControllerStatus) -> Option<(&'static str, EgressGap)> {
    let pod = &entry.pod;
    let gap = |cause: &str, remedy: &str, is_partial| EgressGap {
        cause: format!("{} {cause}", pod.name),
        remedy: remedy.to_owned(),
        is_partial,
    };
    // Every plane of a namespace reads its Egress documents, so a pod with any plane's proxy is covered.
    if pod.plane.is_none() {
        return Some(("NotMeshed", gap("has no proxy", INJECT_REMEDY, false)));
    }
    if !controllers.capabilities_of(&pod.uid).contains(Capability::Egress) {
        let cause = format!("needs a newer proxy, with {}", Capability::Egress.name());
        let remedy = format!(
            "Update the proxies with: borough update -n {} | kubectl apply -f -",
            pod.account.namespace
        );
        return Some((NEEDS_NEWER_PROXY, gap(&cause, &remedy, false)));
    }
    let unseen = controllers.unseen_dials.get(&pod.uid)?;
    Some(("NotCaptured", gap(&unseen.cause, &unseen.remedy, unseen.is_partial)))
}

fn of_gap(reason: &str, gap: &EgressGap, egress: &EgressInForce) -> DocumentStatus {
    if !egress.is_enforcing() {
        return pending(reason, format!("it does not see every call: {}", gap.cause), &gap.remedy);
    }
    let status = not_in_force(&gap.cause, &gap.remedy);
    // An older proxy lets every call out, so this fails `check` though it only warns for a Policy.
    if reason == NEEDS_NEWER_PROXY {
        return DocumentStatus { reason: reason.to_owned(), ..status };
    }
    status
}

fn of_rejection(rejection: &Rejection, in_force: &EgressInForce) -> DocumentStatus {
    let effect = match (rejection.keeps_earlier, in_force.spec.selector.is_empty()) {
        (true, _) => "Its last valid version stays in force.",
        (false, false) => "It allows the pods that it selects no call outside the mesh.",
        (false, true) => "It allows no pod of the namespace a call outside the mesh.",
    };
    rejected(&rejection.cause, format!("{effect} Mend it and apply it again, or delete it."))
}
