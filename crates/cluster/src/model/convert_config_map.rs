//! Converts a ConfigMap that has the label of documents to the model.

use std::sync::Arc;

use borough_config::{
    document::{DATA_KEY, MAX_DOCUMENT_BYTES, MAX_KEYS, OWNERS_POLICIES, RolloutCommand, is_keyed},
    keys,
};
use k8s_openapi::api::core::v1 as core;
use kube::ResourceExt;

use super::{ConfigMap, Followed, Listed, Snapshot, shapes};
use crate::json_filter::Shape;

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
