//! The two documents by which an OIDC verifier finds a plane's JWT keys.

use borough_config::JwtIssuer;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::key::{ALGORITHM, JwtKey};

/// Both paths are relative to the issuer's URL.
pub const DISCOVERY_PATH: &str = ".well-known/openid-configuration";
pub const JWKS_PATH: &str = ".well-known/jwks.json";

/// A JWK set.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Jwks {
    pub keys: Vec<JwtKey>,
}

/// Nobody logs in here, so it names no endpoint but that of the keys, as Kubernetes' own does.
pub fn discovery(issuer: &JwtIssuer) -> Value {
    json!({
        "issuer": issuer,
        "jwks_uri": format!("{issuer}/{JWKS_PATH}"),
        "response_types_supported": ["id_token"],
        "subject_types_supported": ["public"],
        "id_token_signing_alg_values_supported": [ALGORITHM],
        "claims_supported": ["sub", "aud", "exp", "iat", "iss"],
    })
}
