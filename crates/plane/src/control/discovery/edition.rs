//! One state of the catalog, with the messages that lead to it. They are encoded once for all proxies.

use std::{
    collections::VecDeque,
    sync::{Arc, Weak},
};

use borough_api::{catalog::Catalog, v1::WatchResponse};
use bytes::Bytes;
use parking_lot::Mutex;

use super::wire;

/// Nearly all proxies come from nothing, or from the edition before.
const MAX_ORIGINS: usize = 4;

pub(super) struct Edition {
    catalog: Catalog,
    ways_here: Mutex<VecDeque<(Weak<Self>, Vec<Bytes>)>>,
}

impl Edition {
    pub(super) fn of(catalog: Catalog) -> Arc<Self> {
        Arc::new(Self { catalog, ways_here: Mutex::default() })
    }

    pub(super) fn since(&self, earlier: Option<&Arc<Self>>) -> Vec<Bytes> {
        let (origin, mut ways) =
            (earlier.map(Arc::downgrade).unwrap_or_default(), self.ways_here.lock());
        if let Some((_, messages)) = ways.iter().find(|(known, _)| known.ptr_eq(&origin)) {
            return messages.clone();
        }
        let mut catalog = earlier.map(|it| it.catalog.clone()).unwrap_or_default();
        let groups = catalog.advance_to(&self.catalog).into_iter();
        let messages: Vec<_> = groups
            .map(|services| wire::framed(&WatchResponse { services, ..WatchResponse::default() }))
            .collect();
        ways.push_front((origin, messages.clone()));
        ways.truncate(MAX_ORIGINS);
        messages
    }
}
