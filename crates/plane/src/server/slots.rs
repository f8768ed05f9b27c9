//! Shares a port's connections between the callers that have no certificate of this plane.
//!
//! A connection waits for a slot as a bare socket, with no task and no TLS state. Slots are shared
//! between parties, so having many addresses wins a caller none. Within a party, an address comes
//! later the more connections it has made without proving a right.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, HashMap},
    net::IpAddr,
    sync::Arc,
    time::Duration,
};

use parking_lot::Mutex;
use tokio::{
    sync::{Notify, oneshot},
    time::Instant,
};

use crate::scheduler::{Limit, Party, Scheduler};

const MAX_SLOTS: usize = 128;
/// Each holds some of the kernel's memory, which counts against the plane's limit.
const MAX_WAITING: usize = 1024;
/// An evicted connection stays open until its task runs, and a throttled party's tasks run late.
/// Past this many, a party no longer evicts its own connections.
const MAX_EVICTED: usize = 128;
/// A caller has given up by then.
const WAIT_TIME_LIMIT: Duration = Duration::from_secs(10);
/// Nobody is evicted while slots come free this often, so a burst of honest callers only queues.
const STALL_TIME: Duration = Duration::from_millis(50);
/// A holder that is within its share keeps its slot for this long.
const GRACE: Duration = Duration::from_secs(1);
const SHARE_OF_AN_ADDRESS: usize = 4;
/// The counts by address start again after this long, or when there are so many.
const MEMORY: Duration = Duration::from_secs(300);
const MAX_ADDRESSES: usize = 16_384;

pub(super) struct Slots<T> {
    waiting: BTreeMap<Party, BTreeMap<Rank, Waiter<T>>>,
    last_number: u64,
    counted_since: Instant,
    shared: Arc<Shared>,
    scheduler: Arc<Scheduler>,
}

/// The right to serve one connection, until it is dropped or evicted.
pub(super) struct Slot {
    pub(super) handle: SlotHandle,
    pub(super) party: Party,
    evicted: oneshot::Receiver<()>,
}

#[derive(Clone)]
pub(super) struct SlotHandle {
    number: u64,
    shared: Arc<Shared>,
}

/// A waiter's place in its party's queue.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Rank {
    unproven: usize,
    number: u64,
}

struct Waiter<T> {
    connection: T,
    source: IpAddr,
    since: Instant,
}

struct Shared {
    state: Mutex<State>,
    freed: Notify,
}

struct State {
    /// By their order of arrival.
    holders: BTreeMap<u64, Holder>,
    /// The connections of each address that have proven no right.
    unproven: HashMap<IpAddr, usize>,
    /// The connections that have lost their slot, and have not noticed yet.
    evicted: usize,
    /// When a slot last came free, or a free one was taken.
    last_free: Instant,
}

struct Holder {
    party: Party,
    source: IpAddr,
    since: Instant,
    is_proven: bool,
    /// Dropping this sender tells the slot that it was evicted.
    _present: oneshot::Sender<()>,
}

impl<T> Slots<T> {
    pub(super) fn new(scheduler: Arc<Scheduler>) -> Self {
        let now = Instant::now();
        let state = State {
            holders: BTreeMap::new(),
            unproven: HashMap::new(),
            evicted: 0,
            last_free: now,
        };
        Self {
            waiting: BTreeMap::new(),
            last_number: 0,
            counted_since: now,
            shared: Arc::new(Shared { state: Mutex::new(state), freed: Notify::new() }),
            scheduler,
        }
    }

    pub(super) fn is_full(&self) -> bool {
        self.shared.state.lock().holders.len() >= MAX_SLOTS
    }

    /// If too many wait, the party with the longest queue loses its last.
    pub(super) fn enqueue(&mut self, connection: T, party: Party, source: IpAddr) {
        self.last_number += 1;
        let rank = Rank { unproven: self.count_arrival(source), number: self.last_number };
        let waiter = Waiter { connection, source, since: Instant::now() };
        self.waiting.entry(party).or_default().insert(rank, waiter);
        if self.waiting.values().map(BTreeMap::len).sum::<usize>() > MAX_WAITING
            && let Some((party, queue)) =
                self.waiting.iter_mut().max_by_key(|(_, queue)| queue.len())
        {
            queue.pop_last();
            self.scheduler.limit_hits.record(party, Limit::Connections);
        }
    }

    /// The first waiter of the party that holds the fewest slots, if there is room for it now.
    pub(super) fn admit(&mut self) -> Option<(T, Slot)> {
        self.drop_late_waiters();
        if self.waiting.is_empty() {
            return None;
        }
        let mut state = self.shared.state.lock();
        let is_full = state.holders.len() >= MAX_SLOTS;
        if is_full && state.last_free.elapsed() < STALL_TIME {
            return None;
        }
        let held = tally(state.holders.values().map(|holder| &holder.party));
        let firsts = self.waiting.iter().filter_map(|(party, queue)| {
            Some((held.get(party).copied().unwrap_or(0), *queue.keys().next()?, party))
        });
        let (_, rank, party) = firsts.min()?;
        let party = party.clone();
        if is_full {
            let victim = state.victim_for(&party, rank, &held)?;
            let victim = state.holders.remove(&victim)?;
            state.evicted += 1;
            self.scheduler.limit_hits.record(&victim.party, Limit::Connections);
        } else {
            state.last_free = Instant::now();
        }
        let Waiter { connection, source, .. } = self.waiting.get_mut(&party)?.remove(&rank)?;
        let (present, evicted) = oneshot::channel();
        let holder = Holder {
            party: party.clone(),
            source,
            since: Instant::now(),
            is_proven: false,
            _present: present,
        };
        state.holders.insert(rank.number, holder);
        let handle = SlotHandle { number: rank.number, shared: self.shared.clone() };
        Some((connection, Slot { handle, party, evicted }))
    }

    /// Waits until [`Self::admit`] may have a new answer.
    pub(super) fn changed(&self) -> impl Future<Output = ()> + use<T> {
        let has_waiters = !self.waiting.is_empty();
        let shared = self.shared.clone();
        async move {
            if !has_waiters {
                std::future::pending::<()>().await;
            }
            let _ = tokio::time::timeout(STALL_TIME, shared.freed.notified()).await;
        }
    }

    fn count_arrival(&mut self, source: IpAddr) -> usize {
        let unproven = &mut self.shared.state.lock().unproven;
        if unproven.len() >= MAX_ADDRESSES || self.counted_since.elapsed() > MEMORY {
            unproven.clear();
            self.counted_since = Instant::now();
        }
        let count = unproven.entry(source).or_default();
        *count += 1;
        *count
    }

    fn drop_late_waiters(&mut self) {
        self.waiting.retain(|party, queue| {
            while let Some(first) = queue.first_entry()
                && first.get().since.elapsed() > WAIT_TIME_LIMIT
            {
                first.remove();
                self.scheduler.limit_hits.record(party, Limit::Connections);
            }
            !queue.is_empty()
        });
    }
}

impl State {
    /// The holder that must make room for a newcomer now, if any. It is of the party that holds the
    /// most, counting the newcomer.
    fn victim_for(&self, party: &Party, rank: Rank, held: &HashMap<&Party, usize>) -> Option<u64> {
        let by_address = tally(self.holders.values().map(|holder| holder.source));
        let unproven = |holder: &Holder| self.unproven.get(&holder.source).copied().unwrap_or(0);
        let (number, holder) = self.holders.iter().max_by_key(|(number, holder)| {
            let is_own = holder.party == *party;
            let of_party = held[&holder.party] + usize::from(is_own);
            (of_party, is_own, unproven(holder), by_address[&holder.source], Reverse(**number))
        })?;
        if holder.party == *party && self.evicted >= MAX_EVICTED {
            return None;
        }
        let is_over_share = holder.party != *party
            || by_address[&holder.source] > SHARE_OF_AN_ADDRESS
            || unproven(holder) > rank.unproven + SHARE_OF_AN_ADDRESS;
        (is_over_share || holder.since.elapsed() >= GRACE).then_some(*number)
    }
}

impl Slot {
    pub(super) async fn evicted(&mut self) {
        let _ = (&mut self.evicted).await;
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        let mut state = self.handle.shared.state.lock();
        if state.holders.remove(&self.handle.number).is_some() {
            state.last_free = Instant::now();
        } else {
            state.evicted -= 1;
        }
        self.handle.shared.freed.notify_one();
    }
}

impl SlotHandle {
    /// Records that the connection's caller has proven to act for `party`. Returns whether the slot
    /// now counts for that party: one that counts for a member already stays that member's, as a
    /// dashboard's connection serves visitors of all members.
    pub(super) fn prove(&self, party: &Party) -> bool {
        let State { holders, unproven, .. } = &mut *self.shared.state.lock();
        let Some(holder) = holders.get_mut(&self.number) else { return false };
        if !std::mem::replace(&mut holder.is_proven, true)
            && let Some(count) = unproven.get_mut(&holder.source)
        {
            *count = count.saturating_sub(1);
        }
        if holder.party.namespace().is_none() {
            holder.party = party.clone();
        }
        holder.party == *party
    }
}

fn tally<K: Eq + std::hash::Hash>(keys: impl Iterator<Item = K>) -> HashMap<K, usize> {
    let mut counts = HashMap::new();
    for key in keys {
        *counts.entry(key).or_default() += 1;
    }
    counts
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;
    use tokio::time::advance;

    use super::*;

    fn shop() -> Party {
        Party::Member("shop".parse().unwrap())
    }

    /// Each connection is the last byte of its address.
    fn arrive(slots: &mut Slots<u8>, party: &Party, hosts: impl IntoIterator<Item = u8>) {
        for host in hosts {
            slots.enqueue(host, party.clone(), [10, 0, 0, host].into());
        }
    }

    fn admit_all(slots: &mut Slots<u8>) -> Vec<(u8, Slot)> {
        std::iter::from_fn(|| slots.admit()).collect()
    }

    fn evicted(held: &mut [(u8, Slot)]) -> Vec<u8> {
        let evicted = held
            .iter_mut()
            .filter_map(|(host, slot)| slot.evicted().now_or_never().map(|()| *host));
        evicted.collect()
    }

    /// Strangers hold every slot, each from an address of its own.
    fn full() -> (Slots<u8>, Vec<(u8, Slot)>) {
        let mut slots = Slots::new(Arc::default());
        arrive(&mut slots, &Party::Strangers, 0..128);
        let held = admit_all(&mut slots);
        (slots, held)
    }

    #[tokio::test(start_paused = true)]
    async fn a_member_goes_ahead_of_any_number_of_strangers_and_takes_a_slot_of_theirs() {
        let (mut slots, mut held) = full();
        arrive(&mut slots, &Party::Strangers, (0..128).cycle().take(2 * MAX_WAITING));
        arrive(&mut slots, &shop(), [200]);
        advance(STALL_TIME).await;
        assert_eq!(slots.admit().unwrap().0, 200);
        assert_eq!(evicted(&mut held).len(), 1);
        assert_eq!(slots.waiting[&Party::Strangers].len(), MAX_WAITING - 1);
    }

    #[tokio::test(start_paused = true)]
    async fn a_new_stranger_goes_ahead_of_addresses_that_keep_proving_nothing() {
        let (mut slots, _held) = full();
        arrive(&mut slots, &Party::Strangers, (0..128).cycle().take(1000).chain([200]));
        advance(STALL_TIME).await;
        assert_eq!(slots.admit().unwrap().0, 200);
    }

    #[tokio::test(start_paused = true)]
    async fn a_connection_that_has_proven_a_right_outlasts_a_flood_of_strangers() {
        let (mut slots, mut held) = full();
        assert!(held[0].1.handle.prove(&shop()));
        advance(GRACE).await;
        arrive(&mut slots, &Party::Strangers, 128..=255);
        let _newcomers = admit_all(&mut slots);
        assert_eq!(evicted(&mut held), Vec::from_iter(1..128));
    }

    #[tokio::test(start_paused = true)]
    async fn a_flood_evicts_its_own_connections_no_faster_than_they_close() {
        let mut slots = Slots::new(Arc::default());
        arrive(&mut slots, &Party::Strangers, [1; 1000]);
        let mut open = admit_all(&mut slots);
        advance(STALL_TIME).await;
        open.extend(admit_all(&mut slots));
        assert_eq!(open.len(), MAX_SLOTS + MAX_EVICTED);
        open.remove(0);
        assert_eq!(admit_all(&mut slots).len(), 1);
    }

    #[tokio::test(start_paused = true)]
    async fn a_burst_after_a_quiet_time_evicts_nobody_at_once() {
        let mut slots = Slots::new(Arc::default());
        advance(GRACE).await;
        arrive(&mut slots, &Party::Strangers, [1; 200]);
        assert_eq!(admit_all(&mut slots).len(), MAX_SLOTS);
    }

    #[tokio::test(start_paused = true)]
    async fn an_honest_burst_waits_for_free_slots_and_evicts_nobody() {
        let (mut slots, mut held) = full();
        arrive(&mut slots, &shop(), 128..200);
        for _ in 128..200 {
            held.remove(0);
            advance(STALL_TIME / 2).await;
            held.extend(admit_all(&mut slots));
        }
        assert!(slots.waiting.is_empty() && evicted(&mut held).is_empty());
    }
}
