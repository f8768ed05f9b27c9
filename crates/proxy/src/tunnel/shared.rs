//! What all tunnels with one pod would otherwise each keep a copy of.

use std::{
    collections::HashMap,
    sync::{Arc, Weak},
};

use borough_pki::tls::Expected;
use parking_lot::Mutex;

/// The latest value for each pod, for as long as a tunnel holds it.
pub(super) struct Shared<T>(Mutex<HashMap<Expected, Weak<T>>>);

impl<T> Default for Shared<T> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<T> Shared<T> {
    /// The one in use, if it `fits`.
    pub(super) fn or_else(
        &self,
        pod: Expected,
        fits: impl FnOnce(&T) -> bool,
        make: impl FnOnce() -> Arc<T>,
    ) -> Arc<T> {
        let mut known = self.0.lock();
        if let Some(old) = known.get(&pod).and_then(Weak::upgrade).filter(|old| fits(old)) {
            return old;
        }
        if known.len() == known.capacity() {
            known.retain(|_, value| value.strong_count() > 0);
        }
        let new = make();
        known.insert(pod, Arc::downgrade(&new));
        new
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_same_value_of_the_same_pod_is_shared_and_pods_that_have_gone_leave_nothing() {
        let shared = Shared::default();
        let share = |pod: u32, value: u8| {
            let pod = Expected::plane(format!("p{pod}").parse().unwrap());
            shared.or_else(pod, |old| *old == value, || Arc::new(value))
        };
        let first = share(1, 7);
        let others = [share(1, 7), share(2, 7), share(1, 8)];
        assert_eq!(others.map(|it| Arc::ptr_eq(&it, &first)), [true, false, false]);

        (3..1000).for_each(|pod| drop(share(pod, 7)));
        assert!(shared.0.lock().len() < 16);
    }
}
