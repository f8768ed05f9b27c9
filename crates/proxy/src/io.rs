//! Byte streams, and the buffers and timers that carry them.

pub(crate) mod alarm;
pub(crate) mod buffers;
mod pipe;
mod replay;

use std::{io, time::Duration};

use socket2::{SockRef, TcpKeepalive};
use tokio::{
    io::{AsyncRead, AsyncWrite, AsyncWriteExt},
    net::TcpStream,
    time::timeout,
};

pub(crate) use self::{pipe::Pipe, replay::Replay};

/// How long the other side gets to close its half, after the proxy has closed its own.
pub(crate) const CLOSE_TIME_LIMIT: Duration = Duration::from_secs(2);
/// The proxy closes an HTTP connection that has had no request for this long, and any quiet one that
/// its server has closed. Clients keep theirs for less, so they close first.
pub(crate) const IDLE_LIMIT: Duration = Duration::from_secs(3600);
/// Keepalives find a peer that vanished under a quiet connection.
const KEEPALIVE: TcpKeepalive =
    TcpKeepalive::new().with_time(Duration::from_secs(30)).with_interval(Duration::from_secs(10));

pub(crate) trait Stream: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> Stream for T {}

/// Sets the options of a socket to another pod.
pub(crate) fn tune_for_network(stream: &TcpStream) -> io::Result<()> {
    stream.set_nodelay(true)?;
    SockRef::from(stream).set_tcp_keepalive(&KEEPALIVE)
}

/// Closes with a reset, so that the app does not take a cut stream for a whole one.
pub(crate) fn reset(stream: TcpStream) {
    let _ = stream.set_zero_linger();
}

/// Closes the sending half, and reads until the other side closes too. Closing a socket that has
/// unread bytes would reset the connection, which could cost the other side its last response.
pub(crate) async fn linger(stream: &mut (impl Stream + ?Sized)) -> io::Result<()> {
    let drain = async {
        stream.shutdown().await?;
        loop {
            let mut unwanted = Pipe::default();
            std::future::poll_fn(|cx| unwanted.poll_fill(cx, stream)).await;
            if let Some(end) = unwanted.source_end() {
                return Ok(end?);
            }
        }
    };
    timeout(CLOSE_TIME_LIMIT, drain).await?
}
