//! How a Policy fares.

use std::sync::Arc;

use borough_api::v1::DocumentStatus;
use borough_cluster::model::ConfigMap;

use super::{pending, ready, rejected};
use crate::{directory::Member, documents::Rejection, policies::Judged};

pub(super) fn status(member: &Member, config_map: &Arc<ConfigMap>) -> Option<DocumentStatus> {
    let Judged { in_force, verdict, .. } =
        member.policies.as_ref()?.iter().find(|it| it.verdict.config_map == *config_map)?;
    if let Some(Rejection { cause, keeps_earlier }) = &verdict.rejection {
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
    let selected = member.pods.values().filter(|it| {
        !it.pod.finished && !it.is_boroughs() && in_force.spec.selects(&it.pod.labels)
    });
    let count = selected.clone().count();
    let pods = if count == 1 { "1 pod".to_owned() } else { format!("{count} pods") };
    Some(match selected.clone().find(|it| !it.has_live_proxy()) {
        None if count == 0 => pending(
            "NoPods",
            "it selects no pod",
            "Compare its selector with `kubectl get pods --show-labels`.",
        ),
        Some(bare) => pending(
            "NotMeshed",
            format!("it does not hold for {}, which has no proxy", bare.pod.name),
            "Inject that workload.",
        ),
        None if in_force.is_enforcing() => ready("Enforcing", format!("it is enforced for {pods}")),
        None => ready("Auditing", format!("it audits {pods}, and refuses nothing")),
    })
}
