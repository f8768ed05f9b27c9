//! What goes round the mesh is named.

use serde_json::json;

use crate::harness::{
    app::App,
    tenant::{Tenant, text},
    wait::eventually,
};

#[test]
fn an_unlaunched_programs_dial_of_an_address_shows_as_plaintext_and_an_alias_is_meshed() {
    let tenant = Tenant::with_plane("round");
    let api = App::site("api", "0.0.0.0:8080").annotation("borough.mesh/takeover", "off");
    tenant.deploy(&[api.service(80, 8080)]);
    // `kubectl exec` runs the static wget outside the launcher.
    tenant.deploy(&["by-pod", "by-service", "by-alias"].map(App::idle));
    let cluster_ip = text(&tenant.admin.get("service api")["spec"]["clusterIP"]).to_owned();
    tenant.fetch("by-pod", &format!("http://{}:8080/cgi-bin/who", tenant.pod_ip("api"))).succeeds();
    tenant.fetch("by-service", &format!("http://{cluster_ip}/cgi-bin/who")).succeeds();

    let domain = tenant.exec("by-alias", r"grep -o ' svc\.[^ ]*' /etc/resolv.conf").succeeds();
    let alias = format!(
        "create service externalname alias --external-name api.{}.{}",
        tenant.namespace,
        domain.trim()
    );
    tenant.admin.kubectl(&alias).succeeds();
    eventually("the alias resolves", || {
        tenant.fetch("by-alias", "http://alias/cgi-bin/who").attempt()
    });

    let edges = tenant.await_edges(
        "",
        &["by-pod api plaintext", "by-service api plaintext", "by-alias api mtls"],
    );
    assert!(!edges.contains(&"by-alias api plaintext".to_owned()), "{edges:?}");
    tenant.await_finding("warning", &[&tenant.pod_name("api"), "8080 open around the proxy"]);
}

#[test]
fn check_names_a_network_policy_that_shuts_out_the_tunnel_or_that_the_tunnel_gets_round() {
    let tenant = Tenant::with_plane("fence");
    tenant.deploy(&[App::idle("api")
        .container("ports", json!([{"containerPort": 8080}, {"containerPort": 9090}]))]);
    for (ports, words) in [
        (json!([{"port": 8080}]), "keeps the mesh out of api-"),
        (json!([{"port": 8080}, {"port": 7643}]), "closes port 9090 of api-"),
    ] {
        let spec =
            json!({"podSelector": {"matchLabels": {"app": "api"}}, "ingress": [{"ports": ports}]});
        tenant.admin.apply(json!({"apiVersion": "networking.k8s.io/v1", "kind": "NetworkPolicy", "metadata": {"name": "fence"}, "spec": spec}));
        tenant.await_finding("warning", &["NetworkPolicy fence", words]);
    }
}
