//! The proxy's one budget of memory, which its callers share.
//!
//! Every connection has an [`Account`], and all that it makes the proxy hold is charged to that. A charge
//! cannot fail, since windows have promised the room already. Instead, a *review* adds the accounts up
//! whenever they have grown by a step, and `shares` decides who has to make do with less or has to go.
//!
//! The data path touches only its own account. It writes to what all connections share just when that
//! account grows past its highest level since the last review.

mod account;
mod heap;
mod shares;
mod socket_buffers;
mod system;
#[cfg(test)]
mod tests;

use std::{
    net::IpAddr,
    sync::{
        Arc, Weak,
        atomic::{AtomicIsize, AtomicU64, AtomicUsize, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use borough_api::listen;
use borough_pki::PeerIdentity;
use parking_lot::Mutex;
use tokio::sync::{Notify, Semaphore};

pub(crate) use self::account::{Account, Charge, SocketCharge};
use self::{account::Ledger, heap::Heap, socket_buffers::SocketBuffers};

const MIB: usize = 1 << 20;
/// The limit that `inject` gives a proxy.
const DEFAULT_LIMIT: usize = 128 * MIB;
/// A proxy whose cgroup shows no limit keeps to this, so that a caller cannot fill the node either.
const LIMIT_OF_UNLIMITED: usize = 1024 * MIB;
/// The room for the program, its view of the mesh and its metrics.
const FIXED_NEEDS: usize = 16 * MIB;
/// What the kernel keeps for a socket with empty buffers.
const SOCKET_BYTES: usize = 4096;
/// The kernel's buffers fill with no help from the proxy, so they are reviewed by the clock too.
const BUSY_INTERVAL: Duration = Duration::from_millis(50);
const QUIET_INTERVAL: Duration = Duration::from_secs(1);
/// A quiet proxy is reviewed out of turn once its accounts have grown by this much.
const QUIET_STEP: usize = 256 * 1024;
/// Reviews can follow each other closely, and need not each read the system's files.
const SHORTEST_READING_INTERVAL: Duration = Duration::from_millis(5);
/// A reading holds up all requests for a moment, so under a light load it is rare.
const LIGHT_READING_INTERVAL: Duration = Duration::from_millis(900);
const MAX_LIGHT_ACCOUNTS: usize = 64;
/// A connection that has borrowed a large buffer is over this.
const MAX_LIGHT_ACCOUNT_BYTES: usize = 64 * 1024;
/// A container can be resized while it runs.
const LIMIT_READING_INTERVAL: Duration = Duration::from_secs(5);

/// How much memory a proxy has. Clones show how much of it the connections hold.
#[derive(Debug, Clone)]
pub struct Memory {
    limit: usize,
    /// Whether the process and its cgroup hold nothing but this proxy.
    owns_process: bool,
    /// Gives the allocator's free pages back to the kernel.
    trim_heap: fn(),
    gauges: Arc<Gauges>,
}

#[derive(Debug, Default)]
struct Gauges {
    used: AtomicUsize,
    peak: AtomicUsize,
}

/// On whose behalf the proxy holds a connection.
#[derive(Debug, Clone)]
pub(crate) enum Caller {
    /// The pod's own app.
    App,
    Meshed(Arc<PeerIdentity>),
    Plaintext(IpAddr),
}

#[derive(Clone)]
pub(crate) struct Budget(Arc<Shared>);

struct Shared {
    memory: Memory,
    /// The budget at the start, from which the allowances are derived.
    first_size: usize,
    /// What one socket is charged. It is more than it takes if descriptors would run out before memory.
    socket_cost: usize,
    mirror_room: Arc<Semaphore>,
    count_refusal: Box<dyn Fn(&Caller) + Send + Sync>,
    /// How much the accounts may grow until the next review.
    step_left: AtomicIsize,
    /// The number of reviews so far, which serves as a clock that costs nothing to read.
    reviews: AtomicU64,
    /// The accounts that were opened since the last review.
    opened: Mutex<Vec<Weak<Ledger>>>,
    reviewer: Mutex<Reviewer>,
    became_busy: Notify,
}

struct Reviewer {
    ledgers: Vec<Weak<Ledger>>,
    socket_buffers: SocketBuffers,
    limit: usize,
    limit_read_at: Instant,
    heap: Heap,
    /// Whether any account was open when the system was last read.
    had_accounts: bool,
    read_at: Option<Instant>,
    is_busy: bool,
}

impl Memory {
    /// For a proxy that shares its process with other work.
    pub fn limited_to(limit: usize) -> Self {
        Self { limit, owns_process: false, trim_heap: || (), gauges: Arc::default() }
    }

    /// For a proxy that is a container's only program. Its limit is its cgroup's. `declared` is the one
    /// in the pod's spec, for a sandbox that hides the cgroup. If there is none, Kubernetes passes the
    /// node's whole memory for it, or 0 if it does not know that.
    pub fn of_container(declared: Option<usize>, trim_heap: fn()) -> Self {
        let fallback =
            declared.filter(|limit| *limit > 0).unwrap_or(usize::MAX).min(LIMIT_OF_UNLIMITED);
        let limit = system::cgroup_limit().unwrap_or(fallback);
        Self { owns_process: true, trim_heap, ..Self::limited_to(limit) }
    }

    /// How much the connections may hold together.
    pub fn budget(&self) -> usize {
        budget_within(self.limit)
    }

    /// What they held at the last review, with the kernel's buffers.
    pub fn used(&self) -> usize {
        self.gauges.used.load(Relaxed)
    }

    /// The most that any review has found.
    pub fn peak(&self) -> usize {
        self.gauges.peak.load(Relaxed)
    }
}

impl Default for Memory {
    fn default() -> Self {
        Self::limited_to(DEFAULT_LIMIT)
    }
}

/// A quarter of the limit is left for what the accounts gain between two reviews.
fn budget_within(limit: usize) -> usize {
    (limit / 4 * 3).saturating_sub(FIXED_NEEDS).max(limit / 4)
}

impl Budget {
    /// `count_refusal` is told of each connection or request that is refused for lack of memory.
    pub(crate) fn new(
        memory: Memory,
        count_refusal: impl Fn(&Caller) + Send + Sync + 'static,
    ) -> Self {
        let size = memory.budget();
        let descriptors = memory.owns_process.then(listen::raise_descriptor_limit).flatten();
        let reviewer = Reviewer {
            ledgers: Vec::new(),
            socket_buffers: SocketBuffers::default(),
            limit: memory.limit,
            limit_read_at: Instant::now(),
            heap: Heap::default(),
            had_accounts: false,
            read_at: None,
            is_busy: false,
        };
        Self(Arc::new(Shared {
            memory,
            first_size: size,
            socket_cost: socket_cost(size, descriptors),
            mirror_room: Arc::new(Semaphore::new(size / 20)),
            count_refusal: Box::new(count_refusal),
            step_left: 0.into(),
            reviews: 0.into(),
            opened: Mutex::default(),
            reviewer: Mutex::new(reviewer),
            became_busy: Notify::new(),
        }))
    }

    pub(crate) fn open(&self, caller: Caller) -> Account {
        Account::open(self.clone(), caller)
    }

    /// How much the windows of all sessions together may grow beyond their first size.
    pub(crate) fn window_reserve(&self) -> usize {
        self.0.first_size / 10 * 3
    }

    /// What one HTTP/2 client may hold in the heads of its requests. It gets as much again for those of
    /// its responses, and for the bodies that are kept for retries.
    pub(crate) fn http2_allowance(&self) -> usize {
        (self.0.first_size / 10).max(MIB)
    }

    /// Has a permit for each byte that may wait for a mirror.
    pub(crate) fn mirror_room(&self) -> &Arc<Semaphore> {
        &self.0.mirror_room
    }

    pub(crate) async fn keep_reviewing(&self) -> ! {
        loop {
            if self.0.reviewer.lock().is_busy {
                tokio::time::sleep(BUSY_INTERVAL).await;
            } else {
                let _ = tokio::time::timeout(QUIET_INTERVAL, self.0.became_busy.notified()).await;
            }
            self.review();
        }
    }

    /// The task that is about to take more does the review itself. Thousands of tasks could otherwise
    /// run, and grow, before one that waits for its turn. For the same reason the other workers wait for it.
    fn review_if_due(&self) {
        let is_due = || self.0.step_left.load(Relaxed) < 0;
        if is_due() {
            let mut reviewer = self.0.reviewer.lock();
            if is_due() {
                self.review_by(&mut reviewer);
            }
        }
    }

    fn review(&self) {
        self.review_by(&mut self.0.reviewer.lock());
    }

    fn review_by(&self, reviewer: &mut Reviewer) {
        let shared = &*self.0;
        let step_left = shared.step_left.load(Relaxed);
        let review = shared.reviews.fetch_add(1, Relaxed);
        reviewer.ledgers.append(&mut shared.opened.lock());
        let ledgers = reviewer.open_ledgers();
        reviewer.read_system(&ledgers, &shared.memory);

        let usages = Vec::from_iter(ledgers.iter().map(|ledger| ledger.take_usage()));
        let size = reviewer.budget_size();
        for (ledger, verdict) in ledgers.iter().zip(shares::judge(&usages, size)) {
            ledger.impose(verdict);
        }

        let used = usages.iter().map(|usage| usage.bytes).sum();
        shared.memory.gauges.used.store(used, Relaxed);
        shared.memory.gauges.peak.fetch_max(used, Relaxed);

        let is_busy = used > size / 2 || usages.iter().any(|usage| usage.last_active >= review);
        if is_busy && !reviewer.is_busy {
            shared.became_busy.notify_one();
        }
        reviewer.is_busy = is_busy;
        // A byte that waits in the proxy can have several more behind it in the kernel.
        let step = (size.saturating_sub(used) / 6).max(size / 32);
        let step = if is_busy { step } else { step.min(QUIET_STEP) };
        // What other workers have taken during this review counts towards the next.
        shared.step_left.fetch_add(step as isize - step_left, Relaxed);
    }
}

#[cfg(any(test, feature = "fuzz"))]
impl Default for Budget {
    fn default() -> Self {
        Self::new(Memory::default(), |_| ())
    }
}

/// A third of the descriptors is left for listeners, lookups and dials.
fn socket_cost(budget: usize, descriptors: Option<usize>) -> usize {
    let share = descriptors.and_then(|descriptors| budget.checked_div(descriptors / 3 * 2));
    share.unwrap_or(0).max(SOCKET_BYTES)
}

/// Whether the kernel can hold little for these connections. It enlarges a socket's buffers only while
/// large amounts pass.
fn is_light(ledgers: &[Arc<Ledger>]) -> bool {
    ledgers.len() <= MAX_LIGHT_ACCOUNTS
        && ledgers.iter().all(|ledger| ledger.high_water() <= MAX_LIGHT_ACCOUNT_BYTES)
}

impl Reviewer {
    /// Forgets the accounts that have closed.
    fn open_ledgers(&mut self) -> Vec<Arc<Ledger>> {
        self.ledgers.retain(|ledger| ledger.strong_count() > 0);
        self.ledgers.shrink_to(2 * self.ledgers.len());
        self.ledgers.iter().filter_map(Weak::upgrade).collect()
    }

    fn read_system(&mut self, ledgers: &[Arc<Ledger>], memory: &Memory) {
        let is_at_rest = ledgers.is_empty() && !self.had_accounts && !self.heap.has_grown();
        let interval =
            if is_light(ledgers) { LIGHT_READING_INTERVAL } else { SHORTEST_READING_INTERVAL };
        if is_at_rest || self.read_at.is_some_and(|at| at.elapsed() < interval) {
            return;
        }
        self.had_accounts = !ledgers.is_empty();
        self.socket_buffers.measure(ledgers, self.budget_size(), memory.owns_process);
        self.read_at = Some(Instant::now());
        if !memory.owns_process {
            return;
        }
        let charged = ledgers.iter().map(|ledger| ledger.charged()).sum();
        let unaccounted = || system::resident_heap().unwrap_or(0).saturating_sub(charged);
        self.heap.review(Instant::now(), unaccounted, memory.trim_heap);
        if self.limit_read_at.elapsed() >= LIMIT_READING_INTERVAL {
            self.limit = system::cgroup_limit().unwrap_or(memory.limit);
            self.limit_read_at = Instant::now();
        }
    }

    /// The budget shrinks when the rest of the process takes more than was left for it, as it does in a
    /// very large mesh.
    fn budget_size(&self) -> usize {
        let whole = budget_within(self.limit);
        (self.limit / 4 * 3).saturating_sub(self.heap.unaccounted()).clamp(whole / 4, whole)
    }
}
