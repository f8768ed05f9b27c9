//! The rows of `stat`, slot by slot.

#[cfg(test)]
mod tests;

use std::{
    collections::HashMap,
    time::{Duration, SystemTime},
};

use borough_api::{
    statuses,
    v1::{HistoryPoint, HistoryResponse, HistoryRow, StatRequest},
};

use super::{
    series::{self, Counters},
    stat::{self, Query, RowName},
    store::{MetricsStore, WindowMetrics},
};
use crate::{access::StatPermit, directory::Directory, error::RequestError};

/// What was observed in one slot of a window.
pub(super) struct Slot {
    start: SystemTime,
    pub(super) metrics: WindowMetrics,
}

pub(crate) fn history(
    store: &MetricsStore,
    permit: &StatPermit,
    directory: &Directory,
    request: StatRequest,
    now: Duration,
) -> Result<HistoryResponse, RequestError> {
    let window = series::window(request.window)?;
    let metrics = stat::read(store, permit, directory, &request, now)?;
    let query = Query::new(&metrics, directory, request)?;
    let whole = query.stat(&metrics);
    let rows = whole.rows.into_iter();
    let mut rows =
        Vec::from_iter(rows.map(|row| HistoryRow { resource: row.resource, points: Vec::new() }));

    for slot in slots(store, permit, directory, &query, window, now) {
        let mut sums = HashMap::<RowName<'_>, Counters>::new();
        for observation in &slot.metrics.observations {
            for name in query.rows_of(observation) {
                sums.entry(name).or_default().add(&observation.counters);
            }
        }
        for HistoryRow { resource, points } in &mut rows {
            let name =
                resource.as_ref().map(|resource| (resource.kind.as_str(), resource.name.as_str()));
            points.push(slot.point(name.and_then(|name| sums.get(&name))));
        }
    }
    Ok(HistoryResponse {
        window: whole.window,
        step: series::slot_width(window).try_into().ok(),
        rows,
        unheard_proxies: whole.unheard_proxies,
        has_gaps: whole.has_gaps,
    })
}

/// The slots of a window that the plane knows of, oldest first.
pub(super) fn slots(
    store: &MetricsStore,
    permit: &StatPermit,
    directory: &Directory,
    query: &Query<'_>,
    window: Duration,
    now: Duration,
) -> impl Iterator<Item = Slot> {
    let step = series::slot_width(window);
    let wall_clock = SystemTime::now();
    let first = series::window_start(window, now);
    let starts = (0..).map(move |slot| first + step * slot).take_while(move |start| *start <= now);
    starts.filter_map(move |start| {
        let end = now.min(start + step);
        let metrics = store.read_with(
            permit,
            directory,
            start..end,
            |observer, key| query.needs(observer, key),
            |series| series.between(start, start + step),
        );
        let is_known = !metrics.covered.is_zero() || !metrics.observations.is_empty();
        is_known.then(|| Slot { start: wall_clock - (now - end) - metrics.covered, metrics })
    })
}

impl Slot {
    /// `counters` is `None` for a row that had no calls in the slot.
    pub(super) fn point(&self, counters: Option<&Counters>) -> HistoryPoint {
        let nothing = Counters::default();
        let counters = counters.unwrap_or(&nothing);
        HistoryPoint {
            start: Some(self.start.into()),
            duration: self.metrics.covered.try_into().ok(),
            requests: counters.requests,
            failures: counters.failures,
            requests_per_second: counters.requests_per_second(self.metrics.covered),
            latency: counters.latency(),
            tcp: Some(counters.tcp),
            statuses: statuses::to_message(&counters.statuses),
        }
    }
}
