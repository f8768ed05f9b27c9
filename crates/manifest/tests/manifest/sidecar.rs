//! What injection puts in a pod, and which objects get it.

use borough_config::{keys, pod as names_in_pod};
use borough_manifest::{Outcome, inject};
use serde_json::{Value, json};

use crate::fixtures::*;

fn injected_spec(fields: Value) -> Value {
    first_object(&round_trip(&pod(fields)))["spec"].take()
}

fn proxy(fields: Value) -> Value {
    injected_spec(fields)["initContainers"][0].take()
}

/// A native sidecar is stopped when a Job's containers end, and after the app's on shutdown.
#[test]
fn the_proxy_neither_holds_up_a_job_nor_stops_before_the_app() {
    let spec = injected_spec(json!({"spec": {"restartPolicy": "Never"}}));
    assert_eq!(names(&spec["containers"]), ["app"]);
    assert_eq!(spec["initContainers"][0]["restartPolicy"], "Always");
    assert_eq!(spec["restartPolicy"], "Never");
}

#[test]
fn even_init_containers_wait_for_the_proxy_and_resolve_through_it() {
    let spec = injected_spec(json!({"spec": {"initContainers": [{"name": "migrate"}]}}));
    assert_eq!(names(&spec["initContainers"]), [names_in_pod::PROXY_CONTAINER, "migrate"]);
    assert_eq!(spec["initContainers"][0]["startupProbe"]["httpGet"]["path"], "/ready");
    let mount = json!({
        "name": "borough-state",
        "mountPath": "/etc/resolv.conf",
        "subPath": names_in_pod::RESOLV_CONF_FILE,
        "readOnly": true,
    });
    assert_eq!(spec["initContainers"][1]["volumeMounts"][0], mount);
    assert_eq!(spec["containers"][0]["volumeMounts"][0], mount);
}

#[test]
fn a_proxy_that_comes_before_its_plane_starts_and_is_not_restarted() {
    let spec = injected_spec(json!({}));
    let sources = &spec["volumes"][0]["projected"]["sources"];
    assert_eq!(sources[0]["serviceAccountToken"]["audience"], options().plane.identity_audience());
    assert_eq!(sources[1]["configMap"]["optional"], true);
    let patience = spec["initContainers"][0]["startupProbe"]["failureThreshold"].as_u64().unwrap();
    assert!(patience > 365 * 24 * 3600);
}

#[test]
fn the_apps_probes_variables_and_dns_settings_stay_as_they_are() {
    let app = json!({
        "name": "app",
        "env": [{"name": "HTTPS_PROXY", "value": "corp:3128"}, {"name": "LD_PRELOAD", "value": "/a"}],
        "envFrom": [{"configMapRef": {"name": "corp"}}],
        "readinessProbe": {"httpGet": {"port": 80}},
        "livenessProbe": {"grpc": {"port": 81}},
        "startupProbe": {"tcpSocket": {"port": 82}},
    });
    let dns = json!({"searches": ["svc.corp.example"]});
    let mut spec = injected_spec(json!({"spec": {"containers": [app], "dnsConfig": dns}}));
    assert!(!spec.to_string().contains("cluster.local"));
    assert_eq!(spec["dnsConfig"], dns);
    spec["containers"][0]
        .as_object_mut()
        .unwrap()
        .retain(|key, _| key != "volumeMounts" && key != "lifecycle");
    spec["containers"][0]["env"].as_array_mut().unwrap().truncate(2);
    assert_eq!(spec["containers"][0], app);
}

#[test]
fn no_empty_field_appears() {
    let text = round_trip(DEPLOYMENT).text;
    let empty = |line: &&str| ["{}", "[]", "null", "\"\""].iter().any(|end| line.ends_with(end));
    assert_eq!(text.lines().find(empty), None);
}

#[test]
fn no_uid_is_pinned() {
    let text = round_trip(DEPLOYMENT).text;
    assert!(["runAsUser", "runAsGroup", "fsGroup"].iter().all(|key| !text.contains(key)));
    let proxy = proxy(json!({"spec": {"securityContext": {"runAsUser": 1000}}}));
    assert_eq!(proxy["securityContext"].get("runAsUser"), None);
}

#[test]
fn the_proxy_does_not_inherit_root_from_its_pod() {
    let spec = injected_spec(json!({"spec": {"securityContext": {"runAsUser": 0}}}));
    assert_eq!(spec["initContainers"][0]["securityContext"]["runAsUser"], 65532);
    assert_eq!(spec["securityContext"]["runAsUser"], 0);
}

#[test]
fn a_digest_a_pull_secret_and_limits_can_be_set() {
    let original = pod(json!({"spec": {"imagePullSecrets": [{"name": "registry"}]}}));
    let spec = &first_object(&round_trip_with(&original, &other_options()))["spec"];
    assert_eq!(names(&spec["imagePullSecrets"]), ["registry", "no"]);
    let proxy = &spec["initContainers"][0];
    assert_eq!(proxy["image"], other_options().image.as_str());
    assert_eq!(proxy["imagePullPolicy"], "Never");
    assert_eq!(proxy["resources"]["limits"], json!({"cpu": "2", "memory": "128Mi"}));
    assert_eq!(proxy["env"][2], json!({"name": names_in_pod::LOG_VARIABLE, "value": "debug"}));
}

#[test]
fn a_pods_annotations_win_over_the_options() {
    let original = pod(json!({"metadata": {"annotations": {
        "borough.mesh/proxy-cpu-request": "3",
        "borough.mesh/proxy-cpu-limit": "4",
        "borough.mesh/proxy-memory-request": "8Mi",
        "borough.mesh/proxy-memory-limit": "9Mi",
    }}}));
    let pod = first_object(&round_trip_with(&original, &other_options()));
    assert_eq!(
        pod["spec"]["initContainers"][0]["resources"],
        json!({"requests": {"cpu": "3", "memory": "8Mi"}, "limits": {"cpu": "4", "memory": "9Mi"}})
    );
}

#[test]
fn a_number_of_workers_reaches_the_proxy() {
    let annotations = json!({"borough.mesh/proxy-workers": "3"});
    let spec = injected_spec(json!({"metadata": {"annotations": annotations}}));
    let env = spec["initContainers"][0]["env"].as_array().unwrap();
    assert!(env.contains(&json!({"name": "BOROUGH_WORKERS", "value": "3"})), "{env:?}");
}

#[test]
fn the_sysctl_is_added_unless_the_pods_own_will_do() {
    let sysctls = |own: &Value| {
        let spec = injected_spec(json!({"spec": {"securityContext": {"sysctls": own}}}));
        spec["securityContext"]["sysctls"].clone()
    };
    let ours = json!({"name": "net.ipv4.ip_unprivileged_port_start", "value": "0"});
    let other = json!({"name": "net.ipv4.tcp_syncookies", "value": "1"});
    assert_eq!(sysctls(&json!([other])), json!([other, ours]));
    let slashes = json!({"name": "net/ipv4/ip_unprivileged_port_start", "value": "53"});
    for own in [json!([ours]), json!([slashes])] {
        assert_eq!(sysctls(&own), own);
    }
}

#[test]
fn every_workload_kind_is_injected() {
    let template = "{spec: {containers: [{name: app}]}}";
    let usual = format!("spec: {{selector: {{a: b}}, template: {template}}}");
    for (api_version, kind, body) in [
        ("v1", "Pod", "spec: {containers: [{name: app}]}".to_owned()),
        ("v1", "PodTemplate", format!("template: {template}")),
        ("v1", "ReplicationController", usual.clone()),
        ("apps/v1", "Deployment", usual.clone()),
        ("apps/v1", "ReplicaSet", usual.clone()),
        ("apps/v1", "StatefulSet", usual.clone()),
        ("apps/v1", "DaemonSet", usual.clone()),
        ("batch/v1", "Job", usual.clone()),
        ("batch/v1", "CronJob", format!("spec: {{jobTemplate: {{{usual}}}}}")),
    ] {
        let result = round_trip(&format!("apiVersion: {api_version}\nkind: {kind}\n{body}\n"));
        assert_eq!(result.notes[0].to_string(), format!("{kind} (document 1) injected"));
        assert!(result.text.contains(names_in_pod::PROXY_PROGRAM));
    }
}

#[test]
fn the_items_of_lists_and_typed_lists_are_injected() {
    let result = round_trip(
        "apiVersion: v1
kind: List
items:
- {apiVersion: v1, kind: Service, metadata: {name: s}}
- apiVersion: batch/v1
  kind: JobList
  items:
  - metadata: {name: j}
    spec:
      template:
        spec:
          containers:
          - name: app
",
    );
    assert_eq!(result.notes[0].to_string(), "Job/j (document 1) injected");
    let objects = result.objects().unwrap();
    assert_eq!(objects.iter().map(|o| &o["kind"]).collect::<Vec<_>>(), ["Service", "Job"]);
    assert_eq!(objects[1]["apiVersion"], "batch/v1");
}

#[test]
fn our_labels_stay_out_of_a_replication_controllers_default_selector() {
    let controller = |selector, labels| {
        format!(
            "apiVersion: v1\nkind: ReplicationController\nspec:\n{selector}  template:\n    \
             metadata: {{labels: {labels}}}\n    spec: {{containers: [{{name: app}}]}}\n"
        )
    };
    for selector in ["", "  selector:\n", "  selector: {}\n"] {
        let spec = &first_object(&round_trip(&controller(selector, "{app: web}")))["spec"];
        assert_eq!(spec["selector"], json!({"app": "web"}));
        assert_eq!(spec["template"]["metadata"]["labels"][keys::PLANE_NAME], "main");
    }
    let unlabelled = inject(controller("", "{}").as_bytes(), &options()).unwrap();
    assert!(matches!(outcomes(&unlabelled)[..], [Outcome::Skipped(_)]));
}
