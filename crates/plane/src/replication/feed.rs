//! Passes the reports of this replica's own proxies on to the other replicas.

use std::{
    collections::{HashMap, VecDeque},
    mem::{Discriminant, discriminant},
    sync::Arc,
    time::Duration,
};

use borough_api::keyed_semaphore::{KeyedPermit, KeyedSemaphore};
use borough_api::v1::{
    CounterReport, ProxyArrived, ProxyLeft, ReportRequest, ShareResponse,
    report_request::Message as ProxyMessage, share_response::Message,
};
use borough_config::PodUid;
use parking_lot::Mutex;
use prost::Message as _;
use tokio::{
    sync::{OwnedSemaphorePermit, Semaphore, mpsc},
    time::Instant,
};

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
    connected: HashMap<PodUid, ConnectedProxy>,
    subscribers: Vec<(mpsc::UnboundedSender<Waiting>, Arc<Semaphore>)>,
    is_alone: bool,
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

pub(crate) struct Subscription(mpsc::UnboundedReceiver<Waiting>);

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
    ) -> (impl Iterator<Item = ShareResponse> + use<>, Subscription) {
        let mut state = self.state.lock();
        let (sender, receiver) = mpsc::unbounded_channel();
        state.subscribers.push((sender, Arc::new(Semaphore::new(MAX_WAITING_BYTES))));
        let connected = state.connected.iter().flat_map(|(pod, connected)| {
            [encoded(pod, Message::Arrived(connected.arrived.clone()))]
                .into_iter()
                .chain(connected.latest.values().map(|kept| kept.bytes.clone()))
                .chain(
                    connected.replay().filter(move |_| replay).map(|message| encoded(pod, message)),
                )
        });
        let connected = Vec::from_iter(connected).into_iter();
        (connected.filter_map(|bytes| ShareResponse::decode(&*bytes).ok()), Subscription(receiver))
    }
}

impl State {
    fn broadcast(&mut self, pod: &PodUid, message: impl FnOnce() -> Message) {
        if self.subscribers.is_empty() {
            return;
        }
        let bytes = encoded(pod, message());
        self.subscribers.retain(|(sender, room)| {
            let taken = room.clone().try_acquire_many_owned((bytes.len() + OVERHEAD_BYTES) as u32);
            taken.is_ok_and(|taken| sender.send((bytes.clone(), taken)).is_ok())
        });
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

    fn replay(&self) -> impl Iterator<Item = Message> {
        self.recent.iter().filter_map(|(at, kept)| {
            let mut report = CounterReport::decode(&*kept.bytes).ok()?;
            report.age_millis = report.age_millis.saturating_add(at.elapsed().as_millis() as u64);
            Some(passed_on(&ProxyMessage::Counters(report)))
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
        state.broadcast(&self.pod, || passed_on(report));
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
        ShareResponse::decode(&*self.0.recv().await?.0).ok()
    }
}

fn encoded(pod: &PodUid, message: Message) -> Vec<u8> {
    ShareResponse { pod_uid: pod.to_string(), message: Some(message) }.encode_to_vec()
}

fn passed_on(report: &ProxyMessage) -> Message {
    Message::Said(ReportRequest { message: Some(report.clone()) })
}

#[cfg(test)]
mod tests {
    use borough_api::v1::TrustReport;

    use super::*;

    #[tokio::test]
    async fn a_replica_that_does_not_read_is_cut_off_and_a_later_one_gets_only_what_stands() {
        let feed = ReplicationFeed::default();
        let pod = "web".parse().unwrap();
        let relay = feed.relay(&pod, ProxyArrived::default());
        let (_, mut stalled) = feed.subscribe(true);
        for _ in 0..40 {
            relay.pass_on(&ProxyMessage::Trust(TrustReport {
                signed_under: "x".repeat(1 << 20),
                roots: vec![],
            }));
        }
        let mut received = 0;
        while stalled.next().await.is_some() {
            received += 1;
        }
        assert_eq!((received, feed.subscribe(true).0.count()), (15, 2));
        drop(relay);
        assert_eq!(feed.subscribe(true).0.count(), 0);
    }

    #[test]
    fn a_members_proxies_share_the_room_for_what_is_kept_and_another_member_has_its_own() {
        let feed = ReplicationFeed::default();
        let large = TrustReport { signed_under: "x".repeat(1 << 20), roots: vec![] };
        let members = ["noisy"; 20].into_iter().chain(["quiet"]).enumerate();
        let relays = members.map(|(number, member)| {
            let arrived = ProxyArrived { namespace: member.into(), ..ProxyArrived::default() };
            let relay = feed.relay(&format!("{member}-{number}").parse().unwrap(), arrived);
            relay.pass_on(&ProxyMessage::Trust(large.clone()));
            relay
        });
        let _relays = Vec::from_iter(relays);
        let said = feed.subscribe(true).0;
        let said = said.filter(|shared| matches!(shared.message, Some(Message::Said(_))));
        let pods = Vec::from_iter(said.map(|shared| shared.pod_uid));
        assert!(pods.len() == 8 && pods.contains(&"quiet-20".to_owned()), "{pods:?}");
    }

    #[tokio::test(start_paused = true)]
    async fn a_replica_that_comes_late_gets_the_last_reports_with_their_age() {
        let feed = ReplicationFeed::default();
        let pod = "web".parse().unwrap();
        let relay = feed.relay(&pod, ProxyArrived::default());
        let report = |sequence, age_millis| {
            ProxyMessage::Counters(CounterReport { sequence, age_millis, ..Default::default() })
        };
        for sequence in 1..=3 {
            relay.pass_on(&report(sequence, 0));
            tokio::time::advance(Duration::from_secs(6)).await;
        }
        let replayed =
            |replay| feed.subscribe(replay).0.skip(1).filter_map(|response| response.message);
        assert!(replayed(true).eq([report(2, 12_000), report(3, 6000)].iter().map(passed_on)));
        assert_eq!(replayed(false).count(), 0);
        assert!((4..10_000).all(|sequence| relay.pass_on(&report(sequence, 0))));
        assert!(replayed(true).count() <= MAX_REPLAY_BYTES_PER_PROXY / OVERHEAD_BYTES);

        feed.set_alone(true);
        relay.pass_on(&report(10_000, 0));
        assert_eq!(replayed(true).count(), 0);
    }
}
