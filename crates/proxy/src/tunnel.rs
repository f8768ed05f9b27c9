//! A mutual TLS connection between two proxies.
//!
//! It carries up to 256 of the app's connections at once, whatever their protocol, each as a
//! [`Session`]. So a new connection seldom costs a handshake, and many small messages leave in one
//! write. [`wire`] has the format, [`switch`] the rules, and [`carrier`] the task that moves the bytes.

mod carrier;
#[cfg(feature = "fuzz")]
pub(crate) mod fuzz;
mod outbox;
mod pool;
mod session;
mod stream;
mod switch;
mod window;
mod wire;

use std::{
    io,
    net::IpAddr,
    sync::Arc,
    time::{Duration, SystemTime},
};

use borough_config::ports;
use borough_pki::{
    PeerIdentity, Side, Verified,
    tls::{self, ClientCertificate, Expected, Handshake, Keyring},
};
use parking_lot::Mutex;
use rustls::ServerConfig;
use tokio::{net::TcpStream, time::timeout};

use self::{carrier::Carrier, stream::TlsStream, switch::Switch};
pub(crate) use self::{
    pool::Pool,
    session::Session,
    switch::Commons,
    wire::{Open, Verdict},
};
use crate::admission::Admission;

const HANDSHAKE_TIME_LIMIT: Duration = Duration::from_secs(5);
const CALLER_IDLE_LIMIT: Duration = Duration::from_secs(20);
/// Longer, so that the caller is the one to close it.
pub(crate) const SERVER_IDLE_LIMIT: Duration = Duration::from_secs(60);

pub(crate) struct Tunnel {
    switch: Mutex<Switch>,
    /// Locked after the switch. `None` once its carrier has gone.
    stream: Mutex<Option<TlsStream>>,
    far_end: Arc<Verified>,
}

#[derive(Clone)]
pub(crate) struct Acceptor {
    keyring: Arc<Keyring>,
    tls: Arc<ServerConfig>,
    commons: Commons,
}

/// A session with `expected`, whose proxy has connected to its app.
pub(crate) async fn open(
    keyring: &Arc<Keyring>,
    pool: &Pool,
    address: IpAddr,
    expected: Expected,
    open: &Open,
) -> io::Result<Session> {
    let ask = async |session: Session| match session.verdict(open.port).await {
        Ok(verdict) => Ok(verdict.map(|()| session)),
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
            None => {
                timeout(HANDSHAKE_TIME_LIMIT, dial(keyring, pool, address, &expected, open)).await?
            }
        }
    };
    // Boxed, so that a connection which finds a tunnel does not carry a handshake's size.
    ask(Box::pin(pool.in_turn(&expected, dial)).await?).await?
}

async fn dial(
    keyring: &Arc<Keyring>,
    pool: &Pool,
    address: IpAddr,
    expected: &Expected,
    open: &Open,
) -> io::Result<Session> {
    let socket = TcpStream::connect((address, ports::TUNNEL)).await?;
    tune(&socket)?;
    let handshake = keyring.begin_handshake(SystemTime::now());
    let config = keyring.client_config(expected.clone(), tls::TUNNEL);
    let stream = TlsStream::connect(socket, config).await?;
    let carrier = Tunnel::over(stream, handshake, Side::Server, pool.commons.clone())?;
    let tunnel = carrier.tunnel.clone();
    // The handshake counts in whole seconds, and so passes in the one after an expiry.
    let session = tunnel.open(open).filter(|_| tunnel.is_still_trusted(keyring));
    let session =
        session.ok_or_else(|| io::Error::other("the far end's certificate has expired"))?;
    tokio::spawn(async move {
        // Only the one who dialled may call.
        let refuse = |session: Session, _| session.answer(Verdict::Retired);
        if let Err(error) = carrier.run(CALLER_IDLE_LIMIT, refuse).await {
            tracing::debug!(%address, %error, "a tunnel failed");
        }
    });
    pool.add(expected.clone(), tunnel);
    Ok(session)
}

impl Acceptor {
    pub(crate) fn new(keyring: &Arc<Keyring>, commons: Commons) -> Self {
        let tls = keyring.server_config(ClientCertificate::Required, tls::TUNNEL);
        Self { keyring: keyring.clone(), tls, commons }
    }

    pub(crate) async fn accept(self, socket: TcpStream) -> io::Result<Box<Carrier>> {
        tune(&socket)?;
        let handshake = self.keyring.begin_handshake(SystemTime::now());
        let stream = timeout(HANDSHAKE_TIME_LIMIT, TlsStream::accept(socket, self.tls)).await??;
        Tunnel::over(stream, handshake, Side::Client, self.commons)
    }
}

impl Tunnel {
    pub(crate) fn peer(&self) -> &PeerIdentity {
        &self.far_end.peer
    }

    pub(crate) fn admission(&self, called_port: Option<u16>) -> Admission {
        Admission { far_end: self.far_end.clone(), called_port }
    }

    /// A new connection needs a certificate that is good now, though an open one outlives it.
    pub(crate) fn is_still_trusted(&self, keyring: &Keyring) -> bool {
        self.far_end.would_pass(&keyring.trust.load(), SystemTime::now()).is_ok()
    }

    fn over(
        stream: TlsStream,
        handshake: Handshake<'_>,
        side: Side,
        commons: Commons,
    ) -> io::Result<Box<Carrier>> {
        let state = stream.state();
        let far_end =
            handshake.verified(state, side).filter(|_| state.alpn_protocol() == Some(tls::TUNNEL));
        let far_end = far_end
            .ok_or_else(|| io::Error::other("the peer does not speak Borough's tunnel protocol"))?;
        let (switch, stream) = (Mutex::new(Switch::new(commons)), Mutex::new(Some(stream)));
        Ok(Carrier::new(Arc::new(Self { switch, stream, far_end: Arc::new(far_end) })))
    }

    fn open(self: &Arc<Self>, open: &Open) -> Option<Session> {
        let id = self.switch.lock().open(open)?;
        Some(Session { tunnel: self.clone(), id })
    }
}

fn tune(socket: &TcpStream) -> io::Result<()> {
    crate::relay::tune_for_network(socket)?;
    #[cfg(target_os = "linux")]
    {
        let socket = socket2::SockRef::from(socket);
        // More would wait in the kernel, where sessions do not take turns.
        socket.set_tcp_notsent_lowat(4 * crate::spare::CHUNK as u32)?;
        // As long as keepalives take, which pause while any session's data is unacknowledged.
        socket.set_tcp_user_timeout(Some(Duration::from_secs(120)))?;
    }
    Ok(())
}
