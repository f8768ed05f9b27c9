//! Wraps a document in the objects that carry it to its plane.

use borough_config::{
    PlaneRef, Role,
    document::{Carrier, DATA_KEY, Document, Flaw, MAX_DOCUMENT_BYTES},
    keys,
};
use serde_json::{Value, json};

use crate::{documents, enroll, objects::Objects, to_yaml};

/// The document's ConfigMap. For a Member also the binding by which that namespace's CLI reaches
/// the plane, which only the plane's admin can make.
pub fn render(plane: &PlaneRef, document: &Document) -> Result<Vec<Value>, Flaw> {
    let carrier =
        Carrier { plane: plane.clone(), kind: document.kind(), name: document.name().to_owned() };
    let role = carrier.role().ok_or_else(|| {
        Flaw::new(&["kind"], "a Bundle is not applied; give it to `borough federation trust`")
    })?;
    documents::check_namespace(document, plane)?;

    let own = Objects { plane, namespace: &plane.namespace };
    let mut value = document.to_value();
    // Nothing but the certificates, whatever else came with them.
    if let Document::Federation(federation) = document {
        value["spec"]["roots"] = json!(
            documents::roots_of(&federation.spec.trust_domain, &federation.spec.roots)?.to_bundle()
        );
    }
    let mut take = |field| value["metadata"].as_object_mut().and_then(|it| it.shift_remove(field));
    let (labels, annotations) = (take("labels"), take("annotations"));
    let text = to_yaml(&[value]).split_off("---\n".len());
    if text.len() > MAX_DOCUMENT_BYTES {
        return Err(documents::too_large());
    }

    let mut config_map = own.blank("v1", "ConfigMap", role);
    let metadata = &mut config_map["metadata"];
    metadata["name"] = json!(carrier.to_string());
    metadata["labels"][keys::DOCUMENT] = json!(role.as_str());
    for (key, label) in labels.iter().filter_map(Value::as_object).flatten() {
        if metadata["labels"][key].is_null() {
            metadata["labels"][key] = label.clone();
        }
    }
    if let Some(annotations) = annotations {
        metadata["annotations"] = annotations;
    }
    config_map["data"] = json!({DATA_KEY: text});

    let Document::Member(member) = document else { return Ok(vec![config_map]) };
    let namespace = &member.metadata.name;
    enroll::check_member(plane, namespace)
        .map_err(|error| Flaw::new(&["metadata", "name"], error))?;
    let mut forward = own.binding(Role::Forward, Objects { plane, namespace }.subject(Role::Stat));
    forward["metadata"]["name"] =
        json!(format!("{}.{namespace}", plane.object_name(Role::Forward)));
    Ok(vec![forward, config_map])
}
