//! The kubelet's probes, which planes and proxies answer alike. The port is open to anyone, so it
//! gives a status and nothing more.

use std::{convert::Infallible, net::IpAddr, sync::Arc, time::Duration};

use http::{Response, StatusCode};
use hyper::{server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use tokio::net::TcpListener;

use crate::{listen, lobby::Lobby};

const TIME_LIMIT: Duration = Duration::from_secs(5);
const MAX_CONNECTIONS: usize = 64;

/// Answers `/live` and `/ready` until it is dropped. `is_ready` is told who asks.
pub async fn serve(
    listener: TcpListener,
    is_ready: impl Fn(IpAddr) -> bool + Send + Sync + 'static,
) -> ! {
    let is_ready = Arc::new(is_ready);
    // The kubelet waits only a second.
    let mut lobby = Lobby::new(MAX_CONNECTIONS, 0);
    loop {
        let (stream, client) = listen::accept(&listener).await;
        let mut seat = lobby.enter(client.ip()).await;
        let is_ready = is_ready.clone();
        let service = service_fn(move |request| {
            let mut response = Response::new(String::new());
            *response.status_mut() = match request.uri().path() {
                "/live" => StatusCode::OK,
                "/ready" if is_ready(client.ip()) => StatusCode::OK,
                "/ready" => StatusCode::SERVICE_UNAVAILABLE,
                _ => StatusCode::NOT_FOUND,
            };
            async { Ok::<_, Infallible>(response) }
        });
        let connection = http1::Builder::new()
            .keep_alive(false)
            .max_buf_size(8192)
            .serve_connection(TokioIo::new(stream), service);
        tokio::spawn(
            async move { seat.during(tokio::time::timeout(TIME_LIMIT, connection)).await },
        );
    }
}
