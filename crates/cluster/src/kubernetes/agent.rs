//! The plane's work in one member, done with a token of that member's agent.

use std::{sync::Arc, time::Duration};

use arc_swap::ArcSwapOption;
use borough_api::Token;
use borough_config::{Namespace, PlaneRef, Right, Role, TrustRecord, TrustRecordError};
use k8s_openapi::api::{
    authorization::v1::{LocalSubjectAccessReview, SubjectAccessReviewSpec},
    core::v1::{ConfigMap, Pod, Service},
    discovery::v1::EndpointSlice,
};
use kube::{
    Api, Client, Config,
    api::{ObjectMeta, Patch, PatchParams, PostParams},
    client::{Body, ClientBuilder},
};
use tokio::sync::watch;
use tower::util::MapRequestLayer;

use super::{
    follow::{follow, set_error},
    requests::{self, attempt, ticket_attributes, without_login},
};
use crate::{
    Agent, ClusterError,
    model::{Account, Snapshot},
};

/// Far within a token's life, so that an account which was made again is soon back in use.
const MINT_INTERVAL: Duration = Duration::from_secs(30);
const MINT_RETRY: Duration = Duration::from_secs(2);

pub(super) struct KubeAgent {
    plane: PlaneRef,
    namespace: Namespace,
    /// The plane's own client, which may mint the agent's token.
    minter: Client,
    token: Arc<ArcSwapOption<Token>>,
    client: Client,
}

impl KubeAgent {
    pub(super) fn new(
        plane: &PlaneRef,
        namespace: &Namespace,
        minter: &Client,
        config: &Config,
    ) -> Result<Self, ClusterError> {
        let token = Arc::new(ArcSwapOption::<Token>::empty());
        let current = token.clone();
        let authorize = MapRequestLayer::new(move |mut request: http::Request<Body>| {
            if let Some(token) = current.load().as_ref() {
                request.headers_mut().insert(http::header::AUTHORIZATION, token.header());
            }
            request
        });
        let builder = ClientBuilder::try_from(without_login(config))
            .map_err(|error| ClusterError::new("configure the agent's client", error))?;
        let client = builder.with_layer(&authorize).build();
        Ok(Self {
            plane: plane.clone(),
            namespace: namespace.clone(),
            minter: minter.clone(),
            token,
            client,
        })
    }

    async fn mint(&self) -> Result<(), ClusterError> {
        let account = self.plane.object_name(Role::Agent);
        let minting = requests::mint(&self.minter, &self.namespace, &account, None);
        let token =
            attempt(format!("mint a token for {}/{account}", self.namespace), minting).await?;
        self.token.store(Some(Arc::new(token)));
        Ok(())
    }

    /// Mints until it works.
    async fn log_in(&self, snapshot: &watch::Sender<Snapshot>) {
        while let Err(error) = self.mint().await {
            set_error(snapshot, "agent", Some(error.to_string()));
            tokio::time::sleep(MINT_RETRY).await;
        }
        set_error(snapshot, "agent", None);
    }

    async fn client(&self) -> Result<Client, ClusterError> {
        if self.token.load().is_none() {
            self.mint().await?;
        }
        Ok(self.client.clone())
    }
}

#[async_trait::async_trait]
impl Agent for KubeAgent {
    async fn follow(&self, snapshot: &watch::Sender<Snapshot>) {
        self.log_in(snapshot).await;
        let stay_logged_in = async {
            loop {
                tokio::time::sleep(MINT_INTERVAL).await;
                self.log_in(snapshot).await;
            }
        };
        let (client, namespace) = (&self.client, &self.namespace);
        tokio::join!(
            stay_logged_in,
            follow::<Pod>(client, namespace, snapshot),
            follow::<Service>(client, namespace, snapshot),
            follow::<EndpointSlice>(client, namespace, snapshot),
        );
    }

    async fn read_trust(&self) -> Result<Result<TrustRecord, TrustRecordError>, ClusterError> {
        let action = format!("read the ConfigMap {}", self.plane.object_name(Role::Trust));
        attempt(action, requests::read_trust(&self.client().await?, &self.plane, &self.namespace))
            .await
    }

    async fn publish_trust(&self, record: &TrustRecord) -> Result<(), ClusterError> {
        let config_maps =
            Api::<ConfigMap>::namespaced(self.client().await?, self.namespace.as_str());
        let name = self.plane.object_name(Role::Trust);
        let (patch, params) =
            (Patch::Merge(serde_json::json!({"data": record.to_data()})), PatchParams::default());
        let patching = config_maps.patch(&name, &params, &patch);
        attempt(format!("write the ConfigMap {name}"), patching).await.map(drop)
    }

    async fn review_account(&self, account: &Account, right: Right) -> Result<bool, ClusterError> {
        let review = LocalSubjectAccessReview {
            metadata: ObjectMeta {
                namespace: Some(self.namespace.to_string()),
                ..Default::default()
            },
            spec: SubjectAccessReviewSpec {
                user: Some(account.to_string()),
                groups: Some(account.groups()),
                resource_attributes: Some(ticket_attributes(&self.plane, &self.namespace, right)),
                ..Default::default()
            },
            status: None,
        };
        let reviews = Api::namespaced(self.client().await?, self.namespace.as_str());
        let params = PostParams::default();
        let review = attempt(format!("review {account}"), reviews.create(&params, &review)).await?;
        Ok(review.status.is_some_and(|status| status.allowed))
    }
}
