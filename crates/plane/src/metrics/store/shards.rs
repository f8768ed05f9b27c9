//! The members' records, each behind a lock of its own, so that no member waits for another's work.
//!
//! Nobody holds two members' locks at once, or asks for a shard while holding one.

use std::{collections::HashMap, sync::Arc};

use borough_config::Namespace;
use parking_lot::{Mutex, RwLock};

use super::member::MemberRecord;

pub(super) type Shard = Arc<Mutex<MemberRecord>>;

#[derive(Default)]
pub(super) struct Shards(RwLock<HashMap<Namespace, Shard>>);

impl Shards {
    pub(super) fn get(&self, namespace: &Namespace) -> Option<Shard> {
        self.0.read().get(namespace).cloned()
    }

    pub(super) fn get_or_add(&self, namespace: &Namespace) -> Shard {
        self.get(namespace)
            .unwrap_or_else(|| self.0.write().entry(namespace.clone()).or_default().clone())
    }

    pub(super) fn all(&self) -> Vec<(Namespace, Shard)> {
        let shards = self.0.read();
        shards.iter().map(|(namespace, shard)| (namespace.clone(), shard.clone())).collect()
    }

    /// A shard that is in use stays, as what its user adds would otherwise be lost.
    pub(super) fn remove_unused(&self, is_empty: impl Fn(&MemberRecord) -> bool) {
        self.0
            .write()
            .retain(|_, shard| Arc::get_mut(shard).is_none_or(|shard| !is_empty(shard.get_mut())));
    }
}
