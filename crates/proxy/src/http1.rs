//! Serves an HTTP/1 connection: it waits for a request, takes that through the pipeline, and waits again.
//!
//! Bytes go on as they came, unless a head has been edited. A head is held until it is whole and sound,
//! and a pipelined request until the one before it is answered. What turns out not to be HTTP is handed
//! back, to be carried as plain TCP.

mod body;
mod client_id;
mod connection;
mod edit;
mod exchange;
#[cfg(feature = "fuzz")]
pub(crate) mod fuzz;
mod head;
mod idle;
mod request;
mod response;

use std::io;

use tokio::{io::AsyncWriteExt, time::timeout};

use self::connection::Next;
#[cfg(test)]
pub(crate) use self::head::MAX_HEAD;
pub(crate) use self::{
    connection::Connection, request::starts_with_request_line, response::UNPROCESSED,
};
use crate::{
    client_id::Watch,
    io::{CLOSE_TIME_LIMIT, Pipe, linger},
    pipeline,
    tcp::Opaque,
};

/// How a connection's time as HTTP/1 has ended.
pub(crate) enum Served {
    Closed,
    /// What follows is another protocol.
    Opaque(Box<Opaque>),
    /// The client sent something that is not a request, and there is no server to take it.
    Stray,
}

/// After an error the caller must reset the client's connection.
pub(crate) async fn serve(mut connection: Box<Connection<'_>>) -> io::Result<Served> {
    loop {
        let next = match idle::next_request(&mut connection).await {
            // Boxed, so that an idle connection does not keep the memory of a request.
            Ok(head) => Box::pin(exchange::run(&mut connection, head)).await,
            Err(next) => Some(next),
        };
        if let Some(next) = next {
            return Box::pin(end(connection, next)).await;
        }
    }
}

async fn end(mut connection: Box<Connection<'_>>, next: Next) -> io::Result<Served> {
    match next {
        Next::Reset(kind) => return Err(kind.into()),
        Next::Opaque { websocket } => return Ok(hand_over(*connection, websocket)),
        Next::Close => close(*connection).await,
        Next::ClientDone => {
            // The client has no more to send, so its socket can be dropped with no wait for its end.
            if !connection.keep_upstream() || !connection.to_server.held().is_empty() {
                close(*connection).await;
            }
        }
        Next::CloseUnprocessed => {
            if connection.client_resends() {
                write_last(&mut connection, UNPROCESSED).await?;
            }
            close(*connection).await;
        }
        Next::Refuse(reply) => {
            let of_upstream = connection.upstream.as_ref().map(|upstream| upstream.meters.clone());
            if let Some(meters) = of_upstream.or_else(|| connection.handler.unconnected()) {
                pipeline::count_unread_head(meters, reply);
            }
            answer(*connection, &response::encode(&reply.response(), true, true)).await?;
        }
        Next::Reply(bytes) => answer(*connection, &bytes).await?,
    }
    Ok(Served::Closed)
}

fn hand_over(connection: Connection<'_>, websocket: Option<Box<str>>) -> Served {
    let is_inbound = connection.handler.origin.is_inbound();
    let watch = is_inbound.then(|| watch_the_rest(&connection));
    let Connection { upstream, mut to_server, to_client, is_http, .. } = connection;
    to_server.stop_recording();
    match upstream {
        Some(upstream) => Served::Opaque(Box::new(Opaque {
            upstream,
            to_server,
            to_client,
            websocket,
            is_upgraded: is_http,
            watch,
        })),
        None if to_server.held().is_empty() => Served::Closed,
        None => Served::Stray,
    }
}

/// The server may go on reading HTTP where the proxy stops.
fn watch_the_rest(connection: &Connection<'_>) -> Box<Watch> {
    let Connection { handler, to_server, is_http, has_switched, .. } = connection;
    match (is_http, has_switched) {
        (true, true) => Watch::after_switch(&handler.account),
        (true, false) => Watch::within_http(&handler.account),
        (false, _) => {
            let mut watch = Watch::from_start(&handler.account);
            // What has gone on early is less than a line. If it is refused, so are the bytes after it.
            let _ = watch.check(to_server.recorded_and_released());
            watch
        }
    }
}

async fn close(Connection { client, upstream, .. }: Connection<'_>) {
    let closing_upstream = async {
        if let Some(upstream) = upstream {
            upstream.close().await;
        }
    };
    let _ = tokio::join!(linger(client), closing_upstream);
}

/// The upstream is reset, since it may hold part of a request or be at work on one.
async fn answer(mut connection: Connection<'_>, reply: &[u8]) -> io::Result<()> {
    connection.upstream = None;
    write_last(&mut connection, reply).await?;
    let _ = linger(connection.client).await;
    Ok(())
}

/// Writes `bytes` after any interim response that is on its way to the client.
async fn write_last(connection: &mut Connection<'_>, bytes: &[u8]) -> io::Result<()> {
    let Connection { client, to_client, .. } = connection;
    let mut unwritten: Pipe = std::mem::take(to_client);
    let writing = async {
        std::future::poll_fn(|cx| unwritten.poll_drain(cx, client, |_| ())).await?;
        client.write_all(bytes).await
    };
    timeout(CLOSE_TIME_LIMIT, writing).await?
}
