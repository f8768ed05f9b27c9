//! The CA as it is kept in its Secret: one versioned JSON document.

use borough_config::TrustDomain;
use rcgen::{KeyPair, PublicKeyData};
use serde::{Deserialize, Serialize};
use x509_parser::prelude::{FromDer, X509Certificate};

use crate::{Authority, authority::Signer};

const VERSION: u32 = 1;

/// No case quotes the document, which holds keys.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum StoredCaError {
    #[error("it is not a whole CA document (line {line}, column {column})")]
    Malformed { line: usize, column: usize },
    #[error("it has version {0}, and this release reads version {VERSION}; upgrade the plane")]
    Version(u32),
    #[error("the certificate or the key of its {0} is damaged")]
    Damaged(&'static str),
    #[error("the key of its {0} does not match the certificate")]
    KeyMismatch(&'static str),
    #[error("its issuer was not signed by its root")]
    BrokenChain,
}

impl Authority {
    /// The document to store. It holds the private keys.
    pub fn to_stored(&self) -> Vec<u8> {
        let pair = |signer: &Signer| Pair {
            certificate: signer.pem.clone(),
            key: signer.signing.key().serialize_pem(),
        };
        let document = Document {
            version: VERSION,
            trust_domain: self.trust_domain.clone(),
            root: pair(&self.root),
            issuer: pair(&self.issuer),
        };
        serde_json::to_vec_pretty(&document).expect("strings and a number always serialize")
    }

    pub fn from_stored(stored: &[u8]) -> Result<Self, StoredCaError> {
        let Versioned { version } = parse(stored)?;
        if version != VERSION {
            return Err(StoredCaError::Version(version));
        }
        let document: Document = parse(stored)?;
        let root = document.root.into_signer("root")?;
        let issuer = document.issuer.into_signer("issuer")?;
        parsed(&issuer, "issuer")?
            .verify_signature(Some(parsed(&root, "root")?.public_key()))
            .map_err(|_| StoredCaError::BrokenChain)?;
        Ok(Self { trust_domain: document.trust_domain, root, issuer })
    }
}

#[derive(Deserialize)]
struct Versioned {
    version: u32,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Document {
    version: u32,
    trust_domain: TrustDomain,
    root: Pair,
    issuer: Pair,
}

/// PEM, with the key as PKCS#8.
#[derive(Serialize, Deserialize)]
struct Pair {
    certificate: String,
    key: String,
}

impl Pair {
    fn into_signer(self, role: &'static str) -> Result<Signer, StoredCaError> {
        let signer = KeyPair::from_pem(&self.key)
            .and_then(|key| Signer::new(self.certificate, key))
            .map_err(|_| StoredCaError::Damaged(role))?;
        if parsed(&signer, role)?.public_key().raw != signer.signing.key().subject_public_key_info()
        {
            return Err(StoredCaError::KeyMismatch(role));
        }
        Ok(signer)
    }
}

fn parsed<'a>(
    signer: &'a Signer,
    role: &'static str,
) -> Result<X509Certificate<'a>, StoredCaError> {
    let parsed =
        X509Certificate::from_der(&signer.der).map_err(|_| StoredCaError::Damaged(role))?;
    Ok(parsed.1)
}

fn parse<'a, T: Deserialize<'a>>(stored: &'a [u8]) -> Result<T, StoredCaError> {
    serde_json::from_slice(stored)
        .map_err(|error| StoredCaError::Malformed { line: error.line(), column: error.column() })
}
