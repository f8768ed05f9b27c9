//! Moves one connection's bytes between its client and its server.
//!
//! HTTP/2 is relayed stream by stream. All else goes through unchanged, with [`http1`] looking on.

mod detect;
mod http1;
mod http2;
mod pipe;
mod replay;

use std::{future::poll_fn, io, task::Poll};

use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::TcpStream,
};

use self::{
    detect::Opening,
    pipe::{Event, Fault, Pipe},
};
use crate::observe::Link;

pub(crate) trait Stream: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> Stream for T {}

/// Returns when both sides have closed. After an error the caller must [`reset`] them.
pub(crate) async fn relay(
    client: &mut impl Stream,
    server: &mut impl Stream,
    link: Link,
) -> io::Result<()> {
    let opening = detect::opening(client, server).await?;
    if opening.is_http2() {
        // Boxed, so that other connections do not carry its size.
        Box::pin(http2::relay(client, server, opening, link)).await
    } else {
        relay_bytes(client, server, opening, &link).await
    }
}

/// Closes with a reset, so that the app does not take a cut stream for a whole one.
pub(crate) fn reset(stream: TcpStream) {
    let _ = stream.set_zero_linger();
}

async fn relay_bytes(
    client: &mut impl Stream,
    server: &mut impl Stream,
    opening: Opening,
    link: &Link,
) -> io::Result<()> {
    let mut onlooker = http1::Onlooker::new(link);
    onlooker.of_client(Event::Sent(&opening.from_client));
    onlooker.of_server(Event::Sent(&opening.from_server));
    let (mut up, mut down) = (Pipe::new(opening.from_client), Pipe::new(opening.from_server));
    let mut up_first = false;
    poll_fn(|cx| {
        // In turns, or a busy direction would use up the task's budget each time.
        up_first = !up_first;
        for is_up in [up_first, !up_first] {
            if is_up {
                up.drive(cx, client, server, |event| onlooker.of_client(event));
            } else {
                down.drive(cx, server, client, |event| onlooker.of_server(event));
            }
        }
        // A side that refuses writes may have answered first, so its bytes are still read out.
        match (up.outcome(), down.outcome()) {
            (Some(Err(Fault::Read(kind))), _) | (_, Some(Err(Fault::Read(kind)))) => {
                Poll::Ready(Err(kind.into()))
            }
            (Some(up), Some(down)) => Poll::Ready(
                up.and(down).map_err(|(Fault::Read(kind) | Fault::Write(kind))| kind.into()),
            ),
            _ => Poll::Pending,
        }
    })
    .await
}
