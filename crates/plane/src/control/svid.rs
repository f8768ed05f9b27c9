//! Issues the SVIDs that a proxy hands to its app. The proxy's own certificate names the pod.

use std::sync::Arc;

use borough_api::v1::{
    CertifyRequest, CertifyResponse, IssueJwtSvidRequest, IssueJwtSvidResponse,
    svid_service_server::SvidService,
};
use borough_config::{SERVICE_PREFIX, keys};
use borough_pki::{
    IssueError, Verified,
    jwt::{Audiences, JWT_LIFETIME},
    tls::Keyring,
};
use tonic::{Request, Response, Status};

use super::rate_limits::IssuanceLimiter;
use crate::{
    attest::{Attested, check_root_is_trusted},
    audit::{Audit, SvidKind},
    ca::Ca,
    config::Config,
    directory::{Directory, DirectoryReader, PodEntry},
    error::RequestError,
    freshness::{Caller, Freshness},
    grpc::client_certificate,
    scheduler::{self, Limit},
};

const MAX_DNS_NAMES: usize = 16;

pub(crate) struct SvidApi {
    /// Each kind has its own limit, apart from that of proxies' certificates. An app that floods its
    /// socket with requests for tokens then holds up no renewal.
    x509_limiter: IssuanceLimiter,
    jwt_limiter: IssuanceLimiter,
    keyring: Arc<Keyring>,
    ca: Arc<Ca>,
    audit: Arc<Audit>,
    directory: DirectoryReader,
    freshness: Arc<Freshness>,
}

#[tonic::async_trait]
impl SvidService for SvidApi {
    async fn issue_x509_svid(
        &self,
        request: Request<CertifyRequest>,
    ) -> Result<Response<CertifyResponse>, Status> {
        self.issue(SvidKind::X509, &request, |pod, directory| {
            let dns_names = dns_names(pod.pod(directory)?, directory);
            let csr = &request.get_ref().csr;
            let issued = self.ca.issue_x509_svid(pod, dns_names, csr, request.extensions().get());
            let (chain, root) = issued.map_err(refusal)?;
            Ok(CertifyResponse { chain: chain.iter().map(|der| der.to_vec()).collect(), root })
        })
    }

    async fn issue_jwt_svid(
        &self,
        request: Request<IssueJwtSvidRequest>,
    ) -> Result<Response<IssueJwtSvidResponse>, Status> {
        self.issue(SvidKind::Jwt, &request, |pod, _| {
            let audiences = Audiences::new(request.get_ref().audiences.clone())
                .map_err(|error| RequestError::invalid_argument(error.to_string()))?;
            let issued = self.ca.issue_jwt_svid(pod, &audiences, request.extensions().get());
            let svid = issued.map_err(refusal)?;
            Ok(IssueJwtSvidResponse {
                token: svid.token,
                key_id: svid.key_id,
                lifetime_seconds: JWT_LIFETIME.as_secs() as u32,
            })
        })
    }
}

impl SvidApi {
    pub(crate) fn new(
        config: &Config,
        keyring: Arc<Keyring>,
        ca: Arc<Ca>,
        audit: Arc<Audit>,
        directory: DirectoryReader,
        freshness: Arc<Freshness>,
    ) -> Self {
        let x509_limiter = IssuanceLimiter::new("X.509-SVIDs", config.certificates_per_second);
        let jwt_limiter = IssuanceLimiter::new("JWT-SVIDs", config.certificates_per_second);
        Self { x509_limiter, jwt_limiter, keyring, ca, audit, directory, freshness }
    }

    /// Calls `sign` if the caller may have an SVID now, and puts any refusal on record.
    fn issue<T, U>(
        &self,
        kind: SvidKind,
        request: &Request<T>,
        sign: impl FnOnce(&Attested, &Directory) -> Result<U, RequestError>,
    ) -> Result<Response<U>, Status> {
        self.freshness.admit(Caller::InNeed)?;
        let directory = self.directory.current();
        let caller = client_certificate(request);
        let id = caller.as_ref().ok().map(|caller| caller.peer.id.clone());
        let issued = caller
            .and_then(|caller| self.admit(kind, caller, &directory))
            .and_then(|pod| sign(&pod, &directory))
            .inspect_err(|error| {
                self.audit.refused_svid(request.extensions().get(), kind, id.as_ref(), error)
            });
        Ok(Response::new(issued?))
    }

    /// A connection can outlast its root, its pod and its membership, so each call checks them all.
    fn admit(
        &self,
        kind: SvidKind,
        caller: &Verified,
        directory: &Directory,
    ) -> Result<Attested, RequestError> {
        check_root_is_trusted(caller, &self.keyring)?;
        let pod = Attested::by_certificate(caller, directory)?;
        if pod.pod(directory)?.pod.workload_api.is_none() {
            return Err(RequestError::permission_denied(format!(
                "the pod lacks the annotation {}: {}",
                keys::WORKLOAD_API,
                keys::ON
            )));
        }
        let limiter = match kind {
            SvidKind::X509 => &self.x509_limiter,
            SvidKind::Jwt => &self.jwt_limiter,
        };
        limiter.check(&pod).inspect_err(|_| scheduler::record_hit(Limit::Certificates))?;
        Ok(pod)
    }
}

/// The names of the pod's Services, for clients that do not know SPIFFE. A shorter form such as
/// `NAME.NAMESPACE` could be another namespace's Service, or a host on the internet.
///
/// Any pod can take the labels that a plane's or a dashboard's Service selects. Clients know those two by
/// name alone and send them tokens, so no app gets such a name, whichever plane it belongs to.
fn dns_names(entry: &PodEntry, directory: &Directory) -> Vec<String> {
    let namespace = &entry.pod.account.namespace;
    let services = directory.services_of(entry).map(|service| &service.name);
    let services = services.filter(|name| !name.starts_with(SERVICE_PREFIX));
    services.take(MAX_DNS_NAMES).map(|name| format!("{name}.{namespace}.svc")).collect()
}

fn refusal(error: IssueError) -> RequestError {
    match error {
        IssueError::Csr => RequestError::invalid_argument(error.to_string()),
        IssueError::NoJwtKey => RequestError::unavailable(error.to_string()),
        _ => RequestError::failed_precondition(error.to_string()),
    }
}

#[cfg(test)]
mod tests {
    use borough_cluster::model::Service;
    use borough_config::PlaneRef;

    use super::*;
    use crate::directory::fixtures::*;

    /// The names of the pod `uid`, while Services of these names in `shop` select the label of `web`.
    fn names_of(uid: &str, services: impl IntoIterator<Item = String>) -> Vec<String> {
        let services = services.into_iter().map(|name| Service { name, ..service("web") });
        let pods = vec![pod("web-1"), pod("api-1"), bank_pod("web-2")];
        let directory = directory(pods, services.collect(), vec![]);
        dns_names(directory.pod(&uid.parse().unwrap()).unwrap(), &directory)
    }

    #[test]
    fn an_app_never_gets_the_name_of_a_plane_or_of_its_dashboard() {
        let own = config().plane;
        let other: PlaneRef = "shop/next".parse().unwrap();
        let services =
            [own.service_name(), own.dashboard_name(), other.service_name(), "web".into()];
        assert_eq!(names_of("web-1", services), ["web.shop.svc"]);
    }

    #[test]
    fn an_app_gets_no_name_of_a_service_that_is_not_its_own() {
        for pod in ["api-1", "web-2"] {
            assert!(names_of(pod, ["web".into()]).is_empty(), "{pod}");
        }
    }

    #[test]
    fn services_past_the_limit_are_left_out() {
        let services = (0..=MAX_DNS_NAMES).map(|index| format!("web-{index}"));
        assert_eq!(names_of("web-1", services).len(), MAX_DNS_NAMES);
    }
}
