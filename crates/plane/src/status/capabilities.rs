//! Which proxies are too old for a document.

use borough_api::v1::DocumentStatus;
use borough_config::{Capabilities, PodUid};

use super::{Board, pending};
use crate::directory::PodEntry;

impl Board {
    /// Returns whether that changed anything.
    pub(crate) fn set_capabilities(&mut self, pod: &PodUid, capabilities: Capabilities) -> bool {
        if capabilities == Capabilities::all() {
            return self.older_proxies.remove(pod).is_some();
        }
        self.older_proxies.insert(pod.clone(), capabilities) != Some(capabilities)
    }

    /// A proxy that has not connected yet is taken to be of this release.
    pub(crate) fn capabilities_of(&self, pod: &PodUid) -> Capabilities {
        self.older_proxies.get(pod).copied().unwrap_or_else(Capabilities::all)
    }
}

/// The status of a document that requires more than a proxy of `pods` understands. `effect` says
/// what such a proxy does with it.
pub(super) fn needs_newer_proxy<'a>(
    required: Capabilities,
    pods: impl Iterator<Item = &'a PodEntry>,
    board: &Board,
    effect: &str,
) -> Option<DocumentStatus> {
    let mut too_old = pods
        .map(|entry| (&entry.pod, required.without(board.capabilities_of(&entry.pod.uid))))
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
