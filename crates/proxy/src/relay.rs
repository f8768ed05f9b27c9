//! Moves one connection's bytes between its client and a server.
//!
//! HTTP/2 is relayed stream by stream. All else goes through unchanged, with [`http1`] deciding when.

mod bytes;
mod detect;
mod http1;
mod http2;
mod pipe;
mod replay;
mod server;

use std::{io, pin::Pin, time::Duration};

use borough_config::policy::Traffic;
use socket2::{SockRef, TcpKeepalive};
use tokio::{
    io::{AsyncRead, AsyncWrite, AsyncWriteExt},
    net::TcpStream,
    time::timeout,
};

use self::detect::Opening;
#[cfg(feature = "fuzz")]
pub(crate) use self::http1::fuzz;
pub(crate) use self::{
    replay::Replay,
    server::{Handling, Meter, Server, Wire},
};
use crate::outbound::Dialer;

pub(crate) trait Stream: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> Stream for T {}

/// Finds a peer that vanished under a quiet connection.
const KEEPALIVE: TcpKeepalive =
    TcpKeepalive::new().with_time(Duration::from_secs(30)).with_interval(Duration::from_secs(10));
/// Of an HTTP connection with no request. Longer than clients keep theirs, so that they close first.
pub(crate) const IDLE_LIMIT: Duration = Duration::from_secs(3600);
const CLOSE_TIME_LIMIT: Duration = Duration::from_secs(2);
/// How long a caller that is shut out may stay, to be told so in its own protocol.
const REFUSAL_TIME_LIMIT: Duration = Duration::from_secs(5);

/// Returns when both sides have closed. After an error the caller must [`reset`] the client.
/// With a `dialer`, requests may go to other servers too.
///
/// Each stage is boxed, so that an open connection has the size of its last stage alone.
pub(crate) fn relay<'a>(
    client: &'a mut dyn Stream,
    server: Server,
    dialer: Option<&'a Dialer>,
) -> impl Future<Output = io::Result<()>> + Send {
    let limit = server.meter.is_shut().then_some(REFUSAL_TIME_LIMIT);
    let choosing = Box::pin(choose(client, server, dialer));
    async move {
        let carrying = async { choosing.await?.await };
        match limit {
            Some(limit) => Box::pin(timeout(limit, carrying)).await?,
            None => carrying.await,
        }
    }
}

type Carrying<'a> = Pin<Box<dyn Future<Output = io::Result<()>> + Send + 'a>>;

async fn choose<'a>(
    mut client: &'a mut dyn Stream,
    mut server: Server,
    dialer: Option<&'a Dialer>,
) -> io::Result<Carrying<'a>> {
    if server.handling == Handling::Opaque {
        return bytes::relay(client, server, Opening::default(), None);
    }
    let mut stream = server.wire.stream();
    let opening = tokio::select! {
        opening = detect::opening(&mut client, &mut stream) => opening?,
        error = server::withdrawal(&mut server.admitted) => return Err(error),
        () = silence(&server.meter) => return Err(io::ErrorKind::PermissionDenied.into()),
    };
    if opening.is_http2() {
        Ok(Box::pin(http2::relay(client, server, opening, dialer)))
    } else {
        bytes::relay(client, server, opening, dialer)
    }
}

/// Ends the wait for a caller that is shut out and says nothing, as one does whose server speaks first.
async fn silence(meter: &Meter) {
    if !meter.is_shut() {
        return std::future::pending().await;
    }
    tokio::time::sleep(REFUSAL_TIME_LIMIT / 5).await;
    meter.refuses_connection(Traffic::Any, &mut None);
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

/// Closing with bytes unread would reset the connection, and could cost the last response.
async fn linger(stream: &mut (impl Stream + ?Sized)) -> io::Result<u64> {
    let drain = async {
        stream.shutdown().await?;
        tokio::io::copy(stream, &mut tokio::io::sink()).await
    };
    timeout(CLOSE_TIME_LIMIT, drain).await?
}
