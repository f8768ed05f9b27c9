//! Trades a pod's token for a certificate.

use std::{sync::Arc, time::SystemTime};

use borough_api::v1::{CertifyRequest, CertifyResponse, identity_service_server::IdentityService};
use borough_cluster::tokens::TokenVerifier;
use borough_pki::IssueError;
use tonic::{Request, Response, Status};

use super::Attested;
use crate::{access, ca::Ca, directory};

pub(super) struct Identity {
    pub(super) audience: String,
    pub(super) tokens: Arc<TokenVerifier>,
    pub(super) ca: Arc<Ca>,
    pub(super) directory: directory::Current,
}

#[tonic::async_trait]
impl IdentityService for Identity {
    async fn certify(
        &self,
        request: Request<CertifyRequest>,
    ) -> Result<Response<CertifyResponse>, Status> {
        let token = access::bearer(&request)?;
        let verified = self.tokens.verify(&token, &self.audience, SystemTime::now()).await;
        let pod = verified
            .map_err(access::token_status)
            .and_then(|verified| Attested::by_token(verified, &self.directory.borrow()))
            .inspect_err(|status| {
                tracing::info!(reason = status.message(), "refused a certificate")
            })?;

        let chain =
            self.ca.certify_pod(&pod, &request.get_ref().csr).map_err(|error| match error {
                IssueError::Csr => Status::invalid_argument(error.to_string()),
                _ => Status::failed_precondition(error.to_string()),
            })?;
        tracing::info!(account = %pod.account(), pod_uid = %pod.uid(), "issued a certificate");
        Ok(Response::new(CertifyResponse { chain: chain.iter().map(|der| der.to_vec()).collect() }))
    }
}
