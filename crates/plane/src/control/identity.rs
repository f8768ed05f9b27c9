//! Trades a pod's token for a certificate.

use std::{sync::Arc, time::SystemTime};

use borough_api::v1::{CertifyRequest, CertifyResponse, identity_service_server::IdentityService};
use borough_cluster::tokens::TokenVerifier;
use borough_pki::IssueError;
use tonic::{Request, Response, Status};

use super::{Attested, ration::Ration};
use crate::{Plane, access};

pub(super) struct Identity {
    pub(super) plane: Arc<Plane>,
    pub(super) tokens: Arc<TokenVerifier>,
    pub(super) ration: Ration,
}

#[tonic::async_trait]
impl IdentityService for Identity {
    async fn certify(
        &self,
        request: Request<CertifyRequest>,
    ) -> Result<Response<CertifyResponse>, Status> {
        let (origin, mut caller) = (request.extensions().get(), None);
        let certified = async {
            let (token, audience) =
                (access::bearer(&request)?, self.plane.config.plane.identity_audience());
            let verified = self
                .tokens
                .verify(&token, &audience, SystemTime::now())
                .await
                .map_err(access::token_status)?;
            caller = Some(verified.account.to_string());
            let pod = Attested::by_token(verified, &self.plane.directory())?;
            self.ration.draw(&pod)?;
            self.plane.ca.certify_pod(&pod, &request.get_ref().csr, origin).map_err(|error| {
                match error {
                    IssueError::Csr => Status::invalid_argument(error.to_string()),
                    _ => Status::failed_precondition(error.to_string()),
                }
            })
        };
        let (chain, root) = certified.await.inspect_err(|status| {
            self.plane.audit.refused_certificate(origin, caller.as_deref(), status)
        })?;
        Ok(Response::new(CertifyResponse {
            chain: chain.iter().map(|der| der.to_vec()).collect(),
            root,
        }))
    }
}
