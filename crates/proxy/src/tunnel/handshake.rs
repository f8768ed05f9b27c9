//! From a socket to a tunnel: the TLS handshake, and the terms of each kind of tunnel.

use std::{io, sync::Arc, time::SystemTime};

use borough_pki::{
    PeerIdentity, Side, Verified,
    tls::{self, Expected, Keyring},
};
use parking_lot::Mutex;
use rustls::{ClientConfig, ServerConfig, pki_types::ServerName};
use tokio::net::TcpStream;
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use super::{
    Tunnel,
    driver::ConnectionDriver,
    mux::{Mux, Numbering, Resources},
    stream::{TlsStream, Transport},
    window::Growth,
    wire::Version,
};
use crate::memory::{Caller, SocketCharge};

/// What a tunnel runs over.
pub(crate) struct Socket {
    transport: Box<dyn Transport>,
    charge: Option<SocketCharge>,
    is_via_gateway: bool,
}

/// A connection whose handshake is done.
pub(crate) struct Secured {
    stream: TlsStream,
    charge: Option<SocketCharge>,
    is_via_gateway: bool,
    own: Option<PeerIdentity>,
    far_end: Verified,
    far_side: Side,
}

impl Socket {
    pub(crate) fn of(socket: TcpStream) -> io::Result<Self> {
        let charge = Some(tune(&socket)?);
        Ok(Self { transport: Box::new(socket), charge, is_via_gateway: false })
    }

    pub(super) fn via_gateway(transport: Box<dyn Transport>) -> Self {
        Self { transport, charge: None, is_via_gateway: true }
    }
}

impl Secured {
    pub(super) async fn connect_to_pod(
        keyring: &Arc<Keyring>,
        socket: Socket,
        expected: &Expected,
    ) -> io::Result<Self> {
        let mut config = Arc::unwrap_or_clone(keyring.client_config(expected.clone(), tls::TUNNEL));
        config.alpn_protocols = Version::alpn_protocols();
        Self::connect(keyring, socket, config, tls::unused_server_name()).await
    }

    /// `config` has to come from `keyring`.
    pub(crate) async fn connect(
        keyring: &Keyring,
        Socket { transport, charge, is_via_gateway }: Socket,
        config: ClientConfig,
        name: ServerName<'static>,
    ) -> io::Result<Self> {
        let handshake = keyring.begin_handshake(SystemTime::now());
        let stream = TlsStream::connect(transport, Arc::new(config), name).await?;
        let far_side = Side::Server;
        let far_end = handshake.verified(stream.state(), far_side).ok_or_else(not_a_tunnel)?;
        Ok(Self { stream, charge, is_via_gateway, own: holder(keyring), far_end, far_side })
    }

    /// `first` has been read from the socket already, and `config` has to come from `keyring`.
    pub(crate) async fn accept(
        keyring: &Keyring,
        Socket { transport, charge, is_via_gateway }: Socket,
        first: Vec<u8>,
        config: Arc<ServerConfig>,
    ) -> io::Result<Self> {
        let handshake = keyring.begin_handshake(SystemTime::now());
        let stream = TlsStream::accept(transport, first, config).await?;
        let far_side = Side::Client;
        let far_end = handshake.verified(stream.state(), far_side).ok_or_else(not_a_tunnel)?;
        Ok(Self { stream, charge, is_via_gateway, own: holder(keyring), far_end, far_side })
    }

    pub(crate) fn peer(&self) -> &PeerIdentity {
        &self.far_end.peer
    }

    /// Moves it to the current worker. `duplicate` is a second descriptor of its socket.
    pub(crate) fn move_here(mut self, duplicate: std::net::TcpStream) -> io::Result<Self> {
        self.stream.socket = Box::new(TcpStream::from_std(duplicate)?);
        Ok(self)
    }

    /// Makes it a tunnel between two pods.
    pub(super) fn into_tunnel(self, resources: Resources) -> io::Result<Box<ConnectionDriver>> {
        let version = self.stream.state().alpn_protocol().and_then(Version::of_alpn);
        let version = version.ok_or_else(not_a_tunnel)?;
        let own_domain = self.own.as_ref().map(|own| &own.id.trust_domain);
        let is_own = own_domain == Some(&self.peer().id.trust_domain);
        let growth = if is_own { Growth::WITHIN_PLANE } else { Growth::TO_PEER };
        let mut mux = self.mux(resources.growing(growth), version);
        mux.draining = self.is_via_gateway.then(CancellationToken::new);
        let caller = self.client();
        Ok(self.start(mux, version, caller))
    }

    /// Makes it a tunnel between a proxy and its own gateway.
    pub(crate) fn into_hop(self, mut resources: Resources) -> Box<ConnectionDriver> {
        if self.far_side == Side::Server {
            // A proxy that stops waits for its app's connections, and not for the tunnels that they used.
            resources.relays = TaskTracker::new();
        }
        let mut mux = self.mux(resources.growing(Growth::TO_OWN_GATEWAY), Version::V3);
        mux.expect_notices(Numbering::All);
        let caller = self.client();
        self.start(mux, Version::V3, caller)
    }

    /// Makes it a tunnel between two gateways. Its memory counts against the peer, whichever dialled.
    pub(crate) fn into_link(self, resources: Resources) -> Box<ConnectionDriver> {
        let mut mux = self.mux(resources.growing(Growth::TO_PEER), Version::V3);
        mux.expect_notices(match self.far_side {
            Side::Server => Numbering::Odd,
            Side::Client => Numbering::Even,
        });
        let caller = Caller::Meshed(Arc::new(self.peer().clone()));
        self.start(mux, Version::V3, caller)
    }

    fn mux(&self, resources: Resources, version: Version) -> Mux {
        Mux::new(resources, version, self.own.as_ref().and_then(|own| own.pod_uid.clone()))
    }

    /// The end that dialled.
    fn client(&self) -> Caller {
        match self.far_side {
            Side::Server => Caller::App,
            Side::Client => Caller::Meshed(Arc::new(self.peer().clone())),
        }
    }

    fn start(self, mux: Mux, version: Version, caller: Caller) -> Box<ConnectionDriver> {
        let account = mux.budget().open(caller);
        let tunnel = Tunnel {
            draining: mux.draining.clone(),
            mux: Mutex::new(mux),
            stream: Mutex::new(Some(self.stream)),
            far_end: Arc::new(self.far_end),
            version,
        };
        ConnectionDriver::new(Arc::new(tunnel), account, self.charge)
    }
}

fn holder(keyring: &Keyring) -> Option<PeerIdentity> {
    keyring.credential.load().as_ref().map(|credential| credential.holder().clone())
}

fn not_a_tunnel() -> io::Error {
    io::Error::other("the peer does not speak Borough's tunnel protocol")
}

/// Sets the options of a socket that carries a tunnel.
pub(crate) fn tune(socket: &TcpStream) -> io::Result<SocketCharge> {
    // This comes first, since it sets a limit on unsent data that is too low for a tunnel.
    let charge = SocketCharge::new(socket);
    crate::io::tune_for_network(socket)?;
    #[cfg(target_os = "linux")]
    {
        let socket = socket2::SockRef::from(socket);
        // Unsent data is kept out of the kernel, where sessions could not take turns.
        socket.set_tcp_notsent_lowat(4 * crate::io::buffers::CHUNK as u32)?;
        // Keepalives stop while any data is unacknowledged, so this finds a dead peer in the same time.
        socket.set_tcp_user_timeout(Some(std::time::Duration::from_secs(120)))?;
    }
    Ok(charge)
}
