//! Printing objects for `kubectl apply`.

use serde_json::{Value, json};

use crate::yaml::emit::{Layout, items};

/// The objects as YAML documents. The same objects always give the same bytes.
pub fn to_yaml(objects: &[Value]) -> String {
    let layout = Layout { literals: true, ..Layout::default() };
    let document = |object| match items(object).as_slice() {
        [] => format!("---\n{}\n", layout.flow(object)),
        items => format!("---{}\n", layout.block(items, 0)),
    };
    objects.iter().map(document).collect()
}

/// The objects as one `List`.
pub fn to_json_list(objects: &[Value]) -> Value {
    json!({"apiVersion": "v1", "kind": "List", "items": objects})
}
