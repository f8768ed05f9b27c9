//! Tells another replica what this one's proxies say, and has them serve that replica's taps.

use std::sync::Arc;

use borough_api::v1::{
    ShareRequest, ShareResponse, replica_service_server::ReplicaService, share_response::Message,
};
use borough_pki::Verified;
use tonic::{Request, Response, Status, Streaming};

use super::{
    Out, Stream,
    attest::{certified, still_holds},
    respond, send,
};
use crate::{Plane, telemetry::Telemetry};

#[derive(Clone)]
pub(super) struct Replica {
    pub(super) telemetry: Arc<Telemetry>,
    pub(super) plane: Arc<Plane>,
}

#[tonic::async_trait]
impl ReplicaService for Replica {
    type ShareStream = Stream<ShareResponse>;

    async fn share(
        &self,
        request: Request<Streaming<ShareRequest>>,
    ) -> Result<Response<Self::ShareStream>, Status> {
        let (replica, caller) = (self.clone(), certified(&request)?.clone());
        if !self.plane.directory().is_replica(&caller.peer) {
            return Err(Status::permission_denied("this service is for the plane's own replicas"));
        }
        still_holds(&caller, &self.plane)?;
        Ok(respond(async move |out| replica.stream(&caller, request.into_inner(), &out).await))
    }
}

impl Replica {
    async fn stream(
        &self,
        caller: &Verified,
        mut requests: Streaming<ShareRequest>,
        out: &Out<ShareResponse>,
    ) -> Result<(), Status> {
        let Telemetry { store, taps, hub, .. } = &*self.telemetry;
        let Some(ShareRequest { wants_history, taps: first }) = requests.message().await? else {
            return Ok(());
        };
        let guest = taps.guest();
        guest.replace(first);
        let serve_taps = async {
            while let Some(request) = requests.message().await? {
                guest.replace(request.taps);
            }
            Ok(())
        };
        let tell = async {
            // Before the records are read, so that no report falls between. One that comes twice counts once.
            let (present, mut news) = hub.subscribe(!wants_history);
            for message in present {
                send(out, message).await?;
            }
            for pod in store.pods() {
                for message in store.kept(&pod, wants_history) {
                    still_holds(caller, &self.plane)?;
                    send(out, ShareResponse { pod_uid: pod.to_string(), message: Some(message) })
                        .await?;
                }
            }
            send(
                out,
                ShareResponse {
                    pod_uid: String::new(),
                    message: Some(Message::Synced(store.synced())),
                },
            )
            .await?;
            while let Some(message) = news.next().await {
                still_holds(caller, &self.plane)?;
                send(out, message).await?;
            }
            Err(Status::resource_exhausted("this replica has fallen too far behind"))
        };
        tokio::select! {
            ended = serve_taps => ended,
            ended = tell => ended,
        }
    }
}
