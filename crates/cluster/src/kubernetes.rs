//! A real cluster. Nothing here lists, watches or writes outside one namespace.

mod agent;
mod agent_client;
mod ca;
mod cleartext;
mod client_certificate;
mod connect;
mod copies;
mod follow;
mod forward;
mod lease;
mod list_watch;
mod login;
mod metrics;
mod objects;
mod owned;
mod plugin;
mod real_routes;
mod refusals;
mod requests;
mod workloads;

use std::{sync::Arc, time::Duration};

use borough_api::Token;
use borough_config::{Namespace, PlaneRef, Right, document::HostPort};
use k8s_openapi::{
    ByteString,
    api::{authentication::v1::SelfSubjectReview, core::v1::ConfigMap},
};
use kube::{Api, Client, Config, api::PostParams};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::json;

use self::{
    agent::KubeAgent,
    objects::KubeObjects,
    requests::{attempt, without_login},
};
pub use self::{
    ca::KubeAdmin,
    connect::{ConnectError, connect},
    login::KubeLogin,
    objects::{discover, guess_plural},
    requests::{describe, has_code, timed},
    workloads::dynamic,
};
use crate::{
    budget::Budget,
    copies::Copies,
    error::ClusterError,
    interface::{Agent, Cluster, Lease, Review},
    objects::Objects,
    signing_keys::SigningKeys,
    store::Store,
};

/// A withdrawal is believed when it has been seen twice. At this interval that is well within 15
/// seconds.
const CONSENT_INTERVAL: Duration = Duration::from_secs(4);

/// The cluster as a plane's own ServiceAccount sees it.
pub struct Kubernetes {
    plane: PlaneRef,
    config: Config,
    client: Client,
    /// A client with no login of its own, for requests that carry a caller's token.
    anonymous: Client,
    budget: Budget,
}

impl Kubernetes {
    /// `config` logs in as the plane's account.
    pub fn new(plane: PlaneRef, config: Config) -> Result<Self, ClusterError> {
        let action = "configure the Kubernetes client";
        cleartext::refuse(&config).map_err(|cause| ClusterError::new(action, cause))?;
        let connect =
            |config| Client::try_from(config).map_err(|error| ClusterError::new(action, error));
        let client = connect(config.clone())?;
        let anonymous = connect(without_login(&config))?;
        Ok(Self { plane, config, client, anonymous, budget: Budget::default() })
    }

    /// Sizes the memory for the members' objects by the plane's own limit, in bytes.
    pub fn with_memory_limit(self, bytes: usize) -> Self {
        Self { budget: Budget::within(bytes), ..self }
    }

    fn config_maps(&self) -> Api<ConfigMap> {
        Api::namespaced(self.client.clone(), self.plane.namespace.as_str())
    }

    async fn get<T: DeserializeOwned>(&self, path: &str) -> Result<T, ClusterError> {
        attempt(format!("read {path}"), async {
            let request = http::Request::get(path).body(Vec::new());
            self.client.request(request.map_err(kube::Error::HttpError)?).await
        })
        .await
    }

    async fn create_as<K>(&self, token: &Token, review: &K) -> kube::Result<K>
    where
        K: kube::Resource<DynamicType = ()> + Serialize + DeserializeOwned,
    {
        let body = serde_json::to_vec(review).map_err(kube::Error::SerdeError)?;
        let request =
            kube::core::Request::new(K::url_path(&(), None)).create(&PostParams::default(), body);
        let mut request = request.map_err(kube::Error::BuildRequest)?;
        request.headers_mut().insert(http::header::AUTHORIZATION, token.header());
        timed(self.anonymous.request(request)).await
    }
}

#[async_trait::async_trait]
impl Cluster for Kubernetes {
    async fn signing_keys(&self) -> Result<SigningKeys, ClusterError> {
        #[derive(Deserialize)]
        struct Discovery {
            issuer: String,
        }
        // This document's `jwks_uri` is often an address that no pod can reach.
        let Discovery { issuer } = self.get("/.well-known/openid-configuration").await?;
        Ok(SigningKeys::new(issuer, &self.get("/openid/v1/jwks").await?))
    }

    async fn review_token(
        &self,
        token: &Token,
        right: Right,
        namespace: &Namespace,
    ) -> Result<Review, ClusterError> {
        let reviews = async {
            let access = requests::access_review(&self.plane, namespace, right.role());
            let access = self.create_as(token, &access).await?;
            let user =
                requests::user_name(self.create_as(token, &SelfSubjectReview::default()).await?);
            let allowed = access.status.is_some_and(|status| status.allowed);
            Ok(Review::Known { user: user.unwrap_or_default(), allowed })
        };
        reviews.await.or_else(|error| {
            if has_code(&error, 401) {
                Ok(Review::Unauthenticated)
            } else {
                Err(ClusterError::new("review the caller's token", describe(&error)))
            }
        })
    }

    async fn read_store(&self, store: Store) -> Result<Option<Vec<u8>>, ClusterError> {
        let name = self.plane.object_name(store.role());
        let config_maps = self.config_maps();
        let action = format!("read the ConfigMap {name}");
        Ok(content_of(attempt(action, owned::get(&config_maps, &self.plane, &name)).await?, store))
    }

    async fn write_store(&self, store: Store, content: &[u8]) -> Result<(), ClusterError> {
        let patch = match store {
            Store::State | Store::CaReport => {
                json!({"data": {store.key(): String::from_utf8_lossy(content)}})
            }
            Store::Imports => json!({"binaryData": {store.key(): ByteString(content.to_vec())}}),
        };
        owned::patch(&self.config_maps(), &self.plane, store.role(), patch).await
    }

    async fn swap_state(&self, read: Option<&[u8]>, content: &[u8]) -> Result<bool, ClusterError> {
        let text = String::from_utf8_lossy(content);
        let swap = owned::Swap { key: Store::State.key(), read, text: &text };
        owned::swap(&self.config_maps(), &self.plane, Store::State.role(), swap).await
    }

    async fn read_metrics(&self) -> Result<Option<Vec<u8>>, ClusterError> {
        metrics::read(&self.client, &self.plane).await
    }

    async fn swap_metrics(
        &self,
        read: Option<&[u8]>,
        content: &[u8],
    ) -> Result<bool, ClusterError> {
        metrics::swap(&self.client, &self.plane, read, content).await
    }

    async fn read_lease(&self) -> Result<Lease, ClusterError> {
        lease::read(&self.client, &self.plane).await
    }

    async fn write_lease(&self, read: &Lease, holder: Option<&str>) -> Result<bool, ClusterError> {
        lease::write(&self.client, &self.plane, read, holder).await
    }

    fn lease_duration(&self) -> Duration {
        lease::DURATION
    }

    fn control_address(&self, plane: &PlaneRef) -> String {
        HostPort::of_plane(plane).to_string()
    }

    fn consent_interval(&self) -> Duration {
        CONSENT_INTERVAL
    }

    fn objects_in(&self, namespace: &Namespace) -> Option<Arc<dyn Objects>> {
        Some(Arc::new(KubeObjects::of_plane(self.client.clone(), &self.plane, namespace)))
    }

    fn copies(&self) -> Option<&dyn Copies> {
        Some(self)
    }

    fn agent(&self, member: &Namespace) -> Result<Arc<dyn Agent>, ClusterError> {
        Ok(Arc::new(KubeAgent::new(&self.plane, member, &self.client, &self.config, &self.budget)?))
    }
}

fn content_of(stored: ConfigMap, store: Store) -> Option<Vec<u8>> {
    match store {
        Store::State | Store::CaReport => stored.data?.remove(store.key()).map(String::into_bytes),
        Store::Imports => stored.binary_data?.remove(store.key()).map(|bytes| bytes.0),
    }
}
