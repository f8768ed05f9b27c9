//! The ConfigMaps that have the label of documents.

use std::{
    collections::BTreeMap,
    sync::{Arc, OnceLock},
};

use borough_config::document::{
    Document, DocumentRef, Flaw, Kind, OWNERS_POLICIES, RolloutCommand,
};

use super::{ObjectRef, Snapshot};

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct ConfigMap {
    pub name: String,
    /// Tells a document that was changed from one that was deleted and made again.
    pub uid: String,
    /// The time of creation, in seconds since 1970.
    pub created: i64,
    /// The document's text. One that is too long is cut just past the limit, so that it is still
    /// rejected.
    pub document: Option<String>,
    /// Set when this value represents one key of a ConfigMap that [`is_keyed`](borough_config::document::is_keyed).
    pub key: Option<String>,
    /// Such a ConfigMap has an entry here for each key.
    pub entries: Vec<Arc<ConfigMap>>,
    /// Set when this value represents a real route of that kind, whose name and UID it has.
    pub real_kind: Option<Kind>,
    /// What the ConfigMap's annotations ask for, if it is a Rollout's.
    pub commands: Vec<RolloutCommand>,
    pub parsed: Parsed,
}

/// Caches the result of parsing the document, so that each version is parsed once.
#[derive(Debug, Clone, Default)]
pub struct Parsed(OnceLock<Result<Document, Flaw>>);

impl Parsed {
    pub fn get(&self, parse: impl FnOnce() -> Result<Document, Flaw>) -> Result<&Document, Flaw> {
        self.0.get_or_init(parse).as_ref().map_err(Flaw::clone)
    }

    pub(super) fn outcome(&self) -> Option<&Result<Document, Flaw>> {
        self.0.get()
    }
}

impl Eq for Parsed {}

impl PartialEq for Parsed {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

impl ConfigMap {
    /// The key of the one entry that represents all keys past the limit. No real key can have this
    /// name.
    pub const EXCESS_KEY: &str = "(too many)";

    pub fn document_ref(&self) -> Option<DocumentRef> {
        match (&self.key, self.real_kind) {
            (Some(key), _) => Some(DocumentRef::of_key(key)),
            (None, Some(kind)) => Some(DocumentRef { plane: None, kind, name: self.name.clone() }),
            (None, None) => DocumentRef::of_config_map(&self.name),
        }
    }

    /// Fills in [`Self::parsed`], if the ConfigMap is named as a document's.
    pub(super) fn parse_ahead(&self) {
        if let Some(reference) = self.document_ref() {
            let parse = || borough_manifest::read_carried(&reference, self.document.as_deref());
            self.parsed.0.get_or_init(parse);
        }
    }

    /// Identifies the document until it is deleted. Editing it does not change the ID.
    pub fn id(&self) -> String {
        self.key.as_ref().map_or_else(|| self.uid.clone(), |key| format!("{}/{key}", self.uid))
    }

    pub fn to_ref(&self) -> ObjectRef {
        ObjectRef {
            api_version: self.real_kind.map_or("v1", Kind::api_version),
            kind: self.real_kind.map_or("ConfigMap", Kind::as_str),
            name: self.name.clone(),
            uid: self.uid.clone(),
        }
    }
}

impl Snapshot {
    /// The ConfigMaps, with each of the owners' Policies as if it had a ConfigMap of its own.
    pub fn documents(&self) -> impl Iterator<Item = &Arc<ConfigMap>> {
        self.config_maps.iter().flat_map(BTreeMap::values).flat_map(|config_map| match &*config_map
            .name
        {
            OWNERS_POLICIES => &config_map.entries[..],
            _ => std::slice::from_ref(config_map),
        })
    }
}
