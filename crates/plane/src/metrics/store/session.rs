//! Records the reports of one stream of one proxy.

use std::time::Duration;

use borough_api::{
    hosts::HostLabel,
    text,
    v1::{
        CaptureReport, CounterReport, Coverage, Hello, PortClash, ProxyHealth, SeriesDelta,
        SeriesKey, TracingReport,
    },
};
use borough_config::{Capabilities, Capability, Namespace, PodUid};

use super::{
    MetricsStore, State,
    failed_dials::{self, Caller},
    member::{MemberRecord, PodRecord},
};
use crate::{
    attest::Attested,
    directory::Directory,
    metrics::{
        call_end::CallEnd,
        key::Key,
        locality::{KnownZones, Locality},
        series::Counters,
    },
};

const MAX_NAMES_PER_POD: usize = 1000;
const MAX_CONTAINERS_PER_POD: usize = 100;
/// For this long after a start, a gap before a proxy's first report is not counted as a loss. Those
/// reports went to this replica before it restarted, and are from before the time that it covers.
const RECONNECTING_TIME: Duration = Duration::from_secs(60);

/// A pod that was attested, here or by another replica.
pub(crate) struct ReportingPod {
    pub(crate) pod: PodUid,
    pub(crate) namespace: Namespace,
}

impl From<&Attested> for ReportingPod {
    fn from(pod: &Attested) -> Self {
        Self { pod: pod.uid().clone(), namespace: pod.account().namespace.clone() }
    }
}

pub(crate) struct Session<'a> {
    store: &'a MetricsStore,
    pod: PodUid,
    namespace: Namespace,
    generation: u64,
    marks_last_report: bool,
}

impl MetricsStore {
    pub(crate) fn connect(&self, reporter: impl Into<ReportingPod>, hello: &Hello) -> Session<'_> {
        let ReportingPod { pod, namespace } = reporter.into();
        let now = self.now();
        let mut state = self.state.lock();
        let member = state.members.entry(namespace.clone()).or_default();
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
        Session { store: self, pod, namespace, generation: record.generation, marks_last_report }
    }
}

impl Session<'_> {
    pub(crate) fn is_superseded(&self) -> bool {
        self.own_record(&mut self.store.state.lock()).is_none()
    }

    /// Returns whether the report may be acknowledged. It may not once the plane is stopping, as the
    /// proxy must then keep it for the next start.
    pub(crate) fn record(
        &self,
        report: &CounterReport,
        directory: &Directory,
        now: Duration,
    ) -> bool {
        let at = now.saturating_sub(Duration::from_millis(report.age_millis));
        let mut state = self.store.state.lock();
        if state.is_sealed {
            return false;
        }
        let is_reconnecting =
            !state.has_complete_snapshot && now < self.store.origin + RECONNECTING_TIME;
        state.member_mut(&self.namespace, directory).extend_coverage(at);
        // A proxy repeats a report until it is acknowledged, so duplicates are dropped here.
        let record = self.own_record(&mut state);
        let Some(record) = record.filter(|record| report.sequence > record.last_sequence) else {
            return true;
        };
        if report.sequence - record.last_sequence > 1
            && !(record.last_sequence == 0 && is_reconnecting)
        {
            record.missed_at = Some(at);
        }
        record.last_sequence = report.sequence;
        record.has_last_report |= report.is_last;
        let entry = directory.pod_in(&self.namespace, &self.pod);
        if let Some(entry) = entry {
            record.observe(entry);
            if let Some(zone) = directory.zone_of(&entry.pod)
                && record.zone.as_deref() != Some(zone)
            {
                record.zone = Some(zone.to_owned());
            }
        }

        let member = state.member_mut(&self.namespace, directory);
        for delta in &report.series {
            self.add(member, delta, directory, at, now);
        }
        if let Some(entry) = entry {
            for delta in &report.series {
                failed_dials::count(&mut state, &Caller { entry, directory, at, now }, delta);
            }
        }
        true
    }

    fn add(
        &self,
        member: &mut MemberRecord,
        delta: &SeriesDelta,
        directory: &Directory,
        at: Duration,
        now: Duration,
    ) {
        let Some(reported) = &delta.key else { return };
        let host = HostLabel::of_series(reported);
        if let Some(host) = &host {
            self.add_outside(member, Key::of_host(host.clone()), delta, at, now);
        }
        let Some(mut key) = Key::of(delta, &self.namespace, directory) else { return };
        let mut counters = Counters::of(delta);
        if host.is_some() {
            // A member's pod with no proxy is outside to an Egress, and is also the far end of an edge.
            if key.peer == CallEnd::default() {
                return;
            }
            counters.refusals.clear();
        }
        let own = member.pods.get(&self.pod).and_then(|record| record.zone.as_deref());
        let mut zones = KnownZones { own, deleted_peer: None };
        if let Some((end, zone)) = deleted_peer(member, reported, &key) {
            key.peer = end;
            zones.deleted_peer = zone;
        }
        if counters.tcp.bytes() > 0 {
            Locality::of(reported, &key.peer, &zones, directory).attribute(&mut counters.tcp);
        }
        let Some(record) = member.pods.get_mut(&self.pod) else { return };
        if let Some(workload) =
            record.observer.as_ref().and_then(|observer| observer.end.workload.as_ref())
        {
            member.totals.add(workload, &key, &counters, now);
        }
        let open = key.route.is_none().then_some(delta.connections_open);
        record.series.add(key, &counters, open, at, &mut member.usage);
    }

    /// A proxy does not read the calls that leave the mesh, so only connections and refusals are taken.
    fn add_outside(
        &self,
        member: &mut MemberRecord,
        key: Key,
        delta: &SeriesDelta,
        at: Duration,
        now: Duration,
    ) {
        let Some(record) = member.pods.get_mut(&self.pod) else { return };
        let Counters { tcp, refusals, .. } = Counters::of(delta);
        let counters = Counters { tcp, refusals, ..Counters::default() };
        if let Some(workload) =
            record.observer.as_ref().and_then(|observer| observer.end.workload.as_ref())
        {
            // The pod's cap holds here too, or one pod could take all the flows of its namespace.
            let fitted = record.series.hosts.fit(key.clone(), member.usage.hosts);
            member.host_totals.add(workload, &fitted, &counters, now);
        }
        record.series.add(key, &counters, Some(delta.connections_open), at, &mut member.usage);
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
        if let Some(record) = self.own_record(&mut self.store.state.lock()) {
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
        let mut state = self.store.state.lock();
        self.own_record(&mut state)?.health.tracing =
            (!report.document.is_empty()).then(|| report.clone());
        Some(report)
    }

    /// `None` once the pod has a later stream.
    fn own_record<'a>(&self, state: &'a mut State) -> Option<&'a mut PodRecord> {
        let record = state.members.get_mut(&self.namespace)?.pods.get_mut(&self.pod)?;
        (record.generation == self.generation).then_some(record)
    }
}

impl Drop for Session<'_> {
    fn drop(&mut self) {
        if let Some(record) = self.own_record(&mut self.store.state.lock()) {
            record.health.connected = false;
            record.owes_reports = self.marks_last_report && !record.has_last_report;
            record.left_at = Some(self.store.now());
            record.series.close_connections();
        }
    }
}

/// The last calls with a pod are reported after its deletion, when only its record still has its workload
/// and its zone.
fn deleted_peer<'a>(
    member: &'a MemberRecord,
    reported: &SeriesKey,
    key: &Key,
) -> Option<(CallEnd, Option<&'a str>)> {
    if key.peer.workload.is_some() || key.peer.identity.is_none() {
        return None;
    }
    let pod: PodUid = reported.peer_pod_uid.parse().ok()?;
    let record = member.pods.get(&pod)?;
    let end = &record.observer.as_ref()?.end;
    (end.identity == key.peer.identity).then(|| (end.clone().without_pod(), record.zone.as_deref()))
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
