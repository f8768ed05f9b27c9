//! A client of a plane's API for one namespace.

mod connect;
mod tap;

use std::{io, sync::Arc, time::Duration};

use borough_config::{Namespace, PlaneRef, Right, TrustRecord};
use borough_pki::{Trust, tls::Keyring};
use tokio::sync::Mutex;
use tonic::{Code, Request, Response, Status, transport::Channel};

pub use self::{
    connect::Connector,
    tap::{Heard, LastingTap, Tap},
};
use crate::{
    Login, LoginError, Token,
    channel::{self, Transport},
    text,
    v1::{
        self, policy_service_client::PolicyServiceClient,
        rollout_service_client::RolloutServiceClient, route_service_client::RouteServiceClient,
        stat_service_client::StatServiceClient, tap_service_client::TapServiceClient,
        tenancy_service_client::TenancyServiceClient,
    },
};

const CALL_TIMEOUT: Duration = Duration::from_secs(30);

/// Calls a plane with a fresh ticket each time, over TLS that is checked against the roots which
/// the plane published in the namespace. The `namespace` field of each request is filled in.
///
/// It connects when it is first used. When the connection is lost it reads the roots again, connects
/// anew and repeats the call once. Clones share the connection.
///
/// `borough_cluster::kubernetes::connect` makes one from a kubeconfig or a pod's account.
///
/// ```no_run
/// use borough_api::{Client, ClientError, v1::{Resource, StatRequest}};
///
/// async fn failures_of_web(client: &Client) -> Result<u64, ClientError> {
///     let web = Resource { kind: "Deployment".into(), name: "web".into(), ..Default::default() };
///     let stat = client.stat(StatRequest { target: Some(web), ..Default::default() }).await?;
///     Ok(stat.rows.iter().map(|row| row.failures).sum())
/// }
/// ```
#[derive(Clone)]
pub struct Client {
    login: Arc<dyn Login>,
    plane: PlaneRef,
    namespace: Namespace,
    address: Option<Arc<str>>,
    token: Option<Token>,
    channel: Arc<Mutex<Option<Channel>>>,
}

#[derive(Debug, thiserror::Error)]
pub enum ClientError {
    /// The caller may not mint the ticket. The text names the grant that would help.
    #[error("{0}")]
    Refused(String),
    #[error("namespace {namespace} is not part of plane {plane}. Name another with --plane, or {}", way_in(.plane, .namespace))]
    NoPlane { plane: PlaneRef, namespace: Namespace },
    #[error("{0}")]
    Login(String),
    #[error("cannot reach plane {plane}: {cause}. Run `borough check` to see why")]
    Unreachable { plane: PlaneRef, cause: String },
    #[error("{}", text::without_controls(.0.message()))]
    Plane(Box<Status>),
}

fn way_in(plane: &PlaneRef, namespace: &Namespace) -> String {
    if *namespace == plane.namespace {
        format!(
            "install it with: borough install --plane {plane} --image IMAGE | kubectl apply -f -"
        )
    } else {
        format!("join it with: {}", plane.enroll_command(namespace))
    }
}

impl ClientError {
    /// Whether the caller lacks the right, be it Kubernetes or the plane that said so.
    pub fn is_refusal(&self) -> bool {
        matches!(self, Self::Refused(_)) || self.has_code(Code::PermissionDenied)
    }

    /// Whether the plane knows of no resource with the name that was asked for.
    pub fn is_not_found(&self) -> bool {
        self.has_code(Code::NotFound)
    }

    /// Whether trying again later may help: the plane or Kubernetes could not be reached.
    pub fn may_pass(&self) -> bool {
        matches!(self, Self::Unreachable { .. } | Self::Login(_))
    }

    pub(crate) fn has_code(&self, code: Code) -> bool {
        matches!(self, Self::Plane(status) if status.code() == code)
    }
}

impl Client {
    pub fn new(login: Arc<dyn Login>, plane: PlaneRef, namespace: Namespace) -> Self {
        Self { login, plane, namespace, address: None, token: None, channel: Arc::default() }
    }

    /// Dials `HOST:PORT` and does not port-forward.
    pub fn with_address(self, address: &str) -> Self {
        Self { address: Some(address.into()), ..self }
    }

    /// Sends this token and mints no tickets. The plane sees it, so it must be trusted with it.
    pub fn with_token(self, token: Token) -> Self {
        Self { token: Some(token), ..self }
    }

    /// The same caller in another member of the plane, on the same connection.
    pub fn in_namespace(&self, namespace: Namespace) -> Self {
        Self { namespace, ..self.clone() }
    }

    pub fn plane(&self) -> &PlaneRef {
        &self.plane
    }

    pub fn namespace(&self) -> &Namespace {
        &self.namespace
    }

    pub async fn stat(&self, request: v1::StatRequest) -> Result<v1::StatResponse, ClientError> {
        let request = v1::StatRequest { namespace: self.namespace.to_string(), ..request };
        self.call(Right::Stat, request, |channel, request| async {
            StatServiceClient::new(channel).stat(request).await
        })
        .await
    }

    /// The rows of [`Self::stat`], slot by slot.
    pub async fn history(
        &self,
        request: v1::StatRequest,
    ) -> Result<v1::HistoryResponse, ClientError> {
        let request = v1::StatRequest { namespace: self.namespace.to_string(), ..request };
        self.call(Right::Stat, request, |channel, request| async {
            StatServiceClient::new(channel).history(request).await
        })
        .await
    }

    /// The requests of [`Self::stat`], by the rule of a route and by gRPC method.
    pub async fn route_stat(
        &self,
        mut request: v1::RouteStatRequest,
    ) -> Result<v1::RouteStatResponse, ClientError> {
        request.calls.get_or_insert_default().namespace = self.namespace.to_string();
        let answer = self.call(Right::Stat, request, |channel, request| async {
            StatServiceClient::new(channel).route_stat(request).await
        });
        answer.await.map_err(|error| self.if_too_old(error, "count by route"))
    }

    pub async fn edges(&self, request: v1::EdgesRequest) -> Result<v1::EdgesResponse, ClientError> {
        let request = v1::EdgesRequest { namespace: self.namespace.to_string(), ..request };
        self.call(Right::Stat, request, |channel, request| async {
            StatServiceClient::new(channel).edges(request).await
        })
        .await
    }

    pub async fn health(&self) -> Result<v1::HealthResponse, ClientError> {
        let request = v1::HealthRequest { namespace: self.namespace.to_string() };
        self.call(Right::Stat, request, |channel, request| async {
            StatServiceClient::new(channel).health(request).await
        })
        .await
    }

    pub async fn members(&self) -> Result<v1::MembersResponse, ClientError> {
        let request = v1::MembersRequest { namespace: self.namespace.to_string() };
        self.call(Right::Stat, request, |channel, request| async {
            TenancyServiceClient::new(channel).members(request).await
        })
        .await
    }

    pub async fn peers(&self) -> Result<v1::PeersResponse, ClientError> {
        let request = v1::PeersRequest { namespace: self.namespace.to_string() };
        self.call(Right::Stat, request, |channel, request| async {
            TenancyServiceClient::new(channel).peers(request).await
        })
        .await
    }

    pub async fn policies(&self) -> Result<v1::PoliciesResponse, ClientError> {
        let request = v1::PoliciesRequest { namespace: self.namespace.to_string() };
        self.call(Right::Stat, request, |channel, request| async {
            PolicyServiceClient::new(channel).policies(request).await
        })
        .await
    }

    pub async fn suggest(
        &self,
        request: v1::SuggestRequest,
    ) -> Result<v1::SuggestResponse, ClientError> {
        let request = v1::SuggestRequest { namespace: self.namespace.to_string(), ..request };
        self.call(Right::Stat, request, |channel, request| async {
            PolicyServiceClient::new(channel).suggest(request).await
        })
        .await
    }

    pub async fn suggest_egress(
        &self,
        request: v1::SuggestEgressRequest,
    ) -> Result<v1::SuggestResponse, ClientError> {
        let request = v1::SuggestEgressRequest { namespace: self.namespace.to_string(), ..request };
        let answer = self.call(Right::Stat, request, |channel, request| async {
            PolicyServiceClient::new(channel).suggest_egress(request).await
        });
        answer.await.map_err(|error| self.if_too_old(error, "suggest an Egress"))
    }

    /// Explains the error of a plane that lacks a method.
    fn if_too_old(&self, error: ClientError, wanted: &str) -> ClientError {
        if !error.has_code(Code::Unimplemented) {
            return error;
        }
        let cause = format!("plane {} is too old to {wanted}: upgrade it", self.plane);
        ClientError::Plane(Box::new(Status::unimplemented(cause)))
    }

    /// What the namespace's proxies would do with one request.
    pub async fn explain_route(
        &self,
        request: v1::ExplainRouteRequest,
    ) -> Result<v1::ExplainRouteResponse, ClientError> {
        let request = v1::ExplainRouteRequest { namespace: self.namespace.to_string(), ..request };
        self.call(Right::Stat, request, |channel, request| async {
            RouteServiceClient::new(channel).explain_route(request).await
        })
        .await
    }

    pub async fn rollouts(&self) -> Result<v1::RolloutsResponse, ClientError> {
        let request = v1::RolloutsRequest { namespace: self.namespace.to_string() };
        self.call(Right::Stat, request, |channel, request| async {
            RolloutServiceClient::new(channel).rollouts(request).await
        })
        .await
    }

    /// Each tap has a connection of its own, so that its renewals never wait behind other calls.
    pub async fn tap(&self, request: v1::TapRequest) -> Result<Tap, ClientError> {
        let client = Self { channel: Arc::default(), ..self.clone() };
        let request = v1::TapRequest { namespace: self.namespace.to_string(), ..request };
        let stream = client
            .call(Right::Tap, request, |channel, request| async {
                TapServiceClient::new(channel).tap(request).await
            })
            .await?;
        Ok(Tap::new(client, stream))
    }

    /// Fails as [`tap`](Self::tap) does if it cannot open at first.
    pub async fn lasting_tap(&self, request: v1::TapRequest) -> Result<LastingTap, ClientError> {
        Ok(LastingTap {
            open: Some(self.tap(request.clone()).await?),
            client: self.clone(),
            request,
        })
    }

    /// Mints a ticket for another program. It counts for 60 seconds.
    pub async fn ticket(&self, right: Right) -> Result<Token, ClientError> {
        self.explained(self.login.ticket(&self.plane, &self.namespace, right).await, right).await
    }

    /// What the plane has published in the namespace, with the roots to check it against.
    pub async fn trust_record(&self) -> Result<TrustRecord, ClientError> {
        self.explained(self.login.trust_record(&self.plane, &self.namespace).await, Right::Stat)
            .await
    }

    async fn renew(&self, tap_id: u64) -> Result<v1::RenewResponse, ClientError> {
        self.call(Right::Tap, v1::RenewRequest { tap_id }, |channel, request| async {
            TapServiceClient::new(channel).renew(request).await
        })
        .await
    }

    async fn call<M: Clone, T, F>(
        &self,
        right: Right,
        message: M,
        send: impl Fn(Channel, Request<M>) -> F,
    ) -> Result<T, ClientError>
    where
        F: Future<Output = Result<Response<T>, Status>>,
    {
        let token = match &self.token {
            Some(token) => token.clone(),
            None => self.ticket(right).await?,
        };
        let mut may_repeat = true;
        loop {
            let mut shared = self.channel.lock().await;
            may_repeat &= shared.is_some();
            let channel = match &*shared {
                Some(channel) => channel.clone(),
                None => {
                    shared.insert(self.explained(self.open_channel().await, right).await?).clone()
                }
            };
            drop(shared);
            let late = |_| Status::unavailable("it did not answer in time");
            let answer =
                tokio::time::timeout(CALL_TIMEOUT, send(channel, token.request(message.clone())))
                    .await;
            let is_lost =
                answer.as_ref().map_or(true, |answer| answer.as_ref().is_err_and(is_of_transport));
            if is_lost {
                self.channel.lock().await.take();
            }
            if !(is_lost && answer.is_ok() && std::mem::take(&mut may_repeat)) {
                return answer
                    .map_err(late)
                    .flatten()
                    .map(Response::into_inner)
                    .map_err(|status| self.failure(status));
            }
        }
    }

    async fn open_channel(&self) -> Result<Channel, LoginError> {
        let record = self.login.trust_record(&self.plane, &self.namespace).await?;
        let trust = Trust::of_record(&record, []).map_err(|error| LoginError::Failed {
            action: "read the plane's roots".into(),
            cause: error.to_string(),
        })?;
        let route =
            (self.login.clone(), self.plane.clone(), self.namespace.clone(), self.address.clone());
        Ok(channel::to_plane(&Keyring::anonymous(trust), record.trust_domain, move || {
            let (login, plane, namespace, address) = route.clone();
            async move {
                match address {
                    Some(address) => {
                        Ok(Box::new(channel::dial_tcp(address).await?) as Box<dyn Transport>)
                    }
                    None => login.connect(&plane, &namespace).await.map_err(io::Error::other),
                }
            }
        }))
    }

    async fn explained<T>(
        &self,
        outcome: Result<T, LoginError>,
        right: Right,
    ) -> Result<T, ClientError> {
        let plane = self.plane.clone();
        let namespace = self.namespace.clone();
        Err(match outcome {
            Ok(value) => return Ok(value),
            Err(LoginError::Forbidden(_)) => {
                let user = self.login.user().await;
                ClientError::Refused(plane.refusal(right, &namespace, user.as_deref()))
            }
            Err(LoginError::NotFound(_)) => ClientError::NoPlane { plane, namespace },
            Err(error @ LoginError::Failed { .. }) => ClientError::Login(error.to_string()),
        })
    }

    fn failure(&self, status: Status) -> ClientError {
        if status.code() == Code::Unavailable || is_of_transport(&status) {
            let cause = text::without_controls(&text::root_cause(&status));
            return ClientError::Unreachable { plane: self.plane.clone(), cause };
        }
        ClientError::Plane(Box::new(status))
    }
}

/// A status that the plane itself sent has no source.
fn is_of_transport(status: &Status) -> bool {
    std::error::Error::source(status).is_some()
}
