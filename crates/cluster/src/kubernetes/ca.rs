//! The CA's Secret on a real cluster.

use borough_api::LoginError;
use borough_config::{Namespace, PlaneRef, Role, SecretName};
use k8s_openapi::{
    ByteString,
    api::{
        apps::v1::StatefulSet,
        core::v1::{ConfigMap, Pod, Secret},
    },
};
use kube::{
    Api, Client, Resource, ResourceExt,
    api::{ListParams, Patch, PatchParams, PostParams},
    core::NamespaceResourceScope,
};
use serde_json::{Value, json};

use super::{
    KubeLogin, Kubernetes, content_of, dynamic, has_code, login::failed, owned, requests::attempt,
    timed,
};
use crate::{
    ca::{CA_KEY, CaAdmin, CaSecret, CaStore, SecretData},
    error::ClusterError,
    interface::Cluster,
    model::{self, Followed},
    store::Store,
};

pub struct KubeAdmin {
    client: Client,
    plane: PlaneRef,
}

impl Kubernetes {
    async fn read_ca_secret(&self, name: &str) -> Result<Option<CaSecret>, ClusterError> {
        let secrets = at_home::<Secret>(&self.client, &self.plane);
        let read = owned::get_opt(&secrets, &self.plane, name);
        let secret = attempt(format!("read the Secret {name}"), read).await?;
        Ok(secret.map(|secret| {
            let resource_version = secret.resource_version().unwrap_or_default();
            CaSecret::of(data_of(secret), resource_version)
        }))
    }

    async fn swap_ca_secret(
        &self,
        name: &str,
        read: &CaSecret,
        data: Value,
    ) -> Result<bool, ClusterError> {
        let patch = json!({"metadata": {"resourceVersion": read.resource_version}, "data": data});
        attempt(format!("write the Secret {name}"), async {
            match patch_secret(&self.client, &self.plane, name, patch).await {
                Err(error) if has_code(&error, 409) => Ok(false),
                patched => patched.map(|()| true),
            }
        })
        .await
    }
}

#[async_trait::async_trait]
impl CaStore for Kubernetes {
    async fn read_ca(&self) -> Result<Option<CaSecret>, ClusterError> {
        self.read_ca_secret(&self.plane.object_name(Role::Ca)).await
    }

    async fn write_ca(
        &self,
        read: &CaSecret,
        ca: Option<&[u8]>,
        done: Option<&str>,
    ) -> Result<bool, ClusterError> {
        let ca = ca.map(|ca| (CA_KEY.to_owned(), json!(ByteString(ca.to_vec()))));
        let done = done.map(|id| (CaSecret::command_key(id), Value::Null));
        let data = Value::from_iter(ca.into_iter().chain(done));
        self.swap_ca_secret(&self.plane.object_name(Role::Ca), read, data).await
    }

    async fn read_ca_copy(&self) -> Result<Option<CaSecret>, ClusterError> {
        self.read_ca_secret(&self.plane.copy_name(Role::Ca)).await
    }

    async fn write_ca_copy(&self, read: &CaSecret, ca: &[u8]) -> Result<bool, ClusterError> {
        let data = json!({CA_KEY: ByteString(ca.to_vec())});
        self.swap_ca_secret(&self.plane.copy_name(Role::Ca), read, data).await
    }

    async fn read_secret(&self, name: &SecretName) -> Result<SecretData, ClusterError> {
        let secrets = at_home::<Secret>(&self.client, &self.plane);
        attempt(format!("read the Secret {name}"), secrets.get(name.as_str())).await.map(data_of)
    }

    async fn read_report(&self) -> Result<Option<Vec<u8>>, ClusterError> {
        Cluster::read_store(self, Store::CaReport).await
    }

    async fn write_report(&self, report: &[u8]) -> Result<(), ClusterError> {
        self.write_store(Store::CaReport, report).await
    }
}

impl KubeAdmin {
    pub fn new(login: &KubeLogin, plane: PlaneRef) -> Self {
        Self { client: login.client().clone(), plane }
    }

    fn on(
        &self,
        verb: &str,
        kind: &str,
        name: &str,
    ) -> impl FnOnce(kube::Error) -> LoginError + use<> {
        failed(format!("{verb} the {kind} {}/{name}", self.plane.namespace))
    }
}

#[async_trait::async_trait]
impl CaAdmin for KubeAdmin {
    async fn submit(&self, id: &str, command: &[u8]) -> Result<(), LoginError> {
        let name = self.plane.object_name(Role::Ca);
        let patch = json!({"data": {CaSecret::command_key(id): ByteString(command.to_vec())}});
        let patched = timed(patch_secret(&self.client, &self.plane, &name, patch)).await;
        patched.map_err(self.on("patch", "Secret", &name))
    }

    async fn read_store(&self, store: Store) -> Result<Option<Vec<u8>>, LoginError> {
        let name = self.plane.object_name(store.role());
        let stored = timed(at_home::<ConfigMap>(&self.client, &self.plane).get(&name)).await;
        Ok(content_of(stored.map_err(self.on("read", "ConfigMap", &name))?, store))
    }

    async fn export(&self) -> Result<Option<Vec<u8>>, LoginError> {
        let name = self.plane.object_name(Role::Ca);
        let secret = timed(at_home::<Secret>(&self.client, &self.plane).get(&name)).await;
        Ok(data_of(secret.map_err(self.on("read", "Secret", &name))?).remove(CA_KEY))
    }

    async fn create(&self, object: &Value) -> Result<bool, LoginError> {
        let text = |pointer| object.pointer(pointer).and_then(Value::as_str).unwrap_or_default();
        let objects =
            dynamic(&self.client, &self.plane.namespace, text("/apiVersion"), text("/kind"));
        let create = async {
            let object = serde_json::from_value(object.clone()).map_err(kube::Error::SerdeError)?;
            objects.create(&PostParams::default(), &object).await
        };
        match timed(create).await {
            Err(error) if has_code(&error, 409) => Ok(false),
            created => created.map(|_| true).map_err(self.on(
                "create",
                text("/kind"),
                text("/metadata/name"),
            )),
        }
    }

    async fn is_meant_to_run(&self) -> Result<bool, LoginError> {
        let name = self.plane.service_name();
        let set = timed(at_home::<StatefulSet>(&self.client, &self.plane).get_opt(&name)).await;
        let spec = set.map_err(self.on("read", "StatefulSet", &name))?.and_then(|set| set.spec);
        Ok(spec.is_some_and(|spec| spec.replicas != Some(0)))
    }

    async fn pods(&self, namespace: &Namespace) -> Result<Vec<model::Pod>, LoginError> {
        let pods = Api::<Pod>::namespaced(self.client.clone(), namespace.as_str());
        let pods = timed(pods.list(&ListParams::default())).await;
        let pods = pods.map_err(failed(format!("list the pods of {namespace}")))?;
        Ok(pods.iter().filter_map(Followed::to_model).collect())
    }
}

/// Asks for the metadata alone, since the answer to a patch is otherwise the whole Secret.
async fn patch_secret(
    client: &Client,
    plane: &PlaneRef,
    name: &str,
    patch: Value,
) -> kube::Result<()> {
    let params = PatchParams::default();
    at_home::<Secret>(client, plane)
        .patch_metadata(name, &params, &Patch::Merge(patch))
        .await
        .map(drop)
}

fn at_home<K: Resource<DynamicType = (), Scope = NamespaceResourceScope>>(
    client: &Client,
    plane: &PlaneRef,
) -> Api<K> {
    Api::namespaced(client.clone(), plane.namespace.as_str())
}

fn data_of(secret: Secret) -> SecretData {
    secret.data.into_iter().flatten().map(|(key, bytes)| (key, bytes.0)).collect()
}
