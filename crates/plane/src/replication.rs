//! Follows the plane's other replicas, so that each knows of every proxy and has its taps and acks, two
//! have each member's metrics, and the loss of one replica loses nothing.

mod feed;
mod holders;
mod placement;
mod sharing;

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
        GreetRequest, NamespaceList, ReportRequest, ShareGatewaysRequest, ShareRequest,
        ShareResponse, SharedGateway, replica_service_client::ReplicaServiceClient,
        share_response::Message,
    },
};
use borough_cluster::model::Pod;
use borough_config::{PodUid, ports};
use borough_pki::tls::Keyring;
use tokio::sync::{Notify, mpsc};
use tokio_stream::wrappers::ReceiverStream;
use tokio_util::sync::CancellationToken;
use tonic::{Code, Streaming, transport::Channel};
use tower::BoxError;

pub(crate) use self::{feed::ReplicationFeed, holders::Holders};
use self::{holders::Heard, placement::COPIES};
use crate::{
    audit::Audit,
    config::Config,
    controller_status::SharedStatus,
    directory::{Directory, DirectoryReader},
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
    pub(crate) holders: Arc<Holders>,
}

/// The connection to one other replica.
struct ReplicaClient {
    replication: Arc<Replication>,
    pod: String,
    address: SocketAddr,
    /// Cancelled when the replica's pod is no longer listed, or no longer trusted.
    unwanted: CancellationToken,
}

impl Replication {
    fn other_pods<'a>(&'a self, directory: &'a Directory) -> impl Iterator<Item = &'a Pod> + Clone {
        let own = &self.config.plane;
        directory.pods_in(&own.namespace).map(|entry| &*entry.pod).filter(move |pod| {
            own.ordinal_of(&pod.name).is_some()
                && own.has_labelled(&pod.labels)
                && pod.name != self.config.replica
                && !pod.finished
        })
    }

    /// Whether there are more replicas than each member needs.
    fn is_shared(&self) -> bool {
        self.other_pods(&self.directory.current()).count() >= COPIES
    }
}

/// `caught_up` fires once each replica that is ready has answered or failed, and this one has its share.
pub(crate) async fn keep_listening(
    replication: Arc<Replication>,
    lifecycle: &Lifecycle,
    caught_up: &Notify,
) -> ! {
    // A replica that will hold only some members begins with none, and takes each from one holder.
    if replication.is_shared() {
        let directory = replication.directory.current();
        for member in directory.namespaces() {
            replication.store.release(member, &directory);
        }
    }
    let Replication { directory, status, store, feed, holders, .. } = &*replication;
    let sharing = sharing::Sharing { directory, status, store, feed, holders, lifecycle };
    let answered = CancellationToken::new();
    tokio::select! {
        never = follow_others(&replication, lifecycle, &answered) => never,
        never = sharing.keep_own_share(&answered, caught_up) => never,
        never = sharing.hand_over_on_stop() => never,
    }
}

async fn follow_others(
    replication: &Arc<Replication>,
    lifecycle: &Lifecycle,
    answered: &CancellationToken,
) -> ! {
    let mut directories = replication.directory.subscribe();
    let mut statuses = replication.status.subscribe();
    let mut clients = Tasks::new();
    let mut was_always_alone = true;
    loop {
        let directory = directories.borrow_and_update().clone();
        let others = replication.other_pods(&directory);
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
            answered.cancel();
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
        let store = &replication.store;
        let wants_history =
            store.is_blank() && store.lacking().is_empty() && !replication.is_shared();
        let skipped = Some(NamespaceList { namespaces: store.skipped() });
        let first = ShareRequest { skipped, ..ShareRequest::default() };
        outbox.send(ShareRequest { wants_history, takes_members: true, ..first.clone() }).await?;
        let updates = ReplicaServiceClient::new(channel.clone())
            .share(ReceiverStream::new(requests))
            .await?
            .into_inner();
        let heard = replication.holders.connection_to(&self.pod, channel.clone());
        tokio::select! {
            failed = self.receive(updates, wants_history, &heard) => failed,
            failed = self.send_requests(&outbox, first) => failed,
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
        heard: &Heard<'_>,
    ) -> Result<Infallible, BoxError> {
        let Replication { store, directory, ingest, audit, .. } = &*self.replication;
        let mut sessions = HashMap::new();
        let mut holdings = None;
        let mut is_synced = false;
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
                    let reporter = ReportingPod {
                        pod: pod.clone(),
                        namespace: arrived.namespace.parse()?,
                        is_local: false,
                    };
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
                (Message::Dials(report), Some(pod)) => {
                    if let Some(session) = sessions.get(&pod) {
                        session.record_dials(&report, &directory.current());
                    }
                }
                (Message::Holdings(told), _) if is_synced => heard.tells(Some(told)),
                (Message::Holdings(told), _) => holdings = Some(told),
                (Message::Left(_), Some(pod)) => drop(sessions.remove(&pod)),
                (message, pod) => {
                    let is_last = matches!(message, Message::Synced(_));
                    let is_theirs = pod.as_ref().is_some_and(|pod| sessions.contains_key(pod));
                    intake.take(pod, message, is_theirs, &directory.current());
                    if is_last {
                        is_synced = true;
                        heard.tells(holdings.take());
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

    /// Tells the replica whenever this one's taps change, or the members that it skips.
    async fn send_requests(
        &self,
        outbox: &mpsc::Sender<ShareRequest>,
        mut sent: ShareRequest,
    ) -> Result<Infallible, BoxError> {
        let Replication { taps, store, directory, .. } = &*self.replication;
        let mut open_taps = taps.subscribe();
        let mut directories = directory.subscribe();
        let mut holdings = store.subscribe_to_holdings();
        holdings.mark_changed();
        let mut now = sent.clone();
        loop {
            now.taps = taps.shared(&directory.current());
            if now != sent {
                sent.clone_from(&now);
                outbox.send(now.clone()).await?;
            }
            tokio::select! {
                _ = open_taps.changed() => {}
                _ = holdings.changed() => {
                    now.skipped = Some(NamespaceList { namespaces: store.skipped() });
                }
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
