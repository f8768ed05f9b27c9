//! A shared value that carries its hash. Whoever keeps a clone of a map's key finds its entry again
//! without reading any of the value's strings.

use std::{
    hash::{BuildHasher, Hash, Hasher, RandomState},
    ops::Deref,
    sync::{Arc, LazyLock},
};

/// `Arc` compares addresses first, so clones are equal at once.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Hashed<T>(Arc<(u64, T)>);

/// The hash function has a secret key, so a proxy cannot choose values that collide.
pub(super) fn hash_of(value: impl Hash) -> u64 {
    static STATE: LazyLock<RandomState> = LazyLock::new(RandomState::new);
    STATE.hash_one(value)
}

impl<T: Hash> Hashed<T> {
    pub(crate) fn new(value: T) -> Self {
        Self(Arc::new((hash_of(&value), value)))
    }
}

impl<T: Clone> Hashed<T> {
    pub(crate) fn into_inner(self) -> T {
        Arc::unwrap_or_clone(self.0).1
    }
}

impl<T> Hash for Hashed<T> {
    fn hash<H: Hasher>(&self, state: &mut H) {
        state.write_u64(self.0.0);
    }
}

impl<T> Deref for Hashed<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0.1
    }
}
