//! The plane's bundles, in the forms that the Workload API gives them.

use std::collections::BTreeMap;

use borough_api::v1::SvidBundle;
use borough_pki::jwt::jwk_members;
use serde_json::json;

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
///
/// The keys have no `use`. The set holds nothing but keys for JWT-SVIDs, and stock JWT libraries pass over
/// a key whose `use` is not `sig`.
pub(super) fn jwk_set(bundle: &SvidBundle) -> Vec<u8> {
    let keys = bundle.jwt_keys.iter().filter_map(|key| jwk_members(&key.key_id, &key.public_key));
    json!({"keys": Vec::from_iter(keys)}).to_string().into_bytes()
}
