//! The pods that ask for the SPIFFE Workload API, and whose proxies do not serve it.

use borough_api::v1::{HealthResponse, ProxyHealth};
use serde_json::json;

use super::{finding::Finding, health::some_of};

pub(super) fn examine(health: &HealthResponse) -> Vec<Finding> {
    let finding = |is_affected: fn(&ProxyHealth) -> bool, cause: &str, why: &str, remedy: &str| {
        let affected = health.proxies.iter().filter(|proxy| is_affected(proxy));
        let pods = Vec::from_iter(affected.map(|proxy| proxy.pod.as_str()));
        let detail = format!("{}: the Workload API is asked for, but {why}", some_of(&pods));
        (!pods.is_empty()).then(|| Finding {
            extra: Some(json!({"cause": cause, "pods": pods})),
            ..Finding::failed("svid", detail, remedy)
        })
    };
    let too_old = finding(
        |proxy| proxy.is_too_old_for_workload_api,
        "needsNewerProxy",
        "the proxy is too old to serve it",
        "Update the proxies with: borough update | kubectl apply -f -",
    );
    let no_socket = finding(
        |proxy| proxy.lacks_workload_api_socket,
        "noSocket",
        "the pod was injected without its socket",
        "Put the annotation on the pod template, and inject again.",
    );
    too_old.into_iter().chain(no_socket).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pod_with_an_old_proxy_or_no_socket_fails_and_any_other_is_not_named() {
        let pod = |name: &str| ProxyHealth { pod: name.into(), ..ProxyHealth::default() };
        let proxies = vec![
            pod("fine"),
            ProxyHealth { is_too_old_for_workload_api: true, ..pod("old") },
            ProxyHealth { lacks_workload_api_socket: true, ..pod("late") },
        ];
        let findings = examine(&HealthResponse { proxies, ..HealthResponse::default() });
        assert!(findings.iter().all(Finding::has_failed));
        let named = findings.iter().map(|finding| finding.detail.split(':').next().unwrap());
        assert_eq!(Vec::from_iter(named), ["old", "late"]);
    }
}
