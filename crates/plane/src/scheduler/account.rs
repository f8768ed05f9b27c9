//! The CPU time that one party has taken for one kind of work.

use std::{sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::{
    sync::{Mutex as Queue, Semaphore},
    time::Instant,
};

use super::party::{Party, Work};

/// An account runs freely for a twentieth of one core's time, and for a quarter of a second at once.
const SHARE: Allowance = Allowance { divisor: 20, burst: Duration::from_millis(250) };
/// Waiting for more than this is reported. Any busy moment causes a shorter wait.
const WAITING: Allowance = Allowance { divisor: 4, burst: Duration::from_secs(2) };

pub(super) struct Account {
    pub(super) party: Party,
    pub(super) work: Work,
    /// The account's tasks queue here while it is over its share. It has a place for each gate.
    pub(super) places: Semaphore,
    /// Only one of those with a place waits for a gate, so that more tasks win no more turns.
    pub(super) line: Queue<()>,
    /// That task holds a clone.
    pub(super) contender: Arc<()>,
    pub(super) rests_until: Mutex<Instant>,
    state: Mutex<State>,
}

/// The totals since the account was opened.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Usage {
    pub(crate) worked: Duration,
    pub(crate) throttled: Duration,
}

struct State {
    usage: Usage,
    /// The times by which the allowances will have covered all work, and all waiting.
    work_paid_at: Instant,
    waiting_paid_at: Instant,
}

struct Allowance {
    divisor: u32,
    burst: Duration,
}

impl Account {
    pub(super) fn new(party: Party, work: Work, gates: usize) -> Self {
        let now = Instant::now();
        let state = State { usage: Usage::default(), work_paid_at: now, waiting_paid_at: now };
        Self {
            party,
            work,
            places: Semaphore::new(gates),
            line: Queue::default(),
            contender: Arc::default(),
            rests_until: Mutex::new(now),
            state: Mutex::new(state),
        }
    }

    /// Replicas carry the reports of all members, which were throttled where they came in.
    pub(super) fn is_over_share(&self) -> bool {
        self.party != Party::Replicas && SHARE.is_exceeded(self.state.lock().work_paid_at)
    }

    pub(super) fn charge(&self, cost: Duration) {
        let mut state = self.state.lock();
        state.usage.worked += cost;
        SHARE.spend(&mut state.work_paid_at, cost);
    }

    /// Returns whether the account has waited enough of late to be told.
    pub(super) fn count_wait(&self, waited: Duration) -> bool {
        let mut state = self.state.lock();
        state.usage.throttled += waited;
        WAITING.spend(&mut state.waiting_paid_at, waited);
        WAITING.is_exceeded(state.waiting_paid_at)
    }

    pub(super) fn usage(&self) -> Usage {
        self.state.lock().usage
    }
}

impl Allowance {
    /// The debt is capped at twice the burst, so that an account recovers soon after it calms down.
    fn spend(&self, paid_at: &mut Instant, amount: Duration) {
        let now = Instant::now();
        let cap = now + 2 * self.burst * self.divisor;
        *paid_at = cap.min(now.max(*paid_at) + amount * self.divisor);
    }

    fn is_exceeded(&self, paid_at: Instant) -> bool {
        paid_at > Instant::now() + self.burst * self.divisor
    }
}
