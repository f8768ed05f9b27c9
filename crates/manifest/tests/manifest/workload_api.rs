//! What a pod gets if it asks for the SPIFFE Workload API.

use borough_manifest::inject;
use serde_json::{Value, json};

use crate::fixtures::*;

const API: &str = "borough.mesh/workload-api";
const PEERS: &str = "borough.mesh/workload-api-peers";
const VARIABLE: &str = "SPIFFE_ENDPOINT_SOCKET";
const FOLDER: &str = "/var/run/borough/workload-api";
const SOCKET: &str = "unix:///var/run/borough/workload-api/socket";

fn manifest(annotations: Value, spec: Value) -> String {
    pod(json!({"metadata": {"annotations": annotations}, "spec": spec}))
}

fn values_of<'a>(container: &'a Value, name: &str) -> Vec<&'a Value> {
    let variables = container["env"].as_array().unwrap().iter();
    variables.filter(|variable| variable["name"] == name).map(|it| &it["value"]).collect()
}

#[test]
fn each_of_the_apps_containers_gets_the_socket_and_its_address() {
    let spec = json!({"initContainers": [{"name": "migrate", "image": "app:1"}]});
    let asking = manifest(json!({API: "on", PEERS: "bank, lab"}), spec);
    let spec = first_object(&round_trip(&asking))["spec"].take();
    let mount = json!({"name": "borough-state", "mountPath": FOLDER, "subPath": "workload-api", "readOnly": true});
    for container in [&spec["initContainers"][1], &spec["containers"][0]] {
        assert_eq!(values_of(container, VARIABLE), [SOCKET]);
        assert!(container["volumeMounts"].as_array().unwrap().contains(&mount));
    }
    assert_eq!(values_of(&spec["initContainers"][0], "BOROUGH_WORKLOAD_API"), ["true"]);
}

#[test]
fn a_pod_that_does_not_ask_gets_none_of_it() {
    for annotations in [json!({"a": "b"}), json!({API: "off", PEERS: "bank"})] {
        let spec = first_object(&round_trip(&manifest(annotations, json!({}))))["spec"].to_string();
        assert!(![VARIABLE, "WORKLOAD_API", FOLDER].iter().any(|it| spec.contains(it)), "{spec}");
    }
}

#[test]
fn a_containers_own_address_stays_through_inject_and_uninject() {
    for (switch, own) in [("on", "unix:///spire/agent.sock"), ("on", SOCKET), ("off", SOCKET)] {
        let app = json!({"name": "app", "env": [{"name": VARIABLE, "value": own}]});
        let injected = round_trip(&manifest(json!({API: switch}), json!({"containers": [app]})));
        assert_eq!(values_of(&first_object(&injected)["spec"]["containers"][0], VARIABLE), [own]);
    }
}

#[test]
fn beside_env_from_the_address_is_set_unless_the_container_names_its_source() {
    let variables_with = |env: Value| {
        let app = json!({"name": "app", "env": env, "envFrom": [{"configMapRef": {"name": "a"}}]});
        let injected = round_trip(&manifest(json!({API: "on"}), json!({"containers": [app]})));
        let env = first_object(&injected)["spec"]["containers"][0]["env"].take();
        Vec::from_iter(env.as_array().unwrap().iter().filter(|it| it["name"] == VARIABLE).cloned())
    };
    let ours = json!({"name": VARIABLE, "value": SOCKET});
    assert_eq!(variables_with(json!([{"name": "A", "value": "b"}])), [ours]);
    let source = json!({"configMapKeyRef": {"name": "a", "key": VARIABLE}});
    let own = json!({"name": VARIABLE, "valueFrom": source});
    assert_eq!(variables_with(json!([own])), [own]);
}

#[test]
fn injecting_again_follows_the_annotation() {
    let mut object = first_object(&round_trip(&manifest(json!({API: "on"}), json!({}))));
    object["metadata"]["annotations"][API] = json!("off");
    let again = inject(object.to_string().as_bytes(), &options()).unwrap();
    assert!(!again.text.contains(FOLDER) && !again.text.contains("WORKLOAD_API"));
}

#[test]
fn a_bad_value_is_refused_with_its_annotation_and_its_cause() {
    for (annotations, key, cause) in [
        (json!({API: "yes"}), API, "write \"on\" or \"off\""),
        (json!({API: "ON"}), API, "write \"on\" or \"off\""),
        (json!({API: true}), API, "in quotes"),
        (json!({API: "on", PEERS: "*"}), PEERS, "peer name"),
        (json!({API: "on", PEERS: "bank lab"}), PEERS, "peer name"),
        (json!({API: "on", PEERS: ["bank"]}), PEERS, "in quotes"),
        (json!({PEERS: "bank"}), PEERS, "it needs borough.mesh/workload-api: \"on\""),
    ] {
        let message = refusal(manifest(annotations, json!({})));
        assert!(message.contains(&format!("{key}: ")) && message.contains(cause), "{message}");
    }
}

#[test]
fn a_mount_in_the_sockets_place_is_refused() {
    let app = json!({"name": "app", "volumeMounts": [{"name": "own", "mountPath": FOLDER}]});
    let message = refusal(manifest(json!({API: "on"}), json!({"containers": [app]})));
    assert!(message.contains("container app mounts its own"), "{message}");
}
