//! Injection as strategic merge patches, to commit beside a manifest that stays as it is.

use serde_json::{Map, Value, json};

use crate::{Inject, ManifestError, Note, inject, objects_in, uninject, workload};

/// The lists that injection adds to and that merge, with the field that names an item.
const MERGE_KEYS: [(&str, &str); 6] = [
    ("containers", "name"),
    ("initContainers", "name"),
    ("volumes", "name"),
    ("imagePullSecrets", "name"),
    ("env", "name"),
    ("volumeMounts", "mountPath"),
];

/// One for each workload that takes the proxy. They apply to the manifest with no proxy in it.
pub fn patches(input: &[u8], options: &Inject) -> Result<(Vec<Value>, Vec<Note>), ManifestError> {
    let bare = uninject(input)?;
    let mut options = options.clone();
    for object in objects_in(input)? {
        if let Ok(Some(workload)) = workload::open(&object)
            && let Ok(Some(record)) = workload.record()
        {
            record.recall_images(&mut options);
        }
    }
    let injected = inject(bare.text.as_bytes(), &options)?;
    let patches = bare
        .objects()?
        .into_iter()
        .zip(injected.objects()?)
        .filter(|(bare, injected)| bare != injected);
    let patches = patches.map(|(bare, injected)| {
        let mut patch =
            json!({"apiVersion": bare["apiVersion"], "kind": bare["kind"], "metadata": {}});
        for key in ["name", "namespace"].into_iter().filter(|key| !bare["metadata"][key].is_null())
        {
            patch["metadata"][key] = bare["metadata"][key].clone();
        }
        let added = difference("", &bare, &injected);
        for (key, value) in added["metadata"].as_object().into_iter().flatten() {
            patch["metadata"][key] = value.clone();
        }
        patch["spec"] = added["spec"].clone();
        patch
    });
    Ok((patches.collect(), injected.notes))
}

/// What to merge into `before`, the value of `field`, so that it becomes `after`. Nothing is removed.
fn difference(field: &str, before: &Value, after: &Value) -> Value {
    let merge_key = MERGE_KEYS.iter().find(|(list, _)| *list == field).map(|(_, key)| *key);
    match (before, after, merge_key) {
        (Value::Object(_), Value::Object(fields), _) => {
            let changed = fields.iter().filter(|(key, value)| before[*key] != **value);
            Value::Object(Map::from_iter(
                changed.map(|(key, value)| (key.clone(), difference(key, &before[key], value))),
            ))
        }
        (Value::Array(before), Value::Array(after), Some(key)) => {
            let item = |item: &Value| match before.iter().find(|earlier| earlier[key] == item[key])
            {
                None => Some(item.clone()),
                Some(same) if same == item => None,
                Some(earlier) => {
                    let changes =
                        difference("", earlier, item).as_object().cloned().unwrap_or_default();
                    Some(Value::from_iter(
                        [(key.to_owned(), item[key].clone())].into_iter().chain(changes),
                    ))
                }
            };
            after.iter().filter_map(item).collect()
        }
        _ => after.clone(),
    }
}
