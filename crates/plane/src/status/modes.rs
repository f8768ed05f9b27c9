//! The statuses that a Policy and an Egress share.

use borough_api::{units, v1::DocumentStatus};
use borough_config::document::Kind;

use super::{pending, ready};

pub(super) fn no_pods(is_enforcing: bool) -> DocumentStatus {
    let detail =
        if is_enforcing { "it is not in force: it selects no pod" } else { "it selects no pod" };
    pending("NoPods", detail, "Compare its selector with `kubectl get pods --show-labels`.")
}

pub(super) fn enforcing(pods: usize) -> DocumentStatus {
    ready("Enforcing", format!("it is enforced for {}", units::count(pods, "pod")))
}

/// `others` are the documents of this kind that share a pod with it: each one's name, and whether it is
/// enforcing.
pub(super) fn auditing<'a>(
    kind: Kind,
    pods: usize,
    others: impl Iterator<Item = (&'a str, bool)>,
) -> DocumentStatus {
    let pods = units::count(pods, "pod");
    match others.max_by_key(|(_, is_enforcing)| *is_enforcing) {
        Some((name, true)) => pending(
            "Overlaps",
            format!(
                "it shows and allows nothing for pods that the enforcing {kind} {name} selects"
            ),
            "Enforce it, or narrow its selector.",
        ),
        Some((name, false)) => ready(
            "Auditing",
            format!("it audits {pods} together with {name}, so enforce them together"),
        ),
        None => ready("Auditing", format!("it audits {pods}, and refuses nothing")),
    }
}
