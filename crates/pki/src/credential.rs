//! A private key that lives in memory only, and the certificate that it earns.

use std::{
    sync::Arc,
    time::{Duration, SystemTime},
};

use rcgen::{CertificateParams, KeyPair};
use rustls::{
    pki_types::{CertificateDer, PrivatePkcs8KeyDer},
    sign::CertifiedKey,
};

use crate::{Distrust, PeerIdentity, Side, Trust, crypto};

/// A new key that waits for its certificate.
pub struct PendingKey {
    pub(crate) key: KeyPair,
    csr: Vec<u8>,
}

/// A key with its verified chain.
#[derive(Debug)]
pub struct Credential {
    pub(crate) certified: Arc<CertifiedKey>,
    holder: PeerIdentity,
    received: SystemTime,
}

#[derive(Debug, thiserror::Error)]
pub enum CredentialError {
    #[error("cannot make a key: {0}")]
    Key(#[from] rcgen::Error),
    #[error("the new certificate is not trusted: {0}")]
    Untrusted(#[from] Distrust),
    #[error("the new certificate is not for our key: {0}")]
    Mismatch(#[from] rustls::Error),
}

impl PendingKey {
    pub fn generate() -> Result<Self, CredentialError> {
        let key = crypto::new_key()?;
        let csr = CertificateParams::default().serialize_request(&key)?.der().to_vec();
        Ok(Self { key, csr })
    }

    /// PKCS#10, in DER.
    pub fn csr(&self) -> &[u8] {
        &self.csr
    }

    /// Joins the key with its chain, if peers that share `trust` would accept the two.
    pub fn certified(
        self,
        chain: Vec<CertificateDer<'static>>,
        trust: &Trust,
        now: SystemTime,
    ) -> Result<Credential, CredentialError> {
        let holder = trust.verify_chain(&chain, Side::Server, now)?;
        let key = PrivatePkcs8KeyDer::from(self.key.serialize_der());
        let certified = CertifiedKey::from_der(chain, key.into(), &crypto::PROVIDER)?;
        Ok(Credential { certified: Arc::new(certified), holder, received: now })
    }
}

impl Credential {
    pub fn holder(&self) -> &PeerIdentity {
        &self.holder
    }

    /// Whether it has not expired, and still chains to a root in `trust`.
    pub fn is_valid(&self, trust: &Trust, now: SystemTime) -> bool {
        trust.verify_chain(&self.certified.cert, Side::Server, now).is_ok()
    }

    /// Half way through what was left of its life when it arrived, so that the plane can be down
    /// for the other half. `jitter`, from 0 to 1, brings that forward by up to a fifth.
    pub fn renewal_time(&self, jitter: f64) -> SystemTime {
        renewal_time(self.received, self.holder.not_after, jitter)
    }
}

pub(crate) fn renewal_time(received: SystemTime, not_after: SystemTime, jitter: f64) -> SystemTime {
    let life = not_after.duration_since(received).unwrap_or_default();
    let wait = life.mul_f64(0.5 - 0.1 * jitter.clamp(0.0, 1.0));
    received + wait.max(Duration::from_millis(500))
}
