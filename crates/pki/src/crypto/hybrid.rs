//! The key exchange X25519MLKEM768, which keeps recorded traffic secret while either of its parts holds.
//!
//! rustls has it only with aws-lc. This joins the `ml-kem` crate to ring's X25519 as
//! draft-ietf-tls-ecdhe-mlkem lays it out, with ML-KEM's part first in each value:
//!
//! ```text
//! client's share   encapsulation key (1184 bytes)   X25519 share (32)
//! server's share   ciphertext (1088)                X25519 share (32)
//! secret           ML-KEM's secret (32)             X25519's secret (32)
//! ```

use ml_kem::{Decapsulate, DecapsulationKey768, EncapsulationKey768, KeyExport, TryKeyInit};
use ring::rand::{SecureRandom, SystemRandom};
use rustls::{
    Error, NamedGroup, PeerMisbehaved, ProtocolVersion,
    crypto::{
        ActiveKeyExchange, CompletedKeyExchange, SharedSecret, SupportedKxGroup,
        ring::kx_group::X25519,
    },
};

const X25519_SHARE_BYTES: usize = 32;
const INVALID_SHARE: Error = Error::PeerMisbehaved(PeerMisbehaved::InvalidKeyShare);

#[derive(Debug)]
pub(crate) struct X25519MlKem768;

/// A client's keys, which serve one handshake.
struct ClientKeys {
    ml_kem: DecapsulationKey768,
    x25519: Box<dyn ActiveKeyExchange>,
    share: Vec<u8>,
}

impl SupportedKxGroup for X25519MlKem768 {
    /// The client's side.
    fn start(&self) -> Result<Box<dyn ActiveKeyExchange>, Error> {
        let ml_kem = DecapsulationKey768::from_seed(random::<64>()?.into());
        let x25519 = X25519.start()?;
        let share = [ml_kem.encapsulation_key().to_bytes().as_slice(), x25519.pub_key()].concat();
        Ok(Box::new(ClientKeys { ml_kem, x25519, share }))
    }

    /// The server's side.
    fn start_and_complete(&self, client_share: &[u8]) -> Result<CompletedKeyExchange, Error> {
        let (key, x25519_share) = split(client_share)?;
        // This checks the key's length and the range of its coefficients, as FIPS 203 requires.
        let key = EncapsulationKey768::new_from_slice(key).or(Err(INVALID_SHARE))?;
        let x25519 = X25519.start_and_complete(x25519_share)?;
        // The crate's other ways to encapsulate would panic if the system had no random bytes.
        let (ciphertext, secret) = key.encapsulate_deterministic(&random::<32>()?.into());
        Ok(CompletedKeyExchange {
            group: self.name(),
            pub_key: [ciphertext.as_slice(), &x25519.pub_key].concat(),
            secret: join(&secret, &x25519.secret),
        })
    }

    fn name(&self) -> NamedGroup {
        NamedGroup::X25519MLKEM768
    }

    fn usable_for_version(&self, version: ProtocolVersion) -> bool {
        version == ProtocolVersion::TLSv1_3
    }
}

impl ActiveKeyExchange for ClientKeys {
    fn complete(self: Box<Self>, server_share: &[u8]) -> Result<SharedSecret, Error> {
        let (ciphertext, x25519_share) = split(server_share)?;
        let secret = self.ml_kem.decapsulate_slice(ciphertext).or(Err(INVALID_SHARE))?;
        Ok(join(&secret, &self.x25519.complete(x25519_share)?))
    }

    /// rustls sends this as a second share, so a server with no ML-KEM needs no second ClientHello.
    fn hybrid_component(&self) -> Option<(NamedGroup, &[u8])> {
        Some((self.x25519.group(), self.x25519.pub_key()))
    }

    fn complete_hybrid_component(self: Box<Self>, share: &[u8]) -> Result<SharedSecret, Error> {
        self.x25519.complete(share)
    }

    fn pub_key(&self) -> &[u8] {
        &self.share
    }

    fn group(&self) -> NamedGroup {
        NamedGroup::X25519MLKEM768
    }
}

/// ML-KEM's part of a share, whose length its reader checks, and X25519's.
fn split(share: &[u8]) -> Result<(&[u8], &[u8; X25519_SHARE_BYTES]), Error> {
    share.split_last_chunk().ok_or(INVALID_SHARE)
}

fn join(ml_kem: &[u8], x25519: &SharedSecret) -> SharedSecret {
    [ml_kem, x25519.secret_bytes()].concat().into()
}

fn random<const N: usize>() -> Result<[u8; N], Error> {
    let mut bytes = [0; N];
    SystemRandom::new().fill(&mut bytes).or(Err(Error::FailedToGetRandomBytes))?;
    Ok(bytes)
}
