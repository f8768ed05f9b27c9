//! What is kept of a valid document, and how two replicas' records are reconciled.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::source::Source;

/// The last valid version of one document, with whatever the plane has learned about it since.
pub(crate) trait Record: Clone + PartialEq {
    type Key: Ord + Clone;

    /// The key of the record for the document in `source`. `None` if that has no valid name.
    fn key_of(source: &Source) -> Option<Self::Key>;

    /// The ID of the ConfigMap that the record came from. The record ends with that ConfigMap, so
    /// deleting a document always takes it out of force, whatever takes its name.
    fn source_id(&self, key: &Self::Key) -> String;

    /// Takes what the writer has changed from `before` to `stored`. The writer may have seen a valid
    /// version that this replica missed. All three records come from the same ConfigMap.
    fn merge(&mut self, before: Option<&Self>, stored: &Self) {
        if before != Some(stored) {
            self.clone_from(stored);
        }
    }
}

pub(crate) type Records<R> = BTreeMap<<R as Record>::Key, R>;

/// A record that is only the document's spec. Its key is the ID of its ConfigMap.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(transparent)]
pub(crate) struct Spec<T>(pub(crate) T);

impl<T: Clone + PartialEq> Record for Spec<T> {
    type Key = String;

    fn key_of(source: &Source) -> Option<String> {
        Some(source.config_map.id())
    }

    fn source_id(&self, key: &String) -> String {
        key.clone()
    }
}

/// A three-way merge of each of this replica's records with the stored one of the same ConfigMap.
pub(crate) fn merge_records<R: Record>(
    own: &mut Records<R>,
    before: &Records<R>,
    stored: &Records<R>,
) {
    for (key, record) in own {
        let source_id = record.source_id(key);
        let has_same_source = |other: &&R| other.source_id(key) == source_id;
        if let Some(stored) = stored.get(key).filter(has_same_source) {
            record.merge(before.get(key).filter(has_same_source), stored);
        }
    }
}

/// Takes the stored records of ConfigMaps that exist, and for which this replica has no record yet.
pub(crate) fn adopt_records<R: Record>(
    own: &mut Records<R>,
    stored: &Records<R>,
    exists: &dyn Fn(&str) -> bool,
) {
    for (key, record) in stored {
        let source_id = record.source_id(key);
        let is_known = own.get(key).is_some_and(|own| own.source_id(key) == source_id);
        if !is_known && exists(&source_id) {
            own.insert(key.clone(), record.clone());
        }
    }
}
