//! What Kubernetes itself says of a plane.

use borough_cluster::{
    CaAdmin, Store,
    kubernetes::{KubeAdmin, KubeLogin, describe, has_code, timed},
};
use borough_config::PlaneRef;
use borough_pki::ca::Report;
use k8s_openapi::api::{
    apps::v1::StatefulSet,
    core::v1::{Event, Pod},
};
use kube::{Api, Client, ResourceExt, api::ListParams};

use super::{
    causes::{self, Component},
    finding::Finding,
    pods::setup_failures,
};

/// The first release with native sidecars and the `sleep` hook on by default.
const OLDEST_MINOR: u32 = 30;

pub(super) async fn version_of(client: &Client) -> Finding {
    match timed(client.apiserver_version()).await {
        Ok(info) => version(&info.minor, &info.git_version),
        Err(error) => Finding::failed(
            "cluster",
            describe(&error),
            "See that `kubectl version` works with this kubeconfig.",
        ),
    }
}

/// Checks the plane's pods, and returns also whether a replica may be ready to answer.
pub(super) async fn examine(client: &Client, plane: &PlaneRef) -> (Vec<Finding>, bool) {
    match replicas(client, plane).await {
        Ok(found) => found,
        Err(error) if has_code(&error, 403) => (
            vec![Finding::skipped(
                "plane",
                format!("you may not read the pods of {}", plane.namespace),
            )],
            true,
        ),
        Err(error) => (
            vec![Finding::failed(
                "plane",
                describe(&error),
                "Try again, and ask the cluster's admin if it lasts.",
            )],
            false,
        ),
    }
}

/// A plane with no CA cannot answer, but it can write why.
pub(super) async fn ca_failures(login: &KubeLogin, plane: &PlaneRef) -> Vec<Finding> {
    let stored = KubeAdmin::new(login, plane.clone()).read_store(Store::CaReport).await;
    let report = stored.ok().flatten().and_then(|stored| Report::from_bytes(&stored));
    let failures =
        report.into_iter().flat_map(|report| report.concerns).filter(|concern| concern.is_failure);
    failures.map(|concern| Finding::failed("ca", concern.detail, concern.remedy)).collect()
}

/// Managed clusters write their minor version as `34+`.
fn version(minor: &str, name: &str) -> Finding {
    match minor.trim_end_matches('+').parse::<u32>() {
        Ok(minor) if minor < OLDEST_MINOR => Finding::failed(
            "cluster",
            format!("Kubernetes {name} is too old for the pods that `inject` makes"),
            format!("Ask the cluster's admin for Kubernetes 1.{OLDEST_MINOR} or later."),
        ),
        _ => Finding::ok("cluster", format!("Kubernetes {name}")),
    }
}

async fn replicas(client: &Client, plane: &PlaneRef) -> kube::Result<(Vec<Finding>, bool)> {
    let namespace = plane.namespace.as_str();
    let name = plane.service_name();
    let set =
        timed(Api::<StatefulSet>::namespaced(client.clone(), namespace).get_opt(&name)).await?;
    let Some(set) = set.filter(|set| plane.has_labelled(set.labels())) else {
        let remedy = format!(
            "Install it with: borough install --plane {plane} --image IMAGE | kubectl apply -f -"
        );
        return Ok((
            vec![Finding::failed("plane", format!("{plane} is not installed"), remedy)],
            false,
        ));
    };
    let wanted = set.spec.and_then(|spec| spec.replicas).unwrap_or(1);
    let status = set.status.unwrap_or_default();
    if wanted == 0 {
        let remedy =
            format!("Start it with: kubectl scale -n {namespace} statefulset/{name} --replicas 1");
        return Ok((
            vec![Finding::failed("plane", format!("{plane} is scaled to zero"), remedy)],
            false,
        ));
    }
    let pods = Api::<Pod>::namespaced(client.clone(), namespace);
    let mut findings = Vec::new();
    let mut ready = 0;
    let mut terminating = Vec::new();
    for ordinal in 0..wanted.unsigned_abs() {
        match timed(pods.get_opt(&plane.pod_name(ordinal))).await? {
            Some(pod) if pod.metadata.deletion_timestamp.is_some() => {
                terminating.push(pod.name_any())
            }
            Some(pod) => {
                let events = setup_failures(client, std::slice::from_ref(&pod)).await;
                findings.extend(pod_trouble(&pod, plane, &events));
                ready += usize::from(is_ready(&pod));
            }
            None => findings.push(missing_pod(client, plane, ordinal).await?),
        }
    }
    let is_updated = status.observed_generation >= set.metadata.generation
        && status.updated_replicas >= Some(wanted);
    if !findings.iter().any(Finding::has_failed) {
        findings.push(match wanted {
            _ if !is_updated => Finding::failed(
                "plane",
                format!("{plane} is being updated"),
                "Wait for it with `borough check --wait 60s`.",
            ),
            _ if ready == 0 => Finding::failed(
                "plane",
                format!("{plane} is restarting"),
                "Wait for it with `borough check --wait 60s`.",
            ),
            _ if !terminating.is_empty() => Finding::ok(
                "plane",
                format!("{plane} is running, while it replaces {}", terminating.join(" and ")),
            ),
            1 => Finding::ok("plane", format!("{plane} is running")),
            _ => Finding::ok("plane", format!("{plane} is running, with {wanted} replicas")),
        });
    }
    Ok((findings, ready > 0))
}

async fn missing_pod(client: &Client, plane: &PlaneRef, ordinal: u32) -> kube::Result<Finding> {
    let namespace = plane.namespace.as_str();
    let name = plane.service_name();
    let refusals =
        ListParams::default().fields(&format!("involvedObject.name={name},reason=FailedCreate"));
    let events = timed(Api::<Event>::namespaced(client.clone(), namespace).list(&refusals)).await?;
    let latest = events.into_iter().max_by(|a, b| a.last_timestamp.cmp(&b.last_timestamp));
    Ok(match latest.and_then(|event| event.message) {
        Some(message) => causes::of_refusal(&message, Component::Plane).to_finding(
            Component::Plane,
            &format!("StatefulSet/{name}"),
            &[],
        ),
        None => Finding::failed(
            "plane",
            format!("its pod {} does not exist yet", plane.pod_name(ordinal)),
            "Wait for it with `borough check --wait 60s`.",
        ),
    })
}

fn is_ready(pod: &Pod) -> bool {
    let statuses = pod.status.iter().flat_map(|status| status.container_statuses.iter().flatten());
    statuses.take(1).any(|status| status.ready)
}

fn pod_trouble(pod: &Pod, plane: &PlaneRef, events: &[Event]) -> Vec<Finding> {
    let name = pod.name_any();
    let diagnoses = causes::of_pod(pod, Component::Plane, events);
    let findings =
        diagnoses.iter().map(|found| found.to_finding(Component::Plane, &name, &[&name]));
    let mut findings = Vec::from_iter(findings);
    if !is_ready(pod) && !findings.iter().any(Finding::has_failed) {
        let logs = format!("kubectl logs -n {} {name}", plane.namespace);
        findings.push(Finding::failed(
            "plane",
            format!("{name} is not ready"),
            format!("Wait for it with `borough check --wait 60s`, or read `{logs}`."),
        ));
    }
    findings
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_cluster_that_is_too_old_fails() {
        assert_eq!(
            ["29", "29+", "30", "34+"].map(|minor| version(minor, "v").has_failed()),
            [true, true, false, false]
        );
    }

    #[test]
    fn a_pod_that_is_not_ready_is_explained() {
        let container = |state| json!({"containerStatuses": [{"name": "p", "image": "", "imageID": "", "ready": false, "restartCount": 0, "state": state}]});
        for (status, cause) in [
            (
                json!({"conditions": [{"type": "PodScheduled", "status": "False", "message": "no cpu"}]}),
                "has no node: no cpu",
            ),
            (
                container(json!({"waiting": {"reason": "ImagePullBackOff", "message": "denied"}})),
                "cannot be pulled: denied",
            ),
            (
                container(json!({"terminated": {"exitCode": 1, "message": "log\nerror: no CA"}})),
                "failed: error: no CA",
            ),
            (container(json!({"running": {}})), "is not ready"),
        ] {
            let pod = serde_json::from_value(json!({"status": status})).unwrap();
            let [finding] = pod_trouble(&pod, &"a/main".parse().unwrap(), &[]).try_into().unwrap();
            assert!(finding.has_failed() && finding.detail.contains(cause), "{finding}");
        }
    }
}
