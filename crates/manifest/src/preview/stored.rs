//! An object as the API server would store it: with defaults, and each value in one spelling.

use crate::base64;
use serde_json::Value;

use super::{
    Failure, LAST_APPLIED, defaults, entries,
    quantity::Amount,
    remove,
    schema::{Kind, Shape},
    text,
};

/// The metadata that the server writes.
const BOOKKEEPING: [&str; 8] = [
    "creationTimestamp",
    "deletionGracePeriodSeconds",
    "deletionTimestamp",
    "generation",
    "managedFields",
    "resourceVersion",
    "selfLink",
    "uid",
];

/// Fields in which Go cannot tell `false` or `0` from nothing. OpenAPI does not say which they are.
const ZERO_IS_NOTHING: [&str; 18] = [
    "failureThreshold",
    "healthCheckNodePort",
    "hostIPC",
    "hostNetwork",
    "hostPID",
    "hostPort",
    "initialDelaySeconds",
    "minReadySeconds",
    "nodePort",
    "paused",
    "periodSeconds",
    "publishNotReadyAddresses",
    "readOnly",
    "stdin",
    "stdinOnce",
    "successThreshold",
    "timeoutSeconds",
    "tty",
];

/// Fields in which the empty string is stored, with their Go types.
const EMPTY_COUNTS: [(&str, &str); 3] = [
    ("GRPCAction", "service"),
    ("HostPathVolumeSource", "type"),
    ("PersistentVolumeClaimSpec", "storageClassName"),
];

/// What was found out about one object, beside its new value.
#[derive(Debug, Default)]
pub(super) struct Findings {
    pub failures: Vec<Failure>,
    /// What the preview cannot know, each as words that follow "cannot know".
    pub unknowns: Vec<String>,
}

impl Findings {
    pub fn unknown(&mut self, what: impl Into<String>) {
        let what = what.into();
        if !self.unknowns.contains(&what) {
            self.unknowns.push(what);
        }
    }
}

/// The part of an object that applying can change.
pub(super) fn appliable(object: &Value, kind: Kind) -> Value {
    let mut object = object.clone();
    if kind.has_status {
        remove(&mut object, "status");
    }
    if let Some(metadata) = object.get_mut("metadata") {
        for key in BOOKKEEPING.iter() {
            drop(remove(metadata, key));
        }
        // It repeats the whole manifest, a Secret's values included.
        metadata.get_mut("annotations").map(|annotations| remove(annotations, LAST_APPLIED));
    }
    object
}

pub(super) fn with_defaults(object: &Value, shape: Shape) -> Value {
    let mut object = object.clone();
    settle(&mut object, shape, true);
    object
}

pub(super) fn without_defaults(object: &Value, shape: Shape) -> Value {
    let mut object = object.clone();
    settle(&mut object, shape, false);
    object
}

fn settle(value: &mut Value, shape: Shape, fill: bool) {
    match shape.go_type() {
        Some("Quantity") => {
            if let Some(amount) = Amount::read(value) {
                *value = amount.canonical().into();
            }
        }
        Some("Secret") => fold_string_data(value),
        _ => {}
    }
    if let Value::Array(items) = value {
        for item in items.iter_mut() {
            settle(item, shape.item(), fill);
        }
    }
    let Value::Object(fields) = value else { return };
    let is_compiled = shape.go_type().is_some();
    fields.retain(|key, field| !is_nothing(key, field, shape));
    if fill {
        for (key, _) in entries(shape.get("properties")) {
            // Of a Go type it is mostly the zero value, which stands for nothing.
            let default = shape.field(key).get("default");
            let counts = !is_compiled || !(is_zero(default) || default.is_object());
            if counts && !default.is_null() && !fields.contains_key(key) {
                fields.insert(key.clone(), default.clone());
            }
        }
        defaults::fill(shape, fields);
    }
    for (key, field) in fields.iter_mut() {
        settle(field, shape.field(key), fill);
    }
    fields.retain(|key, field| !is_nothing(key, field, shape));
}

/// Whether the server stores the same with this field as without it.
fn is_nothing(key: &str, value: &Value, parent: Shape) -> bool {
    let shape = parent.field(key);
    match value {
        Value::Null => shape.is_known() && shape.get("nullable") != true,
        _ if parent.go_type().is_none() || !parent.has_field(key) => false,
        Value::Array(items) => items.is_empty(),
        // `emptyDir: {}` says something. A map, and a struct that is always there, do not.
        Value::Object(fields) => {
            fields.is_empty()
                && (shape.get("default").is_object()
                    || !shape.get("additionalProperties").is_null())
        }
        Value::String(text) => {
            text.is_empty() && !EMPTY_COUNTS.contains(&(parent.go_type().unwrap_or_default(), key))
        }
        _ => is_zero(value) && (ZERO_IS_NOTHING.contains(&key) || key == "targetPort"),
    }
}

fn is_zero(value: &Value) -> bool {
    *value == false || *value == 0 || *value == ""
}

fn fold_string_data(secret: &mut Value) {
    let plain = remove(secret, "stringData").unwrap_or_default();
    for (key, value) in entries(&plain) {
        if secret["data"].is_object() || secret["data"].is_null() {
            secret["data"][key] = base64::encode(text(value)).into();
        }
    }
    let data = secret.get_mut("data").and_then(Value::as_object_mut);
    for value in data.into_iter().flat_map(|data| data.values_mut()) {
        *value = text(value).replace(['\r', '\n'], "").into();
    }
}
