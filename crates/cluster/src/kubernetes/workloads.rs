//! The workloads of a member that has consented to auto-injection.

use std::sync::Arc;

use borough_config::Namespace;
use k8s_openapi::api::{
    apps::v1::{DaemonSet, Deployment, StatefulSet},
    authorization::v1::ResourceAttributes,
    batch::v1::CronJob,
};
use kube::{
    Api, Client,
    api::{ApiResource, DynamicObject, GroupVersionKind, PostParams},
};
use serde_json::{Value, json};
use tokio::sync::watch;

use super::{
    follow::{Source, follow},
    has_code,
    requests::{attempt, may},
};
use crate::{
    error::ClusterError,
    interface::Workloads,
    model::{ObjectRef, Snapshot},
};

/// This field manager owns the fields that auto-injection adds, and no others.
const FIELD_MANAGER: &str = "borough-auto-inject";

pub(super) struct KubeWorkloads(Source);

/// The objects of one kind, with all their fields whatever the cluster's version.
pub fn dynamic(
    client: &Client,
    namespace: &Namespace,
    api_version: &str,
    kind: &str,
) -> Api<DynamicObject> {
    let (group, version) = api_version.split_once('/').unwrap_or(("", api_version));
    let resource = ApiResource::from_gvk(&GroupVersionKind::gvk(group, version, kind));
    Api::namespaced_with(client.clone(), namespace.as_str(), &resource)
}

impl KubeWorkloads {
    /// Returns `None` unless the agent, whose `source` this is, may update workloads. That right is
    /// the member's consent.
    pub(super) async fn if_allowed(
        source: Source,
    ) -> Result<Option<Arc<dyn Workloads>>, ClusterError> {
        let Source { client, namespace, .. } = &source;
        let attributes = ResourceAttributes {
            namespace: Some(namespace.to_string()),
            verb: Some("update".into()),
            group: Some("apps".into()),
            resource: Some("deployments".into()),
            ..Default::default()
        };
        let action = format!("ask whether {namespace} lets the plane inject");
        let is_allowed = attempt(action, may(client, attributes)).await?;
        Ok(is_allowed.then(|| Arc::new(Self(source)) as _))
    }

    fn of_kind(&self, workload: &ObjectRef) -> Api<DynamicObject> {
        dynamic(&self.0.client, &self.0.namespace, workload.api_version, workload.kind)
    }
}

#[async_trait::async_trait]
impl Workloads for KubeWorkloads {
    async fn follow(&self, snapshot: &watch::Sender<Snapshot>) {
        tokio::join!(
            follow::<Deployment>(&self.0, snapshot),
            follow::<StatefulSet>(&self.0, snapshot),
            follow::<DaemonSet>(&self.0, snapshot),
            follow::<CronJob>(&self.0, snapshot),
        );
    }

    async fn read(
        &self,
        workload @ ObjectRef { kind, name, .. }: &ObjectRef,
    ) -> Result<Value, ClusterError> {
        Ok(json!(
            attempt(format!("read the {kind} {name}"), self.of_kind(workload).get(name)).await?
        ))
    }

    async fn replace(
        &self,
        workload @ ObjectRef { kind, name, .. }: &ObjectRef,
        object: &Value,
    ) -> Result<Option<Value>, ClusterError> {
        let params =
            PostParams { field_manager: Some(FIELD_MANAGER.into()), ..PostParams::default() };
        attempt(format!("update the {kind} {name}"), async {
            let object = serde_json::from_value(object.clone()).map_err(kube::Error::SerdeError)?;
            match self.of_kind(workload).replace(name, &params, &object).await {
                Err(error) if has_code(&error, 409) => Ok(None),
                stored => Ok(Some(json!(stored?))),
            }
        })
        .await
    }
}
