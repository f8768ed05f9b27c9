//! A semaphore for each key, such as a pod or a namespace, so that none can use up another's share.

use std::{collections::HashMap, hash::Hash, sync::Arc};

use parking_lot::Mutex;

pub struct KeyedSemaphore<K> {
    permits_per_key: usize,
    /// Each permit is a clone of its key's `Arc`, so the reference count counts the permits.
    counters: Mutex<HashMap<K, Arc<()>>>,
}

/// One of a key's permits, which is given back when dropped.
pub struct KeyedPermit {
    _clone: Arc<()>,
}

impl<K: Eq + Hash> KeyedSemaphore<K> {
    pub fn new(permits_per_key: usize) -> Self {
        Self { permits_per_key, counters: Mutex::default() }
    }

    pub fn try_acquire(&self, key: K) -> Option<KeyedPermit> {
        let mut counters = self.counters.lock();
        if counters.len() == counters.capacity() {
            counters.retain(|_, counter| Arc::strong_count(counter) > 1);
        }
        let counter = counters.entry(key).or_default();
        (Arc::strong_count(counter) <= self.permits_per_key)
            .then(|| KeyedPermit { _clone: counter.clone() })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_uses_up_only_its_own_permits_and_leaves_nothing_behind() {
        let semaphore = KeyedSemaphore::new(4);
        let mut held: Vec<_> = std::iter::from_fn(|| semaphore.try_acquire(0)).take(99).collect();
        assert_eq!(held.len(), 4);
        assert!((1..1000).all(|other| semaphore.try_acquire(other).is_some()));
        assert!(semaphore.try_acquire(0).is_none() && semaphore.counters.lock().len() < 16);
        held.pop();
        assert!(semaphore.try_acquire(0).is_some());
    }
}
