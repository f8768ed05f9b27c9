//! The copies of a plane's ConfigMaps on a real cluster.
//!
//! An empty ConfigMap may be new, or its admin may have removed data that could not be used. The
//! annotation [`keys::COPIED`] tells the two apart: only one that lacks it is filled from its copy.

use std::collections::BTreeMap;

use borough_config::{Role, keys};
use k8s_openapi::api::core::v1::ConfigMap;
use kube::{
    ResourceExt,
    api::{Patch, PatchParams},
};
use serde::Serialize;
use serde_json::{Value, json};

use super::{Kubernetes, owned, requests::attempt};
use crate::{copies::Copies, error::ClusterError};

#[async_trait::async_trait]
impl Copies for Kubernetes {
    async fn restore(&self, role: Role) -> Result<(), ClusterError> {
        let name = self.plane.object_name(role);
        let original = self.read_config_map(&name).await?;
        let copy = match self.read_config_map(&self.plane.copy_name(role)).await {
            // A plane whose data is there does not wait for the copy. `update` reports the error.
            Err(_) if original.as_ref().is_some_and(has_data) => None,
            read => read?,
        };
        let Some(copy) = copy.filter(has_data) else { return Ok(()) };
        self.fill(original.ok_or_else(|| missing(&name))?, &copy).await.map(drop)
    }

    async fn update(&self, role: Role, may_write: bool) -> Result<(), ClusterError> {
        let name = self.plane.copy_name(role);
        let copy = self.read_config_map(&name).await?.ok_or_else(|| missing(&name))?;
        if !may_write {
            return Ok(());
        }
        // A missing original is reported by the part of the plane that stores in it.
        let Some(original) = self.read_config_map(&self.plane.object_name(role)).await? else {
            return Ok(());
        };
        let original = self.fill(original, &copy).await?;
        if original.data != copy.data || original.binary_data != copy.binary_data {
            self.change(&copy, mirroring(&original, &copy)).await?;
        }
        Ok(())
    }
}

impl Kubernetes {
    async fn read_config_map(&self, name: &str) -> Result<Option<ConfigMap>, ClusterError> {
        let config_maps = self.config_maps();
        let read = owned::get_opt(&config_maps, &self.plane, name);
        attempt(format!("read the ConfigMap {name}"), read).await
    }

    /// Returns the original as it is afterwards.
    async fn fill(&self, original: ConfigMap, copy: &ConfigMap) -> Result<ConfigMap, ClusterError> {
        match filling(&original, copy) {
            Some(patch) => self.change(&original, patch).await,
            None => Ok(original),
        }
    }

    /// Fails if the ConfigMap has changed since it was `read`.
    async fn change(&self, read: &ConfigMap, mut patch: Value) -> Result<ConfigMap, ClusterError> {
        let name = read.name_any();
        patch["metadata"]["resourceVersion"] = json!(read.resource_version());
        attempt(format!("write the ConfigMap {name}"), async {
            self.config_maps().patch(&name, &PatchParams::default(), &Patch::Merge(patch)).await
        })
        .await
    }
}

fn has_data(config_map: &ConfigMap) -> bool {
    config_map.data.is_some() || config_map.binary_data.is_some()
}

fn missing(name: &str) -> ClusterError {
    ClusterError::new(format!("read the ConfigMap {name}"), "it does not exist")
}

/// The patch that restores `original`, or `None` if it needs none.
fn filling(original: &ConfigMap, copy: &ConfigMap) -> Option<Value> {
    (!original.annotations().contains_key(keys::COPIED)).then(|| {
        json!({
            "metadata": {"annotations": {keys::COPIED: keys::ON}},
            "data": lacking(&original.data, &copy.data),
            "binaryData": lacking(&original.binary_data, &copy.binary_data),
        })
    })
}

/// The patch that gives `copy` the keys of `original` and no others.
fn mirroring(original: &ConfigMap, copy: &ConfigMap) -> Value {
    json!({
        "data": replacing(&copy.data, &original.data),
        "binaryData": replacing(&copy.binary_data, &original.binary_data),
    })
}

type Data<T> = Option<BTreeMap<String, T>>;

/// The entries of `offered` whose keys `held` does not have.
fn lacking<T: Serialize>(held: &Data<T>, offered: &Data<T>) -> Value {
    let is_held = |key: &String| held.as_ref().is_some_and(|held| held.contains_key(key));
    let entries = offered.iter().flatten().filter(|(key, _)| !is_held(key));
    Value::from_iter(entries.map(|(key, value)| (key.clone(), json!(value))))
}

/// A merge patch from `old` to `new`, in which null removes a key.
fn replacing<T: Serialize>(old: &Data<T>, new: &Data<T>) -> Value {
    let removed = old.iter().flatten().map(|(key, _)| (key.clone(), Value::Null));
    let written = new.iter().flatten().map(|(key, value)| (key.clone(), json!(value)));
    Value::from_iter(removed.chain(written))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn config_map(fields: Value) -> ConfigMap {
        serde_json::from_value(fields).unwrap()
    }

    #[test]
    fn a_new_config_map_gets_only_the_keys_that_the_plane_has_not_written_since() {
        let original = config_map(json!({"data": {"a": "new"}}));
        let copy =
            config_map(json!({"data": {"a": "old", "b": "old"}, "binaryData": {"c": "AA=="}}));
        let patch = filling(&original, &copy).unwrap();
        assert_eq!(patch["data"], json!({"b": "old"}));
        assert_eq!(patch["binaryData"], json!({"c": "AA=="}));
    }

    #[test]
    fn data_that_an_admin_removed_is_not_put_back_and_leaves_the_copy() {
        let emptied = config_map(json!({"metadata": {"annotations": {keys::COPIED: keys::ON}}}));
        let copy = config_map(json!({"data": {"a": "damaged"}}));
        assert_eq!(filling(&emptied, &copy), None);
        assert_eq!(mirroring(&emptied, &copy)["data"], json!({"a": null}));
    }
}
