//! Where an enforcing Policy is not in force, as `policy explain` reports it beside its answers.

use std::fmt;

use anyhow::Result;
use borough_api::{
    coverage::{INJECT_REMEDY, ports_in_words},
    text::without_controls,
    v1::{GuardedPod, PoliciesResponse},
};
use borough_config::policy::InForce;
use serde::Serialize;

use super::vacant::{self, Workloads};
use crate::live::LiveNamespace;

#[derive(Serialize)]
pub struct Lapse {
    policy: String,
    /// `None` for a Policy that selects no pod.
    pod: Option<String>,
    detail: String,
    remedy: String,
}

/// One for each of the enforcing Policies among those that select the pod, if it can be called round them.
pub(super) fn of_pod(pod: &GuardedPod, selecting: &[InForce]) -> Vec<Lapse> {
    let (cause, remedy) = if !pod.is_meshed {
        ("no proxy".to_owned(), INJECT_REMEDY)
    } else if !pod.uncovered_ports.is_empty() {
        let ports = ports_in_words(&pod.uncovered_ports);
        (format!("{ports} open around its proxy"), pod.remedy.as_str())
    } else {
        return Vec::new();
    };
    let lapses = selecting.iter().filter(|policy| policy.is_enforcing()).map(|policy| Lapse {
        policy: policy.name.clone(),
        pod: Some(pod.name.clone()),
        detail: format!("it is not in force: {} has {cause}", pod.name),
        remedy: remedy.to_owned(),
    });
    lapses.collect()
}

/// A Policy that selects no pod may have been meant for the pod that is asked about.
pub(super) async fn of_vacant_policies(
    known: &PoliciesResponse,
    live: Option<LiveNamespace<'_>>,
) -> Result<Vec<Lapse>> {
    let mut vacant = vacant::find(known, live).await?;
    vacant.retain(|vacant| matches!(vacant.workloads, Workloads::None | Workloads::Unknown(_)));
    let lapses = vacant.iter().map(|vacant| Lapse {
        policy: vacant.name.clone(),
        pod: None,
        detail: vacant.detail(),
        remedy: vacant.remedy(),
    });
    Ok(lapses.collect())
}

impl fmt::Display for Lapse {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "WARNING  Policy {}: {}", self.policy, without_controls(&self.detail))?;
        writeln!(f, "         {}", without_controls(&self.remedy))
    }
}
