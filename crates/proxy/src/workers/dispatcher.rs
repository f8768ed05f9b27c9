//! Chooses a worker for each new socket, and moves the socket there.

use std::{
    future::pending,
    io,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicU32, AtomicUsize, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use tokio::{
    net::{TcpStream, UnixStream},
    runtime::Handle,
    sync::watch,
    time::sleep,
};

use super::{
    Work, Workers,
    scaling::{BUSY_PERCENT, SAMPLE_INTERVAL, Scaling},
    threads::{Threads, WorkerId},
};

/// With one worker it is empty, and all work stays where it is.
#[derive(Clone, Default)]
pub(crate) struct Dispatcher(Option<Arc<Shared>>);

struct Shared {
    settings: Workers,
    workers: Box<[Worker]>,
    /// The first so many get new work. The others go on with what they have.
    in_use: watch::Sender<usize>,
    threads: Threads,
}

#[derive(Default)]
struct Worker {
    /// Set when it first gets work. `None` if its thread could not be started.
    runtime: OnceLock<Option<Handle>>,
    /// For how many percent of the last sample it was running.
    load: AtomicU32,
}

/// Dropping it ends the workers' threads, and so closes their connections.
pub(crate) struct Supervisor(Dispatcher);

/// The worker that was chosen for one piece of work.
#[derive(Default)]
pub(crate) struct Placement {
    /// `None` if it is the current one.
    runtime: Option<Handle>,
    assigned: Assigned,
}

/// Counts one piece of work for its worker until it is dropped.
#[derive(Default)]
pub(crate) struct Assigned(Option<Arc<AtomicUsize>>);

/// A socket wakes the runtime with which it is registered, so it has to leave one and join the other.
pub(crate) trait Movable: Sized {
    type Detached: Send + 'static;

    fn detach(self) -> io::Result<Self::Detached>;

    fn attach(detached: Self::Detached) -> io::Result<Self>;
}

impl Dispatcher {
    /// The current runtime becomes the first worker.
    pub(crate) fn start(settings: &Workers) -> (Self, Supervisor) {
        let shared = (settings.most() > 1).then(|| {
            let workers: Box<[Worker]> = (0..settings.most()).map(|_| Worker::default()).collect();
            workers[0].runtime.get_or_init(|| Some(Handle::current()));
            let in_use = watch::Sender::new(if settings.is_fixed { settings.most() } else { 1 });
            Arc::new(Shared {
                settings: settings.clone(),
                workers,
                in_use,
                threads: Threads::default(),
            })
        });
        (Self(shared.clone()), Supervisor(Self(shared)))
    }

    /// How many workers get new work.
    pub(crate) fn in_use(&self) -> usize {
        self.0.as_ref().map_or(1, |shared| *shared.in_use.borrow())
    }

    /// Follows that number. `None` if there is only ever one worker.
    pub(crate) fn subscribe(&self) -> Option<watch::Receiver<usize>> {
        self.0.as_ref().map(|shared| shared.in_use.subscribe())
    }

    /// Among the workers with room, chooses the one that has the least of such work.
    pub(crate) fn place(&self, work: Work) -> Placement {
        self.place_apart(work, &[])
    }

    /// The same, among the workers that are the fewest times in `taken`.
    pub(crate) fn place_apart(&self, work: Work, taken: &[WorkerId]) -> Placement {
        let Some(shared) = &self.0 else { return Placement::default() };
        let gauge = |index: usize| &shared.settings.gauges[index][work as usize];
        let standing = |index: &usize| {
            let times_taken = taken.iter().filter(|worker| worker.0 == *index).count();
            let is_busy = shared.workers[*index].load.load(Relaxed) >= BUSY_PERCENT;
            (times_taken, is_busy, gauge(*index).load(Relaxed))
        };
        let usable = (0..self.in_use()).filter(|index| !shared.workers[*index].has_failed());
        let index = usable.min_by_key(standing).unwrap_or(0);
        let Some(runtime) = shared.runtime_of(index) else { return Placement::default() };
        gauge(index).fetch_add(1, Relaxed);
        Placement {
            runtime: (WorkerId(index) != WorkerId::current()).then(|| runtime.clone()),
            assigned: Assigned(Some(gauge(index).clone())),
        }
    }
}

impl Shared {
    fn runtime_of(&self, index: usize) -> Option<&Handle> {
        let start = || {
            let started = self.threads.start(WorkerId(index));
            match &started {
                Ok(_) => tracing::info!(worker = index, "started a worker"),
                Err(error) => tracing::warn!(%error, "cannot start a worker; going on without it"),
            }
            started.ok()
        };
        self.workers[index].runtime.get_or_init(start).as_ref()
    }

    /// The runtimes keep count of their busy time in any case, so a request pays nothing for this.
    async fn keep_measuring(&self) -> ! {
        let mut scaling = Scaling::default();
        let mut busy_times = vec![Duration::ZERO; self.workers.len()];
        let mut loads = vec![0; self.workers.len()];
        loop {
            let began = Instant::now();
            sleep(SAMPLE_INTERVAL).await;
            let elapsed = began.elapsed().as_micros().max(1);
            for (index, worker) in self.workers.iter().enumerate() {
                let Some(Some(runtime)) = worker.runtime.get() else { continue };
                let total = runtime.metrics().worker_total_busy_duration(0);
                let busy = total.saturating_sub(std::mem::replace(&mut busy_times[index], total));
                loads[index] = (100 * busy.as_micros() / elapsed).min(100) as u32;
                worker.load.store(loads[index], Relaxed);
            }
            if !self.settings.is_fixed {
                self.in_use.send_if_modified(|in_use| {
                    let next = scaling.next(&loads[..*in_use], self.workers.len());
                    std::mem::replace(in_use, next) != next
                });
            }
        }
    }
}

impl Worker {
    fn has_failed(&self) -> bool {
        matches!(self.runtime.get(), Some(None))
    }
}

impl Supervisor {
    /// Keeps the number of workers in step with their load. A task's panic ends only that task. If a whole
    /// worker ends, this returns, and the proxy has to stop too, since it would lose a share of its calls.
    pub(crate) async fn run(&self) -> io::Error {
        let Some(shared) = &self.0.0 else { return pending().await };
        tokio::select! {
            () = shared.threads.ended.cancelled() => io::Error::other("a worker's thread has ended"),
            never = shared.keep_measuring() => never,
        }
    }

    #[cfg(test)]
    pub(super) fn stop_threads(&self) {
        drop(Self(self.0.clone()));
    }
}

impl Drop for Supervisor {
    fn drop(&mut self) {
        if let Some(shared) = &self.0.0 {
            shared.threads.stop();
        }
    }
}

impl Placement {
    /// Keeps the work on the current worker, if that is the chosen one.
    pub(crate) fn into_local(self) -> Result<Assigned, Self> {
        if self.runtime.is_none() { Ok(self.assigned) } else { Err(self) }
    }

    /// Calls `start` on the chosen worker. The tasks that it spawns run there.
    pub(crate) fn run(self, start: impl FnOnce(Assigned) + Send + 'static) {
        let Self { runtime, assigned } = self;
        match runtime {
            Some(runtime) => run_on(&runtime, Box::new(move || start(assigned))),
            None => start(assigned),
        }
    }

    /// The same, with a socket. If that cannot be moved, it is closed.
    pub(crate) fn hand_over<S: Movable>(
        self,
        socket: S,
        start: impl FnOnce(S, Assigned) + Send + 'static,
    ) {
        let Self { runtime, assigned } = self;
        let Some(runtime) = runtime else { return start(socket, assigned) };
        let detached = socket.detach();
        let attach = move || match detached.and_then(S::attach) {
            Ok(socket) => start(socket, assigned),
            Err(error) => tracing::debug!(%error, "cannot move a connection to its worker"),
        };
        run_on(&runtime, Box::new(attach));
    }
}

/// It takes a box, so that the program has the code of only one such task.
fn run_on(runtime: &Handle, start: Box<dyn FnOnce() + Send>) {
    runtime.spawn(async move { start() });
}

impl Drop for Assigned {
    fn drop(&mut self) {
        if let Some(gauge) = &self.0 {
            gauge.fetch_sub(1, Relaxed);
        }
    }
}

impl Movable for TcpStream {
    type Detached = std::net::TcpStream;

    fn detach(self) -> io::Result<Self::Detached> {
        self.into_std()
    }

    fn attach(detached: Self::Detached) -> io::Result<Self> {
        Self::from_std(detached)
    }
}

impl Movable for UnixStream {
    type Detached = std::os::unix::net::UnixStream;

    fn detach(self) -> io::Result<Self::Detached> {
        self.into_std()
    }

    fn attach(detached: Self::Detached) -> io::Result<Self> {
        Self::from_std(detached)
    }
}
