//! How far this replica has come in starting and stopping.

use std::sync::atomic::{AtomicBool, Ordering};

use tokio_util::{sync::CancellationToken, task::TaskTracker};

#[derive(Default)]
pub(crate) struct Lifecycle {
    /// The replica knows its members, and has the other replicas' history.
    pub(crate) has_started: AtomicBool,
    /// Another replica is ready, so callers have somewhere to go when this one stops.
    pub(crate) has_other_replica: AtomicBool,
    /// The replica is cut off from the API server, and another is not.
    pub(crate) stands_aside: AtomicBool,
    pub(crate) stopping: CancellationToken,
    /// Work that a replica which is stopping waits for.
    pub(crate) last_work: TaskTracker,
}

impl Lifecycle {
    /// The answer to the readiness probe.
    pub(crate) fn is_ready(&self) -> bool {
        self.has_started.load(Ordering::Relaxed)
            && !self.stands_aside.load(Ordering::Relaxed)
            && !self.stopping.is_cancelled()
    }
}
