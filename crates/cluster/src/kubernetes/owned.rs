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
