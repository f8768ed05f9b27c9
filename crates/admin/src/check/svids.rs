//! The plane's JWT keys, and the bundles that pods ask for. What is wrong with a hosted copy of the keys
//! comes among the CA's concerns.

use borough_api::v1::HealthResponse;
use borough_config::keys;

use super::Finding;

/// Says nothing of a plane whose release has no JWT-SVIDs.
pub(super) fn examine(health: &HealthResponse) -> Vec<Finding> {
    let issuer = &health.jwt_issuer;
    if issuer.is_empty() {
        return Vec::new();
    }
    let of_keys = match health.jwt_key_ids.first() {
        Some(key) => Finding::ok("svid", format!("JWT-SVIDs of {issuer} are signed by {key}")),
        None => Finding::warning(
            "svid",
            "the CA has no JWT key, so apps get no JWT-SVIDs",
            "Finish the upgrade: the replica that writes makes the key once it is of this release.",
        ),
    };
    let remedy = format!(
        "See `borough federation status`, or take that peer out of the annotation {}.",
        keys::WORKLOAD_API_PEERS
    );
    let withheld =
        health.withheld_bundles.iter().map(|detail| Finding::warning("svid", detail, &remedy));
    std::iter::once(of_keys).chain(withheld).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::check::finding::Status;

    #[test]
    fn a_missing_key_and_a_withheld_bundle_are_warnings() {
        let statuses = |health: &HealthResponse| {
            Vec::from_iter(examine(health).iter().map(|finding| finding.status))
        };
        let mut health = HealthResponse::default();
        assert_eq!(statuses(&health), []);
        health.jwt_issuer = "https://id.example.test".into();
        assert_eq!(statuses(&health), [Status::Warning]);
        health.jwt_key_ids.push("k1".into());
        health.withheld_bundles.push("web-1 gets no bundle".into());
        assert_eq!(statuses(&health), [Status::Ok, Status::Warning]);
    }
}
