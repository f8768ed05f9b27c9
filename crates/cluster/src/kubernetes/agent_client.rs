//! The client that works in one member. It speaks HTTP/2, so that the member's watches and requests
//! share one connection: kube's own speaks HTTP/1.1, and would hold about seven.

use std::{sync::Arc, time::Duration};

use arc_swap::ArcSwapOption;
use borough_api::Token;
use http::{Request, header::AUTHORIZATION};
use hyper_rustls::HttpsConnector;
use hyper_util::{
    client::legacy::{self, connect::HttpConnector},
    rt::{TokioExecutor, TokioTimer},
};
use kube::{
    Client, Config,
    client::{Body, ConfigExt, retry::RetryPolicy},
};
use rustls::client::Resumption;
use tower::{BoxError, ServiceBuilder};

/// All of a member's requests share one connection, so pings must find out if it dies silently.
const PING_INTERVAL: Duration = Duration::from_secs(30);
const PING_TIME_LIMIT: Duration = Duration::from_secs(15);
/// The most of one list or watch that waits unread while its member is throttled.
const STREAM_WINDOW: u32 = 128 << 10;

/// Makes a client that sends whichever token is current with each request. `config` must be that of
/// the cluster which the plane runs in.
pub(super) fn client_with(
    config: &Config,
    token: Arc<ArcSwapOption<Token>>,
) -> kube::Result<Client> {
    let mut tls = config.rustls_client_config()?;
    let mut tcp = HttpConnector::new();
    tls.alpn_protocols = vec![b"h2".into(), b"http/1.1".into()];
    tls.resumption = Resumption::disabled();
    tcp.enforce_http(false);
    tcp.set_nodelay(true);
    tcp.set_connect_timeout(config.connect_timeout);
    let transport = legacy::Client::builder(TokioExecutor::new())
        .timer(TokioTimer::new())
        .pool_timer(TokioTimer::new())
        .http2_keep_alive_interval(PING_INTERVAL)
        .http2_keep_alive_timeout(PING_TIME_LIMIT)
        .http2_initial_stream_window_size(STREAM_WINDOW)
        .build(HttpsConnector::from((tcp, tls)));
    let service = ServiceBuilder::new()
        .layer(config.base_uri_layer())
        .retry(RetryPolicy::server_retry())
        .map_request(move |mut request: Request<Body>| {
            if let Some(token) = token.load().as_ref() {
                request.headers_mut().entry(AUTHORIZATION).or_insert_with(|| token.header());
            }
            request
        })
        .map_err(BoxError::from)
        .service(transport);
    Ok(Client::new(service, &config.default_namespace))
}
