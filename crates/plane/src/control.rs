//! The services that proxies call.

mod attest;
mod discovery;
mod identity;
mod reports;

use std::sync::Arc;

use borough_api::v1::{
    discovery_service_server::DiscoveryServiceServer,
    identity_service_server::IdentityServiceServer, report_service_server::ReportServiceServer,
};
use borough_cluster::tokens::TokenVerifier;
use borough_config::PlaneRef;
use tonic::service::Routes;

pub(crate) use self::attest::Attested;
use crate::{ca::Ca, directory, server::MAX_REQUEST_BYTES, telemetry::Telemetry};

const MAX_REPORT_BYTES: usize = 4 << 20;

pub(crate) fn routes(
    plane: &PlaneRef,
    ca: &Arc<Ca>,
    tokens: Arc<TokenVerifier>,
    directory: &directory::Current,
    telemetry: &Arc<Telemetry>,
) -> Routes {
    let audience = plane.identity_audience();
    let identity =
        identity::Identity { audience, tokens, ca: ca.clone(), directory: directory.clone() };
    let discovery = discovery::Discovery { ca: ca.clone(), directory: directory.clone() };
    let reports = reports::Reports { telemetry: telemetry.clone(), directory: directory.clone() };
    Routes::new(IdentityServiceServer::new(identity).max_decoding_message_size(MAX_REQUEST_BYTES))
        .add_service(
            DiscoveryServiceServer::new(discovery).max_decoding_message_size(MAX_REQUEST_BYTES),
        )
        .add_service(ReportServiceServer::new(reports).max_decoding_message_size(MAX_REPORT_BYTES))
}
