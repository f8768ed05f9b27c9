//! Moves one connection's bytes between its client and its server.
//!
//! HTTP/2 is relayed stream by stream. All else goes through unchanged, with [`http1`] looking on.

mod detect;
mod http1;
mod http2;
mod pipe;
mod replay;

use std::{future::poll_fn, io, task::Poll, time::Duration};

use socket2::{SockRef, TcpKeepalive};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::TcpStream,
};

use self::{
    detect::Opening,
    http1::Onlooker,
    pipe::{Event, Fault, Pipe},
};
use crate::observe::Link;

pub(crate) trait Stream: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> Stream for T {}

/// Finds a peer that vanished under a quiet connection.
const KEEPALIVE: TcpKeepalive =
    TcpKeepalive::new().with_time(Duration::from_secs(30)).with_interval(Duration::from_secs(10));
/// A side that refuses writes may have answered first. Its answer has this long to get out.
const LAST_WORDS_LIMIT: Duration = Duration::from_secs(2);

/// Whether to look into a connection, and who its server is.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Handling {
    Opaque,
    ToApp,
    /// Unlike a gRPC server, another proxy does not mind being pinged.
    ToProxy,
}

/// Returns when both sides have closed. After an error the caller must [`reset`] them.
pub(crate) async fn relay(
    client: &mut impl Stream,
    server: &mut impl Stream,
    link: Link,
    handling: Handling,
) -> io::Result<()> {
    if handling == Handling::Opaque {
        return relay_bytes(client, server, Opening::default(), Onlooker::of_bytes(&link)).await;
    }
    let opening = detect::opening(client, server).await?;
    if opening.is_http2() {
        // Boxed, so that other connections do not carry its size.
        Box::pin(http2::relay(client, server, opening, link, handling)).await
    } else {
        relay_bytes(client, server, opening, Onlooker::new(&link)).await
    }
}

/// For a socket to another pod.
pub(crate) fn tune_for_network(stream: &TcpStream) -> io::Result<()> {
    stream.set_nodelay(true)?;
    SockRef::from(stream).set_tcp_keepalive(&KEEPALIVE)
}

/// Closes with a reset, so that the app does not take a cut stream for a whole one.
pub(crate) fn reset(stream: TcpStream) {
    let _ = stream.set_zero_linger();
}

async fn relay_bytes(
    client: &mut impl Stream,
    server: &mut impl Stream,
    opening: Opening,
    mut onlooker: Onlooker<'_>,
) -> io::Result<()> {
    onlooker.of_client(Event::Sent(&opening.from_client));
    onlooker.of_server(Event::Sent(&opening.from_server));
    let (mut up, mut down) = (Pipe::new(opening.from_client), Pipe::new(opening.from_server));
    let (mut up_first, mut last_words) = (false, None);
    poll_fn(|cx| {
        // In turns, or a busy direction would use up the task's budget each time.
        up_first = !up_first;
        for is_up in [up_first, !up_first] {
            if is_up {
                up.drive(cx, client, server, &down, |event| onlooker.of_client(event));
            } else {
                down.drive(cx, server, client, &up, |event| onlooker.of_server(event));
            }
        }
        match (up.outcome(), down.outcome()) {
            (Some(Ok(())), Some(Ok(()))) => Poll::Ready(Ok(())),
            (Some(Err(Fault::Write(kind))), None) | (None, Some(Err(Fault::Write(kind)))) => {
                let limit = last_words
                    .get_or_insert_with(|| Box::pin(tokio::time::sleep(LAST_WORDS_LIMIT)));
                limit.as_mut().poll(cx).map(|()| Err(kind.into()))
            }
            (Some(Err(fault)), _) | (_, Some(Err(fault))) => Poll::Ready(Err(fault.into())),
            _ => Poll::Pending,
        }
    })
    .await
}
