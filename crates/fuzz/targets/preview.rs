//! Preview's merges, on a live object and a manifest with a NUL between them.

use borough_manifest::{
    only_document,
    preview::{self, Api, Cluster, Destination, Live, MAX_MARKDOWN_BYTES, Method, Options},
};
use serde_json::{Value, json};

const KINDS: [(&str, &[&str]); 3] = [
    ("v1", &["ConfigMap", "Secret", "Service", "Pod"]),
    ("apps/v1", &["Deployment", "StatefulSet"]),
    ("rbac.authorization.k8s.io/v1", &["Role", "RoleBinding"]),
];

pub fn seeds() -> Vec<Vec<u8>> {
    let pair = |version: &str, kind: &str, before: Value, after: Value| {
        let mut object = json!({"apiVersion": version, "kind": kind, "metadata": {"name": "a"}});
        let field = if kind == "Secret" { "data" } else { "spec" };
        object[field] = after;
        let wanted = object.to_string();
        object[field] = before;
        let owned =
            json!({"f:spec": {"f:ports": {r#"k:{"port":80}"#: {".": {}}}, "f:replicas": {}}});
        object["metadata"]["annotations"]["kubectl.kubernetes.io/last-applied-configuration"] =
            json!(object.to_string());
        object["metadata"]["managedFields"] = json!([{"manager": "helm", "operation": "Apply", "apiVersion": version, "fieldsV1": owned}]);
        format!("{object}\0{wanted}")
    };
    let pods = |replicas: u32, memory: &str| {
        let container =
            json!({"name": "a", "image": "a", "resources": {"limits": {"memory": memory}}});
        let template =
            json!({"metadata": {"labels": {"a": "b"}}, "spec": {"containers": [container]}});
        json!({"replicas": replicas, "selector": {"matchLabels": {"a": "b"}}, "template": template})
    };
    super::owned(&[
        pair("apps/v1", "Deployment", pods(1, "1Gi"), pods(2, "1e9")),
        pair("v1", "Service", json!({"ports": [{"port": 80}]}), json!({"type": "NodePort"})),
        pair("v1", "Secret", json!({"a": "YQ=="}), json!({"a": "Yg=="})),
        format!("{{}}\0{}", include_str!("../../../examples/policy.yaml")),
    ])
}

pub fn run(input: &[u8]) -> bool {
    let mut halves = input.splitn(2, |byte| *byte == 0);
    let live = halves.next().unwrap_or_default();
    let manifest = halves.next().unwrap_or_default();
    let namespace = "a".parse().unwrap();
    let plane = "a/main".parse().ok();
    let destination = Destination { namespace, is_named: false, plane, has_fences: true };
    let (Ok(live), Ok(objects)) =
        (only_document(live), preview::read(manifest, super::now(), &destination))
    else {
        return false;
    };
    let mut cluster = Cluster { apis: KINDS.map(api).into(), ..Cluster::default() };
    cluster.config_maps.insert("a".into(), vec![live.clone()]);
    let objects = objects.into_iter().flatten().collect();
    let Ok(wanted) = preview::pair(objects, None, &cluster, &destination) else { return false };
    // The API server gives no other.
    let is_object = live["metadata"].is_object();
    let live = if is_object { Live::Found(live) } else { Live::Absent };
    let pairs = Vec::from_iter(wanted.into_iter().map(|wanted| (wanted, live.clone())));
    for method in [Method::ClientSide, Method::ServerSide] {
        let options = Options { method: Some(method), ..Options::default() };
        let report = preview::preview(&pairs, &cluster, &options);
        let markdown = report.to_markdown();
        assert!(markdown.len() <= MAX_MARKDOWN_BYTES && !markdown.contains(['\x1b', '\r']));
        report.to_json();
    }
    true
}

fn api((version, kinds): (&str, &[&str])) -> (String, Api) {
    let resource = |kind| json!({"kind": kind, "name": format!("{kind}s"), "namespaced": true});
    let resources = json!({"resources": Value::from_iter(kinds.iter().map(resource))});
    (version.into(), Api { resources, openapi: Value::Null })
}
