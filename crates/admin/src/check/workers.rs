//! How many workers the proxies use.

use borough_api::v1::{HealthResponse, ProxyHealth};

use super::{finding::Finding, health::some_of};

/// Says nothing while no proxy may have more than one.
pub(super) fn examine(health: &HealthResponse) -> Option<Finding> {
    let describe = |proxy: &ProxyHealth| {
        format!("{} uses {} of {}", proxy.pod, proxy.workers, proxy.max_workers)
    };
    let several = health.proxies.iter().filter(|proxy| proxy.connected && proxy.max_workers > 1);
    let lines = Vec::from_iter(several.map(describe));
    let lines = Vec::from_iter(lines.iter().map(String::as_str));
    (!lines.is_empty()).then(|| Finding::ok("workers", some_of(&lines)))
}
