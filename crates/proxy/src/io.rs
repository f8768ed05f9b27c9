//! Byte streams, and the buffers and timers that carry them.

pub(crate) mod alarm;
pub(crate) mod buffers;
mod pipe;
mod replay;
mod when_woken;

use std::{io, os::fd::AsFd, time::Duration};

use socket2::{SockRef, TcpKeepalive};
use tokio::{
    io::{AsyncRead, AsyncWrite, AsyncWriteExt, DuplexStream, Join, Sink},
    net::TcpStream,
    time::timeout,
};

pub(crate) use self::{
    pipe::Pipe,
    replay::Replay,
    when_woken::{WhenWoken, when_woken},
};

/// How long the other side gets to close its half, after the proxy has closed its own.
pub(crate) const CLOSE_TIME_LIMIT: Duration = Duration::from_secs(2);
/// The proxy closes an HTTP connection that has had no request for this long, and any quiet one that
/// its server has closed. Clients keep theirs for less, so they close first.
pub(crate) const IDLE_LIMIT: Duration = Duration::from_secs(3600);
/// Keepalives find a peer that vanished under a quiet connection.
const KEEPALIVE: TcpKeepalive =
    TcpKeepalive::new().with_time(Duration::from_secs(30)).with_interval(Duration::from_secs(10));
/// Linux doubles this. It is room for a few of the loopback device's packets of 64 KiB.
const POD_RECEIVE_BUFFER_BYTES: usize = 128 * 1024;

pub(crate) trait Stream: AsyncRead + AsyncWrite + Send + Unpin {
    /// Gives up the next bytes with their buffer, if it holds many in one of its own. A read would copy them.
    fn take_chunk(&mut self) -> Option<Vec<u8>> {
        None
    }
}

impl Stream for TcpStream {}
impl Stream for DuplexStream {}
impl<R: AsyncRead + Send + Unpin> Stream for Join<R, Sink> {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> Stream for Replay<T> {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> Stream for tokio_rustls::client::TlsStream<T> {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> Stream for tokio_rustls::server::TlsStream<T> {}

/// Sets the options of a socket to another pod.
pub(crate) fn tune_for_network(stream: &TcpStream) -> io::Result<()> {
    stream.set_nodelay(true)?;
    SockRef::from(stream).set_tcp_keepalive(&KEEPALIVE)
}

/// Sets the options of a socket to the pod's own app. The kernel would grow its receive buffer to many
/// megabytes, which gains nothing within a pod, and a few transfers would then fill the proxy's budget.
/// The sockets that a listener accepts inherit its options.
pub(crate) fn tune_for_pod(socket: &impl AsFd) {
    // A sandbox's kernel may lack the option, and the socket then works without it.
    let _ = SockRef::from(socket).set_recv_buffer_size(POD_RECEIVE_BUFFER_BYTES);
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

#[cfg(test)]
mod tests {
    use tokio::{io::AsyncReadExt, net::TcpListener};

    use super::*;

    #[tokio::test]
    async fn a_fast_transfer_from_the_app_does_not_grow_the_kernels_buffer() {
        const BYTES: usize = 32 << 20;
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        tune_for_pod(&listener);
        let mut app = TcpStream::connect(listener.local_addr().unwrap()).await.unwrap();
        let (mut proxy, _) = listener.accept().await.unwrap();
        let sent = vec![0; BYTES];
        let mut received = vec![0; BYTES];
        tokio::try_join!(app.write_all(&sent), proxy.read_exact(&mut received)).unwrap();
        let size = SockRef::from(&proxy).recv_buffer_size().unwrap();
        assert!(size <= 2 * POD_RECEIVE_BUFFER_BYTES, "{size}");
    }
}
