//! The threads that a replica runs on.

use std::{io, num::NonZeroUsize};

use tokio::runtime::{Builder, Runtime};

/// A pod with no CPU limit sees all the cores of its node, and each busy thread keeps some memory.
const MAX_CORES: NonZeroUsize = NonZeroUsize::new(8).expect("not zero");

/// The cores that this process may run on, and no more than the whole ones of its CPU limit.
pub fn available_cores() -> NonZeroUsize {
    std::thread::available_parallelism().unwrap_or(NonZeroUsize::MIN)
}

/// A runtime for [`run`](super::run). With one core it starts no thread. With more, tasks have a thread for
/// each, and the calling thread is left to the probes, the Lease, the CA and the plane's own namespace.
pub fn runtime(cores: NonZeroUsize) -> io::Result<Runtime> {
    if cores == NonZeroUsize::MIN {
        return Builder::new_current_thread().enable_all().build();
    }
    Builder::new_multi_thread().worker_threads(cores.min(MAX_CORES).get()).enable_all().build()
}

#[cfg(test)]
mod tests {
    use tokio::runtime::RuntimeFlavor;

    use super::*;

    fn with_cores(cores: usize) -> Runtime {
        runtime(cores.try_into().unwrap()).unwrap()
    }

    #[test]
    fn a_plane_with_one_core_starts_no_thread() {
        assert_eq!(with_cores(1).handle().runtime_flavor(), RuntimeFlavor::CurrentThread);
    }

    #[test]
    fn a_plane_has_a_thread_for_each_core_up_to_the_limit() {
        assert_eq!([2, 96].map(|cores| with_cores(cores).metrics().num_workers()), [2, 8]);
    }
}
