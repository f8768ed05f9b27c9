//! Borough on nodes that enforce NetworkPolicies.

use anyhow::ensure;
use serde_json::{Value, json};

use crate::harness::{app::App, environment, tenant::Tenant, traffic::who, wait::eventually};

fn apply(tenant: &Tenant, name: &str, spec: Value) {
    let kind = "NetworkPolicy";
    let metadata = json!({"name": name});
    tenant.admin.apply(
        json!({"apiVersion": "networking.k8s.io/v1", "kind": kind, "metadata": metadata, "spec": spec}),
    );
}

/// A NetworkPolicy drops packets, so the call gets no answer at all.
#[track_caller]
fn await_silence(tenant: &Tenant, app: &str, host: &str) {
    let script = format!("timeout 2 wget -q -O /dev/null {}; echo $?", who(host));
    eventually(&format!("the calls of {app} to {host} time out"), || {
        let status = tenant.exec(app, &script).attempt()?;
        ensure!(status.trim() == "143", "wget ends with {status}");
        Ok(())
    });
}

fn site(name: &str) -> App {
    App::site(name, "8080").service(80, 8080)
}

#[test]
fn a_protected_workload_that_loses_its_proxy_is_closed_by_its_fence() {
    let tenant = Tenant::with_plane("fenced");
    tenant.deploy(&[site("api").unmeshed(), App::idle("stranger").unmeshed()]);
    tenant.await_call("stranger", "api");

    tenant.enforce_policy("api", json!({"app": "api"}));
    await_silence(&tenant, "stranger", "api");

    tenant.deploy(&[site("api"), App::idle("web")]);
    tenant.await_call("web", "api");
}

#[test]
fn under_default_deny_the_ports_that_the_manual_names_are_enough() {
    let home = Tenant::new("denied");
    let member = home.candidate("denied-member");
    let tcp = |port: u16| json!({"protocol": "TCP", "port": port});
    let every_pod = json!([{"namespaceSelector": {}}]);
    let outside = json!([{"ipBlock": {"cidr": "0.0.0.0/0"}}]);
    let mesh = [tcp(7643), tcp(7444)];
    for tenant in [&home, &member] {
        let dns = json!({"to": outside, "ports": [{"protocol": "UDP", "port": 53}, tcp(53)]});
        let spec = json!({
            "podSelector": {},
            "ingress": [{"from": every_pod, "ports": mesh}],
            "egress": [{"to": every_pod, "ports": mesh}, dns],
        });
        apply(tenant, "mesh-only", spec);
    }
    let to_api_server = json!({
        "podSelector": {"matchExpressions": [{"key": "statefulset.kubernetes.io/pod-name", "operator": "Exists"}]},
        "policyTypes": ["Egress"],
        "egress": [{"to": outside, "ports": [tcp(6443)]}],
    });
    apply(&home, "plane", to_api_server);

    home.install("--replicas 2");
    home.admit(&[&member]);
    home.deploy(&[site("api")]);
    member.deploy(&[App::idle("web"), App::idle("stranger").unmeshed()]);
    member.await_call("web", &home.host("api"));
    await_silence(&member, "stranger", &home.host("api"));
    home.await_edges("", &["web api mtls"]);
    home.await_finding("ok", &["hears every other replica"]);
}

#[test]
fn the_fence_of_an_egress_holds_a_pod_with_no_proxy_and_leaves_the_mesh_open() {
    // It has both the cluster's DNS and the web server that stands for the outside.
    const CONTROL_HOST: &str = "10.200.0.1";
    let tenant = Tenant::with_plane("egress-fence");
    let admin = &tenant.admin;
    let outside = format!("{}:8080", environment::outside_host());
    let await_outside = || {
        let url = format!("http://{outside}/");
        eventually("rogue reaches the outside", || tenant.fetch("rogue", &url).attempt());
    };
    let enforce = |rule: Value| {
        let spec = json!({"selector": {}, "allow": [rule]});
        let egress = json!({"apiVersion": "borough.mesh/v1", "kind": "Egress", "metadata": {"name": "all"}, "spec": spec});
        admin.apply(admin.borough("render -").input(egress).succeeds());
    };
    let fence = format!("egress network-policy --dns {CONTROL_HOST}");
    tenant.deploy(&[App::idle("rogue").unmeshed()]);
    await_outside();

    // A host opens its port at public addresses only, and the web server's is private.
    enforce(json!({"hosts": ["api.example.com"], "ports": [8080]}));
    tenant.await_finding("failed", &["Egress all", "has no proxy"]);
    admin.apply(admin.borough(&fence).succeeds());
    await_silence(&tenant, "rogue", &outside);

    tenant.deploy(&[site("api"), App::idle("web")]);
    tenant.await_call("web", "api");
    let check = admin.borough("check").fails();
    assert!(!check.stdout().contains("borough.fence.all"), "{check}");

    enforce(json!({"networks": [CONTROL_HOST], "ports": [8080]}));
    tenant
        .await_finding("warning", &["borough.fence.all no longer matches", "--dns 10.200.0.1/32"]);
    admin.apply(admin.borough(&fence).succeeds());
    await_outside();

    let explain = format!("egress explain deploy/web {CONTROL_HOST}:8080");
    assert!(admin.borough(&explain).succeeds().contains("allow[0] of the Egress all"));
    let viewer = tenant.stranger("viewer");
    tenant.bind(&viewer, "view");
    for command in [&explain, &fence] {
        let refused = viewer.borough(command).fails();
        assert_eq!(refused.stdout(), "");
        refused.assert_says("borough grant stat");
    }
}
