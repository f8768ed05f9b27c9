//! What is left alone, and what is said about it.

use borough_config::{keys, ports};
use borough_manifest::{Install, Outcome, inject, to_yaml, uninject};
use serde_json::json;

use crate::fixtures::*;

/// The notes on a manifest that must come through unchanged.
#[track_caller]
fn untouched(manifest: &str) -> String {
    let result = inject(manifest.as_bytes(), &options()).unwrap();
    assert_eq!(result.text, manifest);
    assert_eq!(uninject(manifest.as_bytes()).unwrap().text, manifest);
    result.notes.iter().map(|note| format!("{note}\n")).collect()
}

#[test]
fn a_document_with_no_pod_passes_byte_for_byte() {
    let others = "# head\n---\n\n---\nkind:   ConfigMap\r\ndata: {a: 'b' ,c: 0123}\n...\n--- # end";
    for manifest in ["", "\n", "# only a comment", "---", "\u{feff}a: b", "{}", others] {
        assert_eq!(untouched(manifest), "");
    }
    let text = round_trip(&format!("{others}\n{DEPLOYMENT}---\n{others}")).text;
    assert!(text.starts_with(others) && text.ends_with(others));
}

#[test]
fn a_pod_that_cannot_take_the_proxy_is_skipped_with_the_reason() {
    let app = |key: &str, item| json!({"spec": {"containers": [{"name": "app", key: [item]}]}});
    let sysctl = json!({"name": "net.ipv4.ip_unprivileged_port_start", "value": "80"});
    for (fields, reason) in [
        (json!({"metadata": {"annotations": {keys::INJECT: keys::OFF}}}), keys::INJECT),
        (json!({"spec": {"hostNetwork": true}}), "hostNetwork"),
        (json!({"spec": {"dnsPolicy": "Default"}}), "dnsPolicy"),
        (json!({"spec": {"dnsPolicy": "None", "dnsConfig": {"searches": ["corp"]}}}), "dnsPolicy"),
        (json!({"spec": {"os": {"name": "windows"}}}), "Windows"),
        (json!({"spec": {"nodeSelector": {"kubernetes.io/os": "windows"}}}), "Windows"),
        (app("ports", json!({"containerPort": ports::DNS})), "port 53"),
        (app("ports", json!({"containerPort": ports::TUNNEL})), "declares port"),
        (app("ports", json!({"containerPort": ports::HEALTH})), "declares port"),
        (app("volumeMounts", json!({"mountPath": "/etc//resolv.conf"})), "own /etc/resolv.conf"),
        (json!({"spec": {"securityContext": {"sysctls": [sysctl]}}}), "is \"80\""),
        (app("ports", json!({"name": "borough-tunnel"})), "port named borough-tunnel"),
        (json!({"spec": {"volumes": [{"name": "borough-state"}]}}), "volume named"),
        (json!({"spec": {"containers": [{"name": "borough-proxy"}]}}), "container named"),
        (json!({"metadata": {"labels": {keys::PLANE_NAME: "x"}}}), "label named"),
        (json!({"spec": {"initContainers": [{"name": "istio-proxy"}]}}), "another mesh"),
        (json!({"metadata": {"annotations": {"linkerd.io/inject": "enabled"}}}), "another mesh"),
    ] {
        let notes = untouched(&pod(fields));
        assert!(notes.starts_with("Pod/p (document 1) skipped: "), "{notes}");
        assert!(notes.contains(reason), "{notes}");
    }
}

#[test]
fn a_plane_gets_no_proxy_and_keeps_its_labels() {
    let install = Install::new(options().plane, options().image);
    assert!(untouched(&to_yaml(&install.objects().unwrap())).contains("skipped: it is a plane"));
}

#[test]
fn booleans_are_read_as_kubectl_reads_them() {
    let spec = "  hostNetwork: yes\n  containers: [{name: app}]\n";
    assert!(untouched(&pod_with_spec(spec)).contains("hostNetwork"));
    let quoted = pod(json!({"metadata": {"annotations": {keys::INJECT: keys::OFF}}}));
    let notes = untouched(&quoted.replace("\"off\"", "off"));
    assert!(notes.contains("skipped") && notes.contains("refuses a bare off"), "{notes}");
}

#[test]
fn an_unknown_kind_that_seems_to_hold_a_pod_is_named() {
    for (api_version, kind) in [("argoproj.io/v1", "Rollout"), ("example.test/v1", "Deployment")] {
        let manifest = DEPLOYMENT.replace("apps/v1", api_version).replace("Deployment", kind);
        assert!(untouched(&manifest).contains("seems to hold a pod template"));
    }
}

#[test]
fn a_patch_with_no_pod_spec_is_skipped() {
    let patch = "apiVersion: apps/v1\nkind: Deployment\nspec: {replicas: 2}\n";
    assert_eq!(untouched(patch), "Deployment (document 1) skipped: it has no pod spec\n");
}

#[test]
fn an_annotation_that_will_not_work_gets_a_warning() {
    let warns = |key: &str, value| {
        let result = round_trip(&pod(json!({"metadata": {"annotations": {key: value}}})));
        outcomes(&result).iter().any(|o| matches!(o, Outcome::Warning(text) if text.contains(key)))
    };
    for bad in [json!("http"), json!("80;81"), json!("0"), json!("70000"), json!(8080)] {
        assert!(warns(keys::LOOPBACK_PORTS, bad));
    }
    assert!(!warns(keys::LOOPBACK_PORTS, json!("8080, 9090")));
    assert!(warns(keys::INJECT, json!("false")));

    let misplaced = format!("  annotations: {{{}: 'off'}}\n  name: web ", keys::INJECT);
    let notes = round_trip(&DEPLOYMENT.replace("  name: web ", &misplaced)).notes;
    assert!(notes[1].to_string().contains("only on the pod template"));
}

#[test]
fn a_note_is_one_line_with_no_control_characters() {
    let result = round_trip(&pod(json!({"metadata": {"name": "a\n\x1b[2J\u{202e}"}})));
    assert_eq!(result.notes[0].to_string(), r"Pod/a\n\u{1b}[2J\u{202e} (document 1) injected");
}

#[test]
fn a_workload_outside_the_planes_namespace_gets_a_warning() {
    let warns = |namespace: &str| {
        let result = round_trip(&pod(json!({"metadata": {"namespace": namespace}})));
        outcomes(&result).iter().any(|outcome| matches!(outcome, Outcome::Warning(_)))
    };
    assert_eq!(["team-a", "other"].map(warns), [false, true]);
}
