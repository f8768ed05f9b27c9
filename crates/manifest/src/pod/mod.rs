//! Adding the proxy to a workload and taking it out, as values. Text is [`crate::yaml`]'s business.

mod additions;
mod capture;
mod launcher;
mod obstacles;
mod options_in_use;
mod qos;
mod record;
mod settings;
mod shape;
mod sidecar;
mod warnings;
mod workload_api;

use serde_json::Value;

pub(crate) use record::{ANNOTATION as RECORD_ANNOTATION, Record, Spellings, Written};
pub use settings::{CaptureMode, Inject, Takeover};
pub(crate) use shape::Workload;

/// Something wrong in a workload.
#[derive(Debug)]
pub(crate) struct Flaw {
    /// A JSON pointer from the workload.
    pub pointer: String,
    pub problem: String,
}

/// The items of a list that may be missing.
pub(crate) fn list(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

/// Whether a value is null, or a collection with nothing in it.
fn is_empty(value: &Value) -> bool {
    match value {
        Value::Object(fields) => fields.is_empty(),
        Value::Array(items) => items.is_empty(),
        other => other.is_null(),
    }
}

/// Adds to a list that may be missing.
fn push(list: &mut Value, item: Value) {
    match list {
        Value::Array(items) => items.push(item),
        _ => *list = Value::Array(vec![item]),
    }
}

/// The name of a container, a volume or the like.
fn name(item: &Value) -> &str {
    item["name"].as_str().unwrap_or_default()
}

/// The init containers and the others.
fn containers(spec: &Value) -> impl Iterator<Item = &Value> {
    CONTAINER_LISTS.iter().flat_map(|key| list(&spec[key]))
}

const CONTAINER_LISTS: [&str; 2] = ["initContainers", "containers"];
