//! Listens to the plane's other replicas, so that each has the figures, the taps and the
//! acknowledgements of every proxy, and the loss of one loses nothing.

use std::{
    collections::{BTreeMap, HashMap},
    convert::Infallible,
    net::SocketAddr,
    sync::{Arc, atomic::Ordering},
    time::{Duration, UNIX_EPOCH},
};

use borough_api::{
    channel, text,
    v1::{
        ReportRequest, ShareRequest, ShareResponse, replica_service_client::ReplicaServiceClient,
        share_response::Message,
    },
};
use borough_config::{PodUid, ports};
use tokio::sync::{Notify, mpsc};
use tokio_stream::wrappers::ReceiverStream;
use tokio_util::sync::CancellationToken;
use tonic::Streaming;
use tower::BoxError;

use crate::{
    Plane, Stage,
    tasks::Tasks,
    telemetry::{Speaker, Telemetry},
};

/// How long a replica that starts waits for the others' history.
pub(crate) const CATCH_UP_TIME_LIMIT: Duration = Duration::from_secs(15);
const RETRY: Duration = Duration::from_millis(500);
/// A pod that was deleted by force serves on for a moment, and its proxies go on reporting to it.
const LINGER: Duration = Duration::from_secs(5);
const NOT_YET: &str = "it has not answered yet";

struct Listener {
    plane: Arc<Plane>,
    telemetry: Arc<Telemetry>,
    pod: String,
    address: SocketAddr,
    /// The replica's pod is no longer listed, or no longer trusted.
    unwanted: CancellationToken,
}

/// `caught_up` fires once each replica that is ready has answered or failed.
pub(crate) async fn keep_listening(
    plane: &Arc<Plane>,
    telemetry: &Arc<Telemetry>,
    stage: &Stage,
    caught_up: &Notify,
) -> ! {
    let (mut directories, mut boards, mut listeners) =
        (plane.directory.subscribe(), plane.board.subscribe(), Tasks::new());
    let mut was_always_alone = true;
    loop {
        let (directory, own) = (directories.borrow_and_update().clone(), &plane.config.plane);
        let others = directory.pods_in(&own.namespace).map(|entry| &entry.pod).filter(|pod| {
            own.ordinal_of(&pod.name).is_some()
                && own.has_labelled(&pod.labels)
                && pod.name != plane.config.replica
                && !pod.finished
        });
        // A new lineage voids the roots that the old connections were verified by.
        let reach = |address| {
            (SocketAddr::new(address, ports::CONTROL), directory.ca.roots.lineage.clone())
        };
        let wanted: BTreeMap<_, _> = others
            .clone()
            .filter_map(|pod| Some((pod.name.clone(), reach(pod.address?))))
            .collect();
        // One that is no longer listed may still run, and come back with a gap.
        was_always_alone &= others.clone().next().is_none();
        telemetry.hub.set_alone(was_always_alone);
        let ready: Vec<_> = others.filter(|pod| pod.is_ready).map(|pod| pod.name.clone()).collect();
        stage.has_company.store(!ready.is_empty(), Ordering::Relaxed);

        let start = |pod, (address, _)| {
            let (plane, telemetry, unwanted) =
                (plane.clone(), telemetry.clone(), CancellationToken::new());
            let guard = unwanted.clone().drop_guard();
            tokio::spawn(Listener { plane, telemetry, pod, address, unwanted }.run());
            async move {
                let _guard = guard;
                std::future::pending().await
            }
        };
        listeners.match_to(wanted.clone(), start).await;
        plane.board.send_if_modified(|board| {
            let now = wanted.keys().map(|pod| {
                (
                    pod.clone(),
                    board.replicas.get(pod).cloned().unwrap_or_else(|| Some(NOT_YET.into())),
                )
            });
            let now = now.collect();
            std::mem::replace(&mut board.replicas, now) != board.replicas
        });
        let states = boards.borrow_and_update().replicas.clone();
        if !ready
            .iter()
            .any(|pod| states.get(pod).is_some_and(|failure| failure.as_deref() == Some(NOT_YET)))
        {
            caught_up.notify_one();
        }
        drop(directory);
        tokio::select! {
            _ = directories.changed() => {}
            _ = boards.changed() => {}
        }
    }
}

impl Listener {
    async fn run(self) {
        let lineage = || self.plane.directory().ca.roots.lineage.clone();
        let listen = async {
            while !self.unwanted.is_cancelled() {
                let Err(error) = self.listen().await;
                self.note(Some(text::printable(&text::root_cause(&*error))));
                tokio::time::sleep(RETRY).await;
            }
        };
        let first = lineage();
        let linger = async {
            self.unwanted.cancelled().await;
            if lineage() == first {
                tokio::time::sleep(LINGER).await;
            }
        };
        tokio::select! {
            () = listen => {}
            () = linger => {}
        }
    }

    async fn listen(&self) -> Result<Infallible, BoxError> {
        let (plane, address): (_, Arc<str>) = (&self.plane, self.address.to_string().into());
        let channel =
            channel::to_plane(&plane.keyring, plane.config.trust_domain.clone(), move || {
                channel::dial_tcp(address.clone())
            });
        let ((outbox, requests), wants_history) =
            (mpsc::channel(1), self.telemetry.store.is_blank());
        outbox.send(ShareRequest { wants_history, taps: Vec::new() }).await?;
        let news = ReplicaServiceClient::new(channel)
            .share(ReceiverStream::new(requests))
            .await?
            .into_inner();
        tokio::select! {
            failed = self.take_in(news, wants_history) => failed,
            failed = self.send_taps(&outbox) => failed,
        }
    }

    async fn take_in(
        &self,
        mut news: Streaming<ShareResponse>,
        wants_history: bool,
    ) -> Result<Infallible, BoxError> {
        let (store, mut hearings, mut takes_slots) = (&self.telemetry.store, HashMap::new(), false);
        loop {
            let ShareResponse { pod_uid, message } =
                news.message().await?.ok_or("it ended the stream")?;
            if let Some(Message::Synced(synced)) = message {
                if wants_history {
                    store.take_synced(&synced);
                }
                self.note(None);
                continue;
            }
            let pod: PodUid = pod_uid.parse()?;
            match message {
                Some(Message::Arrived(arrived)) => {
                    let expiry = UNIX_EPOCH.checked_add(Duration::from_secs(arrived.expiry));
                    self.plane.audit.saw_certificate(&pod, expiry.unwrap_or(UNIX_EPOCH));
                    let speaker =
                        Speaker { pod: pod.clone(), namespace: arrived.namespace.parse()? };
                    hearings.insert(
                        pod,
                        self.telemetry.hear(speaker, &arrived.hello.unwrap_or_default()),
                    );
                }
                Some(Message::Said(ReportRequest { message: Some(said) })) => {
                    hearings
                        .get(&pod)
                        .and_then(|hearing| hearing.take(said, &self.plane.directory()));
                }
                Some(Message::Left(_)) => drop(hearings.remove(&pod)),
                Some(Message::Record(record)) => {
                    takes_slots =
                        store.take_record(&pod, &record, wants_history, hearings.contains_key(&pod))
                }
                Some(Message::Series(series)) => {
                    store.take_series(&pod, series, takes_slots, hearings.contains_key(&pod))
                }
                // Of a later release.
                _ => {}
            }
        }
    }

    async fn send_taps(&self, outbox: &mpsc::Sender<ShareRequest>) -> Result<Infallible, BoxError> {
        let (taps, mut sent) = (&self.telemetry.taps, Vec::new());
        let (mut open_taps, mut directories) = (taps.subscribe(), self.plane.directory.subscribe());
        loop {
            let now = taps.shared(&self.plane.directory());
            if now != sent {
                sent.clone_from(&now);
                outbox.send(ShareRequest { wants_history: false, taps: now }).await?;
            }
            tokio::select! {
                _ = open_taps.changed() => {}
                _ = directories.changed() => {}
            }
        }
    }

    fn note(&self, failure: Option<String>) {
        self.plane.board.send_if_modified(|board| {
            !self.unwanted.is_cancelled()
                && board.replicas.insert(self.pod.clone(), failure.clone()) != Some(failure)
        });
    }
}
