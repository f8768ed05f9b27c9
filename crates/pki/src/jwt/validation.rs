//! Validates a JWT-SVID, by the standard of that name.

use std::time::{SystemTime, UNIX_EPOCH};

use borough_config::TrustDomain;
use data_encoding::BASE64URL_NOPAD;
use ring::signature::{ECDSA_P256_SHA256_FIXED, UnparsedPublicKey};
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::{Map, Value};

use super::key::ALGORITHM;
use crate::SpiffeId;

/// How far the issuer's clock may be ahead of ours.
const CLOCK_SKEW_SECONDS: f64 = 60.0;

#[derive(Debug)]
pub struct ValidJwt {
    pub id: SpiffeId,
    pub claims: Map<String, Value>,
}

/// The rule that a token breaks. It holds nothing of the token.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("the token is not a valid JWT-SVID: {0}")]
pub struct InvalidJwt(&'static str);

/// The standard allows no other field, so a token cannot bring a key of its own.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Header {
    alg: String,
    kid: String,
    typ: Option<String>,
}

impl ValidJwt {
    /// `find_key` gets the trust domain of the token's subject and the ID of a key. It returns that key from
    /// that domain's bundle, as an uncompressed point of P-256.
    pub fn new<'a>(
        token: &str,
        audience: &str,
        now: SystemTime,
        find_key: impl FnOnce(&TrustDomain, &str) -> Option<&'a [u8]>,
    ) -> Result<Self, InvalidJwt> {
        let malformed = InvalidJwt("it does not have three parts in base64url");
        let (signed, signature) = token.rsplit_once('.').ok_or(malformed.clone())?;
        let (header, claims) = signed.split_once('.').ok_or(malformed.clone())?;
        let signature = BASE64URL_NOPAD.decode(signature.as_bytes()).or(Err(malformed))?;

        let header: Header = decode(header)
            .ok_or(InvalidJwt("its header must have alg and kid, and no other field but typ"))?;
        if header.alg != ALGORITHM {
            return Err(InvalidJwt("its algorithm is not ES256"));
        }
        if !matches!(header.typ.as_deref(), None | Some("JWT" | "JOSE")) {
            return Err(InvalidJwt("its type is neither JWT nor JOSE"));
        }
        let claims: Map<String, Value> =
            decode(claims).ok_or(InvalidJwt("its claims are not a JSON object"))?;
        let subject = claims.get("sub").and_then(Value::as_str);
        let id = subject
            .and_then(|subject| subject.parse::<SpiffeId>().ok())
            .filter(|id| id.namespace().is_some())
            .ok_or(InvalidJwt("its subject is not the SPIFFE ID of a workload"))?;

        let key = find_key(&id.trust_domain, &header.kid)
            .ok_or(InvalidJwt("its key is in no bundle that the pod has for its trust domain"))?;
        UnparsedPublicKey::new(&ECDSA_P256_SHA256_FIXED, key)
            .verify(signed.as_bytes(), &signature)
            .or(Err(InvalidJwt("its signature does not verify")))?;

        check_times(&claims, now)?;
        if !lists_audience(&claims, audience) {
            return Err(InvalidJwt("it is for another audience"));
        }
        Ok(Self { id, claims })
    }
}

fn decode<T: DeserializeOwned>(part: &str) -> Option<T> {
    serde_json::from_slice(&BASE64URL_NOPAD.decode(part.as_bytes()).ok()?).ok()
}

fn check_times(claims: &Map<String, Value>, now: SystemTime) -> Result<(), InvalidJwt> {
    let now = now.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs_f64();
    let expiry = claims.get("exp").and_then(Value::as_f64).ok_or(InvalidJwt("it has no expiry"))?;
    if now >= expiry {
        return Err(InvalidJwt("it has expired"));
    }
    let has_come = |start: &Value| start.as_f64().is_some_and(|at| at <= now + CLOCK_SKEW_SECONDS);
    if !claims.get("nbf").is_none_or(has_come) {
        return Err(InvalidJwt("it is not in force yet"));
    }
    Ok(())
}

fn lists_audience(claims: &Map<String, Value>, audience: &str) -> bool {
    match claims.get("aud") {
        Some(Value::String(only)) => only == audience,
        Some(Value::Array(listed)) => listed.iter().any(|each| each == audience),
        _ => false,
    }
}
