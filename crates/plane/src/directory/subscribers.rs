//! Wakes the streams of those proxies that a change of the directory concerns.
//!
//! A stream that wakes sends all that its proxy lacks, so a proxy's view is always one that the plane
//! has had. This module decides only when. One kind of change may reach a proxy late: which meshed pods
//! are ready, in a Service that the proxy does not use. A *sweep* spreads that at a fixed rate.

#[cfg(test)]
mod tests;

use std::{
    collections::{BTreeSet, HashMap, VecDeque},
    sync::Arc,
    time::Duration,
};

use borough_api::catalog::{Service, digest::key_hash};
use borough_config::{Namespace, PodUid};
use parking_lot::Mutex;
use tokio::sync::Notify;

use super::{Directory, changes::Changes, differences::Difference};

/// 2,000 streams a second. A small plane's proxies thus all hear of everything at once.
const STREAMS_PER_STEP: usize = 20;
const STEP_INTERVAL: Duration = Duration::from_millis(10);

/// What a stream wants to hear of, besides its own pod and whom to trust.
pub(crate) enum Interest {
    Nothing,
    /// The catalog, and without delay the Services whose keys have these hashes.
    Services(Vec<u32>),
    /// Every new directory.
    Everything,
}

#[derive(Clone, Default)]
pub(super) struct Subscribers(Arc<Mutex<State>>);

/// One stream's place among the subscribers, until it is dropped.
pub(crate) struct PodSubscription {
    subscribers: Subscribers,
    id: u64,
    wake: Arc<Notify>,
}

#[derive(Default)]
struct State {
    last_id: u64,
    by_id: HashMap<u64, Subscriber>,
    /// Those that the sweep has yet to wake, in their order.
    waiting: VecDeque<u64>,
    is_sweeping: bool,
    /// For each Service of which some proxies have an older state, the UIDs of the endpoints that all
    /// of those states have.
    lasting_endpoints: HashMap<Arc<str>, BTreeSet<String>>,
}

struct Subscriber {
    namespace: Namespace,
    pod: PodUid,
    interest: Interest,
    wake: Arc<Notify>,
    is_waiting: bool,
}

impl Subscribers {
    pub(super) fn add(
        &self,
        namespace: Namespace,
        pod: PodUid,
        interest: Interest,
    ) -> PodSubscription {
        let wake = Arc::<Notify>::default();
        let mut state = self.0.lock();
        state.last_id += 1;
        let id = state.last_id;
        let subscriber =
            Subscriber { namespace, pod, interest, wake: wake.clone(), is_waiting: false };
        state.by_id.insert(id, subscriber);
        PodSubscription { subscribers: self.clone(), id, wake }
    }

    /// Call it once `now` is published. Returns how many it has woken at once.
    pub(super) fn wake(&self, before: &Directory, now: &Directory) -> usize {
        let changes = Changes::between(before, now);
        let changed = BTreeSet::from_iter(changes.services.iter().map(|it| key_hash(it.key)));
        let state = &mut *self.0.lock();
        let is_urgent = changes.is_for_everyone
            || changes.has_other_meshed_pods
            || !changes.services.iter().all(|service| state.can_wait(service));

        let mut woken = 0;
        // They are woken last, so that they do not hold up the proxies that use the Service.
        let mut bystanders = Vec::new();
        for (id, subscriber) in &mut state.by_id {
            if subscriber.uses_any_of(&changed)
                || changes.concern(&subscriber.namespace, &subscriber.pod)
            {
                subscriber.wake.notify_one();
                woken += 1;
            } else if matches!(subscriber.interest, Interest::Nothing) {
                continue;
            } else if is_urgent {
                bystanders.push(&subscriber.wake);
            } else if !changed.is_empty() && !subscriber.is_waiting {
                subscriber.is_waiting = true;
                state.waiting.push_back(*id);
            }
        }
        for wake in &bystanders {
            wake.notify_one();
        }
        if is_urgent || state.waiting.is_empty() {
            state.lasting_endpoints.clear();
        }
        if !state.waiting.is_empty() && !state.is_sweeping {
            state.is_sweeping = true;
            tokio::spawn(self.clone().sweep());
        }
        woken + bystanders.len()
    }

    async fn sweep(self) {
        // It makes up for the steps that a busy plane has missed, so that the sweep takes no longer.
        let mut steps = tokio::time::interval(STEP_INTERVAL);
        loop {
            steps.tick().await;
            if !self.0.lock().take_step() {
                return;
            }
        }
    }
}

impl State {
    /// Whether a proxy that has an older state of the Service could begin to use that.
    fn can_wait(&mut self, change: &Difference<'_, Arc<str>, Arc<Service>>) -> bool {
        let Some((before, now)) = change.before.zip(change.now) else { return false };
        if !differ_only_in_ready_meshed_pods(before, now) {
            return false;
        }
        let all = || before.endpoints.keys().cloned().collect();
        let lasting = self.lasting_endpoints.entry(change.key.clone()).or_insert_with(all);
        lasting.retain(|uid| before.endpoints.get(uid) == now.endpoints.get(uid));
        !lasting.is_empty()
    }

    /// Returns whether the sweep goes on. It does for one step after its last, which keeps to the rate.
    fn take_step(&mut self) -> bool {
        let count = self.waiting.len().min(STREAMS_PER_STEP);
        for id in self.waiting.drain(..count) {
            if let Some(subscriber) = self.by_id.get_mut(&id) {
                subscriber.is_waiting = false;
                subscriber.wake.notify_one();
            }
        }
        if self.waiting.is_empty() {
            self.lasting_endpoints.clear();
        }
        self.is_sweeping = count > 0;
        self.is_sweeping
    }
}

/// Nothing in such a change decides between the mesh and plaintext, or whether an address is a member's.
///
/// The endpoints of a Service that has opted out take their addresses out of the mesh. Those of a
/// headless one are its DNS answer, and under a `Local` policy one endpoint cannot stand in for another.
fn differ_only_in_ready_meshed_pods(before: &Service, now: &Service) -> bool {
    let spec = &now.spec;
    let [plain_before, plain_now] = [before, now]
        .map(|service| service.endpoints.values().filter(|endpoint| endpoint.spiffe_id.is_empty()));
    before.spec == *spec
        && (spec.by_address || spec.imported)
        && !spec.headless
        && !spec.node_local
        && plain_before.eq(plain_now)
}

impl Subscriber {
    fn uses_any_of(&self, hashes: &BTreeSet<u32>) -> bool {
        match &self.interest {
            Interest::Nothing => false,
            Interest::Services(used) => {
                !hashes.is_empty() && used.iter().any(|hash| hashes.contains(hash))
            }
            Interest::Everything => true,
        }
    }
}

impl PodSubscription {
    /// Returns once the directory has changed for this stream, since it last returned.
    pub(crate) async fn changed(&self) {
        self.wake.notified().await;
    }

    /// This counts as a change, as the stream may just have missed one that it now wants.
    pub(crate) fn set_interest(&self, interest: Interest) {
        if let Some(subscriber) = self.subscribers.0.lock().by_id.get_mut(&self.id) {
            subscriber.interest = interest;
        }
        self.wake.notify_one();
    }
}

impl Drop for PodSubscription {
    fn drop(&mut self) {
        self.subscribers.0.lock().by_id.remove(&self.id);
    }
}
