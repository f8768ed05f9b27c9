//! Trades a pod's token for a certificate.

use std::{sync::Arc, time::SystemTime};

use borough_api::v1::{CertifyRequest, CertifyResponse, identity_service_server::IdentityService};
use borough_cluster::tokens::TokenVerifier;
use borough_pki::IssueError;
use tonic::{Request, Response, Status};

use super::rate_limits::IssuanceLimiter;
use crate::{
    attest::Attested,
    audit::Audit,
    ca::Ca,
    config::Config,
    directory::DirectoryReader,
    error::RequestError,
    freshness::{Caller, Freshness},
    grpc,
    scheduler::{self, Limit},
};

pub(crate) struct IdentityApi {
    audience: String,
    limiter: IssuanceLimiter,
    tokens: Arc<TokenVerifier>,
    ca: Arc<Ca>,
    audit: Arc<Audit>,
    directory: DirectoryReader,
    freshness: Arc<Freshness>,
}

impl IdentityApi {
    pub(crate) fn new(
        config: &Config,
        tokens: Arc<TokenVerifier>,
        ca: Arc<Ca>,
        audit: Arc<Audit>,
        directory: DirectoryReader,
        freshness: Arc<Freshness>,
    ) -> Self {
        let audience = config.plane.identity_audience();
        let limiter = IssuanceLimiter::new("certificates", config.certificates_per_second);
        Self { audience, limiter, tokens, ca, audit, directory, freshness }
    }
}

#[tonic::async_trait]
impl IdentityService for IdentityApi {
    async fn certify(
        &self,
        request: Request<CertifyRequest>,
    ) -> Result<Response<CertifyResponse>, Status> {
        self.freshness.admit(Caller::InNeed)?;
        let credentials = grpc::credentials(&request);
        let origin = credentials.origin.as_ref();
        let mut caller = None;
        let certified = async {
            let token = credentials.token()?;
            let verified = self.tokens.verify(token, &self.audience, SystemTime::now()).await?;
            caller = Some(verified.account.to_string());
            let pod = Attested::by_token(verified, &self.directory.current())?;
            scheduler::work_for(&pod.account().namespace).await;
            self.limiter.check(&pod).inspect_err(|_| scheduler::record_hit(Limit::Certificates))?;
            self.ca.certify_pod(&pod, &request.get_ref().csr, origin).map_err(|error| match error {
                IssueError::Csr => RequestError::invalid_argument(error.to_string()),
                _ => RequestError::failed_precondition(error.to_string()),
            })
        };
        let (chain, root) = certified.await.inspect_err(|error| {
            self.audit.refused_certificate(origin, caller.as_deref(), error)
        })?;
        let chain = chain.iter().map(|der| der.to_vec()).collect();
        Ok(Response::new(CertifyResponse { chain, root }))
    }
}
