//! A Service with 50 rules, of which the load's requests match only the last and are then split.

use serde_json::{Value, json};

use super::client::PATH;

pub const SERVICE: &str = "routed";
pub const STABLE: &str = "stable";
pub const CANARY: &str = "canary";
pub const CANARY_PERCENT: u64 = 10;
const RULES: usize = 50;
const RULES_OF_A_ROUTE: usize = 10;

/// The HTTPRoutes for one port, as a stream of YAML documents.
pub fn documents(port: u16) -> String {
    let backend = |name: &str, weight: u64| json!({"name": name, "port": port, "weight": weight});
    let miss =
        |number| json!({"matches": [near_miss(number)], "backendRefs": [backend(STABLE, 1)]});
    let mut rules = Vec::from_iter((1..RULES).map(miss));
    rules.push(json!({
        "matches": [{"path": {"value": "/v1"}}],
        "backendRefs": [backend(STABLE, 100 - CANARY_PERCENT), backend(CANARY, CANARY_PERCENT)],
    }));
    let routes = rules.chunks(RULES_OF_A_ROUTE).enumerate().map(|(index, rules)| {
        let route = json!({
            "apiVersion": "gateway.networking.k8s.io/v1",
            "kind": "HTTPRoute",
            "metadata": {"name": format!("port-{port}-{index}")},
            "spec": {
                "parentRefs": [{"group": "", "kind": "Service", "name": SERVICE, "port": port}],
                "rules": rules,
            },
        });
        format!("---\n{route}\n")
    });
    routes.collect()
}

/// A match that is more specific than the last rule's, so that every request is held against it.
fn near_miss(number: usize) -> Value {
    match number % 5 {
        0 => {
            json!({"path": {"value": PATH}, "headers": [{"name": "x-tenant", "value": number.to_string()}]})
        }
        1 => json!({"path": {"value": PATH}, "method": "DELETE"}),
        2 => json!({"path": {"type": "Exact", "value": format!("{PATH}/{number}")}}),
        _ => json!({"path": {"value": format!("{PATH}-{number}")}}),
    }
}
