//! Starts and stops the threads of the workers after the first.

use std::{
    cell::Cell,
    io,
    sync::mpsc,
    thread::{self, JoinHandle},
};

use parking_lot::Mutex;
use tokio::runtime::{self, Handle};
use tokio_util::sync::CancellationToken;

/// A worker with tasks of its own to run looks for those from other threads after this many. At tokio's
/// 31, new connections would queue for a busy one.
const POLLS_PER_REMOTE_TASK: u32 = 7;

thread_local! {
    static CURRENT: Cell<WorkerId> = const { Cell::new(WorkerId(0)) };
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct WorkerId(pub(super) usize);

#[derive(Default)]
pub(super) struct Threads {
    started: Mutex<Vec<JoinHandle<()>>>,
    /// Ends all threads. It also fires when one of them ends by itself.
    pub(super) ended: CancellationToken,
}

impl WorkerId {
    pub(crate) fn current() -> Self {
        CURRENT.get()
    }
}

impl Threads {
    /// Blocks until the new thread has its runtime. That is made there, since one that is made here could
    /// not be dropped here if the thread failed to start.
    pub(super) fn start(&self, worker: WorkerId) -> io::Result<Handle> {
        let (report, outcome) = mpsc::sync_channel(1);
        let ended = self.ended.clone();
        let run = move || {
            CURRENT.set(worker);
            let mut builder = runtime::Builder::new_current_thread();
            builder.enable_all().global_queue_interval(POLLS_PER_REMOTE_TASK);
            let runtime = match builder.build() {
                Ok(runtime) => runtime,
                Err(error) => return drop(report.send(Err(error))),
            };
            let _end_all = ended.clone().drop_guard();
            let _ = report.send(Ok(runtime.handle().clone()));
            runtime.block_on(ended.cancelled());
            // This drops its tasks, and does not wait for a lookup of a name.
            runtime.shutdown_background();
        };
        let thread = thread::Builder::new().name(format!("worker-{}", worker.0)).spawn(run)?;
        self.started.lock().push(thread);
        outcome.recv().map_err(io::Error::other)?
    }

    pub(super) fn stop(&self) {
        self.ended.cancel();
        let started = std::mem::take(&mut *self.started.lock());
        for thread in started {
            let _ = thread.join();
        }
    }
}
