//! A mutual TLS connection between two proxies.
//!
//! It carries the app's connections one after another, whatever their protocol, so that a new
//! connection seldom costs a handshake. [`wire`] has the format.

mod pool;
mod session;
mod wire;

use std::{
    io,
    net::IpAddr,
    sync::Arc,
    time::{Duration, SystemTime},
};

use borough_config::ports;
use borough_pki::{
    Peer, Side, Verified,
    tls::{self, ClientCertificate, Expected, Handshake, Keyring},
};

use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
    time::timeout,
};
use tokio_rustls::{TlsAcceptor, TlsConnector, TlsStream};

use self::session::Session;
pub(crate) use self::{
    pool::Pool,
    wire::{Open, Verdict},
};

use crate::admission::Admission;

/// A burst of connections queues behind this many handshakes, which the far end makes room for.
pub(crate) const MAX_DIALS_PER_POD: usize = 16;
const HANDSHAKE_TIME_LIMIT: Duration = Duration::from_secs(5);
const VERDICT_TIME_LIMIT: Duration = Duration::from_secs(5);
/// Longer than a caller keeps an idle tunnel, so that the caller is the one to close it.
const IDLE_LIMIT: Duration = Duration::from_secs(60);

pub(crate) struct Tunnel {
    /// The connection that is being carried.
    pub(crate) session: Session<TlsStream<TcpStream>>,
    far_end: Arc<Verified>,
}

#[derive(Clone)]
pub(crate) struct Acceptor {
    keyring: Arc<Keyring>,
    tls: TlsAcceptor,
}

/// A tunnel to `expected` whose far end has connected to its app.
pub(crate) async fn open(
    keyring: &Arc<Keyring>,
    pool: &Pool,
    address: IpAddr,
    expected: Expected,
    open: &Open,
) -> io::Result<Box<Tunnel>> {
    // An idle tunnel may have died unseen. No data has been sent yet, so a new one can take over.
    let mut reused = None;
    if let Some(mut tunnel) = pool.take(&expected) {
        if tunnel.is_still_trusted(keyring)
            && let Ok(verdict) = tunnel.ask(open).await
        {
            reused = Some((tunnel, verdict));
        } else {
            pool.forget(&expected);
        }
    }
    let (tunnel, verdict) = match reused {
        Some(answered) => answered,
        None => {
            let dial = async {
                let mut tunnel =
                    timeout(HANDSHAKE_TIME_LIMIT, Tunnel::dial(keyring, address, expected.clone()))
                        .await??;
                // The handshake counts in whole seconds, and so passes in the one after an expiry.
                if !tunnel.is_still_trusted(keyring) {
                    return Err(io::Error::other("the far end's certificate has expired"));
                }
                let verdict = tunnel.ask(open).await?;
                Ok((tunnel, verdict))
            };
            pool.in_turn(&expected, dial).await?
        }
    };
    if verdict == Verdict::Accepted {
        return Ok(tunnel);
    }
    pool.put(tunnel);
    Err(verdict.to_error(open.port))
}

impl Acceptor {
    pub(crate) fn new(keyring: &Arc<Keyring>) -> Self {
        Self {
            keyring: keyring.clone(),
            tls: keyring.server_config(ClientCertificate::Required, tls::TUNNEL).into(),
        }
    }

    pub(crate) async fn accept(self, stream: TcpStream) -> io::Result<Box<Tunnel>> {
        let handshake = self.keyring.begin_handshake(SystemTime::now());
        Tunnel::new(
            timeout(HANDSHAKE_TIME_LIMIT, self.tls.accept(stream)).await??.into(),
            handshake,
            Side::Client,
        )
    }
}

impl Tunnel {
    pub(crate) fn peer(&self) -> &Peer {
        &self.far_end.peer
    }

    pub(crate) fn admission(&self, called_port: Option<u16>) -> Admission {
        Admission { far_end: self.far_end.clone(), called_port }
    }

    /// The caller's next wish, or `None` when the tunnel should close.
    pub(crate) async fn next_open(&mut self, keyring: &Keyring) -> io::Result<Option<Open>> {
        let Ok(open) = timeout(IDLE_LIMIT, Open::read(&mut self.session.tunnel)).await else {
            return Ok(None);
        };
        Ok(open?.filter(|_| self.is_still_trusted(keyring)))
    }

    pub(crate) async fn answer(&mut self, verdict: Verdict) -> io::Result<()> {
        self.session.restart();
        self.send(&verdict.encode()).await
    }

    /// Tells the caller that the app has taken the connection's last byte.
    pub(crate) async fn say_done(&mut self) -> io::Result<()> {
        self.send(&[wire::DONE]).await
    }

    /// Until then the far end would not hear an open, however long its app takes to read.
    pub(crate) async fn await_done(&mut self) -> io::Result<()> {
        match self.session.tunnel.read_u8().await? {
            wire::DONE => Ok(()),
            _ => Err(io::ErrorKind::InvalidData.into()),
        }
    }

    async fn dial(
        keyring: &Arc<Keyring>,
        address: IpAddr,
        expected: Expected,
    ) -> io::Result<Box<Self>> {
        let stream = TcpStream::connect((address, ports::TUNNEL)).await?;

        let handshake = keyring.begin_handshake(SystemTime::now());
        let connector = TlsConnector::from(keyring.client_config(expected, tls::TUNNEL));
        Self::new(
            connector.connect(tls::unused_server_name(), stream).await?.into(),
            handshake,
            Side::Server,
        )
    }

    fn new(
        stream: TlsStream<TcpStream>,
        handshake: Handshake<'_>,
        side: Side,
    ) -> io::Result<Box<Self>> {
        let (socket, state) = stream.get_ref();
        crate::relay::tune_for_network(socket)?;
        let far_end =
            handshake.verified(state, side).filter(|_| state.alpn_protocol() == Some(tls::TUNNEL));
        let far_end = far_end
            .ok_or_else(|| io::Error::other("the peer does not speak Borough's tunnel protocol"))?;
        Ok(Box::new(Self { session: Session::new(stream), far_end: Arc::new(far_end) }))
    }

    async fn ask(&mut self, open: &Open) -> io::Result<Verdict> {
        self.session.restart();
        self.send(&open.encode()).await?;
        timeout(VERDICT_TIME_LIMIT, Verdict::read(&mut self.session.tunnel)).await?
    }

    async fn send(&mut self, message: &[u8]) -> io::Result<()> {
        self.session.tunnel.write_all(message).await?;
        self.session.tunnel.flush().await
    }

    /// A new connection needs a certificate that is good now, though an open one outlives it.
    fn is_still_trusted(&self, keyring: &Keyring) -> bool {
        self.far_end.would_pass(&keyring.trust.load(), SystemTime::now()).is_ok()
    }
}
