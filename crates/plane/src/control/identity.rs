//! Trades a pod's token for a certificate.

use std::{sync::Arc, time::SystemTime};

use borough_api::v1::{CertifyRequest, CertifyResponse, identity_service_server::IdentityService};
use borough_cluster::tokens::TokenVerifier;
use borough_pki::IssueError;
use tonic::{Request, Response, Status};

use super::Attested;
use crate::{Plane, access};

pub(super) struct Identity {
    pub(super) plane: Arc<Plane>,
    pub(super) tokens: Arc<TokenVerifier>,
}

#[tonic::async_trait]
impl IdentityService for Identity {
    async fn certify(
        &self,
        request: Request<CertifyRequest>,
    ) -> Result<Response<CertifyResponse>, Status> {
        let token = access::bearer(&request)?;
        let audience = self.plane.config.plane.identity_audience();
        let verified = self.tokens.verify(&token, &audience, SystemTime::now()).await;
        let pod = verified
            .map_err(access::token_status)
            .and_then(|verified| Attested::by_token(verified, &self.plane.directory()))
            .inspect_err(|status| {
                tracing::info!(reason = status.message(), "refused a certificate")
            })?;

        let chain =
            self.plane.ca.certify_pod(&pod, &request.get_ref().csr).map_err(
                |error| match error {
                    IssueError::Csr => Status::invalid_argument(error.to_string()),
                    _ => Status::failed_precondition(error.to_string()),
                },
            )?;
        tracing::info!(account = %pod.account(), pod_uid = %pod.uid(), "issued a certificate");
        Ok(Response::new(CertifyResponse { chain: chain.iter().map(|der| der.to_vec()).collect() }))
    }
}
