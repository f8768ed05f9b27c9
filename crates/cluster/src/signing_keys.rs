//! The public keys that verify ServiceAccount tokens.

use std::{collections::HashMap, time::Duration};

use jsonwebtoken::{
    DecodingKey,
    jwk::{Jwk, JwkSet},
};
use tokio::time::Instant;

/// A key that the cluster has withdrawn is accepted for no longer than this.
pub(crate) const MAX_KEY_AGE: Duration = Duration::from_secs(300);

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
