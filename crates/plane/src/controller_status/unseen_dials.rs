//! Pods with programs whose dials no proxy sees. No Egress holds for those.

use borough_api::{coverage::containers_in_words, v1::Coverage};
use borough_config::{Mode, PodUid};

use super::ControllerStatus;

/// What a pod's proxy last reported of them.
#[derive(Debug, Clone, PartialEq)]
pub(crate) struct UnseenDials {
    /// Words that follow the pod's name.
    pub(crate) cause: String,
    pub(crate) remedy: String,
    /// It is so for some containers only.
    pub(crate) is_partial: bool,
}

impl UnseenDials {
    pub(crate) fn of(coverage: &Coverage) -> Option<Self> {
        // nftables redirects the dials of every program, with no launcher.
        if coverage.mode == Mode::Nftables.as_str() || !coverage.has_unlaunched_programs() {
            return None;
        }
        let (cause, is_partial) = if coverage.mode == Mode::Off.as_str() {
            ("has takeover off".to_owned(), false)
        } else if coverage.unlaunched.is_empty() {
            ("has programs that its launcher cannot follow".to_owned(), true)
        } else {
            (format!("runs no launcher in {}", containers_in_words(&coverage.unlaunched)), true)
        };
        Some(Self { cause, remedy: coverage.remedy()?, is_partial })
    }
}

impl ControllerStatus {
    /// Returns whether that changed anything.
    pub(crate) fn set_unseen_dials(&mut self, pod: &PodUid, unseen: Option<UnseenDials>) -> bool {
        let before = match &unseen {
            Some(unseen) => self.unseen_dials.insert(pod.clone(), unseen.clone()),
            None => self.unseen_dials.remove(pod),
        };
        before != unseen
    }
}
