//! What `check` asks of the plane.

use borough_api::v1::HealthResponse;
use borough_config::VERSION;

use super::store::Store;
use crate::{access::StatPermit, ca::Ca, directory::Directory};

pub(super) fn health(
    permit: &StatPermit,
    ca: &Ca,
    store: &Store,
    directory: &Directory,
) -> HealthResponse {
    let member = directory.member(permit.namespace());
    let mut proxies = store.proxies(permit, directory);
    proxies.sort_by(|a, b| a.pod.cmp(&b.pod));
    HealthResponse {
        version: VERSION.to_owned(),
        trust_domain: ca.trust_domain().to_string(),
        root_expiry: Some(ca.root_expiry().into()),
        issuer_expiry: Some(ca.issuer_expiry().into()),
        watch_errors: member.map(|member| member.watch_errors.clone()).unwrap_or_default(),
        proxies,
        uncaptured_services: member.map(|member| member.uncaptured.clone()).unwrap_or_default(),
    }
}
