//! Records what a proxy reports, whether on its own stream or as another replica passes it on.

use std::{cell::LazyCell, sync::Arc, time::Duration};

use borough_api::v1::{
    CaptureReport, CounterReport, Hello, TracingReport, report_request::Message as ProxyMessage,
};
use borough_config::{Capabilities, PodUid};

use crate::{
    audit::Audit,
    ca::{AckHandle, TrustAcks},
    controller_status::{Exposure, SharedStatus, UnseenDials},
    directory::{Directory, DirectoryReader},
    metrics::store::{MetricsStore, ReportingPod, Session},
    scheduler::Scheduler,
    taps::Taps,
};

const PRUNE_INTERVAL: Duration = Duration::from_secs(2);

pub(crate) struct Ingest {
    pub(crate) store: Arc<MetricsStore>,
    pub(crate) taps: Arc<Taps>,
    pub(crate) acks: Arc<TrustAcks>,
    pub(crate) status: SharedStatus,
}

/// One stream of one proxy. The proxy counts as connected until this is dropped.
pub(crate) struct ProxySession<'a> {
    ingest: &'a Ingest,
    pod: PodUid,
    metrics: Session<'a>,
    acks: AckHandle<'a>,
}

impl Ingest {
    pub(crate) fn open_session(&self, reporter: ReportingPod, hello: &Hello) -> ProxySession<'_> {
        let pod = reporter.pod.clone();
        // The pod gets its record first, or a pruning in between would take its status away again.
        let metrics = self.store.connect(reporter, hello);
        let capabilities = Capabilities::of_proxy(&hello.capabilities);
        self.status.send_if_modified(|status| status.set_capabilities(&pod, capabilities));
        // A proxy that traces says so anew on each stream.
        self.status.send_if_modified(|status| status.span_exports.remove(&pod).is_some());
        let acks = self.acks.handle(&pod);
        ProxySession { ingest: self, pod, metrics, acks }
    }

    /// Forgets old metrics, and the status of pods which have been deleted.
    pub(crate) async fn keep_pruned(
        &self,
        directory: &DirectoryReader,
        audit: &Audit,
        scheduler: &Scheduler,
    ) -> ! {
        loop {
            tokio::time::sleep(PRUNE_INTERVAL).await;
            let current = directory.current();
            for () in self.store.prune(&current, self.store.now()) {
                tokio::task::yield_now().await;
            }
            let current = directory.current();
            audit.prune(&current);
            scheduler.retain(|namespace| current.member(namespace).is_some());
            self.status.send_if_modified(|status| {
                let known = LazyCell::new(|| self.store.known_pods());
                status.older_proxies.retain(|pod, _| known.contains(pod));
                status.unseen_dials.retain(|pod, _| known.contains(pod));
                status.span_exports.retain(|pod, _| known.contains(pod));
                status.exposures.extract_if(.., |pod, _| !known.contains(pod)).count() > 0
            });
        }
    }
}

impl ProxySession<'_> {
    /// Whether the same pod has opened a later stream.
    pub(crate) fn is_superseded(&self) -> bool {
        self.metrics.is_superseded()
    }

    /// Returns the sequence number to acknowledge, if there is one.
    pub(crate) fn record(&self, message: &ProxyMessage, directory: &Directory) -> Option<u64> {
        match message {
            ProxyMessage::Counters(report) => {
                let is_kept = self.metrics.record(report, directory, self.ingest.store.now());
                return (is_kept && !report.needs_no_answer).then_some(report.sequence);
            }
            ProxyMessage::Tap(batch) => {
                self.ingest.taps.deliver(directory.pod(&self.pod)?, batch.clone(), directory)
            }
            ProxyMessage::Capture(capture) => self.record_capture(capture.clone()),
            ProxyMessage::Trust(trust) => self.acks.record(trust),
            ProxyMessage::Tracing(report) => self.record_tracing(report),
            ProxyMessage::Hello(_) => {}
        }
        None
    }

    pub(crate) fn record_dials(&self, report: &CounterReport, directory: &Directory) {
        self.metrics.record_dials(report, directory, self.ingest.store.now());
    }

    fn record_tracing(&self, report: &TracingReport) {
        if let Some(report) = self.metrics.set_tracing(report) {
            self.ingest.status.send_if_modified(|status| status.set_tracing(&self.pod, report));
        }
    }

    fn record_capture(&self, capture: CaptureReport) {
        // A proxy that has just started reports no coverage. Its pod's ports are as open as they
        // were, so the last exposure stays.
        let Some(coverage) = self.metrics.set_capture(capture) else { return };
        if !self.is_superseded() {
            let exposure = Exposure::of(&coverage);
            self.ingest.status.send_if_modified(|status| status.set_exposure(&self.pod, exposure));
            let unseen = UnseenDials::of(&coverage);
            self.ingest
                .status
                .send_if_modified(|status| status.set_unseen_dials(&self.pod, unseen));
        }
    }
}
