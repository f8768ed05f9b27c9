//! Reads and writes a plane's own objects. One that has the right name but lacks the plane's labels
//! is someone else's, and is left alone.

use std::fmt::Debug;

use borough_config::{PlaneRef, Role};
use k8s_openapi::api::core::v1::ConfigMap;
use kube::{
    Api, ResourceExt,
    api::{Patch, PatchParams},
};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::{has_code, requests::attempt};
use crate::error::ClusterError;

/// How often a swap is tried while the ConfigMap's other keys keep changing.
const SWAP_ATTEMPTS: usize = 8;

/// The change of one key from what was `read` to `text`.
pub(super) struct Swap<'a> {
    pub(super) key: &'a str,
    pub(super) read: Option<&'a [u8]>,
    pub(super) text: &'a str,
}

pub(super) async fn get<K>(objects: &Api<K>, plane: &PlaneRef, name: &str) -> kube::Result<K>
where
    K: ResourceExt + Clone + DeserializeOwned + Debug,
{
    let object = objects.get(name).await?;
    if !plane.has_labelled(object.labels()) {
        let cause = format!(
            "it lacks the labels of plane {plane}, so it is someone else's and is left alone"
        );
        return Err(kube::Error::Service(cause.into()));
    }
    Ok(object)
}

pub(super) async fn get_opt<K>(
    objects: &Api<K>,
    plane: &PlaneRef,
    name: &str,
) -> kube::Result<Option<K>>
where
    K: ResourceExt + Clone + DeserializeOwned + Debug,
{
    match get(objects, plane, name).await {
        Err(error) if has_code(&error, 404) => Ok(None),
        found => found.map(Some),
    }
}

pub(super) async fn patch(
    config_maps: &Api<ConfigMap>,
    plane: &PlaneRef,
    role: Role,
    mut patch: Value,
) -> Result<(), ClusterError> {
    let name = plane.object_name(role);
    attempt(format!("write the ConfigMap {name}"), async {
        // A UID cannot be changed, so the patch fails if another object has taken the name since
        // the read.
        patch["metadata"] = json!({"uid": get(config_maps, plane, &name).await?.uid()});
        config_maps.patch(&name, &PatchParams::default(), &Patch::Merge(patch)).await.map(drop)
    })
    .await
}

/// Returns false, and writes nothing, if the key no longer holds what was read. It takes only the
/// rights `get` and `patch`.
pub(super) async fn swap(
    config_maps: &Api<ConfigMap>,
    plane: &PlaneRef,
    role: Role,
    Swap { key, read, text }: Swap<'_>,
) -> Result<bool, ClusterError> {
    let name = plane.object_name(role);
    attempt(format!("write the ConfigMap {name}"), async {
        for _ in 0..SWAP_ATTEMPTS {
            let stored = get(config_maps, plane, &name).await?;
            let held = stored.data.as_ref().and_then(|data| data.get(key));
            if held.map(String::as_bytes) != read {
                return Ok(false);
            }
            let metadata = json!({"resourceVersion": stored.resource_version()});
            let patch = Patch::Merge(json!({"metadata": metadata, "data": {key: text}}));
            match config_maps.patch(&name, &PatchParams::default(), &patch).await {
                // The version covers the whole ConfigMap, so the conflict may be over another key.
                Err(error) if has_code(&error, 409) => {}
                patched => return patched.map(|_| true),
            }
        }
        Ok(false)
    })
    .await
}
