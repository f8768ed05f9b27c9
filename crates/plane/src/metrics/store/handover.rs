//! Hands one replica's metrics to another, so that the last hour outlasts a rolling update.

use std::{num::NonZeroU16, time::Duration};

use borough_api::v1::{KeptRecord, KeptSeries, KeptSlot, Synced, share_response::Message};
use borough_config::PodUid;

use super::{MAX_SERIES_PER_POD, MetricsStore};
use crate::metrics::{
    call_end::CallEnd,
    key::Key,
    series::{self, Counters},
};

impl MetricsStore {
    /// Whether no report has been counted yet.
    pub(crate) fn is_blank(&self) -> bool {
        self.state.lock().pods.values().all(|record| record.last_sequence == 0)
    }

    pub(crate) fn pods(&self) -> Vec<PodUid> {
        self.state.lock().pods.keys().cloned().collect()
    }

    /// The messages that hand over a pod's record and its series. Without history, only the series
    /// with open connections are sent.
    pub(crate) fn handover(&self, pod: &PodUid, with_history: bool) -> Vec<Message> {
        let state = self.state.lock();
        let now = self.now();
        let Some(record) = state.pods.get(pod) else { return Vec::new() };
        let head = KeptRecord {
            instance: record.instance,
            last_sequence: record.last_sequence,
            missed_millis: record.missed_at.map(|at| age(now, at)),
        };
        let series = record.series.iter().filter(|(_, series)| with_history || series.open > 0);
        let series = series.map(|(key, series)| {
            let slots = series.slots().filter(|_| with_history);
            Message::Series(KeptSeries {
                direction: key.direction.into(),
                peer: Some(key.peer.to_replicated()),
                service: key.service.clone(),
                port: key.port.map_or(0, |port| port.get().into()),
                address: key.address.map(|address| address.to_string()).unwrap_or_default(),
                connections_open: series.open,
                slots: slots
                    .map(|(start, counters)| KeptSlot {
                        age_millis: age(now, start),
                        counts: Some(counters.to_delta()),
                    })
                    .collect(),
            })
        });
        [Message::Record(head)].into_iter().chain(series).collect()
    }

    pub(crate) fn synced(&self) -> Synced {
        let state = self.state.lock();
        let now = self.now();
        let earlier = state.earlier.iter().map(|(member, at)| (member.to_string(), age(now, *at)));
        Synced { covered_millis: age(now, state.since), member_covered_millis: earlier.collect() }
    }

    /// Takes another replica's record of a pod. Returns whether to take the slots that follow,
    /// which is so only if nothing of the pod was counted here. `is_theirs` says that the pod's
    /// proxy is connected to that replica.
    pub(crate) fn take_record(
        &self,
        pod: &PodUid,
        kept: &KeptRecord,
        with_history: bool,
        is_theirs: bool,
    ) -> bool {
        let mut state = self.state.lock();
        let now = self.now();
        let record = state.pods.entry(pod.clone()).or_default();
        let is_new = record.generation == 0 || record.instance == kept.instance;
        if with_history && is_new && record.last_sequence == 0 {
            record.instance = kept.instance;
            record.last_sequence = kept.last_sequence;
            record.missed_at = kept.missed_millis.map(|age| before(now, age));
            return true;
        }
        if is_theirs
            && record.instance == kept.instance
            && record.last_sequence < kept.last_sequence
        {
            record.last_sequence = kept.last_sequence;
            record.missed_at = Some(now);
        }
        false
    }

    pub(crate) fn take_series(
        &self,
        pod: &PodUid,
        kept: KeptSeries,
        takes_slots: bool,
        is_theirs: bool,
    ) {
        let mut state = self.state.lock();
        let now = self.now();
        let Some(record) =
            state.pods.get_mut(pod).filter(|record| record.series.len() <= MAX_SERIES_PER_POD)
        else {
            return;
        };
        let key = Key {
            direction: kept.direction(),
            peer: CallEnd::of_replicated(kept.peer.unwrap_or_default()),
            service: kept.service,
            port: u16::try_from(kept.port).ok().and_then(NonZeroU16::new),
            address: kept.address.parse().ok(),
        };
        let series = record.series.entry(key).or_default();
        // Counts are added at the middle of the finest slot, so that a small difference between the
        // clocks cannot move them to another.
        let margin = series::slot_width(Duration::ZERO) / 2;
        for slot in kept.slots.iter().filter(|_| takes_slots) {
            series.add(
                &slot.counts.as_ref().map(Counters::of).unwrap_or_default(),
                now.min(before(now, slot.age_millis) + margin),
            );
        }
        if is_theirs {
            series.open = kept.connections_open;
        }
    }

    pub(crate) fn take_synced(&self, synced: &Synced) {
        let mut state = self.state.lock();
        let now = self.now();
        state.since = state.since.min(before(now, synced.covered_millis));
        for (member, millis) in &synced.member_covered_millis {
            let Ok(member) = member.parse() else { continue };
            state.extend_coverage(&member, before(now, *millis));
        }
    }
}

fn age(now: Duration, at: Duration) -> u64 {
    now.saturating_sub(at).as_millis() as u64
}

fn before(now: Duration, age_millis: u64) -> Duration {
    now.saturating_sub(Duration::from_millis(age_millis))
}
