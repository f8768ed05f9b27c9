//! The gateway in the commands that need no cluster.

use serde_json::{Value, json};

use crate::{
    cli::{run, run_in, start_demo},
    documents::{bundle, carried},
};

const INSTALL: &str = "install -n shop --image a:1 --offline -o json";
const TRUST: &str = "federation trust - --offline --plane shop/main --namespaces bank -o json";

/// A bundle that has `fields` in place of its endpoint.
fn bundle_with(fields: Value) -> String {
    let mut bundle: Value = serde_saphyr::from_str(&bundle().0).unwrap();
    let spec = bundle["spec"].as_object_mut().unwrap();
    spec.remove("endpoint");
    spec.extend(fields.as_object().unwrap().clone());
    bundle.to_string()
}

fn gateways(kind: &str, flags: &str) -> Value {
    let list = run(&format!("{INSTALL} {flags}"), "").json();
    let mut objects = list["items"].as_array().unwrap().iter();
    let is_it = |object: &&Value| {
        object["kind"] == kind && object["metadata"]["name"] == "borough-main-gateway"
    };
    objects.find(is_it).unwrap().clone()
}

#[test]
fn the_flags_of_install_reach_the_gateways_service() {
    let flags = "--gateway --gateway-port 443 --gateway-node-port 30443 --gateway-annotation a.test/b=c=d --gateway-source-range 192.0.2.7";
    let service = gateways("Service", flags);
    assert_eq!(service["metadata"]["annotations"]["a.test/b"], "c=d");
    assert_eq!(service["spec"]["type"], "LoadBalancer");
    assert_eq!(service["spec"]["loadBalancerSourceRanges"], json!(["192.0.2.7/32"]));
    assert_eq!(
        service["spec"]["ports"],
        json!([{"name": "tls", "port": 443, "targetPort": 7647, "nodePort": 30443}])
    );
}

#[test]
fn install_refuses_a_gateway_that_could_not_be_applied() {
    for (flags, cause) in [
        ("--gateway-replicas 3", "--gateway"),
        ("--gateway --gateway-replicas 0", "1 to 8 replicas"),
        ("--gateway --gateway-replicas 9", "1 to 8 replicas"),
        ("--gateway --gateway-workers 17", "a number of workers from 1 to 16"),
        ("--gateway --gateway-port 0", "--gateway-port"),
        ("--gateway --gateway-service-type Ingress", "LoadBalancer, NodePort or ClusterIP"),
        ("--gateway --gateway-service-type ClusterIP --gateway-node-port 30443", "no node port"),
        (
            "--gateway --gateway-service-type NodePort --gateway-source-range 10.0.0.0/8",
            "only a LoadBalancer",
        ),
        ("--gateway --gateway-source-range 10.0.0.1/8", "no host bits"),
        ("--gateway --gateway-annotation a", "KEY=VALUE"),
        ("--gateway --gateway-annotation a/b/c=d", "[DOMAIN/]NAME"),
        ("--gateway --gateway-annotation borough.mesh/capture=on", "not under borough.mesh/"),
        ("--gateway --gateway-annotation a=1 --gateway-annotation a=2", "given twice"),
        ("--gateway --gateway-memory-request 1Gi", "above the limit"),
    ] {
        run(&format!("{INSTALL} {flags}"), "").fails_with(cause);
    }
}

#[test]
fn trust_passes_on_that_the_peer_is_behind_a_gateway() {
    let ran = run(TRUST, &bundle_with(json!({"gateway": true, "endpoint": "mesh.test:443"})));
    assert!(ran.err.contains("mesh.test:443, its gateway"), "{}", ran.err);
    let spec = &carried(&ran.json())["spec"];
    assert!(spec["gateway"] == true && spec["endpoint"] == "mesh.test:443", "{spec}");
}

#[test]
fn trust_takes_a_gateway_with_no_endpoint() {
    let ran = run(TRUST, &bundle_with(json!({"gateway": true})));
    assert!(ran.err.contains("its gateway dials ours"), "{}", ran.err);
    let spec = &carried(&ran.json())["spec"];
    assert!(spec.get("endpoint").is_none() && spec["cluster"] == "other", "{spec}");
}

#[test]
fn a_bundle_with_neither_a_gateway_nor_an_endpoint_is_refused() {
    let bundle = bundle_with(json!({}));
    run(TRUST, &bundle).fails_with("`gateway: true`");
    let validated = run("validate -", &bundle);
    assert_eq!(validated.code, 1);
    assert!((validated.out + &validated.err).contains("`gateway: true`"));
}

#[test]
fn federation_status_shows_each_hop_of_the_demos_path() {
    let home = tempfile::tempdir().unwrap();
    let _demo = start_demo(home.path());
    let status = |flags: &str| run_in(home.path(), &format!("federation status {flags}"), "");

    let open_side = status("--demo -o json").json();
    assert_eq!(open_side["gatewayPods"][0]["connected"], true, "{open_side}");
    let bank = &open_side["peers"][0];
    assert!(bank["gateway"] == true && bank["endpoint"].is_null(), "{bank}");
    assert_eq!(bank["links"][0]["dialled"], false, "{bank}");

    let path = status("--demo=banker -o json").json()["peers"][0]["path"].take();
    let hops = path.as_array().unwrap();
    let names = Vec::from_iter(hops.iter().map(|hop| hop["hop"].as_str().unwrap()));
    assert_eq!(names, ["gateway", "link", "peerGateway", "peerPlane", "pod"]);
    assert!(hops.iter().all(|hop| hop["state"] == "ok"), "{path}");
    let text = status("--demo=banker").ok();
    assert!(text.contains("ok        the peer's gateway"), "{text}");
}

#[test]
fn revoking_the_gateways_account_names_its_pods() {
    let home = tempfile::tempdir().unwrap();
    let _demo = start_demo(home.path());
    let revoked = run_in(home.path(), "ca --demo revoke sa/borough.shop.main.gateway -o json", "");
    assert_eq!(revoked.json()["pods"], json!(["borough-main-gateway-1"]));
}
