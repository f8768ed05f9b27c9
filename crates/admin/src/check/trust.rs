//! Faults of what proxies trust: a deleted trust ConfigMap, and a CA that was replaced under them.

use std::time::{Duration, SystemTime};

use borough_api::{Client, v1::HealthResponse};
use borough_cluster::kubernetes::timed;
use borough_config::{Namespace, PlaneRef, Role, keys};
use borough_pki::RootSet;
use serde_json::Value;

use super::{finding::Finding, health::some_of};
use crate::live::{CONFIG_MAP, LiveNamespace, items, name_of};

/// Proxies follow a new CA within minutes. One that is away after this long has another fault.
const REPLACEMENT_MATTERS_FOR: Duration = Duration::from_secs(3600);

/// Reports a trust ConfigMap that is gone from a namespace which still has the agent's account.
pub(super) async fn deleted_config_map(
    live: LiveNamespace<'_>,
    plane: &PlaneRef,
) -> Option<Finding> {
    let exists = async |kind, role| {
        let found = timed(live.api(kind).get_metadata_opt(&plane.object_name(role))).await;
        found.ok().map(|found| found.is_some())
    };
    let is_deleted = !exists(CONFIG_MAP, Role::Trust).await?
        && exists(("v1", "ServiceAccount"), Role::Agent).await?;
    is_deleted.then(|| put_back(plane, live.namespace))
}

/// The remedy is not `install` or `enroll`, which would take back each flag that is not repeated.
fn put_back(plane: &PlaneRef, namespace: &Namespace) -> Finding {
    let name = plane.object_name(Role::Trust);
    let labels = [
        (keys::PLANE_NAMESPACE, plane.namespace.as_str()),
        (keys::PLANE_NAME, plane.name.as_str()),
        (keys::ROLE, Role::Trust.as_str()),
    ];
    let labels = labels.map(|(key, value)| format!("{key}={value}")).join(" ");
    Finding::failed(
        "trust",
        format!("the ConfigMap {name} is missing, so no new meshed pod starts in {namespace}"),
        format!(
            "Apply the manifest or chart that made it again. Or make it empty, for the plane to fill: kubectl create configmap -n {namespace} {name} && kubectl label configmap -n {namespace} {name} {labels}"
        ),
    )
}

/// Reports the proxies that are not connected because they were certified by an earlier CA.
pub(super) async fn replaced_ca(
    live: LiveNamespace<'_>,
    client: &Client,
    health: &HealthResponse,
) -> Option<Finding> {
    let away = health.proxies.iter().filter(|proxy| !proxy.connected && !proxy.revoked);
    let away = Vec::from_iter(away.map(|proxy| proxy.pod.as_str()));
    if away.is_empty() {
        return None;
    }
    let created = RootSet::of_record(&client.trust_record().await.ok()?).ok()?.created()?;
    let mut pods = live.meshed_pods(client.plane()).await.ok()?;
    pods.retain(|pod| away.contains(&name_of(pod)));
    left_behind(client.plane(), &pods, created, SystemTime::now())
}

fn left_behind(
    plane: &PlaneRef,
    away: &[Value],
    created: SystemTime,
    now: SystemTime,
) -> Option<Finding> {
    let older = away.iter().filter(|pod| initialized_at(pod).is_some_and(|time| time < created));
    let older = Vec::from_iter(older.map(name_of));
    (!older.is_empty() && now < created + REPLACEMENT_MATTERS_FOR).then(|| {
        Finding::failed(
            "ca",
            format!(
                "the CA was replaced at {}, and these pods still trust the one before: {}",
                humantime::format_rfc3339_seconds(created),
                some_of(&older)
            ),
            format!(
                "They follow in a minute or two, when the kubelet brings the new roots. Each peer must trust a new bundle. If it was a mistake, go back to a backup: {}",
                plane.ca_command("restore FILE --replace")
            ),
        )
    })
}

/// A pod is initialized only once its proxy has a certificate.
fn initialized_at(pod: &Value) -> Option<SystemTime> {
    let condition = items(&pod["status"]["conditions"])
        .iter()
        .find(|condition| condition["type"] == "Initialized" && condition["status"] == "True")?;
    humantime::parse_rfc3339(condition["lastTransitionTime"].as_str()?).ok()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn is_blamed(status: &str, since: &str, now: &str) -> bool {
        let at = |time| format!("2030-01-01T{time}:00Z");
        let time = |time| humantime::parse_rfc3339(&at(time)).unwrap();
        let condition =
            json!({"type": "Initialized", "status": status, "lastTransitionTime": at(since)});
        let pod = json!({"metadata": {"name": "web"}, "status": {"conditions": [condition]}});
        left_behind(&"a/main".parse().unwrap(), &[pod], time("12:00"), time(now)).is_some()
    }

    #[test]
    fn a_new_ca_is_the_cause_only_for_a_pod_that_was_certified_before_it() {
        assert!(is_blamed("True", "11:00", "12:01"));
        assert!(!is_blamed("True", "12:01", "12:02"));
        assert!(!is_blamed("False", "11:00", "12:01"));
    }

    #[test]
    fn a_ca_that_is_over_an_hour_old_is_not_the_cause() {
        assert!(!is_blamed("True", "11:00", "13:01"));
    }
}
