//! Shares the plane's memory for objects between its members. When it runs short, the largest lose
//! room first, so a small member never does.

use std::sync::{
    Arc, Weak,
    atomic::{AtomicUsize, Ordering},
};

use parking_lot::Mutex;

/// The limit that `borough install` gives a plane.
const DEFAULT_MEMORY_LIMIT: usize = 256 << 20;

#[derive(Debug, Clone)]
pub(crate) struct Budget {
    /// For the objects of all members together.
    total_bytes: usize,
    shares: Arc<Mutex<Vec<Weak<AtomicUsize>>>>,
}

/// The part of the budget that one kind of object in one member uses. Dropping it frees that.
pub(crate) struct Share {
    budget: Budget,
    used: Arc<AtomicUsize>,
}

impl Default for Budget {
    fn default() -> Self {
        Self::within(DEFAULT_MEMORY_LIMIT)
    }
}

impl Budget {
    /// Objects get a quarter of the plane's memory. Metrics and connections need the rest.
    pub(crate) fn within(memory_limit: usize) -> Self {
        Self { total_bytes: memory_limit / 4, shares: Arc::default() }
    }

    pub(crate) fn share(&self) -> Share {
        let used = Arc::default();
        let mut shares = self.shares.lock();
        shares.retain(|share| share.strong_count() > 0);
        shares.push(Arc::downgrade(&used));
        Share { budget: self.clone(), used }
    }
}

impl Share {
    pub(crate) fn set_used(&self, bytes: usize) {
        self.used.store(bytes, Ordering::Relaxed);
    }

    pub(crate) fn total_bytes(&self) -> usize {
        self.budget.total_bytes
    }

    /// The most that this share may use: an equal part of what the smaller shares leave.
    pub(crate) fn limit(&self) -> usize {
        let shares = self.budget.shares.lock();
        let others = shares.iter().filter_map(Weak::upgrade);
        let others = others.filter(|other| !Arc::ptr_eq(other, &self.used));
        let mut others = Vec::from_iter(others.map(|other| other.load(Ordering::Relaxed)));
        others.sort_unstable();
        let mut room = self.total_bytes();
        let mut sharing = others.len() + 1;
        for used in others {
            if used > room / sharing {
                break;
            }
            room -= used;
            sharing -= 1;
        }
        room / sharing
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const TOTAL_BYTES: usize = 64 << 20;

    #[test]
    fn a_plane_with_a_higher_memory_limit_holds_more() {
        assert_eq!(Budget::within(1 << 30).share().limit(), 256 << 20);
    }

    #[test]
    fn the_largest_members_give_way_to_one_that_grows() {
        let budget = Budget::default();
        let large = [(); 4].map(|()| budget.share());
        for share in &large {
            share.set_used(TOTAL_BYTES / 4);
        }
        let small = budget.share();
        assert_eq!(small.limit(), TOTAL_BYTES / 5);
        small.set_used(4 << 20);
        assert_eq!(large[0].limit(), (TOTAL_BYTES - (4 << 20)) / 4);
        drop(large);
        assert_eq!(small.limit(), TOTAL_BYTES);
    }
}
