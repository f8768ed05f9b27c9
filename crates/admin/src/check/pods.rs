//! Why an injected workload has no pods, or its proxies do not start.

use std::collections::BTreeMap;

use borough_api::v1::HealthResponse;
use borough_cluster::kubernetes::timed;
use borough_config::{PlaneRef, pod};
use kube::api::ListParams;
use serde_json::{Value, json};

use super::{entrypoints, finding::Finding, health::some_of};
use crate::live::{LiveNamespace, items, kind_of, name_of, title_of};

/// Each workload that is looked at costs a request.
const MAX_REFUSED_WORKLOADS: usize = 20;

/// Objects that the caller may not read are passed over.
pub(super) async fn examine(
    live: LiveNamespace<'_>,
    plane: &PlaneRef,
    health: &HealthResponse,
) -> Vec<Finding> {
    let mut findings = refused(live, plane).await;
    findings.extend(entrypoints::examine(live, plane).await);
    if health.proxies.iter().any(|proxy| !proxy.connected) {
        findings.extend(unpulled(&live.meshed_pods(plane).await.unwrap_or_default()));
    }
    findings
}

fn unpulled(pods: &[Value]) -> Vec<Finding> {
    let mut by_image = BTreeMap::<&str, (&str, Vec<&str>)>::new();
    for pod in pods {
        let statuses = items(&pod["status"]["initContainerStatuses"]).iter();
        for status in statuses.filter(|status| {
            status["name"] == pod::PROXY_CONTAINER || status["name"] == pod::REDIRECT_CONTAINER
        }) {
            let [image, reason, message] =
                ["/image", "/state/waiting/reason", "/state/waiting/message"]
                    .map(|at| status.pointer(at).and_then(Value::as_str).unwrap_or_default());
            if reason.contains("Image") {
                by_image.entry(image).or_insert((message, Vec::new())).1.push(name_of(pod));
            }
        }
    }
    let findings = by_image.into_iter().map(|(image, (cause, pods))| {
        Finding::failed(
            "proxies",
            format!("the image {image} cannot be pulled for {}: {cause}", some_of(&pods)),
            "Push the image, or inject with the right --image and --image-pull-secret.",
        )
    });
    findings.collect()
}

/// An Event outlasts its cause, so it counts only while the workload still lacks pods.
async fn refused(live: LiveNamespace<'_>, plane: &PlaneRef) -> Vec<Finding> {
    let mut events = live
        .list(("v1", "Event"), &ListParams::default().fields("reason=FailedCreate"))
        .await
        .unwrap_or_default();
    events.sort_by(|a, b| a["lastTimestamp"].as_str().cmp(&b["lastTimestamp"].as_str()));
    let latest: BTreeMap<_, _> = events
        .iter()
        .map(|event| {
            ((kind_of(&event["involvedObject"]), event["involvedObject"]["name"].as_str()), event)
        })
        .collect();
    let mut findings = Vec::new();
    for ((kind, name), event) in latest
        .into_iter()
        .filter(|((kind, _), _)| ["apps/v1", "batch/v1"].contains(&kind.0))
        .take(MAX_REFUSED_WORKLOADS)
    {
        let Ok(workload) =
            timed(live.api(kind).get(name.unwrap_or_default())).await.map(|object| json!(object))
        else {
            continue;
        };
        if lacks_pods(&workload) && borough_manifest::plane_of(&workload).as_ref() == Some(plane) {
            findings.push(Finding::failed(
                "proxies",
                format!("{} cannot make its pods: {}", title_of(&workload), event["message"].as_str().unwrap_or_default()),
                "If that is a quota, make room, or inject with smaller --proxy-cpu-limit, --proxy-memory-limit and requests.",
            ));
        }
    }
    findings
}

fn lacks_pods(workload: &Value) -> bool {
    let count = |pointer| workload.pointer(pointer).and_then(Value::as_u64).unwrap_or_default();
    match kind_of(workload).1 {
        "DaemonSet" => {
            count("/status/currentNumberScheduled") < count("/status/desiredNumberScheduled")
        }
        "Job" => {
            count("/status/active") == 0 && items(&workload["status"]["conditions"]).is_empty()
        }
        _ => count("/status/replicas") < count("/spec/replicas"),
    }
}
