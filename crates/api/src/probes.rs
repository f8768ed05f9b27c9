//! The kubelet's probes, which planes and proxies answer alike. The port is open to anyone, so it
//! gives a status and nothing more.

use std::{convert::Infallible, sync::Arc, time::Duration};

use http::{Response, StatusCode};
use hyper::{server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use tokio::{net::TcpListener, task::JoinSet};

const TIME_LIMIT: Duration = Duration::from_secs(5);
const MAX_CONNECTIONS: usize = 256;

/// Answers `/live` and `/ready` until it is dropped.
pub async fn serve(
    listener: TcpListener,
    is_ready: impl Fn() -> bool + Send + Sync + 'static,
) -> ! {
    let is_ready = Arc::new(is_ready);
    let mut connections = JoinSet::new();
    loop {
        let (stream, _) = crate::listen::accept(&listener).await;
        while connections.try_join_next().is_some() {}
        if connections.len() >= MAX_CONNECTIONS {
            // Refusing the newcomer would let idle connections fail the kubelet's probe.
            connections = JoinSet::new();
        }
        let is_ready = is_ready.clone();
        let service = service_fn(move |request| {
            let mut response = Response::new(String::new());
            *response.status_mut() = match request.uri().path() {
                "/live" => StatusCode::OK,
                "/ready" if is_ready() => StatusCode::OK,
                "/ready" => StatusCode::SERVICE_UNAVAILABLE,
                _ => StatusCode::NOT_FOUND,
            };
            async { Ok::<_, Infallible>(response) }
        });
        let connection = http1::Builder::new()
            .keep_alive(false)
            .max_buf_size(8192)
            .serve_connection(TokioIo::new(stream), service);
        connections.spawn(tokio::time::timeout(TIME_LIMIT, connection));
    }
}
