//! Who owns which field of a live object, by its `managedFields`.

use std::collections::HashMap;

use serde_json::Value;

use super::{LAST_APPLIED, entries, items, text};

pub(super) struct Manager {
    pub name: String,
    pub standing: Standing,
    /// The API version in which its fields are named.
    pub api_version: String,
    fields: FieldSet,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Standing {
    /// The deployer, as it last applied.
    Deployer,
    /// A client-side apply, whose fields kubectl hands to the deployer once it has applied.
    Predecessor,
    Other,
}

#[derive(Default)]
struct FieldSet {
    /// The place itself is owned, and not only something in it.
    is_member: bool,
    children: HashMap<String, FieldSet>,
}

/// The managers that own one place, or something in it.
#[derive(Clone, Default)]
pub(super) struct Owners<'a>(Vec<(&'a Manager, &'a FieldSet)>);

pub(super) fn managers(live: &Value, deployer: &str) -> Vec<Manager> {
    let manager = |entry: &Value| {
        let annotations = &entry["fieldsV1"]["f:metadata"]["f:annotations"];
        let standing = match text(&entry["operation"]) {
            _ if !text(&entry["subresource"]).is_empty() => Standing::Other,
            "Apply" if entry["manager"] == deployer => Standing::Deployer,
            "Update" if annotations.get(format!("f:{LAST_APPLIED}")).is_some() => {
                Standing::Predecessor
            }
            _ => Standing::Other,
        };
        let [name, api_version] = ["manager", "apiVersion"].map(|key| text(&entry[key]).to_owned());
        Manager { name, standing, api_version, fields: FieldSet::read(&entry["fieldsV1"]) }
    };
    items(&live["metadata"]["managedFields"]).iter().map(manager).collect()
}

impl FieldSet {
    fn read(fields: &Value) -> Self {
        let children = entries(fields).filter(|(key, _)| *key != ".").map(|(key, inner)| {
            // Items are named in JSON, which Go escapes in its own way.
            let item = key.strip_prefix("k:").or(key.strip_prefix("v:"));
            let key = match item.and_then(|json| serde_json::from_str::<Value>(json).ok()) {
                Some(mut identity) => {
                    identity.sort_all_objects();
                    identity.to_string()
                }
                None => key.clone(),
            };
            (key, Self::read(inner))
        });
        let children: HashMap<_, _> = children.collect();
        Self { is_member: children.is_empty() || fields.get(".").is_some(), children }
    }
}

impl<'a> Owners<'a> {
    pub fn of(managers: &'a [Manager]) -> Self {
        Self(managers.iter().map(|manager| (manager, &manager.fields)).collect())
    }

    pub fn field(&self, key: &str) -> Self {
        self.item(&format!("f:{key}"))
    }

    pub fn item(&self, identity: &str) -> Self {
        let inner = self
            .0
            .iter()
            .filter_map(|(manager, set)| Some((*manager, set.children.get(identity)?)));
        Self(inner.collect())
    }

    /// The managers that own this field itself, and not only fields below it.
    pub fn members(&self) -> Self {
        Self(self.0.iter().copied().filter(|(_, set)| set.is_member).collect())
    }

    pub fn has_deployer(&self) -> bool {
        self.0.iter().any(|(manager, _)| manager.standing != Standing::Other)
    }

    pub fn is_deployer_alone(&self) -> bool {
        self.has_deployer() && self.0.iter().all(|(manager, _)| manager.standing != Standing::Other)
    }

    /// The managers with whom a change of this field conflicts.
    pub fn rivals(&self) -> impl Iterator<Item = &'a str> {
        let rivals = self.0.iter().filter(|(manager, _)| manager.standing != Standing::Deployer);
        rivals.map(|(manager, _)| manager.name.as_str())
    }
}
