//! Passes the reports of this replica's own proxies on to the other replicas.

use std::{
    collections::{HashMap, HashSet, VecDeque},
    mem::{Discriminant, discriminant},
    sync::Arc,
    time::Duration,
};

use borough_api::keyed_semaphore::{KeyedPermit, KeyedSemaphore};
use borough_api::v1::{
    CounterReport, ProxyArrived, ProxyLeft, ReportRequest, ShareResponse,
    report_request::Message as ProxyMessage, share_response::Message,
};
use borough_config::{Namespace, PodUid};
use parking_lot::Mutex;
use prost::Message as _;
use tokio::{
    sync::{OwnedSemaphorePermit, Semaphore, mpsc},
    time::Instant,
};

use crate::metrics::store::has_failed_dials;

/// The most that may be queued for one replica. One that falls further behind is cut off, so that
/// no proxy waits for it.
const MAX_WAITING_BYTES: usize = 16 << 20;
const OVERHEAD_BYTES: usize = 256;
/// How long reports are kept for a replay. A proxy can reach a replica that has just started before
/// the other replicas do.
const REPLAY_TIME: Duration = Duration::from_secs(10);
const MAX_REPLAY_BYTES_PER_PROXY: usize = 128 << 10;
/// For the recent reports of one member's proxies, and as much again for their latest states.
const MAX_KEPT_BYTES_PER_MEMBER: usize = 8 << 20;

pub(crate) struct ReplicationFeed {
    state: Mutex<State>,
    room_for_recent: KeyedSemaphore<String>,
    room_for_latest: KeyedSemaphore<String>,
}

impl Default for ReplicationFeed {
    fn default() -> Self {
        Self {
            state: Mutex::default(),
            room_for_recent: KeyedSemaphore::new(MAX_KEPT_BYTES_PER_MEMBER),
            room_for_latest: KeyedSemaphore::new(MAX_KEPT_BYTES_PER_MEMBER),
        }
    }
}

#[derive(Default)]
struct State {
    last_stream: u64,
    last_subscriber: u64,
    connected: HashMap<PodUid, ConnectedProxy>,
    subscribers: Vec<Subscriber>,
    is_alone: bool,
}

struct Subscriber {
    id: u64,
    sender: mpsc::UnboundedSender<Waiting>,
    room: Arc<Semaphore>,
    /// The members of whose counters it wants only the failed dials.
    skipped: HashSet<String>,
}

/// What a replica that subscribes later must be told about a proxy.
struct ConnectedProxy {
    stream: u64,
    arrived: ProxyArrived,
    /// The proxy's latest reports of its capture, its trust and its tracing, encoded.
    latest: HashMap<Discriminant<ProxyMessage>, Kept>,
    /// The proxy's recent counter reports, encoded.
    recent: VecDeque<(Instant, Kept)>,
}

/// An encoded message, which counts against its member's room.
struct Kept {
    bytes: Vec<u8>,
    _room: KeyedPermit,
}

/// A queued message. It is kept encoded, which is far smaller.
type Waiting = (Vec<u8>, OwnedSemaphorePermit);

/// Passes on the messages of one stream of one proxy.
pub(crate) struct ProxyRelay<'a> {
    feed: &'a ReplicationFeed,
    pod: PodUid,
    stream: u64,
}

pub(crate) struct Subscription {
    pub(crate) id: u64,
    receiver: mpsc::UnboundedReceiver<Waiting>,
}

impl ReplicationFeed {
    pub(crate) fn relay(&self, pod: &PodUid, arrived: ProxyArrived) -> ProxyRelay<'_> {
        let mut state = self.state.lock();
        state.last_stream += 1;
        let stream = state.last_stream;
        state.broadcast(pod, || Message::Arrived(arrived.clone()));
        state.connected.insert(
            pod.clone(),
            ConnectedProxy { stream, arrived, latest: HashMap::new(), recent: VecDeque::new() },
        );
        ProxyRelay { feed: self, pod: pod.clone(), stream }
    }

    /// Turns the replay buffer off while there is no other replica. One that starts later takes the
    /// whole history instead.
    pub(crate) fn set_alone(&self, is_alone: bool) {
        self.state.lock().is_alone = is_alone;
    }

    /// Returns messages about the proxies that are connected now, and a subscription to all that
    /// follows. A replica that takes the history finds their last reports in that, and needs no
    /// `replay`.
    pub(crate) fn subscribe(
        &self,
        replay: bool,
        skipped: HashSet<String>,
    ) -> (impl Iterator<Item = ShareResponse> + use<>, Subscription) {
        let mut state = self.state.lock();
        let (sender, receiver) = mpsc::unbounded_channel();
        let mut present = Vec::new();
        for (pod, connected) in &state.connected {
            present.push(encoded(pod, Message::Arrived(connected.arrived.clone())));
            present.extend(connected.latest.values().map(|kept| kept.bytes.clone()));
            if replay {
                let is_skipped = skipped.contains(&connected.arrived.namespace);
                let reports = connected.replay();
                present.extend(reports.filter_map(|report| counters(pod, &report, is_skipped)));
            }
        }
        state.last_subscriber += 1;
        let id = state.last_subscriber;
        let room = Arc::new(Semaphore::new(MAX_WAITING_BYTES));
        state.subscribers.push(Subscriber { id, sender, room, skipped });
        let present = present.into_iter().filter_map(|bytes| ShareResponse::decode(&*bytes).ok());
        (present, Subscription { id, receiver })
    }

    /// The subscriber gets the recent reports of each member that it no longer skips.
    pub(crate) fn set_skipped(&self, id: u64, skipped: HashSet<String>) {
        let State { subscribers, connected, .. } = &mut *self.state.lock();
        let Some(place) = subscribers.iter().position(|subscriber| subscriber.id == id) else {
            return;
        };
        let mut wanted = std::mem::replace(&mut subscribers[place].skipped, skipped);
        wanted.retain(|member| !subscribers[place].skipped.contains(member));
        let proxies =
            connected.iter().filter(|(_, proxy)| wanted.contains(&proxy.arrived.namespace));
        for (pod, proxy) in proxies {
            for bytes in proxy.replay().filter_map(|report| counters(pod, &report, false)) {
                if !subscribers[place].offer(bytes) {
                    subscribers.remove(place);
                    return;
                }
            }
        }
    }

    /// The recent reports of one member's proxies, each with its pod and its proxy's instance.
    pub(crate) fn recent_of(&self, member: &Namespace) -> Vec<(PodUid, u64, CounterReport)> {
        let state = self.state.lock();
        let mut recent = Vec::new();
        for (pod, proxy) in &state.connected {
            if proxy.arrived.namespace == member.as_str() {
                let instance = proxy.arrived.hello.as_ref().map_or(0, |hello| hello.instance);
                recent.extend(proxy.replay().map(|report| (pod.clone(), instance, report)));
            }
        }
        recent
    }
}

impl State {
    fn broadcast(&mut self, pod: &PodUid, message: impl FnOnce() -> Message) {
        if self.subscribers.is_empty() {
            return;
        }
        let bytes = encoded(pod, message());
        self.subscribers.retain(|subscriber| subscriber.offer(bytes.clone()));
    }

    fn broadcast_counters(&mut self, pod: &PodUid, report: &CounterReport) {
        let Some(proxy) = self.connected.get(pod) else { return };
        let mut whole = None;
        let mut only_dials = None;
        self.subscribers.retain(|subscriber| {
            let is_skipped = subscriber.skipped.contains(&proxy.arrived.namespace);
            let form = if is_skipped { &mut only_dials } else { &mut whole };
            let bytes = form.get_or_insert_with(|| counters(pod, report, is_skipped));
            bytes.clone().is_none_or(|bytes| subscriber.offer(bytes))
        });
    }
}

impl Subscriber {
    /// Returns false if it has gone, or has fallen too far behind.
    fn offer(&self, bytes: Vec<u8>) -> bool {
        let taken = self.room.clone().try_acquire_many_owned((bytes.len() + OVERHEAD_BYTES) as u32);
        taken.is_ok_and(|taken| self.sender.send((bytes, taken)).is_ok())
    }
}

impl ConnectedProxy {
    fn keep(&self, bytes: Vec<u8>, room: &KeyedSemaphore<String>) -> Option<Kept> {
        let member = self.arrived.namespace.clone();
        Some(Kept { _room: room.try_acquire_many(member, bytes.len() + OVERHEAD_BYTES)?, bytes })
    }

    fn remember(&mut self, report: &CounterReport, room: &KeyedSemaphore<String>) {
        if let Some(kept) = self.keep(report.encode_to_vec(), room) {
            self.recent.push_back((Instant::now(), kept));
        }
        let mut bytes: usize =
            self.recent.iter().map(|(_, report)| report.bytes.len() + OVERHEAD_BYTES).sum();
        while let Some((_, oldest)) = self.recent.pop_front_if(|(at, _)| {
            bytes > MAX_REPLAY_BYTES_PER_PROXY || at.elapsed() > REPLAY_TIME
        }) {
            bytes -= oldest.bytes.len() + OVERHEAD_BYTES;
        }
    }

    fn replay(&self) -> impl Iterator<Item = CounterReport> {
        self.recent.iter().filter_map(|(at, kept)| {
            let mut report = CounterReport::decode(&*kept.bytes).ok()?;
            report.age_millis = report.age_millis.saturating_add(at.elapsed().as_millis() as u64);
            Some(report)
        })
    }
}

impl ProxyRelay<'_> {
    /// Returns false if a later stream of the pod has taken this one's place.
    pub(crate) fn pass_on(&self, report: &ProxyMessage) -> bool {
        let mut state = self.feed.state.lock();
        let is_alone = state.is_alone;
        let Some(connected) =
            state.connected.get_mut(&self.pod).filter(|proxy| proxy.stream == self.stream)
        else {
            return false;
        };
        if matches!(
            report,
            ProxyMessage::Capture(_) | ProxyMessage::Trust(_) | ProxyMessage::Tracing(_)
        ) {
            connected.latest.remove(&discriminant(report));
            let bytes = encoded(&self.pod, passed_on(report));
            if let Some(kept) = connected.keep(bytes, &self.feed.room_for_latest) {
                connected.latest.insert(discriminant(report), kept);
            }
        }
        match report {
            ProxyMessage::Counters(_) if is_alone => connected.recent = VecDeque::new(),
            ProxyMessage::Counters(report) => {
                connected.remember(report, &self.feed.room_for_recent)
            }
            _ => {}
        }
        match report {
            ProxyMessage::Counters(report) => state.broadcast_counters(&self.pod, report),
            _ => state.broadcast(&self.pod, || passed_on(report)),
        }
        true
    }
}

impl Drop for ProxyRelay<'_> {
    fn drop(&mut self) {
        let mut state = self.feed.state.lock();
        if state.connected.get(&self.pod).is_some_and(|proxy| proxy.stream == self.stream) {
            state.connected.remove(&self.pod);
            state.broadcast(&self.pod, || Message::Left(ProxyLeft {}));
        }
    }
}

impl Subscription {
    /// Returns `None` once this subscriber has been cut off for falling behind.
    pub(crate) async fn next(&mut self) -> Option<ShareResponse> {
        ShareResponse::decode(&*self.receiver.recv().await?.0).ok()
    }

    /// The next message, if one is waiting.
    pub(crate) fn waiting(&mut self) -> Option<ShareResponse> {
        ShareResponse::decode(&*self.receiver.try_recv().ok()?.0).ok()
    }
}

fn encoded(pod: &PodUid, message: Message) -> Vec<u8> {
    ShareResponse { pod_uid: pod.to_string(), message: Some(message) }.encode_to_vec()
}

/// A report as a subscriber is sent it. `None` if nothing of it is wanted.
fn counters(pod: &PodUid, report: &CounterReport, is_skipped: bool) -> Option<Vec<u8>> {
    if !is_skipped {
        let message = Some(ProxyMessage::Counters(report.clone()));
        return Some(encoded(pod, Message::Said(ReportRequest { message })));
    }
    let series =
        Vec::from_iter(report.series.iter().filter(|delta| has_failed_dials(delta)).cloned());
    (!series.is_empty()).then(|| encoded(pod, Message::Dials(CounterReport { series, ..*report })))
}

fn passed_on(report: &ProxyMessage) -> Message {
    Message::Said(ReportRequest { message: Some(report.clone()) })
}

#[cfg(test)]
mod tests;
