//! A namespace's objects as they are in the cluster, read with the caller's own rights.

use anyhow::{Result, anyhow};
use borough_cluster::kubernetes::{describe, dynamic, timed};
pub use borough_cluster::objects::{CONFIG_MAP, Kind, SECRET, kind_of, name_of, title_of};
use borough_config::{Namespace, PlaneRef, keys};
use borough_manifest::LIVE_KINDS;
use futures::future;
use kube::{
    Api, Client, ResourceExt,
    api::{DynamicObject, ListParams},
};
use serde_json::{Value, json};

/// The annotation that names the Helm release which owns an object.
pub const HELM_RELEASE: &str = "meta.helm.sh/release-name";

pub const POD: Kind = ("v1", "Pod");
/// The kinds of a plane's objects. Workloads come before what they need, which is the order to delete in.
pub const OWN_KINDS: [Kind; 11] = [
    ("apps/v1", "StatefulSet"),
    ("apps/v1", "Deployment"),
    ("batch/v1", "Job"),
    ("v1", "Service"),
    ("policy/v1", "PodDisruptionBudget"),
    ("rbac.authorization.k8s.io/v1", "RoleBinding"),
    ("rbac.authorization.k8s.io/v1", "Role"),
    ("coordination.k8s.io/v1", "Lease"),
    ("v1", "ServiceAccount"),
    CONFIG_MAP,
    SECRET,
];

/// One namespace of a cluster, as the caller may read it.
#[derive(Clone, Copy)]
pub struct LiveNamespace<'a> {
    pub client: &'a Client,
    pub namespace: &'a Namespace,
}

impl LiveNamespace<'_> {
    pub fn api(self, (api_version, kind): Kind) -> Api<DynamicObject> {
        dynamic(self.client, self.namespace, api_version, kind)
    }

    /// Lists the objects of one kind. Of Secrets it reads only the metadata.
    pub async fn list(self, kind: Kind<'_>, params: &ListParams) -> Result<Vec<Value>> {
        let api = self.api(kind);
        let listed = match kind {
            SECRET => timed(api.list_metadata(params))
                .await
                .map(|all| all.iter().map(|object| json!({"metadata": object.metadata})).collect()),
            _ => timed(api.list(params))
                .await
                .map(|all| Vec::from_iter(all.iter().map(|object| json!(object)))),
        };
        let listed = listed.map_err(|error| {
            anyhow!("cannot list each {} of {}: {}", kind.1, self.namespace, describe(&error))
        })?;
        // The items of a list come without their type.
        let typed = listed.into_iter().map(|object| {
            let mut typed = json!({"apiVersion": kind.0, "kind": kind.1});
            for (key, value) in object.as_object().into_iter().flatten() {
                if !["apiVersion", "kind"].contains(&key.as_str()) {
                    typed[key] = value.clone();
                }
            }
            typed
        });
        Ok(typed.collect())
    }

    /// The objects of one kind that have both the plane's labels and one of its names.
    pub async fn own(self, kind: Kind<'_>, plane: &PlaneRef) -> Result<Vec<Value>> {
        let mut found = self
            .list(
                kind,
                &ListParams::default().labels(&format!("{},{}", labels_of(plane), keys::ROLE)),
            )
            .await?;
        found.retain(|object| plane.may_have_named(name_of(object)));
        Ok(found)
    }

    pub async fn workloads(self) -> Result<Vec<Value>> {
        let all = ListParams::default();
        Ok(future::try_join_all(LIVE_KINDS.map(|kind| self.list(kind, &all))).await?.concat())
    }

    /// The pods that have a proxy of the plane.
    pub async fn meshed_pods(self, plane: &PlaneRef) -> Result<Vec<Value>> {
        self.list(
            POD,
            &ListParams::default().labels(&format!("{},!{}", labels_of(plane), keys::ROLE)),
        )
        .await
    }

    /// Those of `wanted` whose names someone else's objects have, as far as the caller can see.
    pub async fn taken_names(self, plane: &PlaneRef, wanted: &[Value]) -> Vec<String> {
        let taken = wanted.iter().map(async |object| {
            let found =
                timed(self.api(kind_of(object)).get_metadata_opt(name_of(object))).await.ok()??;
            // An object that several planes share has no plane's name among its labels.
            let labels = object["metadata"]["labels"].as_object()?;
            let is_shared = !labels.contains_key(keys::PLANE_NAME);
            let is_ours = if is_shared {
                labels.keys().all(|key| found.labels().contains_key(key))
            } else {
                plane.has_labelled(found.labels())
            };
            (!is_ours).then(|| title_of(object))
        });
        future::join_all(taken).await.into_iter().flatten().collect()
    }
}

pub fn items(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}

/// The label selector for a plane's own objects and its meshed pods.
pub(crate) fn labels_of(plane: &PlaneRef) -> String {
    format!("{}={},{}={}", keys::PLANE_NAMESPACE, plane.namespace, keys::PLANE_NAME, plane.name)
}
