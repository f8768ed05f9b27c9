//! Takes a proxy's counters and tapped requests, and tells it which taps to serve.

use std::{
    sync::Arc,
    time::{Duration, UNIX_EPOCH},
};

use borough_api::{
    keyed_semaphore::KeyedSemaphore,
    text,
    v1::{
        ProxyArrived, ReportRequest, ReportResponse, TapOrders, report_request::Message as Said,
        report_response::Message as Reply, report_service_server::ReportService,
    },
};
use borough_config::PodUid;
use borough_pki::Verified;
use prost::Message;
use tonic::{Request, Response, Status, Streaming};

use super::{
    Attested, Out, Stream,
    attest::{certified, still_holds},
    ration::Pace,
    respond, send,
};
use crate::{Plane, telemetry::Telemetry};

const SUPERSEDED_CHECK_INTERVAL: Duration = Duration::from_secs(10);
/// Each can hold part of a message. A proxy needs one, and its earlier ones end when they are superseded.
const MAX_STREAMS_PER_POD: usize = 4;
const MAX_CAPABILITIES: usize = 64;
const MAX_CAPABILITY_BYTES: usize = 60;

#[derive(Clone)]
pub(super) struct Reports {
    telemetry: Arc<Telemetry>,
    plane: Arc<Plane>,
    pace: Arc<Pace>,
    streams: Arc<KeyedSemaphore<PodUid>>,
}

#[tonic::async_trait]
impl ReportService for Reports {
    type ReportStream = Stream<ReportResponse>;

    async fn report(
        &self,
        request: Request<Streaming<ReportRequest>>,
    ) -> Result<Response<Self::ReportStream>, Status> {
        let pod = Attested::by_certificate(&request, &self.plane.directory())?;
        let (reports, caller) = (self.clone(), certified(&request)?.clone());
        let place = self.streams.try_acquire(pod.uid().clone()).ok_or_else(|| {
            Status::resource_exhausted(format!(
                "a pod may have {MAX_STREAMS_PER_POD} streams of reports open"
            ))
        })?;
        Ok(respond(async move |replies| {
            let _place = place;
            reports.converse(pod, &caller, request.into_inner(), &replies).await
        }))
    }
}

impl Reports {
    pub(super) fn new(telemetry: Arc<Telemetry>, plane: Arc<Plane>) -> Self {
        let streams = Arc::new(KeyedSemaphore::new(MAX_STREAMS_PER_POD));
        Self { telemetry, plane, pace: Arc::default(), streams }
    }

    async fn next(
        &self,
        pod: &Attested,
        said: &mut Streaming<ReportRequest>,
    ) -> Result<Option<ReportRequest>, Status> {
        self.pace.await_turn(pod).await;
        Ok(said.message().await?.inspect(|request| self.pace.charge(pod, request.encoded_len())))
    }

    async fn converse(
        self,
        pod: Attested,
        caller: &Verified,
        mut said: Streaming<ReportRequest>,
        replies: &Out<ReportResponse>,
    ) -> Result<(), Status> {
        let Some(Said::Hello(mut hello)) =
            self.next(&pod, &mut said).await?.and_then(|first| first.message)
        else {
            return Err(Status::invalid_argument("the first message must be hello"));
        };
        hello.version = text::printable(&hello.version);
        // The hello is kept for the other replicas, so what this release cannot use is bounded.
        hello.capabilities.retain(|name| name.len() <= MAX_CAPABILITY_BYTES);
        hello.capabilities.truncate(MAX_CAPABILITIES);
        let Telemetry { taps, hub, .. } = &*self.telemetry;
        let arrived = ProxyArrived {
            namespace: pod.account().namespace.to_string(),
            hello: Some(hello.clone()),
            expiry: caller.peer.not_after.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs(),
        };
        let (hearing, relay) =
            (self.telemetry.hear((&pod).into(), &hello), hub.relay(pod.uid(), arrived));
        let (mut directories, mut open_taps) = (self.plane.directory.subscribe(), taps.subscribe());
        let (mut ordered, mut checks) =
            (TapOrders::default(), tokio::time::interval(SUPERSEDED_CHECK_INTERVAL));
        open_taps.mark_changed();
        loop {
            let message = tokio::select! {
                message = self.next(&pod, &mut said) => {
                    let Some(request) = message? else { return Ok(()) };
                    request.message
                }
                Ok(()) = directories.changed() => None,
                Ok(()) = open_taps.changed() => None,
                _ = checks.tick() => None,
            };
            still_holds(caller, &self.plane)?;
            let directory = self.plane.directory();
            let entry = pod.pod(&directory)?;
            // Another replica has passed on an older connection, late. Connecting anew puts this one first.
            if hearing.is_superseded() {
                return Err(Status::aborted("another connection speaks for this pod"));
            }
            let reply = match message {
                Some(Said::Hello(_)) => {
                    return Err(Status::invalid_argument("hello was said twice"));
                }
                Some(said) => {
                    relay.pass_on(&said);
                    let Some(sequence) = hearing.take(said, &directory) else { continue };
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
