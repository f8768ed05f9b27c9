//! The services that proxies, the gateway, peers and other replicas call.

mod discovery;
mod federation;
mod flow_control;
mod gateway;
mod identity;
mod rate_limits;
mod replica;
mod reports;
mod svid;
mod wire;

use std::sync::Arc;

use borough_api::{
    batch::MAX_MESSAGE_BYTES,
    v1::{
        federation_service_server::FederationServiceServer,
        gateway_service_server::GatewayServiceServer,
        identity_service_server::IdentityServiceServer,
        replica_service_server::ReplicaServiceServer, svid_service_server::SvidServiceServer,
    },
};
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Response, Status, service::Routes};

pub(crate) use self::{
    discovery::DiscoveryApi, federation::FederationApi, gateway::GatewayApi, identity::IdentityApi,
    replica::ReplicaApi, reports::ReportApi, svid::SvidApi,
};
use crate::{limits::MAX_REQUEST_BYTES, scheduler};

/// The size limit of a peer's request. It has room for a Federation's whole list of namespaces.
const MAX_FOLLOW_BYTES: usize = 8192;

type Out<T> = mpsc::Sender<Result<T, Status>>;
type Stream<T> = ReceiverStream<Result<T, Status>>;

pub(crate) struct ControlApi {
    pub(crate) identity: IdentityApi,
    pub(crate) svid: SvidApi,
    pub(crate) discovery: Arc<DiscoveryApi>,
    pub(crate) reports: ReportApi,
    pub(crate) federation: FederationApi,
    pub(crate) gateway: GatewayApi,
    pub(crate) replica: ReplicaApi,
}

impl ControlApi {
    pub(crate) fn into_routes(self) -> Routes {
        let identity = IdentityServiceServer::new(self.identity);
        let svid = SvidServiceServer::new(self.svid);
        let federation = FederationServiceServer::new(self.federation);
        let gateway = GatewayServiceServer::new(self.gateway);
        let streams = Routes::default().into_axum_router();
        Routes::from(reports::route(discovery::route(streams, self.discovery), self.reports))
            .add_service(identity.max_decoding_message_size(MAX_REQUEST_BYTES))
            .add_service(svid.max_decoding_message_size(MAX_REQUEST_BYTES))
            .add_service(federation.max_decoding_message_size(MAX_FOLLOW_BYTES))
            .add_service(gateway.max_decoding_message_size(MAX_MESSAGE_BYTES))
            .add_service(ReplicaServiceServer::new(self.replica))
    }
}

/// Streams what `produce` sends, and ends with its error. `produce` is dropped when the caller
/// disconnects.
fn respond<T: Send + 'static, F>(produce: impl FnOnce(Out<T>) -> F) -> Response<Stream<T>>
where
    F: Future<Output = Result<(), Status>> + Send + 'static,
{
    let (out, stream) = mpsc::channel(1);
    // Without the box, the task's state would hold room for this future twice.
    let producing = Box::pin(produce(out.clone()));
    scheduler::spawn(async move {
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

/// Returns `now` and remembers it in `sent`, unless it is what was sent last.
fn if_changed<T: Clone + PartialEq>(sent: &mut Option<T>, now: T) -> Option<T> {
    (sent.as_ref() != Some(&now)).then(|| sent.insert(now).clone())
}
