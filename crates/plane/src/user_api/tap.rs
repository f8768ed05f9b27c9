//! Keeps a tap open for as long as its caller holds the right.

use std::{sync::Arc, time::Duration};

use borough_api::v1::{
    RenewRequest, RenewResponse, TapRequest, TapResponse, tap_response::Message,
    tap_service_server::TapService,
};
use futures::{StreamExt, TryStreamExt, stream::BoxStream};
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Request, Response, Status};

use crate::{
    access::{AccessControl, TapPermit},
    config::Config,
    directory::DirectoryReader,
    error::RequestError,
    grpc,
    metrics::store::MetricsStore,
    taps::{OpenTap, Taps},
};

const GAP_REPORT_INTERVAL: Duration = Duration::from_secs(1);
/// How long a tap stays open while Kubernetes is asked again. A ticket is checked without asking.
const REVIEW_TIME_LIMIT: Duration = Duration::from_secs(5);

#[derive(Clone)]
pub(crate) struct TapApi {
    pub(crate) config: Arc<Config>,
    pub(crate) access: Arc<AccessControl>,
    pub(crate) directory: DirectoryReader,
    pub(crate) store: Arc<MetricsStore>,
    pub(crate) taps: Arc<Taps>,
}

#[tonic::async_trait]
impl TapService for TapApi {
    type TapStream = BoxStream<'static, Result<TapResponse, Status>>;

    async fn tap(&self, request: Request<TapRequest>) -> Result<Response<Self::TapStream>, Status> {
        let api = self.clone();
        let credentials = grpc::credentials(&request);
        let permit = api.access.admit_tap(&credentials, &request.get_ref().namespace).await?;
        let (tap, reader) =
            api.taps.open(&permit, credentials, request.into_inner(), &api.directory.current())?;
        tokio::spawn(async move {
            let refusal = tokio::select! {
                error = keep_permitted(&api, &tap, permit) => Some(error),
                never = keep_reporting_gaps(&api, &tap) => never,
                () = tap.out.closed() => None,
            };
            api.taps.close(tap.id);
            // The tap holds the caller's token, so it is dropped before waiting for a slow reader.
            let out = tap.out.clone();
            drop(tap);
            if let Some(error) = refusal {
                let _ = out.send(Err(error)).await;
            }
        });
        Ok(Response::new(ReceiverStream::new(reader).map_err(Status::from).boxed()))
    }

    async fn renew(
        &self,
        request: Request<RenewRequest>,
    ) -> Result<Response<RenewResponse>, Status> {
        let credentials = grpc::credentials(&request);
        let access = &self.access;
        let Some(tap) = self.taps.get(request.get_ref().tap_id) else {
            access.admit_anyone(&credentials, self.config.plane.namespace.as_str()).await?;
            return Err(Status::not_found("no such tap is open"));
        };
        access.admit_tap(&credentials, tap.namespace.as_str()).await?;
        *tap.credentials.lock() = credentials;
        Ok(Response::new(RenewResponse {}))
    }
}

/// Checks the caller's right each time that it runs out, and returns the first refusal.
async fn keep_permitted(api: &TapApi, tap: &OpenTap, mut permit: TapPermit) -> RequestError {
    loop {
        tokio::time::sleep_until(permit.until).await;
        let credentials = tap.credentials.lock().clone();
        match tokio::time::timeout(REVIEW_TIME_LIMIT, api.access.extend(&mut permit, &credentials))
            .await
        {
            Ok(Ok(())) => {}
            Ok(Err(error)) => return error,
            Err(_) => {
                return RequestError::unavailable("Kubernetes did not confirm the right in time");
            }
        }
    }
}

async fn keep_reporting_gaps(api: &TapApi, tap: &OpenTap) -> ! {
    let mut reported = 0;
    loop {
        tokio::time::sleep(GAP_REPORT_INTERVAL).await;
        tap.report_dropped();
        let directory = api.directory.current();
        let unheard = api.store.unheard(&directory, tap.pods(&directory));
        if unheard != reported && tap.offer(Message::UnheardProxies(unheard)) {
            reported = unheard;
        }
    }
}
