//! What a provider applies to publish a Template.

use std::collections::{BTreeMap, BTreeSet};

use borough_config::{
    Namespace, PlaneRef, Role,
    document::{Document, Flaw, Template, TemplateSpec},
};
use serde_json::{Value, json};

use crate::{
    objects::{Objects, RBAC_GROUP, named, named_rule, rule},
    render_in,
};

/// An API version and a kind.
pub type ObjectKind<'a> = (&'a str, &'a str);

/// What a Template's account does with each kind. Kubernetes deletes the objects with their record.
pub fn needs(template: &TemplateSpec) -> BTreeMap<ObjectKind<'_>, BTreeSet<&'static str>> {
    let keep = ["get", "create", "patch"];
    let mut needs = BTreeMap::<_, BTreeSet<_>>::new();
    let mut need = |kind, verbs: &[&'static str]| needs.entry(kind).or_default().extend(verbs);
    need(("v1", "ConfigMap"), &["create", "patch", "delete"]);
    for object in &template.objects {
        need(
            (
                object["apiVersion"].as_str().unwrap_or_default(),
                object["kind"].as_str().unwrap_or_default(),
            ),
            &keep,
        );
    }
    if !template.generated.is_empty() {
        need(("v1", "Secret"), &keep);
    }
    if template.outputs.values().any(|output| output.secret.is_some()) {
        need(("v1", "Secret"), &["get"]);
    }
    needs
}

/// The Template comes last, so that the plane finds its account in place. `plural` gives the name
/// that RBAC has for a kind.
pub fn provide(
    plane: &PlaneRef,
    provider: &Namespace,
    template: &Template,
    plural: impl Fn(ObjectKind) -> String,
) -> Result<Vec<Value>, Flaw> {
    let config_map = render_in(plane, provider, &Document::Template(template.clone()))?;
    let own = Objects { plane, namespace: provider };
    let account = plane.template_account(&template.metadata.name);
    let rules = needs(&template.spec).into_iter().map(|(kind, verbs)| {
        rule(
            kind.0.split_once('/').map_or("", |(group, _)| group),
            &[&plural(kind)],
            &Vec::from_iter(verbs),
        )
    });
    let rules: Vec<_> = rules.chain(granted_rules(&template.spec)).collect();
    let subject = json!({"kind": "ServiceAccount", "name": account, "namespace": provider});
    let mint = named_rule("serviceaccounts/token", std::slice::from_ref(&account), &["create"]);
    let planes_account = Objects { plane, namespace: &plane.namespace }.subject(Role::Plane);

    let mut objects = vec![named(own.account(Role::Template), &account)];
    objects.extend(own.granted(Role::Template, &account, &rules, Some(subject)));
    objects.extend(own.granted(
        Role::Template,
        &format!("{account}.plane"),
        &[mint],
        Some(planes_account),
    ));
    objects.push(config_map);
    Ok(objects)
}

/// The account must hold what the Template's own Roles grant, for the names of every instance.
fn granted_rules(template: &TemplateSpec) -> impl Iterator<Item = Value> {
    let roles = template.objects.iter().filter(|object| {
        object["kind"] == "Role" && object["apiVersion"] == format!("{RBAC_GROUP}/v1")
    });
    roles.filter_map(|role| role["rules"].as_array()).flatten().filter_map(Value::as_object).map(
        |rule| {
            let mut rule = rule.clone();
            rule.retain(|key, names| key != "resourceNames" || !names.to_string().contains("${"));
            Value::Object(rule)
        },
    )
}
