//! Takes a proxy's counters and tapped requests, and tells it which taps to serve.

use std::{
    pin::pin,
    sync::Arc,
    time::{Duration, UNIX_EPOCH},
};

use axum::{Router, body::Body, extract::State, routing::post};
use borough_api::{
    batch::MAX_MESSAGE_BYTES,
    keyed_semaphore::KeyedSemaphore,
    text,
    v1::{
        ProxyArrived, ReportRequest, ReportResponse, TapOrders,
        report_request::Message as ProxyMessage, report_response::Message as Reply,
    },
};
use borough_config::PodUid;
use borough_pki::{Verified, tls::Keyring};
use bytes::Bytes;
use futures::TryStreamExt;
use tonic::{Request, Response, Status};

use super::{
    Out, Stream,
    flow_control::Transfers,
    rate_limits::ReportLimiter,
    respond, send,
    wire::{self, Incoming},
};
use crate::{
    attest::{Attested, check_root_is_trusted},
    directory::{Directory, DirectoryReader, Interest},
    grpc::client_certificate,
    ingest::Ingest,
    replication::ReplicationFeed,
    scheduler::{self, Limit},
    taps::Taps,
};

const REPORT: &str = "/borough.v1.ReportService/Report";
/// Any stream may hold so much of a message. A larger one waits for its member's turn.
const SMALL_MESSAGE_BYTES: usize = 4096;
const SUPERSEDED_CHECK_INTERVAL: Duration = Duration::from_secs(10);
/// Limits memory, as each stream can hold part of a message. A proxy needs one stream, and its
/// earlier ones end when they are superseded.
const MAX_STREAMS_PER_POD: usize = 4;
const MAX_CAPABILITIES: usize = 64;
const MAX_CAPABILITY_BYTES: usize = 60;

pub(crate) struct ReportApi {
    keyring: Arc<Keyring>,
    directory: DirectoryReader,
    ingest: Arc<Ingest>,
    taps: Arc<Taps>,
    feed: Arc<ReplicationFeed>,
    limiter: ReportLimiter,
    streams: KeyedSemaphore<PodUid>,
    transfers: Transfers,
}

pub(super) fn route(router: Router, reports: ReportApi) -> Router {
    let report = async |State(reports): State<Arc<ReportApi>>, request: hyper::Request<Body>| {
        wire::response(reports.report(Request::from_http(request)))
    };
    router.route(REPORT, post(report).with_state(Arc::new(reports)))
}

impl ReportApi {
    pub(crate) fn new(
        keyring: Arc<Keyring>,
        directory: DirectoryReader,
        ingest: Arc<Ingest>,
        taps: Arc<Taps>,
        feed: Arc<ReplicationFeed>,
    ) -> Self {
        Self {
            keyring,
            directory,
            ingest,
            taps,
            feed,
            limiter: ReportLimiter::default(),
            streams: KeyedSemaphore::new(MAX_STREAMS_PER_POD),
            transfers: Transfers::new(Limit::Reports),
        }
    }

    fn report(self: Arc<Self>, request: Request<Body>) -> Result<Response<Stream<Bytes>>, Status> {
        let caller = client_certificate(&request)?.clone();
        let pod = Attested::by_certificate(&caller, &self.directory.current())?;
        let permit = self.streams.try_acquire(pod.uid().clone()).ok_or_else(|| {
            scheduler::record_hit(Limit::Reports);
            Status::resource_exhausted(format!(
                "a pod may have {MAX_STREAMS_PER_POD} streams of reports open"
            ))
        })?;
        Ok(respond(async move |replies| {
            let _permit = permit;
            self.serve(pod, &caller, Incoming::new(request.into_inner()), &replies).await
        }))
    }

    async fn next(
        &self,
        pod: &Attested,
        incoming: &mut Incoming,
    ) -> Result<Option<ReportRequest>, Status> {
        let Some(length) = incoming.next_length(MAX_MESSAGE_BYTES).await? else { return Ok(None) };
        self.limiter.await_turn(pod).await;
        self.limiter.charge(pod, length);
        if length <= SMALL_MESSAGE_BYTES {
            return incoming.message(length).await.map(Some);
        }
        let member = &pod.account().namespace;
        Box::pin(self.transfers.large(member, incoming.message(length))).await.map(Some)
    }

    /// A pod that does not run costs its member nothing, so the plane keeps nothing for it.
    async fn await_address(&self, pod: &Attested) {
        let has_none = |directory: &Directory| {
            pod.pod(directory).is_ok_and(|entry| entry.pod.address.is_none())
        };
        let _ = self.directory.subscribe().wait_for(|directory| !has_none(directory)).await;
    }

    async fn serve(
        &self,
        pod: Attested,
        caller: &Verified,
        incoming: Incoming,
        replies: &Out<Bytes>,
    ) -> Result<(), Status> {
        Box::pin(self.await_address(&pod)).await;
        // As a stream, it keeps the part of a message that it has read when another event comes first.
        let mut incoming = pin!(futures::stream::try_unfold(incoming, |mut incoming| async {
            let request = self.next(&pod, &mut incoming).await?;
            Ok::<_, Status>(request.map(|request| (request, incoming)))
        }));
        let Some(ProxyMessage::Hello(mut hello)) =
            incoming.try_next().await?.and_then(|first| first.message)
        else {
            return Err(Status::invalid_argument("the first message must be hello"));
        };
        hello.version = text::printable(&hello.version);
        // The hello is kept for the other replicas, so what this release cannot use is bounded.
        hello.capabilities.retain(|name| name.len() <= MAX_CAPABILITY_BYTES);
        hello.capabilities.truncate(MAX_CAPABILITIES);
        let Self { taps, feed, .. } = self;
        let arrived = ProxyArrived {
            namespace: pod.account().namespace.to_string(),
            hello: Some(hello.clone()),
            expiry: caller.peer.not_after.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs(),
        };
        let session = self.ingest.open_session((&pod).into(), &hello);
        let relay = feed.relay(pod.uid(), arrived);
        let namespace = &pod.account().namespace;
        let subscription = self.directory.subscribe_pod(namespace, pod.uid(), Interest::Nothing);
        let mut open_taps = taps.subscribe();
        let mut ordered = TapOrders::default();
        let mut checks = tokio::time::interval(SUPERSEDED_CHECK_INTERVAL);
        open_taps.mark_changed();
        loop {
            let message = tokio::select! {
                message = incoming.try_next() => {
                    let Some(request) = message? else { return Ok(()) };
                    request.message
                }
                () = subscription.changed() => None,
                Ok(()) = open_taps.changed() => None,
                _ = checks.tick() => None,
            };
            check_root_is_trusted(caller, &self.keyring)?;
            let directory = self.directory.current();
            let entry = pod.pod(&directory)?;
            // This also happens when another replica passes on an older stream late. The proxy then
            // reconnects, and its new stream is the latest.
            if session.is_superseded() {
                return Err(superseded());
            }
            let reply = match message {
                Some(ProxyMessage::Hello(_)) => {
                    return Err(Status::invalid_argument("hello was said twice"));
                }
                Some(incoming) => {
                    // It is recorded first. A replica that subscribes in between would otherwise find it
                    // neither in the handover nor in the feed.
                    let sequence = session.record(&incoming, &directory);
                    if !relay.pass_on(&incoming) {
                        return Err(superseded());
                    }
                    let Some(sequence) = sequence else { continue };
                    Reply::Acknowledged(sequence)
                }
                None => match taps.orders(entry, &directory) {
                    orders if orders == ordered => continue,
                    orders => {
                        // An order can list other pods, and must then follow them.
                        let is_tapped = orders != TapOrders::default();
                        let interest =
                            if is_tapped { Interest::Everything } else { Interest::Nothing };
                        subscription.set_interest(interest);
                        ordered = orders.clone();
                        Reply::Taps(orders)
                    }
                },
            };
            drop(directory);
            send(replies, wire::framed(&ReportResponse { message: Some(reply) })).await?;
        }
    }
}

fn superseded() -> Status {
    Status::aborted("another connection speaks for this pod")
}
