//! An intermediate CA from another PKI, as its tools write it.

use std::time::{Duration, SystemTime};

use borough_config::TrustDomain;
use humantime::format_rfc3339_seconds as rfc3339;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject};

use super::{
    Anchor, Authority, Subject,
    certificate::Certificate,
    profile::BACKDATING,
    signer::{Key, Signer},
};
use crate::{BadRoots, Fingerprint, PendingKey, Roots, Trust};

const MAX_TEXT_BYTES: usize = 256 << 10;
const MAX_CHAIN: usize = 8;

/// A certificate and its key, which were seen to make leaves that verify.
#[derive(Clone)]
pub struct Intermediate(pub(super) Anchor);

/// No case quotes a key.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum ImportError {
    #[error("the certificates or the key take more than {} KiB", MAX_TEXT_BYTES >> 10)]
    TooLarge,
    #[error("the key is encrypted; decrypt it with `openssl pkey`")]
    Encrypted,
    #[error("there must be exactly one private key, as PEM")]
    KeyCount,
    #[error("the key is damaged, or is not P-256, P-384 or RSA of 2048, 3072 or 4096 bits")]
    KeyType,
    #[error("there is no certificate as PEM; convert DER with `openssl x509 -inform der`")]
    NoCertificate,
    #[error("a certificate is damaged")]
    Damaged,
    #[error("the key does not match the certificate")]
    Mismatch,
    #[error("the certificate is not a CA's: it needs CA:TRUE and the key usage keyCertSign")]
    NotCa,
    #[error("the certificate expired at {}, and it is now {}", rfc3339(*.0), rfc3339(*.1))]
    Expired(SystemTime, SystemTime),
    #[error("the certificate is not valid until {}, and it is now {}", rfc3339(*.0), rfc3339(*.1))]
    Early(SystemTime, SystemTime),
    #[error(transparent)]
    Unfit(#[from] BadRoots),
    #[error("the certificate has name constraints, under which SPIFFE IDs cannot be verified")]
    Constrained,
    #[error("what it signs would not verify: {0}")]
    Useless(String),
}

impl Intermediate {
    /// Both are PEM, and may be the same text. The certificates may come in any order.
    pub fn read(
        certificates: &str,
        key: &str,
        domain: &TrustDomain,
        now: SystemTime,
    ) -> Result<Self, ImportError> {
        if certificates.len().max(key.len()) > MAX_TEXT_BYTES {
            return Err(ImportError::TooLarge);
        }
        let key = read_key(key)?;
        let mut others = read_certificates(certificates)?;
        let own = others.extract_if(.., |certificate| certificate.public_key == key.public_key);
        let own =
            own.max_by_key(|certificate| certificate.not_after).ok_or(ImportError::Mismatch)?;
        if !own.may_sign_certificates {
            return Err(ImportError::NotCa);
        } else if own.has_name_constraints {
            return Err(ImportError::Constrained);
        } else if own.not_after <= now {
            return Err(ImportError::Expired(own.not_after, now));
        } else if own.not_before > now + BACKDATING {
            return Err(ImportError::Early(own.not_before, now));
        }
        Roots::new(domain, Roots::FIRST_SEQUENCE, [own.der.to_vec()])?;

        let mut above: Vec<Certificate> = Vec::new();
        while above.len() < MAX_CHAIN
            && let Some(parent) = others
                .iter()
                .position(|candidate| above.last().unwrap_or(&own).is_signed_by(candidate))
        {
            above.push(others.remove(parent));
        }
        let intermediate =
            Self(Anchor { signer: Signer { certificate: own, key }, imported: Some(above) });
        intermediate
            .try_out(domain, now)
            .map_err(|error| ImportError::Useless(error.to_string()))?;
        Ok(intermediate)
    }

    pub fn fingerprint(&self) -> Fingerprint {
        self.0.certificate().fingerprint()
    }

    pub fn expiry(&self) -> SystemTime {
        self.0.certificate().not_after
    }

    /// Its certificates, and its key: just what was used of the text that it was read from.
    pub fn to_pem(&self) -> (String, String) {
        let above = self.0.imported.iter().flatten();
        let certificates = [self.0.certificate()].into_iter().chain(above).map(Certificate::pem);
        (certificates.collect(), self.0.signer.key.pem.to_string())
    }

    fn try_out(
        &self,
        domain: &TrustDomain,
        now: SystemTime,
    ) -> Result<(), Box<dyn std::error::Error>> {
        let ca = Authority::with_intermediate(domain.clone(), self);
        let key = PendingKey::generate()?;
        let subject = Subject::Plane { dns_names: Vec::new() };
        let chain = ca.issue(&subject, key.csr(), Duration::from_secs(60), now)?;
        key.certified(chain, &Trust::default().with_domain(domain.clone(), &ca.roots(), [])?, now)?;
        Ok(())
    }
}

fn read_key(text: &str) -> Result<Key, ImportError> {
    if text.contains("BEGIN ENCRYPTED PRIVATE KEY") || text.contains("4,ENCRYPTED") {
        return Err(ImportError::Encrypted);
    }
    let keys: Result<Vec<_>, _> = PrivateKeyDer::pem_slice_iter(text.as_bytes()).collect();
    match &keys.or(Err(ImportError::KeyType))?[..] {
        [key] => Key::from_der(key).ok_or(ImportError::KeyType),
        _ => Err(ImportError::KeyCount),
    }
}

fn read_certificates(text: &str) -> Result<Vec<Certificate>, ImportError> {
    let found =
        CertificateDer::pem_slice_iter(text.as_bytes()).map(|der| Certificate::from_der(der.ok()?));
    let mut found = found.collect::<Option<Vec<_>>>().ok_or(ImportError::Damaged)?;
    found.sort_by_key(Certificate::fingerprint);
    found.dedup();
    if found.is_empty() { Err(ImportError::NoCertificate) } else { Ok(found) }
}
