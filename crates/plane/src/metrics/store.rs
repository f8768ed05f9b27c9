//! The last hour of what each proxy reported, in memory.

mod handover;

use std::{
    collections::HashMap,
    ops::Range,
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use borough_api::{
    text,
    v1::{CaptureReport, CounterReport, Coverage, Hello, PortClash, ProxyHealth},
};
use borough_config::{Namespace, PodUid};
use parking_lot::Mutex;
use tokio::time::Instant;

use super::{
    key::Key,
    series::{self, Counters, MAX_WINDOW, Series},
    totals::{Flow, Totals},
};
use crate::{
    access::StatPermit,
    attest::Attested,
    directory::{Directory, PodEntry},
};

/// Past this limit, a pod's calls are still counted, but under no peer and no Service.
pub(crate) const MAX_SERIES_PER_POD: usize = 4000;
/// Past this much memory for a member's series, its calls are also counted under no peer and no
/// Service. It holds about 15,000 busy series.
pub(crate) const MAX_BYTES_PER_MEMBER: usize = 64 << 20;
const MAX_NAMES_PER_POD: usize = 1000;
const MAX_CONTAINERS_PER_POD: usize = 100;
const PODS_PER_PRUNE_STEP: usize = 64;
/// For this long after a start, a gap before a proxy's first report is not counted as a loss. Those
/// reports went to this replica before it restarted.
const RECONNECTING_TIME: Duration = Duration::from_secs(60);

pub(crate) struct MetricsStore {
    started: Instant,
    /// What the store's clock read at `started`.
    origin: Duration,
    state: Mutex<State>,
    totals: Mutex<Totals>,
}

#[derive(Default)]
struct State {
    pods: HashMap<PodUid, PodRecord>,
    /// When this replica, or the one whose history it took, began to receive reports.
    since: Duration,
    /// The time of a member's earliest report, if that is before `since`. The proxies claim this
    /// time, so it applies only to their own member.
    earlier: HashMap<Namespace, Duration>,
    /// The memory of each member's series, as measured at the last pruning plus their growth since.
    bytes: HashMap<Namespace, usize>,
}

#[derive(Default)]
struct PodRecord {
    series: HashMap<Key, Series>,
    /// The memory that `series` takes.
    bytes: usize,
    instance: u64,
    last_sequence: u64,
    /// When a report was last found to be missing.
    missed_at: Option<Duration>,
    /// Counts the proxy's streams. A new one can open before the old one is seen to be dead.
    generation: u64,
    health: ProxyHealth,
}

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

/// Records the metrics of one stream of one proxy.
pub(crate) struct Session<'a> {
    store: &'a MetricsStore,
    pod: PodUid,
    namespace: Namespace,
    generation: u64,
}

/// What the proxies of one namespace observed in a window.
pub(crate) struct WindowMetrics<'a> {
    pub(crate) namespace: Namespace,
    pub(crate) covered: Duration,
    /// The number of proxies whose reports are missing, in whole or in part.
    pub(crate) unheard: u32,
    pub(crate) observations: Vec<(&'a PodEntry, Key, Counters)>,
}

impl MetricsStore {
    #[cfg(test)]
    pub(crate) fn new() -> Self {
        Self::aligned_to(UNIX_EPOCH)
    }

    /// Aligns the store's clock to the wall clock. Slots then start at the same moments in every
    /// replica, so that one can take another's.
    pub(crate) fn aligned_to(wall_clock: SystemTime) -> Self {
        let millis = wall_clock.duration_since(UNIX_EPOCH).unwrap_or_default().as_millis();
        let origin = MAX_WINDOW
            + Duration::from_millis((millis % series::slot_width(MAX_WINDOW).as_millis()) as u64);
        Self {
            started: Instant::now(),
            origin,
            state: Mutex::new(State { since: origin, ..State::default() }),
            totals: Mutex::default(),
        }
    }

    /// The store's clock. It starts past one hour, because proxies also report what happened before
    /// the plane started.
    pub(crate) fn now(&self) -> Duration {
        self.origin + self.started.elapsed()
    }

    pub(crate) fn connect(&self, reporter: impl Into<ReportingPod>, hello: &Hello) -> Session<'_> {
        let ReportingPod { pod, namespace } = reporter.into();
        let mut state = self.state.lock();
        let record = state.pods.entry(pod.clone()).or_default();
        if record.instance != hello.instance {
            record.instance = hello.instance;
            record.last_sequence = 0;
        }
        record.generation += 1;
        record.close_connections();
        record.health = ProxyHealth {
            connected: true,
            version: text::printable(&hello.version),
            ..Default::default()
        };
        Session { store: self, pod, namespace, generation: record.generation }
    }

    pub(crate) fn read<'a>(
        &self,
        permit: &StatPermit,
        directory: &'a Directory,
        window: Duration,
        now: Duration,
    ) -> WindowMetrics<'a> {
        let start = series::window_start(window, now);
        self.read_with(permit, directory, start..now, |series| series.since(start))
    }

    /// Like [`Self::read`], with a function `sum` that gives a series' counters for `span`.
    pub(crate) fn read_with<'a>(
        &self,
        permit: &StatPermit,
        directory: &'a Directory,
        span: Range<Duration>,
        sum: impl Fn(&Series) -> Counters + Copy,
    ) -> WindowMetrics<'a> {
        let state = self.state.lock();
        let pods = directory.pods_in(permit.namespace());
        let observations = pods
            .filter_map(|entry| Some((entry, state.pods.get(&entry.pod.uid)?)))
            .flat_map(|(entry, record)| {
                record.series.iter().map(move |(key, series)| (entry, key, sum(series)))
            })
            .filter(|(_, _, counters)| *counters != Counters::default())
            .map(|(entry, key, counters)| (entry, key.clone(), counters));
        WindowMetrics {
            namespace: permit.namespace().clone(),
            covered: span.end.saturating_sub(span.start.max(state.known_since(permit.namespace()))),
            observations: observations.collect(),
            unheard: state.unheard(directory, directory.pods_in(permit.namespace()), span.start),
        }
    }

    /// How many of these pods' proxies should be connected and are not.
    pub(crate) fn unheard<'a>(
        &self,
        directory: &Directory,
        pods: impl Iterator<Item = &'a PodEntry>,
    ) -> u32 {
        self.state.lock().unheard(directory, pods, Duration::MAX)
    }

    pub(crate) fn totals(
        &self,
        permit: &StatPermit,
        directory: &Directory,
    ) -> HashMap<Flow, Counters> {
        let state = self.state.lock();
        let pods = directory.pods_in(permit.namespace());
        let open = pods
            .filter_map(|entry| Some((entry, state.pods.get(&entry.pod.uid)?)))
            .flat_map(|(entry, record)| {
                let open = record.series.iter().filter(|(_, series)| series.open > 0);
                open.map(|(key, series)| (Flow::new(&entry.pod.workload, key), series.open))
            });
        self.totals.lock().read(permit.namespace(), open)
    }

    pub(crate) fn proxies(&self, permit: &StatPermit, directory: &Directory) -> Vec<ProxyHealth> {
        let state = self.state.lock();
        let pods = directory.pods_in(permit.namespace());
        let proxies = pods.filter(|entry| entry.has_live_proxy()).map(|entry| {
            let health = state.pods.get(&entry.pod.uid).map(|record| record.health.clone());
            let revoked = directory.revocation_of(&entry.pod.account, &entry.pod.uid).is_some();
            ProxyHealth {
                pod: entry.pod.name.clone(),
                revoked,
                is_guarded: directory.is_guarded(entry),
                image: entry.pod.proxy_image.clone().unwrap_or_default(),
                workload: format!("{}/{}", entry.pod.workload.kind, entry.pod.workload.name),
                ..health.unwrap_or_default()
            }
        });
        proxies.collect()
    }

    /// Forgets deleted pods and old slots, a few pods for each step of the iterator. What a live pod
    /// observed of a deleted one stays in its totals, under the deleted pod's workload.
    pub(crate) fn prune(&self, directory: &Directory, now: Duration) -> impl Iterator<Item = ()> {
        let mut state = self.state.lock();
        // A connected pod is kept, because another replica can pass on a pod's reports before this
        // one has listed it.
        state.pods.retain(|uid, record| record.health.connected || directory.pod(uid).is_some());
        self.totals.lock().prune(directory, now);
        let bytes_of =
            |entry: &PodEntry| state.pods.get(&entry.pod.uid).map_or(0, |record| record.bytes);
        let members = directory.namespaces();
        state.bytes = members
            .map(|member| (member.clone(), directory.pods_in(member).map(bytes_of).sum()))
            .collect();
        let pods = Vec::from_iter(state.pods.keys().cloned());
        (0..pods.len()).step_by(PODS_PER_PRUNE_STEP).map(move |first| {
            let mut state = self.state.lock();
            for pod in pods[first..].iter().take(PODS_PER_PRUNE_STEP) {
                if let Some(record) = state.pods.get_mut(pod) {
                    record.prune(directory, now);
                }
            }
        })
    }

    /// Returns false once [`Self::prune`] has forgotten the pod.
    pub(crate) fn knows(&self, pod: &PodUid) -> bool {
        self.state.lock().pods.contains_key(pod)
    }

    #[cfg(test)]
    pub(crate) fn series_count(&self) -> usize {
        self.state.lock().pods.values().map(|record| record.series.len()).sum()
    }
}

impl State {
    fn known_since(&self, member: &Namespace) -> Duration {
        self.earlier.get(member).map_or(self.since, |at| self.since.min(*at))
    }

    fn extend_coverage(&mut self, member: &Namespace, at: Duration) {
        if at < self.known_since(member) {
            self.earlier.insert(member.clone(), at);
        }
    }

    fn unheard<'a>(
        &self,
        directory: &Directory,
        pods: impl Iterator<Item = &'a PodEntry>,
        since: Duration,
    ) -> u32 {
        let is_unheard = |entry: &&PodEntry| {
            let record = self.pods.get(&entry.pod.uid);
            (directory.expects_reports(entry)
                && !record.is_some_and(|record| record.health.connected))
                || record.is_some_and(|record| record.missed_at.is_some_and(|at| at >= since))
        };
        pods.filter(is_unheard).count() as u32
    }
}

impl Session<'_> {
    pub(crate) fn is_superseded(&self) -> bool {
        self.store
            .state
            .lock()
            .pods
            .get(&self.pod)
            .is_none_or(|record| record.generation != self.generation)
    }

    pub(crate) fn record(&self, report: &CounterReport, directory: &Directory, now: Duration) {
        let at = now.saturating_sub(Duration::from_millis(report.age_millis));
        let mut state = self.store.state.lock();
        state.extend_coverage(&self.namespace, at);
        let State { pods, bytes, .. } = &mut *state;
        let record = pods.get_mut(&self.pod).filter(|record| record.generation == self.generation);
        // A proxy repeats a report until it is acknowledged, so duplicates are dropped here.
        let Some(record) = record.filter(|record| report.sequence > record.last_sequence) else {
            return;
        };
        let is_first = record.last_sequence == 0 && now < self.store.origin + RECONNECTING_TIME;
        if report.sequence - record.last_sequence > 1 && !is_first {
            record.missed_at = Some(at);
        }
        record.last_sequence = report.sequence;
        let members_bytes = bytes.entry(self.namespace.clone()).or_default();
        let entry = directory.pod_in(&self.namespace, &self.pod);
        for delta in &report.series {
            let key = delta.key.as_ref().and_then(|key| Key::of(key, &self.namespace, directory));
            let Some(key) = key else { continue };
            let counters = Counters::of(delta);
            if let Some(entry) = entry {
                let flow = Flow::new(&entry.pod.workload, &key);
                self.store.totals.lock().add(&self.namespace, flow, &counters, now);
            }
            let is_member_full = *members_bytes >= MAX_BYTES_PER_MEMBER;
            *members_bytes +=
                record.add(key, &counters, delta.connections_open, at, is_member_full);
        }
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
        self.with_record(|record| {
            record.health.clashes = clashes.collect();
            record.health.stale_answers = names(&report.stale_answers);
            record.health.withdrawn = names(&report.withdrawn);
            record.health.coverage.clone_from(&coverage);
        });
        coverage
    }

    fn with_record(&self, change: impl FnOnce(&mut PodRecord)) {
        let mut state = self.store.state.lock();
        if let Some(record) =
            state.pods.get_mut(&self.pod).filter(|record| record.generation == self.generation)
        {
            change(record);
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
    }
}

impl Drop for Session<'_> {
    fn drop(&mut self) {
        self.with_record(|record| {
            record.health.connected = false;
            record.close_connections();
        });
    }
}

impl PodRecord {
    /// Returns the number of bytes by which the record has grown.
    fn add(
        &mut self,
        key: Key,
        counters: &Counters,
        open: u64,
        at: Duration,
        is_member_full: bool,
    ) -> usize {
        let is_full = is_member_full || self.series.len() >= MAX_SERIES_PER_POD;
        let (key, open) = match is_full.then(|| self.series.get_mut(&key)) {
            Some(None) => (key.into_overflow(), Some(open)),
            Some(Some(known)) if is_member_full => {
                known.open = open;
                (key.into_overflow(), None)
            }
            _ => (key, Some(open)),
        };
        let mut grown = 0;
        let series = self.series.entry(key).or_insert_with_key(|key| {
            grown = key.bytes();
            Series::default()
        });
        let before = series.bytes();
        series.open = open.unwrap_or(series.open);
        series.add(counters, at);
        grown += series.bytes() - before;
        self.bytes += grown;
        grown
    }

    fn prune(&mut self, directory: &Directory, now: Duration) {
        let orphaned: Vec<_> =
            self.series.extract_if(|key, _| key.peer.pod_is_gone(directory)).collect();
        for (key, series) in orphaned {
            let key = Key { peer: key.peer.without_pod(), ..key };
            self.series.entry(key).or_default().absorb(series);
        }
        self.series.retain(|_, series| {
            series.compact(now);
            !series.is_empty()
        });
        if self.series.len() < self.series.capacity() / 4 {
            self.series.shrink_to_fit();
        }
        self.bytes = self.series.iter().map(|(key, series)| key.bytes() + series.bytes()).sum();
    }

    /// Zeroes the gauges of open connections. A proxy reports them again when it connects.
    fn close_connections(&mut self) {
        for series in self.series.values_mut() {
            series.open = 0;
        }
    }
}
