//! Borough's documents as they stand before a change and after it.

use std::collections::BTreeMap;

use borough_config::{
    Namespace, PlaneRef,
    document::{DATA_KEY, Document, DocumentRef, Kind, MAX_KEYS, OWNERS_POLICIES, is_keyed},
    keys,
};
use serde_json::Value;

use super::{Direction, Effect, Side, Topic, namespace_of};
use crate::{
    preview::{Cluster, Wanted, entries, predict::Step, text},
    read_carried,
};

/// A valid document, in a place where it counts.
#[derive(Debug, PartialEq)]
pub(super) struct Held {
    pub namespace: Namespace,
    pub plane: Option<PlaneRef>,
    pub config_map: String,
    pub document: Document,
}

#[derive(Default)]
pub(super) struct Documents {
    pub held: Vec<Held>,
    /// The namespace and the ConfigMap of each that is invalid.
    pub broken: Vec<(String, String)>,
    /// By namespace and name.
    pub config_maps: BTreeMap<(String, String), Value>,
}

impl Wanted {
    /// The namespaces whose other documents say what a change to this one means.
    pub fn neighbourhood(&self) -> Vec<String> {
        let is_config_map = self.id.of_type() == ("", "ConfigMap");
        let own = self.id.reference().is_some() || (is_config_map && is_keyed(&self.id.name));
        let document =
            self.id.reference().zip(self.manifest.as_ref()).and_then(|(reference, manifest)| {
                read_carried(&reference, manifest["data"][DATA_KEY].as_str()).ok()
            });
        let provider = match document {
            Some(Document::Claim(claim)) => Some(claim.spec.template.provider.to_string()),
            _ => None,
        };
        self.id.namespace.clone().filter(|_| own).into_iter().chain(provider).collect()
    }
}

impl Documents {
    pub fn on(side: Side, steps: &[Step], cluster: &Cluster) -> Self {
        let mut config_maps = BTreeMap::new();
        for (namespace, listed) in &cluster.config_maps {
            let key = |config_map: &Value| {
                (namespace.clone(), text(&config_map["metadata"]["name"]).to_owned())
            };
            config_maps
                .extend(listed.iter().map(|config_map| (key(config_map), config_map.clone())));
        }
        let is_compared =
            |step: &&Step| step.id.of_type() == ("", "ConfigMap") && step.basis.is_some();
        for step in steps.iter().filter(is_compared) {
            let key = (namespace_of(step.id).to_owned(), step.id.name.clone());
            match step.on(side) {
                Some(object) => config_maps.insert(key, object.clone()),
                None => config_maps.remove(&key),
            };
        }
        let mut documents = Self::default();
        for ((namespace, name), config_map) in &config_maps {
            if let Ok(namespace) = namespace.parse()
                && !config_map["metadata"]["labels"][keys::DOCUMENT].is_null()
            {
                documents.take(&namespace, name, config_map);
            }
        }
        Self { config_maps, ..documents }
    }

    fn take(&mut self, namespace: &Namespace, name: &str, config_map: &Value) {
        let data = &config_map["data"];
        let counts = |reference: &DocumentRef| {
            reference.kind.lives_in_member()
                || reference.plane.as_ref().is_some_and(|plane| plane.namespace == *namespace)
        };
        let own = DocumentRef::of_config_map(name)
            .filter(counts)
            .map(|reference| (reference, &data[DATA_KEY]));
        let is_unreadable =
            entries(data).count() > MAX_KEYS || entries(&config_map["binaryData"]).count() > 0;
        if name == OWNERS_POLICIES && is_unreadable {
            self.broken.push((namespace.to_string(), name.to_owned()));
        }
        let owners = entries(data).filter(|_| name == OWNERS_POLICIES);
        for (reference, body) in
            owners.map(|(key, body)| (DocumentRef::of_key(key), body)).chain(own)
        {
            match read_carried(&reference, body.as_str()) {
                Ok(document) if document.namespace().is_none_or(|own| own == namespace) => {
                    self.held.push(Held {
                        namespace: namespace.clone(),
                        plane: reference.plane,
                        config_map: name.to_owned(),
                        document,
                    })
                }
                _ => self.broken.push((namespace.to_string(), name.to_owned())),
            }
        }
    }

    /// The other version of a document.
    pub fn counterpart(&self, of: &Held) -> Option<&Held> {
        self.held.iter().find(|held| {
            (&held.namespace, &held.config_map, held.document.name())
                == (&of.namespace, &of.config_map, of.document.name())
        })
    }

    /// Each document that both sides have, and that differs.
    pub fn pairs<'a>(&'a self, after: &'a Self) -> impl Iterator<Item = (&'a Held, &'a Held)> {
        let pairs = after.held.iter().filter_map(|new| Some((self.counterpart(new)?, new)));
        pairs.filter(|(old, new)| old != new)
    }
}

/// Why what is said of a document may be incomplete.
pub(super) fn doubt(step: &Step, before: &Documents, cluster: &Cluster) -> Option<Effect> {
    let owners = (step.id.name == OWNERS_POLICIES).then_some(Kind::Policy);
    let topic = match step.id.reference().map(|reference| reference.kind).or(owners)? {
        Kind::Policy => Topic::Callers,
        Kind::Egress => Topic::Egress,
        Kind::Federation | Kind::Bundle => Topic::Trust,
        Kind::Member | Kind::Project => Topic::Members,
        Kind::Template | Kind::Claim => Topic::Instances,
        Kind::HttpRoute | Kind::GrpcRoute | Kind::Fault | Kind::Rollout => Topic::Routes,
        // A preview states no effect of a Tracing, so there is none to doubt.
        Kind::Tracing => return None,
    };
    let namespace = namespace_of(step.id);
    // Policies add up, so any of them has a say.
    let matters = |(place, name): &&(String, String)| {
        let is_policy =
            name == OWNERS_POLICIES || name.starts_with(&DocumentRef::of_policy("").to_string());
        place == namespace && (*name == step.id.name || (topic == Topic::Callers && is_policy))
    };
    let message = match before.broken.iter().find(matters) {
        Some((_, name)) => {
            format!("what holds now: {name} is invalid, so an earlier version may be in force")
        }
        None if cluster.config_maps.contains_key(namespace) => return None,
        None => format!(
            "what the other documents of {namespace} add, as you may not list its ConfigMaps"
        ),
    };
    Some(Effect::new(topic, Direction::Unknown, step.id, message))
}
