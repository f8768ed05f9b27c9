//! One HTTP/2 connection to a server, on a task of its own.

use std::{
    future::{pending, poll_fn},
    io,
    pin::pin,
    sync::Arc,
    task::Poll,
    time::Duration,
};

use bytes::Bytes;
use h2::{Ping, PingPong, client::SendRequest};
use tokio::{sync::oneshot, time::timeout};
use tokio_util::sync::{CancellationToken, DropGuard};

use super::{CONNECTION_WINDOW, MAX_HEADER_BYTES, SMALL_FRAME_BUDGET, STREAM_WINDOW};
use crate::relay::{
    CLOSE_TIME_LIMIT, Handling, Meter, Replay, Server, Stream, linger, server::withdrawal,
};

/// The proxy answers the app's pings itself, so it has to notice in turn when the far pod is gone.
const PING_INTERVAL: Duration = Duration::from_secs(10);
const PING_TIME_LIMIT: Duration = Duration::from_secs(20);

/// Its streams hold it, and the connection closes when it is dropped.
pub(super) struct Backend {
    pub(super) requests: SendRequest<Bytes>,
    pub(super) meter: Meter,
    pub(super) signs: Signs,
    _in_use: DropGuard,
}

#[derive(Clone, Default)]
pub(super) struct Signs {
    /// It takes no new streams.
    pub(super) closing: CancellationToken,
    pub(super) lost: CancellationToken,
    unused: CancellationToken,
}

impl Backend {
    /// `first` has been read from the server already.
    pub(super) async fn start(server: Server, first: Vec<u8>) -> io::Result<Arc<Self>> {
        let (meter, signs, (ready, requests)) =
            (server.meter.clone(), Signs::default(), oneshot::channel());
        let _in_use = signs.unused.clone().drop_guard();
        tokio::spawn(run(server, first, ready, signs.clone()));
        let requests = requests.await.or(Err(io::ErrorKind::ConnectionReset))?;
        Ok(Arc::new(Self { requests, meter, signs, _in_use }))
    }
}

async fn run(
    mut server: Server,
    first: Vec<u8>,
    ready: oneshot::Sender<SendRequest<Bytes>>,
    signs: Signs,
) {
    let io = Replay {
        first: first.into(),
        stream: server.wire.stream(),
        link: Some(&server.meter.link),
    };
    let is_orderly = tokio::select! {
        ended = converse(io, server.handling, ready, &signs) => ended.is_some(),
        _ = withdrawal(&mut server.admitted) => {
            signs.lost.cancel();
            false
        }
    };
    signs.closing.cancel();
    if is_orderly && linger(server.wire.stream()).await.is_ok() {
        server.wire.finish();
    }
}

/// `None` unless it ends in good order.
async fn converse(
    io: impl Stream,
    handling: Handling,
    ready: oneshot::Sender<SendRequest<Bytes>>,
    signs: &Signs,
) -> Option<()> {
    let handshake = h2::client::Builder::new()
        .initial_window_size(STREAM_WINDOW)
        .initial_connection_window_size(CONNECTION_WINDOW)
        .max_send_buffer_size(STREAM_WINDOW as usize)
        .data_frame_budget(SMALL_FRAME_BUDGET)
        .max_header_list_size(MAX_HEADER_BYTES)
        // Until the server has said how many it takes: the least that RFC 9113 recommends.
        .initial_max_send_streams(100)
        .enable_push(false)
        .handshake(io);
    let (mut requests, mut connection) = handshake.await.ok()?;
    ready.send(requests.clone()).ok()?;
    let pings = connection.ping_pong().filter(|_| handling == Handling::ToProxy);
    let mut connection = pin!(connection);
    let watched = poll_fn(|cx| {
        let ended = connection.as_mut().poll(cx);
        if matches!(requests.poll_ready(cx), Poll::Ready(Err(_))) {
            signs.closing.cancel();
        }
        ended
    });
    tokio::select! {
        ended = watched => return ended.ok(),
        () = silence(pings) => {
            signs.lost.cancel();
            return None;
        }
        () = signs.unused.cancelled() => drop(requests),
    }
    timeout(CLOSE_TIME_LIMIT, connection).await.ok()?.ok()
}

/// Returns when a ping goes unanswered.
async fn silence(mut pings: Option<PingPong>) {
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
