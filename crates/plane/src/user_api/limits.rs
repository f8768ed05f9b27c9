//! Tells a member which of the plane's limits it has reached.

use borough_api::v1::LimitReached;
use borough_config::Namespace;

use crate::{
    directory::Directory,
    scheduler::{Limit, Party, Scheduler},
};

/// The name of the limits on a member's objects. A breach of one is a state, and is not counted.
pub(super) const OBJECTS: &str = "objects";

pub(super) fn reached(
    namespace: &Namespace,
    directory: &Directory,
    scheduler: &Scheduler,
) -> Vec<LimitReached> {
    let breaches = directory.member(namespace).into_iter().flat_map(|member| &member.breaches);
    let breaches = breaches.map(|breach| LimitReached {
        name: OBJECTS.into(),
        is_failure: true,
        detail: breach.clone(),
        remedy: "Delete some, make them smaller, or move some to another namespace.".into(),
    });
    let party = Party::Member(namespace.clone());
    let recent =
        Limit::ALL.into_iter().filter(|limit| scheduler.limit_hits.of(&party, *limit).is_recent());
    let recent = recent.map(|limit| {
        let (effect, remedy) = explained(limit);
        LimitReached {
            name: limit.as_str().into(),
            is_failure: false,
            detail: format!("in the last minute the plane has {effect} of {namespace}"),
            remedy: remedy.into(),
        }
    });
    breaches.chain(recent).collect()
}

/// What the plane did, and what the member can do.
fn explained(limit: Limit) -> (&'static str, &'static str) {
    match limit {
        Limit::Cpu => (
            "throttled the work",
            "It takes more than its share of the CPU. The metric borough_work_seconds_total says whether its objects, proxies or queries do.",
        ),
        Limit::Connections => (
            "closed or refused connections",
            "Look for a pod or a client that opens many connections to the plane.",
        ),
        Limit::Certificates => (
            "refused certificates to pods",
            "They ask too fast, as pods that keep restarting do. The plane's audit trail names them.",
        ),
        Limit::Discovery => (
            "ended stalled streams to proxies",
            "They do not read their updates. Look for pods or nodes that are short of CPU, or cut off.",
        ),
        Limit::Reports => (
            "held back reports",
            "Its proxies report too much, or too slowly. Its metrics come late until that ends.",
        ),
        Limit::Reviews => (
            "refused to review tokens from pods",
            "Look for a client that sends many different tokens. A ticket needs no review.",
        ),
    }
}
