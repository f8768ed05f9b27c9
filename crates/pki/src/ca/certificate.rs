//! A CA's certificate, with the parts of it that signing and rotating need.

use std::time::{Duration, SystemTime};

use rustls::pki_types::{CertificateDer, pem::PemObject};
use x509_parser::prelude::{FromDer, ParsedExtension, X509Certificate};

use crate::{Fingerprint, peer};

#[derive(Clone, PartialEq)]
pub(super) struct Certificate {
    pub(super) der: CertificateDer<'static>,
    pub(super) not_before: SystemTime,
    pub(super) not_after: SystemTime,
    /// The subject in DER, as the certificate has it.
    pub(super) subject: Vec<u8>,
    /// The subject as text.
    pub(super) name: String,
    /// The `SubjectPublicKeyInfo`, in DER.
    pub(super) public_key: Vec<u8>,
    pub(super) key_id: Option<Vec<u8>>,
    pub(super) may_sign_certificates: bool,
    pub(super) has_name_constraints: bool,
}

impl Certificate {
    pub(super) fn from_der(der: CertificateDer<'static>) -> Option<Self> {
        let ([], parsed) = X509Certificate::from_der(&der).ok()? else { return None };
        let key_id =
            parsed.iter_extensions().find_map(|extension| match extension.parsed_extension() {
                ParsedExtension::SubjectKeyIdentifier(id) => Some(id.0.to_vec()),
                _ => None,
            });
        let usage = parsed.key_usage().ok()?;
        Some(Self {
            not_before: parsed.validity().not_before.to_datetime().into(),
            not_after: peer::not_after(&parsed),
            subject: parsed.subject().as_raw().to_vec(),
            name: parsed.subject().to_string(),
            public_key: parsed.public_key().raw.to_vec(),
            key_id,
            may_sign_certificates: parsed.is_ca()
                && usage.is_some_and(|usage| usage.value.key_cert_sign()),
            has_name_constraints: !matches!(parsed.name_constraints(), Ok(None)),
            der: der.clone(),
        })
    }

    pub(super) fn from_pem(text: &str) -> Option<Self> {
        Self::from_der(CertificateDer::from_pem_slice(text.as_bytes()).ok()?)
    }

    pub(super) fn pem(&self) -> String {
        to_pem("CERTIFICATE", &self.der)
    }

    pub(super) fn fingerprint(&self) -> Fingerprint {
        Fingerprint::of(&self.der)
    }

    /// A digest of the public key, which all certificates of that key share.
    pub(super) fn key_digest(&self) -> Fingerprint {
        Fingerprint::of(&self.public_key)
    }

    pub(super) fn life(&self) -> Duration {
        self.not_after.duration_since(self.not_before).unwrap_or_default()
    }

    pub(super) fn is_signed_by(&self, parent: &Self) -> bool {
        let parsed = X509Certificate::from_der(&self.der)
            .and_then(|(_, child)| Ok((child, X509Certificate::from_der(&parent.der)?.1)));
        parsed
            .is_ok_and(|(child, parent)| child.verify_signature(Some(parent.public_key())).is_ok())
    }
}

pub(super) fn to_pem(label: &str, der: &[u8]) -> String {
    let config = pem::EncodeConfig::new().set_line_ending(pem::LineEnding::LF);
    pem::encode_config(&pem::Pem::new(label, der), config)
}
