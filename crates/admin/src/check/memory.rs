//! Whether proxies have lately refused calls for lack of memory.

use std::time::Duration;

use borough_api::{
    Client, refusals,
    v1::{StatRequest, StatRow},
};
use borough_config::{
    keys,
    policy::{Reason, Refusal},
};

use super::{finding::Finding, health::some_of};

const WINDOW_MINUTES: u64 = 10;

pub(super) async fn examine(client: &Client) -> Option<Finding> {
    let window = Duration::from_secs(60 * WINDOW_MINUTES).try_into().ok();
    match client.stat(StatRequest { window, ..StatRequest::default() }).await {
        Ok(stat) => shortage(&stat.rows),
        Err(error) => Some(Finding::skipped("memory", format!("cannot read the metrics: {error}"))),
    }
}

fn shortage(rows: &[StatRow]) -> Option<Finding> {
    let for_memory = Refusal { reason: Reason::Memory, is_enforced: true };
    let mut names = Vec::new();
    let mut refused = 0_u64;
    for row in rows {
        if let Some(count) = refusals::of_messages(&row.refusals).get(&for_memory) {
            names.extend(row.resource.as_ref().map(|resource| resource.name.as_str()));
            refused = refused.saturating_add(*count);
        }
    }
    (refused > 0).then(|| {
        Finding::warning(
            "memory",
            format!(
                "the proxies of {} ran short of memory in the last {WINDOW_MINUTES} minutes, and refused \
                 {refused} of their heaviest callers' connections and requests",
                some_of(&names)
            ),
            format!(
                "`borough edges --window {WINDOW_MINUTES}m` names those callers. If their load is as it \
                 should be, raise the pod's annotation {}, and inject again.",
                keys::PROXY_MEMORY_LIMIT
            ),
        )
    })
}
