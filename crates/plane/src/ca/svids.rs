//! Signs the SVIDs that proxies hand to their apps.

use std::time::{Duration, SystemTime};

use borough_cluster::model::Account;
use borough_config::JwtIssuer;
use borough_pki::{
    CertificateDer, IssueError, SpiffeId, Subject,
    jwt::{Audiences, JwtSvid},
};

use super::Ca;
use crate::{attest::Attested, audit::Origin};

/// Verifiers outside the mesh hear of no revocation, so this bounds what a leaked key is worth.
const X509_LIFETIME: Duration = Duration::from_secs(3600);

impl Ca {
    pub(crate) fn jwt_issuer(&self) -> JwtIssuer {
        self.config.ca_settings().issuer_of_jwts()
    }

    /// Returns the app's chain, and the fingerprint of its root.
    pub(crate) fn issue_x509_svid(
        &self,
        pod: &Attested,
        dns_names: Vec<String>,
        csr: &[u8],
        origin: Option<&Origin>,
    ) -> Result<(Vec<CertificateDer<'static>>, String), IssueError> {
        let authority = self.authority();
        let Account { namespace, name } = pod.account().clone();
        let subject = Subject::App { namespace, account: name, dns_names };
        let lifetime = X509_LIFETIME.min(self.config.lifetimes.leaf);
        let (chain, leaf) =
            authority.issue_on_record(&subject, csr, lifetime, SystemTime::now())?;
        self.audit.issued_x509_svid(origin, pod, &leaf);
        Ok((chain, authority.signing_root().to_string()))
    }

    pub(crate) fn issue_jwt_svid(
        &self,
        pod: &Attested,
        audiences: &Audiences,
        origin: Option<&Origin>,
    ) -> Result<JwtSvid, IssueError> {
        let Account { namespace, name } = pod.account().clone();
        let id = SpiffeId::workload(self.config.trust_domain.clone(), namespace, name);
        let svid =
            self.authority().issue_jwt(&self.jwt_issuer(), &id, audiences, SystemTime::now())?;
        self.audit.issued_jwt_svid(origin, pod, &id, audiences, &svid);
        Ok(svid)
    }
}
