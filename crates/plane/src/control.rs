//! The services that proxies, the gateway, peers and other replicas call.

mod discovery;
mod federation;
mod flow_control;
mod gateway;
mod identity;
mod rate_limits;
mod replica;
mod reports;
mod streaming;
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
use tonic::{Request, service::Routes};

use self::streaming::{Out, Stream, respond, send};
pub(crate) use self::{
    discovery::DiscoveryApi, federation::FederationApi, gateway::GatewayApi, identity::IdentityApi,
    replica::ReplicaApi, reports::ReportApi, svid::SvidApi,
};
use crate::limits::MAX_REQUEST_BYTES;

/// The size limit of a peer's request. It has room for a Federation's whole list of namespaces.
const MAX_FOLLOW_BYTES: usize = 8192;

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
        // A replica's requests may be large, so any other caller is refused before its request is read.
        let api = self.replica.clone();
        let admit = move |request: Request<()>| api.caller_of(&request).map(|_| request);
        let streams = Routes::default().into_axum_router();
        Routes::from(reports::route(discovery::route(streams, self.discovery), self.reports))
            .add_service(identity.max_decoding_message_size(MAX_REQUEST_BYTES))
            .add_service(svid.max_decoding_message_size(MAX_REQUEST_BYTES))
            .add_service(federation.max_decoding_message_size(MAX_FOLLOW_BYTES))
            .add_service(gateway.max_decoding_message_size(MAX_MESSAGE_BYTES))
            .add_service(ReplicaServiceServer::with_interceptor(self.replica, admit))
    }
}

/// Returns `now` and remembers it in `sent`, unless it is what was sent last.
fn if_changed<T: Clone + PartialEq>(sent: &mut Option<T>, now: T) -> Option<T> {
    (sent.as_ref() != Some(&now)).then(|| sent.insert(now).clone())
}
