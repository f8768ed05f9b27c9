//! The algorithms that Borough uses, for TLS and for new keys.

pub(crate) mod hybrid;

use std::sync::{Arc, LazyLock};

use rcgen::KeyPair;
use rustls::{
    NamedGroup,
    crypto::{CryptoProvider, ring},
};

use self::hybrid::X25519MlKem768;

/// The hybrid group comes first, and X25519 serves peers that lack it. The NIST groups cost a handshake
/// three times the CPU of X25519, but gRPC's C core, which Python uses, offers only P-256.
#[expect(deprecated, reason = "ring has no post-quantum group, so this adds one")]
pub(crate) static PROVIDER: LazyLock<Arc<CryptoProvider>> = LazyLock::new(|| {
    Arc::new(CryptoProvider {
        cipher_suites: vec![
            ring::cipher_suite::TLS13_AES_128_GCM_SHA256,
            ring::cipher_suite::TLS13_AES_256_GCM_SHA384,
            ring::cipher_suite::TLS13_CHACHA20_POLY1305_SHA256,
        ],
        kx_groups: vec![&X25519MlKem768, ring::kx_group::X25519, ring::kx_group::SECP256R1],
        ..ring::default_provider()
    })
});

/// The same without the hybrid group, whose key share makes a ClientHello too long for one packet.
pub(crate) static CLASSICAL_PROVIDER: LazyLock<Arc<CryptoProvider>> = LazyLock::new(|| {
    let mut provider = CryptoProvider::clone(&PROVIDER);
    provider.kx_groups.retain(|group| group.name() != NamedGroup::X25519MLKEM768);
    Arc::new(provider)
});

/// Makes a P-256 key. rcgen's default is P-384, which costs ring many times the work.
pub(crate) fn new_key() -> Result<KeyPair, rcgen::Error> {
    KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256)
}
