//! A semaphore for each key, such as a pod or a namespace, so that none can use up another's share.

use std::{collections::HashMap, hash::Hash, sync::Arc};

use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

pub struct KeyedSemaphore<K> {
    permits_per_key: usize,
    /// Each permit and each waiter holds a clone of its key's `Arc`, so an unused key can be found.
    semaphores: Mutex<HashMap<K, Arc<Semaphore>>>,
}

/// Some of a key's permits, which are given back when it is dropped.
pub struct KeyedPermit {
    _permit: OwnedSemaphorePermit,
}

impl<K: Eq + Hash> KeyedSemaphore<K> {
    pub fn new(permits_per_key: usize) -> Self {
        Self { permits_per_key, semaphores: Mutex::default() }
    }

    pub fn try_acquire(&self, key: K) -> Option<KeyedPermit> {
        self.try_acquire_many(key, 1)
    }

    pub fn try_acquire_many(&self, key: K, count: usize) -> Option<KeyedPermit> {
        let permit = self.semaphore(key).try_acquire_many_owned(count.try_into().ok()?).ok()?;
        Some(KeyedPermit { _permit: permit })
    }

    /// Those that wait for one key get their permits in order.
    pub async fn acquire(&self, key: K) -> KeyedPermit {
        let permit = self.semaphore(key).acquire_owned().await;
        KeyedPermit { _permit: permit.expect("the semaphore is never closed") }
    }

    fn semaphore(&self, key: K) -> Arc<Semaphore> {
        let mut semaphores = self.semaphores.lock();
        if semaphores.len() == semaphores.capacity() {
            semaphores.retain(|_, semaphore| Arc::strong_count(semaphore) > 1);
        }
        let new = || Arc::new(Semaphore::new(self.permits_per_key));
        semaphores.entry(key).or_insert_with(new).clone()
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
        assert!(semaphore.try_acquire(0).is_none() && semaphore.semaphores.lock().len() < 16);
        held.pop();
        assert!(semaphore.try_acquire(0).is_some());
    }
}
