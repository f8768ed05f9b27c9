//! Copies the body of an HTTP/2 stream, under the flow control of both sides.

use std::{
    future::poll_fn,
    task::{Context, Poll},
};

use bytes::{Bytes, BytesMut};
use h2::{RecvStream, SendStream};
use http::HeaderMap;

/// Which end of a copy gave out.
pub(super) enum Cut {
    Source(h2::Error),
    Destination,
}

/// The source gets window back only for bytes that the destination has taken.
pub(super) async fn copy(
    mut from: RecvStream,
    to: &mut SendStream<Bytes>,
    see_trailers: impl FnOnce(&HeaderMap),
) -> Result<(), Cut> {
    let mut backlog = BytesMut::new();
    loop {
        let mut data = backlog.split().freeze();
        if data.is_empty() {
            match unless_reset(to, |cx| from.poll_data(cx)).await? {
                Some(next) => data = next.map_err(Cut::Source)?,
                None => break,
            }
        }
        while !data.is_empty() {
            to.reserve_capacity(data.len());
            poll_fn(|cx| poll_room(cx, to, &mut from, &mut backlog)).await?;
            let part = data.split_to(data.len().min(to.capacity()));
            let (length, last) =
                (part.len(), data.is_empty() && backlog.is_empty() && from.is_end_stream());
            to.send_data(part, last).or(Err(Cut::Destination))?;
            from.flow_control().release_capacity(length).map_err(Cut::Source)?;
            if last {
                return Ok(());
            }
        }
    }
    let sent = match unless_reset(to, |cx| from.poll_trailers(cx)).await?.map_err(Cut::Source)? {
        Some(trailers) => {
            see_trailers(&trailers);
            to.send_trailers(trailers)
        }
        None => to.send_data(Bytes::new(), true),
    };
    sent.or(Err(Cut::Destination))
}

/// While the destination is full, frames are gathered into `backlog`, which the window bounds. Left
/// with h2, a window of small frames costs many times its size, and h2 fails the connection.
fn poll_room(
    cx: &mut Context<'_>,
    to: &mut SendStream<Bytes>,
    from: &mut RecvStream,
    backlog: &mut BytesMut,
) -> Poll<Result<(), Cut>> {
    while to.capacity() == 0 {
        match to.poll_capacity(cx) {
            Poll::Ready(Some(Ok(_))) => {}
            Poll::Ready(_) => return Poll::Ready(Err(Cut::Destination)),
            Poll::Pending => {
                while let Poll::Ready(Some(data)) = from.poll_data(cx) {
                    backlog.extend_from_slice(&data.map_err(Cut::Source)?);
                }
                return Poll::Pending;
            }
        }
    }
    Poll::Ready(Ok(()))
}

async fn unless_reset<T>(
    to: &mut SendStream<Bytes>,
    mut poll: impl FnMut(&mut Context<'_>) -> Poll<T>,
) -> Result<T, Cut> {
    poll_fn(|cx| match poll(cx) {
        Poll::Ready(value) => Poll::Ready(Ok(value)),
        Poll::Pending => to.poll_reset(cx).map(|_| Err(Cut::Destination)),
    })
    .await
}
