//! What each way of capturing adds to the app's containers.

use serde_json::{Value, json};

use crate::fixtures::*;

fn manifest(annotations: &[(&str, &str)], spec: Value) -> String {
    let annotations: Value =
        annotations.iter().map(|(key, value)| (format!("borough.mesh/{key}"), *value)).collect();
    pod(json!({"metadata": {"annotations": annotations}, "spec": spec}))
}

fn injected(annotations: &[(&str, &str)], mut app: Value) -> Value {
    app["name"] = json!("app");
    first_object(&round_trip(&manifest(annotations, json!({"containers": [app]}))))["spec"].take()
}

fn variables(annotations: &[(&str, &str)], app: Value) -> String {
    injected(annotations, app)["containers"][0].get("env").map(names).unwrap_or_default().join(" ")
}

#[test]
fn the_pods_own_variables_win_also_where_they_cannot_be_seen() {
    let (own, unseen) = (
        json!({"env": [{"name": "https_proxy", "value": "corp"}]}),
        json!({"envFrom": [{"secretRef": {"name": "a"}}]}),
    );
    assert_eq!(variables(&[], json!({})), "LD_PRELOAD HTTP_PROXY HTTPS_PROXY NO_PROXY no_proxy");
    assert_eq!(
        variables(&[], json!({"env": [{"name": "no_proxy", "value": "*"}]})),
        "no_proxy LD_PRELOAD"
    );
    assert_eq!(variables(&[("proxy-variables", "on")], own), "https_proxy LD_PRELOAD");
    assert_eq!(variables(&[], unseen.clone()), "");
    assert_eq!(variables(&[("takeover", "preload")], unseen.clone()), "LD_PRELOAD");
    assert_eq!(variables(&[("proxy-variables", "on")], unseen), "HTTP_PROXY HTTPS_PROXY NO_PROXY");
    assert_eq!(variables(&[("takeover", "off"), ("proxy-variables", "off")], json!({})), "");
}

#[test]
fn the_launcher_goes_before_a_command_and_a_missing_one_is_named() {
    let launcher = [("takeover", "launcher")];
    let app = &injected(
        &launcher,
        json!({"command": ["sh", "sh"], "ports": [{"containerPort": 80}]}),
    )["containers"][0];
    assert_eq!(app["command"], json!(["/.borough/launcher", "sh", "sh"]));
    assert_eq!(app["env"][1], json!({"name": "BOROUGH_LAUNCHER_PORTS", "value": "80"}));
    let notes = round_trip(&manifest(&launcher, json!({}))).notes;
    assert!(notes[1].to_string().contains("container app has no command"));
}

#[test]
fn only_nftables_needs_a_privilege_and_its_user_is_the_proxys_alone() {
    let spec = injected(&[("capture", "nftables")], json!({}));
    assert_eq!(names(&spec["initContainers"]), ["borough-redirect", "borough-proxy"]);
    assert_eq!(
        (spec.to_string().matches("NET_ADMIN").count(), spec["containers"][0].get("env")),
        (1, None)
    );
    assert!(!injected(&[], json!({})).to_string().contains("NET_ADMIN"));
    assert!(
        refusal(manifest(
            &[("capture", "nftables")],
            json!({"securityContext": {"runAsUser": 7643}})
        ))
        .contains("user 7643")
    );
}

#[test]
fn a_server_pauses_before_it_stops_unless_it_has_a_hook_of_its_own() {
    let hook = |annotations, app| {
        injected(annotations, app)["containers"][0]["lifecycle"]["preStop"].take()
    };
    assert_eq!(hook(&[], json!({"lifecycle": {}})), json!({"sleep": {"seconds": 3}}));
    assert_eq!(
        hook(&[], json!({"lifecycle": {"preStop": {"sleep": {"seconds": 9}}}})),
        json!({"sleep": {"seconds": 9}})
    );
    assert_eq!(hook(&[("drain-seconds", "0")], json!({})), Value::Null);
    assert!(
        !round_trip(&manifest(&[], json!({"restartPolicy": "Never"}))).text.contains("preStop")
    );
}

#[test]
fn a_value_that_means_nothing_is_refused_by_name() {
    for (key, value) in [
        ("capture", "iptables"),
        ("takeover", "yes"),
        ("proxy-variables", "true"),
        ("drain-seconds", "31"),
    ] {
        assert!(
            refusal(manifest(&[(key, value)], json!({}))).contains(&format!("borough.mesh/{key}"))
        );
    }
}
