use std::collections::VecDeque;

use borough_api::v1::TracingReport;
use opentelemetry::TraceFlags;
use opentelemetry_proto::tonic::collector::trace::v1::ExportTraceServiceRequest;
use tokio::time::Instant;

use super::*;
use crate::trace::{SpanRecord, TraceParent};

type Answer = Result<ExportTracePartialSuccess, ExportError>;

/// Gives its answers in turn, and then none.
#[derive(Default)]
struct Scripted {
    answers: VecDeque<Answer>,
    /// When each batch came, and its size.
    batches: Vec<(Instant, usize)>,
    is_disconnected: bool,
}

impl Export for Scripted {
    async fn export(&mut self, request: impl Fn() -> ExportTraceServiceRequest) -> Answer {
        let count = request().resource_spans[0].scope_spans[0].spans.len();
        self.batches.push((Instant::now(), count));
        match self.answers.pop_front() {
            Some(answer) => answer,
            None => pending().await,
        }
    }

    fn disconnect(&mut self) {
        self.is_disconnected = true;
    }
}

fn queue_of(count: usize) -> Queue {
    let queue = Queue::default();
    for _ in 0..count {
        queue.push(SpanRecord::new(TraceParent::of_new_trace(TraceFlags::SAMPLED)));
    }
    queue
}

fn taken() -> Answer {
    Ok(ExportTracePartialSuccess::default())
}

/// Exports until nothing more happens.
async fn export(queue: &Queue, answers: Vec<Answer>) -> (Scripted, TracingReport) {
    let mut collector = Scripted { answers: answers.into(), ..Scripted::default() };
    let pod = TracedPod::default();
    let _ = timeout(Duration::from_secs(3600), keep_exporting(queue, &pod, &mut collector)).await;
    (collector, queue.report())
}

#[tokio::test(start_paused = true)]
async fn a_full_batch_goes_at_once_and_the_rest_after_a_delay() {
    let began = Instant::now();
    let (collector, report) = export(&queue_of(MAX_BATCH + 3), vec![taken(), taken()]).await;
    assert_eq!(collector.batches, [(began, MAX_BATCH), (began + BATCH_DELAY, 3)]);
    assert_eq!(report.exported, MAX_BATCH as u64 + 3);
}

#[tokio::test(start_paused = true)]
async fn a_batch_is_sent_again_after_the_pause_that_the_collector_asks_for() {
    let mut busy = ExportError::passing("busy".into());
    busy.retry_after = Duration::MAX;
    let (collector, report) = export(&queue_of(3), vec![Err(busy), taken()]).await;
    assert_eq!(collector.batches[1].0 - collector.batches[0].0, LONGEST_ASKED_PAUSE);
    assert_eq!(report, TracingReport { exported: 3, ..TracingReport::default() });
}

#[tokio::test(start_paused = true)]
async fn a_batch_that_is_never_answered_is_given_up_after_growing_pauses() {
    let (collector, report) = export(&queue_of(3), vec![]).await;
    let gaps = Vec::from_iter(collector.batches.windows(2).map(|pair| pair[1].0 - pair[0].0));
    assert_eq!(gaps.len() + 1, MAX_ATTEMPTS as usize);
    assert!(
        gaps[0] > EXPORT_TIME_LIMIT && gaps[6] >= EXPORT_TIME_LIMIT + LONGEST_PAUSE,
        "{gaps:?}"
    );
    assert!(report.dropped_undelivered == 3 && report.error.contains("not answered"), "{report:?}");
}

#[tokio::test(start_paused = true)]
async fn spans_that_the_collector_refuses_are_not_sent_again() {
    let partial = |rejected_spans| {
        Ok(ExportTracePartialSuccess { rejected_spans, error_message: "no\x1b".into() })
    };
    for (answer, dropped) in
        [(Err(ExportError::lasting("no".into())), 3), (partial(2), 2), (partial(i64::MAX), 3)]
    {
        let (collector, report) = export(&queue_of(3), vec![answer]).await;
        assert_eq!((collector.batches.len(), report.dropped_undelivered), (1, dropped));
        assert!(report.error.ends_with("no"), "{report:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_proxy_that_stops_exports_at_once_and_closes_the_connection() {
    let began = Instant::now();
    let queue = queue_of(3);
    queue.stopping.cancel();
    let (collector, _) = export(&queue, vec![taken()]).await;
    assert!(collector.batches == [(began, 3)] && collector.is_disconnected);
}

#[tokio::test(start_paused = true)]
async fn a_proxy_that_stops_gives_all_spans_up_at_the_first_failure() {
    let queue = queue_of(MAX_BATCH + 3);
    queue.stopping.cancel();
    let (collector, _) = export(&queue, vec![Err(ExportError::passing("down".into()))]).await;
    assert_eq!((collector.batches.len(), queue.len()), (1, 0));
}
