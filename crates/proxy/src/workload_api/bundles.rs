//! The plane's bundles, in the forms that the Workload API gives them.

use std::collections::BTreeMap;

use borough_api::v1::{JwtKey, SvidBundle};
use data_encoding::BASE64URL_NOPAD;
use serde_json::{Value, json};

const COORDINATE_BYTES: usize = 32;

pub(super) fn by_trust_domain<'a>(
    bundles: impl IntoIterator<Item = &'a SvidBundle>,
    encode: fn(&SvidBundle) -> Vec<u8>,
) -> BTreeMap<String, Vec<u8>> {
    let entry = |bundle: &SvidBundle| (format!("spiffe://{}", bundle.trust_domain), encode(bundle));
    bundles.into_iter().map(entry).collect()
}

pub(super) fn roots(bundle: &SvidBundle) -> Vec<u8> {
    bundle.x509_roots.concat()
}

/// A peer of an earlier release has no keys, and gets an empty set.
pub(super) fn jwk_set(bundle: &SvidBundle) -> Vec<u8> {
    let keys = Vec::from_iter(bundle.jwt_keys.iter().filter_map(jwk));
    json!({"keys": keys}).to_string().into_bytes()
}

/// It has no `use`. The set holds nothing but keys for JWT-SVIDs, and stock JWT libraries pass over a key
/// whose `use` is not `sig`.
fn jwk(key: &JwtKey) -> Option<Value> {
    let point = key.public_key.strip_prefix(&[4])?;
    let (x, y) = point.split_at_checked(COORDINATE_BYTES).filter(|(x, y)| x.len() == y.len())?;
    Some(json!({
        "kty": "EC",
        "kid": key.key_id,
        "crv": "P-256",
        "x": BASE64URL_NOPAD.encode(x),
        "y": BASE64URL_NOPAD.encode(y),
    }))
}
