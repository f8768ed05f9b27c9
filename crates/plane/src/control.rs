//! The services that proxies, peers and other replicas call.

mod attest;
mod discovery;
mod federation;
mod identity;
mod ration;
mod replica;
mod reports;

use std::sync::Arc;

use borough_api::batch;
use borough_api::v1::{
    federation_service_server::FederationServiceServer,
    identity_service_server::IdentityServiceServer, replica_service_server::ReplicaServiceServer,
    report_service_server::ReportServiceServer,
};
use borough_cluster::tokens::TokenVerifier;
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Response, Status, service::Routes};

pub(crate) use self::attest::Attested;
use crate::{Plane, server::MAX_REQUEST_BYTES, telemetry::Telemetry};

/// Room for a Federation's whole list of namespaces.
const MAX_FOLLOW_BYTES: usize = 8192;

type Out<T> = mpsc::Sender<Result<T, Status>>;
type Stream<T> = ReceiverStream<Result<T, Status>>;

pub(crate) fn routes(
    plane: &Arc<Plane>,
    tokens: Arc<TokenVerifier>,
    telemetry: &Arc<Telemetry>,
) -> Routes {
    let ration = ration::Ration::new(plane.config.certificates_per_second);
    let identity = identity::Identity { plane: plane.clone(), tokens, ration };
    let reports = reports::Reports::new(telemetry.clone(), plane.clone());
    let replica = replica::Replica { telemetry: telemetry.clone(), plane: plane.clone() };
    Routes::from(discovery::router(plane))
        .add_service(
            IdentityServiceServer::new(identity).max_decoding_message_size(MAX_REQUEST_BYTES),
        )
        .add_service(
            FederationServiceServer::new(federation::Federation(plane.clone()))
                .max_decoding_message_size(MAX_FOLLOW_BYTES),
        )
        .add_service(ReplicaServiceServer::new(replica))
        .add_service(
            ReportServiceServer::new(reports).max_decoding_message_size(batch::MAX_MESSAGE_BYTES),
        )
}

/// Answers with what `produce` sends, and then with its error. It is dropped when the caller goes.
fn respond<T: Send + 'static, F>(produce: impl FnOnce(Out<T>) -> F) -> Response<Stream<T>>
where
    F: Future<Output = Result<(), Status>> + Send + 'static,
{
    let (out, stream) = mpsc::channel(1);
    // Boxed, or the task would have room for it twice.
    let producing = Box::pin(produce(out.clone()));
    tokio::spawn(async move {
        tokio::select! {
            biased;
            outcome = producing => if let Err(status) = outcome {
                let _ = out.send(Err(status)).await;
            },
            () = out.closed() => {}
        }
    });
    Response::new(ReceiverStream::new(stream))
}

async fn send<T>(out: &Out<T>, message: T) -> Result<(), Status> {
    out.send(Ok(message)).await.map_err(|_| Status::cancelled("the caller has gone"))
}

/// `now`, unless that is what was sent last.
fn if_changed<T: Clone + PartialEq>(sent: &mut Option<T>, now: T) -> Option<T> {
    (sent.as_ref() != Some(&now)).then(|| sent.insert(now).clone())
}
