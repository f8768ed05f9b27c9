//! Bounds how many of something each of many holders has at once.

use std::{collections::HashMap, hash::Hash, sync::Arc};

use parking_lot::Mutex;

pub struct Places<K> {
    each: usize,
    /// Each place that is taken is a clone.
    taken: Mutex<HashMap<K, Arc<()>>>,
}

/// Dropping it frees the place.
pub struct Place {
    _clone: Arc<()>,
}

impl<K: Eq + Hash> Places<K> {
    pub fn new(each: usize) -> Self {
        Self { each, taken: Mutex::default() }
    }

    pub fn take(&self, holder: K) -> Option<Place> {
        let mut taken = self.taken.lock();
        if taken.len() == taken.capacity() {
            taken.retain(|_, places| Arc::strong_count(places) > 1);
        }
        let places = taken.entry(holder).or_default();
        (Arc::strong_count(places) <= self.each).then(|| Place { _clone: places.clone() })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_holder_uses_up_only_its_own_places_and_leaves_nothing_behind() {
        let places = Places::new(4);
        let mut held: Vec<_> = std::iter::from_fn(|| places.take(0)).take(99).collect();
        assert_eq!(held.len(), 4);
        assert!((1..1000).all(|other| places.take(other).is_some()));
        assert!(places.take(0).is_none() && places.taken.lock().len() < 16);
        held.pop();
        assert!(places.take(0).is_some());
    }
}
