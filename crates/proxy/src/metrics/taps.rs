//! The taps that the plane has ordered. A request never waits for one: what does not fit is counted
//! and dropped.

use std::{
    collections::HashSet,
    num::NonZeroU32,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use arc_swap::ArcSwap;
use borough_api::batch;
use borough_api::v1::{
    Direction, Exchange, IdentityFilter, SeriesKey, TapBatch, TapOrder, TappedRequest,
};
use governor::{DefaultDirectRateLimiter, Quota, RateLimiter};
use parking_lot::Mutex;
use tokio::sync::Notify;

const MAX_WAITING: usize = 512;
/// Requests gather for this long, so that a busy tap costs few messages.
const BATCH_DELAY: Duration = Duration::from_millis(100);

#[derive(Default)]
pub(crate) struct Taps {
    any_open: AtomicBool,
    /// Until the next batch, each tap only counts what it drops.
    are_spent: AtomicBool,
    open: ArcSwap<Vec<Tap>>,
    waiting: Notify,
}

struct Tap {
    order: TapOrder,
    peers: Option<HashSet<String>>,
    /// Outlives changes to the order, which come with each new peer.
    outlet: Arc<Outlet>,
}

struct Outlet {
    limiter: DefaultDirectRateLimiter,
    batch: Mutex<TapBatch>,
}

impl Taps {
    pub(crate) fn replace(&self, orders: Vec<TapOrder>) {
        let before = self.open.load();
        let taps = orders.into_iter().map(|mut order| {
            let kept =
                before.iter().find(|tap| tap.order.id == order.id).map(|tap| tap.outlet.clone());
            let outlet = kept.unwrap_or_else(|| {
                let rate = NonZeroU32::new(order.max_per_second).unwrap_or(NonZeroU32::MIN);
                Arc::new(Outlet {
                    limiter: RateLimiter::direct(Quota::per_second(rate)),
                    batch: Mutex::default(),
                })
            });
            Tap {
                peers: order.peers.take().map(|peers| peers.uids.into_iter().collect()),
                order,
                outlet,
            }
        });
        let taps: Vec<_> = taps.collect();
        self.any_open.store(!taps.is_empty(), Relaxed);
        self.are_spent.store(false, Relaxed);
        self.open.store(Arc::new(taps));
    }

    /// Waits for tapped requests. If this is dropped they stay, for [`Self::take_batches`].
    pub(crate) async fn batches(&self) -> Vec<TapBatch> {
        self.waiting.notified().await;
        tokio::time::sleep(BATCH_DELAY).await;
        self.take_batches()
    }

    pub(crate) fn take_batches(&self) -> Vec<TapBatch> {
        self.are_spent.store(false, Relaxed);
        let open = self.open.load();
        let batches = open.iter().flat_map(|tap| {
            let id = tap.order.id;
            let TapBatch { requests, dropped, .. } = std::mem::take(&mut *tap.outlet.batch.lock());
            let batches = batch::by_size(requests).into_iter().map(move |requests| TapBatch {
                id,
                requests,
                dropped: 0,
            });
            batches.chain((dropped > 0).then(|| TapBatch { id, requests: Vec::new(), dropped }))
        });
        batches.collect()
    }

    pub(super) fn any_open(&self) -> bool {
        self.any_open.load(Relaxed)
    }

    /// Whether nobody would read a request's start, method, host or path.
    pub(super) fn are_spent(&self) -> bool {
        self.are_spent.load(Relaxed)
    }

    /// An `exchange` with no start began while the taps were spent.
    pub(super) fn offer(&self, key: &SeriesKey, exchange: &Exchange) {
        let open = self.open.load();
        let mut is_first_drop = false;
        for Tap { outlet, .. } in open.iter().filter(|tap| tap.wants(key, exchange)) {
            let mut batch = outlet.batch.lock();
            let has_room = exchange.started.is_some() && batch.requests.len() < MAX_WAITING;
            if has_room && outlet.limiter.check().is_ok() {
                batch.requests.push(TappedRequest {
                    key: Some(key.clone()),
                    exchange: Some(exchange.clone()),
                });
                self.waiting.notify_one();
            } else {
                is_first_drop |= batch.dropped == 0 && exchange.started.is_some();
                batch.dropped += 1;
            }
        }
        if is_first_drop && open.iter().all(Tap::is_spent) {
            self.are_spent.store(true, Relaxed);
            self.waiting.notify_one();
        }
    }
}

impl Tap {
    /// One that filters by method or path needs those even to count.
    fn is_spent(&self) -> bool {
        let filter = self.order.filter.as_ref();
        filter.is_none_or(|filter| filter.method.is_empty() && filter.path_prefix.is_empty())
            && self.outlet.batch.lock().dropped > 0
    }

    fn wants(&self, key: &SeriesKey, exchange: &Exchange) -> bool {
        let TapOrder { filter, service, identity, .. } = &self.order;
        let passes_filter = filter.as_ref().is_none_or(|filter| {
            (filter.method.is_empty() || filter.method.eq_ignore_ascii_case(&exchange.method))
                && exchange.path.starts_with(&filter.path_prefix)
                && filter
                    .status
                    .is_none_or(|range| (range.min..=range.max).contains(&exchange.status))
                && !(filter.only_failures && exchange.success)
                && !(filter.only_refused && exchange.refusal.is_empty())
        });
        passes_filter
            && [Direction::Unspecified, key.direction()].contains(&self.order.direction())
            && (service.is_empty() || key.service.split('@').next() == Some(service))
            && identity.as_ref().is_none_or(|wanted| has_identity(key, wanted))
            && self.peers.as_ref().is_none_or(|peers| peers.contains(&key.peer_pod_uid))
    }
}

/// A pod with no identity is known by the namespace of the Service that led to it.
fn has_identity(key: &SeriesKey, IdentityFilter { namespace, account }: &IdentityFilter) -> bool {
    match key.peer_spiffe_id.split_once("/ns/").and_then(|(_, path)| path.split_once("/sa/")) {
        Some(found) => found.0 == namespace && (account.is_empty() || found.1 == account),
        None => account.is_empty() && key.service.split('/').next() == Some(namespace),
    }
}
