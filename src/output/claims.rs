//! What `claims` prints.

use borough_admin::claims::{instance_state, state};
use borough_api::v1::{DocumentStatus, HealthResponse, Instance};
use borough_config::{Namespace, PlaneRef};
use serde_json::{Value, json};

use super::cells::unless_empty;

pub fn json(plane: &PlaneRef, namespace: &Namespace, health: &HealthResponse) -> Value {
    let templates = health.templates.iter().map(
        |offered| json!({"template": offered.template, "maxEach": offered.max_each, "parameters": offered.parameters}),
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

fn instance_json(instance: &Instance) -> Value {
    json!({
        "name": instance.name,
        "template": unless_empty(&instance.template),
        "claim": unless_empty(&instance.claim),
        "state": instance_state(instance),
        "detail": unless_empty(&instance.detail),
        "record": instance.record,
    })
}

pub fn tables(HealthResponse { documents, templates, instances, .. }: &HealthResponse) -> String {
    let claims = documents.iter().map(|status| {
        let claim = status.claim.clone().unwrap_or_default();
        let detail = match (&claim.outputs[..], status.remedy.as_str()) {
            ([], "") | (_, "Wait.") => status.detail.clone(),
            (outputs, "") => format!("{}: {}", status.detail, outputs.join(", ")),
            (_, remedy) => format!("{}. {remedy}", status.detail),
        };
        [status.name.clone(), claim.template, state(status).to_owned(), claim.instance, detail]
    });
    let offered = templates.iter().flat_map(|offered| {
        let mut parameters = Vec::from_iter(
            offered.parameters.iter().map(|(name, words)| format!("{name}: {words}")),
        );
        parameters.sort();
        let mut parameters = parameters.into_iter();
        let blank = String::new;
        let first = [
            offered.template.clone(),
            offered.max_each.to_string(),
            parameters.next().unwrap_or_default(),
        ];
        [first].into_iter().chain(parameters.map(move |words| [blank(), blank(), words]))
    });
    let provided = instances.iter().map(|instance| {
        [
            instance.name.clone(),
            instance.claim.clone(),
            instance_state(instance).to_owned(),
            instance.detail.clone(),
        ]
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
