//! A mutual TLS connection between two proxies.
//!
//! It carries up to 256 of the app's connections at once, whatever their protocol, each as a
//! [`Session`]. So a new connection seldom costs a handshake, and many small messages leave in one
//! write. [`wire`] has the format, [`mux`] the rules, and [`driver`] the task that moves the bytes.
//!
//! Tunnels also join a proxy to its gateway, and a gateway to a peer's. A tunnel between two pods then
//! runs over a session of each of those, as [`via_gateway`] describes.

mod driver;
#[cfg(feature = "fuzz")]
pub(crate) mod fuzz;
mod handshake;
mod keepalive;
mod mux;
mod outbox;
mod outgoing;
mod pool;
mod session;
mod spread;
mod stream;
mod via_gateway;
mod window;
mod wire;

use std::{
    io,
    net::IpAddr,
    sync::Arc,
    time::{Duration, SystemTime},
};

use borough_api::v1::OwnGateway;
use borough_config::ports;
use borough_pki::{
    PeerIdentity, Verified,
    tls::{self, ClientCertificate, Expected, Keyring},
};
use parking_lot::Mutex;
use rustls::ServerConfig;
use tokio::{net::TcpStream, time::timeout};
use tokio_util::sync::CancellationToken;

pub(crate) use self::{
    driver::ConnectionDriver,
    handshake::{Secured, Socket, tune},
    mux::Resources,
    pool::{Detour, Detouring, Pool},
    session::Session,
    wire::{Open, OpenReply},
};
use self::{
    mux::{Mux, Numbering},
    stream::TlsStream,
    wire::Version,
};
use crate::admission::Admission;

/// A handshake can hold a message of 64 KiB, and the state of TLS.
pub(crate) const HANDSHAKE_BYTES: usize = 80 * 1024;
const HANDSHAKE_TIME_LIMIT: Duration = Duration::from_secs(5);
const CALLER_IDLE_LIMIT: Duration = Duration::from_secs(20);
/// Longer than the caller's limit, so that a tunnel is never closed while the caller opens a session.
pub(crate) const SERVER_IDLE_LIMIT: Duration = Duration::from_secs(60);

pub(crate) struct Tunnel {
    mux: Mutex<Mux>,
    /// Locked after the mux. `None` once its driver has gone.
    stream: Mutex<Option<TlsStream>>,
    far_end: Arc<Verified>,
    version: Version,
    /// The mux's own, so that reading it takes no lock on the mux.
    draining: Option<CancellationToken>,
}

/// The way to a pod's proxy.
#[derive(Clone, Copy)]
pub(crate) enum Path<'a> {
    Direct(IpAddr),
    Gateway(&'a OwnGateway),
}

#[derive(Clone)]
pub(crate) struct Acceptor {
    keyring: Arc<Keyring>,
    tls: Arc<ServerConfig>,
    resources: Resources,
}

/// Opens a session with the pod `expected`. Returns once that pod's proxy has connected to its app.
pub(crate) async fn open(
    keyring: &Arc<Keyring>,
    pool: &Pool,
    path: Path<'_>,
    expected: Expected,
    open: &Open,
) -> io::Result<Session> {
    let ask = async |session: Session| match session.accepted(open.port).await {
        Ok(reply) => Ok(reply.map(|()| session)),
        Err(error) => {
            pool.give_up(&expected, &session.tunnel);
            Err(error)
        }
    };
    // A tunnel may have died unseen. No data has been sent yet, so a new one can take over.
    if let Some(session) = pool.open(&expected, keyring, open)
        && let Ok(answered) = ask(session).await
    {
        return answered;
    }
    let dial = async {
        match pool.open(&expected, keyring, open) {
            Some(on_a_tunnel_dialled_meanwhile) => Ok(on_a_tunnel_dialled_meanwhile),
            None => dial(keyring, pool, path, &expected, open).await,
        }
    };
    // Boxed, so that a connection which finds a tunnel does not carry a handshake's size.
    ask(Box::pin(pool.in_turn(&expected, dial)).await?).await?
}

async fn dial(
    keyring: &Arc<Keyring>,
    pool: &Pool,
    path: Path<'_>,
    expected: &Expected,
    open: &Open,
) -> io::Result<Session> {
    let secured = shake_hands(keyring, pool, path, expected, open.port).await?;
    let driver = secured.into_tunnel(pool.resources.clone())?;
    let tunnel = driver.tunnel.clone();
    // The handshake compares whole seconds, so it accepts a certificate for up to a second too long.
    let session = tunnel.open(open).filter(|_| tunnel.is_still_trusted(keyring));
    let session =
        session.ok_or_else(|| io::Error::other("the far end's certificate has expired"))?;
    pool.add(expected.clone(), tunnel.clone());
    tokio::spawn(async move {
        // Sessions go only from the end that dialled to the end that accepted.
        let refuse = |session: Session, _| session.answer(OpenReply::Retired);
        let ended = tokio::select! {
            biased;
            ended = driver.run(CALLER_IDLE_LIMIT, refuse) => ended,
            never = via_gateway::drain_with_path(&tunnel), if tunnel.draining.is_some() => never,
        };
        if let Err(error) = ended {
            tracing::debug!(server = %tunnel.peer().id, %error, "a tunnel failed");
        }
    });
    Ok(session)
}

async fn shake_hands(
    keyring: &Arc<Keyring>,
    pool: &Pool,
    path: Path<'_>,
    expected: &Expected,
    port: u16,
) -> io::Result<Secured> {
    match path {
        Path::Direct(address) => {
            let connect = async {
                let socket = pool.connect(expected, (address, ports::TUNNEL).into()).await?;
                Secured::connect_to_pod(keyring, socket, expected).await
            };
            timeout(HANDSHAKE_TIME_LIMIT, connect).await?
        }
        Path::Gateway(gateway) => {
            Box::pin(via_gateway::connect(keyring, pool, gateway, expected, port)).await
        }
    }
}

/// Shows a pod the present certificate, in a tunnel that carries nothing and soon closes. A gateway lets
/// that through only towards a `port` that is exported.
pub(crate) async fn show_certificate(
    keyring: &Arc<Keyring>,
    pool: &Pool,
    path: Path<'_>,
    expected: &Expected,
    port: u16,
) -> io::Result<()> {
    /// The pod needs a moment to read all of the handshake.
    const LINGER: Duration = Duration::from_secs(1);
    let secured = shake_hands(keyring, pool, path, expected, port).await?;
    secured.into_tunnel(pool.resources.clone())?.run(LINGER, |_, _| ()).await
}

impl Acceptor {
    pub(crate) fn new(keyring: &Arc<Keyring>, resources: Resources) -> Self {
        let config = keyring.server_config(ClientCertificate::Required, tls::TUNNEL);
        let mut config = Arc::unwrap_or_clone(config);
        config.alpn_protocols = Version::alpn_protocols();
        Self { keyring: keyring.clone(), tls: Arc::new(config), resources }
    }

    pub(crate) async fn accept(self, socket: TcpStream) -> io::Result<Box<ConnectionDriver>> {
        let accept = Secured::accept(&self.keyring, Socket::of(socket)?, Vec::new(), self.tls);
        timeout(HANDSHAKE_TIME_LIMIT, accept).await??.into_tunnel(self.resources)
    }
}

impl Tunnel {
    pub(crate) fn peer(&self) -> &PeerIdentity {
        &self.far_end.peer
    }

    /// Whether the far proxy sends and understands the notice that an app has closed an idle HTTP/1
    /// connection. One that speaks version 2 would pass that notice on to its app.
    pub(crate) fn handles_idle_close(&self) -> bool {
        self.version != Version::V2
    }

    pub(crate) fn admission(&self, called_port: Option<u16>) -> Admission {
        Admission { far_end: self.far_end.clone(), called_port }
    }

    /// A new connection needs a certificate that is good now, though an open one outlives it.
    pub(crate) fn is_still_trusted(&self, keyring: &Keyring) -> bool {
        self.far_end.would_pass(&keyring.trust.load(), SystemTime::now()).is_ok()
    }

    /// Set if the tunnel leads to a gateway or through one. It fires when that path is about to close,
    /// or has stalled.
    pub(crate) fn draining(&self) -> Option<&CancellationToken> {
        self.draining.as_ref()
    }

    pub(crate) fn is_draining(&self) -> bool {
        self.draining().is_some_and(CancellationToken::is_cancelled)
    }

    fn open(self: &Arc<Self>, open: &Open) -> Option<Session> {
        let id = self.mux.lock().open(open, self.peer().pod_uid.as_ref())?;
        Some(Session { tunnel: self.clone(), id })
    }
}

/// What a gateway needs of its tunnels.
impl Tunnel {
    pub(crate) fn far_end(&self) -> &Verified {
        &self.far_end
    }

    /// `None` if there is no room. The session's first bytes have to name its target.
    pub(crate) fn open_stream(self: &Arc<Self>) -> Option<Session> {
        self.open(&Open::TO_GATEWAY)
    }

    /// Ends once the far end has sent a frame, which shows that it has accepted this one.
    pub(crate) async fn greeted(&self) {
        let greeted = self.mux.lock().greeted();
        if let Some(greeted) = greeted {
            greeted.cancelled().await;
        }
    }

    pub(crate) fn ping(&self) {
        self.mux.lock().ping();
    }

    /// Asks the far end, and every caller whose stream passes here, to take another path.
    pub(crate) fn go_away(&self) {
        self.mux.lock().go_away();
    }

    /// It takes no more sessions, and closes after the last.
    pub(crate) fn retire(&self) {
        self.mux.lock().retire();
    }

    pub(crate) fn usage(&self) -> Usage {
        let mux = self.mux.lock();
        let room = [Numbering::Even, Numbering::Odd].map(|half| mux.free_numbers(half).count());
        Usage {
            is_open: mux.is_open(),
            moves_bulk: mux.moves_bulk(),
            room: room[0].min(room[1]),
            round_trip: mux.round_trip(),
            far_workers: mux.far_workers(),
        }
    }
}

/// How busy a link is.
pub(crate) struct Usage {
    pub(crate) is_open: bool,
    pub(crate) moves_bulk: bool,
    /// How many more sessions each end can open, at least.
    pub(crate) room: usize,
    pub(crate) round_trip: Option<Duration>,
    pub(crate) far_workers: usize,
}
