//! Looks into TLS that comes from the node to the port of an HTTPS probe, and that no Policy allows.
//!
//! It is the kubelet's, or it came through a NodePort, and only the request inside shows which. So the proxy
//! ends the TLS itself, and opens its own to the app. The pipeline then lets nothing but the probe through.

use std::{
    io,
    sync::{Arc, OnceLock},
    time::Duration,
};

use borough_pki::tls::probes;
use rustls::{ServerConfig, pki_types::ServerName};
use tokio::{net::TcpStream, time::timeout};
use tokio_rustls::{TlsAcceptor, TlsConnector, client::TlsStream};

use crate::{
    io::Stream,
    relay::{self, Plan},
    upstream::Transport,
};

/// The first byte of a TLS record that holds a handshake message.
const HANDSHAKE_RECORD: u8 = 0x16;
/// A client of TLS speaks at once.
const SILENCE_LIMIT: Duration = Duration::from_secs(5);
/// The kubelet has a time limit of its own, which is usually shorter.
const HANDSHAKE_TIME_LIMIT: Duration = Duration::from_secs(30);
/// The most that rustls buffers for the two connections. It does not tell how much it holds.
const TLS_BYTES: usize = 128 * 1024;

pub(super) async fn begins_with_tls(client: &TcpStream) -> bool {
    let mut first = [0];
    let peeked = timeout(SILENCE_LIMIT, client.peek(&mut first)).await;
    matches!(peeked, Ok(Ok(1))) && first == [HANDSHAKE_RECORD]
}

/// Returns when both sides have closed, as [`relay::relay`] does.
pub(super) async fn relay(client: &mut TcpStream, plan: Plan) -> io::Result<()> {
    let _charge = plan.handler.account.charge(TLS_BYTES);
    let accepting = TlsAcceptor::from(server_config()?).accept(client);
    let mut client = timeout(HANDSHAKE_TIME_LIMIT, accepting).await??;
    relay::relay(&mut client, plan).await
}

/// Like the kubelet, it names no server, as it dials an address.
pub(super) async fn connect(app: TcpStream) -> io::Result<Box<dyn Transport>> {
    let config = probes::client_config().map_err(io::Error::other)?;
    let name = ServerName::from(app.peer_addr()?.ip());
    let connecting = TlsConnector::from(Arc::new(config)).connect(name, app);
    Ok(Box::new(timeout(HANDSHAKE_TIME_LIMIT, connecting).await??))
}

/// It is made at the first probe that needs it, so other proxies never pay for its key.
fn server_config() -> io::Result<Arc<ServerConfig>> {
    static CONFIG: OnceLock<Arc<ServerConfig>> = OnceLock::new();
    if let Some(config) = CONFIG.get() {
        return Ok(config.clone());
    }
    let config = probes::server_config().map_err(io::Error::other)?;
    Ok(CONFIG.get_or_init(|| Arc::new(config)).clone())
}

impl Transport for TlsStream<TcpStream> {
    fn stream(&mut self) -> &mut dyn Stream {
        self
    }
}
