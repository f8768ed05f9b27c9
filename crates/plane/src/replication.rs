//! Follows the plane's other replicas, so that each has the metrics, the taps and the acks of every
//! proxy, and the loss of one replica loses nothing.

mod feed;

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
        GreetRequest, ReportRequest, ShareGatewaysRequest, ShareRequest, ShareResponse,
        SharedGateway, replica_service_client::ReplicaServiceClient, share_response::Message,
    },
};
use borough_config::{PodUid, ports};
use borough_pki::tls::Keyring;
use tokio::sync::{Notify, mpsc};
use tokio_stream::wrappers::ReceiverStream;
use tokio_util::sync::CancellationToken;
use tonic::{Code, Streaming, transport::Channel};
use tower::BoxError;

pub(crate) use self::feed::ReplicationFeed;
use crate::{
    audit::Audit,
    config::Config,
    controller_status::SharedStatus,
    directory::DirectoryReader,
    freshness::Freshness,
    gateway_reports::GatewaySession,
    ingest::Ingest,
    lifecycle::Lifecycle,
    metrics::store::{Intake, MetricsStore, ReportingPod},
    taps::Taps,
    tasks::Tasks,
};

/// How long a replica that starts waits for the others' history.
pub(crate) const CATCH_UP_TIME_LIMIT: Duration = Duration::from_secs(15);
const RETRY_INTERVAL: Duration = Duration::from_millis(500);
/// How long a replica is still followed after its pod is gone. A pod that was deleted by force
/// serves on for a moment, and its proxies go on reporting to it.
const LINGER: Duration = Duration::from_secs(5);
const NOT_YET: &str = "it has not answered yet";

/// Keeps a connection to each other replica, and records what that replica passes on.
pub(crate) struct Replication {
    pub(crate) config: Arc<Config>,
    pub(crate) keyring: Arc<Keyring>,
    pub(crate) audit: Arc<Audit>,
    pub(crate) directory: DirectoryReader,
    pub(crate) status: SharedStatus,
    pub(crate) freshness: Arc<Freshness>,
    pub(crate) store: Arc<MetricsStore>,
    pub(crate) taps: Arc<Taps>,
    pub(crate) ingest: Arc<Ingest>,
    pub(crate) feed: Arc<ReplicationFeed>,
}

/// The connection to one other replica.
struct ReplicaClient {
    replication: Arc<Replication>,
    pod: String,
    address: SocketAddr,
    /// Cancelled when the replica's pod is no longer listed, or no longer trusted.
    unwanted: CancellationToken,
}

/// `caught_up` fires once each replica that is ready has answered or failed.
pub(crate) async fn keep_listening(
    replication: Arc<Replication>,
    lifecycle: &Lifecycle,
    caught_up: &Notify,
) -> ! {
    let mut directories = replication.directory.subscribe();
    let mut statuses = replication.status.subscribe();
    let mut clients = Tasks::new();
    let mut was_always_alone = true;
    loop {
        let directory = directories.borrow_and_update().clone();
        let own = &replication.config.plane;
        let others = directory.pods_in(&own.namespace).map(|entry| &entry.pod).filter(|pod| {
            own.ordinal_of(&pod.name).is_some()
                && own.has_labelled(&pod.labels)
                && pod.name != replication.config.replica
                && !pod.finished
        });
        // The lineage is part of each task's key. New roots of another lineage thus end the
        // connections that the old ones verified.
        let reach = |address| {
            (SocketAddr::new(address, ports::CONTROL), directory.ca.roots.lineage.clone())
        };
        let wanted: BTreeMap<_, _> = others
            .clone()
            .filter_map(|pod| Some((pod.name.clone(), reach(pod.address?))))
            .collect();
        // A replica that is no longer listed may still run and come back for a replay, so this
        // never becomes true again.
        was_always_alone &= others.clone().next().is_none();
        replication.feed.set_alone(was_always_alone);
        let ready: Vec<_> = others.filter(|pod| pod.is_ready).map(|pod| pod.name.clone()).collect();
        lifecycle.has_other_replica.store(!ready.is_empty(), Ordering::Relaxed);

        let start = |pod, (address, _)| {
            let replication = replication.clone();
            let unwanted = CancellationToken::new();
            let guard = unwanted.clone().drop_guard();
            tokio::spawn(ReplicaClient { replication, pod, address, unwanted }.run());
            async move {
                let _guard = guard;
                std::future::pending().await
            }
        };
        clients.match_to(wanted.clone(), start).await;
        replication.status.send_if_modified(|status| {
            let now = wanted.keys().map(|pod| {
                (
                    pod.clone(),
                    status.replicas.get(pod).cloned().unwrap_or_else(|| Some(NOT_YET.into())),
                )
            });
            let now = now.collect();
            std::mem::replace(&mut status.replicas, now) != status.replicas
        });
        let states = statuses.borrow_and_update().replicas.clone();
        if !ready
            .iter()
            .any(|pod| states.get(pod).is_some_and(|failure| failure.as_deref() == Some(NOT_YET)))
        {
            caught_up.notify_one();
        }
        drop(directory);
        tokio::select! {
            _ = directories.changed() => {}
            _ = statuses.changed() => {}
        }
    }
}

impl ReplicaClient {
    async fn run(self) {
        let lineage = || self.replication.directory.current().ca.roots.lineage.clone();
        let listen = async {
            while !self.unwanted.is_cancelled() {
                let Err(error) = self.listen().await;
                self.set_error(Some(text::printable(&text::root_cause(&*error))));
                tokio::time::sleep(RETRY_INTERVAL).await;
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
        let replication = &self.replication;
        let address: Arc<str> = self.address.to_string().into();
        let channel = channel::to_plane(
            &replication.keyring,
            replication.config.trust_domain.clone(),
            move || channel::dial_tcp(address.clone()),
        );
        let (outbox, requests) = mpsc::channel(1);
        let wants_history = replication.store.is_blank();
        outbox.send(ShareRequest { wants_history, takes_members: true, taps: Vec::new() }).await?;
        let updates = ReplicaServiceClient::new(channel.clone())
            .share(ReceiverStream::new(requests))
            .await?
            .into_inner();
        tokio::select! {
            failed = self.receive(updates, wants_history) => failed,
            failed = self.send_taps(&outbox) => failed,
            failed = self.receive_gateways(channel.clone()) => failed,
            never = self.keep_greeting(channel) => never,
        }
    }

    async fn keep_greeting(&self, channel: Channel) -> ! {
        let freshness = &self.replication.freshness;
        let mut client = ReplicaServiceClient::new(channel);
        loop {
            // A replica of the last release lacks this call. Other failures end the stream of reports too.
            if let Ok(answer) =
                client.greet(GreetRequest { contact: Some(freshness.contact()) }).await
            {
                freshness.hear_from(&self.pod, answer.into_inner().contact.unwrap_or_default());
            }
            tokio::time::sleep(freshness.interval()).await;
        }
    }

    async fn receive(
        &self,
        mut updates: Streaming<ShareResponse>,
        wants_history: bool,
    ) -> Result<Infallible, BoxError> {
        let Replication { store, directory, ingest, audit, .. } = &*self.replication;
        let mut sessions = HashMap::new();
        let mut intake = Intake::of_replica(store, wants_history);
        loop {
            let ShareResponse { pod_uid, message } =
                updates.message().await?.ok_or("it ended the stream")?;
            // `None` for a message that only a later release knows.
            let Some(message) = message else { continue };
            let pod: Option<PodUid> = pod_uid.parse().ok();
            match (message, pod) {
                (Message::Arrived(arrived), Some(pod)) => {
                    let expiry = UNIX_EPOCH.checked_add(Duration::from_secs(arrived.expiry));
                    audit.saw_certificate(&pod, expiry.unwrap_or(UNIX_EPOCH));
                    let reporter =
                        ReportingPod { pod: pod.clone(), namespace: arrived.namespace.parse()? };
                    sessions.insert(
                        pod,
                        ingest.open_session(reporter, &arrived.hello.unwrap_or_default()),
                    );
                }
                (Message::Said(ReportRequest { message: Some(report) }), Some(pod)) => {
                    if let Some(session) = sessions.get(&pod) {
                        session.record(&report, &directory.current());
                    }
                }
                (Message::Left(_), Some(pod)) => drop(sessions.remove(&pod)),
                (message, pod) => {
                    let is_last = matches!(message, Message::Synced(_));
                    let is_theirs = pod.as_ref().is_some_and(|pod| sessions.contains_key(pod));
                    intake.take(pod, message, is_theirs, &directory.current());
                    if is_last {
                        self.set_error(None);
                    }
                }
            }
        }
    }

    async fn receive_gateways(&self, channel: Channel) -> Result<Infallible, BoxError> {
        let mut client = ReplicaServiceClient::new(channel);
        let mut updates = match client.share_gateways(ShareGatewaysRequest {}).await {
            // A replica of the last release serves no gateway.
            Err(status) if status.code() == Code::Unimplemented => std::future::pending().await,
            answer => answer?.into_inner(),
        };
        let mut sessions = HashMap::new();
        loop {
            let SharedGateway { pod_uid, report } =
                updates.message().await?.ok_or("it ended the stream")?;
            let pod: PodUid = pod_uid.parse()?;
            let Some(report) = report else {
                sessions.remove(&pod);
                continue;
            };
            let open = || GatewaySession::passed_on(&self.replication.status, pod.clone());
            sessions.entry(pod.clone()).or_insert_with(open).record(report);
        }
    }

    async fn send_taps(&self, outbox: &mpsc::Sender<ShareRequest>) -> Result<Infallible, BoxError> {
        let taps = &self.replication.taps;
        let mut sent = Vec::new();
        let mut open_taps = taps.subscribe();
        let mut directories = self.replication.directory.subscribe();
        loop {
            let now = taps.shared(&self.replication.directory.current());
            if now != sent {
                sent.clone_from(&now);
                outbox.send(ShareRequest { taps: now, ..ShareRequest::default() }).await?;
            }
            tokio::select! {
                _ = open_taps.changed() => {}
                _ = directories.changed() => {}
            }
        }
    }

    fn set_error(&self, failure: Option<String>) {
        self.replication.status.send_if_modified(|status| {
            !self.unwanted.is_cancelled()
                && status.replicas.insert(self.pod.clone(), failure.clone()) != Some(failure)
        });
    }
}
