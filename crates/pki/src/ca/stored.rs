//! The CA as it is kept in its Secret: one versioned JSON document.

use std::{
    collections::BTreeMap,
    time::{Duration, SystemTime},
};

use borough_config::{Revocation, TrustDomain};
use serde::{Deserialize, Serialize};

use super::{
    Anchor, Authority, Pending, Revoked,
    certificate::Certificate,
    jwt_keys::JwtKeys,
    signer::{Key, Signer},
};
use crate::Fingerprint;

const VERSION: u32 = 2;
/// The lifetime of every leaf under version 1, which did not store it.
const VERSION_1_LEAF: Duration = Duration::from_secs(24 * 3600);

/// No case quotes the document, which holds keys.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum StoredCaError {
    #[error("it is not a whole CA document (line {line}, column {column})")]
    Malformed { line: usize, column: usize },
    #[error("it has version {0}, and this release reads up to version {VERSION}; upgrade Borough")]
    Version(u32),
    #[error("the certificate or the key of its {0} is damaged")]
    Damaged(&'static str),
    #[error("the key of its {0} does not match the certificate")]
    KeyMismatch(&'static str),
    #[error("its issuer was not signed by its root")]
    BrokenChain,
}

impl StoredCaError {
    /// Whether a later release wrote the CA, which is then not damaged and must not be replaced.
    pub fn is_later_version(&self) -> bool {
        matches!(self, Self::Version(version) if *version > VERSION)
    }
}

#[derive(Deserialize)]
struct Versioned {
    version: u32,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Version1 {
    trust_domain: TrustDomain,
    root: Pair,
    issuer: Pair,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Document {
    version: u32,
    trust_domain: TrustDomain,
    sequence: u64,
    lineage: Fingerprint,
    root: Pair,
    issuer: Option<Pair>,
    next: Option<Waiting<Pair>>,
    retiring: Vec<Waiting<String>>,
    bridges: Vec<String>,
    longest_leaf_seconds: u32,
    revoked: BTreeMap<Revocation, Revoked>,
    disowned_keys: Vec<Fingerprint>,
    applied_orders: Vec<String>,
    backed_up_root: Option<Fingerprint>,
    /// A release that knows no JWT keys passes over them, so they need no new version.
    #[serde(default, skip_serializing_if = "JwtKeys::is_empty")]
    jwt_keys: JwtKeys,
}

/// All in PEM.
#[derive(Serialize, Deserialize)]
struct Pair {
    certificate: String,
    key: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    imported: Option<Vec<String>>,
}

#[derive(Serialize, Deserialize)]
struct Waiting<T> {
    root: T,
    #[serde(with = "humantime_serde")]
    since: SystemTime,
    #[serde(with = "humantime_serde")]
    forced: Option<SystemTime>,
}

impl Authority {
    /// The document to store. It holds the private keys.
    pub fn to_stored(&self) -> Vec<u8> {
        let anchor = |anchor: &Anchor| Pair::new(&anchor.signer, anchor.imported.as_deref());
        let document = Document {
            version: VERSION,
            trust_domain: self.trust_domain.clone(),
            sequence: self.sequence,
            lineage: self.lineage,
            root: anchor(&self.root),
            issuer: self.issuer.as_ref().map(|issuer| Pair::new(issuer, None)),
            next: self.next.as_ref().map(|next| Waiting::new(next, anchor)),
            retiring: self.retiring.iter().map(|old| Waiting::new(old, Certificate::pem)).collect(),
            bridges: self.bridges.iter().map(Certificate::pem).collect(),
            longest_leaf_seconds: self.longest_leaf.as_secs().try_into().unwrap_or(u32::MAX),
            revoked: self.revoked.clone(),
            disowned_keys: self.disowned.clone(),
            applied_orders: self.applied.clone(),
            backed_up_root: self.backed_up,
            jwt_keys: self.jwt.clone(),
        };
        serde_json::to_vec_pretty(&document).expect("the keys are text")
    }

    pub fn from_stored(stored: &[u8]) -> Result<Self, StoredCaError> {
        let ca = match parse::<Versioned>(stored)?.version {
            1 => parse::<Version1>(stored)?.open()?,
            VERSION => parse::<Document>(stored)?.open()?,
            other => return Err(StoredCaError::Version(other)),
        };
        let is_whole = match (&ca.issuer, &ca.root.imported) {
            (Some(issuer), None) => issuer.certificate.is_signed_by(ca.root.certificate()),
            (issuer, imported) => issuer.is_none() && imported.is_some(),
        };
        is_whole.then_some(ca).ok_or(StoredCaError::BrokenChain)
    }
}

impl Version1 {
    fn open(self) -> Result<Authority, StoredCaError> {
        let ca = Authority::of_root(self.trust_domain, self.root.open("root")?);
        Ok(Authority {
            issuer: Some(self.issuer.open("issuer")?.signer),
            longest_leaf: VERSION_1_LEAF,
            ..ca
        })
    }
}

impl Document {
    fn open(self) -> Result<Authority, StoredCaError> {
        let retiring =
            self.retiring.into_iter().map(|old| old.open(|pem| certificate(&pem, "retiring root")));
        Ok(Authority {
            trust_domain: self.trust_domain,
            sequence: self.sequence,
            lineage: self.lineage,
            root: self.root.open("root")?,
            issuer: self
                .issuer
                .map(|pair| pair.open("issuer"))
                .transpose()?
                .map(|anchor| anchor.signer),
            next: self.next.map(|next| next.open(|pair| pair.open("next root"))).transpose()?,
            retiring: retiring.collect::<Result<_, _>>()?,
            bridges: certificates(&self.bridges, "bridge")?,
            longest_leaf: Duration::from_secs(self.longest_leaf_seconds.into()),
            revoked: self.revoked,
            disowned: self.disowned_keys,
            applied: self.applied_orders,
            backed_up: self.backed_up_root,
            jwt: self.jwt_keys,
        })
    }
}

impl Pair {
    fn new(signer: &Signer, imported: Option<&[Certificate]>) -> Self {
        Self {
            certificate: signer.certificate.pem(),
            key: signer.key.pem.to_string(),
            imported: imported.map(|above| above.iter().map(Certificate::pem).collect()),
        }
    }

    fn open(self, role: &'static str) -> Result<Anchor, StoredCaError> {
        let key = Key::from_pem(&self.key).ok_or(StoredCaError::Damaged(role))?;
        let signer = Signer::new(certificate(&self.certificate, role)?, key);
        Ok(Anchor {
            signer: signer.ok_or(StoredCaError::KeyMismatch(role))?,
            imported: self.imported.map(|above| certificates(&above, role)).transpose()?,
        })
    }
}

impl<T> Waiting<T> {
    fn new<U>(pending: &Pending<U>, write: impl Fn(&U) -> T) -> Self {
        Self { root: write(&pending.root), since: pending.since, forced: pending.forced }
    }

    fn open<U>(
        self,
        read: impl Fn(T) -> Result<U, StoredCaError>,
    ) -> Result<Pending<U>, StoredCaError> {
        Ok(Pending { root: read(self.root)?, since: self.since, forced: self.forced })
    }
}

fn certificate(pem: &str, role: &'static str) -> Result<Certificate, StoredCaError> {
    Certificate::from_pem(pem).ok_or(StoredCaError::Damaged(role))
}

fn certificates(pems: &[String], role: &'static str) -> Result<Vec<Certificate>, StoredCaError> {
    pems.iter().map(|pem| certificate(pem, role)).collect()
}

fn parse<'a, T: Deserialize<'a>>(stored: &'a [u8]) -> Result<T, StoredCaError> {
    serde_json::from_slice(stored)
        .map_err(|error| StoredCaError::Malformed { line: error.line(), column: error.column() })
}
