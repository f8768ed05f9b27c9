//! Takes the values of Secrets out of all that is shown, and leaves whether they differ.

use borough_config::document::{DATA_KEY, holds_private_key};
use serde_json::Value;

use super::items;
use crate::{to_yaml, yaml::Source};

const SAME: &str = "(hidden)";
/// This and the next stand for a hidden value that differs between the two versions.
pub(super) const OLD: &str = "(hidden, old)";
pub(super) const NEW: &str = "(hidden, new)";

/// What a Secret has in the open. A misspelt `stringData` is not among it.
const PUBLIC: [&str; 5] = ["apiVersion", "kind", "metadata", "type", "immutable"];

/// `value`, with `mark` for each secret that `other` has otherwise. It also finds a Secret within
/// another object, such as a Template.
pub(super) fn hidden(value: &Value, other: &Value, mark: &str) -> Value {
    match value {
        Value::Object(fields) => {
            let is_secret = value["kind"]
                .as_str()
                .is_some_and(|kind| kind.eq_ignore_ascii_case("Secret"))
                && ["metadata", "data", "stringData"].iter().any(|key| fields.contains_key(*key));
            let field = |(key, field): (&String, &Value)| {
                let shown = match key.as_str() {
                    "metadata" if is_secret => metadata(field, &other[key], mark),
                    _ if is_secret && !PUBLIC.contains(&key.as_str()) => {
                        values(field, &other[key], mark)
                    }
                    DATA_KEY => document(field, &other[key], mark),
                    _ => hidden(field, &other[key], mark),
                };
                (key.clone(), shown)
            };
            Value::Object(fields.iter().map(field).collect())
        }
        Value::Array(list) => {
            list.iter().enumerate().map(|(index, item)| hidden(item, &other[index], mark)).collect()
        }
        Value::String(text) if holds_private_key(text) => whole(value, other, mark),
        _ => value.clone(),
    }
}

/// Deployment tools copy a Secret into annotations of their own.
fn metadata(value: &Value, other: &Value, mark: &str) -> Value {
    let mut shown = value.clone();
    if let Some(annotations) = shown.get_mut("annotations") {
        *annotations = values(annotations, &other["annotations"], mark);
    }
    shown
}

fn values(value: &Value, other: &Value, mark: &str) -> Value {
    let Some(fields) = value.as_object() else { return whole(value, other, mark) };
    fields.iter().map(|(key, field)| (key.clone(), whole(field, &other[key], mark))).collect()
}

fn whole(value: &Value, other: &Value, mark: &str) -> Value {
    match value {
        Value::Null => Value::Null,
        _ if other.is_null() || other == value => SAME.into(),
        _ => mark.into(),
    }
}

/// The text of one of Borough's documents. It is written anew only if it holds a secret.
fn document(value: &Value, other: &Value, mark: &str) -> Value {
    let parse = |value: &Value| {
        let source = Source::parse(value.as_str()?.to_owned()).ok()?;
        Some(source.documents().map(|root| root.value()).collect::<Value>())
    };
    let Some(parsed) = parse(value) else { return whole(value, other, mark) };
    match hidden(&parsed, &parse(other).unwrap_or_default(), mark) {
        shown if shown == parsed => hidden(value, other, mark),
        shown => to_yaml(items(&shown)).into(),
    }
}
