//! Shares the plane's CPU between its members and callers.
//!
//! Each poll of a metered task is timed, and charged to the account of the party that it works for.
//! An account within its share runs freely. Those that are over it take turns at the gates, of which
//! there is one for each core, and get equal time there. So they use the CPU that is left, and no other
//! task waits behind more than one of their polls. The probes, the Lease and the CA are not metered, and
//! never wait at a gate.

mod account;
mod limit_hits;
mod party;
#[cfg(test)]
mod tests;

use std::{collections::BTreeMap, mem, sync::Arc, task::Poll, time::Duration};

use borough_config::Namespace;
use futures::{StreamExt, stream::FuturesUnordered};
use parking_lot::Mutex;
use tokio::{
    sync::{Mutex as Queue, MutexGuard, Semaphore, SemaphorePermit},
    task::JoinHandle,
    time::Instant,
};

use self::{account::Account, limit_hits::LimitHits};
pub(crate) use self::{
    account::Usage,
    limit_hits::Limit,
    party::{Party, Work},
};

/// After this much work at a gate, the runtime gets to look at its sockets and timers.
const TIME_SLICE: Duration = Duration::from_millis(1);
/// After a longer poll its gate stays shut for a while. Another party's call has several steps, and
/// would otherwise wait for such a poll at each of them.
const LONG_POLL: Duration = Duration::from_millis(5);
const MAX_SHUT_TIME: Duration = Duration::from_millis(50);
/// A poll seems long also if the whole process was paused, and that must not stall its party.
const MAX_CHARGE: Duration = Duration::from_secs(1);

tokio::task_local! {
    static CURRENT: Arc<Meter>;
}

pub(crate) struct Scheduler {
    accounts: Mutex<BTreeMap<(Party, Work), Arc<Account>>>,
    gates: Vec<Queue<Gate>>,
    /// The one queue for all gates.
    free_gates: Semaphore,
    /// Each account that waits for a gate holds a clone, so the reference count counts them.
    contenders: Arc<()>,
    pub(crate) limit_hits: LimitHits,
}

/// Says which account one task is charged to.
pub(crate) struct Meter {
    scheduler: Arc<Scheduler>,
    account: Mutex<Arc<Account>>,
    /// What the current poll is charged beyond its own time.
    surcharge: Mutex<Duration>,
}

#[derive(Default)]
struct Gate {
    shut_until: Option<Instant>,
    busy_for: Duration,
}

/// The right to one poll. The account's place is given up first, so that its next task is among the
/// contenders while another account has its turn.
struct Turn<'a> {
    _place: SemaphorePermit<'a>,
    gate: MutexGuard<'a, Gate>,
    _free_gate: SemaphorePermit<'a>,
}

impl Default for Scheduler {
    fn default() -> Self {
        Self::new(1)
    }
}

impl Scheduler {
    /// For a runtime that polls tasks on so many threads.
    pub(crate) fn new(cores: usize) -> Self {
        Self {
            accounts: Mutex::default(),
            gates: (0..cores).map(|_| Queue::default()).collect(),
            free_gates: Semaphore::new(cores),
            contenders: Arc::default(),
            limit_hits: LimitHits::default(),
        }
    }

    pub(crate) fn meter(self: &Arc<Self>, party: Party, work: Work) -> Arc<Meter> {
        let account = self.account(party, work);
        Meter::new(self.clone(), account)
    }

    pub(crate) fn usage_of(&self, party: &Party, work: Work) -> Usage {
        let accounts = self.accounts.lock();
        accounts.get(&(party.clone(), work)).map(|account| account.usage()).unwrap_or_default()
    }

    /// Forgets the namespaces that are no longer members.
    pub(crate) fn retain(&self, is_member: impl Fn(&Namespace) -> bool) {
        let stays = |party: &Party| party.namespace().is_none_or(&is_member);
        self.accounts
            .lock()
            .retain(|(party, _), account| stays(party) || Arc::strong_count(account) > 1);
        self.limit_hits.retain(stays);
    }

    fn account(&self, party: Party, work: Work) -> Arc<Account> {
        let mut accounts = self.accounts.lock();
        let entry = accounts.entry((party.clone(), work));
        entry.or_insert_with(|| Arc::new(Account::new(party, work, self.gates.len()))).clone()
    }

    async fn await_turn<'a>(&'a self, account: &'a Account) -> Turn<'a> {
        let place = account.places.acquire().await.expect("the semaphore is never closed");
        let first_in_line = account.line.lock().await;
        let began = Instant::now();
        let rests_until = *account.rests_until.lock();
        if rests_until > began + TIME_SLICE {
            tokio::time::sleep_until(rests_until).await;
        }
        let contender = (account.contender.clone(), self.contenders.clone());
        let free_gate = self.free_gates.acquire().await.expect("the semaphore is never closed");
        drop((contender, first_in_line));
        // The search can miss the free gate while other threads change theirs.
        let mut gate = match self.gates.iter().find_map(|gate| gate.try_lock().ok()) {
            Some(gate) => gate,
            None => self.gates[0].lock().await,
        };
        if let Some(shut_until) = gate.shut_until.take() {
            tokio::time::sleep_until(shut_until).await;
        }
        if gate.busy_for >= TIME_SLICE {
            gate.busy_for = Duration::ZERO;
            tokio::task::yield_now().await;
        }
        if account.count_wait(began.elapsed()) {
            self.limit_hits.record(&account.party, Limit::Cpu);
        }
        Turn { _place: place, gate, _free_gate: free_gate }
    }

    /// The account rests for as long as each of its rivals may now work.
    fn end_turn(&self, account: &Account, mut turn: Turn, began: Instant, cost: Duration) {
        // With several gates, the account's own next task may be among the contenders already.
        let rivals = Arc::strong_count(&self.contenders)
            .saturating_sub(Arc::strong_count(&account.contender));
        let mut shares = rivals as u32 + 1;
        turn.gate.busy_for += cost;
        if cost > LONG_POLL {
            turn.gate.shut_until = Some(Instant::now() + MAX_SHUT_TIME.min(cost / 2));
            // A rival that waits for its caller's next message is not among the contenders.
            shares += 1;
        }
        let mut rests_until = account.rests_until.lock();
        *rests_until = began.max(*rests_until) + cost * shares / self.gates.len() as u32;
    }
}

impl Meter {
    fn new(scheduler: Arc<Scheduler>, account: Arc<Account>) -> Arc<Self> {
        Arc::new(Self { scheduler, account: Mutex::new(account), surcharge: Mutex::default() })
    }

    /// Metered futures must not be nested: the outer would wait for a turn that the inner holds.
    pub(crate) fn run<F: Future>(self: Arc<Self>, task: F) -> impl Future<Output = F::Output> {
        // The boxes keep each idle task's state small.
        let mut task = Box::pin(CURRENT.scope(self.clone(), task));
        async move {
            loop {
                let account = self.account();
                let turn = if account.is_over_share() {
                    Some(Box::pin(self.scheduler.await_turn(&account)).await)
                } else {
                    None
                };
                let began = Instant::now();
                let polled = futures::poll!(task.as_mut());
                let surcharge = mem::take(&mut *self.surcharge.lock());
                let cost = MAX_CHARGE.min(began.elapsed() + surcharge);
                self.account().charge(cost);
                if let Some(turn) = turn {
                    self.scheduler.end_turn(&account, turn, began, cost);
                }
                if let Poll::Ready(output) = polled {
                    return output;
                }
                futures::pending!();
            }
        }
    }

    /// Like [`Self::run`], for a future that shares its task with others. It is polled only when it
    /// was woken itself, so that its party does not pay for whatever wakes those others.
    pub(crate) async fn run_within_task<F: Future>(self: Arc<Self>, future: F) -> F::Output {
        let mut alone = FuturesUnordered::new();
        alone.push(self.run(future));
        alone.next().await.expect("the set has one future")
    }

    /// Charges the task to another party from now on.
    pub(crate) fn switch_to(&self, party: Party) {
        let mut account = self.account.lock();
        if account.party != party {
            *account = self.scheduler.account(party, account.work);
        }
    }

    fn account(&self) -> Arc<Account> {
        self.account.lock().clone()
    }
}

/// Spawns a task that is charged to the same account as the current one.
pub(crate) fn spawn(task: impl Future<Output = ()> + Send + 'static) -> JoinHandle<()> {
    match CURRENT.try_with(|meter| Meter::new(meter.scheduler.clone(), meter.account())) {
        Ok(meter) => tokio::spawn(meter.run(task)),
        Err(_) => tokio::spawn(Box::pin(task)),
    }
}

/// Charges the current task to a member for which its caller has proven to act. If that member is
/// over its share, this waits for its turn.
pub(crate) async fn work_for(member: &Namespace) {
    if current_party().namespace() == Some(member) {
        return;
    }
    let _ = CURRENT.try_with(|meter| meter.switch_to(Party::Member(member.clone())));
    if is_over_share() {
        tokio::task::yield_now().await;
    }
}

/// Charges the current task for work that it has caused in other tasks.
pub(crate) fn charge(cost: Duration) {
    let _ = CURRENT.try_with(|meter| *meter.surcharge.lock() += cost);
}

pub(crate) fn is_over_share() -> bool {
    CURRENT.try_with(|meter| meter.account().is_over_share()).unwrap_or(false)
}

pub(crate) fn current_party() -> Party {
    CURRENT.try_with(|meter| meter.account().party.clone()).unwrap_or(Party::Strangers)
}

/// Records that the current task's party was refused, or made to wait, at a limit.
pub(crate) fn record_hit(limit: Limit) {
    let _ =
        CURRENT.try_with(|meter| meter.scheduler.limit_hits.record(&meter.account().party, limit));
}
