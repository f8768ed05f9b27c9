//! Relays an HTTP/2 connection to one server, stream by stream.

mod body;
mod stream;

use std::{future::poll_fn, io, pin::pin, sync::Arc, task::Poll, time::Duration};

use bytes::Bytes;
use h2::{Ping, PingPong, client::SendRequest, server::Connection};
use tokio::{io::AsyncWriteExt, sync::Notify, time::timeout};

use tokio_util::task::AbortOnDropHandle;

use super::{Handling, Stream, detect::Opening, replay::Replay};
use crate::observe::Link;

const STREAM_WINDOW: u32 = 64 * 1024;
/// Bounds a connection's memory, and lets 64 streams stall before the others do.
const CONNECTION_WINDOW: u32 = 64 * STREAM_WINDOW;
/// h2 charges each small frame that waits against this. Streams take theirs at once, so it only has
/// to hold one burst.
const SMALL_FRAME_BUDGET: usize = 32 << 20;
/// The proxy answers the app's pings itself, so it has to notice in turn when the far pod is gone.
const PING_INTERVAL: Duration = Duration::from_secs(10);
const PING_TIME_LIMIT: Duration = Duration::from_secs(20);
const MAX_STREAMS: u32 = 1024;
const MAX_HEADER_BYTES: u32 = 256 * 1024;
const CLOSE_TIME_LIMIT: Duration = Duration::from_secs(2);

/// What the streams of one connection share.
struct Shared {
    link: Link,
    /// A stream or a ping found the server's connection broken.
    server_lost: Notify,
}

pub(super) async fn relay(
    client: &mut impl Stream,
    server: &mut impl Stream,
    opening: Opening,
    link: Link,
    handling: Handling,
) -> io::Result<()> {
    let shared = Arc::new(Shared { link, server_lost: Notify::new() });
    let link = &shared.link;
    let client_io = Replay {
        first: opening.from_client.into(),
        stream: client,
        count: |n| link.count_request_bytes(n),
    };
    let server_io = Replay {
        first: opening.from_server.into(),
        stream: server,
        count: |n| link.count_response_bytes(n),
    };
    tokio::select! {
        biased;
        // The client sees what it would with no proxy, which for gRPC is UNAVAILABLE.
        () = shared.server_lost.notified() => return Err(io::ErrorKind::ConnectionReset.into()),
        relayed = relay_streams(client_io, server_io, &shared, handling) => relayed.map_err(io::Error::other)?,
    }
    // Closing with bytes unread would reset the connection, and could cost the last response.
    let _ = timeout(CLOSE_TIME_LIMIT, async { tokio::join!(linger(client), linger(server)) }).await;
    Ok(())
}

async fn relay_streams(
    client: impl Stream,
    server: impl Stream,
    shared: &Arc<Shared>,
    handling: Handling,
) -> Result<(), h2::Error> {
    let (mut requests, mut upstream) = h2::client::Builder::new()
        .initial_window_size(STREAM_WINDOW)
        .initial_connection_window_size(CONNECTION_WINDOW)
        .max_send_buffer_size(STREAM_WINDOW as usize)
        .data_frame_budget(SMALL_FRAME_BUDGET)
        .max_header_list_size(MAX_HEADER_BYTES)
        // Until the server has said how many it takes: the least that RFC 9113 recommends.
        .initial_max_send_streams(100)
        .enable_push(false)
        .handshake(server)
        .await?;
    let mut downstream: Connection<_, Bytes> = h2::server::Builder::new()
        .initial_window_size(STREAM_WINDOW)
        .initial_connection_window_size(CONNECTION_WINDOW)
        .max_send_buffer_size(STREAM_WINDOW as usize)
        .data_frame_budget(SMALL_FRAME_BUDGET)
        .max_header_list_size(MAX_HEADER_BYTES)
        .max_concurrent_streams(MAX_STREAMS)
        // A client may cancel all its calls at once.
        .max_pending_accept_reset_streams(MAX_STREAMS as usize)
        .handshake(client)
        .await?;

    let pings = upstream.ping_pong().filter(|_| handling == Handling::ToProxy);
    let _pinging = pings
        .map(|pings| AbortOnDropHandle::new(tokio::spawn(keep_pinging(pings, shared.clone()))));
    let mut upstream = pin!(upstream);
    let (mut server_closed, mut going_away) = (false, false);
    let served = poll_fn(|cx| {
        server_closed = server_closed || upstream.as_mut().poll(cx).is_ready();
        // The server's GOAWAY is passed on, so that the client connects anew.
        if !going_away && (server_closed || matches!(requests.poll_ready(cx), Poll::Ready(Err(_))))
        {
            going_away = true;
            downstream.graceful_shutdown();
        }
        accept_streams(cx, &mut downstream, &requests, shared)
    });
    served.await?;

    drop((downstream, requests));
    if !server_closed {
        let _ = timeout(CLOSE_TIME_LIMIT, upstream).await;
    }
    Ok(())
}

fn accept_streams(
    cx: &mut std::task::Context<'_>,
    downstream: &mut Connection<impl Stream, Bytes>,
    requests: &SendRequest<Bytes>,
    shared: &Arc<Shared>,
) -> Poll<Result<(), h2::Error>> {
    while let Some((request, respond)) =
        std::task::ready!(downstream.poll_accept(cx)).transpose()?
    {
        stream::start(request, respond, requests.clone(), shared);
    }
    Poll::Ready(Ok(()))
}

async fn keep_pinging(mut pings: PingPong, shared: Arc<Shared>) {
    loop {
        tokio::time::sleep(PING_INTERVAL).await;
        match timeout(PING_TIME_LIMIT, pings.ping(Ping::opaque())).await {
            Ok(Ok(_)) => {}
            Ok(Err(_closed)) => return,
            Err(_) => return shared.server_lost.notify_one(),
        }
    }
}

async fn linger(stream: &mut impl Stream) -> io::Result<u64> {
    stream.shutdown().await?;
    tokio::io::copy(stream, &mut tokio::io::sink()).await
}

#[cfg(test)]
mod tests {
    use tokio::io::duplex;

    use super::*;
    use crate::{observe::Observer, relay::relay};

    /// Whether a quiet connection is still up after an hour.
    async fn lasts(handling: Handling, server_answers: bool) -> bool {
        let ((app, mut client), (mut server, far)) = (duplex(4096), duplex(4096));
        let (_requests, app) = h2::client::handshake(app).await.unwrap();
        tokio::spawn(app);
        tokio::spawn(async move {
            let mut far: Connection<_, Bytes> = h2::server::handshake(far).await.unwrap();
            if server_answers {
                far.accept().await;
            }
            std::future::pending::<()>().await;
        });
        let link = Observer::new(None).opened(Default::default());
        timeout(Duration::from_secs(3600), relay(&mut client, &mut server, link, handling))
            .await
            .is_err()
    }

    #[tokio::test(start_paused = true)]
    async fn a_far_proxy_that_falls_silent_ends_the_connection_and_an_app_is_never_pinged() {
        assert!(lasts(Handling::ToProxy, true).await);
        assert!(!lasts(Handling::ToProxy, false).await);
        assert!(lasts(Handling::ToApp, false).await);
    }
}
