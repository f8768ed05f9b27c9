//! A private JWT key, and the tokens that it signs.

use std::{
    sync::Arc,
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use borough_config::JwtIssuer;
use data_encoding::BASE64URL_NOPAD;
use ring::{
    rand::SystemRandom,
    signature::{ECDSA_P256_SHA256_FIXED_SIGNING, EcdsaKeyPair, KeyPair},
};
use rustls::pki_types::{PrivatePkcs8KeyDer, pem::PemObject};
use serde::{Deserialize, Deserializer, Serialize, Serializer, de::Error};
use serde_json::{Value, json};

use super::{
    audiences::Audiences,
    key::{ALGORITHM, JwtKey},
};
use crate::{SpiffeId, crypto::new_key};

/// Nothing can take a token back, so it is short.
pub const JWT_LIFETIME: Duration = Duration::from_secs(5 * 60);

/// Its serde form is the private key, in PEM. It has no `Debug`, so that the key cannot reach a log.
#[derive(Clone)]
pub(crate) struct JwtSigner {
    pub(crate) public: JwtKey,
    pem: Arc<str>,
    pair: Arc<EcdsaKeyPair>,
}

/// A signed token. It has no `Debug` either.
pub struct JwtSvid {
    pub token: String,
    pub key_id: String,
    pub expiry: SystemTime,
}

impl JwtSigner {
    pub(crate) fn generate() -> Result<Self, rcgen::Error> {
        Self::from_pem(&new_key()?.serialize_pem()).ok_or(rcgen::Error::CouldNotParseKeyPair)
    }

    fn from_pem(pem: &str) -> Option<Self> {
        let der = PrivatePkcs8KeyDer::from_pem_slice(pem.as_bytes()).ok()?;
        let algorithm = &ECDSA_P256_SHA256_FIXED_SIGNING;
        let pair =
            EcdsaKeyPair::from_pkcs8(algorithm, der.secret_pkcs8_der(), &SystemRandom::new())
                .ok()?;
        let public = JwtKey::of_own(pair.public_key().as_ref());
        Some(Self { public, pem: pem.into(), pair: Arc::new(pair) })
    }

    /// `None` if the system gives no random numbers.
    pub(crate) fn sign(
        &self,
        issuer: &JwtIssuer,
        subject: &SpiffeId,
        audiences: &Audiences,
        now: SystemTime,
    ) -> Option<JwtSvid> {
        let issued_at = now.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs();
        let expires_at = issued_at + JWT_LIFETIME.as_secs();
        let header = json!({"alg": ALGORITHM, "kid": self.public.id(), "typ": "JWT"});
        let claims = json!({
            "iss": issuer,
            "sub": subject.to_string(),
            "aud": audiences.as_slice(),
            "iat": issued_at,
            "exp": expires_at,
        });
        let encode = |part: Value| BASE64URL_NOPAD.encode(part.to_string().as_bytes());
        let signed = format!("{}.{}", encode(header), encode(claims));
        let signature = self.pair.sign(&SystemRandom::new(), signed.as_bytes()).ok()?;
        Some(JwtSvid {
            token: format!("{signed}.{}", BASE64URL_NOPAD.encode(signature.as_ref())),
            key_id: self.public.id().to_owned(),
            expiry: UNIX_EPOCH + Duration::from_secs(expires_at),
        })
    }
}

impl Serialize for JwtSigner {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        out.serialize_str(&self.pem)
    }
}

impl<'de> Deserialize<'de> for JwtSigner {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        Self::from_pem(&String::deserialize(input)?)
            .ok_or_else(|| D::Error::custom("it is not a P-256 key in PKCS#8"))
    }
}
