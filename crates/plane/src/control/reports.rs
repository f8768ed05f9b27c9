//! Takes a proxy's counters and tapped requests, and tells it which taps to serve.

use std::sync::Arc;

use borough_api::v1::{
    ReportRequest, ReportResponse, TapOrders, report_request::Message as Said,
    report_response::Message as Reply, report_service_server::ReportService,
};

use tonic::{Request, Response, Status, Streaming};

use super::{Attested, Out, Stream, respond, send};
use crate::{directory, telemetry::Telemetry};

#[derive(Clone)]
pub(super) struct Reports {
    pub(super) telemetry: Arc<Telemetry>,
    pub(super) directory: directory::Current,
}

#[tonic::async_trait]
impl ReportService for Reports {
    type ReportStream = Stream<ReportResponse>;

    async fn report(
        &self,
        request: Request<Streaming<ReportRequest>>,
    ) -> Result<Response<Self::ReportStream>, Status> {
        let pod = Attested::by_certificate(&request, &self.directory.borrow())?;
        let reports = self.clone();
        Ok(respond(async move |replies| {
            reports.converse(pod, request.into_inner(), &replies).await
        }))
    }
}

impl Reports {
    async fn converse(
        mut self,
        pod: Attested,
        mut said: Streaming<ReportRequest>,
        replies: &Out<ReportResponse>,
    ) -> Result<(), Status> {
        let Some(Said::Hello(hello)) = said.message().await?.and_then(|first| first.message) else {
            return Err(Status::invalid_argument("the first message must be hello"));
        };
        let Telemetry { store, taps, .. } = &*self.telemetry;
        let session = store.connect(&pod, &hello);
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
                Ok(()) = self.directory.changed() => None,
                Ok(()) = open_taps.changed() => None,
            };
            let directory = self.directory.borrow().clone();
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
