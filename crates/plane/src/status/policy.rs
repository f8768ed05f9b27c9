//! The status of a Policy.

use std::sync::Arc;

use borough_api::{coverage::INJECT_REMEDY, v1::DocumentStatus};
use borough_cluster::model::ConfigMap;
use borough_config::document::Kind;

use super::{capabilities::needs_newer_proxy, modes, not_in_force, pending, rejected};
use crate::{
    controller_status::ControllerStatus,
    directory::{AdmittedPolicy, Member, selecting},
    documents::Rejection,
};

pub(super) fn status(
    member: &Member,
    controllers: &ControllerStatus,
    config_map: &Arc<ConfigMap>,
) -> Option<DocumentStatus> {
    let AdmittedPolicy { in_force, admission, .. } = member
        .policies
        .as_ref()?
        .iter()
        .find(|policy| policy.admission.config_map == *config_map)?;
    if let Some(Rejection { cause, keeps_earlier }) = &admission.rejection {
        let effect = match (keeps_earlier, in_force.spec.selector.is_empty()) {
            (true, _) => "Its last valid version stays in force.",
            (false, false) => "It closes the pods that it selects.",
            (false, true) => "It closes every pod of the namespace.",
        };
        return Some(rejected(
            cause,
            format!("{effect} Mend it and apply it again, or delete it."),
        ));
    }
    let selected = member.pods.values().map(|entry| &**entry).filter(|entry| {
        !entry.pod.finished
            && !entry.is_borough_component()
            && in_force.spec.selects(&entry.pod.labels)
    });
    let count = selected.clone().count();
    if count == 0 {
        return Some(modes::no_pods(in_force.is_enforcing()));
    }
    // There is nothing to mend in a pod that is being deleted.
    let selected = selected.filter(|entry| !entry.pod.is_terminating);
    // Every plane of a namespace reads its Policies, so a pod with any plane's proxy is covered.
    let bare = selected.clone().find(|entry| entry.pod.plane.is_none());
    let effect = if in_force.is_enforcing() {
        "the rules that need it allow nothing there"
    } else {
        "the rules that need it are not audited there"
    };
    let too_new = needs_newer_proxy(in_force.requires(), selected.clone(), controllers, effect);
    if in_force.is_enforcing() {
        let mut exposed = selected.filter_map(|entry| {
            Some((&entry.pod.name, controllers.exposures.get(&entry.pod.uid)?))
        });
        return Some(match (bare, exposed.next()) {
            (Some(bare), _) => {
                not_in_force(&format!("{} has no proxy", bare.pod.name), INJECT_REMEDY)
            }
            (None, Some((pod, exposure))) => not_in_force(
                &format!("{pod} has {} open around its proxy", exposure.ports_in_words()),
                &exposure.remedy,
            ),
            (None, None) => too_new.unwrap_or_else(|| modes::enforcing(count)),
        });
    }
    if let Some(bare) = bare {
        let detail = format!("it does not hold for {}, which has no proxy", bare.pod.name);
        return Some(pending("NotMeshed", detail, INJECT_REMEDY));
    }
    if too_new.is_some() {
        return too_new;
    }
    let all = member.policies.as_ref()?;
    let others = selected
        .flat_map(|entry| selecting(all, &entry.pod.labels))
        .map(|other| (other.in_force.name.as_str(), other.in_force.is_enforcing()))
        .filter(|(name, _)| *name != in_force.name);
    Some(modes::auditing(Kind::Policy, count, others))
}
