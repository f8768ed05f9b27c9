//! A Service with no selector, whose EndpointSlice is written by hand.

use std::net::Ipv4Addr;

use borough_demo::sandbox::{PodSpec, eventually};
use serde_json::json;

use crate::{
    mesh::*,
    policy::{apply, assert_forbidden},
    tcp::pass,
};

/// The Service `by-hand`, whose endpoints are given by address alone.
fn list(mesh: &Mesh, addresses: &[Ipv4Addr]) {
    let service = json!({
        "apiVersion": "v1",
        "kind": "Service",
        "metadata": {"name": "by-hand", "namespace": "shop"},
        "spec": {"ports": [{"port": SERVICE_PORT}], "clusterIP": "127.0.0.97", "clusterIPs": ["127.0.0.97"]},
    });
    let labels = json!({"kubernetes.io/service-name": "by-hand"});
    let slice = json!({
        "apiVersion": "discovery.k8s.io/v1",
        "kind": "EndpointSlice",
        "metadata": {"name": "by-hand", "namespace": "shop", "labels": labels},
        "addressType": "IPv4",
        "ports": [{"port": APP_PORT}],
        "endpoints": Vec::from_iter(addresses.iter().map(|it| json!({"addresses": [it]}))),
    });
    mesh.sandbox.apply("by-hand", vec![service, slice]).unwrap();
}

#[tokio::test]
async fn a_meshed_pod_is_called_under_the_callers_identity_and_its_own_policy() {
    let mut mesh = Mesh::start().await;
    list(&mesh, &[mesh.api.address]);
    let only = |account| {
        format!("{{selector: {{app: api}}, allow: [{{from: [{{serviceAccount: {account}}}]}}]}}")
    };
    apply(&mut mesh, &only("web"), "Enforcing").await;
    let (mut client, mut server) = connection(&mesh.web, "by-hand", &mesh.app).await;
    pass(&mut client, &mut server, "x").await;

    apply(&mut mesh, &only("other"), "Enforcing").await;
    let mut client = mesh.web.connect("by-hand", SERVICE_PORT).await.unwrap();
    assert_forbidden(&mut client, "GET / HTTP/1.1\r\n\r\n").await;
}

#[tokio::test]
async fn an_endpoint_that_is_no_meshed_pod_is_called_in_plaintext() {
    let mut mesh = Mesh::start().await;
    let plain = mesh.sandbox.add_pod(PodSpec { meshed: false, ..PodSpec::meshed("plain", &[]) });
    let plain = plain.unwrap();
    let app = listen_in(&plain, APP_PORT);
    list(&mesh, &[mesh.api.address, plain.address]);

    let reached = eventually(async || {
        let client = mesh.web.connect("by-hand", SERVICE_PORT).await?;
        tokio::select! {
            accepted = app.accept() => Ok((client, accepted?.0)),
            _ = mesh.app.accept() => anyhow::bail!("it went to the meshed pod"),
        }
    });
    let (mut client, mut server) = soon(reached).await.unwrap();
    pass(&mut client, &mut server, "x").await;
}
