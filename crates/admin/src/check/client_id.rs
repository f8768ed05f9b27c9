//! Whether every proxy keeps callers from naming themselves to its app.

use borough_api::v1::HealthResponse;
use borough_config::{Capability, Namespace, PlaneRef, client_id::HEADER};
use serde_json::json;

use super::{finding::Finding, health::some_of};

/// Says nothing if they all do.
pub(super) fn examine(
    health: &HealthResponse,
    plane: &PlaneRef,
    namespace: &Namespace,
) -> Option<Finding> {
    let too_old = health.proxies.iter().filter(|proxy| proxy.lacks_client_id);
    let pods = Vec::from_iter(too_old.map(|proxy| proxy.pod.as_str()));
    if pods.is_empty() {
        return None;
    }
    let detail = format!(
        "any caller can forge {HEADER} where the proxy lacks {}: {}",
        Capability::ClientId.name(),
        some_of(&pods)
    );
    let remedy = format!(
        "No app there may trust that header until the proxies are updated with: \
         borough update -n {namespace} --plane {plane} | kubectl apply -f -"
    );
    let extra = Some(json!({"pods": pods}));
    Some(Finding { extra, ..Finding::warning("client-id", detail, remedy) })
}
