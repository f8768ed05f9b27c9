//! A CA's key, and the signing of certificates with it.

use std::sync::Arc;

use rcgen::{
    CertificateParams, Issuer, KeyIdMethod, KeyPair, PublicKeyData, SignatureAlgorithm, SigningKey,
    SubjectPublicKeyInfo,
};
use rustls::{
    SignatureScheme,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
};
use x509_parser::prelude::{FromDer, X509CertificationRequest};

use super::certificate::{Certificate, to_pem};
use crate::crypto::new_key;

/// Places among the fields of a `TBSCertificate`.
const ISSUER_FIELD: usize = 3;
const SUBJECT_FIELD: usize = 5;

#[derive(Clone)]
pub(super) struct Signer {
    pub(super) certificate: Certificate,
    pub(super) key: Key,
}

/// Loaded by rustls, which takes SEC1 and PKCS#1 where rcgen takes only PKCS#8.
#[derive(Clone)]
pub(super) struct Key {
    pub(super) pem: Arc<str>,
    /// The `SubjectPublicKeyInfo`, in DER.
    pub(super) public_key: Vec<u8>,
    algorithm: &'static SignatureAlgorithm,
    inner: Arc<dyn rustls::sign::Signer>,
}

/// Lets rcgen lay out a certificate that is signed later.
struct Unsigned(&'static SignatureAlgorithm);

impl Key {
    pub(super) fn from_pem(text: &str) -> Option<Self> {
        Self::from_der(&PrivateKeyDer::from_pem_slice(text.as_bytes()).ok()?)
    }

    pub(super) fn from_der(der: &PrivateKeyDer<'_>) -> Option<Self> {
        let key = rustls::crypto::ring::sign::any_supported_type(der).ok()?;
        let (inner, algorithm) = [
            (SignatureScheme::ECDSA_NISTP256_SHA256, &rcgen::PKCS_ECDSA_P256_SHA256),
            (SignatureScheme::ECDSA_NISTP384_SHA384, &rcgen::PKCS_ECDSA_P384_SHA384),
            (SignatureScheme::RSA_PKCS1_SHA256, &rcgen::PKCS_RSA_SHA256),
        ]
        .into_iter()
        .find_map(|(scheme, algorithm)| Some((key.choose_scheme(&[scheme])?, algorithm)))?;
        let label = match der {
            PrivateKeyDer::Pkcs1(_) => "RSA PRIVATE KEY",
            PrivateKeyDer::Sec1(_) => "EC PRIVATE KEY",
            _ => "PRIVATE KEY",
        };
        Some(Self {
            pem: to_pem(label, der.secret_der()).into(),
            public_key: key.public_key()?.to_vec(),
            algorithm,
            inner: inner.into(),
        })
    }
}

impl Signer {
    /// `None` unless the two belong together.
    pub(super) fn new(certificate: Certificate, key: Key) -> Option<Self> {
        (certificate.public_key == key.public_key).then_some(Self { certificate, key })
    }

    pub(super) fn self_signed(params: &CertificateParams) -> Result<Self, rcgen::Error> {
        let key = new_key()?;
        Self::of_new(params.self_signed(&key)?.der().clone(), &key)
    }

    pub(super) fn sign_new_key(&self, params: &CertificateParams) -> Result<Self, rcgen::Error> {
        let key = new_key()?;
        Self::of_new(self.sign(params, &key, None)?, &key)
    }

    /// Names must match byte for byte along a chain, and rcgen cannot write one that repeats an
    /// attribute, such as `DC=corp,DC=example`. So it makes a draft, and the names are put in.
    pub(super) fn sign(
        &self,
        params: &CertificateParams,
        key: &impl PublicKeyData,
        subject: Option<&[u8]>,
    ) -> Result<CertificateDer<'static>, rcgen::Error> {
        let mut params = params.clone();
        let mut own = CertificateParams::default();
        params.use_authority_key_identifier_extension = self.certificate.key_id.is_some();
        own.key_identifier_method =
            KeyIdMethod::PreSpecified(self.certificate.key_id.clone().unwrap_or_default());
        let draft = params.signed_by(key, &Issuer::new(own, Unsigned(self.key.algorithm)))?;

        let parts = split(draft.der())?;
        let mut fields = split(&parts[0])?;
        fields[ISSUER_FIELD].clone_from(&self.certificate.subject);
        if let Some(subject) = subject {
            fields[SUBJECT_FIELD] = subject.to_vec();
        }
        let signed = join(&fields);
        let signature = self.key.inner.sign(&signed).or(Err(rcgen::Error::RingUnspecified))?;
        let signature =
            yasna::construct_der(|out| out.write_bitvec_bytes(&signature, 8 * signature.len()));
        Ok(join(&[signed, parts[1].clone(), signature]).into())
    }

    fn of_new(der: CertificateDer<'static>, key: &KeyPair) -> Result<Self, rcgen::Error> {
        let parts = Certificate::from_der(der).zip(Key::from_pem(&key.serialize_pem()));
        parts
            .and_then(|(certificate, key)| Self::new(certificate, key))
            .ok_or(rcgen::Error::CouldNotParseCertificate)
    }
}

impl PublicKeyData for Unsigned {
    fn der_bytes(&self) -> &[u8] {
        &[]
    }

    fn algorithm(&self) -> &'static SignatureAlgorithm {
        self.0
    }
}

impl SigningKey for Unsigned {
    fn sign(&self, _: &[u8]) -> Result<Vec<u8>, rcgen::Error> {
        Ok(Vec::new())
    }
}

/// The key of a CSR that proves possession of it. rcgen's own CSR parser is no use here: it copies
/// the requested names and usages.
pub(super) fn key_of_csr(csr: &[u8]) -> Option<SubjectPublicKeyInfo> {
    let (_, csr) = X509CertificationRequest::from_der(csr).ok()?;
    csr.verify_signature().ok()?;
    let key =
        SubjectPublicKeyInfo::from_der(csr.certification_request_info.subject_pki.raw).ok()?;
    [&rcgen::PKCS_ECDSA_P256_SHA256, &rcgen::PKCS_ECDSA_P384_SHA384, &rcgen::PKCS_ED25519]
        .contains(&key.algorithm())
        .then_some(key)
}

/// The members of a DER `SEQUENCE`.
fn split(der: &[u8]) -> Result<Vec<Vec<u8>>, rcgen::Error> {
    yasna::parse_der(der, |reader| reader.collect_sequence_of(|member| member.read_der()))
        .or(Err(rcgen::Error::CouldNotParseCertificate))
}

fn join(members: &[Vec<u8>]) -> Vec<u8> {
    yasna::construct_der(|out| {
        out.write_sequence(|out| members.iter().for_each(|member| out.next().write_der(member)))
    })
}
