//! One HTTP/2 connection to a server, driven by a task of its own.

use std::{
    future::pending,
    io,
    pin::{Pin, pin},
    sync::Arc,
    task::{Context, Poll, ready},
    time::Duration,
};

use borough_http2::{Budget, Driver, Event};
use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf},
    time::{Instant, sleep, timeout},
};
use tokio_util::sync::{CancellationToken, DropGuard};

use super::settings::LIMITS;
use crate::{
    io::{CLOSE_TIME_LIMIT, Replay, Stream, WhenWoken},
    memory::Account,
    metrics::ConnectionMetrics,
    upstream::{Meters, Upstream},
};

/// The proxy answers the app's pings itself, so it has to notice in turn when the far pod is gone.
const PING_INTERVAL: Duration = Duration::from_secs(10);
const PING_TIME_LIMIT: Duration = Duration::from_secs(20);

/// Its streams hold it, and the connection closes when it is dropped.
pub(super) struct Connection {
    pub(super) requests: borough_http2::Connection,
    pub(super) meters: Meters,
    pub(super) signals: Signals,
    /// Whether it passes through gateways, one of which may come to wait for it to close.
    pub(super) may_drain: bool,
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
}

impl Connection {
    /// `first` has been read from the server already. `budget` is for the heads of its responses.
    pub(super) fn start(
        mut upstream: Upstream,
        first: Vec<u8>,
        budget: Budget,
        account: &Account,
    ) -> Arc<Self> {
        upstream.charge_to(account);
        let meters = upstream.meters.clone();
        let may_drain = upstream.draining().is_some();
        let signals = Signals::default();
        let _in_use = signals.unused.clone().drop_guard();
        let requests = borough_http2::Connection::client(LIMITS, budget);
        tokio::spawn(run(upstream, first, requests.clone(), signals.clone(), account.clone()));
        Arc::new(Self { requests, meters, signals, may_drain, _in_use })
    }

    /// Whether the server takes an extended CONNECT (RFC 8441).
    pub(super) async fn takes_extended_connect(&self) -> bool {
        self.signals.greeted.cancelled().await;
        self.requests.takes_extended_connect()
    }
}

async fn run(
    mut upstream: Upstream,
    first: Vec<u8>,
    requests: borough_http2::Connection,
    signals: Signals,
    account: Account,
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
    let draining = upstream.draining().cloned();
    let (stream, metrics) = upstream.metered_stream();
    let stream = Replay { first: first.into(), stream };
    let stream = Metered { stream, metrics };
    // Dropping the driver is what fails the streams, so it has to exist even if it is never polled.
    let driver = Driver::new(requests.clone(), stream);
    // Boxed, so that the driver is dropped with the guard, before the upstream is closed.
    let driving = account.guard(Box::pin(drive(driver, should_ping, requests, &signals)));
    // A gateway that is stopping has the effect of a server's GOAWAY.
    let follow_path = async {
        if let Some(draining) = draining {
            Box::pin(draining.cancelled_owned()).await;
            signals.closing.cancel();
        }
        pending().await
    };
    let is_orderly = tokio::select! {
        biased;
        _ = distrusted => {
            signals.lost.cancel();
            false
        }
        never = follow_path => never,
        ended = driving => {
            ended.inspect_err(|error| tracing::debug!("lost an HTTP/2 server: {error}")).is_ok()
        }
    };
    signals.greeted.cancel();
    signals.closing.cancel();
    if is_orderly {
        upstream.close().await;
    }
}

/// Fails unless the connection ends in good order.
async fn drive(
    mut driver: Driver<impl Stream>,
    should_ping: bool,
    requests: borough_http2::Connection,
    signals: &Signals,
) -> io::Result<()> {
    let unused = pin!(signals.unused.cancelled());
    let mut unused = WhenWoken::new(unused);
    let ping_alarm = pin!(sleep(PING_INTERVAL));
    let mut ping_alarm = WhenWoken::new(ping_alarm);
    let mut awaits_pong = false;
    loop {
        tokio::select! {
            biased;
            event = driver.next_event() => match event? {
                Event::Greeted => signals.greeted.cancel(),
                Event::GoingAway => signals.closing.cancel(),
                Event::Pong => {
                    awaits_pong = false;
                    ping_alarm.get_mut().as_mut().reset(Instant::now() + PING_INTERVAL);
                }
                Event::Closed => return Ok(()),
                Event::Request(_) | Event::Refused(_) => {}
            },
            () = &mut ping_alarm, if should_ping => {
                if std::mem::replace(&mut awaits_pong, true) {
                    signals.lost.cancel();
                    return Err(io::ErrorKind::TimedOut.into());
                }
                requests.ping();
                ping_alarm.get_mut().as_mut().reset(Instant::now() + PING_TIME_LIMIT);
            }
            () = &mut unused => break,
        }
    }
    requests.go_away();
    let closed = async {
        while !matches!(driver.next_event().await?, Event::Closed) {}
        Ok(())
    };
    timeout(CLOSE_TIME_LIMIT, closed).await?
}

impl<T: Stream> Stream for Metered<'_, T> {}

impl<T: AsyncRead + Unpin> AsyncRead for Metered<'_, T> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        out: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let before = out.filled().len();
        ready!(Pin::new(&mut self.stream).poll_read(cx, out))?;
        self.metrics.count_response_bytes(out.filled().len() - before);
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
