//! Counters, by peer and Service.

use std::{
    collections::HashMap,
    sync::{
        Arc,
        atomic::{AtomicU32, AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use borough_api::{
    latency, refusals,
    v1::{SeriesDelta, SeriesKey},
};
use borough_config::policy::Refusal;
use parking_lot::Mutex;

/// Past this, connections still count, under no peer and no Service.
pub(super) const MAX_SERIES: usize = 2000;

#[derive(Default)]
pub(crate) struct Stats {
    series: Mutex<HashMap<SeriesKey, Arc<Series>>>,
}

/// Counts since the last harvest.
pub(super) struct Series {
    pub(super) key: SeriesKey,
    successes: AtomicU64,
    failures: AtomicU64,
    latency: [AtomicU32; latency::BUCKETS],
    latency_micros: AtomicU64,
    opened: AtomicU64,
    failed: AtomicU64,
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
        if series.len() >= MAX_SERIES && !series.contains_key(&key) {
            key = SeriesKey { direction: key.direction, ..SeriesKey::default() };
        }
        series.entry(key).or_insert_with_key(|key| Arc::new(Series::new(key.clone()))).clone()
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

    pub(super) fn request_bytes(&self, count: usize) {
        self.request_bytes.fetch_add(count as u64, Relaxed);
    }

    pub(super) fn response_bytes(&self, count: usize) {
        self.response_bytes.fetch_add(count as u64, Relaxed);
    }

    pub(super) fn request_ended(&self, success: bool, latency: Option<Duration>) {
        if let Some(latency) = latency {
            self.latency[latency::bucket(latency)].fetch_add(1, Relaxed);
            self.latency_micros.fetch_add(latency.as_micros() as u64, Relaxed);
        }
        if success { &self.successes } else { &self.failures }.fetch_add(1, Relaxed);
    }

    pub(super) fn new(key: SeriesKey) -> Self {
        let zero = AtomicU64::default;
        Self {
            key,
            successes: zero(),
            failures: zero(),
            latency: std::array::from_fn(|_| AtomicU32::default()),
            latency_micros: zero(),
            opened: zero(),
            failed: zero(),
            request_bytes: zero(),
            response_bytes: zero(),
            open: zero(),
            reported_open: zero(),
            refusals: Mutex::default(),
        }
    }

    fn take(&self, all_open: bool) -> Option<SeriesDelta> {
        let take = |counter: &AtomicU64| counter.swap(0, Relaxed);
        let buckets = (0..).zip(&self.latency).filter(|(_, count)| count.load(Relaxed) > 0);
        let delta = SeriesDelta {
            key: None,
            successes: take(&self.successes),
            failures: take(&self.failures),
            latency: buckets
                .map(|(bucket, count)| (bucket, count.swap(0, Relaxed).into()))
                .collect(),
            latency_micros: take(&self.latency_micros),
            connections_opened: take(&self.opened),
            connections_failed: take(&self.failed),
            request_bytes: take(&self.request_bytes),
            response_bytes: take(&self.response_bytes),
            connections_open: self.open.load(Relaxed),
            refusals: refusals::to_messages(&std::mem::take(&mut self.refusals.lock())),
        };
        let reported = self.reported_open.swap(delta.connections_open, Relaxed);
        let known = SeriesDelta {
            connections_open: if all_open { 0 } else { reported },
            ..SeriesDelta::default()
        };
        // A report that still waits may say that connections are open which have closed since.
        (delta != known || reported != delta.connections_open)
            .then(|| SeriesDelta { key: Some(self.key.clone()), ..delta })
    }
}
