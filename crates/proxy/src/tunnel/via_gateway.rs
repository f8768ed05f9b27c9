//! Reaches a pod of a peer by way of the gateways.
//!
//! The proxy keeps a tunnel to each replica of its own gateway that it uses, a *hop*. One session of a
//! hop is spliced to the pod's proxy, and the two pods' own TLS runs over it. The ClientHello follows
//! the open at once, so the splice costs no round trip.

use std::{
    collections::VecDeque,
    future::{pending, poll_fn},
    io,
    net::SocketAddr,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, Waker, ready},
    time::Duration,
};

use borough_api::{
    gateway::{self, CONNECT_TIME_LIMIT, Protocol, SPLICED, VERDICT_TIME_LIMIT},
    v1::{GatewayFault, OwnGateway},
};
use borough_pki::tls::{self, Expected, Keyring};
use tokio::{
    io::{AsyncRead, AsyncWrite, AsyncWriteExt, ReadBuf},
    time::{Instant, sleep, timeout},
};

use super::{
    CALLER_IDLE_LIMIT, Tunnel,
    handshake::{Secured, Socket},
    pool::Pool,
    session::Session,
    stream::Transport,
    wire::Open,
};
use crate::io::when_woken;

/// No further replica is tried after this long.
const SEARCH_TIME_LIMIT: Duration = Duration::from_secs(5);
/// When every path is draining, a tunnel is still used for this long. Each request would otherwise
/// wait for a handshake of its own.
const SHORTEST_USE: Duration = Duration::from_secs(1);
/// How long a session may still wait for its reply once its path drains. That path may have stalled,
/// and the call then has to reach another within five seconds of the stall's start.
const LAST_REPLY_TIME_LIMIT: Duration = Duration::from_secs(1);

struct Replica {
    expected: Expected,
    /// `None` if the plane lists it no longer. It may still serve on a hop that is open.
    address: Option<SocketAddr>,
}

/// A session of a hop, without the gateway's verdict that comes first.
struct Spliced {
    session: Session,
    has_verdict: bool,
}

/// Tries one replica of the gateway after another. Nothing of the app's has been sent when one fails.
pub(super) async fn connect(
    keyring: &Arc<Keyring>,
    pool: &Pool,
    gateway: &OwnGateway,
    pod: &Expected,
    port: u16,
) -> io::Result<Secured> {
    let uid = pod.pod_uid.as_ref().map_or("", |uid| uid.as_str());
    let open = gateway::encode(&gateway::to_pod(&pod.id.trust_domain, uid, port, ""));
    let replicas = replicas(keyring, pool, gateway);
    let began = Instant::now();
    let mut failure = io::Error::from(GatewayFault::NoGateway);
    let mut queue = VecDeque::from_iter(replicas.iter().map(|replica| (replica, true)));
    while let Some((replica, is_first_try)) = queue.pop_front()
        && began.elapsed() < SEARCH_TIME_LIMIT
    {
        let session = match open_session(keyring, pool, replica, &gateway.knock).await {
            Ok(session) => session,
            Err(error) => {
                failure = GatewayFault::furthest(failure, error);
                continue;
            }
        };
        let hop = session.tunnel.clone();
        let mut error = match handshake(keyring, session, &open, pod).await {
            Ok(secured) => return Ok(secured),
            Err(error) if GatewayFault::is_final(&error) => return Err(error),
            Err(error) => error,
        };
        if GatewayFault::of(&error) == Some(GatewayFault::PathLost) {
            // The replica may have another link, or may take a new hop.
            queue.extend(is_first_try.then_some((replica, false)));
            if !hop.mux.lock().is_open() {
                error = GatewayFault::NoGateway.because("its tunnel has closed or is silent");
            }
        }
        failure = GatewayFault::furthest(failure, error);
    }
    Err(failure)
}

/// Stops new sessions and requests on a tunnel once its path is about to close or has stalled. It has
/// to run in the task of the tunnel's driver, since a session wakes only one reader.
pub(super) async fn drain_with_path(tunnel: &Tunnel) -> ! {
    // Boxed, so that a tunnel with no gateway does not carry the size of a timer.
    Box::pin(sleep(SHORTEST_USE)).await;
    poll_fn(|cx| match &*tunnel.stream.lock() {
        Some(stream) => stream.socket.poll_draining(cx),
        None => Poll::Pending,
    })
    .await;
    tunnel.retire();
    tunnel.mux.lock().begin_draining();
    Box::pin(sleep(LAST_REPLY_TIME_LIMIT)).await;
    tunnel.mux.lock().abort_unanswered();
    pending().await
}

/// In the order in which to try them.
fn replicas(keyring: &Keyring, pool: &Pool, gateway: &OwnGateway) -> Vec<Replica> {
    let Some(own) = keyring.credential.load_full() else { return Vec::new() };
    let mut replicas = Vec::new();
    for listed in &gateway.replicas {
        let (Ok(uid), Ok(address)) = (listed.pod_uid.parse(), gateway::address_of(listed)) else {
            continue;
        };
        let expected = Expected::gateway(own.holder().id.trust_domain.clone(), Some(uid));
        replicas.push(Replica { expected, address: Some(address) });
    }
    fastrand::shuffle(&mut replicas);
    let (avoided, mut replicas): (Vec<_>, Vec<_>) =
        replicas.into_iter().partition(|replica| pool.avoids_gateway(&replica.expected));
    replicas.extend(avoided);
    for expected in pool.open_gateways() {
        if replicas.iter().all(|replica| replica.expected != expected) {
            replicas.push(Replica { expected, address: None });
        }
    }
    replicas
}

async fn open_session(
    keyring: &Arc<Keyring>,
    pool: &Pool,
    replica: &Replica,
    knock: &str,
) -> io::Result<Session> {
    let Some(address) = replica.address else {
        let session = pool.open_on_any(&replica.expected, keyring, &Open::TO_GATEWAY);
        return Ok(session.ok_or(GatewayFault::NoGateway)?);
    };
    let on_open_hop = || pool.open(&replica.expected, keyring, &Open::TO_GATEWAY);
    if let Some(session) = on_open_hop() {
        return Ok(session);
    }
    let dial = async {
        if let Some(session) = on_open_hop() {
            return Ok(session);
        }
        let dialling = dial_hop(keyring, pool, &replica.expected, address, knock);
        let dialled = async { timeout(CONNECT_TIME_LIMIT, dialling).await? };
        dialled.await.map_err(|error| {
            pool.failed_gateways.lock().insert(replica.expected.clone(), Instant::now());
            GatewayFault::NoGateway.because(format!("{address}: {error}"))
        })
    };
    pool.in_turn(&replica.expected, dial).await
}

async fn dial_hop(
    keyring: &Arc<Keyring>,
    pool: &Pool,
    expected: &Expected,
    address: SocketAddr,
    knock: &str,
) -> io::Result<Session> {
    let socket = pool.connect(expected, address).await?;
    let config = Protocol::Tunnel.client_config(keyring, expected.clone(), &[knock]);
    let secured = Secured::connect(keyring, socket, config, tls::unused_server_name()).await?;
    let driver = secured.into_hop(pool.resources.clone());
    let session = driver.tunnel.open_stream().ok_or(io::ErrorKind::NotConnected)?;
    pool.add(expected.clone(), driver.tunnel.clone());
    let failed_gateways = pool.failed_gateways.clone();
    let expected = expected.clone();
    tokio::spawn(async move {
        let hop = driver.tunnel.clone();
        let avoid_replica = || {
            failed_gateways.lock().insert(expected.clone(), Instant::now());
        };
        // The pool may forget a stalled hop at any time, and its replica has to be avoided after that.
        let avoid_once_draining = async {
            if let Some(draining) = hop.draining() {
                draining.cancelled().await;
                avoid_replica();
            }
            pending().await
        };
        let ended = tokio::select! {
            biased;
            // A gateway opens no sessions here. It reaches this pod at its tunnel port.
            ended = driver.run_with_pings(CALLER_IDLE_LIMIT, drop) => ended,
            never = when_woken(avoid_once_draining) => never,
        };
        if let Err(error) = ended {
            tracing::debug!(%address, %error, "a tunnel to the gateway failed");
            avoid_replica();
        }
    });
    Ok(session)
}

async fn handshake(
    keyring: &Arc<Keyring>,
    mut session: Session,
    open: &[u8],
    pod: &Expected,
) -> io::Result<Secured> {
    let connect = async {
        session.write_all(open).await?;
        let socket = Socket::via_gateway(Box::new(Spliced { session, has_verdict: false }));
        Secured::connect_to_pod(keyring, socket, pod).await
    };
    timeout(VERDICT_TIME_LIMIT, connect).await?.map_err(|error| match error.kind() {
        io::ErrorKind::ConnectionReset
        | io::ErrorKind::BrokenPipe
        | io::ErrorKind::UnexpectedEof => GatewayFault::PathLost.because(error),
        _ => error,
    })
}

impl Transport for Spliced {
    /// A read of no bytes is ready exactly when a real one would be. The real one then gets any error.
    fn poll_readable(&self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let mut mux = self.session.tunnel.mux.lock();
        mux.poll_read(self.session.id, cx, &mut ReadBuf::new(&mut [])).map(|_| Ok(()))
    }

    /// The hop sends it at once too. A whole burst would otherwise pass each gateway as one, and the two
    /// pods would work by turns.
    fn write_now(&self, bytes: &[u8]) -> usize {
        let hop = &self.session.tunnel;
        let mut mux = hop.mux.lock();
        let written = mux.poll_write(self.session.id, &Context::from_waker(Waker::noop()), bytes);
        let Poll::Ready(Ok(count)) = written else { return 0 };
        hop.send_now(&mut mux);
        count
    }

    fn poll_draining(&self, cx: &Context<'_>) -> Poll<()> {
        self.session.poll_draining(cx)
    }
}

impl AsyncRead for Spliced {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        out: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        if !self.has_verdict {
            let mut byte = [0];
            let mut verdict = ReadBuf::new(&mut byte);
            ready!(Pin::new(&mut self.session).poll_read(cx, &mut verdict))?;
            match verdict.filled().first() {
                Some(&SPLICED) => self.has_verdict = true,
                Some(&refusal) => {
                    return Poll::Ready(Err(GatewayFault::of_verdict(refusal).into()));
                }
                None => return Poll::Ready(Err(io::ErrorKind::UnexpectedEof.into())),
            }
        }
        Pin::new(&mut self.session).poll_read(cx, out)
    }
}

impl AsyncWrite for Spliced {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        data: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.session).poll_write(cx, data)
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.session).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.session).poll_shutdown(cx)
    }
}

/// The pod then sees its socket closed, as by a caller with no gateway, and not reset.
impl Drop for Spliced {
    fn drop(&mut self) {
        let _ = Pin::new(&mut self.session).poll_shutdown(&mut Context::from_waker(Waker::noop()));
    }
}
