//! Serves gRPC over TLS. tonic's own server has a fixed identity, and ours is renewed.

use std::{sync::Arc, time::Duration};

use borough_api::{channel::PING_INTERVAL, listen};
use borough_pki::tls::{self, ClientCertificate, Keyring};
use hyper::{Request, body::Incoming, server::conn::http2, service::service_fn};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use tokio::{
    net::{TcpListener, TcpStream},
    task::JoinSet,
};
use tokio_rustls::TlsAcceptor;
use tonic::service::Routes;
use tower::ServiceExt;

const HANDSHAKE_TIME_LIMIT: Duration = Duration::from_secs(10);
const MAX_CONNECTIONS: usize = 16_384;
const MAX_STREAMS_PER_CONNECTION: u32 = 64;

/// Each request carries the verified [`Peer`](borough_pki::Peer), if any, as an extension.
pub(crate) async fn serve(
    listener: TcpListener,
    keyring: &Arc<Keyring>,
    asks: ClientCertificate,
    routes: Routes,
) -> ! {
    let acceptor = TlsAcceptor::from(keyring.server_config(asks, tls::H2));
    let routes = routes.prepare();
    let mut connections = JoinSet::new();
    loop {
        let (stream, client) = listen::accept(&listener).await;
        while connections.try_join_next().is_some() {}
        if connections.len() >= MAX_CONNECTIONS {
            tracing::debug!(%client, "too many connections");
            continue;
        }
        let connection = serve_connection(stream, acceptor.clone(), routes.clone());
        connections.spawn(async move {
            if let Err(error) = connection.await {
                tracing::debug!(%client, %error, "a connection failed");
            }
        });
    }
}

async fn serve_connection(
    stream: TcpStream,
    acceptor: TlsAcceptor,
    routes: Routes,
) -> Result<(), tower::BoxError> {
    let stream = tokio::time::timeout(HANDSHAKE_TIME_LIMIT, acceptor.accept(stream)).await??;
    let peer = tls::verified_peer(stream.get_ref().1);
    let service = service_fn(move |mut request: Request<Incoming>| {
        if let Some(peer) = &peer {
            request.extensions_mut().insert(peer.clone());
        }
        routes.clone().oneshot(request)
    });
    let connection = http2::Builder::new(TokioExecutor::new())
        .timer(TokioTimer::new())
        .keep_alive_interval(PING_INTERVAL)
        .max_concurrent_streams(MAX_STREAMS_PER_CONNECTION)
        .serve_connection(TokioIo::new(stream), service);
    Ok(connection.await?)
}
