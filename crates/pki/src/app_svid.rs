//! The X.509-SVID that an app holds. Unlike a [`Credential`](crate::Credential), it names no pod, and its
//! key leaves the proxy.

use std::time::SystemTime;

use rcgen::PublicKeyData;
use rustls::pki_types::CertificateDer;
use x509_parser::prelude::{FromDer, X509Certificate};

use crate::{
    CredentialError, Distrust, NotAnSvid, PendingKey, Side, SpiffeId, credential, peer, trust,
};

/// It has no `Debug`, so that its key cannot be printed by accident.
pub struct AppSvid {
    id: SpiffeId,
    chain: Vec<CertificateDer<'static>>,
    key: Vec<u8>,
    not_after: SystemTime,
    received: SystemTime,
}

impl AppSvid {
    /// Joins a key with its chain, if the leaf is for that key and for `id`.
    pub fn new(
        key: PendingKey,
        chain: Vec<CertificateDer<'static>>,
        id: &SpiffeId,
        now: SystemTime,
    ) -> Result<Self, CredentialError> {
        let refuse = |cause| CredentialError::from(Distrust::from(NotAnSvid(cause)));
        let leaf = chain.first().ok_or_else(|| refuse("there is none"))?;
        let (_, leaf) = X509Certificate::from_der(leaf).map_err(|_| refuse("it is malformed"))?;
        if peer::only_uri(&leaf) != Some(id.to_string().as_str()) {
            return Err(refuse("it does not have the pod's SPIFFE ID"));
        }
        if leaf.public_key().raw != key.key.subject_public_key_info() {
            return Err(refuse("it is for another key"));
        }
        let not_after = peer::not_after(&leaf);
        Ok(Self { id: id.clone(), chain, key: key.key.serialize_der(), not_after, received: now })
    }

    /// Whether it is in force at `now`, and chains to one of `roots`, which are in DER.
    pub fn verify(&self, roots: &[Vec<u8>], now: SystemTime) -> Result<(), Distrust> {
        let roots = Vec::from_iter(roots.iter().map(|root| CertificateDer::from(root.as_slice())));
        let anchors = roots.iter().filter_map(|root| webpki::anchor_from_trusted_cert(root).ok());
        let anchors = Vec::from_iter(anchors);
        trust::verify_path(&self.chain[0], &self.chain[1..], &anchors, Side::Server, now)
            .map_err(|error| Distrust::Chain(self.id.clone(), error))
    }

    pub fn has_expired(&self, now: SystemTime) -> bool {
        now >= self.not_after
    }

    /// As [`Credential::renewal_time`](crate::Credential::renewal_time).
    pub fn renewal_time(&self, jitter: f64) -> SystemTime {
        credential::renewal_time(self.received, self.not_after, jitter)
    }

    /// The certificates in DER, one after another.
    pub fn chain_der(&self) -> Vec<u8> {
        self.chain.iter().flat_map(|certificate| certificate.iter().copied()).collect()
    }

    /// The private key, as PKCS#8 in DER.
    pub fn expose_key(&self) -> &[u8] {
        &self.key
    }
}
