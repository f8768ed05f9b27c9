//! Counters, by peer and Service.

use std::{
    collections::HashMap,
    sync::{
        Arc,
        atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed},
    },
    time::Instant,
};

use borough_api::{
    refusals,
    v1::{Direction, OutsideTarget, SeriesDelta, SeriesKey},
};
use borough_config::policy::Refusal;
use parking_lot::Mutex;

use super::{
    methods::Methods,
    requests::{Outcome, Requests, Route},
};

/// Past this, connections still count, under no peer and no Service.
pub(super) const MAX_SERIES: usize = 2000;
/// Plaintext has a series for each private address, and gets none past this. So the many clients of an
/// ingress leave room for its calls in the mesh.
const MAX_SERIES_FOR_ADDRESSES: usize = 1500;
/// Stands for all addresses that are not private.
pub(super) const PUBLIC_ADDRESS: &str = "public";

#[derive(Default)]
pub(crate) struct Stats {
    series: Mutex<HashMap<SeriesKey, Arc<Series>>>,
    inbound: Arc<RouteLimits>,
    outbound: Arc<RouteLimits>,
}

/// What the series of one direction share. Callers thus cannot use up the room of the app's own calls.
#[derive(Default)]
pub(super) struct RouteLimits {
    methods: Methods,
    /// How many series of a rule or a method there are.
    named_series: AtomicUsize,
}

/// Counts since the last harvest.
pub(super) struct Series {
    pub(super) key: SeriesKey,
    limits: Arc<RouteLimits>,
    requests: Mutex<Requests>,
    opened: AtomicU64,
    failed: AtomicU64,
    unanswered: AtomicU64,
    request_bytes: AtomicU64,
    response_bytes: AtomicU64,
    open: AtomicU64,
    reported_open: AtomicU64,
    refusals: Mutex<refusals::Counts>,
}

impl Stats {
    /// What changed since the last time. `all_open` also repeats which connections are open, for
    /// a plane that does not know. A series with no connection goes, so deleted peers leave nothing.
    pub(crate) fn harvest(&self, all_open: bool) -> Vec<SeriesDelta> {
        for limits in [&self.inbound, &self.outbound] {
            limits.methods.forget_idle(Instant::now());
        }
        let mut deltas = Vec::new();
        self.series.lock().retain(|_, series| {
            let in_use = Arc::get_mut(series).is_none();
            deltas.extend(series.take(all_open));
            in_use
        });
        deltas
    }

    pub(super) fn series(&self, mut key: SeriesKey) -> Arc<Series> {
        let mut series = self.series.lock();
        let is_of_one_address = !matches!(key.peer_address.as_str(), "" | PUBLIC_ADDRESS);
        let limit = if is_of_one_address { MAX_SERIES_FOR_ADDRESSES } else { MAX_SERIES };
        if series.len() >= limit && !series.contains_key(&key) {
            let outside = key.outside.map(|_| OutsideTarget::default());
            key = SeriesKey { direction: key.direction, outside, ..SeriesKey::default() };
        }
        let limits =
            if key.direction() == Direction::Inbound { &self.inbound } else { &self.outbound };
        let new = |key: &SeriesKey| Arc::new(Series::new(key.clone(), limits.clone()));
        series.entry(key).or_insert_with_key(new).clone()
    }
}

impl Series {
    pub(super) fn connection_opened(&self) {
        self.opened.fetch_add(1, Relaxed);
        self.open.fetch_add(1, Relaxed);
    }

    pub(super) fn connection_closed(&self) {
        self.open.fetch_sub(1, Relaxed);
    }

    pub(super) fn refused(&self, refusal: Refusal) {
        *self.refusals.lock().entry(refusal).or_default() += 1;
    }

    pub(super) fn connection_failed(&self) {
        self.failed.fetch_add(1, Relaxed);
    }

    pub(super) fn dial_unanswered(&self) {
        self.unanswered.fetch_add(1, Relaxed);
    }

    pub(super) fn request_bytes(&self, count: usize) {
        self.request_bytes.fetch_add(count as u64, Relaxed);
    }

    pub(super) fn response_bytes(&self, count: usize) {
        self.response_bytes.fetch_add(count as u64, Relaxed);
    }

    pub(super) fn request_ended(&self, route: Route, outcome: Outcome) {
        self.requests.lock().count(route, outcome, &self.limits.named_series);
    }

    pub(super) fn methods(&self) -> &Methods {
        &self.limits.methods
    }

    pub(super) fn has_peer(&self) -> bool {
        let SeriesKey { peer_pod_uid, peer_spiffe_id, peer_address, .. } = &self.key;
        !(peer_pod_uid.is_empty() && peer_spiffe_id.is_empty() && peer_address.is_empty())
    }

    pub(super) fn new(key: SeriesKey, limits: Arc<RouteLimits>) -> Self {
        let zero = AtomicU64::default;
        Self {
            key,
            limits,
            requests: Mutex::default(),
            opened: zero(),
            failed: zero(),
            unanswered: zero(),
            request_bytes: zero(),
            response_bytes: zero(),
            open: zero(),
            reported_open: zero(),
            refusals: Mutex::default(),
        }
    }

    /// A delta for each route, and then one for all else.
    fn take(&self, all_open: bool) -> Vec<SeriesDelta> {
        let mut requests = self.requests.lock();
        let mut deltas = requests.take_routed(&self.limits.named_series);
        let unrouted = requests.take_unrouted();
        drop(requests);

        let take = |counter: &AtomicU64| counter.swap(0, Relaxed);
        let open = self.open.load(Relaxed);
        let delta = SeriesDelta {
            connections_opened: take(&self.opened),
            connections_failed: take(&self.failed),
            dials_unanswered: take(&self.unanswered),
            request_bytes: take(&self.request_bytes),
            response_bytes: take(&self.response_bytes),
            refusals: refusals::to_messages(&std::mem::take(&mut self.refusals.lock())),
            ..unrouted
        };
        let reported = self.reported_open.swap(open, Relaxed);
        // A report that still waits may say that connections are open which have closed since.
        if delta != SeriesDelta::default() || reported != open || (all_open && open > 0) {
            deltas.push(delta);
        }
        for delta in &mut deltas {
            delta.key = Some(self.key.clone());
            delta.connections_open = open;
        }
        deltas
    }
}

impl Drop for Series {
    fn drop(&mut self) {
        self.limits.named_series.fetch_sub(self.requests.get_mut().route_count(), Relaxed);
    }
}
