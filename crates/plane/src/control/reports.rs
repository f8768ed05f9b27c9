//! Takes a proxy's counters and tapped requests, and tells it which taps to serve.

use std::{
    sync::Arc,
    time::{Duration, UNIX_EPOCH},
};

use borough_api::{
    keyed_semaphore::KeyedSemaphore,
    text,
    v1::{
        ProxyArrived, ReportRequest, ReportResponse, TapOrders,
        report_request::Message as ProxyMessage, report_response::Message as Reply,
        report_service_server::ReportService,
    },
};
use borough_config::PodUid;
use borough_pki::{Verified, tls::Keyring};
use prost::Message;
use tonic::{Request, Response, Status, Streaming};

use super::{Out, Stream, rate_limits::ReportLimiter, respond, send};
use crate::{
    attest::{Attested, check_root_is_trusted},
    directory::DirectoryReader,
    grpc::client_certificate,
    ingest::Ingest,
    replication::ReplicationFeed,
    taps::Taps,
};

const SUPERSEDED_CHECK_INTERVAL: Duration = Duration::from_secs(10);
/// Limits memory, as each stream can hold part of a message. A proxy needs one stream, and its
/// earlier ones end when they are superseded.
const MAX_STREAMS_PER_POD: usize = 4;
const MAX_CAPABILITIES: usize = 64;
const MAX_CAPABILITY_BYTES: usize = 60;

#[derive(Clone)]
pub(crate) struct ReportApi {
    keyring: Arc<Keyring>,
    directory: DirectoryReader,
    ingest: Arc<Ingest>,
    taps: Arc<Taps>,
    feed: Arc<ReplicationFeed>,
    limiter: Arc<ReportLimiter>,
    streams: Arc<KeyedSemaphore<PodUid>>,
}

#[tonic::async_trait]
impl ReportService for ReportApi {
    type ReportStream = Stream<ReportResponse>;

    async fn report(
        &self,
        request: Request<Streaming<ReportRequest>>,
    ) -> Result<Response<Self::ReportStream>, Status> {
        let caller = client_certificate(&request)?.clone();
        let pod = Attested::by_certificate(&caller, &self.directory.current())?;
        let reports = self.clone();
        let permit = self.streams.try_acquire(pod.uid().clone()).ok_or_else(|| {
            Status::resource_exhausted(format!(
                "a pod may have {MAX_STREAMS_PER_POD} streams of reports open"
            ))
        })?;
        Ok(respond(async move |replies| {
            let _permit = permit;
            reports.serve(pod, &caller, request.into_inner(), &replies).await
        }))
    }
}

impl ReportApi {
    pub(crate) fn new(
        keyring: Arc<Keyring>,
        directory: DirectoryReader,
        ingest: Arc<Ingest>,
        taps: Arc<Taps>,
        feed: Arc<ReplicationFeed>,
    ) -> Self {
        let streams = Arc::new(KeyedSemaphore::new(MAX_STREAMS_PER_POD));
        Self { keyring, directory, ingest, taps, feed, limiter: Arc::default(), streams }
    }

    async fn next(
        &self,
        pod: &Attested,
        incoming: &mut Streaming<ReportRequest>,
    ) -> Result<Option<ReportRequest>, Status> {
        self.limiter.await_turn(pod).await;
        Ok(incoming
            .message()
            .await?
            .inspect(|request| self.limiter.charge(pod, request.encoded_len())))
    }

    async fn serve(
        self,
        pod: Attested,
        caller: &Verified,
        mut incoming: Streaming<ReportRequest>,
        replies: &Out<ReportResponse>,
    ) -> Result<(), Status> {
        let Some(ProxyMessage::Hello(mut hello)) =
            self.next(&pod, &mut incoming).await?.and_then(|first| first.message)
        else {
            return Err(Status::invalid_argument("the first message must be hello"));
        };
        hello.version = text::printable(&hello.version);
        // The hello is kept for the other replicas, so what this release cannot use is bounded.
        hello.capabilities.retain(|name| name.len() <= MAX_CAPABILITY_BYTES);
        hello.capabilities.truncate(MAX_CAPABILITIES);
        let Self { taps, feed, .. } = &self;
        let arrived = ProxyArrived {
            namespace: pod.account().namespace.to_string(),
            hello: Some(hello.clone()),
            expiry: caller.peer.not_after.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs(),
        };
        let session = self.ingest.open_session((&pod).into(), &hello);
        let relay = feed.relay(pod.uid(), arrived);
        let mut directories = self.directory.subscribe();
        let mut open_taps = taps.subscribe();
        let mut ordered = TapOrders::default();
        let mut checks = tokio::time::interval(SUPERSEDED_CHECK_INTERVAL);
        open_taps.mark_changed();
        loop {
            let message = tokio::select! {
                message = self.next(&pod, &mut incoming) => {
                    let Some(request) = message? else { return Ok(()) };
                    request.message
                }
                Ok(()) = directories.changed() => None,
                Ok(()) = open_taps.changed() => None,
                _ = checks.tick() => None,
            };
            check_root_is_trusted(caller, &self.keyring)?;
            let directory = self.directory.current();
            let entry = pod.pod(&directory)?;
            // This also happens when another replica passes on an older stream late. The proxy then
            // reconnects, and its new stream is the latest.
            if session.is_superseded() {
                return Err(Status::aborted("another connection speaks for this pod"));
            }
            let reply = match message {
                Some(ProxyMessage::Hello(_)) => {
                    return Err(Status::invalid_argument("hello was said twice"));
                }
                Some(incoming) => {
                    relay.pass_on(&incoming);
                    let Some(sequence) = session.record(incoming, &directory) else { continue };
                    Reply::Acknowledged(sequence)
                }
                None => match taps.orders(entry, &directory) {
                    orders if orders == ordered => continue,
                    orders => {
                        ordered = orders.clone();
                        Reply::Taps(orders)
                    }
                },
            };
            send(replies, ReportResponse { message: Some(reply) }).await?;
        }
    }
}
