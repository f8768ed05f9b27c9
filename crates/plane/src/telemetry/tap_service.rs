//! Keeps a tap open for as long as its caller holds the right.

use std::{sync::Arc, time::Duration};

use borough_api::v1::{
    RenewRequest, RenewResponse, TapRequest, TapResponse, tap_response::Message,
    tap_service_server::TapService,
};
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Request, Response, Status};

use super::{Telemetry, taps::OpenTap};
use crate::access::{Call, TapPermit};

const GAP_REPORT_INTERVAL: Duration = Duration::from_secs(1);
/// How long a tap goes on while Kubernetes is asked again. A ticket needs no asking.
const REVIEW_TIME_LIMIT: Duration = Duration::from_secs(5);

pub(super) struct Service(pub(super) Arc<Telemetry>);

#[tonic::async_trait]
impl TapService for Service {
    type TapStream = ReceiverStream<Result<TapResponse, Status>>;

    async fn tap(&self, request: Request<TapRequest>) -> Result<Response<Self::TapStream>, Status> {
        let (telemetry, call) = (self.0.clone(), Call::of(&request));
        let permit = telemetry.gate.admit_tap(&call, &request.get_ref().namespace).await?;
        let (tap, reader) =
            telemetry.taps.open(&permit, call, request.into_inner(), &telemetry.directory())?;
        tokio::spawn(async move {
            let refusal = tokio::select! {
                status = keep_permitted(&telemetry, &tap, permit) => Some(status),
                never = keep_reporting_gaps(&telemetry, &tap) => never,
                () = tap.out.closed() => None,
            };
            telemetry.taps.close(tap.id);
            // The token goes now, however long a slow reader takes over the last message.
            let out = tap.out.clone();
            drop(tap);
            if let Some(status) = refusal {
                let _ = out.send(Err(status)).await;
            }
        });
        Ok(Response::new(ReceiverStream::new(reader)))
    }

    async fn renew(
        &self,
        request: Request<RenewRequest>,
    ) -> Result<Response<RenewResponse>, Status> {
        let (call, gate) = (Call::of(&request), &self.0.gate);
        let Some(tap) = self.0.taps.get(request.get_ref().tap_id) else {
            gate.admit_anyone(&call, self.0.plane.config.plane.namespace.as_str()).await?;
            return Err(Status::not_found("no such tap is open"));
        };
        gate.admit_tap(&call, tap.namespace.as_str()).await?;
        *tap.proof.lock() = call;
        Ok(Response::new(RenewResponse {}))
    }
}

/// Returns why the right ran out.
async fn keep_permitted(telemetry: &Telemetry, tap: &OpenTap, mut permit: TapPermit) -> Status {
    loop {
        tokio::time::sleep_until(permit.until).await;
        let call = tap.proof.lock().clone();
        match tokio::time::timeout(REVIEW_TIME_LIMIT, telemetry.gate.extend(&mut permit, &call))
            .await
        {
            Ok(Ok(())) => {}
            Ok(Err(status)) => return status,
            Err(_) => return Status::unavailable("Kubernetes did not confirm the right in time"),
        }
    }
}

async fn keep_reporting_gaps(telemetry: &Telemetry, tap: &OpenTap) -> ! {
    let mut reported = 0;
    loop {
        tokio::time::sleep(GAP_REPORT_INTERVAL).await;
        tap.report_dropped();
        let directory = telemetry.directory();
        let unheard = telemetry.store.unheard(&directory, tap.pods(&directory));
        if unheard != reported && tap.offer(Message::UnheardProxies(unheard)) {
            reported = unheard;
        }
    }
}
