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

use crate::{audit::Origin, directory::DirectoryReader};

const HANDSHAKE_TIME_LIMIT: Duration = Duration::from_secs(10);
const MAX_CONNECTIONS_WITHOUT_CERTIFICATE: usize = 128;
const FAIR_SHARE_OF_CONNECTIONS: usize = 4;
/// A proxy needs one connection. The replicas share one such limit, and need one each.
const MAX_CONNECTIONS_PER_POD: usize = 8;
const MAX_STREAMS_PER_CONNECTION: u32 = 8;
const MAX_HEADER_BYTES: u32 = 16 * 1024;
const WINDOW: u32 = 64 * 1024;

/// Limits the connections of the members' proxies and of the replicas. Any other caller shares the
/// limit for those with no certificate.
pub(crate) struct KnownClients {
    directory: DirectoryReader,
    /// Keyed by pod. The replicas' certificates name no pod, so they share `None`.
    connections: KeyedSemaphore<Option<PodUid>>,
}

impl KnownClients {
    pub(crate) fn of(directory: DirectoryReader) -> Self {
        Self { directory, connections: KeyedSemaphore::new(MAX_CONNECTIONS_PER_POD) }
    }

    fn permit_for(&self, peer: &PeerIdentity) -> Option<KeyedPermit> {
        let directory = self.directory.current();
        let is_known = directory.is_live_member_pod(peer) || directory.is_replica(peer);
        is_known.then(|| self.connections.try_acquire(peer.pod_uid.clone()))?
    }
}

/// Each request carries the caller's [`Origin`] as an extension, and in an `Arc` its
/// [`Verified`](borough_pki::Verified), if any.
pub(crate) async fn serve(
    listener: TcpListener,
    keyring: &Arc<Keyring>,
    asks: ClientCertificate,
    known_clients: &Arc<KnownClients>,
    routes: Routes,
) -> ! {
    let mut config = Arc::unwrap_or_clone(keyring.server_config(asks, tls::H2));
    config.alpn_protocols.push(b"http/1.1".to_vec());
    let acceptor = TlsAcceptor::from(Arc::new(config));
    let routes = routes.prepare();
    let mut limiter =
        HandshakeLimiter::new(MAX_CONNECTIONS_WITHOUT_CERTIFICATE, FAIR_SHARE_OF_CONNECTIONS);
    let mut connections = JoinSet::new();
    loop {
        let (stream, client) = listen::accept(&listener).await;
        while connections.try_join_next().is_some() {}
        let handshake_permit = limiter.acquire(client.ip()).await;
        // The handshake and the serving are boxed separately, so that an open connection does not
        // keep the handshake's memory.
        let accepting = Box::pin(accept_tls(
            stream,
            handshake_permit,
            acceptor.clone(),
            keyring.clone(),
            known_clients.clone(),
            routes.clone(),
        ));
        connections.spawn(async move {
            if let Err(error) = async { accepting.await?.await }.await {
                tracing::debug!(%client, %error, "a connection failed");
            }
        });
    }
}

/// Does the TLS handshake, and returns the future that serves the connection.
async fn accept_tls(
    stream: TcpStream,
    mut handshake_permit: HandshakePermit,
    acceptor: TlsAcceptor,
    keyring: Arc<Keyring>,
    known_clients: Arc<KnownClients>,
    routes: Routes,
) -> Result<BoxFuture<'static, Result<(), BoxError>>, BoxError> {
    let source = stream.peer_addr()?;
    let handshake = keyring.begin_handshake(SystemTime::now());
    let stream = handshake_permit
        .run(tokio::time::timeout(HANDSHAKE_TIME_LIMIT, acceptor.accept(stream)))
        .await???;
    let peer = handshake.verified(stream.get_ref().1, Side::Client).map(Arc::new);
    let permit = peer.as_ref().and_then(|verified| known_clients.permit_for(&verified.peer));
    let service = service_fn(move |mut request: Request<Incoming>| {
        let method = request.uri().path().rsplit('/').next().unwrap_or_default().into();
        request.extensions_mut().insert(Origin { source, method });
        if let Some(peer) = &peer {
            request.extensions_mut().insert(peer.clone());
        }
        routes.clone().oneshot(request)
    });
    let mut builder = auto::Builder::new(TokioExecutor::new());
    // With HTTP/2 alone, the plane sends its settings first. That tells the client that its
    // certificate was accepted.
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
    Ok(match permit {
        Some(permit) => Box::pin(connection.inspect(|_| drop(permit))),
        None => Box::pin(async move { handshake_permit.run(connection).await? }),
    })
}
