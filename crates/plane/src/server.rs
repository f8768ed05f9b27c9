//! Serves gRPC, and HTTP/1.1 for scrapers, over TLS. tonic's own server has a fixed identity, and ours is renewed.
//!
//! Any pod of the cluster can connect, and a token is seen only once a request has been read. So
//! the limits here bound the memory of callers with no certificate, to about half a MiB each.

mod arrival;
mod http2;
mod known_clients;
mod peers;
mod slots;
mod tls;

use std::{
    convert::Infallible,
    net::SocketAddr,
    sync::Arc,
    time::{Duration, SystemTime},
};

use borough_api::{channel::PING_INTERVAL, listen};
use borough_config::TrustDomain;
use borough_pki::{
    Side, Verified,
    tls::{ClientCertificate, H2, Keyring},
};
use futures::{FutureExt, future::BoxFuture};
use hyper::{Request, Response, body::Incoming, rt::Executor, service::service_fn};
use hyper_util::{
    rt::{TokioIo, TokioTimer},
    server::conn::auto,
};
use tokio::{io::AsyncWriteExt, net::TcpListener, task::JoinSet};
use tokio_rustls::rustls::ServerConfig;
use tonic::{Status, body::Body, service::Routes};
use tower::{BoxError, ServiceExt};

pub(crate) use self::known_clients::KnownClients;
use self::{
    arrival::Arrival,
    http2::LIMITS,
    peers::Scope,
    slots::{Slot, SlotHandle, Slots},
    tls::TlsStream,
};
use crate::{
    audit::{Audit, Origin},
    scheduler::{self, Limit, Meter, Scheduler, Work},
};

const HANDSHAKE_TIME_LIMIT: Duration = Duration::from_secs(10);
const EVICTED: &str = "its slot went to another caller";
const NO_PEERS_PLANE: &str = "only a peer's plane may come through the gateway";

/// What both ports share.
pub(crate) struct Server {
    pub(crate) trust_domain: TrustDomain,
    pub(crate) keyring: Arc<Keyring>,
    pub(crate) audit: Arc<Audit>,
    pub(crate) known_clients: KnownClients,
    pub(crate) scheduler: Arc<Scheduler>,
}

struct Port {
    server: Arc<Server>,
    tls: Arc<ServerConfig>,
    routes: Routes,
}

/// What is known of the far end of one connection.
struct Client {
    source: SocketAddr,
    certificate: Option<Arc<Verified>>,
    scope: Scope,
    port: Arc<Port>,
    slot: SlotHandle,
    meter: Arc<Meter>,
}

/// Charges each request's task to its connection's party.
#[derive(Clone)]
pub(crate) struct MeteredExecutor;

impl<F: Future<Output = ()> + Send + 'static> Executor<F> for MeteredExecutor {
    fn execute(&self, task: F) {
        scheduler::spawn(task);
    }
}

impl Server {
    /// Each request carries the caller's [`Origin`] as an extension, and in an `Arc` its
    /// [`Verified`], if any.
    pub(crate) async fn serve(
        self: &Arc<Self>,
        listener: TcpListener,
        asks: ClientCertificate,
        work: Work,
        routes: Routes,
    ) -> ! {
        listen::raise_descriptor_limit();
        let mut config = Arc::unwrap_or_clone(self.keyring.server_config(asks, H2));
        config.alpn_protocols.push(b"http/1.1".to_vec());
        let tls = Arc::new(config);
        let port = Arc::new(Port { server: self.clone(), tls, routes: routes.prepare() });
        let mut slots = Slots::new(self.scheduler.clone());
        let mut connections = JoinSet::new();
        loop {
            tokio::select! {
                (stream, client) = listen::accept(&listener) => {
                    self.enqueue(Arrival::new(stream, client), &mut slots);
                }
                () = slots.changed() => {}
            }
            while connections.try_join_next().is_some() {}
            while let Some((arrival, slot)) = slots.admit() {
                let client = arrival.client;
                let meter = self.scheduler.meter(slot.party.clone(), work);
                // The handshake and the serving are boxed separately, so that an open connection
                // does not keep the handshake's memory.
                let accepting = Box::pin(port.clone().accept_tls(arrival, slot, meter.clone()));
                connections.spawn(meter.run(async move {
                    if let Err(error) = async { accepting.await?.await }.await {
                        tracing::debug!(%client, %error, "a connection failed");
                    }
                }));
            }
        }
    }

    fn enqueue(&self, mut arrival: Arrival, slots: &mut Slots<Arrival>) {
        let source = arrival.client.ip().to_canonical();
        let party = self.known_clients.party_at(source);
        if slots.is_full()
            && let Err(error) = arrival.park()
        {
            tracing::debug!(client = %arrival.client, %error, "a connection may not wait");
            self.scheduler.limit_hits.record(&party, Limit::Connections);
            return;
        }
        slots.enqueue(arrival, party, source);
    }
}

impl Port {
    /// Does the TLS handshake, and returns the future that serves the connection.
    async fn accept_tls(
        self: Arc<Self>,
        arrival: Arrival,
        mut slot: Slot,
        meter: Arc<Meter>,
    ) -> Result<BoxFuture<'static, Result<(), BoxError>>, BoxError> {
        let server = self.server.clone();
        let source = arrival.client;
        let mut stream = arrival.into_stream()?;
        let handshake = server.keyring.begin_handshake(SystemTime::now());
        let config = self.tls.clone();
        let accept = async move {
            let is_relayed = peers::is_relayed(&mut stream).await?;
            TlsStream::accept(stream, config).await.map(|stream| (stream, is_relayed))
        };
        let (stream, is_relayed) = tokio::select! {
            biased;
            () = slot.evicted() => return Err(EVICTED.into()),
            accepted = tokio::time::timeout(HANDSHAKE_TIME_LIMIT, accept) => accepted??,
        };
        let certificate = handshake.verified(stream.state(), Side::Client).map(Arc::new);
        let caller = certificate.as_ref().map(|verified| &verified.peer);
        let Some(scope) = Scope::of(caller, &server.trust_domain, is_relayed) else {
            server.audit.refused_peer(source, caller.map(|caller| &caller.id), NO_PEERS_PLANE);
            return Err(NO_PEERS_PLANE.into());
        };
        if let Some(verified) = &certificate {
            let party = server.known_clients.party_of(&verified.peer);
            slot.handle.prove(&party);
            meter.switch_to(party);
        }
        let client = Client {
            source,
            certificate: certificate.clone(),
            scope,
            port: self,
            slot: slot.handle.clone(),
            meter,
        };
        let mut connection = serve_http(stream, Arc::new(client));
        let permit = move || server.known_clients.permit_for(&certificate.as_ref()?.peer);
        if let Some(permit) = permit() {
            return Ok(Box::pin(connection.inspect(|_| drop(permit))));
        }
        Ok(Box::pin(async move {
            tokio::select! {
                biased;
                () = slot.evicted() => {}
                ended = &mut connection => return ended,
            }
            drop(slot);
            // A proxy can connect before the plane has seen its pod's address.
            let _permit = permit().ok_or(EVICTED)?;
            connection.await
        }))
    }
}

impl Client {
    async fn answer(self: Arc<Self>, mut request: Request<Body>) -> Response<Body> {
        let path = request.uri().path();
        if !self.scope.allows(path) {
            return self.refuse(path).into_http();
        }
        let method = path.rsplit('/').next().unwrap_or_default().into();
        request.extensions_mut().insert(Origin { source: self.source, method });
        if let Some(certificate) = &self.certificate {
            request.extensions_mut().insert(certificate.clone());
        }
        let Ok(response) = self.port.routes.clone().oneshot(request).await;
        self.after_request();
        response
    }

    fn refuse(&self, path: &str) -> Status {
        let caller = self.certificate.as_ref().map(|verified| &verified.peer.id);
        self.port.server.audit.refused_peer(self.source, caller, &format!("it called {path}"));
        Status::permission_denied("a peer may only follow this plane")
    }

    /// A request ends as the work of a member only if it came from that member, or proved a right there.
    fn after_request(&self) {
        let party = scheduler::current_party();
        if party.namespace().is_some() && self.slot.prove(&party) {
            self.meter.switch_to(party);
        }
    }
}

fn serve_http(
    mut stream: TlsStream,
    client: Arc<Client>,
) -> BoxFuture<'static, Result<(), BoxError>> {
    if stream.state().alpn_protocol() != Some(H2) {
        return Box::pin(serve_either_version(stream, client));
    }
    // The plane sends its settings first. That tells the client that its certificate was accepted.
    Box::pin(async move {
        let served = http2::serve(&mut stream, move |request| client.answer(request)).await;
        // A client that does not read is not waited for.
        let _ = stream.shutdown().now_or_never();
        Ok(served?)
    })
}

/// For scrapers, `borough connect`, and clients that speak HTTP/2 without having said so in the handshake.
fn serve_either_version(
    stream: TlsStream,
    client: Arc<Client>,
) -> impl Future<Output = Result<(), BoxError>> + Send {
    let service = service_fn(move |request: Request<Incoming>| {
        client.clone().answer(request.map(Body::new)).map(Ok::<_, Infallible>)
    });
    let mut builder = auto::Builder::new(MeteredExecutor);
    builder.http1().timer(TokioTimer::new()).max_buf_size(2 * LIMITS.max_head_bytes as usize);
    builder
        .http2()
        .timer(TokioTimer::new())
        .keep_alive_interval(PING_INTERVAL)
        .max_concurrent_streams(LIMITS.max_streams)
        .max_header_list_size(LIMITS.max_head_bytes)
        .initial_stream_window_size(LIMITS.stream_window)
        .initial_connection_window_size(LIMITS.connection_window)
        .max_send_buf_size(LIMITS.stream_window as usize);
    // `borough connect` upgrades its connection, which then gives up its slot.
    builder.serve_connection_with_upgrades(TokioIo::new(stream), service).into_owned()
}
