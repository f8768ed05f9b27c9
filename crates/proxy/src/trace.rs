//! Whether the pod's requests get spans, and the spans that wait to be exported.
//!
//! `pipeline` makes the spans, and `span_export` sends them. While no Tracing selects the pod there is no
//! [`Recorder`], and a request only reads one flag.

mod queue;
mod record;
mod traceparent;

use std::{
    num::NonZeroU32,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use borough_api::{
    routes::WHOLE_SHARE,
    v1::{PodTracing, TracingReport},
};
use governor::{DefaultDirectRateLimiter, Quota, RateLimiter};
use tokio::sync::watch;

#[cfg(feature = "fuzz")]
pub use self::traceparent::fuzz as fuzz_traceparent;
pub(crate) use self::{
    queue::Queue,
    record::{Retry, SpanRecord},
    traceparent::{TRACEPARENT, TRACESTATE, TraceParent, new_span_id},
};

/// For the requests that the pod receives, and again for those that it sends. Any caller can say that its
/// request is sampled.
const SPANS_PER_SECOND: NonZeroU32 = NonZeroU32::new(500).expect("not zero");

#[derive(Default)]
pub(crate) struct Tracer {
    /// Whether there is a recorder. Reading this takes no lock.
    is_on: AtomicBool,
    recorder: watch::Sender<Option<Arc<Recorder>>>,
}

/// One version of the pod's settings.
pub(crate) struct Recorder {
    pub(crate) settings: PodTracing,
    /// It outlives a change of the settings, so that mending a collector's address loses no span.
    pub(crate) queue: Arc<Queue>,
    inbound: DefaultDirectRateLimiter,
    outbound: DefaultDirectRateLimiter,
}

impl Tracer {
    pub(crate) fn configure(&self, settings: Option<&PodTracing>) {
        self.recorder.send_if_modified(|recorder| {
            if recorder.as_ref().map(|recorder| &recorder.settings) == settings {
                return false;
            }
            let queue = recorder.take().map(|before| before.queue.clone());
            *recorder = settings.map(|settings| {
                Arc::new(Recorder {
                    settings: settings.clone(),
                    queue: queue.unwrap_or_default(),
                    inbound: RateLimiter::direct(Quota::per_second(SPANS_PER_SECOND)),
                    outbound: RateLimiter::direct(Quota::per_second(SPANS_PER_SECOND)),
                })
            });
            true
        });
        self.is_on.store(settings.is_some(), Relaxed);
    }

    #[inline]
    pub(crate) fn is_on(&self) -> bool {
        self.is_on.load(Relaxed)
    }

    pub(crate) fn recorder(&self) -> Option<Arc<Recorder>> {
        self.recorder.borrow().clone()
    }

    pub(crate) fn subscribe(&self) -> watch::Receiver<Option<Arc<Recorder>>> {
        self.recorder.subscribe()
    }

    /// It is empty while tracing is off.
    pub(crate) fn report(&self) -> TracingReport {
        let Some(recorder) = self.recorder() else { return TracingReport::default() };
        TracingReport { document: recorder.settings.document.clone(), ..recorder.queue.report() }
    }

    /// From now on spans are exported as they come, as the proxy is stopping.
    pub(crate) fn hurry(&self) {
        if let Some(recorder) = self.recorder() {
            recorder.queue.stopping.cancel();
        }
    }

    /// Returns when no span waits.
    pub(crate) async fn until_flushed(&self) {
        if let Some(recorder) = self.recorder() {
            recorder.queue.until_empty().await;
        }
    }
}

impl Recorder {
    /// Draws whether a request that is in no trace starts one.
    pub(crate) fn draws_new_trace(&self) -> bool {
        fastrand::u32(..WHOLE_SHARE) < self.settings.start_share
    }

    /// Whether one more request may have a span. One that may not is counted.
    pub(crate) fn admits(&self, is_inbound: bool) -> bool {
        let limiter = if is_inbound { &self.inbound } else { &self.outbound };
        if limiter.check().is_err() {
            self.queue.count_over_rate();
            return false;
        }
        self.queue.admits()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn settings(document: &str) -> PodTracing {
        PodTracing { document: document.into(), ..PodTracing::default() }
    }

    #[test]
    fn callers_that_are_over_the_rate_leave_the_pods_own_calls_their_spans() {
        let tracer = Tracer::default();
        tracer.configure(Some(&settings("all")));
        let recorder = tracer.recorder().unwrap();
        let admitted = (0..1_000_000).take_while(|_| recorder.admits(true)).count();
        assert!((500..1_000_000).contains(&admitted), "{admitted}");
        assert_eq!(tracer.report().dropped_over_rate, 1);
        assert!(recorder.admits(false));
    }

    #[test]
    fn the_queue_outlives_an_edit_and_goes_when_tracing_ends() {
        let tracer = Tracer::default();
        tracer.configure(Some(&settings("first")));
        let queue = Arc::downgrade(&tracer.recorder().unwrap().queue);
        tracer.configure(Some(&settings("second")));
        assert!(tracer.is_on() && queue.strong_count() == 1);
        tracer.configure(None);
        assert!(!tracer.is_on() && queue.strong_count() == 0);
    }
}
