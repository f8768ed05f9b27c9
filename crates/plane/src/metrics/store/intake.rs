//! Takes the messages of a handover into the store. Several replicas may hand over the same history,
//! and it is taken only once.

use std::{num::NonZeroU16, sync::Arc, time::Duration};

use borough_api::v1::{KeptMember, KeptRecord, KeptSeries, Synced, share_response::Message};
use borough_config::{Namespace, PodUid};

use super::{MetricsStore, handover::OVERFLOW_ADDRESS, holding::Holding, member::MemberRecord};
use crate::{
    directory::Directory,
    metrics::{
        call_end::CallEnd,
        hashed::Hashed,
        key::Key,
        losses::Detail,
        observer::Observer,
        series::{self, Counters, HOUR, Series},
    },
};

pub(crate) struct Intake<'a> {
    store: &'a MetricsStore,
    wants_history: bool,
    /// It fills the members that wait for their history, and not those that are held.
    is_transfer: bool,
    /// The time that ages count back from. `None` for a replica's messages, which are sent as they are made.
    saved_at: Option<Duration>,
    source: Source,
    target: Option<Target>,
    /// The members whose history this handover has begun to fill, until it has ended well.
    unfinished: Vec<Namespace>,
}

/// The member that the messages are about.
enum Source {
    /// No member has been named, so each pod is looked up by its UID. The last release never names one.
    Unnamed,
    /// It is no member here, or is an earlier namespace of that name.
    Refused,
    /// `is_first` is set if no other handover has named it.
    Member { namespace: Namespace, is_first: bool },
}

/// Where the series that follow go.
enum Target {
    Pod { namespace: Namespace, pod: PodUid, takes_slots: bool, takes_gauges: bool },
    Retired { namespace: Namespace, observer: Box<Observer> },
}

impl MetricsStore {
    /// Whether no history has been taken, and no report has been counted.
    pub(crate) fn is_blank(&self) -> bool {
        let has_counted =
            self.shards.all().into_iter().any(|(_, shard)| {
                shard.lock().pods.values().any(|record| record.last_sequence > 0)
            });
        !self.has_history() && !has_counted
    }

    pub(crate) fn has_history(&self) -> bool {
        self.state.lock().has_history
    }

    /// The history is with other replicas.
    pub(crate) fn note_history(&self) {
        self.state.lock().has_history = true;
    }
}

impl<'a> Intake<'a> {
    pub(crate) fn of_replica(store: &'a MetricsStore, wants_history: bool) -> Self {
        Self {
            store,
            wants_history,
            is_transfer: false,
            saved_at: None,
            source: Source::Unnamed,
            target: None,
            unfinished: Vec::new(),
        }
    }

    pub(super) fn of_transfer(store: &'a MetricsStore) -> Self {
        let mut intake = Self::of_replica(store, true);
        intake.is_transfer = true;
        intake
    }

    pub(super) fn of_snapshot(store: &'a MetricsStore, saved_at: Duration) -> Self {
        let mut intake = Self::of_replica(store, true);
        intake.saved_at = Some(saved_at);
        intake
    }

    /// `is_theirs` says that the pod's proxy is connected to the replica that sent the message.
    pub(crate) fn take(
        &mut self,
        pod: Option<PodUid>,
        message: Message,
        is_theirs: bool,
        directory: &Directory,
    ) {
        match message {
            Message::Member(member) => {
                self.target = None;
                self.source = self.take_member(&member, directory).unwrap_or(Source::Refused);
            }
            Message::Record(record) => {
                self.target =
                    pod.and_then(|pod| self.take_record(pod, record, is_theirs, directory));
            }
            Message::Retired(observer) => {
                self.target = match &self.source {
                    Source::Member { namespace, is_first: true } => Some(Target::Retired {
                        namespace: namespace.clone(),
                        observer: Box::new(Observer::of_replicated(observer)),
                    }),
                    _ => None,
                };
            }
            Message::Series(series) => self.take_series(series),
            Message::Synced(synced) if self.wants_history => self.take_synced(&synced, directory),
            _ => {}
        }
    }

    fn take_member(&mut self, kept: &KeptMember, directory: &Directory) -> Option<Source> {
        let namespace: Namespace = kept.namespace.parse().ok()?;
        directory.member(&namespace).filter(|member| member.namespace_uid == kept.namespace_uid)?;
        let shard = self.store.shards.get_or_add(&namespace);
        let mut member = shard.lock();
        member.prepare(directory.member(&namespace));
        if !self.fills(&member) {
            return None;
        }
        let is_first =
            self.wants_history && !std::mem::replace(&mut member.has_taken_retired, true);
        if is_first {
            self.unfinished.push(namespace.clone());
            let lost = [kept.totals_lost_millis, kept.peers_lost_millis, kept.pods_lost_millis];
            for (detail, age) in Detail::ALL.into_iter().zip(lost) {
                if let Some(age) = age {
                    member.losses.note(detail, self.before(age));
                }
            }
        }
        Some(Source::Member { namespace, is_first })
    }

    fn take_record(
        &self,
        pod: PodUid,
        kept: KeptRecord,
        is_theirs: bool,
        directory: &Directory,
    ) -> Option<Target> {
        let connected_in = || {
            let mut shards = self.store.shards.all().into_iter();
            let found = shards.find(|(_, shard)| shard.lock().pods.contains_key(&pod));
            found.map(|(namespace, _)| namespace)
        };
        let listed_in = || Some(directory.pod(&pod)?.pod.account.namespace.clone());
        let (namespace, may_take) = match &self.source {
            Source::Unnamed => (connected_in().or_else(listed_in)?, self.wants_history),
            Source::Refused => (connected_in()?, false),
            // A later source gives only pods that still exist. The first may have merged a deleted pod
            // under its workload, and an old checkpoint does not know of the deletion.
            Source::Member { namespace, is_first } => {
                let exists = is_theirs || directory.pod_in(namespace, &pod).is_some();
                (namespace.clone(), *is_first || (self.wants_history && !kept.is_gone && exists))
            }
        };
        let shard = self.store.shards.get_or_add(&namespace);
        let mut member = shard.lock();
        member.prepare(directory.member(&namespace));
        if !self.fills(&member) {
            return None;
        }
        let record = member.pods.entry(pod.clone()).or_default();
        let is_same_start = record.generation == 0 || record.instance == kept.instance;
        let present_instance = record.instance;
        let takes_slots = may_take
            && (is_same_start || self.is_transfer)
            && record.last_sequence == 0
            && !record.has_taken_slots;
        if takes_slots {
            record.has_taken_slots = true;
            record.instance = kept.instance;
            record.last_sequence = kept.last_sequence;
            record.other_instances = kept.other_instances.into_iter().collect();
            record.missed_at = kept.missed_millis.map(|age| self.before(age));
            record.owes_reports = kept.owes_reports && !record.health.connected;
            record.observer =
                kept.observer.map(|observer| Arc::new(Observer::of_replicated(observer)));
            record.gone_at = kept.is_gone.then(|| self.store.now());
            if self.is_transfer {
                record.has_last_report = !kept.owes_reports && !record.health.connected;
            }
            if !is_same_start {
                record.switch_to_instance(present_instance);
                record.missed_at = kept.owes_reports.then(|| self.store.now()).or(record.missed_at);
            }
        } else if is_theirs
            && record.instance == kept.instance
            && record.last_sequence < kept.last_sequence
        {
            record.last_sequence = kept.last_sequence;
            record.missed_at = Some(self.store.now());
        } else if may_take && !is_same_start {
            // The proxy was started again, and what it had counted before is not taken.
            record.missed_at = Some(self.store.now());
        }
        if let Some(entry) = directory.pod_in(&namespace, &pod) {
            record.observe(entry);
        }
        // A later report has said what is open now.
        let is_outdated = is_same_start && record.last_sequence > kept.last_sequence;
        let takes_gauges = (is_theirs || self.is_transfer) && !is_outdated;
        Some(Target::Pod { namespace, pod, takes_slots, takes_gauges })
    }

    fn take_series(&self, kept: KeptSeries) {
        let now = self.store.now();
        // Counts are added at the middle of the finest slot, so that a small difference between the
        // clocks cannot move them to another.
        let margin = series::slot_width(Duration::ZERO) / 2;
        let add_slots = |series: &mut Series| {
            series.last_dials = kept.last_dials.map(Box::new);
            for slot in &kept.slots {
                let counters = Counters::of_kept(slot);
                series.add(&counters, now.min(self.before(slot.age_millis) + margin));
            }
        };
        let key = Hashed::new(Key {
            direction: kept.direction(),
            peer: CallEnd::of_replicated(kept.peer.clone().unwrap_or_default()),
            service: kept.service.clone(),
            port: u16::try_from(kept.port).ok().and_then(NonZeroU16::new),
            address: kept.address.parse().ok(),
            route: kept.route.clone().map(Arc::new),
            is_overflow: kept.address == OVERFLOW_ADDRESS,
        });
        match &self.target {
            Some(Target::Pod { namespace, pod, takes_slots, takes_gauges }) => {
                let Some(shard) = self.store.shards.get(namespace) else { return };
                let member = &mut *shard.lock();
                if !self.fills(member) {
                    return;
                }
                let Some(record) = member.pods.get_mut(pod) else { return };
                record.series.update(key, &mut member.usage, |series| {
                    if *takes_slots {
                        add_slots(series);
                    }
                    if *takes_gauges {
                        series.open = kept.connections_open;
                    }
                });
            }
            Some(Target::Retired { namespace, observer }) => {
                let Some(shard) = self.store.shards.get(namespace) else { return };
                let member = &mut *shard.lock();
                if !self.fills(member) {
                    return;
                }
                let (set, usage) = member.retired_set(Observer::clone(observer), namespace, now);
                set.update(key, usage, add_slots);
            }
            None => {}
        }
    }

    fn take_synced(&mut self, synced: &Synced, directory: &Directory) {
        self.unfinished.clear();
        // The last release keeps one hour, but claims all the time since its history began.
        let is_last_release = self.saved_at.is_none() && matches!(self.source, Source::Unnamed);
        let kept_millis = if is_last_release { HOUR.as_millis() as u64 } else { u64::MAX };
        let covered_since = |millis: u64| self.before(millis.min(kept_millis));
        for (namespace, millis) in &synced.member_covered_millis {
            let Ok(namespace) = namespace.parse() else { continue };
            self.store.with_member_mut(&namespace, directory, |member| {
                member.extend_coverage(covered_since(*millis));
            });
        }
        let mut state = self.store.state.lock();
        state.has_history = true;
        state.since = state.since.min(covered_since(synced.covered_millis));
        state.lost_until = state.lost_until.max(synced.lost_millis.map(|age| self.before(age)));
    }

    /// This is asked for each message, as a namespace can leave while its history arrives.
    fn fills(&self, member: &MemberRecord) -> bool {
        match member.holding {
            Holding::Here => !self.is_transfer,
            Holding::Arriving(_) => self.is_transfer,
            Holding::Elsewhere => false,
        }
    }

    fn before(&self, age_millis: u64) -> Duration {
        let from = self.saved_at.unwrap_or_else(|| self.store.now());
        from.saturating_sub(Duration::from_millis(age_millis))
    }
}

impl Drop for Intake<'_> {
    fn drop(&mut self) {
        for namespace in &self.unfinished {
            if let Some(shard) = self.store.shards.get(namespace) {
                shard.lock().losses.note(Detail::Totals, self.store.now());
            }
        }
    }
}
