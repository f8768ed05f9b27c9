//! What the store holds of one member, and of each of its pods.

use std::{collections::HashMap, sync::Arc, time::Duration};

use borough_api::v1::ProxyHealth;
use borough_cluster::model::Workload;
use borough_config::{Namespace, PodUid};

use super::{
    holding::Holding,
    series_set::{MAX_BYTES_PER_MEMBER, SeriesSet, Usage},
};
use crate::{
    directory::{Directory, Member, PodEntry},
    metrics::{
        known_series::KnownSeries,
        losses::{Detail, Losses},
        observer::Observer,
        totals::Totals,
    },
};

#[derive(Default)]
pub(super) struct MemberRecord {
    /// The UID of the namespace that the metrics are about, which is empty for the plane's own. It is
    /// `None` while that is not a member here: another replica can pass its reports on a moment earlier.
    pub(super) uid: Option<String>,
    pub(super) holding: Holding,
    pub(super) pods: HashMap<PodUid, PodRecord>,
    /// The series that belong to no pod: those of deleted pods, merged by workload, and the dials of
    /// Services that had no ready endpoint.
    pub(super) retired: HashMap<Arc<Observer>, SeriesSet>,
    /// Whom each Service's failed dials count for. It is worked out anew after each pruning, and not for
    /// each report, as that takes a look at every pod.
    pub(super) behind_services: HashMap<String, Observer>,
    pub(super) totals: Totals,
    /// The same for the calls that leave the mesh, which thus take no other flow's place.
    pub(super) host_totals: Totals,
    /// What all its series take, as measured at the last pruning plus their growth since.
    pub(super) usage: Usage,
    /// The time of its earliest report. The proxies claim this time, so it applies to no other member.
    pub(super) earliest: Option<Duration>,
    /// Older slots are dropped, for lack of memory.
    pub(super) horizon: Duration,
    pub(super) losses: Losses,
    /// How many of a snapshot's plans were too large for it the last time.
    pub(super) plans_too_large: usize,
    /// A handover has begun to fill `retired`, so no other may.
    pub(super) has_taken_retired: bool,
    /// The UID of the namespace whose metrics [`Self::follow`] has dropped, until the next pruning.
    pub(super) dropped_uid: Option<String>,
}

const MAX_OTHER_INSTANCES: usize = 4;

#[derive(Default)]
pub(super) struct PodRecord {
    /// `None` until the pod has been listed here. Its series are not shown until then.
    pub(super) observer: Option<Arc<Observer>>,
    /// The zone that the pod was last known to be in. It stays when the pod is deleted.
    pub(super) zone: Option<String>,
    pub(super) series: SeriesSet,
    /// It holds only for the present `observer` and `zone`.
    pub(super) known: KnownSeries,
    pub(super) instance: u64,
    pub(super) last_sequence: u64,
    /// The last few other starts of its proxy, each with its last sequence number.
    pub(super) other_instances: Vec<(u64, u64)>,
    /// When a report was last found to be missing.
    pub(super) missed_at: Option<Duration>,
    /// Its proxy has left with no last report, or has been away while it had traffic to count. If
    /// that proxy never comes back, its counts are lost.
    pub(super) owes_reports: bool,
    /// Its proxy has said that it is stopping, with all its counts.
    pub(super) has_last_report: bool,
    /// Counts the proxy's streams. A new one can open before the old one is seen to be dead.
    pub(super) generation: u64,
    /// The latest of those streams is to this replica.
    pub(super) is_local: bool,
    /// When the proxy's last stream ended, and when the next one opened.
    pub(super) left_at: Option<Duration>,
    pub(super) returned_at: Option<Duration>,
    /// When the pod was first seen to be deleted.
    pub(super) gone_at: Option<Duration>,
    /// A handover has filled `series`, so no other may.
    pub(super) has_taken_slots: bool,
    pub(super) foreign_dials: ForeignDials,
    pub(super) health: ProxyHealth,
}

/// How many of a pod's failed dials have counted for other members in one second of the store's clock.
#[derive(Default)]
pub(super) struct ForeignDials {
    pub(super) second: u64,
    pub(super) count: u64,
}

impl MemberRecord {
    pub(super) fn sets(&self) -> impl Iterator<Item = (&Arc<Observer>, &SeriesSet)> {
        let pods = self
            .pods
            .values()
            .filter_map(|record| Some((record.observer.as_ref()?, &record.series)));
        pods.chain(&self.retired)
    }

    pub(super) fn is_held(&self) -> bool {
        matches!(self.holding, Holding::Here)
    }

    /// False if the record is of an earlier namespace of that name.
    pub(super) fn is_of(&self, member: Option<&Member>) -> bool {
        member.is_some_and(|member| self.uid.as_ref() == Some(&member.namespace_uid))
    }

    /// Comes before adding to the record, and drops what it held of an earlier namespace of that name.
    /// A directory that lacks the member may only be older than another thread's, so that drops nothing.
    pub(super) fn prepare(&mut self, member: Option<&Member>) {
        if member.is_some() {
            self.follow(member);
        }
    }

    /// How many of these pods' proxies should be connected and are not, or have missed a report `since`.
    pub(super) fn unheard<'a>(
        &self,
        directory: &Directory,
        pods: impl Iterator<Item = &'a PodEntry>,
        since: Duration,
    ) -> u32 {
        let is_unheard = |entry: &&PodEntry| {
            let record = self.pods.get(&entry.pod.uid);
            (!record.is_some_and(|record| record.health.connected)
                && directory.expects_reports(entry))
                || record.is_some_and(|record| record.missed_at.is_some_and(|at| at >= since))
        };
        pods.filter(is_unheard).count() as u32
    }

    /// Forgets everything if the namespace has left, or another has taken its name.
    pub(super) fn follow(&mut self, member: Option<&Member>) {
        let uid = member.map(|member| &member.namespace_uid);
        if self.uid.as_ref() == uid {
            return;
        }
        if let Some(dropped_uid) = self.uid.take() {
            // An open stream keeps its record, so that it counts again if the namespace comes back.
            let mut pods = std::mem::take(self).pods;
            pods.retain(|_, record| record.health.connected);
            for record in pods.values_mut() {
                record.observer = None;
                record.series = SeriesSet::default();
                record.known = KnownSeries::default();
            }
            self.pods = pods;
            self.dropped_uid = Some(dropped_uid);
        }
        self.uid = uid.cloned();
    }

    pub(super) fn extend_coverage(&mut self, at: Duration) {
        self.earliest = Some(self.earliest.map_or(at, |earliest| earliest.min(at)));
    }

    /// The set for an observer that has no pod, and what the member's series take. A full member gets no more
    /// such observers.
    pub(super) fn retired_set(
        &mut self,
        mut observer: Observer,
        namespace: &Namespace,
        now: Duration,
    ) -> (&mut SeriesSet, &mut Usage) {
        if self.usage.bytes >= MAX_BYTES_PER_MEMBER && !self.retired.contains_key(&observer) {
            observer = Observer::of_namespace(namespace);
            self.losses.note(Detail::Totals, now);
        }
        (self.retired.entry(Arc::new(observer)).or_default(), &mut self.usage)
    }
}

impl PodRecord {
    /// Goes on from the last report that was counted of that start of the proxy. An earlier start can
    /// come back: a replica that was cut off has not seen it end, and passes its reports on again.
    pub(super) fn switch_to_instance(&mut self, instance: u64) {
        let known = self.other_instances.iter().position(|(other, _)| *other == instance);
        let last_sequence = known.map_or(0, |place| self.other_instances.remove(place).1);
        if self.last_sequence > 0 {
            self.other_instances.truncate(MAX_OTHER_INSTANCES - 1);
            self.other_instances.insert(0, (self.instance, self.last_sequence));
        }
        self.instance = instance;
        self.last_sequence = last_sequence;
    }

    pub(super) fn observe(&mut self, entry: &PodEntry) {
        self.gone_at = None;
        let is_current = |observer: &Arc<Observer>| {
            observer.services == entry.local.services
                && observer.end.workload.as_ref() == Some(&entry.pod.workload)
        };
        if !self.observer.as_ref().is_some_and(is_current) {
            self.observer = Some(Arc::new(Observer::of(entry)));
            self.known = KnownSeries::default();
        }
    }

    pub(super) fn workload(&self) -> Option<&Workload> {
        self.observer.as_ref()?.end.workload.as_ref()
    }

    pub(super) fn set_zone(&mut self, zone: &str) {
        if self.zone.as_deref() != Some(zone) {
            self.zone = Some(zone.to_owned());
            self.known = KnownSeries::default();
        }
    }
}
