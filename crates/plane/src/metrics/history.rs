//! The rows of `stat`, slot by slot.

#[cfg(test)]
mod tests;

use std::time::{Duration, SystemTime};

use borough_api::v1::{HistoryPoint, HistoryResponse, HistoryRow, StatRequest};

use super::{series, stat::stat, store::MetricsStore};
use crate::{
    access::StatPermit,
    directory::Directory,
    error::{ErrorKind, RequestError},
};

pub(crate) fn history(
    store: &MetricsStore,
    permit: &StatPermit,
    directory: &Directory,
    request: StatRequest,
    now: Duration,
) -> Result<HistoryResponse, RequestError> {
    let window = series::window(request.window)?;
    let whole = stat(&store.read(permit, directory, window, now), directory, request.clone())?;
    let rows = whole.rows.into_iter();
    let mut rows: Vec<_> =
        rows.map(|row| HistoryRow { resource: row.resource, points: Vec::new() }).collect();

    let step = series::slot_width(window);
    let wall_clock = SystemTime::now();
    let first = series::window_start(window, now);
    for start in (0..).map(|slot| first + step * slot).take_while(|start| *start <= now) {
        let end = now.min(start + step);
        let metrics = store
            .read_with(permit, directory, start..end, |series| series.between(start, start + step));
        if metrics.covered.is_zero() && metrics.observations.is_empty() {
            continue;
        }
        let mut slot = match stat(&metrics, directory, request.clone()) {
            Ok(slot) => slot.rows.into_iter(),
            // A peer whose pods are gone is known only in the slots in which it called.
            Err(error) if error.kind() == ErrorKind::NotFound => Default::default(),
            Err(error) => return Err(error),
        };
        // The directory alone decides the rows, so each slot has the same ones in the same order.
        for row in &mut rows {
            let sum = slot.next().unwrap_or_default();
            row.points.push(HistoryPoint {
                start: Some((wall_clock - (now - end) - metrics.covered).into()),
                duration: metrics.covered.try_into().ok(),
                requests: sum.requests,
                failures: sum.failures,
                requests_per_second: sum.requests_per_second,
                latency: sum.latency,
                tcp: sum.tcp,
            });
        }
    }
    Ok(HistoryResponse {
        window: whole.window,
        step: step.try_into().ok(),
        rows,
        unheard_proxies: whole.unheard_proxies,
    })
}
