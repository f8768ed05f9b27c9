//! Borough's documents as they stand before a change and after it, and those that a plane would reject.

use std::collections::BTreeMap;

use borough_config::{
    Namespace, PlaneRef, Role, TrustRecord,
    document::{
        DATA_KEY, Document, DocumentRef, Federation, Flaw, Kind, MAX_KEYS, OWNERS_POLICIES,
        is_keyed,
    },
    keys,
};
use serde_json::Value;

use super::{Direction, Effect, Side, Topic, namespace_of, tenancy};
use crate::{
    preview::{Cluster, Reason, Wanted, entries, predict::Step, text},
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
    broken: Vec<(String, String)>,
    /// By namespace and name.
    pub config_maps: BTreeMap<(String, String), Value>,
}

impl Wanted {
    /// The namespaces whose other documents say what a change to this one means.
    pub fn neighbourhood(&self) -> Vec<String> {
        let is_config_map = self.id.of_type() == ("", "ConfigMap");
        let own = self.id.carrier().is_some() || (is_config_map && is_keyed(&self.id.name));
        let document =
            self.id.carrier().zip(self.manifest.as_ref()).and_then(|(carrier, it)| {
                read_carried(&carrier, it["data"][DATA_KEY].as_str()).ok()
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
            let key = |it: &Value| (namespace.clone(), text(&it["metadata"]["name"]).to_owned());
            config_maps.extend(listed.iter().map(|it| (key(it), it.clone())));
        }
        let is_compared = |it: &&Step| it.id.of_type() == ("", "ConfigMap") && it.basis.is_some();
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
        let counts = |it: &DocumentRef| {
            it.kind.lives_in_member()
                || it.plane.as_ref().is_some_and(|it| it.namespace == *namespace)
        };
        let own = DocumentRef::of_config_map(name).filter(counts).map(|it| (it, &data[DATA_KEY]));
        let is_unreadable =
            entries(data).count() > MAX_KEYS || entries(&config_map["binaryData"]).count() > 0;
        if name == OWNERS_POLICIES && is_unreadable {
            self.broken.push((namespace.to_string(), name.to_owned()));
        }
        let owners = entries(data).filter(|_| name == OWNERS_POLICIES);
        for (carrier, body) in owners.map(|(key, body)| (DocumentRef::of_key(key), body)).chain(own)
        {
            match read_carried(&carrier, body.as_str()) {
                Ok(document) if document.namespace().is_none_or(|own| own == namespace) => {
                    self.held.push(Held {
                        namespace: namespace.clone(),
                        plane: carrier.plane,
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
        self.held.iter().find(|it| {
            (&it.namespace, &it.config_map, it.document.name())
                == (&of.namespace, &of.config_map, of.document.name())
        })
    }

    /// Each document that both sides have, and that differs.
    pub fn pairs<'a>(&'a self, after: &'a Self) -> impl Iterator<Item = (&'a Held, &'a Held)> {
        let pairs = after.held.iter().filter_map(|new| Some((self.counterpart(new)?, new)));
        pairs.filter(|(old, new)| old != new)
    }
}

/// Kubernetes takes any ConfigMap. These are the checks that the plane then makes across documents.
pub(in crate::preview) fn reject_documents(steps: &mut [Step], cluster: &Cluster) {
    let [before, after] = [Side::Before, Side::After].map(|it| Documents::on(it, steps, cluster));
    for step in steps.iter_mut().filter(|it| it.is_change() && !it.after.is_null()) {
        let place = (namespace_of(step.id), step.id.name.as_str());
        if step.id.of_type() == ("", "ConfigMap")
            && place.1 == OWNERS_POLICIES
            && after.broken.iter().any(|(namespace, name)| (&**namespace, &**name) == place)
        {
            step.fail(Reason::Rejected, format!("it may have {MAX_KEYS} keys under data, each a valid Policy of this namespace. Any other closes pods"));
        }
        let Some(carrier) = step.id.carrier() else { continue };
        let held = after.held.iter().find(|it| (it.namespace.as_str(), &*it.config_map) == place);
        let checked = match held.map(|held| (held, &held.document)) {
            Some((held, Document::Federation(new))) => check_peer(held, new, &before, &after),
            Some((held, Document::Claim(claim))) => tenancy::check_claim(held, claim, &after),
            Some(_) => Ok(()),
            None => {
                Err(Flaw::new(&[], format!("a {} does not count in this namespace", carrier.kind)))
            }
        };
        if let Err(flaw) = checked {
            step.fail(Reason::Rejected, flaw.to_string());
        }
    }
}

fn check_peer(
    held: &Held,
    new: &Federation,
    before: &Documents,
    after: &Documents,
) -> Result<(), Flaw> {
    let trust = held.plane.as_ref().and_then(|plane| {
        after.config_maps.get(&(plane.namespace.to_string(), plane.object_name(Role::Trust)))
    });
    let get = |key: &str| Some(trust?["data"][key].as_str()?.to_owned());
    if let Ok(record) = TrustRecord::read(get) {
        new.spec.check_against(&record.trust_domain)?;
    }
    if let Some(Held { document: Document::Federation(old), .. }) = before.counterpart(held) {
        // The peer that has a trust domain keeps it against a newcomer.
        return new.spec.check_replaces(&new.metadata.name, &old.spec);
    }
    for other in after.held.iter().filter(|it| it.plane == held.plane && *it != held) {
        if let Document::Federation(other) = &other.document
            && other.spec.trust_domain == new.spec.trust_domain
        {
            return Err(new.spec.taken_by(&other.metadata.name));
        }
    }
    Ok(())
}

/// Why what is said of a document may be incomplete.
pub(super) fn doubt(step: &Step, before: &Documents, cluster: &Cluster) -> Option<Effect> {
    let owners = (step.id.name == OWNERS_POLICIES).then_some(Kind::Policy);
    let topic = match step.id.carrier().map(|it| it.kind).or(owners)? {
        Kind::Policy => Topic::Callers,
        Kind::Federation | Kind::Bundle => Topic::Trust,
        Kind::Member | Kind::Project => Topic::Members,
        Kind::Template | Kind::Claim => Topic::Instances,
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
