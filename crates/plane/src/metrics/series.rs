//! Counts over time. Slots widen with age, so a day of one series takes under 100 of them.

mod counter_ids;
mod layout;
mod slots;

use std::{collections::BTreeMap, ops::Range, time::Duration};

use borough_api::{
    latency, refusals, statuses,
    v1::{DialsId, KeptSlot, Latency, SeriesDelta, TcpFigures},
};

use self::slots::Slots;
use crate::error::RequestError;

/// Every time on the store's clock.
pub(crate) const ALWAYS: Range<Duration> = Duration::ZERO..Duration::MAX;
pub(crate) const HOUR: Duration = Duration::from_secs(3600);
pub(crate) const MAX_WINDOW: Duration = Duration::from_secs(24 * 3600);
const MIN_WINDOW: Duration = Duration::from_secs(5);
const DEFAULT_WINDOW: Duration = Duration::from_secs(60);

/// Pairs of seconds: the longest window of a tier, and the width of its slots.
const TIERS: [(u64, u64); 5] =
    [(120, 5), (900, 60), (3600, 300), (6 * 3600, 1800), (MAX_WINDOW.as_secs(), 3600)];

/// The counters of one key over time. Its times are on the store's clock.
#[derive(Debug, Clone, Default)]
pub(crate) struct Series {
    slots: Slots,
    pub(crate) open: u64,
    /// The latest time for which anything was added.
    pub(crate) last_active: Duration,
    /// The time of the last compaction, rounded down. `None` if an older slot may have been added
    /// since.
    compacted: Option<u64>,
    /// The last failed dials that the far end's reports have added. Few series have any.
    pub(crate) last_dials: Option<Box<DialsId>>,
}

/// What was counted of some calls. Sums saturate, because a proxy can report any number.
#[derive(Debug, Clone, Default, PartialEq)]
pub(crate) struct Counters {
    pub(crate) requests: u64,
    pub(crate) failures: u64,
    pub(crate) latency: BTreeMap<u32, u64>,
    pub(crate) latency_micros: u64,
    pub(crate) tcp: TcpFigures,
    pub(crate) refusals: refusals::Counts,
    /// They are not among `requests`.
    pub(crate) refused_requests: u64,
    pub(crate) statuses: statuses::Counts,
}

/// The window that a request asks for.
pub(crate) fn window(asked: Option<prost_types::Duration>) -> Result<Duration, RequestError> {
    let window = asked.map_or(Ok(DEFAULT_WINDOW), Duration::try_from).ok();
    window.filter(|window| (MIN_WINDOW..=MAX_WINDOW).contains(window)).ok_or_else(|| {
        RequestError::invalid_argument("the window must be from 5 seconds to 24 hours")
    })
}

/// The start of the slot in which `window` begins.
pub(crate) fn window_start(window: Duration, now: Duration) -> Duration {
    Duration::from_secs(align(now.saturating_sub(window).as_secs(), slot_width(window).as_secs()))
}

/// The width of the finest slots that are kept for the whole of `window`.
pub(crate) fn slot_width(window: Duration) -> Duration {
    let tier = TIERS.iter().find(|(reach, _)| window <= Duration::from_secs(*reach));
    Duration::from_secs(tier.unwrap_or(&TIERS[TIERS.len() - 1]).1)
}

impl Series {
    pub(crate) fn add(&mut self, counters: &Counters, at: Duration) {
        self.compacted.take_if(|compacted| at.as_secs() + TIERS[0].0 < *compacted);
        self.last_active = self.last_active.max(at);
        self.slots.add(align(at.as_secs(), TIERS[0].1), &counter_ids::numbered(counters));
    }

    /// Adds what the far end has reported, and returns whether it was new. The far end's own record cannot
    /// say that, as it is copied at another moment than this series, or is at another replica.
    pub(crate) fn add_dials(&mut self, id: DialsId, counters: &Counters, at: Duration) -> bool {
        let is_new = self.last_dials.as_ref().is_none_or(|last| {
            last.instance != id.instance || (last.sequence, last.place) < (id.sequence, id.place)
        });
        if is_new {
            self.last_dials = Some(Box::new(id));
            self.add(counters, at);
        }
        is_new
    }

    /// The start and the counters of each slot from `oldest` on.
    pub(crate) fn slots(&self, oldest: Duration) -> impl Iterator<Item = (Duration, Counters)> {
        let slots = self.slots.each(oldest.as_secs()..u64::MAX);
        slots.map(|(start, counts)| (Duration::from_secs(start), counter_ids::counters(&counts)))
    }

    pub(crate) fn since(&self, start: Duration) -> Counters {
        let mut sum = self.between(start, Duration::MAX);
        sum.tcp.open = self.open;
        sum
    }

    pub(crate) fn between(&self, start: Duration, end: Duration) -> Counters {
        if self.last_active < start {
            return Counters::default();
        }
        counter_ids::counters(&self.slots.sum(start.as_secs()..end.as_secs()))
    }

    /// Adds the slots of another series that start in `span`.
    pub(crate) fn absorb(&mut self, other: &Self, span: Range<Duration>) {
        self.compacted = None;
        self.last_active = self.last_active.max(other.last_active.min(span.end));
        for (start, counts) in other.slots.each(span.start.as_secs()..span.end.as_secs()) {
            self.slots.add(start, &counts);
        }
    }

    /// Returns whether there were any such slots.
    pub(crate) fn drop_before(&mut self, time: Duration) -> bool {
        let has_any = self.starts_before(time);
        if has_any {
            self.slots.regroup(|start| (start >= time.as_secs()).then_some(start));
        }
        has_any
    }

    pub(crate) fn starts_before(&self, time: Duration) -> bool {
        self.slots.first_start().is_some_and(|start| start < time.as_secs())
    }

    /// Merges the slots that no window can split any more, and drops those that none can reach.
    pub(crate) fn compact(&mut self, now: Duration) {
        // Every tier's boundary is a multiple of this width, so compacting twice in one period
        // would change nothing.
        let period = align(now.as_secs(), TIERS[1].1);
        if self.compacted.replace(period) == Some(period) {
            return;
        }
        // Each tier with the time before which the finer ones are out of every window's reach.
        let tiers: [(u64, u64); TIERS.len() - 1] = std::array::from_fn(|finer| {
            let width = TIERS[finer + 1].1;
            (align(now.as_secs().saturating_sub(TIERS[finer].0), width), width)
        });
        let oldest = window_start(MAX_WINDOW, now).as_secs();
        self.slots.regroup(|start| {
            let widest = tiers.iter().rfind(|(end, _)| start < *end);
            (start >= oldest).then(|| widest.map_or(start, |(_, width)| align(start, *width)))
        });
        self.slots.refit_if_grown();
    }

    pub(crate) fn bytes(&self) -> usize {
        self.slots.bytes()
    }

    pub(crate) fn is_idle_for(&self, time: Duration, now: Duration) -> bool {
        self.open == 0 && self.last_active + time <= now
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.slots.first_start().is_none() && self.open == 0
    }
}

impl Counters {
    /// Takes every counter of the delta. The number of open connections is a gauge, and is left
    /// out.
    pub(crate) fn of(delta: &SeriesDelta) -> Self {
        let mut known_buckets = delta.latency.clone();
        while let Some(last) = known_buckets.last_entry()
            && *last.key() >= latency::BUCKETS as u32
        {
            last.remove();
        }
        Self {
            requests: delta.successes.saturating_add(delta.failures),
            failures: delta.failures,
            latency: known_buckets,
            latency_micros: delta.latency_micros,
            refusals: refusals::of_messages(&delta.refusals),
            refused_requests: delta.refused_requests,
            statuses: statuses::of_message(delta.statuses.as_ref()),
            tcp: TcpFigures {
                opened: delta.connections_opened,
                failed: delta.connections_failed,
                request_bytes: delta.request_bytes,
                response_bytes: delta.response_bytes,
                ..TcpFigures::default()
            },
        }
    }

    pub(crate) fn of_kept(slot: &KeptSlot) -> Self {
        let mut counters = slot.counts.as_ref().map(Self::of).unwrap_or_default();
        counters.tcp.same_zone_bytes = slot.same_zone_bytes;
        counters.tcp.cross_zone_bytes = slot.cross_zone_bytes;
        counters.tcp.other_cluster_bytes = slot.other_cluster_bytes;
        counters
    }

    pub(crate) fn to_kept(&self, age_millis: u64) -> KeptSlot {
        KeptSlot {
            age_millis,
            counts: Some(self.to_delta()),
            same_zone_bytes: self.tcp.same_zone_bytes,
            cross_zone_bytes: self.tcp.cross_zone_bytes,
            other_cluster_bytes: self.tcp.other_cluster_bytes,
        }
    }

    fn to_delta(&self) -> SeriesDelta {
        SeriesDelta {
            successes: self.requests.saturating_sub(self.failures),
            failures: self.failures,
            latency: self.latency.clone(),
            latency_micros: self.latency_micros,
            refusals: refusals::to_messages(&self.refusals),
            refused_requests: self.refused_requests,
            statuses: statuses::to_message(&self.statuses),
            connections_opened: self.tcp.opened,
            connections_failed: self.tcp.failed,
            request_bytes: self.tcp.request_bytes,
            response_bytes: self.tcp.response_bytes,
            ..SeriesDelta::default()
        }
    }

    pub(crate) fn add(&mut self, other: &Self) {
        let add = |sum: &mut u64, more: u64| *sum = sum.saturating_add(more);
        add(&mut self.requests, other.requests);
        add(&mut self.failures, other.failures);
        add(&mut self.latency_micros, other.latency_micros);
        add(&mut self.refused_requests, other.refused_requests);
        add(&mut self.tcp.open, other.tcp.open);
        add(&mut self.tcp.opened, other.tcp.opened);
        add(&mut self.tcp.failed, other.tcp.failed);
        add(&mut self.tcp.request_bytes, other.tcp.request_bytes);
        add(&mut self.tcp.response_bytes, other.tcp.response_bytes);
        add(&mut self.tcp.same_zone_bytes, other.tcp.same_zone_bytes);
        add(&mut self.tcp.cross_zone_bytes, other.tcp.cross_zone_bytes);
        add(&mut self.tcp.other_cluster_bytes, other.tcp.other_cluster_bytes);
        for (&refusal, &count) in &other.refusals {
            add(self.refusals.entry(refusal).or_default(), count);
        }
        for (&status, &count) in &other.statuses {
            add(self.statuses.entry(status).or_default(), count);
        }
        for (&bucket, &count) in &other.latency {
            add(self.latency.entry(bucket).or_default(), count);
        }
    }

    /// Whether any call got through. A failed dial does not count, as it proved no identity.
    pub(crate) fn has_calls(&self) -> bool {
        self.requests > 0 || self.tcp.open > 0 || self.tcp.opened > 0
    }

    /// Whether a call was made, refused or tried in vain.
    pub(crate) fn has_attempts(&self) -> bool {
        self.has_calls() || !self.refusals.is_empty() || self.tcp.failed > 0
    }

    pub(crate) fn has_requests(&self) -> bool {
        self.requests > 0 || self.refused_requests > 0
    }

    pub(crate) fn requests_per_second(&self, covered: Duration) -> f64 {
        // Reports come once a second, so a shorter time would give a rate out of all proportion.
        self.requests as f64 / covered.as_secs_f64().max(1.0)
    }

    pub(crate) fn latency(&self) -> Option<Latency> {
        let quantile = |share| latency::quantile_millis(&self.latency, share);
        Some(Latency { p50: quantile(0.5)?, p95: quantile(0.95)?, p99: quantile(0.99)? })
    }
}

fn align(seconds: u64, width: u64) -> u64 {
    seconds - seconds % width
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_window_is_exact_however_the_slots_were_merged_and_they_stay_few() {
        let mut series = Series::default();
        let one = SeriesDelta { successes: 1, ..Default::default() };
        let mut added = Vec::new();
        // Slots of every width are met, and the last hours have a count in each of the finest.
        for second in (0..90_000).step_by(97).chain((90_000..95_000).step_by(4)) {
            let now = Duration::from_secs(second);
            added.push(now);
            series.add(&Counters::of(&one), now);
            series.compact(now);
            assert!(series.slots.each(0..u64::MAX).count() < 100, "at {second} s");
            let windows = [5, 60, 120, 121, 900, 901, 3600, 3601, 21_600, 21_601, 86_400];
            for window in windows.map(Duration::from_secs) {
                let start = window_start(window, now);
                let expected = added.len() - added.partition_point(|at| *at < start);
                assert_eq!(series.since(start).requests, expected as u64);
            }
        }
        series.compact(Duration::from_secs(95_000) + MAX_WINDOW + HOUR);
        assert!(series.is_empty());
    }

    #[test]
    fn a_window_out_of_bounds_is_refused() {
        let asked = |seconds| window(Some(prost_types::Duration { seconds, nanos: 0 })).is_ok();
        assert_eq!([-1, 4, 5, 86_400, 86_401].map(asked), [false, false, true, true, false]);
    }

    #[test]
    fn absurd_counts_saturate_and_unknown_buckets_are_dropped() {
        let absurd = SeriesDelta {
            successes: u64::MAX,
            failures: 9,
            latency: [(u32::MAX, 1)].into(),
            ..Default::default()
        };
        let mut series = Series::default();
        series.add(&Counters::of(&absurd), Duration::ZERO);
        series.add(&Counters::of(&absurd), Duration::ZERO);
        let sum = series.since(Duration::ZERO);
        assert_eq!((sum.requests, sum.latency()), (u64::MAX, None));
    }
}
