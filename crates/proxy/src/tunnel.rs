//! A mutual TLS connection between two proxies.
//!
//! It carries the app's connections one after another, whatever their protocol, so that a new
//! connection seldom costs a handshake. [`wire`] has the format.

mod pool;
mod session;
mod shared;
mod stream;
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
use rustls::ServerConfig;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
    time::timeout,
};

pub(crate) use self::{
    pool::Pool,
    wire::{Open, Verdict},
};
use self::{session::Session, shared::Shared, stream::TlsStream};
use crate::admission::Admission;

/// A burst of connections queues behind this many handshakes, which the far end makes room for.
pub(crate) const MAX_DIALS_PER_POD: usize = 16;
const HANDSHAKE_TIME_LIMIT: Duration = Duration::from_secs(5);
const VERDICT_TIME_LIMIT: Duration = Duration::from_secs(5);
/// Longer than a caller keeps an idle tunnel, so that the caller is the one to close it.
const IDLE_LIMIT: Duration = Duration::from_secs(60);

pub(crate) struct Tunnel {
    /// The connection that is being carried.
    pub(crate) session: Session<TlsStream>,
    far_end: Arc<Verified>,
}

#[derive(Clone)]
pub(crate) struct Acceptor {
    keyring: Arc<Keyring>,
    tls: Arc<ServerConfig>,
    callers: Arc<Shared<Verified>>,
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
                let mut tunnel = timeout(
                    HANDSHAKE_TIME_LIMIT,
                    Tunnel::dial(keyring, pool, address, expected.clone()),
                )
                .await??;
                // The handshake counts in whole seconds, and so passes in the one after an expiry.
                if !tunnel.is_still_trusted(keyring) {
                    return Err(io::Error::other("the far end's certificate has expired"));
                }
                let verdict = tunnel.ask(open).await?;
                Ok((tunnel, verdict))
            };
            // Boxed, so that a connection which finds a tunnel does not carry a handshake's size.
            Box::pin(pool.in_turn(&expected, dial)).await?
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
            tls: keyring.server_config(ClientCertificate::Required, tls::TUNNEL),
            callers: Arc::default(),
        }
    }

    pub(crate) async fn accept(self, stream: TcpStream) -> io::Result<Box<Tunnel>> {
        crate::relay::tune_for_network(&stream)?;
        let handshake = self.keyring.begin_handshake(SystemTime::now());
        let stream = timeout(HANDSHAKE_TIME_LIMIT, TlsStream::accept(stream, self.tls)).await??;
        Tunnel::new(stream, handshake, Side::Client, &self.callers)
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
        pool: &Pool,
        address: IpAddr,
        expected: Expected,
    ) -> io::Result<Box<Self>> {
        let stream = TcpStream::connect((address, ports::TUNNEL)).await?;
        crate::relay::tune_for_network(&stream)?;
        let handshake = keyring.begin_handshake(SystemTime::now());
        // Each handshake reads the keyring anew, so a configuration does not grow old.
        let config = pool.configs.or_else(
            expected.clone(),
            |_| true,
            || keyring.client_config(expected, tls::TUNNEL),
        );
        Self::new(TlsStream::connect(stream, config).await?, handshake, Side::Server, &pool.servers)
    }

    fn new(
        stream: TlsStream,
        handshake: Handshake<'_>,
        side: Side,
        known: &Shared<Verified>,
    ) -> io::Result<Box<Self>> {
        let state = stream.state();
        let far_end =
            handshake.verified(state, side).filter(|_| state.alpn_protocol() == Some(tls::TUNNEL));
        let far_end = far_end
            .ok_or_else(|| io::Error::other("the peer does not speak Borough's tunnel protocol"))?;
        let new = Arc::new(far_end);
        let far_end = known.or_else(pod_of(&new.peer), |old| old.is_same_as(&new), || new.clone());
        Ok(Box::new(Self { session: Session::new(stream), far_end }))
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

fn pod_of(peer: &Peer) -> Expected {
    Expected { id: peer.id.clone(), pod_uid: peer.pod_uid.clone() }
}
