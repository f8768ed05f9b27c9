//! One HTTP/2 connection to a server, driven by a task of its own.

use std::{
    future::{pending, poll_fn},
    io,
    pin::{Pin, pin},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    task::{Context, Poll, ready},
    time::Duration,
};

use bytes::Bytes;
use h2::{Ping, PingPong, client::SendRequest};
use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf},
    sync::oneshot,
    time::timeout,
};
use tokio_util::sync::{CancellationToken, DropGuard};

use super::settings;
use crate::{
    io::{CLOSE_TIME_LIMIT, Replay, Stream},
    metrics::ConnectionMetrics,
    upstream::{Meters, Upstream},
};

/// The proxy answers the app's pings itself, so it has to notice in turn when the far pod is gone.
const PING_INTERVAL: Duration = Duration::from_secs(10);
const PING_TIME_LIMIT: Duration = Duration::from_secs(20);

/// Its streams hold it, and the connection closes when it is dropped.
pub(super) struct Connection {
    pub(super) requests: SendRequest<Bytes>,
    pub(super) meters: Meters,
    pub(super) signals: Signals,
    _in_use: DropGuard,
}

#[derive(Clone, Default)]
pub(super) struct Signals {
    /// The server's first frame, which has its settings, has been read, or never will be.
    greeted: CancellationToken,
    /// The connection takes no new streams.
    pub(super) closing: CancellationToken,
    pub(super) lost: CancellationToken,
    unused: CancellationToken,
}

/// Counts the bytes of a stream to a server.
struct Metered<'a, T> {
    stream: T,
    metrics: &'a ConnectionMetrics,
    has_read: &'a AtomicBool,
}

impl Connection {
    /// `first` has been read from the server already.
    pub(super) async fn start(upstream: Upstream, first: Vec<u8>) -> io::Result<Arc<Self>> {
        let meters = upstream.meters.clone();
        let signals = Signals::default();
        let _in_use = signals.unused.clone().drop_guard();
        let (ready, requests) = oneshot::channel();
        tokio::spawn(run(upstream, first, ready, signals.clone()));
        let requests = requests.await.or(Err(io::ErrorKind::ConnectionReset))?;
        Ok(Arc::new(Self { requests, meters, signals, _in_use }))
    }

    /// Whether the server takes an extended CONNECT (RFC 8441).
    pub(super) async fn takes_extended_connect(&self) -> bool {
        self.signals.greeted.cancelled().await;
        self.requests.is_extended_connect_protocol_enabled()
    }
}

async fn run(
    mut upstream: Upstream,
    first: Vec<u8>,
    ready: oneshot::Sender<SendRequest<Bytes>>,
    signals: Signals,
) {
    let admitted = upstream.take_admission();
    let distrusted = async {
        match admitted {
            Some(admitted) => admitted.await,
            None => pending().await,
        }
    };
    // Unlike a gRPC server, another proxy does not mind being pinged.
    let should_ping = upstream.is_to_proxy;
    let (stream, metrics) = upstream.metered_stream();
    let has_read = AtomicBool::new(false);
    let stream = Replay { first: first.into(), stream };
    let stream = Metered { stream, metrics, has_read: &has_read };
    let is_orderly = tokio::select! {
        ended = drive(stream, should_ping, ready, &signals) => ended.is_some(),
        _ = distrusted => {
            signals.lost.cancel();
            false
        }
    };
    signals.greeted.cancel();
    signals.closing.cancel();
    if is_orderly {
        upstream.close().await;
    }
}

/// `None` unless the connection ends in good order.
async fn drive(
    stream: Metered<'_, impl Stream>,
    should_ping: bool,
    ready: oneshot::Sender<SendRequest<Bytes>>,
    signals: &Signals,
) -> Option<()> {
    let has_read = stream.has_read;
    let (mut requests, mut connection) = settings::client().handshake(stream).await.ok()?;
    ready.send(requests.clone()).ok()?;
    let pings = connection.ping_pong().filter(|_| should_ping);
    let mut connection = pin!(connection);
    let mut is_greeted = false;
    let watched = poll_fn(|cx| {
        let ended = connection.as_mut().poll(cx);
        if !is_greeted && has_read.load(Relaxed) {
            is_greeted = true;
            signals.greeted.cancel();
        }
        if matches!(requests.poll_ready(cx), Poll::Ready(Err(_))) {
            signals.closing.cancel();
        }
        ended
    });
    tokio::select! {
        ended = watched => return ended.ok(),
        () = unanswered_ping(pings) => {
            signals.lost.cancel();
            return None;
        }
        () = signals.unused.cancelled() => drop(requests),
    }
    timeout(CLOSE_TIME_LIMIT, connection).await.ok()?.ok()
}

async fn unanswered_ping(mut pings: Option<PingPong>) {
    while let Some(pings) = &mut pings {
        tokio::time::sleep(PING_INTERVAL).await;
        match timeout(PING_TIME_LIMIT, pings.ping(Ping::opaque())).await {
            Ok(Ok(_)) => {}
            Ok(Err(_closed)) => break,
            Err(_) => return,
        }
    }
    pending().await
}

impl<T: AsyncRead + Unpin> AsyncRead for Metered<'_, T> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        out: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let before = out.filled().len();
        ready!(Pin::new(&mut self.stream).poll_read(cx, out))?;
        self.metrics.count_response_bytes(out.filled().len() - before);
        self.has_read.store(true, Relaxed);
        Poll::Ready(Ok(()))
    }
}

impl<T: AsyncWrite + Unpin> AsyncWrite for Metered<'_, T> {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        data: &[u8],
    ) -> Poll<io::Result<usize>> {
        let count = ready!(Pin::new(&mut self.stream).poll_write(cx, data))?;
        self.metrics.count_request_bytes(count);
        Poll::Ready(Ok(count))
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }
}
