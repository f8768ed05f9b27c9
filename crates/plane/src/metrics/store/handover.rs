//! Writes the store out as messages, for a replica that starts and for the plane's own next start.

use std::{
    sync::{Arc, atomic::Ordering},
    time::Duration,
};

use borough_api::v1::{KeptMember, KeptRecord, KeptSeries, Synced, share_response::Message};
use borough_config::{Namespace, PodUid};

use super::{MetricsStore, series_set::SeriesSet};
use crate::metrics::{
    key::Key,
    losses::{Detail, Losses},
    observer::Observer,
    series::{self, HOUR, Series},
};

/// What an overflow series has in place of an address. The last release takes it for no address.
pub(super) const OVERFLOW_ADDRESS: &str = "overflow";

/// While one exists, no pod's series are moved to its workload, and no member is given up.
pub(crate) struct Handover<'a>(pub(super) &'a MetricsStore);

/// A copy of one observer's series, still packed.
pub(super) struct Part {
    /// `None` for the deleted pods of a workload.
    pub(super) pod: Option<(PodUid, KeptRecord)>,
    pub(super) observer: Option<Arc<Observer>>,
    pub(super) series: Vec<(Key, Series)>,
}

/// What a replica can be sent.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Extent {
    /// Only each pod's sequence number and open connections.
    Present,
    /// Also each pod's last hour, which is all that the last release can take.
    Hour,
    Everything,
}

impl MetricsStore {
    pub(crate) fn handover(&self) -> Handover<'_> {
        self.handovers.fetch_add(1, Ordering::SeqCst);
        Handover(self)
    }

    pub(super) fn is_handing_over(&self) -> bool {
        self.handovers.load(Ordering::SeqCst) > 0
    }

    pub(crate) fn synced(&self) -> Synced {
        self.coverage(self.now())
    }

    pub(super) fn coverage(&self, now: Duration) -> Synced {
        let since = self.state.lock().since;
        let lost_until = self.state.lock().lost_until;
        let earlier = self.shards.all().into_iter().filter_map(|(namespace, shard)| {
            let at = shard.lock().earliest.filter(|at| *at < since)?;
            Some((namespace.to_string(), age(now, at)))
        });
        Synced {
            covered_millis: age(now, since),
            member_covered_millis: earlier.collect(),
            lost_millis: lost_until.map(|at| age(now, at)),
        }
    }
}

impl Handover<'_> {
    /// Each message with the UID of its pod, if it has one. The store is read as they are asked for.
    pub(crate) fn messages(
        &self,
        extent: Extent,
    ) -> impl Iterator<Item = (String, Message)> + Send {
        let namespaces = self.0.shards.all().into_iter().map(|(namespace, _)| namespace);
        self.messages_of(namespaces.collect(), extent)
    }

    pub(crate) fn messages_of(
        &self,
        namespaces: Vec<Namespace>,
        extent: Extent,
    ) -> impl Iterator<Item = (String, Message)> + Send {
        let store = self.0;
        namespaces.into_iter().flat_map(move |namespace| {
            let has_parts = extent == Extent::Present || store.holds(&namespace);
            let member = self.member(&namespace).filter(|_| extent == Extent::Everything);
            let head =
                member.map(|(uid, losses)| member_message(&namespace, uid, &losses, store.now()));
            let parts = self.parts(namespace, move || store.now());
            let parts = parts.take_while(move |_| has_parts);
            let parts =
                parts.filter(move |part| part.pod.is_some() || extent == Extent::Everything);
            let rest = parts.flat_map(move |part| part.into_messages(extent, move || store.now()));
            head.map(|head| (String::new(), head)).into_iter().chain(rest)
        })
    }

    /// The namespace's UID, and what is missing from its metrics.
    pub(super) fn member(&self, namespace: &Namespace) -> Option<(String, Losses)> {
        let shard = self.0.shards.get(namespace)?;
        let member = shard.lock();
        let mut losses = member.losses;
        if !member.is_held() {
            losses.note(Detail::Totals, self.0.now());
        }
        Some((member.uid.clone().unwrap_or_default(), losses))
    }

    /// Ages count back from what `clock` says.
    pub(super) fn parts(
        &self,
        namespace: Namespace,
        clock: impl Fn() -> Duration + Send,
    ) -> impl Iterator<Item = Part> + Send {
        let shard = self.0.shards.get(&namespace).unwrap_or_default();
        let member = shard.lock();
        let pods = Vec::from_iter(member.pods.keys().cloned());
        let retired = Vec::from_iter(member.retired.keys().cloned());
        drop(member);

        let of_pods = shard.clone();
        let pods = pods.into_iter().filter_map(move |pod| {
            let member = of_pods.lock();
            let record = member.pods.get(&pod)?;
            let head = KeptRecord {
                instance: record.instance,
                last_sequence: record.last_sequence,
                missed_millis: record.missed_at.map(|at| age(clock(), at)),
                observer: record.observer.as_deref().map(Observer::to_replicated),
                owes_reports: record.owes_reports || record.health.connected,
                is_gone: record.gone_at.is_some(),
                other_instances: record.other_instances.iter().copied().collect(),
            };
            Some(Part {
                pod: Some((pod, head)),
                observer: record.observer.clone(),
                series: copy(&record.series),
            })
        });
        let retired = retired.into_iter().filter_map(move |observer| {
            let series = copy(shard.lock().retired.get(&observer)?);
            Some(Part { pod: None, observer: Some(observer), series })
        });
        pods.chain(retired)
    }
}

impl Drop for Handover<'_> {
    fn drop(&mut self) {
        self.0.handovers.fetch_sub(1, Ordering::SeqCst);
    }
}

impl Part {
    pub(super) fn into_messages(
        self,
        extent: Extent,
        clock: impl Fn() -> Duration + Send,
    ) -> impl Iterator<Item = (String, Message)> + Send {
        let (pod, head) = match self.pod {
            Some((pod, record)) => (pod.to_string(), Message::Record(record)),
            None => {
                let observer = self.observer.as_deref().map(Observer::to_replicated);
                (String::new(), Message::Retired(observer.unwrap_or_default()))
            }
        };
        let mut series = self.series;
        series.retain(|(_, series)| extent != Extent::Present || series.open > 0);
        // The last release does not tell routes apart, and keeps the gauge of the last series that it gets.
        series.sort_by_key(|(key, _)| key.route.is_none());
        let series = series
            .into_iter()
            .map(move |(key, series)| series_message(&key, &series, extent, clock()));
        [head].into_iter().chain(series).map(move |message| (pod.clone(), message))
    }
}

pub(super) fn member_message(
    namespace: &Namespace,
    uid: String,
    losses: &Losses,
    now: Duration,
) -> Message {
    let lost = |detail| losses.until(detail).map(|until| age(now, until));
    Message::Member(KeptMember {
        namespace: namespace.to_string(),
        namespace_uid: uid,
        totals_lost_millis: lost(Detail::Totals),
        peers_lost_millis: lost(Detail::Peers),
        pods_lost_millis: lost(Detail::Pods),
    })
}

fn series_message(key: &Key, series: &Series, extent: Extent, now: Duration) -> Message {
    let oldest = match extent {
        Extent::Present => Duration::MAX,
        Extent::Hour => series::window_start(HOUR, now),
        Extent::Everything => Duration::ZERO,
    };
    let slots = series.slots(oldest);
    Message::Series(KeptSeries {
        direction: key.direction.into(),
        peer: Some(key.peer.to_replicated()),
        service: key.service.clone(),
        port: key.port.map_or(0, |port| port.get().into()),
        address: match key.address {
            Some(address) => address.to_string(),
            None if key.is_overflow => OVERFLOW_ADDRESS.to_owned(),
            None => String::new(),
        },
        route: key.route.as_deref().cloned(),
        connections_open: series.open,
        last_dials: series.last_dials.as_deref().copied(),
        slots: slots.map(|(start, counters)| counters.to_kept(age(now, start))).collect(),
    })
}

fn copy(set: &SeriesSet) -> Vec<(Key, Series)> {
    set.iter().map(|(key, series)| (Key::clone(key), series.clone())).collect()
}

fn age(now: Duration, at: Duration) -> u64 {
    now.saturating_sub(at).as_millis() as u64
}
