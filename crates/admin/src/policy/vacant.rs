//! Enforcing documents that select no pod. Only the workloads tell a selector that is misspelt from one
//! whose pods are not running now, and the plane may not read those.

use anyhow::Result;
use borough_api::{coverage::INJECT_REMEDY, v1::PoliciesResponse};
use borough_config::{
    document::{self, Labels},
    egress::EgressInForce,
    keys,
};
use futures::future;
use kube::api::ListParams;
use serde_json::Value;

use crate::live::{Kind, LiveNamespace, items, title_of};

/// Those that can have no pod, besides [`borough_manifest::LIVE_KINDS`].
const OTHER_KINDS: [Kind; 3] =
    [("apps/v1", "ReplicaSet"), ("batch/v1", "Job"), ("v1", "ReplicationController")];

pub struct Vacant {
    /// Policy or Egress.
    pub kind: document::Kind,
    pub name: String,
    pub workloads: Workloads,
}

/// What its selector matches. A workload is given as `KIND/NAME`.
#[derive(Debug, PartialEq)]
pub enum Workloads {
    None,
    Injected(String),
    NotInjected(String),
    /// Why they could not be read.
    Unknown(String),
}

pub async fn find(
    known: &PoliciesResponse,
    live: Option<LiveNamespace<'_>>,
) -> Result<Vec<Vacant>> {
    let mut policies = super::in_force(known)?;
    policies.retain(|policy| {
        policy.is_enforcing() && !known.pods.iter().any(|pod| pod.policies.contains(&policy.name))
    });
    let selectors = policies.into_iter().map(|policy| (policy.name, policy.spec.selector));
    Ok(judge(document::Kind::Policy, selectors.collect(), live).await)
}

pub async fn find_egress(
    documents: Vec<EgressInForce>,
    known: &PoliciesResponse,
    live: Option<LiveNamespace<'_>>,
) -> Vec<Vacant> {
    let vacant = documents.into_iter().filter(|egress| {
        egress.is_enforcing() && !known.pods.iter().any(|pod| pod.egress.contains(&egress.name))
    });
    let selectors = vacant.map(|egress| (egress.name, egress.spec.selector));
    judge(document::Kind::Egress, selectors.collect(), live).await
}

/// `selectors` come with the names of their documents.
async fn judge(
    kind: document::Kind,
    selectors: Vec<(String, Labels)>,
    live: Option<LiveNamespace<'_>>,
) -> Vec<Vacant> {
    if selectors.is_empty() {
        return Vec::new();
    }
    let workloads = match live {
        Some(live) => read_workloads(live).await.map_err(|error| error.to_string()),
        None => Err("there is no cluster to ask".to_owned()),
    };
    let vacant = selectors.into_iter().map(|(name, selector)| Vacant {
        kind,
        name,
        workloads: match &workloads {
            Ok(workloads) => matching(&selector, workloads),
            Err(cause) => Workloads::Unknown(cause.clone()),
        },
    });
    vacant.collect()
}

impl Vacant {
    pub fn detail(&self) -> String {
        match &self.workloads {
            Workloads::None => "it is not in force: it selects no pod, and no workload".to_owned(),
            Workloads::Injected(workload) => {
                format!("it will be enforced for {workload}, which has no pod now")
            }
            Workloads::NotInjected(workload) => {
                format!("it is not in force: the pods of {workload} will have no proxy")
            }
            Workloads::Unknown(cause) => format!(
                "it is not in force: it selects no pod, and whether it selects a workload is not known ({cause})"
            ),
        }
    }

    pub fn remedy(&self) -> String {
        match self.workloads {
            Workloads::NotInjected(_) => INJECT_REMEDY.to_owned(),
            _ => format!(
                "Compare its selector with `kubectl get pods --show-labels`. Mend it, or delete the {}.",
                self.kind
            ),
        }
    }
}

async fn read_workloads(live: LiveNamespace<'_>) -> Result<Vec<Value>> {
    let all = ListParams::default();
    let others = future::try_join_all(OTHER_KINDS.map(|kind| live.list(kind, &all)));
    let (mut workloads, others) = future::try_join(live.workloads(), others).await?;
    workloads.extend(others.concat().into_iter().filter(stands_alone));
    Ok(workloads)
}

/// A Deployment's old ReplicaSets, and Jobs that have ended, keep labels that no pod will have again.
fn stands_alone(workload: &Value) -> bool {
    let has_ended = items(&workload["status"]["conditions"]).iter().any(|condition| {
        condition["status"] == "True"
            && (condition["type"] == "Complete" || condition["type"] == "Failed")
    });
    let owners = items(&workload["metadata"]["ownerReferences"]);
    !has_ended && !owners.iter().any(|owner| owner["controller"] == true)
}

fn matching(selector: &Labels, workloads: &[Value]) -> Workloads {
    let mut selected = workloads.iter().filter(|workload| {
        let labels = pod_labels(workload);
        selector.iter().all(|(key, value)| labels.get(key) == Some(value))
            && !labels.contains_key(keys::ROLE)
    });
    if let Some(bare) =
        selected.clone().find(|workload| borough_manifest::plane_of(workload).is_none())
    {
        return Workloads::NotInjected(title_of(bare));
    }
    selected.next().map_or(Workloads::None, |workload| Workloads::Injected(title_of(workload)))
}

fn pod_labels(workload: &Value) -> Labels {
    let spec = workload.pointer("/spec/jobTemplate/spec").unwrap_or(&workload["spec"]);
    serde_json::from_value(spec["template"]["metadata"]["labels"].clone()).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use borough_manifest::Inject;
    use serde_json::json;

    use super::*;

    fn cron_job(labels: Value) -> Value {
        let containers = json!([{"name": "a", "image": "a", "command": ["a"]}]);
        let template = json!({"metadata": {"labels": labels}, "spec": {"containers": containers}});
        json!({
            "apiVersion": "batch/v1",
            "kind": "CronJob",
            "metadata": {"name": "nightly"},
            "spec": {"jobTemplate": {"spec": {"template": template}}},
        })
    }

    fn matched(selector: Value, workload: Value) -> Workloads {
        matching(&serde_json::from_value(selector).unwrap(), &[workload])
    }

    #[test]
    fn a_workload_with_no_pod_is_matched_by_its_pods_labels() {
        let bare = cron_job(json!({"app": "report"}));
        let options = Inject::new("a/main".parse().unwrap(), "borough:1".parse().unwrap());
        let injected = borough_manifest::inject(bare.to_string().as_bytes(), &options).unwrap();
        let injected: Value = serde_saphyr::from_str(&injected.text).unwrap();
        let title = || "CronJob/nightly".to_owned();

        assert_eq!(
            matched(json!({"app": "report"}), injected.clone()),
            Workloads::Injected(title())
        );
        assert_eq!(matched(json!({"app": "report"}), bare), Workloads::NotInjected(title()));
        assert_eq!(matched(json!({"app": "reprot"}), injected), Workloads::None);
    }

    #[test]
    fn boroughs_own_workloads_are_no_match() {
        assert_eq!(matched(json!({}), cron_job(json!({keys::ROLE: "plane"}))), Workloads::None);
    }

    #[test]
    fn an_old_replica_set_and_a_job_that_has_ended_do_not_count() {
        let job = |kind| json!({"status": {"conditions": [{"type": kind, "status": "True"}]}});
        assert!(stands_alone(&job("Suspended")));
        assert!(!stands_alone(&job("Complete")));
        assert!(!stands_alone(&json!({"metadata": {"ownerReferences": [{"controller": true}]}})));
    }
}
