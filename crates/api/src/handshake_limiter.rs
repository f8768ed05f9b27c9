//! Bounds the connections of callers who have not yet authenticated.
//!
//! Refusing new connections when full would let one caller shut out all others. So the source
//! address that holds the most permits loses its oldest one. Among addresses that hold few, the one
//! that has lost the most goes first, so a flood from many addresses evicts only itself too.

use std::{
    collections::{BTreeMap, HashMap},
    net::IpAddr,
    sync::Arc,
    time::Duration,
};

use parking_lot::Mutex;
use tokio::{sync::oneshot, time::Instant};

const GRACE: Duration = Duration::from_secs(5);
const RETRY: Duration = Duration::from_millis(10);
/// The kubelet can have a connection for each kind of probe.
const FEW: usize = 3;
/// The counts of evictions start again when they are for so many addresses.
const MAX_ADDRESSES: usize = 4096;

pub struct HandshakeLimiter {
    capacity: usize,
    fair_share: usize,
    last_number: u64,
    holders: Holders,
    evictions: HashMap<IpAddr, u64>,
}

/// The holders of permits, in order of arrival.
type Holders = Arc<Mutex<BTreeMap<u64, Holder>>>;

struct Holder {
    source: IpAddr,
    since: Instant,
    /// Dropping this sender tells the permit that it was evicted.
    _present: oneshot::Sender<()>,
}

/// The right to hold one unauthenticated connection, until the permit is dropped or evicted.
pub struct HandshakePermit {
    number: u64,
    holders: Holders,
    evicted: oneshot::Receiver<()>,
}

impl HandshakeLimiter {
    /// A source with no more than `fair_share` permits keeps each for five seconds, so that a burst
    /// of honest callers queues and does not evict itself. With a share of 0, nobody ever waits.
    pub fn new(capacity: usize, fair_share: usize) -> Self {
        Self {
            capacity,
            fair_share,
            last_number: 0,
            holders: Holders::default(),
            evictions: HashMap::new(),
        }
    }

    pub async fn acquire(&mut self, source: IpAddr) -> HandshakePermit {
        while !self.make_room() {
            tokio::time::sleep(RETRY).await;
        }
        self.last_number += 1;
        let (present, evicted) = oneshot::channel();
        let holder = Holder { source, since: Instant::now(), _present: present };
        self.holders.lock().insert(self.last_number, holder);
        HandshakePermit { number: self.last_number, holders: self.holders.clone(), evicted }
    }

    fn make_room(&mut self) -> bool {
        let mut holders = self.holders.lock();
        if holders.len() < self.capacity {
            return true;
        }
        let mut held = HashMap::<IpAddr, usize>::new();
        for holder in holders.values() {
            *held.entry(holder.source).or_default() += 1;
        }
        let candidates = holders.iter().rev().filter(|(_, holder)| {
            held[&holder.source] > self.fair_share || holder.since.elapsed() >= GRACE
        });
        let victim = candidates.max_by_key(|(_, holder)| {
            (held[&holder.source].max(FEW), self.evictions.get(&holder.source))
        });
        let Some((&number, holder)) = victim else { return false };
        if self.evictions.len() >= MAX_ADDRESSES {
            self.evictions = HashMap::new();
        }
        *self.evictions.entry(holder.source).or_default() += 1;
        holders.remove(&number).is_some()
    }
}

impl HandshakePermit {
    /// Runs `work` until it is done, or until this permit is evicted.
    pub async fn run<T>(&mut self, work: impl Future<Output = T>) -> std::io::Result<T> {
        tokio::select! {
            biased;
            _ = &mut self.evicted => Err(std::io::Error::other("too many callers are not yet known")),
            done = work => Ok(done),
        }
    }
}

impl Drop for HandshakePermit {
    fn drop(&mut self) {
        self.holders.lock().remove(&self.number);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    async fn evicted(permits: &mut [HandshakePermit]) -> Vec<usize> {
        let mut evicted = Vec::new();
        for (index, permit) in permits.iter_mut().enumerate() {
            if permit.run(async {}).await.is_err() {
                evicted.push(index);
            }
        }
        evicted
    }

    #[tokio::test(start_paused = true)]
    async fn a_source_that_floods_evicts_only_itself_oldest_first() {
        let mut limiter = HandshakeLimiter::new(8, 4);
        let started = Instant::now();
        let mut permits = Vec::new();
        for host in [1, 2, 2, 2, 2, 2, 2, 2, 2, 3] {
            permits.push(limiter.acquire([10, 0, 0, host].into()).await);
        }
        assert_eq!(evicted(&mut permits).await, [1, 2]);
        assert_eq!(started.elapsed(), Duration::ZERO);
    }

    #[tokio::test(start_paused = true)]
    async fn a_flood_from_more_addresses_than_there_are_permits_does_not_evict_a_probe() {
        let mut limiter = HandshakeLimiter::new(8, 0);
        let mut permits = Vec::new();
        let flood = || (0..20).cycle().take(100);
        for host in flood().chain([99, 99]).chain(flood()) {
            permits.push(limiter.acquire([10, 0, 0, host].into()).await);
        }
        assert_eq!(evicted(&mut permits[100..102]).await, [0; 0]);
    }

    #[tokio::test(start_paused = true)]
    async fn a_burst_waits_for_a_free_permit_or_for_one_that_was_held_too_long() {
        let mut limiter = HandshakeLimiter::new(2, 1);
        let started = Instant::now();
        let mut permits = Vec::new();
        drop(limiter.acquire([10, 0, 0, 9].into()).await);
        for host in 1..=3 {
            permits.push(limiter.acquire([10, 0, 0, host].into()).await);
        }
        assert_eq!(evicted(&mut permits).await, [0]);
        assert!(started.elapsed() >= GRACE);
    }
}
