//! Bounds the connections of callers who have not shown who they are.
//!
//! Refusing newcomers when full would let one caller shut out all others. So the source that holds
//! the most seats gives up its oldest.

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

pub struct Lobby {
    capacity: usize,
    fair_share: usize,
    last_number: u64,
    seats: Seats,
}

/// In order of arrival.
type Seats = Arc<Mutex<BTreeMap<u64, Occupant>>>;

struct Occupant {
    source: IpAddr,
    since: Instant,
    /// Dropping it is the eviction.
    _present: oneshot::Sender<()>,
}

/// Dropping it frees the seat.
pub struct Seat {
    number: u64,
    seats: Seats,
    evicted: oneshot::Receiver<()>,
}

impl Lobby {
    /// A source with no more than `fair_share` seats keeps each for five seconds, so that a crowd of
    /// honest callers queues and does not evict itself. With a share of 0, nobody ever waits.
    pub fn new(capacity: usize, fair_share: usize) -> Self {
        Self { capacity, fair_share, last_number: 0, seats: Seats::default() }
    }

    pub async fn enter(&mut self, source: IpAddr) -> Seat {
        while !self.make_room() {
            tokio::time::sleep(RETRY).await;
        }
        self.last_number += 1;
        let (present, evicted) = oneshot::channel();
        let occupant = Occupant { source, since: Instant::now(), _present: present };
        self.seats.lock().insert(self.last_number, occupant);
        Seat { number: self.last_number, seats: self.seats.clone(), evicted }
    }

    fn make_room(&self) -> bool {
        let mut seats = self.seats.lock();
        if seats.len() < self.capacity {
            return true;
        }
        let mut held = HashMap::<IpAddr, usize>::new();
        seats.values().for_each(|seat| *held.entry(seat.source).or_default() += 1);
        let victim = seats.iter().rev().max_by_key(|(_, seat)| held[&seat.source]);
        let victim = victim.filter(|(_, seat)| {
            held[&seat.source] > self.fair_share || seat.since.elapsed() >= GRACE
        });
        victim.map(|(&number, _)| number).and_then(|number| seats.remove(&number)).is_some()
    }
}

impl Seat {
    /// Runs `work` until it is done, or until the seat is needed.
    pub async fn during<T>(&mut self, work: impl Future<Output = T>) -> std::io::Result<T> {
        tokio::select! {
            biased;
            _ = &mut self.evicted => Err(std::io::Error::other("too many callers are not yet known")),
            done = work => Ok(done),
        }
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        self.seats.lock().remove(&self.number);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    async fn evicted(seats: &mut [Seat]) -> Vec<usize> {
        let mut evicted = Vec::new();
        for (index, seat) in seats.iter_mut().enumerate() {
            evicted.extend(seat.during(async {}).await.is_err().then_some(index));
        }
        evicted
    }

    #[tokio::test(start_paused = true)]
    async fn a_source_that_floods_evicts_only_itself_oldest_first() {
        let (mut lobby, started, mut seats) = (Lobby::new(8, 4), Instant::now(), Vec::new());
        for host in [1, 2, 2, 2, 2, 2, 2, 2, 2, 3] {
            seats.push(lobby.enter([10, 0, 0, host].into()).await);
        }
        assert_eq!((evicted(&mut seats).await, started.elapsed()), (vec![1, 2], Duration::ZERO));
    }

    #[tokio::test(start_paused = true)]
    async fn a_crowd_waits_for_a_free_seat_or_for_one_that_was_held_too_long() {
        let (mut lobby, started, mut seats) = (Lobby::new(2, 1), Instant::now(), Vec::new());
        drop(lobby.enter([10, 0, 0, 9].into()).await);
        for host in 1..=3 {
            seats.push(lobby.enter([10, 0, 0, host].into()).await);
        }
        assert_eq!(evicted(&mut seats).await, [0]);
        assert!(started.elapsed() >= GRACE);
    }
}
