//! A workload whose pod template has the shape that Kubernetes asks for.

use std::collections::HashSet;

use serde_json::Value;

use super::{CONTAINER_LISTS, Flaw, list};

/// The collections of a pod template that injection may add to, each after its parent.
const COLLECTIONS: [(&str, Shape); 8] = [
    ("metadata", Shape::Mapping),
    ("metadata/labels", Shape::Mapping),
    ("metadata/annotations", Shape::Mapping),
    ("spec/initContainers", Shape::Mappings),
    ("spec/volumes", Shape::Mappings),
    ("spec/imagePullSecrets", Shape::Mappings),
    ("spec/securityContext", Shape::Mapping),
    ("spec/securityContext/sysctls", Shape::Mappings),
];

/// The collections that injection adds to in each container.
const CONTAINER_COLLECTIONS: [(&str, Shape); 5] = [
    ("volumeMounts", Shape::Mappings),
    ("env", Shape::Mappings),
    ("lifecycle", Shape::Mapping),
    ("command", Shape::Words),
    ("args", Shape::Words),
];

#[derive(Clone, Copy)]
enum Shape {
    Mapping,
    /// A list of mappings.
    Mappings,
    /// Any list.
    Words,
}

/// Proof that each of its [`places`](Self::places) is missing, null or of the right type, so that
/// code which edits them may index freely.
#[derive(Debug, Clone)]
pub(crate) struct Workload {
    /// The whole object, with the pod template taken out.
    pub(super) object: Value,
    pub(super) template: Value,
    /// The JSON pointer from the object to the template.
    pub(super) at: &'static str,
    pub(super) selects_by_default: bool,
}

/// A collection that injection may add to.
pub(crate) struct Place {
    /// Stays the same when containers change their order.
    pub name: String,
    /// A JSON pointer from the workload.
    pub pointer: String,
    shape: Shape,
}

impl Place {
    /// Whether two containers that have the same here may get different additions.
    pub fn differs_by_container(&self) -> bool {
        matches!(self.name.rsplit('/').next(), Some("env" | "command" | "args"))
    }
}

impl Workload {
    /// `None` if there is no pod spec at `at`, as in a patch.
    pub fn new(
        object: &Value,
        at: &'static str,
        selects_by_default: bool,
    ) -> Result<Option<Self>, Flaw> {
        let spec = format!("{at}/spec");
        for (end, _) in spec.match_indices('/').skip(1).chain([(spec.len(), "")]) {
            expect(object, &spec[..end], Shape::Mapping)?;
        }
        if object.pointer(&spec).is_none_or(Value::is_null) {
            return Ok(None);
        }
        check_containers(object, &spec)?;
        let mut rest = object.clone();
        let template = rest.pointer_mut(at).map(Value::take).unwrap_or_default();
        let workload = Self { object: rest, template, at, selects_by_default };
        for place in workload.places() {
            expect(object, &place.pointer, place.shape)?;
        }
        Ok(Some(workload))
    }

    pub fn template(&self) -> &Value {
        &self.template
    }

    pub(super) fn namespace(&self) -> Option<&str> {
        // A Pod is its own template.
        let whole = if self.at.is_empty() { &self.template } else { &self.object };
        whole["metadata"]["namespace"].as_str().filter(|name| !name.is_empty())
    }

    pub fn value(&self) -> Value {
        let mut object = self.object.clone();
        if let Some(template) = object.pointer_mut(self.at) {
            *template = self.template.clone();
        }
        object
    }

    /// The places that injection adds to, each after its parent.
    pub fn places(&self) -> Vec<Place> {
        let place = |name: String, path: &str, shape| Place {
            name,
            pointer: format!("{}/{path}", self.at),
            shape,
        };
        let mut places: Vec<_> =
            COLLECTIONS.iter().map(|(path, shape)| place(path.to_string(), path, *shape)).collect();
        for key in CONTAINER_LISTS {
            for (index, container) in list(&self.template["spec"][key]).iter().enumerate() {
                let name = container["name"].as_str().unwrap_or_default();
                for (field, shape) in CONTAINER_COLLECTIONS {
                    let path = format!("spec/{key}/{index}/{field}");
                    places.push(place(format!("spec/{key}/{name}/{field}"), &path, shape));
                }
            }
        }
        if self.selects_by_default {
            let name = "selector".into();
            let pointer = "/spec/selector".into();
            places.push(Place { name, pointer, shape: Shape::Mapping });
        }
        places
    }

    /// The value at a JSON pointer from the workload.
    pub fn get(&self, pointer: &str) -> Option<&Value> {
        match pointer.strip_prefix(self.at) {
            Some(rest) => self.template.pointer(rest),
            None => self.object.pointer(pointer),
        }
    }

    pub(super) fn get_mut(&mut self, pointer: &str) -> Option<&mut Value> {
        match pointer.strip_prefix(self.at) {
            Some(rest) => self.template.pointer_mut(rest),
            None => self.object.pointer_mut(pointer),
        }
    }

    pub fn annotation(&self, key: &str) -> &Value {
        &self.template["metadata"]["annotations"][key]
    }

    pub(super) fn annotation_flaw(&self, key: &str, problem: impl std::fmt::Display) -> Flaw {
        Flaw {
            pointer: format!("{}/metadata/annotations/{}", self.at, key.replace('/', "~1")),
            problem: format!("the annotation {key}: {problem}"),
        }
    }
}

fn check_containers(object: &Value, spec: &str) -> Result<(), Flaw> {
    let mut names = HashSet::new();
    for key in CONTAINER_LISTS {
        let pointer = format!("{spec}/{key}");
        expect(object, &pointer, Shape::Mappings)?;
        let containers = object.pointer(&pointer).map_or(&[][..], list);
        if containers.is_empty() && key == "containers" {
            return Err(flaw(&pointer, "must list at least one container"));
        }
        for (index, container) in containers.iter().enumerate() {
            let problem = match container["name"].as_str() {
                None => "must be a string",
                Some(name) if !names.insert(name) => "is the name of another container",
                Some(_) => continue,
            };
            return Err(flaw(&format!("{pointer}/{index}/name"), problem));
        }
    }
    Ok(())
}

/// Refuses a value of another shape. One that is missing or null passes.
fn expect(object: &Value, pointer: &str, shape: Shape) -> Result<(), Flaw> {
    match (object.pointer(pointer), shape) {
        (None | Some(Value::Null), _)
        | (Some(Value::Object(_)), Shape::Mapping)
        | (Some(Value::Array(_)), Shape::Words) => Ok(()),
        (Some(Value::Array(items)), Shape::Mappings) => {
            match items.iter().position(|i| !i.is_object()) {
                Some(index) => Err(flaw(&format!("{pointer}/{index}"), "must be a mapping")),
                None => Ok(()),
            }
        }
        (_, Shape::Mapping) => Err(flaw(pointer, "must be a mapping")),
        _ => Err(flaw(pointer, "must be a list")),
    }
}

fn flaw(pointer: &str, problem: &str) -> Flaw {
    let path = pointer.trim_start_matches('/').replace('/', ".");
    Flaw { pointer: pointer.to_owned(), problem: format!("{path} {problem}") }
}
