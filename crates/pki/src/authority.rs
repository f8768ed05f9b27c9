//! A plane's CA: a root, an issuer under it, and the leaves that the issuer signs.

use std::time::{Duration, SystemTime};

use borough_config::{AccountName, Namespace, PodUid, TrustDomain};
use humantime::format_rfc3339_seconds as rfc3339;
use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa,
    Issuer, KeyPair, KeyUsagePurpose, SanType, SerialNumber, SubjectPublicKeyInfo,
};
use ring::rand::SystemRandom;
use rustls::pki_types::{CertificateDer, pem::PemObject};
use x509_parser::prelude::{FromDer, X509Certificate, X509CertificationRequest};

use crate::{SpiffeId, peer};

const DAY: Duration = Duration::from_secs(24 * 60 * 60);
const ROOT_LIFETIME: Duration = DAY.saturating_mul(3650);
const ISSUER_LIFETIME: Duration = DAY.saturating_mul(365);
/// Certificates start this early, for peers whose clocks are behind.
const BACKDATING: Duration = Duration::from_secs(5 * 60);

/// The CA. It has no `Debug`, so that its keys cannot reach a log.
pub struct Authority {
    pub(crate) trust_domain: TrustDomain,
    pub(crate) root: Signer,
    pub(crate) issuer: Signer,
}

/// Whom a leaf is for. Everything in the leaf but its key follows from this.
#[derive(Debug, Clone)]
pub enum Subject {
    /// The DNS names are for clients that do not know SPIFFE.
    Plane {
        dns_names: Vec<String>,
    },
    Pod {
        namespace: Namespace,
        account: AccountName,
        uid: PodUid,
    },
}

#[derive(Debug, thiserror::Error)]
pub enum IssueError {
    #[error("the request is not a signed PKCS#10 CSR for a P-256, P-384 or Ed25519 key")]
    Csr,
    #[error("the issuer expired at {}, and it is now {}", rfc3339(*.expired), rfc3339(*.now))]
    IssuerExpired { expired: SystemTime, now: SystemTime },
    #[error("cannot make a certificate: {0}")]
    Signing(#[from] rcgen::Error),
}

impl Authority {
    pub fn generate(trust_domain: TrustDomain, now: SystemTime) -> Result<Self, IssueError> {
        let root_key = new_key()?;
        let root = ca_params(&trust_domain, "root", 1, now, ROOT_LIFETIME)?;
        let root = Signer::new(root.self_signed(&root_key)?.pem(), root_key)?;

        let issuer_key = new_key()?;
        let issuer = ca_params(&trust_domain, "issuer", 0, now, ISSUER_LIFETIME)?;
        let issuer = Signer::new(issuer.signed_by(&issuer_key, &root.signing)?.pem(), issuer_key)?;
        Ok(Self { trust_domain, root, issuer })
    }

    /// Signs a leaf for the key in `csr`, and returns it followed by its issuer.
    pub fn issue(
        &self,
        subject: &Subject,
        csr: &[u8],
        lifetime: Duration,
        now: SystemTime,
    ) -> Result<Vec<CertificateDer<'static>>, IssueError> {
        if now >= self.issuer.not_after {
            return Err(IssueError::IssuerExpired { expired: self.issuer.not_after, now });
        }
        let key = public_key(csr).ok_or(IssueError::Csr)?;
        let mut leaf = base_params(now, self.issuer.not_after.min(now + lifetime))?;
        leaf.is_ca = IsCa::ExplicitNoCa;
        leaf.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        leaf.extended_key_usages =
            vec![ExtendedKeyUsagePurpose::ServerAuth, ExtendedKeyUsagePurpose::ClientAuth];

        let trust_domain = self.trust_domain.clone();
        let id = match subject {
            Subject::Plane { dns_names } => {
                for name in dns_names {
                    leaf.subject_alt_names.push(SanType::DnsName(name.as_str().try_into()?));
                }
                SpiffeId::plane(trust_domain)
            }
            Subject::Pod { namespace, account, uid } => {
                leaf.distinguished_name.push(DnType::from_oid(&peer::POD_UID_OID), uid.as_str());
                SpiffeId::workload(trust_domain, namespace.clone(), account.clone())
            }
        };
        leaf.subject_alt_names.push(SanType::URI(id.to_string().try_into()?));

        let leaf = leaf.signed_by(&key, &self.issuer.signing)?;
        Ok(vec![leaf.der().clone(), self.issuer.der.clone()])
    }

    pub fn trust_domain(&self) -> &TrustDomain {
        &self.trust_domain
    }

    pub fn roots(&self) -> Vec<CertificateDer<'static>> {
        vec![self.root.der.clone()]
    }

    pub fn roots_pem(&self) -> &str {
        &self.root.pem
    }

    pub fn root_expiry(&self) -> SystemTime {
        self.root.not_after
    }

    pub fn issuer_expiry(&self) -> SystemTime {
        self.issuer.not_after
    }
}

/// A CA certificate with its key.
pub(crate) struct Signer {
    pub(crate) pem: String,
    pub(crate) der: CertificateDer<'static>,
    pub(crate) signing: Issuer<'static, KeyPair>,
    not_after: SystemTime,
}

impl Signer {
    pub(crate) fn new(pem: String, key: KeyPair) -> Result<Self, rcgen::Error> {
        let malformed = rcgen::Error::CouldNotParseCertificate;
        let der = CertificateDer::from_pem_slice(pem.as_bytes()).or(Err(malformed.clone()))?;
        let not_after = peer::not_after(&X509Certificate::from_der(&der).or(Err(malformed))?.1);
        let signing = Issuer::from_ca_cert_der(&der, key)?;
        Ok(Self { pem, der, signing, not_after })
    }
}

/// P-256 by name: rcgen's own choice is P-384, which costs ring many times the work.
pub(crate) fn new_key() -> Result<KeyPair, rcgen::Error> {
    KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256)
}

/// The key of a CSR that proves possession of it. rcgen's own CSR parser is no use here: it copies
/// the requested names and usages.
fn public_key(csr: &[u8]) -> Option<SubjectPublicKeyInfo> {
    let (_, csr) = X509CertificationRequest::from_der(csr).ok()?;
    csr.verify_signature().ok()?;
    let key =
        SubjectPublicKeyInfo::from_der(csr.certification_request_info.subject_pki.raw).ok()?;
    [&rcgen::PKCS_ECDSA_P256_SHA256, &rcgen::PKCS_ECDSA_P384_SHA384, &rcgen::PKCS_ED25519]
        .contains(&rcgen::PublicKeyData::algorithm(&key))
        .then_some(key)
}

fn ca_params(
    trust_domain: &TrustDomain,
    role: &str,
    path_length: u8,
    now: SystemTime,
    lifetime: Duration,
) -> Result<CertificateParams, rcgen::Error> {
    let mut ca = base_params(now, now + lifetime)?;
    ca.distinguished_name.push(DnType::CommonName, format!("Borough {role}"));
    // CAs with one name would look to a verifier like candidates for each other's chains.
    let serial = ca.serial_number.as_ref().map(|serial| serial.to_string().replace(':', ""));
    ca.distinguished_name.push(DnType::OrganizationalUnitName, serial.unwrap_or_default());
    ca.subject_alt_names = vec![SanType::URI(format!("spiffe://{trust_domain}").try_into()?)];
    ca.is_ca = IsCa::Ca(BasicConstraints::Constrained(path_length));
    ca.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
    Ok(ca)
}

fn base_params(now: SystemTime, not_after: SystemTime) -> Result<CertificateParams, rcgen::Error> {
    let serial = ring::rand::generate::<[u8; 16]>(&SystemRandom::new());
    let serial = serial.or(Err(rcgen::Error::RingUnspecified))?.expose();

    let mut params = CertificateParams::default();
    params.serial_number = Some(SerialNumber::from_slice(&serial));
    params.not_before = (now - BACKDATING).into();
    params.not_after = not_after.into();
    params.use_authority_key_identifier_extension = true;
    params.distinguished_name = DistinguishedName::new();
    params.distinguished_name.push(DnType::OrganizationName, "Borough");
    Ok(params)
}
