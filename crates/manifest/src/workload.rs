//! Finding the objects of a document, and the pod template of each.

use borough_config::PlaneRef;
use serde_json::Value;

use crate::pod::{Flaw, Workload};

/// The kinds whose pod template can be changed in a cluster, with their API versions.
pub const LIVE_KINDS: [(&str, &str); 4] = [
    ("apps/v1", "Deployment"),
    ("apps/v1", "StatefulSet"),
    ("apps/v1", "DaemonSet"),
    ("batch/v1", "CronJob"),
];

/// Where each kind keeps its pod template: API group, kind and JSON pointer.
const TEMPLATES: [(&str, &str, &str); 9] = [
    ("", "Pod", ""),
    ("", "PodTemplate", "/template"),
    ("", "ReplicationController", "/spec/template"),
    ("apps", "DaemonSet", "/spec/template"),
    ("apps", "Deployment", "/spec/template"),
    ("apps", "ReplicaSet", "/spec/template"),
    ("apps", "StatefulSet", "/spec/template"),
    ("batch", "CronJob", "/spec/jobTemplate/spec/template"),
    ("batch", "Job", "/spec/template"),
];

/// An object in a document: the document itself, or an item of a list.
#[derive(Debug, Clone)]
pub(crate) struct Object {
    /// A JSON pointer into the document.
    pub pointer: String,
    pub api_version: String,
    pub kind: String,
}

impl Object {
    pub fn of(value: &Value) -> Self {
        let [api_version, kind] =
            ["apiVersion", "kind"].map(|key| value[key].as_str().unwrap_or_default().to_owned());
        Self { pointer: String::new(), api_version, kind }
    }

    /// The JSON pointer from the object to its pod template, if its kind has one.
    pub fn template(&self) -> Option<&'static str> {
        let group = match self.api_version.split_once('/') {
            Some((group, _)) => group,
            None if self.api_version == "v1" => "",
            None => return None,
        };
        let known = TEMPLATES.iter().find(|known| (known.0, known.1) == (group, &self.kind));
        known.map(|known| known.2)
    }

    /// Whether an empty selector defaults to the labels of the pod template.
    pub fn selects_by_default(&self) -> bool {
        self.kind == "ReplicationController"
    }

    /// `KIND/NAME`, for people.
    pub fn title(&self, value: &Value) -> String {
        let kind = if self.kind.is_empty() { "object" } else { &self.kind };
        let metadata = &value["metadata"];
        match metadata["name"].as_str().or(metadata["generateName"].as_str()) {
            Some(name) => format!("{kind}/{name}"),
            None => kind.to_owned(),
        }
    }
}

/// One object as a workload, if it has a pod template.
pub(crate) fn open(value: &Value) -> Result<Option<Workload>, Flaw> {
    let object = Object::of(value);
    object.template().map_or(Ok(None), |at| Workload::new(value, at, object.selects_by_default()))
}

/// The plane whose proxy a workload has.
pub fn plane_of(object: &Value) -> Option<PlaneRef> {
    open(object).ok()??.plane()
}

/// Calls `each` with every object of a document, in order, until it fails.
pub(crate) fn visit<E>(
    document: &mut Value,
    each: &mut impl FnMut(&Object, &mut Value) -> Result<(), E>,
) -> Result<(), E> {
    let root = Object { pointer: String::new(), api_version: String::new(), kind: String::new() };
    descend(root, document, each)
}

/// `object` comes with the type that its list implies: the API server leaves that out of the items.
fn descend<E>(
    mut object: Object,
    value: &mut Value,
    each: &mut impl FnMut(&Object, &mut Value) -> Result<(), E>,
) -> Result<(), E> {
    if value.is_null() {
        return Ok(());
    }
    for (field, key) in [(&mut object.api_version, "apiVersion"), (&mut object.kind, "kind")] {
        if let Some(own) = value[key].as_str() {
            // Longer ones are no type's name, and a list would hand them to each of its items.
            *field = own.chars().take(320).collect();
        }
    }
    let (Some(kind), Some(Value::Array(items))) =
        (object.kind.strip_suffix("List"), value.get_mut("items"))
    else {
        return each(&object, value);
    };
    items.iter_mut().enumerate().try_for_each(|(index, item)| {
        let pointer = format!("{}/items/{index}", object.pointer);
        let api_version = object.api_version.clone();
        descend(Object { pointer, api_version, kind: kind.to_owned() }, item, each)
    })
}

/// Whether a value of an unknown kind has a list of containers somewhere in it.
pub(crate) fn seems_to_hold_a_pod(value: &Value) -> bool {
    match value {
        Value::Object(fields) => {
            value["containers"][0]["image"].is_string() || fields.values().any(seems_to_hold_a_pod)
        }
        Value::Array(items) => items.iter().any(seems_to_hold_a_pod),
        _ => false,
    }
}
