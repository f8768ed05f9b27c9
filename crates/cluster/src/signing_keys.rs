//! The public keys that verify ServiceAccount tokens.

use std::collections::HashMap;

use jsonwebtoken::{
    DecodingKey,
    jwk::{Jwk, JwkSet},
};
use tokio::time::Instant;

/// The cluster's issuer and its public keys.
pub struct SigningKeys {
    pub(crate) issuer: String,
    pub(crate) by_id: HashMap<String, DecodingKey>,
    pub(crate) fetched: Instant,
}

impl SigningKeys {
    pub(crate) fn new(issuer: String, jwks: &JwkSet) -> Self {
        let usable =
            |key: &Jwk| Some((key.common.key_id.clone()?, DecodingKey::from_jwk(key).ok()?));
        Self {
            issuer,
            by_id: jwks.keys.iter().filter_map(usable).collect(),
            fetched: Instant::now(),
        }
    }
}
