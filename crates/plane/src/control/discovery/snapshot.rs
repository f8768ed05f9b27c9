//! One state of the catalog, with the messages that lead to it. They are encoded once for all proxies.

use std::{
    collections::VecDeque,
    sync::{Arc, Weak},
};

use borough_api::{catalog::Catalog, v1::WatchResponse};
use bytes::Bytes;
use parking_lot::Mutex;

use crate::control::wire;

/// Nearly every proxy starts from nothing or from the snapshot before, so few deltas are needed.
const MAX_CACHED_DELTAS: usize = 4;

pub(super) struct CatalogSnapshot {
    catalog: Catalog,
    /// The encoded changes since each of some earlier snapshots, the newest first.
    deltas: Mutex<VecDeque<(Weak<Self>, Vec<Bytes>)>>,
}

impl CatalogSnapshot {
    pub(super) fn of(catalog: Catalog) -> Arc<Self> {
        Arc::new(Self { catalog, deltas: Mutex::default() })
    }

    pub(super) fn since(&self, earlier: Option<&Arc<Self>>) -> Vec<Bytes> {
        let origin = earlier.map(Arc::downgrade).unwrap_or_default();
        let mut deltas = self.deltas.lock();
        if let Some((_, messages)) = deltas.iter().find(|(known, _)| known.ptr_eq(&origin)) {
            return messages.clone();
        }
        let mut catalog = earlier.map(|snapshot| snapshot.catalog.clone()).unwrap_or_default();
        let groups = catalog.advance_to(&self.catalog).into_iter();
        let messages: Vec<_> = groups
            .map(|services| wire::framed(&WatchResponse { services, ..WatchResponse::default() }))
            .collect();
        deltas.push_front((origin, messages.clone()));
        deltas.truncate(MAX_CACHED_DELTAS);
        messages
    }
}
