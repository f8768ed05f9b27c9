//! A client of a plane's API for one namespace.

use std::{io, sync::Arc, time::Duration};

use borough_config::{Namespace, PlaneRef, Right};
use borough_pki::{Trust, tls::Keyring};
use tokio::{
    sync::OnceCell,
    time::{Instant, Interval, MissedTickBehavior},
};
use tonic::{Code, Request, Response, Status, Streaming, transport::Channel};

use crate::{
    Login, LoginError, Token,
    channel::{self, Transport},
    text,
    v1::{
        self, stat_service_client::StatServiceClient, tap_response::Message,
        tap_service_client::TapServiceClient, tenancy_service_client::TenancyServiceClient,
    },
};

/// A third of a ticket's life, so that one renewal can fail without ending the tap.
const RENEWAL_INTERVAL: Duration = Duration::from_secs(20);
const CALL_TIMEOUT: Duration = Duration::from_secs(30);

/// Calls a plane with a fresh ticket each time, over TLS that is checked against the roots which
/// the plane published in the namespace. The `namespace` field of each request is filled in.
#[derive(Clone)]
pub struct Client {
    login: Arc<dyn Login>,
    plane: PlaneRef,
    namespace: Namespace,
    address: Option<Arc<str>>,
    token: Option<Token>,
    channel: Arc<OnceCell<Channel>>,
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
        let (channel, request) = self.prepare(Right::Stat, request).await?;
        self.finish(StatServiceClient::new(channel).stat(request)).await
    }

    /// The rows of [`Self::stat`], slot by slot.
    pub async fn history(
        &self,
        request: v1::StatRequest,
    ) -> Result<v1::HistoryResponse, ClientError> {
        let request = v1::StatRequest { namespace: self.namespace.to_string(), ..request };
        let (channel, request) = self.prepare(Right::Stat, request).await?;
        self.finish(StatServiceClient::new(channel).history(request)).await
    }

    pub async fn edges(&self, request: v1::EdgesRequest) -> Result<v1::EdgesResponse, ClientError> {
        let request = v1::EdgesRequest { namespace: self.namespace.to_string(), ..request };
        let (channel, request) = self.prepare(Right::Stat, request).await?;
        self.finish(StatServiceClient::new(channel).edges(request)).await
    }

    pub async fn health(&self) -> Result<v1::HealthResponse, ClientError> {
        let request = v1::HealthRequest { namespace: self.namespace.to_string() };
        let (channel, request) = self.prepare(Right::Stat, request).await?;
        self.finish(StatServiceClient::new(channel).health(request)).await
    }

    pub async fn members(&self) -> Result<v1::MembersResponse, ClientError> {
        let request = v1::MembersRequest { namespace: self.namespace.to_string() };
        let (channel, request) = self.prepare(Right::Stat, request).await?;
        self.finish(TenancyServiceClient::new(channel).members(request)).await
    }

    pub async fn peers(&self) -> Result<v1::PeersResponse, ClientError> {
        let request = v1::PeersRequest { namespace: self.namespace.to_string() };
        let (channel, request) = self.prepare(Right::Stat, request).await?;
        self.finish(TenancyServiceClient::new(channel).peers(request)).await
    }

    /// Each tap has a connection of its own, so that its renewals never wait behind other calls.
    pub async fn tap(&self, request: v1::TapRequest) -> Result<Tap, ClientError> {
        let client = Self { channel: Arc::default(), ..self.clone() };
        let request = v1::TapRequest { namespace: self.namespace.to_string(), ..request };
        let (channel, request) = client.prepare(Right::Tap, request).await?;
        let stream = client.finish(TapServiceClient::new(channel).tap(request)).await?;
        let mut renewals =
            tokio::time::interval_at(Instant::now() + RENEWAL_INTERVAL, RENEWAL_INTERVAL);
        renewals.set_missed_tick_behavior(MissedTickBehavior::Delay);
        Ok(Tap { client, stream, id: None, renewals })
    }

    async fn renew(&self, tap_id: u64) -> Result<v1::RenewResponse, ClientError> {
        let (channel, request) = self.prepare(Right::Tap, v1::RenewRequest { tap_id }).await?;
        self.finish(TapServiceClient::new(channel).renew(request)).await
    }

    async fn prepare<T>(
        &self,
        right: Right,
        message: T,
    ) -> Result<(Channel, Request<T>), ClientError> {
        let prepared = async {
            let token = match &self.token {
                Some(token) => token.clone(),
                None => self.login.ticket(&self.plane, &self.namespace, right).await?,
            };
            let channel = self.channel.get_or_try_init(|| self.open_channel()).await?;
            Ok((channel.clone(), token.request(message)))
        };
        match prepared.await {
            Ok(prepared) => Ok(prepared),
            Err(error) => Err(self.explain(error, right).await),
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

    async fn finish<T>(
        &self,
        call: impl Future<Output = Result<Response<T>, Status>>,
    ) -> Result<T, ClientError> {
        let answer = tokio::time::timeout(CALL_TIMEOUT, call).await;
        let answer =
            answer.unwrap_or_else(|_| Err(Status::unavailable("it did not answer in time")));
        answer.map(Response::into_inner).map_err(|status| self.failure(status))
    }

    async fn explain(&self, error: LoginError, right: Right) -> ClientError {
        let (plane, namespace) = (self.plane.clone(), self.namespace.clone());
        match error {
            LoginError::Forbidden(_) => {
                let user = self.login.user().await;
                ClientError::Refused(plane.refusal(right, &namespace, user.as_deref()))
            }
            LoginError::NotFound(_) => ClientError::NoPlane { plane, namespace },
            LoginError::Failed { .. } => ClientError::Login(error.to_string()),
        }
    }

    fn failure(&self, status: Status) -> ClientError {
        // A status that the plane itself sent has no source.
        if status.code() == Code::Unavailable || std::error::Error::source(&status).is_some() {
            let cause = text::without_controls(&text::root_cause(&status));
            return ClientError::Unreachable { plane: self.plane.clone(), cause };
        }
        ClientError::Plane(Box::new(status))
    }
}

/// An open tap. It renews its ticket for as long as it is read.
pub struct Tap {
    client: Client,
    stream: Streaming<v1::TapResponse>,
    id: Option<u64>,
    renewals: Interval,
}

impl Tap {
    /// The next message. A tap has no end of its own: it fails, or its reader drops it.
    pub async fn next(&mut self) -> Result<Message, ClientError> {
        loop {
            tokio::select! {
                biased;
                _ = self.renewals.tick() => self.renew().await?,
                response = self.stream.message() => {
                    let ended = || Status::unavailable("it ended the tap");
                    let response = response.and_then(|response| response.ok_or_else(ended));
                    // A later plane may send a kind of message that this client does not know.
                    let Some(message) = response.map_err(|status| self.client.failure(status))?.message else {
                        continue;
                    };
                    if let Message::Started(started) = &message {
                        self.id = Some(started.tap_id);
                    }
                    return Ok(message);
                }
            }
        }
    }

    async fn renew(&self) -> Result<(), ClientError> {
        let Some(id) = self.id else { return Ok(()) };
        match self.client.renew(id).await {
            Err(refused @ ClientError::Refused(_)) => Err(refused),
            // Any other failure may pass. If it does not, the plane ends the stream and says why.
            _ => Ok(()),
        }
    }
}
