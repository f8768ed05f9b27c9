//! The threads that carry traffic. Each *worker* has a runtime of its own, so a connection, its tunnel
//! and their buffers stay on one core.
//!
//! The first worker is the thread that runs the proxy. It also listens, and talks to the plane. The
//! [`Dispatcher`] gives each accepted socket to a worker, where it stays until it closes. All limits are in
//! state that the workers share, so they hold for the whole proxy.

mod dispatcher;
mod scaling;
mod system;
#[cfg(test)]
mod tests;
mod threads;

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::Relaxed},
};

use borough_config::{MAX_WORKERS, WorkerCount};

pub(crate) use self::{
    dispatcher::{Assigned, Dispatcher},
    threads::WorkerId,
};

/// With no CPU limit, the node's cores say nothing of how many are meant for this pod.
const MAX_WITH_NO_LIMIT: usize = 4;

/// How many workers a proxy may have. Clones show what each of them carries.
#[derive(Debug, Clone)]
pub struct Workers {
    /// Whether all are in use from the start. Otherwise their number follows the load.
    is_fixed: bool,
    gauges: Arc<[Gauges]>,
}

/// Each kind is spread by itself, as one tunnel may weigh as much as hundreds of connections.
#[derive(Debug, Clone, Copy)]
pub enum Work {
    /// One of the app's own, or one in plaintext.
    Connection,
    /// One that a proxy has dialled to here.
    Tunnel,
    /// One between two gateways.
    Link,
}

/// How much of each kind of work one worker has.
type Gauges = [Arc<AtomicUsize>; 3];

impl Workers {
    pub fn fixed(count: WorkerCount) -> Self {
        Self::new(count.get(), true)
    }

    /// For a proxy that is a container's only program. `chosen` is the number in the pod's spec.
    pub fn of_container(chosen: Option<WorkerCount>) -> Self {
        match chosen {
            Some(count) => Self::fixed(count),
            None => Self::new(most_within(system::cpu_limit(), system::allowed_cores()), false),
        }
    }

    pub fn most(&self) -> usize {
        self.gauges.len()
    }

    /// How many each worker has now. A proxy with only one worker does not count.
    pub fn carrying(&self, work: Work) -> Vec<usize> {
        self.gauges.iter().map(|gauges| gauges[work as usize].load(Relaxed)).collect()
    }

    fn new(most: usize, is_fixed: bool) -> Self {
        Self { is_fixed, gauges: (0..most).map(|_| Gauges::default()).collect() }
    }
}

impl Default for Workers {
    fn default() -> Self {
        Self::new(1, true)
    }
}

/// `cpu_limit` is in whole cores.
fn most_within(cpu_limit: Option<usize>, allowed_cores: Option<usize>) -> usize {
    cpu_limit.unwrap_or(MAX_WITH_NO_LIMIT).min(allowed_cores.unwrap_or(1)).clamp(1, MAX_WORKERS)
}
