//! Counts a caller's failed dials for the workload that was down, whose own proxy could not count them.
//!
//! This is the one place where a member's report changes what another member sees. So another member is
//! believed only as far as the plane sees the outage itself, and its dials are always under its own identity.

use std::{collections::HashSet, time::Duration};

use borough_api::v1::{CounterReport, DialsId, Direction, SeriesDelta, SeriesKey, TcpFigures};
use borough_config::{Namespace, PodUid, ServiceKey};
use borough_pki::SpiffeId;

use super::{
    MetricsStore,
    holding::{Dialled, FailedDials, Holding},
    member::{ForeignDials, MemberRecord, PodRecord},
    recording::Recording,
};
use crate::{
    directory::{Directory, PodEntry},
    metrics::{call_end::CallEnd, hashed::Hashed, key::Key, observer::Observer, series::Counters},
};

/// How long after a proxy has come back the reports of its outage can still arrive.
const REPORT_DELAY: Duration = Duration::from_secs(2);
/// A proxy that is away for less than this has only reconnected, and its pod has gone on serving.
const MIN_OUTAGE: Duration = Duration::from_secs(3);
/// The most failed dials of one pod that count for other members in a second.
const MAX_FOREIGN_DIALS: u64 = 1000;
/// A series tells repeated dials from new ones until it is merged, which takes five idle minutes.
const MAX_REPEAT_AGE: Duration = Duration::from_secs(120);

/// The pod that has reported some dials, and when it says that it made them.
struct Caller<'a> {
    entry: &'a PodEntry,
    directory: &'a Directory,
    at: Duration,
    now: Duration,
    id: DialsId,
}

pub(crate) fn has_any(delta: &SeriesDelta) -> bool {
    delta.dials_unanswered > 0 || delta.connections_failed > 0
}

/// No member's record may be locked.
pub(super) fn count(
    store: &MetricsStore,
    recording: &Recording<'_>,
    instance: u64,
    report: &CounterReport,
) {
    let Recording { namespace, pod, directory, at, now } = *recording;
    for (delta, place) in report.series.iter().filter(|delta| has_any(delta)).zip(0..) {
        let Some(entry) = directory.pod_in(namespace, pod) else { return };
        let id = DialsId { instance, sequence: report.sequence, place };
        count_delta(store, &Caller { entry, directory, at, now, id }, delta);
    }
}

/// Like [`count`], for a report that may be a repeat. Only a holder of the caller's member could tell.
pub(super) fn count_if_recent(
    store: &MetricsStore,
    recording: &Recording<'_>,
    instance: u64,
    report: &CounterReport,
) {
    if Duration::from_millis(report.age_millis) <= MAX_REPEAT_AGE {
        count(store, recording, instance, report);
    }
}

fn count_delta(store: &MetricsStore, caller: &Caller<'_>, delta: &SeriesDelta) {
    let is_in_mesh =
        |key: &&SeriesKey| key.direction() == Direction::Outbound && key.outside.is_none();
    let Some(dialled) = delta.key.as_ref().filter(is_in_mesh) else { return };
    if delta.dials_unanswered > 0 {
        count_for_pod(store, caller, dialled, delta.dials_unanswered);
    }
    let found_no_endpoint = dialled.peer_pod_uid.is_empty() && dialled.peer_address.is_empty();
    if delta.connections_failed > 0 && found_no_endpoint {
        count_for_service(store, caller, &dialled.service, delta.connections_failed);
    }
}

fn count_for_pod(
    store: &MetricsStore,
    caller: &Caller<'_>,
    dialled: &SeriesKey,
    dials: u64,
) -> Option<()> {
    let directory = caller.directory;
    let identity: SpiffeId =
        dialled.peer_spiffe_id.parse().ok().filter(|id| directory.is_ours(id))?;
    let namespace = identity.namespace()?;
    let pod: PodUid = dialled.peer_pod_uid.parse().ok()?;
    let entry = directory.pod_in(namespace, &pod).filter(|entry| entry.identity.is_some());
    let shard = store.shards.get_or_add(namespace);
    let mut member = shard.lock();
    member.prepare(directory.member(namespace));
    if let Some(entry) = entry {
        member.pods.entry(pod.clone()).or_default().observe(entry);
    }
    let record = member.pods.get(&pod)?;
    let observer = record.observer.clone()?;
    let at = if caller.is_in(namespace) {
        caller.at
    } else {
        // Callers are not sent to a pod that is not ready, so one that is starting or stopping is not down.
        entry.filter(|entry| directory.expects_reports(entry))?;
        caller.at.max(down_since(record, caller.now)?)
    };
    // The caller's allowance is in another member's record.
    drop(member);

    let service = if observer.is_behind(&dialled.service) { dialled.service.as_str() } else { "" };
    let dials = FailedDials {
        id: caller.id,
        dialled: Dialled::Pod(pod),
        key: caller.key_in(namespace, service),
        count: caller.believed(store, namespace, dials)?,
        at,
    };
    shard.lock().add_dials(dials, namespace, directory, caller.now);
    Some(())
}

/// `None` unless the plane has itself seen the pod's proxy leave and stay away, until now or a moment ago.
/// A proxy that has not connected since the plane started is not known to be down.
fn down_since(record: &PodRecord, now: Duration) -> Option<Duration> {
    let away_until = if record.health.connected {
        record.returned_at.filter(|at| now < *at + REPORT_DELAY)?
    } else {
        now
    };
    record.left_at.filter(|at| *at + MIN_OUTAGE <= away_until)
}

fn count_for_service(
    store: &MetricsStore,
    caller: &Caller<'_>,
    service: &str,
    dials: u64,
) -> Option<()> {
    let directory = caller.directory;
    let namespace: Namespace = ServiceKey::split(service)?.namespace.parse().ok()?;
    let has_endpoints = !directory.member(&namespace)?.catalog.0.get(service)?.endpoints.is_empty();
    let at = if caller.is_in(&namespace) {
        caller.at
    } else {
        (!has_endpoints).then(|| caller.at.max(caller.now.saturating_sub(REPORT_DELAY)))?
    };

    let dials = FailedDials {
        id: caller.id,
        dialled: Dialled::Service(service.to_owned()),
        key: caller.key_in(&namespace, service),
        count: caller.believed(store, &namespace, dials)?,
        at,
    };
    store.with_member_mut(&namespace, directory, |member| {
        member.add_dials(dials, &namespace, directory, caller.now);
    });
    Some(())
}

impl MemberRecord {
    /// While the member's history is on its way, the dials wait for it.
    pub(super) fn add_dials(
        &mut self,
        dials: FailedDials,
        namespace: &Namespace,
        directory: &Directory,
        now: Duration,
    ) {
        match &mut self.holding {
            Holding::Here => {}
            Holding::Arriving(backlog) => return backlog.push_dials(dials),
            Holding::Elsewhere => return,
        }
        let FailedDials { id, dialled, key, count, at } = dials;
        let (workload, (set, usage)) = match dialled {
            Dialled::Pod(pod) => {
                let Some(record) = self.pods.get_mut(&pod) else { return };
                (record.workload().cloned(), (&mut record.series, &mut self.usage))
            }
            Dialled::Service(service) => {
                let observer = self.behind_service(service, namespace, directory);
                (observer.end.workload.clone(), self.retired_set(observer, namespace, now))
            }
        };
        let key = Hashed::new(key);
        let counters = failed(count);
        let mut is_new = false;
        set.update(key.clone(), usage, |series| is_new = series.add_dials(id, &counters, at));
        if is_new && let Some(workload) = workload {
            self.totals.add(&workload, &key, &counters, now);
        }
    }

    fn behind_service(
        &mut self,
        service: String,
        namespace: &Namespace,
        directory: &Directory,
    ) -> Observer {
        if let Some(observer) = self.behind_services.get(&service) {
            return observer.clone();
        }
        let of_service =
            || Observer { services: vec![service.clone()], ..Observer::of_namespace(namespace) };
        let observer =
            only_workload(self, directory, namespace, &service).unwrap_or_else(of_service);
        self.behind_services.insert(service, observer.clone());
        observer
    }
}

/// The workload behind a Service, if there is just one. With no pod left, it is the one that had them.
fn only_workload(
    member: &MemberRecord,
    directory: &Directory,
    namespace: &Namespace,
    service: &str,
) -> Option<Observer> {
    let selected = directory.pods_in(namespace).filter(|entry| {
        !entry.pod.finished && entry.local.services.iter().any(|own| own == service)
    });
    let mut behind = Vec::from_iter(selected.map(|entry| Observer::of(entry).without_pod()));
    if behind.is_empty() {
        let former = member.sets().map(|(observer, _)| observer);
        let former = former
            .filter(|observer| observer.is_behind(service) && observer.end.workload.is_some());
        behind.extend(former.map(|observer| observer.without_pod()));
    }
    let workloads: HashSet<_> = behind.iter().map(|observer| &observer.end.workload).collect();
    if workloads.len() == 1 { behind.pop() } else { None }
}

fn failed(dials: u64) -> Counters {
    Counters { tcp: TcpFigures { failed: dials, ..TcpFigures::default() }, ..Counters::default() }
}

impl Caller<'_> {
    fn is_in(&self, namespace: &Namespace) -> bool {
        self.entry.pod.account.namespace == *namespace
    }

    /// How many of these dials count for `namespace`. `None` once the caller has used up this second.
    fn believed(&self, store: &MetricsStore, namespace: &Namespace, dials: u64) -> Option<u64> {
        if self.is_in(namespace) {
            return Some(dials);
        }
        let pod = &self.entry.pod;
        let shard = store.shards.get(&pod.account.namespace)?;
        let mut member = shard.lock();
        let own = member.pods.get_mut(&pod.uid)?;
        let second = self.now.as_secs();
        if own.foreign_dials.second != second {
            own.foreign_dials = ForeignDials { second, count: 0 };
        }
        let believed = dials.min(MAX_FOREIGN_DIALS - own.foreign_dials.count);
        own.foreign_dials.count += believed;
        (believed > 0).then_some(believed)
    }

    /// The key that a proxy in `namespace` would have given these calls.
    fn key_in(&self, namespace: &Namespace, service: &str) -> Key {
        let seen = SeriesKey {
            direction: Direction::Inbound.into(),
            peer_pod_uid: self.entry.pod.uid.to_string(),
            peer_spiffe_id: self
                .entry
                .identity
                .as_ref()
                .map(ToString::to_string)
                .unwrap_or_default(),
            ..SeriesKey::default()
        };
        Key {
            peer: CallEnd::peer(&seen, namespace, self.directory),
            ..Key::of_service(Direction::Inbound, service)
        }
    }
}
