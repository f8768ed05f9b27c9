//! How many workers the proxies use.

use borough_api::v1::{HealthResponse, ProxyHealth};
use borough_config::{Namespace, keys::PROXY_WORKERS};
use serde_json::json;

use super::{finding::Finding, health::some_of};

pub(super) fn examine(health: &HealthResponse, namespace: &Namespace) -> Vec<Finding> {
    in_use(health).into_iter().chain(too_old(health, namespace)).collect()
}

fn too_old(health: &HealthResponse, namespace: &Namespace) -> Option<Finding> {
    let old = health.proxies.iter().filter(|proxy| proxy.is_too_old_for_workers);
    let pods = Vec::from_iter(old.map(|proxy| proxy.pod.as_str()));
    let detail =
        format!("{}: the proxy is too old for {PROXY_WORKERS}, and has one worker", some_of(&pods));
    let remedy =
        format!("Update the proxies with: borough update -n {namespace} | kubectl apply -f -");
    (!pods.is_empty()).then(|| Finding {
        extra: Some(json!({"cause": "needsNewerProxy", "pods": pods})),
        ..Finding::warning("workers", detail, remedy)
    })
}

/// Says nothing while no proxy may have more than one.
fn in_use(health: &HealthResponse) -> Option<Finding> {
    let describe = |proxy: &ProxyHealth| {
        format!("{} uses {} of {}", proxy.pod, proxy.workers, proxy.max_workers)
    };
    let several = health.proxies.iter().filter(|proxy| proxy.connected && proxy.max_workers > 1);
    let lines = Vec::from_iter(several.map(describe));
    let lines = Vec::from_iter(lines.iter().map(String::as_str));
    (!lines.is_empty()).then(|| Finding::ok("workers", some_of(&lines)))
}
