//! The routes on the path: the server's own, and those of a Service with 50 rules, of which the load's
//! requests match only the last and are then split.

use serde_json::{Value, json};

use super::{client::PATH, network::SERVER};

pub const SERVICE: &str = "routed";
pub const STABLE: &str = "stable";
pub const CANARY: &str = "canary";
pub const CANARY_PERCENT: u64 = 10;
/// The app answers this with the caller's identity, and with the header `x-mark`.
pub const ECHO_PATH: &str = "/v1/echo";
/// What the server's route puts in that header, at that path.
pub const MARK: &str = "routed";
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
    let routes = rules
        .chunks(RULES_OF_A_ROUTE)
        .enumerate()
        .map(|(index, rules)| route(&format!("port-{port}-{index}"), SERVICE, port, rules));
    routes.collect()
}

/// An HTTPRoute for each port. The load matches its second rule.
pub fn of_server(ports: &[u16]) -> String {
    let routes = ports.iter().map(|&port| {
        let backends = json!([{"name": SERVER.name, "port": port}]);
        let changes = json!({"set": [{"name": "x-mark", "value": MARK}]});
        let echo = json!({
            "matches": [{"path": {"type": "Exact", "value": ECHO_PATH}}],
            "filters": [{"type": "RequestHeaderModifier", "requestHeaderModifier": changes}],
            "backendRefs": backends,
        });
        route(
            &format!("server-{port}"),
            SERVER.name,
            port,
            &[echo, json!({"backendRefs": backends})],
        )
    });
    routes.collect()
}

fn route(name: &str, service: &str, port: u16, rules: &[Value]) -> String {
    let route = json!({
        "apiVersion": "gateway.networking.k8s.io/v1",
        "kind": "HTTPRoute",
        "metadata": {"name": name},
        "spec": {
            "parentRefs": [{"group": "", "kind": "Service", "name": service, "port": port}],
            "rules": rules,
        },
    });
    format!("---\n{route}\n")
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
