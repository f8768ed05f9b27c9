//! Finds the entries in which two ordered maps differ, in one pass over both.

use std::{cmp::Ordering, collections::BTreeMap};

/// An entry that is new, gone or changed.
pub(super) struct Difference<'a, K, V> {
    pub(super) key: &'a K,
    pub(super) before: Option<&'a V>,
    pub(super) now: Option<&'a V>,
}

pub(super) fn differences<'a, K: Ord, V>(
    before: &'a BTreeMap<K, V>,
    now: &'a BTreeMap<K, V>,
    is_same: impl Fn(&V, &V) -> bool,
) -> Vec<Difference<'a, K, V>> {
    let mut earlier = before.iter().peekable();
    let mut later = now.iter().peekable();
    let mut found = Vec::new();
    loop {
        let (key, order) = match (earlier.peek(), later.peek()) {
            (None, None) => return found,
            (Some(&(key, _)), None) => (key, Ordering::Less),
            (None, Some(&(key, _))) => (key, Ordering::Greater),
            (Some(&(one, _)), Some(&(other, _))) => match one.cmp(other) {
                Ordering::Greater => (other, Ordering::Greater),
                order => (one, order),
            },
        };
        let before = earlier.next_if(|_| order.is_le()).map(|(_, value)| value);
        let now = later.next_if(|_| order.is_ge()).map(|(_, value)| value);
        if !before.zip(now).is_some_and(|(before, now)| is_same(before, now)) {
            found.push(Difference { key, before, now });
        }
    }
}
