//! The CLI as other programs run it.

use std::{os::unix::fs::symlink, process::Command};

use serde_json::{Value, json};

use crate::cli::run;

fn resource_list(spec: Value) -> String {
    let pod = json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "p"}, "spec": {"containers": [{"name": "a"}]}});
    json!({"apiVersion": "config.kubernetes.io/v1", "kind": "ResourceList", "items": [pod], "functionConfig": {"kind": "Inject", "spec": spec}}).to_string()
}

#[test]
fn the_kustomize_function_takes_the_flags_of_inject_as_its_spec() {
    let spec = json!({"offline": true, "plane": "a/main", "image": "b:1", "proxyCpuLimit": 2, "imagePullSecret": ["x", "y"], "accessLog": false});
    let pod = &run("kustomize", &resource_list(spec)).json()["items"][0]["spec"];
    assert_eq!(pod["initContainers"][0]["resources"]["limits"]["cpu"], "2");
    assert_eq!(pod["imagePullSecrets"], json!([{"name": "x"}, {"name": "y"}]));

    for (input, cause) in [
        (resource_list(json!({"offline": true, "imagee": "b:1"})), "--image"),
        (resource_list(json!({"offline": true, "image": "--help"})), "not a valid image"),
        (resource_list(json!({"image": {}})), "image must be text"),
        (resource_list(Value::Null), "must be a mapping"),
        ("kind: Pod".into(), "no ResourceList"),
        ("kind: ResourceList\n---\nkind: Pod".into(), "one document"),
    ] {
        run("kustomize", &input).fails_with(cause);
    }
}

#[test]
fn under_kubectls_name_for_a_plugin_the_help_says_kubectl() {
    let dir = tempfile::tempdir().unwrap();
    let plugin = dir.path().join("kubectl-borough");
    symlink(env!("CARGO_BIN_EXE_borough"), &plugin).unwrap();
    let help = Command::new(plugin).args(["stat", "--help"]).output().unwrap().stdout;
    assert!(String::from_utf8(help).unwrap().contains("Usage: kubectl borough stat"));
}

#[test]
fn a_plane_has_one_to_three_replicas_and_consent_to_injection_is_spelled_out() {
    for replicas in [0, 4] {
        run(&format!("install -n a --image b:1 --replicas {replicas}"), "")
            .fails_with("1 to 3 replicas");
    }
    let [plain, with_it] =
        ["", " --auto-inject"].map(|flag| run(&format!("enroll -n b --plane a/main{flag}"), ""));
    assert!(plain.err.contains("cannot read Secrets") && !plain.out.contains("deployments"));
    assert!(with_it.err.contains("amounts to `edit`") && with_it.out.contains("deployments"));
}

#[test]
fn the_chart_and_the_helm_plugin_have_the_programs_version() {
    for file in [
        include_str!("../../charts/borough/Chart.yaml"),
        include_str!("../../plugins/helm/plugin.yaml"),
    ] {
        assert!(file.contains(&format!("\nversion: {}\n", borough_config::VERSION)));
    }
}
