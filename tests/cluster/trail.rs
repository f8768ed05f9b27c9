//! The plane's audit trail and a proxy's access log, as `kubectl logs` gives them.

use anyhow::Context;
use serde_json::{Value, json};

use crate::harness::{app, grpc::Call, tenant::Tenant, wait::eventually};

/// Waits for a JSON line that has all of these fields.
#[track_caller]
fn await_line(tenant: &Tenant, source: &str, fields: Value) -> Value {
    eventually(&format!("{source} logs {fields}"), || {
        let log = tenant.admin.kubectl("logs").words(source).attempt()?;
        let mut lines = log.lines().filter_map(|line| serde_json::from_str::<Value>(line).ok());
        let wanted = fields.as_object().unwrap();
        lines
            .find(|line| wanted.iter().all(|(key, value)| line[key] == *value))
            .context(log.clone())
    })
}

#[test]
fn each_decision_and_certificate_leaves_a_line_with_no_token_at_any_log_level() {
    const PLANE: &str = "borough-main-0";
    let tenant = Tenant::new("trail");
    tenant.install("--log-level error");
    tenant.inject(app::example(), "--access-log");
    ["deploy/api", "deploy/web"].iter().for_each(|it| tenant.await_rollout(it));

    let (ticket, forwarded) = (tenant.ticket("stat"), tenant.kubernetes_token("web"));
    Call::edges(&tenant).token(&ticket).answer().unwrap();
    Call::tap(&tenant).token(&tenant.ticket("tap")).answer().unwrap();
    Call::tap(&tenant).token(&forwarded).refused("PermissionDenied");
    Call::stat(&tenant).refused("Unauthenticated");

    let (namespace, uid) = (&tenant.namespace, &tenant.pod("web")["metadata"]["uid"]);
    let allowed = await_line(
        &tenant,
        PLANE,
        json!({"event": "stat", "method": "Edges", "outcome": "allowed", "namespace": namespace, "proof": "ticket"}),
    );
    assert!(allowed["tokenId"].is_string() && allowed["timestamp"].is_string(), "{allowed}");
    for fields in [
        json!({"event": "tap", "outcome": "allowed"}),
        json!({"event": "tap", "outcome": "refused", "code": "PermissionDenied", "caller": format!("system:serviceaccount:{namespace}:web")}),
        json!({"event": "stat", "outcome": "refused", "code": "Unauthenticated", "caller": null}),
        json!({"event": "certificate", "outcome": "issued", "identity": tenant.spiffe_id("web"), "podUid": uid}),
    ] {
        await_line(&tenant, PLANE, fields);
    }
    let log = tenant.admin.kubectl("logs").arg(PLANE).succeeds();
    assert!(!log.contains(ticket.trim()) && !log.contains(forwarded.trim()));

    let request = json!({"type": "request", "direction": "inbound", "path": "/index.html", "status": 200, "remoteId": tenant.spiffe_id("web")});
    await_line(&tenant, "deploy/api -c borough-proxy", request);
}
