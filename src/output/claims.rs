//! What `claims` prints.

use borough_admin::claims::{instance_state, state};
use borough_api::v1::{DocumentStatus, HealthResponse, Instance};
use borough_config::{Namespace, PlaneRef};
use serde_json::{Value, json};

use super::cells::unless_empty;

pub fn json(plane: &PlaneRef, namespace: &Namespace, health: &HealthResponse) -> Value {
    let templates = health.templates.iter().map(
        |it| json!({"template": it.template, "maxEach": it.max_each, "parameters": it.parameters}),
    );
    json!({
        "plane": plane.to_string(),
        "namespace": namespace,
        "secret": plane.outputs_secret(),
        "claims": Value::from_iter(health.documents.iter().map(claim_json)),
        "templates": Value::from_iter(templates),
        "instances": Value::from_iter(health.instances.iter().map(instance_json)),
    })
}

fn claim_json(status: &DocumentStatus) -> Value {
    let claim = status.claim.clone().unwrap_or_default();
    json!({
        "name": status.name,
        "template": unless_empty(&claim.template),
        "state": state(status),
        "reason": status.reason,
        "detail": status.detail,
        "remedy": unless_empty(&status.remedy),
        "instance": unless_empty(&claim.instance),
        "outputs": claim.outputs,
    })
}

fn instance_json(it: &Instance) -> Value {
    json!({
        "name": it.name,
        "template": unless_empty(&it.template),
        "claim": unless_empty(&it.claim),
        "state": instance_state(it),
        "detail": unless_empty(&it.detail),
        "record": it.record,
    })
}

pub fn tables(HealthResponse { documents, templates, instances, .. }: &HealthResponse) -> String {
    let claims = documents.iter().map(|it| {
        let claim = it.claim.clone().unwrap_or_default();
        let detail = match (&claim.outputs[..], it.remedy.as_str()) {
            ([], "") | (_, "Wait.") => it.detail.clone(),
            (outputs, "") => format!("{}: {}", it.detail, outputs.join(", ")),
            (_, remedy) => format!("{}. {remedy}", it.detail),
        };
        [it.name.clone(), claim.template, state(it).to_owned(), claim.instance, detail]
    });
    let offered = templates.iter().flat_map(|it| {
        let mut parameters =
            Vec::from_iter(it.parameters.iter().map(|(name, words)| format!("{name}: {words}")));
        parameters.sort();
        let (mut parameters, blank) = (parameters.into_iter(), String::new);
        let first =
            [it.template.clone(), it.max_each.to_string(), parameters.next().unwrap_or_default()];
        [first].into_iter().chain(parameters.map(move |words| [blank(), blank(), words]))
    });
    let provided = instances.iter().map(|it| {
        [it.name.clone(), it.claim.clone(), instance_state(it).to_owned(), it.detail.clone()]
    });
    let tables = [
        (!documents.is_empty()).then(|| {
            super::table(&["CLAIM", "TEMPLATE", "STATE", "INSTANCE", "DETAIL"], 5, claims)
        }),
        (!templates.is_empty())
            .then(|| super::table(&["TEMPLATE", "QUOTA", "PARAMETERS"], 3, offered)),
        (!instances.is_empty())
            .then(|| super::table(&["INSTANCE", "CLAIM", "STATE", "DETAIL"], 4, provided)),
    ];
    match Vec::from_iter(tables.into_iter().flatten()) {
        none if none.is_empty() => {
            "This namespace has no Claim and no instance, and no Template lists it.".to_owned()
        }
        tables => tables.join("\n\n"),
    }
}
