//! The last day of what each proxy reported, in memory.

mod canary;
mod failed_dials;
mod handover;
mod intake;
mod member;
mod pruning;
mod series_set;
mod session;
mod snapshot;

use std::{
    collections::HashMap,
    ops::Range,
    sync::Arc,
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use borough_api::v1::{Direction, ProxyHealth};
use borough_config::{Namespace, PodUid};
use parking_lot::Mutex;
use tokio::time::Instant;

use self::member::{MemberRecord, PodRecord};
#[cfg(test)]
pub(crate) use self::series_set::{MAX_SERIES, ROUTES};
pub(crate) use self::{
    canary::{Calls, Canary, CanaryMeter},
    handover::Extent,
    intake::Intake,
    session::{ReportingPod, Session},
    snapshot::{SnapshotError, check_version, is_checkpoint},
};
use super::{
    key::Key,
    losses::Detail,
    observer::Observer,
    series::{self, Counters, MAX_WINDOW, Series},
    totals::{Flow, FlowCounters},
};
use crate::{
    access::StatPermit,
    directory::{Directory, PodEntry},
};

pub(crate) struct MetricsStore {
    started: Instant,
    /// What the store's clock read at `started`.
    origin: Duration,
    /// What the wall clock read then, since 1970.
    wall_origin: Duration,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    members: HashMap<Namespace, MemberRecord>,
    /// The UID of each namespace that has left in the last day, and when its metrics were dropped.
    former_members: HashMap<Namespace, (String, Duration)>,
    /// When this replica, or the one whose history it took, began to receive reports.
    since: Duration,
    /// When the last gap in all members' metrics ended.
    lost_until: Option<Duration>,
    /// The history of another replica, or of an earlier start, has been taken.
    has_history: bool,
    /// This start has restored the snapshot of an orderly stop, which has every acknowledged report.
    has_complete_snapshot: bool,
    /// No more reports are taken, because the metrics are being stored for the next start.
    is_sealed: bool,
    /// How many handovers are under way.
    handovers: usize,
}

/// What the proxies of one namespace observed in a window.
pub(crate) struct WindowMetrics {
    pub(crate) namespace: Namespace,
    pub(crate) covered: Duration,
    /// The number of proxies whose reports are missing, in whole or in part.
    pub(crate) unheard: u32,
    /// The coarsest detail of which some has been lost.
    lost: Option<Detail>,
    pub(crate) observations: Vec<Observation>,
}

pub(crate) struct Observation {
    pub(crate) observer: Arc<Observer>,
    pub(crate) key: Key,
    pub(crate) counters: Counters,
}

impl WindowMetrics {
    /// Whether an answer that needs this much detail lacks some calls.
    pub(crate) fn has_gaps(&self, needed: Detail) -> bool {
        self.lost.is_some_and(|lost| lost <= needed)
            || (needed >= Detail::Peers && self.overflows().next().is_some())
    }

    /// The calls that a limit has left with no far end and no Service. They still count for their workload.
    pub(crate) fn overflows(&self) -> impl Iterator<Item = &Observation> {
        // A proxy also reports a failed dial of a pod's address with no peer and no Service.
        let reached_nobody = |Observation { key, counters, .. }: &Observation| {
            key.direction == Direction::Outbound
                && counters.tcp.opened == 0
                && counters.requests == counters.failures
        };
        self.observations.iter().filter(move |seen| seen.key.is_overflow && !reached_nobody(seen))
    }
}

impl MetricsStore {
    #[cfg(test)]
    pub(crate) fn new() -> Self {
        Self::aligned_to(UNIX_EPOCH)
    }

    /// Aligns the store's clock to the wall clock. Slots then start at the same moments in every
    /// replica, so that one can take another's.
    pub(crate) fn aligned_to(wall_clock: SystemTime) -> Self {
        let millis = wall_clock.duration_since(UNIX_EPOCH).unwrap_or_default().as_millis() as u64;
        let into_slot = millis % series::slot_width(MAX_WINDOW).as_millis() as u64;
        let origin = 2 * MAX_WINDOW + Duration::from_millis(into_slot);
        Self {
            started: Instant::now(),
            origin,
            wall_origin: Duration::from_millis(millis),
            state: Mutex::new(State { since: origin, ..State::default() }),
        }
    }

    /// The store's clock. It starts at two days, because the store also takes what happened before
    /// the plane started. Anything older lands at zero, which no window reaches.
    pub(crate) fn now(&self) -> Duration {
        self.origin + self.started.elapsed()
    }

    pub(crate) fn started(&self) -> Instant {
        self.started
    }

    pub(crate) fn read(
        &self,
        permit: &StatPermit,
        directory: &Directory,
        window: Duration,
        now: Duration,
    ) -> WindowMetrics {
        let start = series::window_start(window, now);
        self.read_with(permit, directory, start..now, |series| series.since(start))
    }

    /// Like [`Self::read`], with a function `sum` that gives a series' counters for `span`.
    pub(crate) fn read_with(
        &self,
        permit: &StatPermit,
        directory: &Directory,
        span: Range<Duration>,
        sum: impl Fn(&Series) -> Counters,
    ) -> WindowMetrics {
        let namespace = permit.namespace();
        let state = self.state.lock();
        let mut observations = Vec::new();
        for (observer, set) in
            state.member(namespace, directory).into_iter().flat_map(MemberRecord::sets)
        {
            let is_gone = observer.end.pod_is_gone(directory);
            let observer =
                if is_gone { Arc::new(observer.without_pod()) } else { observer.clone() };
            for (key, series) in set.iter() {
                let counters = sum(series);
                if counters != Counters::default() {
                    observations.push(Observation {
                        observer: observer.clone(),
                        key: key.clone(),
                        counters,
                    });
                }
            }
        }
        WindowMetrics {
            namespace: namespace.clone(),
            covered: span.end.saturating_sub(span.start.max(state.known_since(namespace))),
            unheard: state.unheard(directory, directory.pods_in(namespace), span.start),
            lost: state.lost_since(namespace, span.start),
            observations,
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
    ) -> HashMap<Flow, FlowCounters> {
        let state = self.state.lock();
        let Some(member) = state.member(permit.namespace(), directory) else {
            return HashMap::new();
        };
        let open = member.sets().flat_map(|(observer, set)| {
            let open = set.iter().filter(|(_, series)| series.open > 0);
            open.filter_map(|(key, series)| {
                Some((Flow::new(observer.end.workload.as_ref()?, key), series.open))
            })
        });
        member.totals.read(open)
    }

    pub(crate) fn proxies(&self, permit: &StatPermit, directory: &Directory) -> Vec<ProxyHealth> {
        let state = self.state.lock();
        let pods = directory.pods_in(permit.namespace());
        let proxies = pods.filter(|entry| entry.has_live_proxy()).map(|entry| {
            let health = state.pod(entry).map(|record| record.health.clone());
            let revoked = directory.revocation_of(&entry.pod.account, &entry.pod.uid).is_some();
            ProxyHealth {
                pod: entry.pod.name.clone(),
                revoked,
                is_guarded: directory.is_guarded(entry),
                proxy_protocol_ports: entry.local.proxy_protocol_ports.clone(),
                image: entry.pod.proxy_image.clone().unwrap_or_default(),
                workload: format!("{}/{}", entry.pod.workload.kind, entry.pod.workload.name),
                ..health.unwrap_or_default()
            }
        });
        proxies.collect()
    }

    /// Returns false once [`Self::prune`] has seen that the pod is gone.
    pub(crate) fn knows(&self, pod: &PodUid) -> bool {
        let state = self.state.lock();
        state
            .members
            .values()
            .any(|member| member.pods.get(pod).is_some_and(|record| record.gone_at.is_none()))
    }

    #[cfg(test)]
    pub(crate) fn series_count(&self) -> usize {
        let state = self.state.lock();
        state.members.values().flat_map(MemberRecord::sets).map(|(_, set)| set.iter().count()).sum()
    }
}

impl State {
    /// `None` if the record is of an earlier namespace of that name.
    fn member(&self, namespace: &Namespace, directory: &Directory) -> Option<&MemberRecord> {
        let uid = &directory.member(namespace)?.namespace_uid;
        self.members.get(namespace).filter(|member| member.uid.as_ref() == Some(uid))
    }

    /// The record to add to. What it held of an earlier namespace of that name is dropped first.
    fn member_mut(&mut self, namespace: &Namespace, directory: &Directory) -> &mut MemberRecord {
        let member = self.members.entry(namespace.clone()).or_default();
        member.follow(directory.member(namespace));
        member
    }

    fn pod(&self, entry: &PodEntry) -> Option<&PodRecord> {
        self.members.get(&entry.pod.account.namespace)?.pods.get(&entry.pod.uid)
    }

    fn known_since(&self, namespace: &Namespace) -> Duration {
        let earlier = self.members.get(namespace).and_then(|member| member.earliest);
        earlier.map_or(self.since, |at| self.since.min(at))
    }

    fn lost_since(&self, namespace: &Namespace, start: Duration) -> Option<Detail> {
        if self.lost_until.is_some_and(|until| until > start) {
            return Some(Detail::Totals);
        }
        self.members.get(namespace)?.losses.since(start)
    }

    fn unheard<'a>(
        &self,
        directory: &Directory,
        pods: impl Iterator<Item = &'a PodEntry>,
        since: Duration,
    ) -> u32 {
        let is_unheard = |entry: &&PodEntry| {
            let record = self.pod(entry);
            (directory.expects_reports(entry)
                && !record.is_some_and(|record| record.health.connected))
                || record.is_some_and(|record| record.missed_at.is_some_and(|at| at >= since))
        };
        pods.filter(is_unheard).count() as u32
    }
}
