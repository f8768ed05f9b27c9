//! Passes what this replica's own proxies say on to the other replicas.

use std::{
    collections::{HashMap, VecDeque},
    mem::{Discriminant, discriminant},
    sync::Arc,
    time::Duration,
};

use borough_api::v1::{
    CounterReport, ProxyArrived, ProxyLeft, ReportRequest, ShareResponse,
    report_request::Message as Said, share_response::Message,
};
use borough_config::PodUid;
use parking_lot::Mutex;
use prost::Message as _;
use tokio::{
    sync::{OwnedSemaphorePermit, Semaphore, mpsc},
    time::Instant,
};

/// Of what waits for one replica. A proxy never waits for it.
const MAX_WAITING_BYTES: usize = 16 << 20;
const OVERHEAD_BYTES: usize = 256;
/// A proxy can reach a replica that has just started before the other replicas do.
const REPLAY_TIME: Duration = Duration::from_secs(10);
const MAX_REPLAY_BYTES_PER_PROXY: usize = 128 << 10;

#[derive(Default)]
pub(crate) struct Hub(Mutex<State>);

#[derive(Default)]
struct State {
    last_stream: u64,
    present: HashMap<PodUid, Present>,
    listeners: Vec<(mpsc::UnboundedSender<Waiting>, Arc<Semaphore>)>,
    is_alone: bool,
}

/// What a replica that comes later must be told of a proxy.
struct Present {
    stream: u64,
    arrived: ProxyArrived,
    /// The latest of each kind that replaces the one before, encoded.
    standing: HashMap<Discriminant<Said>, Vec<u8>>,
    /// Its last reports, encoded.
    recent: VecDeque<(Instant, Vec<u8>)>,
}

/// Encoded, in which form a report is far smaller.
type Waiting = (Vec<u8>, OwnedSemaphorePermit);

/// One connection of one proxy.
pub(crate) struct Relay<'a> {
    hub: &'a Hub,
    pod: PodUid,
    stream: u64,
}

pub(crate) struct News(mpsc::UnboundedReceiver<Waiting>);

impl Hub {
    pub(crate) fn relay(&self, pod: &PodUid, arrived: ProxyArrived) -> Relay<'_> {
        let mut state = self.0.lock();
        state.last_stream += 1;
        let stream = state.last_stream;
        state.tell(pod, || Message::Arrived(arrived.clone()));
        state.present.insert(
            pod.clone(),
            Present { stream, arrived, standing: HashMap::new(), recent: VecDeque::new() },
        );
        Relay { hub: self, pod: pod.clone(), stream }
    }

    /// With no other replica nobody can ask for a replay: one that comes later takes the history.
    pub(crate) fn set_alone(&self, is_alone: bool) {
        self.0.lock().is_alone = is_alone;
    }

    /// The proxies that are connected now, and all that follows. A replica that takes the history
    /// finds their last reports in that, and needs no `replay`.
    pub(crate) fn subscribe(
        &self,
        replay: bool,
    ) -> (impl Iterator<Item = ShareResponse> + use<>, News) {
        let (mut state, (sender, receiver)) = (self.0.lock(), mpsc::unbounded_channel());
        state.listeners.push((sender, Arc::new(Semaphore::new(MAX_WAITING_BYTES))));
        let present = state.present.iter().flat_map(|(pod, present)| {
            [encoded(pod, Message::Arrived(present.arrived.clone()))]
                .into_iter()
                .chain(present.standing.values().cloned())
                .chain(present.replay().filter(move |_| replay).map(|it| encoded(pod, it)))
        });
        let present = Vec::from_iter(present).into_iter();
        (present.filter_map(|bytes| ShareResponse::decode(&*bytes).ok()), News(receiver))
    }
}

impl State {
    fn tell(&mut self, pod: &PodUid, message: impl FnOnce() -> Message) {
        if self.listeners.is_empty() {
            return;
        }
        let bytes = encoded(pod, message());
        self.listeners.retain(|(sender, room)| {
            let taken = room.clone().try_acquire_many_owned((bytes.len() + OVERHEAD_BYTES) as u32);
            taken.is_ok_and(|taken| sender.send((bytes.clone(), taken)).is_ok())
        });
    }
}

impl Present {
    fn remember(&mut self, report: &CounterReport) {
        self.recent.push_back((Instant::now(), report.encode_to_vec()));
        let mut bytes: usize = self.recent.iter().map(|(_, it)| it.len() + OVERHEAD_BYTES).sum();
        while let Some((_, oldest)) = self.recent.pop_front_if(|(at, _)| {
            bytes > MAX_REPLAY_BYTES_PER_PROXY || at.elapsed() > REPLAY_TIME
        }) {
            bytes -= oldest.len() + OVERHEAD_BYTES;
        }
    }

    fn replay(&self) -> impl Iterator<Item = Message> {
        self.recent.iter().filter_map(|(at, bytes)| {
            let mut report = CounterReport::decode(&**bytes).ok()?;
            report.age_millis = report.age_millis.saturating_add(at.elapsed().as_millis() as u64);
            Some(passed_on(&Said::Counters(report)))
        })
    }
}

impl Relay<'_> {
    pub(crate) fn pass_on(&self, said: &Said) {
        let mut state = self.hub.0.lock();
        let is_alone = state.is_alone;
        let Some(present) = state.present.get_mut(&self.pod).filter(|it| it.stream == self.stream)
        else {
            return;
        };
        if matches!(said, Said::Capture(_) | Said::Trust(_)) {
            present.standing.insert(discriminant(said), encoded(&self.pod, passed_on(said)));
        }
        match said {
            Said::Counters(_) if is_alone => present.recent = VecDeque::new(),
            Said::Counters(report) => present.remember(report),
            _ => {}
        }
        state.tell(&self.pod, || passed_on(said));
    }
}

impl Drop for Relay<'_> {
    fn drop(&mut self) {
        let mut state = self.hub.0.lock();
        if state.present.get(&self.pod).is_some_and(|it| it.stream == self.stream) {
            state.present.remove(&self.pod);
            state.tell(&self.pod, || Message::Left(ProxyLeft {}));
        }
    }
}

impl News {
    /// `None` once something was left out.
    pub(crate) async fn next(&mut self) -> Option<ShareResponse> {
        ShareResponse::decode(&*self.0.recv().await?.0).ok()
    }
}

fn encoded(pod: &PodUid, message: Message) -> Vec<u8> {
    ShareResponse { pod_uid: pod.to_string(), message: Some(message) }.encode_to_vec()
}

fn passed_on(said: &Said) -> Message {
    Message::Said(ReportRequest { message: Some(said.clone()) })
}

#[cfg(test)]
mod tests {
    use borough_api::v1::TrustReport;

    use super::*;

    #[tokio::test]
    async fn a_replica_that_does_not_read_is_cut_off_and_a_later_one_gets_only_what_stands() {
        let (hub, pod) = (Hub::default(), "web".parse().unwrap());
        let (relay, (_, mut stalled)) =
            (hub.relay(&pod, ProxyArrived::default()), hub.subscribe(true));
        for _ in 0..40 {
            relay.pass_on(&Said::Trust(TrustReport {
                signed_under: "x".repeat(1 << 20),
                roots: vec![],
            }));
        }
        let mut heard = 0;
        while stalled.next().await.is_some() {
            heard += 1;
        }
        assert_eq!((heard, hub.subscribe(true).0.count()), (15, 2));
        drop(relay);
        assert_eq!(hub.subscribe(true).0.count(), 0);
    }

    #[tokio::test(start_paused = true)]
    async fn a_replica_that_comes_late_gets_the_last_reports_with_their_age() {
        let (hub, pod) = (Hub::default(), "web".parse().unwrap());
        let relay = hub.relay(&pod, ProxyArrived::default());
        let report = |sequence, age_millis| {
            Said::Counters(CounterReport { sequence, age_millis, ..Default::default() })
        };
        for sequence in 1..=3 {
            relay.pass_on(&report(sequence, 0));
            tokio::time::advance(Duration::from_secs(6)).await;
        }
        let told = |replay| hub.subscribe(replay).0.skip(1).filter_map(|it| it.message);
        assert!(told(true).eq([report(2, 12_000), report(3, 6000)].iter().map(passed_on)));
        assert_eq!(told(false).count(), 0);
        (4..10_000).for_each(|sequence| relay.pass_on(&report(sequence, 0)));
        assert!(told(true).count() <= MAX_REPLAY_BYTES_PER_PROXY / OVERHEAD_BYTES);

        hub.set_alone(true);
        relay.pass_on(&report(10_000, 0));
        assert_eq!(told(true).count(), 0);
    }
}
