//! The calls that a Rollout's canary has received, as only its own namespace's proxies saw them.
//!
//! These queries need no permit. Their results reach a person only through the Rollout API, which asks
//! for one.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use borough_api::{statuses::Status, v1::Direction};
use borough_config::{Namespace, PodUid};

use super::MetricsStore;
use crate::{
    directory::Directory,
    metrics::{
        call_end::CallEnd,
        key::Key,
        series::{self, Counters},
    },
};

/// A report that has waited longer than this in its proxy is not judged. Slots this young are never merged.
const LOOKBACK: Duration = Duration::from_secs(100);
/// What a caller sees when a Policy or a rate limit refuses it. The canary's app has then not been tried.
const REFUSALS: [Status; 4] =
    [Status::Http(403), Status::Http(429), Status::Grpc(7), Status::Grpc(8)];

pub(crate) struct Canary<'a> {
    pub(crate) namespace: &'a Namespace,
    /// The keys of the Service that callers call, and of the canary's own.
    pub(crate) service: &'a str,
    pub(crate) backend: &'a str,
    pub(crate) pods: BTreeSet<&'a PodUid>,
    /// The pods' own ports behind those Services.
    pub(crate) ports: BTreeSet<u32>,
}

/// A failed dial counts as a request that failed.
#[derive(Debug, Clone, Default, PartialEq)]
pub(crate) struct Calls {
    pub(crate) requests: u64,
    pub(crate) failures: u64,
    /// They are not among `requests`.
    pub(crate) refused: u64,
    pub(crate) latency: BTreeMap<u32, u64>,
    /// Left out for a caller that has no connection open any more, and so awaits no answer.
    pub(crate) request_bytes: u64,
    pub(crate) response_bytes: u64,
}

/// Turns the store's slots, which are five seconds wide, into what is new since the last look.
#[derive(Default)]
pub(crate) struct CanaryMeter {
    /// The most that has been seen of each slot. `None` before the first look.
    seen: Option<BTreeMap<Duration, Calls>>,
}

#[derive(Default)]
struct Slot {
    calls: Calls,
    failed_dials: u64,
    /// Requests that a caller's proxy failed because it reached no pod of the canary.
    unsent: u64,
}

impl CanaryMeter {
    /// What has been reported since the last call, of the last `max_age`. The first call returns nothing,
    /// since what it finds may be of an earlier run.
    pub(crate) fn take_new(
        &mut self,
        store: &MetricsStore,
        directory: &Directory,
        canary: &Canary<'_>,
        max_age: Duration,
    ) -> Calls {
        // The member's history is on its way, and must not pass for new calls.
        if !store.holds(canary.namespace) {
            self.seen = None;
            return Calls::default();
        }
        let start = series::window_start(max_age.min(LOOKBACK), store.now());
        let slots = store.canary_slots(directory, canary, start);
        let Some(seen) = &mut self.seen else {
            self.seen = Some(slots);
            return Calls::default();
        };
        seen.retain(|slot, _| *slot >= start);
        let mut new = Calls::default();
        for (slot, calls) in slots {
            let before = seen.entry(slot).or_default();
            let growth = calls.beyond(before);
            before.add(&growth);
            new.add(&growth);
        }
        new
    }
}

impl MetricsStore {
    /// Whether some of the namespace's calls of the last `lookback` may be missing.
    pub(crate) fn is_partial(
        &self,
        directory: &Directory,
        namespace: &Namespace,
        lookback: Duration,
    ) -> bool {
        let start = self.now().saturating_sub(lookback);
        self.with_member(namespace, |member| {
            !member.is_held()
                || self.known_since(member) > start
                || self.lost_since(member, start).is_some()
                || member.unheard(directory, directory.pods_in(namespace), start) > 0
        })
    }

    fn canary_slots(
        &self,
        directory: &Directory,
        canary: &Canary<'_>,
        start: Duration,
    ) -> BTreeMap<Duration, Calls> {
        let shard = self.shards.get(canary.namespace).unwrap_or_default();
        let member = shard.lock();
        let is_current = member.is_of(directory.member(canary.namespace));
        let sets = member.sets().filter(|_| is_current);
        let mut slots = BTreeMap::<Duration, Slot>::new();
        for (observer, set) in sets {
            for (key, series) in set.iter().filter(|(_, series)| series.last_active >= start) {
                let is_unsent = canary.is_unreached_in(key);
                if !is_unsent && !canary.is_called_in(&observer.end, key) {
                    continue;
                }
                for (slot, counters) in series.slots(start) {
                    let slot = slots.entry(slot).or_default();
                    if is_unsent {
                        slot.unsent = slot.unsent.saturating_add(counters.failures);
                        continue;
                    }
                    slot.failed_dials = slot.failed_dials.saturating_add(counters.tcp.failed);
                    slot.calls.add(&Calls::of(counters, series.open > 0));
                }
            }
        }
        slots.into_iter().map(|(start, slot)| (start, slot.into_calls())).collect()
    }
}

impl Canary<'_> {
    /// A meshed pod of the namespace counts its own calls, since it also sees those that never arrive.
    /// The canary's proxy counts everyone else's.
    ///
    /// The store files the failed dials that other members report under the pod that they name. Those
    /// have no port, nor do the dials of a caller that is shut out, and so both are left out here.
    fn is_called_in(&self, observer: &CallEnd, key: &Key) -> bool {
        if key.direction == Direction::Outbound {
            return self.has(&key.peer)
                && [self.service, self.backend].contains(&key.service.as_str());
        }
        let is_from_own_proxy = key.peer.identity.is_some() && key.peer.foreign.is_none();
        self.has(observer)
            && !is_from_own_proxy
            && key.port.is_some_and(|port| self.ports.contains(&port.get().into()))
    }

    fn is_unreached_in(&self, key: &Key) -> bool {
        key.direction == Direction::Outbound
            && key.service == self.backend
            && key.peer == CallEnd::default()
    }

    fn has(&self, end: &CallEnd) -> bool {
        end.pod.as_ref().is_some_and(|(uid, _)| self.pods.contains(uid))
    }
}

impl Slot {
    /// A request whose dial fails is counted both as a failed dial and as unsent.
    fn into_calls(mut self) -> Calls {
        let lost = self.failed_dials.max(self.unsent);
        self.calls.add(&Calls { requests: lost, failures: lost, ..Calls::default() });
        self.calls
    }
}

impl Calls {
    fn of(counters: Counters, is_connected: bool) -> Self {
        let refused = REFUSALS.iter().filter_map(|status| counters.statuses.get(status));
        let refused = refused.fold(0, |sum: u64, count| sum.saturating_add(*count));
        let all = counters.requests.saturating_add(counters.refused_requests);
        Self {
            requests: all.saturating_sub(refused).max(counters.failures),
            refused,
            failures: counters.failures,
            latency: counters.latency,
            request_bytes: if is_connected { counters.tcp.request_bytes } else { 0 },
            response_bytes: counters.tcp.response_bytes,
        }
    }

    pub(crate) fn add(&mut self, other: &Self) {
        let add = |sum: &mut u64, more: u64| *sum = sum.saturating_add(more);
        add(&mut self.requests, other.requests);
        add(&mut self.failures, other.failures);
        add(&mut self.refused, other.refused);
        add(&mut self.request_bytes, other.request_bytes);
        add(&mut self.response_bytes, other.response_bytes);
        for (&bucket, &count) in &other.latency {
            add(self.latency.entry(bucket).or_default(), count);
        }
    }

    /// A slot's sums shrink when one of the canary's pods is deleted, so the difference stops at zero.
    fn beyond(&self, before: &Self) -> Self {
        let latency = self.latency.iter().map(|(&bucket, count)| {
            (bucket, count.saturating_sub(before.latency.get(&bucket).copied().unwrap_or_default()))
        });
        let failures = self.failures.saturating_sub(before.failures);
        Self {
            requests: self.requests.saturating_sub(before.requests).max(failures),
            failures,
            refused: self.refused.saturating_sub(before.refused),
            latency: latency.filter(|(_, count)| *count > 0).collect(),
            request_bytes: self.request_bytes.saturating_sub(before.request_bytes),
            response_bytes: self.response_bytes.saturating_sub(before.response_bytes),
        }
    }
}
