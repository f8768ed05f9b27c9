//! Relays an HTTP/2 connection stream by stream: to one server, or to a Service's endpoints.

mod backend;
mod backends;
mod body;
mod grpc;
mod stream;

use std::{future::pending, io, pin::pin, sync::Arc};

use bytes::Bytes;
use h2::server::Connection;
use tokio::time::{Instant, interval_at};
use tokio_util::sync::CancellationToken;

use self::{backend::Backend, backends::Backends};
use super::{IDLE_LIMIT, Replay, Server, Stream, detect::Opening, linger};
use crate::outbound::Dialer;

const STREAM_WINDOW: u32 = 64 * 1024;
/// Bounds a connection's memory, and lets 64 streams stall before the others do.
const CONNECTION_WINDOW: u32 = 64 * STREAM_WINDOW;
/// h2 charges each small frame that waits against this. Streams take theirs at once, so it only has
/// to hold one burst.
const SMALL_FRAME_BUDGET: usize = 32 << 20;
const MAX_STREAMS: u32 = 1024;
const MAX_HEADER_BYTES: u32 = 256 * 1024;

pub(super) async fn relay(
    client: &mut dyn Stream,
    server: Server,
    opening: Opening,
    dialer: Option<&Dialer>,
) -> io::Result<()> {
    let backends =
        Backends::new(Backend::start(server, opening.from_server).await?, dialer.cloned());
    let downstream = h2::server::Builder::new()
        .initial_window_size(STREAM_WINDOW)
        .initial_connection_window_size(CONNECTION_WINDOW)
        .max_send_buffer_size(STREAM_WINDOW as usize)
        .data_frame_budget(SMALL_FRAME_BUDGET)
        .max_header_list_size(MAX_HEADER_BYTES)
        .max_concurrent_streams(MAX_STREAMS)
        // A client may cancel all its calls at once.
        .max_pending_accept_reset_streams(MAX_STREAMS as usize)
        .handshake(Replay { first: opening.from_client.into(), stream: &mut *client, link: None });
    serve(downstream.await.map_err(io::Error::other)?, Arc::new(backends)).await?;
    let _ = linger(client).await;
    Ok(())
}

/// A client with one server sees that server's GOAWAY or loss, as it would with no proxy.
async fn serve(
    mut downstream: Connection<impl Stream, Bytes>,
    backends: Arc<Backends>,
) -> io::Result<()> {
    let only = backends.only().map(|backend| &backend.signs);
    let (mut lost, mut closing) =
        (pin!(sign(only.map(|it| &it.lost))), pin!(sign(only.map(|it| &it.closing))));
    let is_shut = backends.only().is_some_and(|backend| backend.meter.is_shut());
    let mut hours = interval_at(Instant::now() + IDLE_LIMIT, IDLE_LIMIT);
    let (mut is_going_away, mut was_used) = (false, false);
    loop {
        let should_go = tokio::select! {
            biased;
            () = &mut lost => return Err(io::ErrorKind::ConnectionReset.into()),
            () = &mut closing, if !is_going_away => true,
            _ = hours.tick() => match std::mem::take(&mut was_used) || Arc::strong_count(&backends) > 1 {
                false if is_going_away => return Err(io::ErrorKind::TimedOut.into()),
                is_in_use => !is_in_use,
            },
            next = downstream.accept() => {
                let Some((request, respond)) = next.transpose().map_err(io::Error::other)? else { return Ok(()) };
                stream::spawn(request, respond, backends.clone());
                was_used = true;
                is_shut
            }
        };
        if should_go && !std::mem::replace(&mut is_going_away, true) {
            downstream.graceful_shutdown();
        }
    }
}

async fn sign(token: Option<&CancellationToken>) {
    match token {
        Some(token) => token.cancelled().await,
        None => pending().await,
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use tokio::{io::duplex, time::timeout};

    use super::*;
    use crate::{
        observe::Link,
        relay::{Handling, relay},
    };

    /// For how many minutes a quiet connection stays up.
    async fn lasts(handling: Handling, server_answers: bool) -> u64 {
        let ((app, mut client), (server, far)) = (duplex(4096), duplex(4096));
        let (_requests, app) = h2::client::handshake(app).await.unwrap();
        tokio::spawn(app);
        tokio::spawn(async move {
            let mut far: Connection<_, Bytes> = h2::server::handshake(far).await.unwrap();
            if server_answers {
                far.accept().await;
            }
            pending::<()>().await;
        });
        let (server, started) =
            (Server::in_memory(server, Link::unobserved(), handling), Instant::now());
        let _ =
            timeout(Duration::from_secs(86_400), relay(&mut client, server, None)).await.unwrap();
        started.elapsed().as_secs() / 60
    }

    #[tokio::test(start_paused = true)]
    async fn a_silent_far_proxy_or_an_idle_hour_ends_the_connection_and_an_app_is_never_pinged() {
        assert_eq!(lasts(Handling::ToProxy, true).await, 60);
        assert_eq!(lasts(Handling::ToProxy, false).await, 0);
        assert_eq!(lasts(Handling::ToApp, false).await, 60);
    }
}
