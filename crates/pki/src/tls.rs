//! TLS configuration: version 1.3 only, with every peer checked by [`Trust`].
//!
//! Sessions are never resumed, because rustls does not run the verifier on a resumed session.

pub mod collector;
pub mod probes;
mod verifier;

use std::{sync::Arc, time::SystemTime};

use arc_swap::{ArcSwap, ArcSwapOption};
use borough_config::{PodUid, TrustDomain};
use rustls::{
    ClientConfig, CommonState, ServerConfig, SignatureScheme,
    client::{ResolvesClientCert, Resumption},
    crypto::CryptoProvider,
    pki_types::ServerName,
    server::{ClientHello, NoServerSessionStorage, ResolvesServerCert},
    sign::CertifiedKey,
    version::TLS13,
};

use self::verifier::{ClientVerifier, ServerVerifier};
pub use self::verifier::{distrust_of, is_about_time};
use crate::{
    Credential, PeerIdentity, Side, SpiffeId, Trust, Verified,
    crypto::{CLASSICAL_PROVIDER, PROVIDER},
};

/// The ALPN name of gRPC connections.
pub const H2: &[u8] = b"h2";
/// The ALPN name of tunnels between proxies, with the version of their protocol.
pub const TUNNEL: &[u8] = b"borough/3";
/// The version before, which proxies also speak so that a rolling upgrade loses no call.
pub const TUNNEL_V2: &[u8] = b"borough/2";

const SUPPORTS_TLS13: &str = "the provider has TLS 1.3 suites";

/// What one party presents and whom it trusts. Each handshake reads the current values, so
/// replacing either disturbs no open connection.
#[derive(Debug, Default)]
pub struct Keyring {
    pub credential: ArcSwapOption<Credential>,
    pub trust: ArcSwap<Trust>,
}

/// Who must answer a dial.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Expected {
    pub id: SpiffeId,
    /// For a gateway, `None` stands for any of its replicas.
    pub pod_uid: Option<PodUid>,
}

/// What a server asks of its clients.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ClientCertificate {
    /// A workload's.
    Required,
    /// A workload's, a plane's or a gateway's. The server must look at which it got.
    Any,
    /// Any of those, or none.
    Optional,
    NotAsked,
}

/// A handshake that is under way.
pub struct Handshake<'a> {
    keyring: &'a Keyring,
    trust: Arc<Trust>,
    began: SystemTime,
}

impl Keyring {
    /// A keyring with no credential, for a client that proves itself by token.
    pub fn anonymous(trust: Trust) -> Arc<Self> {
        Arc::new(Self { trust: ArcSwap::from_pointee(trust), ..Self::default() })
    }

    pub fn client_config(self: &Arc<Self>, expected: Expected, alpn: &[u8]) -> Arc<ClientConfig> {
        self.client_config_with(PROVIDER.clone(), expected, alpn)
    }

    /// For a ClientHello that has to fit one packet. Its key exchange is not post-quantum.
    pub fn classical_client_config(
        self: &Arc<Self>,
        expected: Expected,
        alpn: &[u8],
    ) -> Arc<ClientConfig> {
        self.client_config_with(CLASSICAL_PROVIDER.clone(), expected, alpn)
    }

    fn client_config_with(
        self: &Arc<Self>,
        provider: Arc<CryptoProvider>,
        expected: Expected,
        alpn: &[u8],
    ) -> Arc<ClientConfig> {
        let verifier = ServerVerifier { keyring: self.clone(), expected };
        let mut config = ClientConfig::builder_with_provider(provider)
            .with_protocol_versions(&[&TLS13])
            .expect(SUPPORTS_TLS13)
            .dangerous()
            .with_custom_certificate_verifier(Arc::new(verifier))
            .with_client_cert_resolver(self.clone());
        config.alpn_protocols = vec![alpn.to_vec()];
        config.enable_sni = false;
        config.resumption = Resumption::disabled();
        Arc::new(config)
    }

    pub fn server_config(
        self: &Arc<Self>,
        asks: ClientCertificate,
        alpn: &[u8],
    ) -> Arc<ServerConfig> {
        let verifier = ClientVerifier { keyring: self.clone(), asks };
        let mut config = ServerConfig::builder_with_provider(PROVIDER.clone())
            .with_protocol_versions(&[&TLS13])
            .expect(SUPPORTS_TLS13)
            .with_client_cert_verifier(Arc::new(verifier))
            .with_cert_resolver(self.clone());
        config.alpn_protocols = vec![alpn.to_vec()];
        config.session_storage = Arc::new(NoServerSessionStorage {});
        config.send_tls13_tickets = 0;
        Arc::new(config)
    }

    pub fn begin_handshake(&self, now: SystemTime) -> Handshake<'_> {
        Handshake { keyring: self, trust: self.trust.load_full(), began: now }
    }

    fn certified_key(&self) -> Option<Arc<CertifiedKey>> {
        self.credential.load().as_ref().map(|credential| credential.certified.clone())
    }
}

impl Handshake<'_> {
    /// The far end, which is on `side`, of a connection whose configuration came from the keyring.
    pub fn verified(self, connection: &CommonState, side: Side) -> Option<Verified> {
        let under = self.keyring.trust.load_full();
        let chain = connection.peer_certificates()?.to_vec();
        // If trust has changed meanwhile, nobody knows which of the two the verifier saw.
        if !Arc::ptr_eq(&self.trust, &under) {
            under.verify_chain(&chain, side, self.began).ok()?;
        }
        Some(Verified { peer: verified_peer(connection)?, chain, side, at: self.began, under })
    }
}

impl Expected {
    pub fn plane(trust_domain: TrustDomain) -> Self {
        Self { id: SpiffeId::plane(trust_domain), pod_uid: None }
    }

    pub fn gateway(trust_domain: TrustDomain, replica: Option<PodUid>) -> Self {
        Self { id: SpiffeId::gateway(trust_domain), pod_uid: replica }
    }
}

/// The name that rustls wants for a dial. It is neither sent nor checked: [`Expected`] is.
pub fn unused_server_name() -> ServerName<'static> {
    ServerName::IpAddress(std::net::Ipv4Addr::UNSPECIFIED.into())
}

/// The peer that the handshake of a connection made from a [`Keyring`] verified.
pub fn verified_peer(connection: &CommonState) -> Option<PeerIdentity> {
    PeerIdentity::claimed_by(connection.peer_certificates()?.first()?).ok()
}

impl ResolvesServerCert for Keyring {
    fn resolve(&self, _: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        self.certified_key()
    }
}

impl ResolvesClientCert for Keyring {
    fn resolve(&self, _: &[&[u8]], _: &[SignatureScheme]) -> Option<Arc<CertifiedKey>> {
        self.certified_key()
    }

    fn has_certs(&self) -> bool {
        self.credential.load().is_some()
    }
}
