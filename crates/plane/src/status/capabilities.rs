//! Which proxies are too old for a document.

use borough_api::v1::DocumentStatus;
use borough_config::Capabilities;

use super::pending;
use crate::{controller_status::ControllerStatus, directory::PodEntry};

/// The status of a document that requires more than a proxy of `pods` understands. `effect` says
/// what such a proxy does with it.
pub(super) fn needs_newer_proxy<'a>(
    required: Capabilities,
    pods: impl Iterator<Item = &'a PodEntry>,
    controllers: &ControllerStatus,
    effect: &str,
) -> Option<DocumentStatus> {
    let mut too_old = pods
        .map(|entry| (&entry.pod, required.without(controllers.capabilities_of(&entry.pod.uid))))
        .filter(|(_, missing)| !missing.is_empty());
    let (first, missing) = too_old.next()?;
    let others = match too_old.count() {
        0 => String::new(),
        count => format!(" and {count} more"),
    };
    Some(pending(
        "NeedsNewerProxy",
        format!("it needs a newer proxy, with {missing}, in {}{others}: {effect}", first.name),
        format!(
            "Update the proxies with: borough update -n {} | kubectl apply -f -",
            first.account.namespace
        ),
    ))
}
