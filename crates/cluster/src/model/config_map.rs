//! The ConfigMaps that have the label of documents.

use std::{
    collections::BTreeMap,
    sync::{Arc, OnceLock},
};

use borough_config::{
    document::{
        DATA_KEY, Document, DocumentRef, Flaw, Kind, MAX_DOCUMENT_BYTES, MAX_KEYS, OWNERS_POLICIES,
        RolloutCommand, is_keyed,
    },
    keys,
};
use k8s_openapi::api::core::v1 as core;
use kube::ResourceExt;

use super::{Followed, Listed, ObjectRef, Snapshot, shapes};
use crate::json_filter::Shape;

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
    /// Set when this value represents one key of a ConfigMap that [`is_keyed`].
    pub key: Option<String>,
    /// If the ConfigMap [`is_keyed`], it has an entry here for each key.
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

impl Followed for core::ConfigMap {
    type Model = ConfigMap;

    const LABEL: Option<&str> = Some(keys::DOCUMENT);
    const SHAPE: Shape = shapes::CONFIG_MAP;
    /// No ConfigMap is cut: it has at most 1 MiB, and JSON takes at most six bytes for each.
    const MAX_FIELD_BYTES: usize = 8 << 20;
    const MAX_OBJECTS: usize = 512;
    const MAX_BYTES: usize = 16 << 20;

    fn to_model(&self) -> Option<ConfigMap> {
        let cut =
            |text: &String| text[..text.ceil_char_boundary(MAX_DOCUMENT_BYTES + 1)].to_owned();
        let blank = ConfigMap {
            name: self.name_any(),
            uid: self.uid().unwrap_or_default(),
            created: self.creation_timestamp().map_or(0, |time| time.0.as_second()),
            ..ConfigMap::default()
        };
        if !is_keyed(&blank.name) {
            return Some(ConfigMap {
                document: self.data.as_ref().and_then(|data| data.get(DATA_KEY)).map(cut),
                commands: RolloutCommand::read_all(self.annotations()),
                ..blank
            });
        }
        let entry = |key: &str, document| {
            Arc::new(ConfigMap { key: Some(key.to_owned()), document, ..blank.clone() })
        };
        // Binary keys get an entry too, so that a Policy which was saved as bytes is rejected and
        // not ignored.
        let mut all = self
            .data
            .iter()
            .flatten()
            .map(|(key, text)| (key, Some(text)))
            .chain(self.binary_data.iter().flatten().map(|(key, _)| (key, None)));
        let mut entries = Vec::from_iter(
            all.by_ref().take(MAX_KEYS).map(|(key, text)| entry(key, text.map(cut))),
        );
        entries.extend(all.next().map(|_| entry(ConfigMap::EXCESS_KEY, None)));
        Some(ConfigMap { entries, ..blank })
    }

    fn slot_in(snapshot: &mut Snapshot) -> &mut Listed<ConfigMap> {
        &mut snapshot.config_maps
    }

    fn documents(config_map: &ConfigMap) -> Vec<&ConfigMap> {
        match config_map.name.as_str() {
            OWNERS_POLICIES => config_map.entries.iter().map(Arc::as_ref).collect(),
            _ => vec![config_map],
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Map, json};

    use super::*;

    #[test]
    fn no_key_of_the_owners_policies_is_passed_over_in_silence() {
        let keys = |count: usize| {
            let data = Map::from_iter((0..count).map(|index| (format!("p{index}"), json!(""))));
            let object = json!({"metadata": {"name": OWNERS_POLICIES}, "data": data, "binaryData": {"bytes": ""}});
            let model =
                serde_json::from_value::<core::ConfigMap>(object).unwrap().to_model().unwrap();
            Vec::from_iter(model.entries.iter().map(|entry| entry.key.clone().unwrap()))
        };
        assert_eq!(keys(1), ["p0", "bytes"]);
        assert_eq!(keys(500)[MAX_KEYS..], [ConfigMap::EXCESS_KEY]);
    }
}
