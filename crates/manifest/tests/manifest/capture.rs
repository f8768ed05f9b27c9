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
fn by_default_the_launcher_goes_before_a_command_and_the_images_own_settings_still_apply() {
    let spec = injected(&[], json!({"command": ["sh", "sh"]}));
    let app = &spec["containers"][0];
    assert_eq!(app["command"], json!(["/.borough/launcher", "sh", "sh"]));
    assert_eq!(
        app["env"],
        json!([
            {"name": "BOROUGH_CONTAINER", "value": "app"},
            {"name": "LD_AUDIT", "value": "/.borough/takeover.so"},
        ])
    );
    let mounts = app["volumeMounts"].as_array().unwrap().iter().map(|mount| &mount["mountPath"]);
    assert_eq!(Vec::from_iter(mounts), ["/etc/resolv.conf", "/.borough"]);
}

#[test]
fn only_a_container_with_no_launcher_gets_the_library_preloaded() {
    let preload = [("takeover", "preload")];
    let all = "BOROUGH_CONTAINER LD_AUDIT LD_PRELOAD";
    assert_eq!(variables(&[], json!({})), all);
    assert_eq!(variables(&preload, json!({"command": ["sh"]})), all);
    assert_eq!(
        injected(&preload, json!({"command": ["sh"]}))["containers"][0]["command"],
        json!(["sh"])
    );
    assert_eq!(injected(&preload, json!({"image": "app:1"}))["containers"][0].get("command"), None);
    assert_eq!(variables(&[("takeover", "off")], json!({})), "");
}

#[test]
fn the_pods_own_variables_win_also_where_they_cannot_be_seen() {
    let own = json!({"env": [{"name": "LD_AUDIT", "value": "/a"}, {"name": "LD_PRELOAD", "value": "/b"}]});
    assert_eq!(variables(&[], own), "LD_AUDIT LD_PRELOAD BOROUGH_CONTAINER");
    let unseen = json!({"envFrom": [{"secretRef": {"name": "a"}}]});
    assert_eq!(variables(&[], unseen.clone()), "BOROUGH_CONTAINER LD_AUDIT");
    assert_eq!(
        variables(&[("takeover", "preload")], unseen),
        "BOROUGH_CONTAINER LD_AUDIT LD_PRELOAD"
    );
}

#[test]
fn proxy_variables_are_set_only_when_asked_for_and_never_beside_the_pods_own() {
    let on = [("proxy-variables", "on"), ("takeover", "off")];
    let unseen = json!({"envFrom": [{"secretRef": {"name": "a"}}]});
    assert_eq!(variables(&on, unseen), "HTTP_PROXY HTTPS_PROXY NO_PROXY");
    assert_eq!(
        variables(&on, json!({"env": [{"name": "https_proxy", "value": "corp"}]})),
        "https_proxy"
    );
    assert_eq!(variables(&on, json!({"env": [{"name": "no_proxy", "value": "*"}]})), "no_proxy");
    assert_eq!(variables(&[("proxy-variables", "off"), ("takeover", "off")], json!({})), "");
}

#[test]
fn the_proxy_is_told_the_containers_that_last_in_every_mode() {
    let spec = json!({
        "initContainers": [{"name": "migrate"}, {"name": "logs", "restartPolicy": "Always"}],
        "containers": [{"name": "web"}, {"name": "cache"}],
    });
    let expected = json!({"name": "BOROUGH_CONTAINERS", "value": "cache,logs,web"});
    for annotation in [("takeover", "launcher"), ("takeover", "off"), ("capture", "nftables")] {
        let pod = first_object(&round_trip(&manifest(&[annotation], spec.clone())));
        let mut containers = pod["spec"]["initContainers"].as_array().unwrap().iter();
        let proxy = containers.find(|container| container["name"] == "borough-proxy").unwrap();
        assert!(proxy["env"].as_array().unwrap().contains(&expected));
        assert_eq!(proxy["readinessProbe"]["httpGet"]["path"], "/enforced");
    }
}

#[test]
fn a_container_that_has_the_launchers_place_or_variables_is_skipped() {
    for (app, cause) in [
        (
            json!({"name": "app", "volumeMounts": [{"name": "v", "mountPath": "/.borough/"}]}),
            "its own /.borough",
        ),
        (json!({"name": "app", "env": [{"name": "BOROUGH_CONTAINER"}]}), "a variable named"),
    ] {
        let original = manifest(&[], json!({"containers": [app]}));
        let result = borough_manifest::inject(original.as_bytes(), &options()).unwrap();
        assert_eq!(result.text, original);
        assert!(result.notes[0].to_string().contains(cause), "{:?}", result.notes);
    }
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
        ("proxy-protocol-ports", "80;81"),
        ("proxy-protocol-ports", "7643"),
    ] {
        assert!(
            refusal(manifest(&[(key, value)], json!({}))).contains(&format!("borough.mesh/{key}"))
        );
    }
}
