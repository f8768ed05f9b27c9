//! Takes a proxy's counters and tapped requests, and tells it which taps to serve.

use std::sync::Arc;

use borough_api::v1::{
    ReportRequest, ReportResponse, TapOrders, report_request::Message as Said,
    report_response::Message as Reply, report_service_server::ReportService,
};

use borough_pki::Verified;
use tonic::{Request, Response, Status, Streaming};

use super::{
    Attested, Out, Stream,
    attest::{certified, still_holds},
    respond, send,
};
use crate::{Plane, telemetry::Telemetry};

#[derive(Clone)]
pub(super) struct Reports {
    pub(super) telemetry: Arc<Telemetry>,
    pub(super) plane: Arc<Plane>,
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
        Ok(respond(async move |replies| {
            reports.converse(pod, &caller, request.into_inner(), &replies).await
        }))
    }
}

impl Reports {
    async fn converse(
        self,
        pod: Attested,
        caller: &Verified,
        mut said: Streaming<ReportRequest>,
        replies: &Out<ReportResponse>,
    ) -> Result<(), Status> {
        let Some(Said::Hello(hello)) = said.message().await?.and_then(|first| first.message) else {
            return Err(Status::invalid_argument("the first message must be hello"));
        };
        let Telemetry { store, taps, .. } = &*self.telemetry;
        let session = store.connect(&pod, &hello);
        let (voice, mut directories) =
            (self.plane.ca.words.voice(&pod), self.plane.directory.subscribe());
        let mut open_taps = taps.subscribe();
        let mut ordered = TapOrders::default();
        open_taps.mark_changed();
        loop {
            let message = tokio::select! {
                message = said.message() => match message? {
                    Some(ReportRequest { message: None }) => continue,
                    Some(ReportRequest { message }) => message,
                    None => return Ok(()),
                },
                Ok(()) = directories.changed() => None,
                Ok(()) = open_taps.changed() => None,
            };
            still_holds(caller, &self.plane)?;
            let directory = self.plane.directory();
            let entry = pod.pod(&directory)?;
            let reply = match message {
                Some(Said::Counters(report)) => {
                    session.record(&report, &directory, store.now());
                    Reply::Acknowledged(report.sequence)
                }
                Some(Said::Tap(batch)) => {
                    taps.deliver(entry, batch, &directory);
                    continue;
                }
                Some(Said::Capture(capture)) => {
                    session.set_capture(capture);
                    continue;
                }
                Some(Said::Trust(trust)) => {
                    voice.say(&trust);
                    continue;
                }
                Some(Said::Hello(_)) => {
                    return Err(Status::invalid_argument("hello was said twice"));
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
