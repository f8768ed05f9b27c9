//! Whether the namespace's proxies use the post-quantum key exchange.

use borough_api::{units, v1::HealthResponse};
use borough_config::Namespace;
use serde_json::json;

use super::{finding::Finding, health::some_of};

const GROUP: &str = "X25519MLKEM768";

/// `None` if no proxy is connected.
pub(super) fn examine(health: &HealthResponse, namespace: &Namespace) -> Option<Finding> {
    let connected = Vec::from_iter(health.proxies.iter().filter(|proxy| proxy.connected));
    if connected.is_empty() {
        return None;
    }
    let classical = connected.iter().filter(|proxy| !proxy.is_post_quantum);
    let classical = Vec::from_iter(classical.map(|proxy| proxy.pod.as_str()));
    let finding = if classical.is_empty() {
        let proxies = units::count(connected.len(), "pod");
        let detail = format!("the plane and {proxies} use the post-quantum key exchange {GROUP}");
        Finding::ok("tls", detail)
    } else {
        let pods = some_of(&classical);
        Finding::warning(
            "tls",
            format!("the connections of {pods} use X25519 alone, which is not post-quantum"),
            format!(
                "Upgrade the plane, and then the proxies with: borough update -n {namespace} | kubectl apply -f -"
            ),
        )
    };
    Some(Finding { extra: Some(json!({"group": GROUP, "classicalPods": classical})), ..finding })
}
