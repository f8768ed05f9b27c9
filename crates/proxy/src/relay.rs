//! Carries one client connection: finds its protocol, and gives it to the module that serves that.

mod detect;
#[cfg(feature = "fuzz")]
pub(crate) mod fuzz;
#[cfg(any(test, feature = "fuzz"))]
mod play;
#[cfg(test)]
mod tests;

use std::{io, pin::Pin, sync::Arc, time::Duration};

use borough_config::policy::Traffic;
use tokio::{
    io::AsyncReadExt,
    time::{Instant, timeout, timeout_at},
};

use self::detect::Opening;
use crate::{
    client_id::Watch,
    enforce::PolicyCheck,
    http1::{self, Served},
    http2,
    io::{Pipe, Stream},
    memory::Account,
    pipeline::Handler,
    routing::Router,
    tcp::{self, Opaque},
    upstream::{Dialling, Upstream},
};

/// How long a caller that is denied everything may stay, to be told so in its own protocol.
const DENIAL_TIME_LIMIT: Duration = Duration::from_secs(5);
/// Such a caller has this long to begin. One whose server speaks first would otherwise wait in vain.
const DENIAL_SILENCE_LIMIT: Duration = Duration::from_secs(1);
/// How long a client of a routed port may be silent before it is taken to wait for its server's greeting.
const ROUTED_SILENCE_LIMIT: Duration = Duration::from_secs(2);

/// What is to be done with one client connection.
pub(crate) struct Plan {
    pub(crate) server: Server,
    pub(crate) handler: Handler,
}

/// A connection's server is dialled before anything is read, since it may be the one to speak first.
pub(crate) enum Server {
    Connected(Upstream),
    /// The dial is slow, or has not begun because the port's routes may lead elsewhere. A request does
    /// not wait for it.
    Pending(Option<Dialling>),
    /// Nothing is dialled, as a connection that an earlier client has just left is still open. That shows
    /// that there is a server, and that it does not speak first.
    Kept {
        until: Instant,
    },
    /// A Policy refuses all that the caller could send, so the app is not dialled.
    Denied {
        is_opaque: bool,
    },
}

type Carrying<'a> = Pin<Box<dyn Future<Output = io::Result<()>> + Send + 'a>>;

impl Plan {
    /// For a connection that is carried as it is, with no Policy.
    pub(crate) fn opaque(mut upstream: Upstream, account: &Account) -> Self {
        upstream.is_opaque = true;
        Self { server: Server::Connected(upstream), handler: Handler::new(account.clone()) }
    }
}

/// Returns when both sides have closed. After an error the caller must reset the client's connection.
///
/// Each stage is boxed, so that an open connection has the size of its last stage alone.
pub(crate) fn relay(
    client: &mut dyn Stream,
    plan: Plan,
) -> impl Future<Output = io::Result<()>> + Send {
    let choosing = Box::pin(choose(client, plan));
    async move { choosing.await?.await }
}

async fn choose(client: &mut dyn Stream, plan: Plan) -> io::Result<Carrying<'_>> {
    let handler = Arc::new(plan.handler);
    let mut opening = Opening::default();
    let mut upstream = match plan.server {
        Server::Connected(upstream) => upstream,
        Server::Denied { is_opaque } => return Ok(Box::pin(deny(client, handler, is_opaque))),
        Server::Kept { until } => {
            match dial_unless_http1(client, &handler, until, &mut opening).await? {
                Some(upstream) => upstream,
                None => return Ok(carry(client, handler, None, opening)),
            }
        }
        Server::Pending(dialling) => {
            match dial_unless_http(client, &handler, dialling, &mut opening).await? {
                Some(upstream) => upstream,
                None => return Ok(carry(client, handler, None, opening)),
            }
        }
    };
    upstream.charge_to(&handler.account);
    if upstream.is_opaque {
        if handler.requires_http() && !is_from_kubelet(&handler) {
            return Err(refuse_connection(&handler));
        }
        let connection = Box::new(Opaque {
            upstream,
            to_server: Pipe::new(opening.from_client).charged_to(&handler.account),
            to_client: Pipe::default().charged_to(&handler.account),
            websocket: None,
            is_upgraded: false,
            watch: handler.origin.is_inbound().then(|| Watch::from_start(&handler.account)),
        });
        return Ok(Box::pin(async move {
            tcp::relay(client, connection, handler.enforcer.as_ref()).await
        }));
    }
    opening.must_find_http2 = handler.is_limited();
    opening.detect(client, Some(&mut upstream)).await?;
    Ok(carry(client, handler, Some(upstream), opening))
}

/// `None` if the client begins with a request of HTTP/1 while a kept connection could still take it.
async fn dial_unless_http1(
    client: &mut dyn Stream,
    handler: &Handler,
    kept_until: Instant,
    opening: &mut Opening,
) -> io::Result<Option<Upstream>> {
    let router = handler.router.as_ref().ok_or(io::ErrorKind::NotConnected)?;
    if timeout_at(kept_until, opening.read_request_line(client)).await.unwrap_or(Ok(false))? {
        return Ok(None);
    }
    router.own.clone().dial_first().await.map(Some)
}

/// Returns the Service's own upstream, or `None` if the client speaks HTTP before there is one. Each
/// request then dials for itself.
async fn dial_unless_http(
    client: &mut dyn Stream,
    handler: &Handler,
    mut dialling: Option<Dialling>,
    opening: &mut Opening,
) -> io::Result<Option<Upstream>> {
    let router = handler.router.as_ref().ok_or(io::ErrorKind::NotConnected)?;
    let is_http = match &mut dialling {
        None => begins_with_http(client, router, opening).await?,
        Some(unfinished) => tokio::select! {
            biased;
            upstream = unfinished => {
                let Err(error) = upstream else { return upstream.map(Some) };
                let is_routed = router.has_routes() && begins_with_http(client, router, opening).await?;
                return if is_routed { Ok(None) } else { Err(error) };
            }
            is_http = opening.read_start(client) => is_http?,
        },
    };
    if is_http {
        return Ok(None);
    }
    dialling.unwrap_or_else(|| router.own.clone().dial_first()).await.map(Some)
}

/// A route that names no port also covers ports whose server speaks first, and their clients are silent.
async fn begins_with_http(
    client: &mut dyn Stream,
    router: &Router,
    opening: &mut Opening,
) -> io::Result<bool> {
    if router.own.balancer.has_served_http() {
        return opening.read_start(client).await;
    }
    timeout(ROUTED_SILENCE_LIMIT, opening.read_start(client)).await.unwrap_or(Ok(false))
}

fn carry(
    client: &mut dyn Stream,
    handler: Arc<Handler>,
    upstream: Option<Upstream>,
    opening: Opening,
) -> Carrying<'_> {
    let is_http2 = opening.is_http2();
    let Opening { from_client, from_server, .. } = opening;
    if is_http2 {
        return Box::pin(http2::serve(client, handler, upstream, from_client, from_server));
    }
    Box::pin(async move {
        let connection =
            http1::Connection::new(client, &handler, upstream, from_client, from_server);
        match http1::serve(connection).await? {
            Served::Closed => Ok(()),
            Served::Opaque(rest) => tcp::relay(client, rest, handler.enforcer.as_ref()).await,
            Served::Stray => Err(refuse_connection(&handler)),
        }
    })
}

/// Lets the pipeline answer a caller that speaks HTTP, and resets any other. A connection that closes
/// with nothing said is not counted, since it may be a probe.
async fn deny(client: &mut dyn Stream, handler: Arc<Handler>, is_opaque: bool) -> io::Result<()> {
    if is_opaque && is_from_kubelet(&handler) {
        let said = timeout(DENIAL_TIME_LIMIT, client.read(&mut [0])).await??;
        return if said == 0 { Ok(()) } else { Err(refuse_connection(&handler)) };
    }
    let mut opening = Opening::default();
    if is_opaque || timeout(DENIAL_SILENCE_LIMIT, opening.detect(client, None)).await.is_err() {
        return Err(refuse_connection(&handler));
    }
    // An HTTP/2 client may stay after its requests have been refused, and each of those has counted.
    let is_http2 = opening.is_http2();
    match timeout(DENIAL_TIME_LIMIT, carry(client, handler.clone(), None, opening)).await {
        Ok(carried) => carried,
        Err(elapsed) if is_http2 => Err(elapsed.into()),
        Err(_) => Err(refuse_connection(&handler)),
    }
}

fn is_from_kubelet(handler: &Handler) -> bool {
    handler.enforcer.as_ref().is_some_and(|enforcer| enforcer.authorizer.is_kubelet())
}

/// Counts the connection as refused.
fn refuse_connection(handler: &Handler) -> io::Error {
    PolicyCheck::for_connection(handler.enforcer.as_ref()).refuses(Traffic::Any);
    io::ErrorKind::PermissionDenied.into()
}
