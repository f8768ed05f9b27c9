//! Serves gRPC, and HTTP/1.1 for scrapers, over TLS. tonic's own server has a fixed identity, and ours is renewed.
//!
//! Any pod of the cluster can connect, and a token is seen only once a request has been read. So
//! the limits here bound the memory of callers with no certificate, to about half a MiB each.

use std::{
    sync::Arc,
    time::{Duration, SystemTime},
};

use borough_api::{
    channel::PING_INTERVAL,
    handshake_limiter::{HandshakeLimiter, HandshakePermit},
    keyed_semaphore::{KeyedPermit, KeyedSemaphore},
    listen,
};
use borough_config::PodUid;
use borough_pki::{
    PeerIdentity, Side,
    tls::{self, ClientCertificate, Keyring},
};
use futures::{FutureExt, future::BoxFuture};
use hyper::{Request, body::Incoming, service::service_fn};
use hyper_util::{
    rt::{TokioExecutor, TokioIo, TokioTimer},
    server::conn::auto,
};
use tokio::{
    net::{TcpListener, TcpStream},
    task::JoinSet,
};
use tokio_rustls::TlsAcceptor;
use tonic::service::Routes;
use tower::{BoxError, ServiceExt};

use crate::{audit::Origin, directory::Current};

/// For every method that a caller with no certificate may call.
pub(crate) const MAX_REQUEST_BYTES: usize = 4096;
const HANDSHAKE_TIME_LIMIT: Duration = Duration::from_secs(10);
const MAX_CONNECTIONS_WITHOUT_CERTIFICATE: usize = 128;
const FAIR_SHARE_OF_CONNECTIONS: usize = 4;
/// A proxy needs one, and the replicas one for each other.
const MAX_CONNECTIONS_PER_POD: usize = 8;
const MAX_STREAMS_PER_CONNECTION: u32 = 8;
const MAX_HEADER_BYTES: u32 = 16 * 1024;
const WINDOW: u32 = 64 * 1024;

/// The members' proxies and the replicas. Any other caller counts as one with no certificate.
pub(crate) struct Regulars {
    directory: Current,
    /// A replica's certificate names no pod.
    places: KeyedSemaphore<Option<PodUid>>,
}

impl Regulars {
    pub(crate) fn of(directory: Current) -> Self {
        Self { directory, places: KeyedSemaphore::new(MAX_CONNECTIONS_PER_POD) }
    }

    fn place_of(&self, peer: &PeerIdentity) -> Option<KeyedPermit> {
        let directory = self.directory.borrow();
        let is_regular = directory.is_in_good_standing(peer) || directory.is_replica(peer);
        is_regular.then(|| self.places.try_acquire(peer.pod_uid.clone()))?
    }
}

/// Each request carries the caller's [`Origin`] as an extension, and in an `Arc` its
/// [`Verified`](borough_pki::Verified), if any.
pub(crate) async fn serve(
    listener: TcpListener,
    keyring: &Arc<Keyring>,
    asks: ClientCertificate,
    regulars: &Arc<Regulars>,
    routes: Routes,
) -> ! {
    let mut config = Arc::unwrap_or_clone(keyring.server_config(asks, tls::H2));
    config.alpn_protocols.push(b"http/1.1".to_vec());
    let acceptor = TlsAcceptor::from(Arc::new(config));
    let routes = routes.prepare();
    let (mut lobby, mut connections) = (
        HandshakeLimiter::new(MAX_CONNECTIONS_WITHOUT_CERTIFICATE, FAIR_SHARE_OF_CONNECTIONS),
        JoinSet::new(),
    );
    loop {
        let (stream, client) = listen::accept(&listener).await;
        while connections.try_join_next().is_some() {}
        let seat = lobby.acquire(client.ip()).await;
        // Each stage is boxed, so that an open connection has the size of the last alone.
        let greeting = Box::pin(greet(
            stream,
            seat,
            acceptor.clone(),
            keyring.clone(),
            regulars.clone(),
            routes.clone(),
        ));
        connections.spawn(async move {
            if let Err(error) = async { greeting.await?.await }.await {
                tracing::debug!(%client, %error, "a connection failed");
            }
        });
    }
}

/// Shakes hands, and returns the serving of the connection.
async fn greet(
    stream: TcpStream,
    mut seat: HandshakePermit,
    acceptor: TlsAcceptor,
    keyring: Arc<Keyring>,
    regulars: Arc<Regulars>,
    routes: Routes,
) -> Result<BoxFuture<'static, Result<(), BoxError>>, BoxError> {
    let source = stream.peer_addr()?;
    let handshake = keyring.begin_handshake(SystemTime::now());
    let stream =
        seat.run(tokio::time::timeout(HANDSHAKE_TIME_LIMIT, acceptor.accept(stream))).await???;
    let peer = handshake.verified(stream.get_ref().1, Side::Client).map(Arc::new);
    let place = peer.as_ref().and_then(|verified| regulars.place_of(&verified.peer));
    let service = service_fn(move |mut request: Request<Incoming>| {
        let method = request.uri().path().rsplit('/').next().unwrap_or_default().into();
        request.extensions_mut().insert(Origin { source, method });
        if let Some(peer) = &peer {
            request.extensions_mut().insert(peer.clone());
        }
        routes.clone().oneshot(request)
    });
    let mut builder = auto::Builder::new(TokioExecutor::new());
    // The plane then speaks first, which tells a client that its certificate was accepted.
    if stream.get_ref().1.alpn_protocol() == Some(tls::H2) {
        builder = builder.http2_only();
    }
    builder.http1().timer(TokioTimer::new()).max_buf_size(2 * MAX_HEADER_BYTES as usize);
    builder
        .http2()
        .timer(TokioTimer::new())
        .keep_alive_interval(PING_INTERVAL)
        .max_concurrent_streams(MAX_STREAMS_PER_CONNECTION)
        .max_header_list_size(MAX_HEADER_BYTES)
        .initial_stream_window_size(WINDOW)
        .initial_connection_window_size(WINDOW)
        .max_send_buf_size(WINDOW as usize);
    let connection = builder.serve_connection(TokioIo::new(Box::new(stream)), service).into_owned();
    Ok(match place {
        Some(place) => Box::pin(connection.inspect(|_| drop(place))),
        None => Box::pin(async move { seat.run(connection).await? }),
    })
}
