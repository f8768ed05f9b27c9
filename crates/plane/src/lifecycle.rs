//! How far this replica has come in starting and stopping.

use std::sync::atomic::{AtomicBool, Ordering};

use tokio_util::sync::CancellationToken;

#[derive(Default)]
pub(crate) struct Lifecycle {
    /// The replica knows its members, and has the other replicas' history.
    pub(crate) has_started: AtomicBool,
    /// Another replica is ready, so callers have somewhere to go when this one stops.
    pub(crate) has_other_replica: AtomicBool,
    pub(crate) stopping: CancellationToken,
}

impl Lifecycle {
    /// The answer to the readiness probe.
    pub(crate) fn is_ready(&self) -> bool {
        self.has_started.load(Ordering::Relaxed) && !self.stopping.is_cancelled()
    }
}
