//! An enforcing Policy is true, or it is loud.

use anyhow::{Context, ensure};
use serde_json::json;

use crate::harness::{
    app::App,
    tenant::{Tenant, items},
    wait::eventually,
};

#[test]
fn a_new_pod_with_an_open_port_is_not_ready_under_an_enforcing_policy() {
    let tenant = Tenant::with_plane("held");
    let redis = |name| {
        App::program(name, "redis")
            .container("ports", json!([{"containerPort": 6379}]))
            .ready_at(6379)
    };
    tenant.enforce_policy("all", json!({}));
    tenant.deploy(&[redis("covered")]);
    tenant.await_event("borough.policy.all", "Normal Enforcing", "enforced");

    let open = redis("open").annotation("borough.mesh/takeover", "off");
    tenant.inject(open.deployment(), "");
    eventually("an Event names the open port", || {
        let events = tenant.admin.get("events --field-selector type=Warning");
        let names_it = items(&events["items"]).iter().any(|event| {
            let [object, message] = [&event["involvedObject"]["name"], &event["message"]]
                .map(|field| field.as_str().unwrap_or_default());
            // The kubelet names the port too, if it probes before Redis listens.
            event["reason"] != "Unhealthy" && object.starts_with("open") && message.contains("6379")
        });
        ensure!(names_it, "{events:#}");
        Ok(())
    });
    eventually("the app itself is ready", || {
        let pod = tenant.pod("open");
        let status = pod.pointer("/status/containerStatuses/0").context("it has no status")?;
        ensure!(status["ready"] == true, "{status}");
        Ok(())
    });
    tenant
        .admin
        .kubectl("rollout status deploy/open --timeout 10s")
        .fails()
        .assert_says("timed out");

    tenant.admin.delete(open.deployment());
    tenant.deploy(&[redis("open")]);
}
