//! The last day of what each proxy reported, in memory.

mod canary;
mod failed_dials;
mod handover;
mod holding;
mod host_set;
mod intake;
mod member;
mod packing;
mod pruning;
mod recording;
mod series_set;
mod session;
mod shards;
mod snapshot;
mod transfer;

use std::{
    collections::{HashMap, HashSet},
    ops::Range,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicUsize},
    },
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use borough_api::v1::{Direction, ProxyHealth};
use borough_config::{Namespace, PodUid};
use parking_lot::Mutex;
use tokio::{sync::watch, time::Instant};

pub(crate) use self::{
    canary::{Calls, Canary, CanaryMeter},
    failed_dials::has_any as has_failed_dials,
    handover::Extent,
    intake::Intake,
    session::{ReportingPod, Session},
    snapshot::{OtherHolders, SnapshotError, check_version, is_checkpoint},
};
#[cfg(test)]
pub(crate) use self::{
    host_set::{HOSTS_PER_MEMBER, MAX_HOSTS},
    series_set::{MAX_SERIES, ROUTES},
    transfer::Transfer,
};
use self::{member::MemberRecord, shards::Shards};
use super::{
    hashed::Hashed,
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
    shards: Shards,
    /// It may be locked while a member's record is, and never the other way round.
    state: Mutex<State>,
    /// This start has restored the snapshot of an orderly stop, which has every acknowledged report.
    has_complete_snapshot: AtomicBool,
    /// No more reports are taken, because the metrics are being stored for the next start.
    is_sealed: AtomicBool,
    /// How many handovers are under way.
    handovers: AtomicUsize,
    holdings_changed: watch::Sender<()>,
}

/// What holds for all members. No report needs it.
#[derive(Default)]
struct State {
    /// The UID of each namespace that has left in the last day, and when its metrics were dropped.
    former_members: HashMap<Namespace, (String, Duration)>,
    /// When this replica, or the one whose history it took, began to receive reports.
    since: Duration,
    /// When the last gap in all members' metrics ended.
    lost_until: Option<Duration>,
    /// The history of another replica, or of an earlier start, has been taken.
    has_history: bool,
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
    pub(crate) key: Hashed<Key>,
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
            shards: Shards::default(),
            has_complete_snapshot: AtomicBool::default(),
            is_sealed: AtomicBool::default(),
            handovers: AtomicUsize::default(),
            holdings_changed: watch::Sender::default(),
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
        self.read_where(permit, directory, window, now, |_, _| true)
    }

    /// Like [`Self::read`], but sums only the series that are `wanted`.
    pub(crate) fn read_where(
        &self,
        permit: &StatPermit,
        directory: &Directory,
        window: Duration,
        now: Duration,
        wanted: impl Fn(&Observer, &Key) -> bool,
    ) -> WindowMetrics {
        let start = series::window_start(window, now);
        self.read_with(permit, directory, start..now, wanted, |series| series.since(start))
    }

    /// Like [`Self::read_where`], with a function `sum` that gives a series' counters for `span`.
    pub(crate) fn read_with(
        &self,
        permit: &StatPermit,
        directory: &Directory,
        span: Range<Duration>,
        wanted: impl Fn(&Observer, &Key) -> bool,
        sum: impl Fn(&Series) -> Counters,
    ) -> WindowMetrics {
        let namespace = permit.namespace();
        self.with_member(namespace, |member| {
            let is_current = member.is_of(directory.member(namespace));
            let mut observations = Vec::new();
            for (observer, set) in member.sets().filter(|_| is_current) {
                let is_gone = observer.end.pod_is_gone(directory);
                let observer =
                    if is_gone { Arc::new(observer.without_pod()) } else { observer.clone() };
                for (key, series) in set.iter().filter(|(key, _)| wanted(&observer, key)) {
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
                covered: span.end.saturating_sub(span.start.max(self.known_since(member))),
                unheard: member.unheard(directory, directory.pods_in(namespace), span.start),
                lost: self.lost_since(member, span.start),
                observations,
            }
        })
    }

    /// How many of these pods of one member have a proxy that should be connected and is not.
    pub(crate) fn unheard<'a>(
        &self,
        directory: &Directory,
        pods: impl Iterator<Item = &'a PodEntry>,
    ) -> u32 {
        let mut pods = pods.peekable();
        let Some(&first) = pods.peek() else { return 0 };
        self.with_member(&first.pod.account.namespace, |member| {
            member.unheard(directory, pods, Duration::MAX)
        })
    }

    pub(crate) fn totals(
        &self,
        permit: &StatPermit,
        directory: &Directory,
    ) -> HashMap<Flow, FlowCounters> {
        self.read_totals(permit, directory, false)
    }

    /// The flows that leave the mesh. That of the other hosts has no far end.
    pub(crate) fn host_totals(
        &self,
        permit: &StatPermit,
        directory: &Directory,
    ) -> HashMap<Flow, FlowCounters> {
        self.read_totals(permit, directory, true)
    }

    fn read_totals(
        &self,
        permit: &StatPermit,
        directory: &Directory,
        is_outside: bool,
    ) -> HashMap<Flow, FlowCounters> {
        let Some(shard) = self.shards.get(permit.namespace()) else { return HashMap::new() };
        let member = shard.lock();
        if !member.is_of(directory.member(permit.namespace())) {
            return HashMap::new();
        }
        let open = member.sets().flat_map(|(observer, set)| {
            let open = set
                .iter()
                .filter(move |(key, series)| series.open > 0 && key.is_outside() == is_outside);
            open.filter_map(|(key, series)| {
                Some((Flow::new(observer.end.workload.as_ref()?, key), series.open))
            })
        });
        let totals = if is_outside { &member.host_totals } else { &member.totals };
        totals.read(open)
    }

    pub(crate) fn proxies(&self, permit: &StatPermit, directory: &Directory) -> Vec<ProxyHealth> {
        let shard = self.shards.get(permit.namespace()).unwrap_or_default();
        let member = shard.lock();
        let pods = directory.pods_in(permit.namespace());
        let proxies = pods.filter(|entry| entry.has_live_proxy()).map(|entry| {
            let health = member.pods.get(&entry.pod.uid).map(|record| record.health.clone());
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

    /// The pods that have a record, until [`Self::prune`] has seen that they are gone.
    pub(crate) fn known_pods(&self) -> HashSet<PodUid> {
        let mut known = HashSet::new();
        for (_, shard) in self.shards.all() {
            let member = shard.lock();
            let present = member.pods.iter().filter(|(_, record)| record.gone_at.is_none());
            known.extend(present.map(|(pod, _)| pod.clone()));
        }
        known
    }

    #[cfg(test)]
    pub(crate) fn series_count(&self) -> usize {
        self.sum_over_series(|_| 1)
    }

    #[cfg(test)]
    pub(crate) fn slot_bytes(&self) -> usize {
        self.sum_over_series(Series::bytes)
    }

    #[cfg(test)]
    fn sum_over_series(&self, measure: fn(&Series) -> usize) -> usize {
        let of_member = |member: &MemberRecord| -> usize {
            member.sets().flat_map(|(_, set)| set.iter()).map(|(_, series)| measure(series)).sum()
        };
        self.shards.all().iter().map(|(_, shard)| of_member(&shard.lock())).sum()
    }

    /// A namespace that has no record is read as an empty one.
    fn with_member<T>(&self, namespace: &Namespace, read: impl FnOnce(&MemberRecord) -> T) -> T {
        read(&self.shards.get(namespace).unwrap_or_default().lock())
    }

    /// The record to add to. What it held of an earlier namespace of that name is dropped first.
    fn with_member_mut<T>(
        &self,
        namespace: &Namespace,
        directory: &Directory,
        change: impl FnOnce(&mut MemberRecord) -> T,
    ) -> T {
        let shard = self.shards.get_or_add(namespace);
        let mut member = shard.lock();
        member.prepare(directory.member(namespace));
        change(&mut member)
    }

    fn known_since(&self, member: &MemberRecord) -> Duration {
        let since = self.state.lock().since;
        member.earliest.map_or(since, |at| since.min(at))
    }

    fn lost_since(&self, member: &MemberRecord, start: Duration) -> Option<Detail> {
        if self.state.lock().lost_until.is_some_and(|until| until > start) {
            return Some(Detail::Totals);
        }
        member.losses.since(start)
    }
}
