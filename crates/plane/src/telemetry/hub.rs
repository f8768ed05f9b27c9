//! Passes what this replica's own proxies say on to the other replicas.

use std::{collections::HashMap, mem::discriminant, sync::Arc};

use borough_api::v1::{
    ProxyArrived, ProxyLeft, ReportRequest, ShareResponse, report_request::Message as Said,
    share_response::Message,
};
use borough_config::PodUid;
use parking_lot::Mutex;
use prost::Message as _;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};

/// Of what waits for one replica. A proxy never waits for it.
const MAX_WAITING_BYTES: usize = 16 << 20;
const OVERHEAD_BYTES: usize = 256;

#[derive(Default)]
pub(crate) struct Hub(Mutex<State>);

#[derive(Default)]
struct State {
    last_stream: u64,
    present: HashMap<PodUid, Present>,
    listeners: Vec<(mpsc::UnboundedSender<Waiting>, Arc<Semaphore>)>,
}

/// What a replica that comes later must be told of a proxy.
struct Present {
    stream: u64,
    arrived: ProxyArrived,
    /// The latest of each kind that replaces the one before.
    standing: Vec<Said>,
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
        state.present.insert(pod.clone(), Present { stream, arrived, standing: Vec::new() });
        Relay { hub: self, pod: pod.clone(), stream }
    }

    /// The proxies that are connected now, and all that follows.
    pub(crate) fn subscribe(&self) -> (Vec<ShareResponse>, News) {
        let (mut state, (sender, receiver)) = (self.0.lock(), mpsc::unbounded_channel());
        state.listeners.push((sender, Arc::new(Semaphore::new(MAX_WAITING_BYTES))));
        let present = state.present.iter().flat_map(|(pod, Present { arrived, standing, .. })| {
            let messages = [Message::Arrived(arrived.clone())]
                .into_iter()
                .chain(standing.iter().map(passed_on));
            messages
                .map(|message| ShareResponse { pod_uid: pod.to_string(), message: Some(message) })
        });
        (present.collect(), News(receiver))
    }
}

impl State {
    fn tell(&mut self, pod: &PodUid, message: impl FnOnce() -> Message) {
        if self.listeners.is_empty() {
            return;
        }
        let bytes =
            ShareResponse { pod_uid: pod.to_string(), message: Some(message()) }.encode_to_vec();
        self.listeners.retain(|(sender, room)| {
            let taken = room.clone().try_acquire_many_owned((bytes.len() + OVERHEAD_BYTES) as u32);
            taken.is_ok_and(|taken| sender.send((bytes.clone(), taken)).is_ok())
        });
    }
}

impl Relay<'_> {
    pub(crate) fn pass_on(&self, said: &Said) {
        let mut state = self.hub.0.lock();
        let Some(present) = state.present.get_mut(&self.pod).filter(|it| it.stream == self.stream)
        else {
            return;
        };
        if matches!(said, Said::Capture(_) | Said::Trust(_)) {
            present.standing.retain(|earlier| discriminant(earlier) != discriminant(said));
            present.standing.push(said.clone());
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
        let (relay, (_, mut stalled)) = (hub.relay(&pod, ProxyArrived::default()), hub.subscribe());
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
        assert_eq!((heard, hub.subscribe().0.len()), (15, 2));
        drop(relay);
        assert_eq!(hub.subscribe().0, []);
    }
}
