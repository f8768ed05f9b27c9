//! Reads an object's readiness from its status. An object that reports none counts as ready.

use borough_cluster::objects::kind_of;
use serde_json::Value;

#[derive(Debug, PartialEq)]
pub(super) enum Readiness {
    Ready,
    NotYet,
    Failed,
}

pub(super) fn of(object: &Value) -> Readiness {
    let status = &object["status"];
    let condition = |name: &str| {
        let found =
            status["conditions"].as_array()?.iter().find(|condition| condition["type"] == name)?;
        Some(found["status"] == "True")
    };
    let count = |field: &str| status[field].as_i64().unwrap_or(0);
    let generation = object["metadata"]["generation"].as_i64();
    let replicas = object["spec"]["replicas"].as_i64().unwrap_or(1);
    let is_ready = match kind_of(object) {
        _ if condition("Failed") == Some(true) || condition("Stalled") == Some(true) => {
            return Readiness::Failed;
        }
        _ if status["observedGeneration"].as_i64().is_some_and(|seen| Some(seen) < generation) => {
            false
        }
        ("apps/v1", "Deployment" | "StatefulSet") => {
            ["replicas", "updatedReplicas", "readyReplicas"]
                .iter()
                .all(|field| count(field) == replicas)
        }
        ("batch/v1", "Job") => condition("Complete") == Some(true),
        _ => condition("Ready") != Some(false),
    };
    if is_ready { Readiness::Ready } else { Readiness::NotYet }
}
