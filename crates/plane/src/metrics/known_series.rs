//! Where a pod's recent deltas went, by the hash of the labels that its proxy reported.
//!
//! Working out who is at a series' far end costs more than counting, and gives the same answer second
//! after second. So the answer is kept for a while.

use std::{collections::HashMap, time::Duration};

use super::{hashed::Hashed, key::Key, locality::Locality, totals::Flow};

/// A pod's workload and zone hardly ever change. If a far pod's do, that shows after this long.
const KNOWN_TIME: Duration = Duration::from_secs(30);

/// Each entry has the second of the store's clock at which it runs out.
#[derive(Default)]
pub(super) struct KnownSeries(HashMap<u64, (Known, u64)>);

pub(super) struct Known {
    pub(super) key: Hashed<Key>,
    pub(super) flow: Hashed<Flow>,
    pub(super) locality: Locality,
}

impl KnownSeries {
    pub(super) fn len(&self) -> usize {
        self.0.len()
    }

    pub(super) fn get(&self, hash: u64, now: Duration) -> Option<&Known> {
        let (known, until) = self.0.get(&hash)?;
        (now.as_secs() < *until).then_some(known)
    }

    /// The entries of proxies that connected together run out at different times.
    pub(super) fn insert(&mut self, hash: u64, known: Known, now: Duration) {
        let half = KNOWN_TIME.as_secs() / 2;
        self.0.insert(hash, (known, now.as_secs() + half + hash % half));
    }

    pub(super) fn prune(&mut self, now: Duration) {
        self.0.retain(|_, (_, until)| now.as_secs() < *until);
        if self.0.len() < self.0.capacity() / 4 {
            self.0.shrink_to_fit();
        }
    }
}
