//! The kubelet's probes, which planes and proxies answer alike. The port is open to anyone, so it
//! gives a status and nothing more.

use std::{convert::Infallible, net::IpAddr, sync::Arc, time::Duration};

use http::{Response, StatusCode};
use hyper::{server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use tokio::net::TcpListener;

use crate::{handshake_limiter::HandshakeLimiter, listen};

const TIME_LIMIT: Duration = Duration::from_secs(5);
const MAX_CONNECTIONS: usize = 64;

pub const READY_PATH: &str = "/ready";

/// Answers `/live` and `/ready` until it is dropped.
pub async fn serve(
    listener: TcpListener,
    is_ready: impl Fn() -> bool + Send + Sync + 'static,
) -> ! {
    serve_paths(listener, move |path, _| (path == READY_PATH).then(&is_ready)).await
}

/// Answers `/live`, and each other path for which `passes` has a verdict. That is told who asks.
pub async fn serve_paths(
    listener: TcpListener,
    passes: impl Fn(&str, IpAddr) -> Option<bool> + Send + Sync + 'static,
) -> ! {
    let passes = Arc::new(passes);
    // The kubelet waits only a second.
    let mut limiter = HandshakeLimiter::new(MAX_CONNECTIONS, 0);
    loop {
        let (stream, client) = listen::accept(&listener).await;
        let mut permit = limiter.acquire(client.ip()).await;
        let passes = passes.clone();
        let service = service_fn(move |request| {
            let mut response = Response::new(String::new());
            *response.status_mut() = match request.uri().path() {
                "/live" => StatusCode::OK,
                path => match passes(path, client.ip()) {
                    Some(true) => StatusCode::OK,
                    Some(false) => StatusCode::SERVICE_UNAVAILABLE,
                    None => StatusCode::NOT_FOUND,
                },
            };
            async { Ok::<_, Infallible>(response) }
        });
        let connection = http1::Builder::new()
            .keep_alive(false)
            .max_buf_size(8192)
            .serve_connection(TokioIo::new(stream), service);
        tokio::spawn(async move { permit.run(tokio::time::timeout(TIME_LIMIT, connection)).await });
    }
}
