//! gRPC connections to a plane.

use std::{error::Error, io, sync::Arc, time::Duration};

use borough_config::TrustDomain;
use borough_pki::tls::{self, Expected, Keyring};
use hyper_util::rt::TokioIo;
use tokio::{
    io::{AsyncBufReadExt, AsyncRead, AsyncWrite},
    net::TcpStream,
};
use tokio_rustls::{TlsConnector, rustls};
use tonic::transport::{Channel, Endpoint};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// A plane whose node vanished sends no reset, so only an unanswered ping shows that it is gone.
pub const PING_INTERVAL: Duration = Duration::from_secs(10);

/// A gateway sends this byte to its plane ahead of a peer's TLS, which never starts with it. The
/// connection can then only follow the plane. That gives no right, so the byte needs no proof.
pub const RELAYED: u8 = 0;

/// A stream of bytes to a plane: a socket, or a port-forward.
pub trait Transport: AsyncRead + AsyncWrite + Send + Unpin + 'static {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin + 'static> Transport for T {}

/// A channel that calls `dial` whenever it needs a connection, and talks only to the plane of
/// `trust_domain`.
pub fn to_plane<F, T>(
    keyring: &Arc<Keyring>,
    trust_domain: TrustDomain,
    dial: impl Fn() -> F + Send + 'static,
) -> Channel
where
    F: Future<Output = io::Result<T>> + Send + 'static,
    T: Transport,
{
    with_window(None, keyring, trust_domain, dial)
}

/// Like [`to_plane`]. The plane may send each stream only `window` bytes ahead of its reader, and not
/// the usual 2 MiB.
pub fn with_window<F, T>(
    window: Option<u32>,
    keyring: &Arc<Keyring>,
    trust_domain: TrustDomain,
    dial: impl Fn() -> F + Send + 'static,
) -> Channel
where
    F: Future<Output = io::Result<T>> + Send + 'static,
    T: Transport,
{
    let connector =
        TlsConnector::from(keyring.client_config(Expected::plane(trust_domain), tls::H2));
    // The scheme only keeps tonic from adding TLS of its own.
    Endpoint::from_static("http://plane")
        .origin(http::Uri::from_static("https://plane"))
        .initial_stream_window_size(window)
        .connect_timeout(CONNECT_TIMEOUT)
        .http2_keep_alive_interval(PING_INTERVAL)
        .keep_alive_timeout(PING_INTERVAL)
        .connect_with_connector_lazy(tower::service_fn(move |_| {
            let dialling = dial();
            let connector = connector.clone();
            async move {
                let mut stream =
                    connector.connect(tls::unused_server_name(), dialling.await?).await?;
                // In TLS 1.3 a client is done before its certificate is judged. Were it to write
                // first, a refusal would often show as no more than a broken pipe.
                stream.fill_buf().await?;
                io::Result::Ok(TokioIo::new(stream))
            }
        }))
}

/// Whether a call failed because the plane refused the handshake, as it does a certificate under a
/// root that it does not know.
pub fn is_turned_down(error: &(dyn Error + 'static)) -> bool {
    std::iter::successors(Some(error), |&error| error.source())
        .filter_map(|error| error.downcast_ref::<io::Error>()?.get_ref()?.downcast_ref())
        .any(|error| matches!(error, rustls::Error::AlertReceived(_)))
}

/// Dials `HOST:PORT`.
pub async fn dial_tcp(address: Arc<str>) -> io::Result<TcpStream> {
    let stream = TcpStream::connect(&*address)
        .await
        .map_err(|error| io::Error::new(error.kind(), format!("{address}: {error}")))?;
    stream.set_nodelay(true)?;
    Ok(stream)
}
