//! What one replica holds, as another is given it. So the last hour outlasts a rolling update.

use std::{num::NonZeroU16, time::Duration};

use borough_api::v1::{KeptRecord, KeptSeries, KeptSlot, Synced, share_response::Message};
use borough_config::PodUid;

use super::{Key, MAX_SERIES_PER_POD, Store};
use crate::telemetry::{
    party::Party,
    series::{self, Tally},
};

impl Store {
    /// No report has been counted yet.
    pub(crate) fn is_blank(&self) -> bool {
        self.state.lock().pods.values().all(|record| record.last_sequence == 0)
    }

    pub(crate) fn pods(&self) -> Vec<PodUid> {
        self.state.lock().pods.keys().cloned().collect()
    }

    /// A pod's record, and its series. Without history, only those with open connections.
    pub(crate) fn kept(&self, pod: &PodUid, with_history: bool) -> Vec<Message> {
        let (state, now) = (self.state.lock(), self.now());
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
                peer: Some(key.peer.to_kept()),
                service: key.service.clone(),
                port: key.port.map_or(0, |port| port.get().into()),
                address: key.address.map(|it| it.to_string()).unwrap_or_default(),
                connections_open: series.open,
                slots: slots
                    .map(|(start, tally)| KeptSlot {
                        age_millis: age(now, start),
                        counts: Some(tally.to_delta()),
                    })
                    .collect(),
            })
        });
        [Message::Record(head)].into_iter().chain(series).collect()
    }

    pub(crate) fn synced(&self) -> Synced {
        let (state, now) = (self.state.lock(), self.now());
        let earlier = state.earlier.iter().map(|(member, at)| (member.to_string(), age(now, *at)));
        Synced { covered_millis: age(now, state.since), member_covered_millis: earlier.collect() }
    }

    /// Says whether to take the slots that follow: only if nothing of the pod was counted here.
    /// `is_theirs` if its proxy is connected to the replica that sent this.
    pub(crate) fn take_record(
        &self,
        pod: &PodUid,
        kept: &KeptRecord,
        with_history: bool,
        is_theirs: bool,
    ) -> bool {
        let (mut state, now) = (self.state.lock(), self.now());
        let record = state.pods.entry(pod.clone()).or_default();
        let is_new = record.generation == 0 || record.instance == kept.instance;
        if with_history && is_new && record.last_sequence == 0 {
            (record.instance, record.last_sequence) = (kept.instance, kept.last_sequence);
            record.missed_at = kept.missed_millis.map(|age| before(now, age));
            return true;
        }
        if is_theirs
            && record.instance == kept.instance
            && record.last_sequence < kept.last_sequence
        {
            (record.last_sequence, record.missed_at) = (kept.last_sequence, Some(now));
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
        let (mut state, now) = (self.state.lock(), self.now());
        let Some(record) =
            state.pods.get_mut(pod).filter(|it| it.series.len() <= MAX_SERIES_PER_POD)
        else {
            return;
        };
        let key = Key {
            direction: kept.direction(),
            peer: Party::of_kept(kept.peer.unwrap_or_default()),
            service: kept.service,
            port: u16::try_from(kept.port).ok().and_then(NonZeroU16::new),
            address: kept.address.parse().ok(),
        };
        let series = record.series.entry(key).or_default();
        // The middle of the finest slot, so that a small difference of clocks moves nothing.
        let margin = series::slot_width(Duration::ZERO) / 2;
        for slot in kept.slots.iter().filter(|_| takes_slots) {
            series.add(
                &slot.counts.as_ref().map(Tally::of).unwrap_or_default(),
                now.min(before(now, slot.age_millis) + margin),
            );
        }
        if is_theirs {
            series.open = kept.connections_open;
        }
    }

    pub(crate) fn take_synced(&self, synced: &Synced) {
        let (mut state, now) = (self.state.lock(), self.now());
        state.since = state.since.min(before(now, synced.covered_millis));
        for (member, millis) in &synced.member_covered_millis {
            let Ok(member) = member.parse() else { continue };
            state.reach_back(&member, before(now, *millis));
        }
    }
}

fn age(now: Duration, at: Duration) -> u64 {
    now.saturating_sub(at).as_millis() as u64
}

fn before(now: Duration, age_millis: u64) -> Duration {
    now.saturating_sub(Duration::from_millis(age_millis))
}
