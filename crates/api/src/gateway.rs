//! What a gateway's callers say to it, and the simple way to one: a TLS connection for each stream.

use std::{error::Error, io, net::SocketAddr, sync::Arc, time::Duration};

use borough_config::{TrustDomain, ports};
use borough_pki::tls::{self, Expected, Keyring};
use prost::Message;
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
    time::timeout,
};
use tokio_rustls::{TlsConnector, client::TlsStream, rustls::ClientConfig};

use crate::v1::{
    GatewayFault, GatewayOpen, GatewayReplica, PlaneTarget, PodTarget, gateway_open::Target, hop,
};

/// The byte with which a gateway says that a stream has reached its target.
pub const SPLICED: u8 = 0;
/// A replica that has not finished a handshake in this time is passed over.
pub const CONNECT_TIME_LIMIT: Duration = Duration::from_secs(2);
/// Longer than a gateway takes to give up on a link or on a pod, so that its reason is heard.
pub const VERDICT_TIME_LIMIT: Duration = Duration::from_secs(5);
/// A longer open is refused before any of it is read.
const MAX_OPEN_BYTES: usize = 4096;

pub type Stream = TlsStream<TcpStream>;

/// What is spoken to a gateway, and so who may speak it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Protocol {
    /// One stream, from the gateway's own plane or one of that plane's workloads.
    Stream,
    /// A tunnel of streams, from one of the plane's workloads.
    Tunnel,
    /// A tunnel of streams in both directions, from the gateway of a peer.
    Link,
}

/// The cause of an error that arose on the way through the gateways.
#[derive(Debug, thiserror::Error)]
#[error("{}{detail}", .fault.message())]
struct Failed {
    fault: GatewayFault,
    detail: String,
}

impl Protocol {
    pub const ALL: [Self; 3] = [Self::Stream, Self::Tunnel, Self::Link];

    pub fn alpn(self) -> &'static [u8] {
        match self {
            Self::Stream => b"borough-stream/1",
            Self::Tunnel => b"borough-gateway/1",
            Self::Link => b"borough-link/1",
        }
    }

    /// A gateway answers only if it knows one of the `knocks`.
    pub fn client_config(
        self,
        keyring: &Arc<Keyring>,
        gateway: Expected,
        knocks: &[impl AsRef<str>],
    ) -> ClientConfig {
        let config = match self {
            // Some ingresses look for the SNI only in the first packet. All that a link carries for pods and
            // planes is inside their own TLS, which is post-quantum.
            Self::Link => keyring.classical_client_config(gateway, self.alpn()),
            _ => keyring.client_config(gateway, self.alpn()),
        };
        let mut config = Arc::unwrap_or_clone(config);
        let knocks = knocks.iter().map(|knock| knock.as_ref().as_bytes().to_vec());
        // TLS allows no other length for a protocol's name.
        config.alpn_protocols.extend(knocks.filter(|knock| (1..=255).contains(&knock.len())));
        config
    }
}

pub fn to_plane(peer: &TrustDomain) -> GatewayOpen {
    GatewayOpen { peer: peer.to_string(), target: Some(Target::Plane(PlaneTarget {})) }
}

pub fn to_pod(peer: &TrustDomain, pod_uid: &str, port: u16, namespace: &str) -> GatewayOpen {
    let pod = PodTarget { pod_uid: pod_uid.into(), port: port.into(), namespace: namespace.into() };
    GatewayOpen { peer: peer.to_string(), target: Some(Target::Pod(pod)) }
}

/// Returns a stream to the control port of the plane of `peer`, by way of one replica of the gateway
/// of `own`.
pub async fn dial_peer_plane(
    keyring: Arc<Keyring>,
    own: TrustDomain,
    replica: GatewayReplica,
    knock: String,
    peer: TrustDomain,
) -> io::Result<Stream> {
    open(&keyring, &own, address_of(&replica)?, &knock, &to_plane(&peer)).await
}

pub fn address_of(replica: &GatewayReplica) -> io::Result<SocketAddr> {
    Ok(SocketAddr::new(replica.address.parse().map_err(io::Error::other)?, ports::GATEWAY))
}

/// Returns a stream to the target, once the gateway of `own` at `address` has reached it.
pub async fn open(
    keyring: &Arc<Keyring>,
    own: &TrustDomain,
    address: SocketAddr,
    knock: &str,
    open: &GatewayOpen,
) -> io::Result<Stream> {
    let gateway = Expected::gateway(own.clone(), None);
    let config = Protocol::Stream.client_config(keyring, gateway, &[knock]);
    let connect = async {
        let socket = TcpStream::connect(address).await?;
        socket.set_nodelay(true)?;
        TlsConnector::from(Arc::new(config)).connect(tls::unused_server_name(), socket).await
    };
    let connected = async { timeout(CONNECT_TIME_LIMIT, connect).await? };
    let no_gateway = |error| GatewayFault::NoGateway.because(format!("{address}: {error}"));
    let mut stream = connected.await.map_err(no_gateway)?;
    let ask = async {
        stream.write_all(&encode(open)).await?;
        stream.flush().await?;
        timeout(VERDICT_TIME_LIMIT, stream.read_u8()).await?
    };
    match ask.await {
        Ok(SPLICED) => Ok(stream),
        Ok(verdict) => Err(GatewayFault::of_verdict(verdict).into()),
        // The gateway's refusal of the client's certificate comes after the handshake.
        Err(error) if error.kind() == io::ErrorKind::InvalidData => Err(no_gateway(error)),
        Err(error) => Err(GatewayFault::PathLost.because(error)),
    }
}

/// The open, after its length.
pub fn encode(open: &GatewayOpen) -> Vec<u8> {
    let bytes = open.encode_to_vec();
    // The receiver refuses a length that is this large, as it would the true one.
    let length = u16::try_from(bytes.len()).unwrap_or(u16::MAX);
    [&length.to_be_bytes()[..], &bytes].concat()
}

/// Reads one open, and no byte beyond it.
pub async fn read(stream: &mut (impl AsyncRead + Unpin + ?Sized)) -> io::Result<GatewayOpen> {
    let mut length = [0; 2];
    stream.read_exact(&mut length).await?;
    let length = usize::from(u16::from_be_bytes(length));
    if length > MAX_OPEN_BYTES {
        return Err(io::Error::new(io::ErrorKind::InvalidData, "the open is too long"));
    }
    let mut bytes = vec![0; length];
    stream.read_exact(&mut bytes).await?;
    let decoded = GatewayOpen::decode(&bytes[..]);
    decoded.map_err(|error| io::Error::new(io::ErrorKind::InvalidData, error))
}

impl GatewayFault {
    /// The fault that is among the causes of `error`, if one is.
    pub fn of(error: &(dyn Error + 'static)) -> Option<Self> {
        std::iter::successors(Some(error), |&error| error.source())
            .find_map(|error| error.downcast_ref::<io::Error>()?.get_ref()?.downcast_ref())
            .map(|failed: &Failed| failed.fault)
    }

    /// For a byte other than [`SPLICED`]. A later release may send one that this release does not know.
    pub fn of_verdict(verdict: u8) -> Self {
        Self::try_from(i32::from(verdict)).unwrap_or(Self::Unspecified)
    }

    /// Whether another replica of the gateway would fail in the same way.
    pub fn is_final(error: &io::Error) -> bool {
        matches!(
            Self::of(error),
            None | Some(Self::BadOpen | Self::NotListed | Self::NotExported | Self::PodUnreachable)
        )
    }

    /// Of the errors at two replicas, the one that came further along the path, which says more.
    pub fn furthest(earlier: io::Error, later: io::Error) -> io::Error {
        if Self::of(&earlier) > Self::of(&later) { earlier } else { later }
    }

    pub fn because(self, cause: impl std::fmt::Display) -> io::Error {
        self.with_detail(format!(": {cause}"))
    }

    /// The part of the path that failed.
    pub fn hop(self) -> hop::Kind {
        match self {
            Self::NoGateway | Self::UnknownPeer | Self::BadOpen | Self::CallerOverShare => {
                hop::Kind::Gateway
            }
            Self::NoLink | Self::PathLost => hop::Kind::Link,
            Self::Unspecified | Self::PeerOverShare | Self::NotListed | Self::NotExported => {
                hop::Kind::PeerGateway
            }
            Self::PodUnreachable => hop::Kind::Pod,
            Self::PlaneUnreachable => hop::Kind::PeerPlane,
        }
    }

    pub fn message(self) -> &'static str {
        match self {
            Self::Unspecified => "a gateway refuses the call, for a reason of a later release",
            Self::NoGateway => "this plane's gateway cannot be reached",
            Self::UnknownPeer => "this plane's gateway does not know the peer",
            Self::BadOpen => "the gateway takes no such call from this caller",
            Self::CallerOverShare => "the namespace has used up its share of this plane's gateway",
            Self::NoLink => "the gateway has no link to the peer's gateway",
            Self::PathLost => "the path to the peer's gateway broke",
            Self::PeerOverShare => "this plane has used up its share of the peer's gateway",
            Self::NotListed => "the peer does not list the caller's namespace",
            Self::NotExported => "the peer does not export that pod and port",
            Self::PodUnreachable => "the peer's gateway cannot reach the pod",
            Self::PlaneUnreachable => "the peer's gateway cannot reach its plane",
        }
    }

    fn with_detail(self, detail: String) -> io::Error {
        io::Error::new(io::ErrorKind::ConnectionRefused, Failed { fault: self, detail })
    }
}

impl From<GatewayFault> for io::Error {
    fn from(fault: GatewayFault) -> Self {
        fault.with_detail(String::new())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn reading_an_open_leaves_the_bytes_that_follow_it() {
        let sent = to_pod(&"a.borough".parse().unwrap(), "u1", 8080, "shop");
        let bytes = [encode(&sent), b"hello".to_vec()].concat();
        let mut rest = &bytes[..];
        assert_eq!(read(&mut rest).await.unwrap(), sent);
        assert_eq!(rest, b"hello");
    }

    #[tokio::test]
    async fn an_open_over_the_limit_is_refused_by_its_length() {
        let error = read(&mut &b"\x10\x01"[..]).await.unwrap_err();
        assert_eq!(error.to_string(), "the open is too long");
    }

    #[test]
    fn a_missing_link_says_more_than_a_replica_that_is_down() {
        let down = || GatewayFault::NoGateway.because("refused");
        let unlinked = || io::Error::from(GatewayFault::NoLink);
        for (earlier, later) in [(down(), unlinked()), (unlinked(), down())] {
            let kept = GatewayFault::furthest(earlier, later);
            assert_eq!(GatewayFault::of(&kept), Some(GatewayFault::NoLink));
        }
    }

    #[test]
    fn a_verdict_of_a_later_release_is_a_refusal() {
        assert_eq!(GatewayFault::of_verdict(200), GatewayFault::Unspecified);
    }
}
