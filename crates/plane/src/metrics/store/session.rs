//! Records the reports of one stream of one proxy.

use std::{sync::atomic::Ordering, time::Duration};

use borough_api::{
    text,
    v1::{CaptureReport, CounterReport, Coverage, Hello, PortClash, ProxyHealth, TracingReport},
};
use borough_config::{Capabilities, Capability, Namespace, PodUid};

use super::{
    MetricsStore, failed_dials,
    holding::Holding,
    member::{MemberRecord, PodRecord},
    recording::Recording,
    shards::Shard,
};
use crate::{attest::Attested, directory::Directory, metrics::known_series::KnownSeries};

const MAX_NAMES_PER_POD: usize = 1000;
const MAX_CONTAINERS_PER_POD: usize = 100;
/// For this long after a start, a gap before a proxy's first report is not counted as a loss. Those
/// reports went to this replica before it restarted, and are from before the time that it covers.
const RECONNECTING_TIME: Duration = Duration::from_secs(60);

/// A pod that was attested, here or by another replica.
pub(crate) struct ReportingPod {
    pub(crate) pod: PodUid,
    pub(crate) namespace: Namespace,
    /// Its proxy is connected to this replica.
    pub(crate) is_local: bool,
}

impl From<&Attested> for ReportingPod {
    fn from(pod: &Attested) -> Self {
        Self { pod: pod.uid().clone(), namespace: pod.account().namespace.clone(), is_local: true }
    }
}

pub(crate) struct Session<'a> {
    store: &'a MetricsStore,
    shard: Shard,
    pod: PodUid,
    namespace: Namespace,
    generation: u64,
    marks_last_report: bool,
}

impl MetricsStore {
    pub(crate) fn connect(&self, reporter: impl Into<ReportingPod>, hello: &Hello) -> Session<'_> {
        let ReportingPod { pod, namespace, is_local } = reporter.into();
        let now = self.now();
        let shard = self.shards.get_or_add(&namespace);
        let mut member = shard.lock();
        let record = member.pods.entry(pod.clone()).or_default();
        if record.instance != hello.instance {
            let was_killed = record.instance != 0 && !record.has_last_report;
            if was_killed || record.owes_reports {
                record.missed_at = Some(now);
            }
            record.switch_to_instance(hello.instance);
            record.has_last_report = false;
        }
        if !record.health.connected {
            record.returned_at = record.left_at.and(Some(now));
        }
        record.owes_reports = false;
        record.generation += 1;
        record.is_local = is_local;
        record.known = KnownSeries::default();
        record.series.close_connections();
        let capabilities = Capabilities::of_proxy(&hello.capabilities);
        record.health = ProxyHealth {
            connected: true,
            version: text::printable(&hello.version),
            is_post_quantum: capabilities.contains(Capability::PostQuantum),
            lacks_proxy_protocol: !capabilities.contains(Capability::ProxyProtocol),
            ..Default::default()
        };
        let marks_last_report = capabilities.contains(Capability::LastReport);
        let generation = record.generation;
        drop(member);
        Session { store: self, shard, pod, namespace, generation, marks_last_report }
    }
}

impl Session<'_> {
    pub(crate) fn is_superseded(&self) -> bool {
        self.own_record(&mut self.shard.lock()).is_none()
    }

    /// Returns whether the report may be acknowledged. It may not once the plane is stopping, as the
    /// proxy must then keep it for the next start.
    pub(crate) fn record(
        &self,
        report: &CounterReport,
        directory: &Directory,
        now: Duration,
    ) -> bool {
        let recording = self.recording(report, directory, now);
        let mut member = self.shard.lock();
        // This is asked under the member's lock, so a snapshot that follows the seal waits for the report.
        if self.store.is_sealed.load(Ordering::SeqCst) {
            return false;
        }
        let is_reconnecting = !self.store.has_complete_snapshot.load(Ordering::SeqCst)
            && now < self.store.origin + RECONNECTING_TIME;
        member.prepare(directory.member(&self.namespace));
        let Some(record) = self.own_record(&mut member) else { return true };
        let instance = record.instance;
        let is_local = record.is_local;
        let is_held = member.is_held();
        let mut is_new = false;
        match &mut member.holding {
            Holding::Here => is_new = recording.count(&mut member, report, is_reconnecting),
            Holding::Arriving(backlog) => backlog.push(&self.pod, instance, report, now),
            Holding::Elsewhere if is_local => {
                recording.count(&mut member, report, true);
            }
            Holding::Elsewhere => {}
        }
        drop(member);
        if is_new {
            failed_dials::count(self.store, &recording, instance, report);
        } else if !is_held {
            failed_dials::count_if_recent(self.store, &recording, instance, report);
        }
        true
    }

    /// For a report of which another replica has passed on only the failed dials.
    pub(crate) fn record_dials(
        &self,
        report: &CounterReport,
        directory: &Directory,
        now: Duration,
    ) {
        let instance = self.own_record(&mut self.shard.lock()).map(|record| record.instance);
        if let Some(instance) = instance {
            let recording = self.recording(report, directory, now);
            failed_dials::count_if_recent(self.store, &recording, instance, report);
        }
    }

    fn recording<'a>(
        &'a self,
        report: &CounterReport,
        directory: &'a Directory,
        now: Duration,
    ) -> Recording<'a> {
        let at = now.saturating_sub(Duration::from_millis(report.age_millis));
        Recording { namespace: &self.namespace, pod: &self.pod, directory, at, now }
    }

    /// Returns the coverage as it is kept, bounded and safe to print.
    pub(crate) fn set_capture(&self, report: CaptureReport) -> Option<Coverage> {
        let coverage = report.coverage.map(bounded);
        let clashes = report.clashes.iter().take(MAX_NAMES_PER_POD);
        let clashes =
            clashes.map(|clash| PortClash { service: text::printable(&clash.service), ..*clash });
        let names = |services: &[String]| {
            services
                .iter()
                .take(MAX_NAMES_PER_POD)
                .map(|service| text::printable(service))
                .collect()
        };
        if let Some(record) = self.own_record(&mut self.shard.lock()) {
            record.health.clashes = clashes.collect();
            record.health.stale_answers = names(&report.stale_answers);
            record.health.withdrawn = names(&report.withdrawn);
            record.health.unrouted = names(&report.unrouted);
            record.health.lacks_workload_api_socket = report.lacks_workload_api_socket;
            record.health.workers = report.workers;
            record.health.max_workers = report.max_workers;
            record.health.coverage.clone_from(&coverage);
        }
        coverage
    }

    /// Returns the report as it is kept, safe to print. `None` once the pod has a later stream.
    pub(crate) fn set_tracing(&self, report: &TracingReport) -> Option<TracingReport> {
        let report = TracingReport {
            document: text::printable(&report.document),
            error: text::printable(&report.error),
            ..*report
        };
        let mut member = self.shard.lock();
        self.own_record(&mut member)?.health.tracing =
            (!report.document.is_empty()).then(|| report.clone());
        Some(report)
    }

    /// `None` once the pod has a later stream.
    fn own_record<'a>(&self, member: &'a mut MemberRecord) -> Option<&'a mut PodRecord> {
        let record = member.pods.get_mut(&self.pod)?;
        (record.generation == self.generation).then_some(record)
    }
}

impl Drop for Session<'_> {
    fn drop(&mut self) {
        if let Some(record) = self.own_record(&mut self.shard.lock()) {
            record.health.connected = false;
            record.owes_reports = self.marks_last_report && !record.has_last_report;
            record.left_at = Some(self.store.now());
            record.series.close_connections();
        }
    }
}

fn bounded(mut coverage: Coverage) -> Coverage {
    coverage.ports.truncate(MAX_NAMES_PER_POD);
    coverage.ports.shrink_to_fit();
    let unlaunched = coverage.unlaunched.iter().take(MAX_CONTAINERS_PER_POD);
    Coverage {
        mode: text::printable(&coverage.mode),
        trouble: text::printable(&coverage.trouble),
        unlaunched: unlaunched.map(|name| text::printable(name)).collect(),
        ports: coverage.ports,
        holds_readiness: coverage.holds_readiness,
        has_socket_balancer: coverage.has_socket_balancer,
    }
}
