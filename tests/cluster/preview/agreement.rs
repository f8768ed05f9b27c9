//! The answer of a preview, held against the API server's dry run of the same change.

use std::{collections::BTreeMap, thread};

use anyhow::ensure;
use kube::{
    api::{Api, ApiResource, DynamicObject, Patch, PatchParams},
    core::GroupVersion,
};
use serde_json::{Value, json};

use super::preview;
use crate::harness::{
    tenant::{Tenant, items, text},
    user::{User, operator},
    wait::eventually,
};

const METHODS: [(&str, &str); 2] =
    [("server-side", "--server-side --field-manager deployer"), ("client-side", "")];
/// What controllers and kubectl write, at a time of their own.
const NOT_PREDICTED: [&str; 3] = [
    "deployment.kubernetes.io/revision",
    "deprecated.daemonset.template.generation",
    "kubectl.kubernetes.io/last-applied-configuration",
];

struct Case {
    name: String,
    first: Option<Value>,
    other: Option<Value>,
    then: Value,
    expected: String,
}

#[derive(Default)]
struct Tally {
    agreed: usize,
    unknown: Vec<String>,
    wrong: Vec<String>,
}

/// A kind of custom resource, which goes with the test.
struct Widgets(String);

#[test]
#[ignore = "it is slow, so `cargo xtask e2e --long` runs it"]
fn a_preview_agrees_with_the_servers_dry_run_or_says_that_it_cannot_know() {
    let tenant = Tenant::new("agree");
    let reader = tenant.stranger("reader");
    let widgets = Widgets::new(&tenant, &reader);
    let [mut all, more] = thread::scope(|scope| {
        let (tenant, reader, group) = (&tenant, &reader, &widgets.0);
        [0, 1]
            .map(|index| scope.spawn(move || compare(tenant, reader, group, index)))
            .map(|it| it.join().unwrap())
    });
    all.unknown.extend(more.unknown);
    all.wrong.extend(more.wrong);
    let (agreed, Tally { unknown, wrong, .. }) = (all.agreed + more.agreed, all);
    eprintln!(
        "{agreed} agree, {} cannot know {unknown:?}, {} are wrong",
        unknown.len(),
        wrong.len()
    );
    assert!(wrong.is_empty(), "{}", wrong.join("\n\n"));
    assert!(agreed >= 40 && unknown.len() * 20 <= agreed, "{unknown:?}");
}

/// Every change, by one of the methods.
fn compare(tenant: &Tenant, reader: &User, group: &str, index: usize) -> Tally {
    let ((method, flags), mut tally) = (METHODS[index], Tally::default());
    let cases = cases(index, group);
    let kubectl = |words: &str, pick: &dyn Fn(&Case) -> Option<&Value>| {
        tenant.admin.kubectl(words).words("-f -").input(stream(&cases, pick))
    };
    kubectl(&format!("apply {flags}"), &|it| it.first.as_ref()).succeeds();
    apply_as_other(&tenant.admin, &cases);
    let live = kubectl("get -o json", &|it| it.first.as_ref()).json();
    let live = by_name(&live["items"], "/metadata/name");
    let (code, report) = preview(reader, flags, stream(&cases, &|it| Some(&it.then)));
    assert_eq!(code, 2, "{report}");
    let answers = by_name(&report["objects"], "/name");

    // After a refusal kubectl prints only names. So those in doubt go first, and the rest must pass.
    let dry_run = format!("apply --dry-run=server {flags} -o");
    let is_in_doubt = |case: &Case| {
        answers[&case.name]["action"] == "fail" || answers[&case.name]["unknowns"] != json!([])
    };
    let names = kubectl(&format!("{dry_run} name"), &|it| is_in_doubt(it).then_some(&it.then));
    let names = names.fails().stdout();
    let passed = kubectl(&format!("{dry_run} json"), &|it| {
        (!is_in_doubt(it) || names.contains(&format!("/{}\n", it.name))).then_some(&it.then)
    });
    let passed = by_name(&passed.json()["items"], "/metadata/name");

    for Case { name, expected, .. } in &cases {
        let answer = &answers[name];
        let said = answer["failures"][0].get("reason").unwrap_or(&answer["action"]);
        match disagreement(answer, live.get(name), passed.get(name)) {
            _ if said != expected => {
                tally.wrong.push(format!("{name}: expected {expected}: {answer}"))
            }
            None => tally.agreed += 1,
            Some(_) if !items(&answer["unknowns"]).is_empty() => tally.unknown.push(name.clone()),
            Some(how) => tally.wrong.push(format!("{name}: {how}")),
        }
        assert!(!live.contains_key(name) || answer["method"] == method, "{answer}");
    }
    tally
}

/// As a controller would. kubectl would also take over all that was applied client-side.
#[tokio::main(flavor = "current_thread")]
async fn apply_as_other(admin: &User, cases: &[Case]) {
    let client = kube::Client::try_from(admin.config().await).unwrap();
    for part in cases.iter().filter_map(|it| it.other.as_ref()) {
        let version: GroupVersion = text(&part["apiVersion"]).parse().unwrap();
        let kind = ApiResource::from_gvk(&version.with_kind(text(&part["kind"])));
        let objects = Api::<DynamicObject>::default_namespaced_with(client.clone(), &kind);
        let (name, by_force) =
            (text(&part["metadata"]["name"]), PatchParams::apply("other").force());
        objects.patch(name, &by_force, &Patch::Apply(part)).await.unwrap();
    }
}

/// `after` is `None` if the server refused. A change must agree in every field.
fn disagreement(answer: &Value, before: Option<&Value>, after: Option<&Value>) -> Option<String> {
    let [before, after] = [before, after].map(|it| it.map(leaves));
    let action = match (&before, &after) {
        (_, None) => "fail",
        (None, _) => "create",
        _ if before == after => "unchanged",
        _ => "update",
    };
    if answer["action"] != action {
        return Some(format!("the server says {action}: {answer}"));
    }
    let (after, predicted) = (after?, leaves(&answer["result"]));
    let is_hidden = |path: &str| answer["kind"] == "Secret" && path.starts_with("/data/");
    let differs = |path: &&String| match (predicted.get(*path), after.get(*path)) {
        (Some(mark), Some(value)) if is_hidden(path) => {
            (mark == "(hidden)")
                != before.iter().all(|it| it.get(*path).is_none_or(|it| it == value))
        }
        (predicted, stored) => predicted != stored,
    };
    let paths: Vec<_> = after.keys().chain(predicted.keys()).filter(differs).collect();
    let sides = paths
        .iter()
        .map(|it| format!("{it}: {:?} and not {:?}", after.get(*it), predicted.get(*it)));
    (!paths.is_empty()).then(|| sides.collect::<Vec<_>>().join("; "))
}

/// Each scalar and the length of each list by its path, but for the status and the server's own metadata.
fn leaves(object: &Value) -> BTreeMap<String, Value> {
    fn collect(value: &Value, path: String, all: &mut BTreeMap<String, Value>) {
        match value {
            Value::Object(fields) => {
                for (key, field) in
                    fields.iter().filter(|(key, _)| !NOT_PREDICTED.contains(&key.as_str()))
                {
                    collect(field, format!("{path}/{key}"), all);
                }
            }
            Value::Array(list) => {
                all.extend(
                    (!list.is_empty()).then(|| (format!("{path}/length"), json!(list.len()))),
                );
                (0..).zip(list).for_each(|(index, it)| collect(it, format!("{path}/{index}"), all));
            }
            Value::Null => {}
            scalar => drop(all.insert(path, scalar.clone())),
        }
    }
    let (mut object, mut all) = (object.clone(), BTreeMap::new());
    object["status"].take();
    for key in ["creationTimestamp", "generation", "managedFields", "resourceVersion", "uid"] {
        object["metadata"][key].take();
    }
    collect(&object, String::new(), &mut all);
    all
}

fn cases(method: usize, group: &str) -> Vec<Case> {
    let objects = include_str!("objects.yaml").replace("GROUP", group);
    let objects: Value = serde_saphyr::from_str(&objects).unwrap();
    let changes: Vec<Value> = serde_saphyr::from_str(include_str!("changes.yaml")).unwrap();
    let case = |change: &Value| {
        let name =
            format!("{}-{}-{}", METHODS[method].0, text(&change["of"]), text(&change["name"]));
        let named = |mut object: Value| {
            let start = &objects[text(&change["of"])];
            (object["apiVersion"], object["kind"]) =
                (start["apiVersion"].clone(), start["kind"].clone());
            object["metadata"]["name"] = json!(name);
            object
        };
        let first = edited(named(objects[text(&change["of"])].clone()), &change["first"]);
        Case {
            then: edited(first.clone(), &change["then"]),
            first: (change["absent"] != true).then_some(first),
            other: change.get("other").cloned().map(named),
            expected: text(change["gives"].get(method).unwrap_or(&change["gives"])).to_owned(),
            name,
        }
    };
    changes.iter().map(case).collect()
}

fn edited(mut object: Value, edits: &Value) -> Value {
    for (pointer, value) in edits.as_object().into_iter().flatten() {
        let pointer =
            pointer.replace("APP", "POD/containers/0").replace("POD", "/spec/template/spec");
        let (parent, last) = pointer.rsplit_once('/').unwrap();
        match (object.pointer_mut(parent).unwrap(), value) {
            (Value::Array(list), _) => list[last.parse::<usize>().unwrap()] = value.clone(),
            (Value::Object(fields), Value::Null) => drop(fields.remove(last).unwrap()),
            (parent, _) => parent[last] = value.clone(),
        }
    }
    object
}

/// Not a `List`, which kubectl would validate by itself.
fn stream(cases: &[Case], pick: &dyn Fn(&Case) -> Option<&Value>) -> String {
    cases.iter().filter_map(pick).map(|object| format!("{object}\n")).collect()
}

fn by_name(list: &Value, name: &str) -> BTreeMap<String, Value> {
    items(list).iter().map(|it| (text(it.pointer(name).unwrap()).to_owned(), it.clone())).collect()
}

impl Widgets {
    /// The tenant's admin may write them, and `reader` may get anything and do nothing else.
    fn new(tenant: &Tenant, reader: &User) -> Self {
        let namespace = &tenant.namespace;
        let group = format!("{namespace}.example.test");
        operator("create -f -")
            .input(include_str!("widgets.yaml").replace("GROUP", &group))
            .succeeds();
        let widgets = Self(group);
        for (user, groups, verb) in [(reader, "*", "get"), (&tenant.admin, &widgets.0, "*")] {
            let name = format!("{}-more", user.name);
            let rules = json!([{"apiGroups": [groups], "resources": ["*"], "verbs": [verb]}]);
            let role = json!({"apiVersion": "rbac.authorization.k8s.io/v1", "kind": "Role", "metadata": {"name": name}, "rules": rules});
            operator(&format!("create -n {namespace} -f -")).input(role).succeeds();
            operator(&format!("create rolebinding {name} -n {namespace} --role {name} --user"))
                .arg(&user.name)
                .succeeds();
        }
        eventually("the kind is served and described", || {
            tenant.admin.kubectl(&format!("get widgets.{}", widgets.0)).attempt()?;
            let schemas = reader.kubectl(&format!("get --raw /openapi/v3/apis/{}/v1", widgets.0));
            ensure!(schemas.attempt()?.contains("Widget"), "it has no schema");
            Ok(())
        });
        widgets
    }
}

impl Drop for Widgets {
    fn drop(&mut self) {
        let _ = operator(&format!("delete crd --wait=false widgets.{}", self.0)).attempt();
    }
}
