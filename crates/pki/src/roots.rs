//! A trust domain's roots and JWT keys as they pass between planes, and the SPIFFE bundle format.

use std::{fmt, str::FromStr, time::SystemTime};

use borough_config::{
    TrustDomain, TrustRecord,
    document::{Flaw, Jwk, SpiffeBundle, holds_private_key},
};
use data_encoding::{BASE64, BASE64URL_NOPAD, HEXLOWER_PERMISSIVE};
use humantime::format_rfc3339_seconds as rfc3339;
use ring::digest::{SHA256, SHA256_OUTPUT_LEN, digest};
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use serde_json::{Value, json};
use x509_parser::{
    prelude::{FromDer, X509Certificate},
    public_key::PublicKey,
};

use crate::{
    RootSet,
    jwt::{JwtKey, MAX_JWT_KEYS, oidc::Jwks},
    peer,
};

pub const MAX_ROOTS: usize = 4;
const MAX_ROOT_BYTES: usize = 4096;
const X509_SVID: &str = "x509-svid";

/// One to [`MAX_ROOTS`] CA certificates that are fit to be a trust domain's anchors, and its
/// JWT keys if it has any.
#[derive(Debug, Clone, PartialEq)]
pub struct Roots {
    /// Grows with each change.
    pub sequence: u64,
    roots: Vec<Root>,
    jwt_keys: Vec<JwtKey>,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Root {
    pub der: CertificateDer<'static>,
    pub not_after: SystemTime,
    /// Its public key, as the members of a JWK.
    key: Value,
}

/// The SHA-256 of a certificate's DER.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Fingerprint([u8; SHA256_OUTPUT_LEN]);

/// No case quotes what it refuses.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum BadRoots {
    #[error("there must be 1 to {MAX_ROOTS} roots, each with `use: {X509_SVID}` and an `x5c`")]
    Count,
    #[error("{}", Flaw::private_key())]
    PrivateKey,
    #[error("a root is not an X.509 certificate of up to {MAX_ROOT_BYTES} bytes")]
    Malformed,
    #[error("the root {0} is not a CA's certificate")]
    NotCa(Fingerprint),
    #[error("the root {0} has a key that is not P-256, P-384 or RSA")]
    KeyType(Fingerprint),
    #[error("the root {0} names a trust domain other than {1}")]
    OtherDomain(Fingerprint, TrustDomain),
    #[error("the root {} expired at {}; ask the peer for a new bundle", .0, rfc3339(*.1))]
    Expired(Fingerprint, SystemTime),
}

impl Roots {
    /// The sequence number of a CA's first roots.
    pub const FIRST_SEQUENCE: u64 = 1;

    pub fn new(
        domain: &TrustDomain,
        sequence: u64,
        certificates: impl IntoIterator<Item = Vec<u8>>,
    ) -> Result<Self, BadRoots> {
        let roots = certificates.into_iter().take(MAX_ROOTS + 1).map(|der| Root::new(domain, der));
        let roots = roots.collect::<Result<Vec<_>, _>>()?;
        (1..=MAX_ROOTS)
            .contains(&roots.len())
            .then_some(Self { sequence, roots, jwt_keys: Vec::new() })
            .ok_or(BadRoots::Count)
    }

    /// Keeps the first [`MAX_JWT_KEYS`], and of those with one ID the first.
    pub fn with_jwt_keys(mut self, keys: impl IntoIterator<Item = JwtKey>) -> Self {
        self.jwt_keys.clear();
        for key in keys.into_iter().take(MAX_JWT_KEYS) {
            if self.jwt_keys.iter().all(|known| known.id() != key.id()) {
                self.jwt_keys.push(key);
            }
        }
        // Which key signs is no part of a bundle, so their order must not make two bundles differ.
        self.jwt_keys.sort_by(|a, b| a.id().cmp(b.id()));
        self
    }

    pub fn of_record(record: &TrustRecord) -> Result<Self, BadRoots> {
        let roots = RootSet::of_record(record).or(Err(BadRoots::Malformed))?.roots;
        let roots = roots.iter().map(|der| der.to_vec());
        let jwks: Jwks = serde_json::from_str(&record.jwks).unwrap_or_default();
        Ok(Self::new(&record.trust_domain, record.sequence, roots)?.with_jwt_keys(jwks.keys))
    }

    /// As the X.509-SVID standard says: entries of other uses, and all of `x5c` but its first, are
    /// passed over. So are JWT keys of a kind that Borough does not use.
    pub fn of_bundle(domain: &TrustDomain, bundle: &SpiffeBundle) -> Result<Self, BadRoots> {
        let decode =
            |text: &String| BASE64.decode(text.replace(char::is_whitespace, "").as_bytes());
        let members = |key: &Jwk| {
            key.parameters
                .values()
                .filter_map(Value::as_str)
                .map(str::to_owned)
                .chain(key.x5c.clone())
                .collect::<Vec<_>>()
        };
        if bundle
            .keys
            .iter()
            .flat_map(members)
            .flat_map(|text| decode(&text))
            .any(|bytes| is_private_key(&bytes))
        {
            return Err(BadRoots::PrivateKey);
        }
        let entries = bundle.keys.iter().filter(|key| key.usage == X509_SVID);
        let roots =
            entries.filter_map(|key| key.x5c.first()).map(decode).collect::<Result<Vec<_>, _>>();
        let roots = Self::new(domain, bundle.spiffe_sequence, roots.or(Err(BadRoots::Malformed))?)?;
        Ok(roots.with_jwt_keys(bundle.keys.iter().filter_map(JwtKey::of_bundle_entry)))
    }

    pub fn to_bundle(&self) -> SpiffeBundle {
        let entry = |root: &Root| Jwk {
            usage: X509_SVID.to_owned(),
            parameters: root.key.as_object().cloned().unwrap_or_default(),
            x5c: vec![BASE64.encode(&root.der)],
        };
        let jwt_keys = self.jwt_keys.iter().map(JwtKey::to_bundle_entry);
        SpiffeBundle {
            spiffe_sequence: self.sequence,
            spiffe_refresh_hint: None,
            keys: self.roots.iter().map(entry).chain(jwt_keys).collect(),
        }
    }

    pub fn check_expiry(&self, now: SystemTime) -> Result<(), BadRoots> {
        match self.roots.iter().find(|root| root.not_after < now) {
            Some(root) => Err(BadRoots::Expired(root.fingerprint(), root.not_after)),
            None => Ok(()),
        }
    }

    /// The verifier does not look at an anchor's dates, so it is given these alone.
    pub fn unexpired(&self, now: SystemTime) -> Vec<CertificateDer<'static>> {
        self.roots
            .iter()
            .filter(|root| now <= root.not_after)
            .map(|root| root.der.clone())
            .collect()
    }

    pub fn iter(&self) -> impl Iterator<Item = &Root> {
        self.roots.iter()
    }

    pub fn jwt_keys(&self) -> &[JwtKey] {
        &self.jwt_keys
    }

    /// Whether the two differ in nothing but their JWT keys, if at all.
    pub fn has_same_roots(&self, other: &Self) -> bool {
        self.sequence == other.sequence && self.roots == other.roots
    }
}

impl Root {
    fn new(domain: &TrustDomain, der: Vec<u8>) -> Result<Self, BadRoots> {
        let der = CertificateDer::from(der);
        let certificate = match X509Certificate::from_der(&der) {
            Ok(([], certificate)) if der.len() <= MAX_ROOT_BYTES => certificate,
            _ => return Err(BadRoots::Malformed),
        };
        webpki::anchor_from_trusted_cert(&der).or(Err(BadRoots::Malformed))?;
        let fingerprint = Fingerprint::of(&der);
        if !certificate.is_ca() {
            return Err(BadRoots::NotCa(fingerprint));
        }
        let named = peer::only_uri(&certificate).and_then(|uri| uri.strip_prefix("spiffe://"));
        if named.is_some_and(|named| named != domain.as_str()) {
            return Err(BadRoots::OtherDomain(fingerprint, domain.clone()));
        }
        let key = jwk_members(&certificate).ok_or(BadRoots::KeyType(fingerprint))?;
        Ok(Self { not_after: peer::not_after(&certificate), key, der })
    }

    pub fn fingerprint(&self) -> Fingerprint {
        Fingerprint::of(&self.der)
    }
}

fn jwk_members(certificate: &X509Certificate<'_>) -> Option<Value> {
    let text = |bytes: &[u8]| BASE64URL_NOPAD.encode(bytes);
    match certificate.public_key().parsed().ok()? {
        PublicKey::EC(point) => {
            let coordinates = point.data().strip_prefix(&[4])?;
            let curve = match coordinates.len() {
                64 => "P-256",
                96 => "P-384",
                _ => return None,
            };
            let (x, y) = coordinates.split_at(coordinates.len() / 2);
            Some(json!({"kty": "EC", "crv": curve, "x": text(x), "y": text(y)}))
        }
        PublicKey::RSA(key) => {
            let unsigned = |number: &[u8]| text(number.strip_prefix(&[0]).unwrap_or(number));
            Some(json!({"kty": "RSA", "n": unsigned(key.modulus), "e": unsigned(key.exponent)}))
        }
        _ => None,
    }
}

/// Whether the bytes are a private key: in DER, or in PEM as a Secret holds it.
fn is_private_key(bytes: &[u8]) -> bool {
    PrivateKeyDer::try_from(bytes).is_ok() || holds_private_key(&String::from_utf8_lossy(bytes))
}

impl Fingerprint {
    pub fn of(der: &[u8]) -> Self {
        Self(digest(&SHA256, der).as_ref().try_into().expect("SHA-256 has this length"))
    }
}

impl FromStr for Fingerprint {
    type Err = &'static str;

    /// Reads a fingerprint, also as OpenSSL prints it: in capitals and with colons.
    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let text = text.trim().to_ascii_lowercase();
        let digits = text.strip_prefix("sha256:").unwrap_or(&text).replace(':', "");
        let bytes = HEXLOWER_PERMISSIVE
            .decode(digits.as_bytes())
            .ok()
            .and_then(|bytes| bytes.try_into().ok());
        bytes.map(Self).ok_or("a fingerprint is sha256: and 64 hexadecimal digits")
    }
}

impl fmt::Display for Fingerprint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "sha256:{}", HEXLOWER_PERMISSIVE.encode(&self.0))
    }
}

impl serde::Serialize for Fingerprint {
    fn serialize<S: serde::Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        out.collect_str(self)
    }
}

impl<'de> serde::Deserialize<'de> for Fingerprint {
    fn deserialize<D: serde::Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        String::deserialize(input)?.parse().map_err(serde::de::Error::custom)
    }
}
