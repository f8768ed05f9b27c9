//! Previews against a cluster in memory. Merging is held against a real API server elsewhere.

mod meaning;
mod output;

use std::time::SystemTime;

use borough_config::keys;
use borough_manifest::preview::{
    self, Action, Api, Cluster, Destination, Live, MAX_OBJECT_BYTES, MAX_OBJECTS, Method, Options,
    PairError, Reason, Report, Verdict,
};
use serde_json::{Value, json};

const KINDS: [(&str, &[&str]); 4] = [
    ("v1", &["ConfigMap", "Secret", "Service", "ServiceAccount"]),
    ("apps/v1", &["Deployment", "StatefulSet"]),
    ("batch/v1", &["CronJob"]),
    ("rbac.authorization.k8s.io/v1", &["Role", "RoleBinding"]),
];

fn destination() -> Destination {
    let plane = "team-a/main".parse().ok();
    Destination { namespace: "team-a".parse().unwrap(), is_named: false, plane, has_fences: true }
}

fn objects(text: &str) -> Vec<Value> {
    let read = preview::read(text.as_bytes(), SystemTime::now(), &destination()).unwrap();
    read.into_iter().map(Result::unwrap).collect()
}

/// It gives no schemas.
fn cluster() -> Cluster {
    let api = |kinds: &[&str]| {
        let resource = |kind: &&str| json!({"kind": kind, "name": kind.to_lowercase() + "s", "namespaced": true});
        Api {
            resources: json!({"resources": kinds.iter().map(resource).collect::<Value>()}),
            openapi: Value::Null,
        }
    };
    Cluster {
        apis: KINDS.map(|(version, kinds)| (version.to_owned(), api(kinds))).into(),
        ..Cluster::default()
    }
}

/// `live` is what the cluster holds, as if it had been applied client-side.
fn report_with(live: &str, base: Option<&str>, manifest: &str, read: fn(Live) -> Live) -> Report {
    let mut cluster = cluster();
    let mut live = objects(live);
    for object in &mut live {
        if object["metadata"]["namespace"].is_null() {
            object["metadata"]["namespace"] = json!("team-a");
        }
        object["metadata"]["annotations"]["kubectl.kubernetes.io/last-applied-configuration"] =
            json!(object.to_string());
    }
    for namespace in ["team-a", "store", "shop"] {
        let is_listed = |object: &&Value| {
            object["metadata"]["namespace"] == namespace && object["kind"] == "ConfigMap"
        };
        cluster
            .config_maps
            .insert(namespace.into(), live.iter().filter(is_listed).cloned().collect());
    }
    let wanted = preview::pair(objects(manifest), base.map(objects), &cluster, &destination());
    let found = wanted.unwrap().into_iter().map(|wanted| {
        let id = &wanted.id;
        let object = live
            .iter()
            .find(|object| object["kind"] == id.kind && object["metadata"]["name"] == id.name);
        (wanted, read(object.cloned().map_or(Live::Absent, Live::Found)))
    });
    let options = Options { method: Some(Method::ClientSide), ..Options::default() };
    preview::preview(&found.collect::<Vec<_>>(), &cluster, &options)
}

fn report(live: &str, manifest: &str) -> Report {
    report_with(live, None, manifest, |live| live)
}

fn config_map(name: &str, data: Value) -> String {
    json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": name}, "data": data})
        .to_string()
}

fn reasons(report: &Report) -> Vec<Reason> {
    report
        .objects
        .iter()
        .flat_map(|object| &object.failures)
        .map(|failure| failure.reason)
        .collect()
}

#[test]
fn an_object_that_cannot_be_addressed_is_refused_with_its_line() {
    let huge = format!(
        "{{apiVersion: v1, kind: A, metadata: {{name: a}}, a: {}}}",
        "a".repeat(MAX_OBJECT_BYTES)
    );
    let misplaced = format!(
        "{{apiVersion: v1, kind: ConfigMap, metadata: {{name: a, labels: {{{}: a}}}}}}",
        keys::DOCUMENT
    );
    for (text, words) in [
        ("just words", "apiVersion and kind"),
        ("{kind: A, metadata: {name: a}}", "apiVersion and kind"),
        ("{apiVersion: ../v1, kind: A, metadata: {name: a}}", "GROUP/VERSION"),
        ("{apiVersion: a/v1/secrets, kind: A, metadata: {name: a}}", "GROUP/VERSION"),
        ("{apiVersion: v1, kind: A, metadata: {generateName: a}}", "needs a name"),
        ("{apiVersion: v1, kind: A, metadata: [a]}", "needs a name"),
        ("{apiVersion: v1, kind: Pod, metadata: {name: a/exec}}", "no object can have"),
        ("{apiVersion: v1, kind: A, metadata: {name: ..}}", "no object can have"),
        ("{apiVersion: v1, kind: A, metadata: {name: a, namespace: a/b}}", "metadata.namespace"),
        ("{apiVersion: borough.mesh/v1, kind: Policy, metadata: {name: a}}", "selector"),
        (&misplaced, "a document's ConfigMap is named"),
        (&huge, "3 MiB at most"),
    ] {
        let read = preview::read(format!("\n{text}").as_bytes(), SystemTime::now(), &destination());
        let error = read.unwrap().remove(0).unwrap_err().to_string();
        assert!(error.contains("line 2") && error.contains(words), "{error}");
    }
}

#[test]
fn a_manifest_that_is_empty_too_long_repeated_or_misplaced_is_refused() {
    let named = Destination { is_named: true, ..destination() };
    let pair = |manifest| preview::pair(manifest, None, &cluster(), &named);
    let [one, other] =
        ["1", "2"].map(|value| objects(&config_map("a", json!({"a": value}))).remove(0));
    let mut elsewhere = one.clone();
    elsewhere["metadata"]["namespace"] = json!("team-b");
    assert_eq!(pair(vec![]).unwrap_err(), PairError::Empty);
    assert_eq!(pair(vec![one.clone(); MAX_OBJECTS + 1]).unwrap_err(), PairError::TooMany);
    assert!(matches!(pair(vec![one.clone(), other]), Err(PairError::Twice(_))));
    assert!(matches!(pair(vec![elsewhere]), Err(PairError::Elsewhere(_))));
    assert_eq!(pair(vec![one.clone(), one]).unwrap().len(), 1);
}

#[test]
fn an_object_that_only_the_base_has_goes_unless_it_is_gone() {
    let [kept, dropped, gone] = ["kept", "dropped", "gone"].map(|name| config_map(name, json!({})));
    let base = format!("{kept}{dropped}{gone}");
    let report = report_with(&format!("{kept}{dropped}"), Some(&base), &kept, |live| live);
    let actions: Vec<_> = report.objects.iter().map(|object| object.action).collect();
    assert_eq!(
        (actions, report.verdict()),
        (vec![Action::Unchanged, Action::Delete], Verdict::Changed)
    );
}

#[test]
fn an_object_that_cannot_be_read_is_neither_new_nor_unchanged() {
    let report = report_with("", None, &config_map("a", json!({})), |_| Live::Forbidden);
    assert_eq!(
        (report.objects[0].action, report.verdict()),
        (Action::NotCompared, Verdict::Unknown)
    );
    assert_eq!(report.verdict().exit_code(), 1);
}

#[test]
fn a_missing_kind_or_namespace_fails_unless_the_manifest_makes_it() {
    let widget = "{apiVersion: example.test/v1, kind: Widget, metadata: {name: a}}";
    assert_eq!(reasons(&report("", widget)), [Reason::UnknownKind]);
    let definition = "{apiVersion: apiextensions.k8s.io/v1, kind: CustomResourceDefinition, metadata: {name: a}, spec: {group: example.test, names: {kind: Widget}}}";
    let defined = &report("", &format!("{widget}\n---\n{definition}")).objects[0];
    assert!(defined.action == Action::Create && defined.unknowns[0].contains("no schema"));

    let homeless = |manifest: &str| report_with("", None, manifest, |_| Live::NoNamespace);
    let settings = config_map("a", json!({}));
    assert_eq!(reasons(&homeless(&settings)), [Reason::NoNamespace]);
    let home = "{apiVersion: v1, kind: Namespace, metadata: {name: team-a}}";
    assert_eq!(homeless(&format!("{settings}\n---\n{home}")).objects[0].action, Action::Create);
}

#[test]
fn a_manifest_too_large_for_its_annotation_fails_client_side() {
    let large = config_map("a", json!({"a": "a".repeat(256 << 10)}));
    assert_eq!(reasons(&report("", &large)), [Reason::Invalid]);
}

#[test]
fn what_may_hide_a_removal_is_not_called_unchanged() {
    let manifest = config_map("a", json!({"a": "1"}));
    let mut unchanged = report(&manifest, &manifest);
    assert_eq!(unchanged.verdict(), Verdict::Unchanged);
    unchanged.doubt_base(&["policy.yaml: line 3".into()]);
    assert_eq!(unchanged.verdict(), Verdict::Unknown);

    let mut by_helm = objects(&config_map("a", json!({"a": "1", "dropped": "2"}))).remove(0);
    by_helm["metadata"]["namespace"] = json!("team-a");
    by_helm["metadata"]["managedFields"] = json!([{"manager": "helm", "operation": "Update", "apiVersion": "v1", "fieldsV1": {"f:data": {"f:a": {}, "f:dropped": {}}}}]);
    let wanted =
        preview::pair(objects(&manifest), None, &cluster(), &destination()).unwrap().remove(0);
    let verdict = |method| {
        preview::preview(
            &[(wanted.clone(), Live::Found(by_helm.clone()))],
            &cluster(),
            &Options { method, ..Options::default() },
        )
        .verdict()
    };
    assert_eq!(
        [verdict(None), verdict(Some(Method::ServerSide))],
        [Verdict::Unknown, Verdict::Unchanged]
    );
}

#[test]
fn an_enforcing_policy_comes_with_its_network_policy_unless_the_deployer_leaves_that_out() {
    let policy =
        "{apiVersion: borough.mesh/v1, kind: Policy, metadata: {name: a}, spec: {selector: {}}}";
    let kinds = |has_fences| {
        let to = Destination { has_fences, ..destination() };
        let objects =
            borough_manifest::preview::read(policy.as_bytes(), std::time::SystemTime::now(), &to);
        Vec::from_iter(objects.unwrap().into_iter().map(|object| object.unwrap()["kind"].take()))
    };
    assert_eq!(kinds(true), ["ConfigMap", "NetworkPolicy"]);
    assert_eq!(kinds(false), ["ConfigMap"]);
}
