//! The spans that have ended and wait for the collector. A request never waits for room: what does not
//! fit is counted and dropped.

use std::collections::VecDeque;

use borough_api::v1::TracingReport;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio_util::sync::CancellationToken;

use super::record::SpanRecord;

const MAX_SPANS: usize = 2048;
const MAX_BYTES: usize = 1 << 20;

/// Spans stay in it while they are being exported, so the limits cover those too.
#[derive(Default)]
pub(crate) struct Queue {
    state: Mutex<State>,
    grown: Notify,
    emptied: Notify,
    /// Fires when the proxy begins to stop.
    pub(crate) stopping: CancellationToken,
}

#[derive(Default)]
struct State {
    spans: VecDeque<SpanRecord>,
    bytes: usize,
    /// The length that the exporter waits for.
    awaited: usize,
    report: TracingReport,
}

impl Queue {
    /// Whether a span that ended now would find room. If not, it is counted as dropped.
    pub(super) fn admits(&self) -> bool {
        self.state.lock().admits()
    }

    pub(crate) fn push(&self, span: SpanRecord) {
        let mut state = self.state.lock();
        if !state.admits() {
            return;
        }
        state.bytes += span.bytes();
        state.spans.push_back(span);
        if state.spans.len() == state.awaited {
            self.grown.notify_one();
        }
    }

    pub(crate) fn len(&self) -> usize {
        self.state.lock().spans.len()
    }

    /// Maps the oldest spans, up to `count` of them.
    pub(crate) fn map_oldest<T>(&self, count: usize, map: impl Fn(&SpanRecord) -> T) -> Vec<T> {
        self.state.lock().spans.iter().take(count).map(map).collect()
    }

    /// Removes the `count` oldest spans, of which the collector has taken `exported`.
    pub(crate) fn remove_oldest(&self, count: usize, exported: usize) {
        let state = &mut *self.state.lock();
        state.bytes -= state.spans.drain(..count).map(|span| span.bytes()).sum::<usize>();
        state.report.exported += exported as u64;
        state.report.dropped_undelivered += (count - exported) as u64;
        if state.spans.is_empty() {
            state.spans = VecDeque::new();
            self.emptied.notify_one();
        }
    }

    /// Only the exporter may wait here.
    pub(crate) async fn until_holding(&self, count: usize) {
        self.state.lock().awaited = count;
        while self.len() < count {
            self.grown.notified().await;
        }
    }

    pub(super) async fn until_empty(&self) {
        while self.len() > 0 {
            self.emptied.notified().await;
        }
    }

    /// Notes why the last export failed, or with no text that it did not. Returns whether that is news.
    pub(crate) fn set_error(&self, error: &str) -> bool {
        let report = &mut self.state.lock().report;
        std::mem::replace(&mut report.error, error.to_owned()) != error
    }

    pub(super) fn count_over_rate(&self) {
        self.state.lock().report.dropped_over_rate += 1;
    }

    pub(crate) fn report(&self) -> TracingReport {
        self.state.lock().report.clone()
    }
}

impl State {
    fn admits(&mut self) -> bool {
        let is_full = self.spans.len() >= MAX_SPANS || self.bytes >= MAX_BYTES;
        self.report.dropped_queue_full += u64::from(is_full);
        !is_full
    }
}

#[cfg(test)]
mod tests {
    use opentelemetry::TraceFlags;

    use super::{super::traceparent::TraceParent, *};

    fn filled_with(path: &str) -> Queue {
        let queue = Queue::default();
        for _ in 0..MAX_SPANS + 10 {
            let empty = SpanRecord::new(TraceParent::of_new_trace(TraceFlags::SAMPLED));
            queue.push(SpanRecord { path: path.into(), ..empty });
        }
        queue
    }

    #[test]
    fn spans_past_the_limit_on_their_number_are_counted_and_dropped() {
        let queue = filled_with("/");
        assert_eq!((queue.len(), queue.report().dropped_queue_full), (MAX_SPANS, 10));
    }

    #[test]
    fn large_spans_fill_it_sooner_and_an_export_makes_room() {
        let queue = filled_with(&"/".repeat(2048));
        assert!(queue.len() <= MAX_BYTES / 2048 && !queue.admits());
        queue.remove_oldest(10, 7);
        let report = queue.report();
        assert_eq!((report.exported, report.dropped_undelivered), (7, 3));
        assert!(queue.admits());
    }
}
