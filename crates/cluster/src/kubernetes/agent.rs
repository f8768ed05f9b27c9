//! The plane's work in one member, done with a token of that member's agent.

use std::sync::Arc;

use arc_swap::ArcSwapOption;
use borough_api::Token;
use borough_config::{
    Namespace, ObjectUid, PlaneRef, Right, Role, TemplateName, TrustRecord, TrustRecordError,
};
use k8s_openapi::{
    api::{
        authorization::v1::{LocalSubjectAccessReview, SubjectAccessReviewSpec},
        core::v1::{self as core, ConfigMap, EventSource, ObjectReference, Pod, Service},
        discovery::v1::EndpointSlice,
    },
    apimachinery::pkg::apis::meta::v1::Time,
    jiff::Timestamp,
};
use kube::{
    Api, Client, Config,
    api::{ObjectMeta, PostParams},
};
use serde_json::{Value, json};
use tokio::sync::watch;

use super::{
    agent_client::client_with,
    describe,
    follow::{Source, follow},
    has_code,
    objects::KubeObjects,
    owned, real_routes, refusals,
    requests::{self, attempt, mint_attributes, without_login},
    timed,
    workloads::KubeWorkloads,
};
use crate::{
    budget::Budget,
    error::ClusterError,
    interface::{Agent, Consent, Event, Workloads},
    model::{Account, ObjectRef, RealRoute, Snapshot},
    objects::{Failure, Objects},
    store::MemberStore,
};

pub(super) struct KubeAgent {
    plane: PlaneRef,
    namespace: Namespace,
    /// The plane's own client, which may mint the agent's token.
    minter: Client,
    /// `None` until the namespace has first consented.
    token: Arc<ArcSwapOption<Token>>,
    client: Client,
    objects: Arc<KubeObjects>,
    /// The cluster's address and roots, with no login.
    config: Config,
    budget: Budget,
}

impl KubeAgent {
    pub(super) fn new(
        plane: &PlaneRef,
        namespace: &Namespace,
        minter: &Client,
        config: &Config,
        budget: &Budget,
    ) -> Result<Self, ClusterError> {
        let token = Arc::new(ArcSwapOption::<Token>::empty());
        let config = without_login(config);
        let client = client_with(&config, token.clone())
            .map_err(|error| ClusterError::new("configure the agent's client", error))?;
        Ok(Self {
            plane: plane.clone(),
            namespace: namespace.clone(),
            minter: minter.clone(),
            token,
            objects: Arc::new(KubeObjects::new(client.clone(), namespace)),
            client,
            config,
            budget: budget.clone(),
        })
    }

    /// Only a pinned namespace has anything to lose by a refusal, so only then is that confirmed.
    async fn ask_and_confirm(&self, pinned: Option<&ObjectUid>) -> kube::Result<Consent> {
        let consent = self.ask_consent(pinned).await?;
        if pinned.is_some() && matches!(consent, Consent::Withheld(_)) {
            let held = mint_attributes(&self.plane, &self.plane.namespace, Role::Agent);
            refusals::confirm(&self.minter, held).await?;
        }
        Ok(consent)
    }

    fn source(&self) -> Source {
        Source {
            client: self.client.clone(),
            namespace: self.namespace.clone(),
            budget: self.budget.clone(),
        }
    }

    async fn ask_consent(&self, pinned: Option<&ObjectUid>) -> kube::Result<Consent> {
        // This review asks about the plane's own rights, so it is not a request to the namespace.
        if self.token.load().is_none() {
            let review = requests::access_review(&self.plane, &self.namespace, Role::Agent);
            let reviews = Api::all(self.minter.clone());
            let params = PostParams::default();
            if !timed(reviews.create(&params, &review))
                .await?
                .status
                .is_some_and(|status| status.allowed)
            {
                return Ok(Consent::NOT_ENROLLED);
            }
        }
        let account = self.plane.object_name(Role::Agent);
        let token = match requests::mint(&self.minter, &self.namespace, &account, None).await {
            Err(error) if has_code(&error, 403) => return Ok(Consent::NOT_ENROLLED),
            Err(error) if has_code(&error, 404) => return Ok(Consent::NO_ACCOUNT),
            minted => minted?,
        };
        let metadata = match self.read_namespace(&token).await {
            Err(error) if has_code(&error, 403) => {
                if pinned.is_some() {
                    refusals::confirm_with_token(&self.client, &token).await?;
                }
                return Ok(Consent::NO_ROLE);
            }
            read => read?.metadata,
        };
        if metadata.deletion_timestamp.is_some() {
            return Ok(Consent::TERMINATING);
        }
        let uid = metadata
            .uid
            .unwrap_or_default()
            .parse()
            .map_err(|error| kube::Error::Service(Box::new(error)))?;
        let consent = Consent::of(uid, pinned);
        // The token is kept only after the UID was checked. The watches could otherwise read a
        // namespace that has taken a member's name.
        if consent != Consent::OfAnother {
            self.token.store(Some(Arc::new(token)));
        }
        Ok(consent)
    }

    fn config_maps(&self) -> Api<ConfigMap> {
        Api::namespaced(self.client.clone(), self.namespace.as_str())
    }

    async fn read_namespace(&self, token: &Token) -> kube::Result<core::Namespace> {
        let request = http::Request::get(format!("/api/v1/namespaces/{}", self.namespace))
            .header(http::header::AUTHORIZATION, token.header());
        timed(self.client.request(request.body(Vec::new()).map_err(kube::Error::HttpError)?)).await
    }
}

#[async_trait::async_trait]
impl Agent for KubeAgent {
    async fn log_in(&self, pinned: Option<&ObjectUid>) -> Result<Consent, ClusterError> {
        self.ask_and_confirm(pinned).await.map_err(|error| {
            ClusterError::new(
                format!("log in as the agent of {}", self.namespace),
                describe(&error),
            )
        })
    }

    async fn follow(&self, snapshot: &watch::Sender<Snapshot>) {
        let source = &self.source();
        tokio::join!(
            follow::<Pod>(source, snapshot),
            follow::<Service>(source, snapshot),
            follow::<EndpointSlice>(source, snapshot),
            follow::<ConfigMap>(source, snapshot),
            real_routes::follow_while_granted(source, snapshot),
        );
    }

    async fn read_trust(&self) -> Result<Result<TrustRecord, TrustRecordError>, ClusterError> {
        let action = format!("read the ConfigMap {}", self.plane.object_name(Role::Trust));
        attempt(action, requests::read_trust(&self.client, &self.plane, &self.namespace)).await
    }

    async fn publish_trust(&self, record: &TrustRecord) -> Result<(), ClusterError> {
        let patch = json!({"data": record.to_data()});
        owned::patch(&self.config_maps(), &self.plane, Role::Trust, patch).await
    }

    async fn read_stored(&self, store: MemberStore) -> Result<Option<String>, ClusterError> {
        let name = self.plane.object_name(Role::Policies);
        let config_maps = self.config_maps();
        let stored = attempt(
            format!("read the ConfigMap {name}"),
            owned::get_opt(&config_maps, &self.plane, &name),
        )
        .await?;
        Ok(stored.and_then(|stored| stored.data?.remove(store.key())))
    }

    async fn swap_stored(
        &self,
        store: MemberStore,
        read: Option<&[u8]>,
        text: &str,
    ) -> Result<bool, ClusterError> {
        let swap = owned::Swap { key: store.key(), read, text };
        owned::swap(&self.config_maps(), &self.plane, Role::Policies, swap).await
    }

    async fn write_route_status(
        &self,
        route: &RealRoute,
        parents: &[Value],
    ) -> Result<(), ClusterError> {
        real_routes::write_status(&self.client, &self.namespace, route, parents).await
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
                resource_attributes: Some(mint_attributes(
                    &self.plane,
                    &self.namespace,
                    right.role(),
                )),
                ..Default::default()
            },
            status: None,
        };
        let reviews = Api::namespaced(self.client.clone(), self.namespace.as_str());
        let params = PostParams::default();
        let review = attempt(format!("review {account}"), reviews.create(&params, &review)).await?;
        Ok(review.status.is_some_and(|status| status.allowed))
    }

    async fn workloads(&self) -> Result<Option<Arc<dyn Workloads>>, ClusterError> {
        KubeWorkloads::if_allowed(self.source()).await
    }

    fn objects(&self) -> Option<Arc<dyn Objects>> {
        Some(self.objects.clone())
    }

    async fn objects_as(&self, template: &TemplateName) -> Result<Arc<dyn Objects>, Failure> {
        let account = self.plane.template_account(template);
        let token = requests::mint(&self.minter, &self.namespace, &account, None).await?;
        let client = client_with(&self.config, Arc::new(ArcSwapOption::from_pointee(token)))?;
        Ok(Arc::new(KubeObjects::new(client, &self.namespace)))
    }

    /// Records a core Event, because a namespace's admin cannot grant the right to those of
    /// `events.k8s.io`.
    async fn record_event(&self, about: &ObjectRef, event: &Event) -> Result<(), ClusterError> {
        let now = Some(Time(Timestamp::now()));
        let event = core::Event {
            metadata: ObjectMeta {
                generate_name: Some(format!("{}-", self.plane.service_name())),
                ..Default::default()
            },
            involved_object: ObjectReference {
                api_version: Some(about.api_version.into()),
                kind: Some(about.kind.into()),
                namespace: Some(self.namespace.to_string()),
                name: Some(about.name.clone()),
                uid: Some(about.uid.clone()),
                ..Default::default()
            },
            type_: Some(if event.is_warning { "Warning" } else { "Normal" }.into()),
            reason: Some(event.reason.clone()),
            message: Some(event.message.clone()),
            source: Some(EventSource { component: Some(self.plane.service_name()), host: None }),
            count: Some(1),
            first_timestamp: now.clone(),
            last_timestamp: now,
            ..Default::default()
        };
        let events = Api::namespaced(self.client.clone(), self.namespace.as_str());
        let params = PostParams::default();
        attempt(format!("record an Event in {}", self.namespace), events.create(&params, &event))
            .await
            .map(drop)
    }
}
