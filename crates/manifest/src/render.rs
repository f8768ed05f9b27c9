//! Wraps a document in the objects that carry it to its plane.

use borough_config::{
    Namespace, PlaneRef, Role,
    document::{DATA_KEY, Document, DocumentRef, Egress, Flaw, Kind, MAX_DOCUMENT_BYTES, Policy},
    keys,
};
use serde_json::{Value, json};

use crate::{documents, enroll, objects::Objects, project, to_yaml, unmeshed_fence};

const MAX_NAME_BYTES: usize = 253;

/// The document's ConfigMap. For a Member also the binding by which that namespace's CLI reaches
/// the plane, which only the plane's admin can make, and for a Project its roster and bindings.
pub fn render(plane: &PlaneRef, document: &Document) -> Result<Vec<Value>, Flaw> {
    if document.kind().lives_in_member() {
        return Ok(vec![render_in(
            plane,
            document.namespace().unwrap_or(&plane.namespace),
            document,
        )?]);
    }
    let reference = DocumentRef {
        plane: Some(plane.clone()),
        kind: document.kind(),
        name: document.name().to_owned(),
    };
    let role = reference.role().ok_or_else(|| {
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
    let config_map = fill(own.blank("v1", "ConfigMap", role), &reference, value)?;

    if let Document::Project(project) = document {
        return Ok([project::at_home(plane, project), vec![config_map]].concat());
    }
    let Document::Member(member) = document else { return Ok(vec![config_map]) };
    let namespace = &member.metadata.name;
    enroll::check_member(plane, namespace)
        .map_err(|error| Flaw::new(&["metadata", "name"], error))?;
    let mut forward = own.binding(Role::Forward, Objects { plane, namespace }.subject(Role::Stat));
    forward["metadata"]["name"] =
        json!(format!("{}.{namespace}", plane.object_name(Role::Forward)));
    Ok(vec![forward, config_map])
}

/// The ConfigMap of a document that lives in a member. Only a Template belongs to `plane`.
pub fn render_in(
    plane: &PlaneRef,
    namespace: &Namespace,
    document: &Document,
) -> Result<Value, Flaw> {
    if document.kind() != Kind::Template {
        return render_for_every_plane(namespace, document);
    }
    check_own_namespace(document, namespace)?;
    documents::check_provider(plane, namespace)?;
    let reference = DocumentRef {
        plane: Some(plane.clone()),
        kind: Kind::Template,
        name: document.name().to_owned(),
    };
    fill(
        Objects { plane, namespace }.blank("v1", "ConfigMap", Role::Template),
        &reference,
        document.to_value(),
    )
}

/// The ConfigMap of a Policy, which belongs to its namespace and to no plane.
pub fn render_policy(namespace: &Namespace, policy: &Policy) -> Result<Value, Flaw> {
    render_for_every_plane(namespace, &Document::Policy(policy.clone()))
}

/// The same for an Egress.
pub fn render_egress(namespace: &Namespace, egress: &Egress) -> Result<Value, Flaw> {
    render_for_every_plane(namespace, &Document::Egress(egress.clone()))
}

/// The NetworkPolicy that goes with a document, if that is an enforcing Policy. It has the document's
/// labels, so that whatever prunes the ConfigMap by them prunes it too.
pub fn render_fence(namespace: &Namespace, document: &Document) -> Option<Value> {
    let Document::Policy(policy) = document else { return None };
    let mut fence = unmeshed_fence(namespace, document.name(), &policy.spec)?;
    if let Some(labels) = document.to_value()["metadata"].get("labels") {
        fence["metadata"]["labels"] = labels.clone();
    }
    Some(fence)
}

/// What is left of a route for its Gateways, if it has some beside its Services. Their controllers
/// read no ConfigMap, and a plane that follows real routes must not get the route twice.
pub fn render_for_gateways(namespace: &Namespace, document: &Document) -> Option<Value> {
    let (parents, default_gateways) = match document {
        Document::HttpRoute(route) => (&route.spec.parent_refs, &route.spec.use_default_gateways),
        Document::GrpcRoute(route) => (&route.spec.parent_refs, &route.spec.use_default_gateways),
        _ => return None,
    };
    let others = Vec::from_iter(parents.iter().filter(|parent| !parent.is_service()));
    if others.is_empty() && default_gateways.as_deref().is_none_or(|scope| scope == "None") {
        return None;
    }
    let mut route = document.to_value();
    route["metadata"]["namespace"] = json!(namespace);
    route["spec"]["parentRefs"] = json!(others);
    Some(route)
}

fn render_for_every_plane(namespace: &Namespace, document: &Document) -> Result<Value, Flaw> {
    check_own_namespace(document, namespace)?;
    let blank = json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "", "namespace": namespace}});
    let reference =
        DocumentRef { plane: None, kind: document.kind(), name: document.name().to_owned() };
    check_config_map_name(&reference)?;
    fill(blank, &reference, document.to_value())
}

/// A route's name may be long and have dots, and its ConfigMap's name must still lead back to it.
fn check_config_map_name(reference: &DocumentRef) -> Result<(), Flaw> {
    let name = reference.to_string();
    let problem = if name.len() > MAX_NAME_BYTES {
        let most = MAX_NAME_BYTES + reference.name.len() - name.len();
        format!("use {most} characters at most, so that it fits a ConfigMap's name")
    } else if DocumentRef::of_config_map(&name).as_ref() != Some(reference) {
        format!("its ConfigMap, {name}, would be read as a plane's; choose another name")
    } else {
        return Ok(());
    };
    Err(Flaw::new(&["metadata", "name"], problem))
}

fn check_own_namespace(document: &Document, namespace: &Namespace) -> Result<(), Flaw> {
    match document.namespace().filter(|own| *own != namespace) {
        Some(own) => Err(Flaw::new(
            &["metadata", "namespace"],
            format!("it is for namespace {own}, and not for {namespace}"),
        )),
        None => Ok(()),
    }
}

fn fill(mut config_map: Value, reference: &DocumentRef, mut value: Value) -> Result<Value, Flaw> {
    let mut take =
        |field| value["metadata"].as_object_mut().and_then(|metadata| metadata.shift_remove(field));
    let labels = take("labels");
    let annotations = take("annotations");
    let text = to_yaml(&[value]).split_off("---\n".len());
    if text.len() > MAX_DOCUMENT_BYTES {
        return Err(documents::too_large());
    }

    let metadata = &mut config_map["metadata"];
    metadata["name"] = json!(reference.to_string());
    metadata["labels"][keys::DOCUMENT] = json!(reference.kind.as_str().to_ascii_lowercase());
    for (key, label) in labels.iter().filter_map(Value::as_object).flatten() {
        if metadata["labels"][key].is_null() {
            metadata["labels"][key] = label.clone();
        }
    }
    if let Some(annotations) = annotations {
        metadata["annotations"] = annotations;
    }
    config_map["data"] = json!({DATA_KEY: text});

    Ok(config_map)
}
