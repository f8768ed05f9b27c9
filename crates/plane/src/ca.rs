//! The plane's CA. The [`CaReconciler`] maintains it, its roots are published to members, and it
//! signs only for the plane itself, for attested pods and for permitted connect sessions.

mod acks;
mod connect;
mod copy;
mod reconciler;
mod svids;
#[cfg(test)]
mod tests;

use std::{
    sync::Arc,
    time::{Duration, SystemTime},
};

use borough_cluster::{Agent, Cluster, ClusterError, model::Account};
use borough_config::{Role, TrustRecord};
use borough_pki::{
    Authority, CertificateDer, CredentialError, InvalidRoots, IssueError, Issued, PendingKey,
    RootSet, Subject, Trust, ca::Concern, jwt::oidc::Jwks, tls::Keyring,
};
use parking_lot::Mutex;
use serde_json::json;
use tokio::sync::watch;

pub(crate) use self::{
    acks::{AckHandle, TrustAcks},
    reconciler::CaReconciler,
};
use crate::{
    attest::Attested,
    audit::{Audit, Origin},
    config::Config,
    directory::CaSnapshot,
    election::Election,
};

const RENEWAL_CHECK_INTERVAL: Duration = Duration::from_secs(1);
const PAUSE_AFTER_FAILURE: Duration = Duration::from_secs(20);

pub(crate) struct Ca {
    authority: watch::Sender<Arc<Authority>>,
    concerns: Mutex<Vec<Concern>>,

    config: Config,
    audit: Arc<Audit>,
}

#[derive(Debug, thiserror::Error)]
pub enum CaError {
    #[error(transparent)]
    Issue(#[from] IssueError),
    #[error(transparent)]
    Credential(#[from] CredentialError),
    #[error(transparent)]
    Roots(#[from] InvalidRoots),
}

impl Ca {
    /// Loads the CA, or makes it on a plane's first start. If no CA can sign, this logs why and
    /// waits for a repair. Exiting would be worse: a pod in a crash loop would see the repair
    /// minutes late.
    pub(crate) async fn open(
        config: &Config,
        cluster: &Arc<dyn Cluster>,
        election: &Election,
        had_ca: bool,
        audit: Arc<Audit>,
    ) -> (Self, CaReconciler) {
        let mut reconciler = CaReconciler::new(config.ca_settings(), cluster.clone(), had_ca);
        loop {
            // The Lease is left to a replica that has a CA in memory, which may be the only one
            // that can repair the Secret.
            election.release_lease().await;
            reconciler.set_writing(!election.another_writes());
            while reconciler.step(None, SystemTime::now()).await {}
            let concerns = reconciler.report(None, SystemTime::now()).await;
            if let Some(authority) = reconciler
                .authority()
                .filter(|authority| SystemTime::now() < authority.issuer_expiry())
            {
                let authority = watch::Sender::new(authority);
                let concerns = concerns.into();
                let ca = Self { authority, concerns, config: config.clone(), audit };
                return (ca, reconciler);
            }
            tokio::time::sleep(poll_interval(&**cluster)).await;
        }
    }

    pub(crate) fn authority(&self) -> Arc<Authority> {
        self.authority.borrow().clone()
    }

    pub(crate) fn set_authority(&self, authority: Arc<Authority>) {
        self.authority.send_replace(authority);
    }

    pub(crate) fn set_concerns(&self, concerns: Vec<Concern>) {
        *self.concerns.lock() = concerns;
    }

    pub(crate) fn subscribe(&self) -> watch::Receiver<Arc<Authority>> {
        self.authority.subscribe()
    }

    pub(crate) fn concerns(&self) -> Vec<Concern> {
        self.concerns.lock().clone()
    }

    pub(crate) fn is_rotating(&self) -> bool {
        self.authority().rotation(&self.config.ca_settings()).is_some()
    }

    pub(crate) fn snapshot(&self) -> Arc<CaSnapshot> {
        let authority = self.authority();
        Arc::new(CaSnapshot {
            roots: authority.root_set(),
            signing_root: authority.signing_root().to_string(),
            revoked: authority.revoked().cloned().collect(),
            knocks: authority.knocks(),
            jwt_keys: authority.jwt_keys(),
        })
    }

    /// Returns the pod's chain, and the fingerprint of its root.
    pub(crate) fn certify_pod(
        &self,
        pod: &Attested,
        csr: &[u8],
        origin: Option<&Origin>,
    ) -> Result<(Vec<CertificateDer<'static>>, String), IssueError> {
        self.sign(&self.subject_of(pod), csr, |leaf| self.audit.issued(origin, Some(pod), leaf))
    }

    /// The gateway and the dashboard are known by their accounts, which only the plane's admin can give
    /// to a pod. Labels alone would not do, since a member can write any.
    fn subject_of(&self, pod: &Attested) -> Subject {
        let plane = &self.config.plane;
        let Account { namespace, name } = pod.account().clone();
        if namespace == plane.namespace && name == plane.gateway_account() {
            return Subject::Gateway { plane: plane.clone(), uid: pod.uid().clone() };
        }
        if namespace != plane.namespace || name.as_str() != plane.object_name(Role::Dashboard) {
            return pod.subject();
        }
        let service = plane.dashboard_name();
        let dns_names =
            vec![format!("{service}.{namespace}.svc"), format!("{service}.{namespace}"), service];
        Subject::Dashboard { namespace, account: name, uid: pod.uid().clone(), dns_names }
    }

    pub(crate) fn certify_plane(&self, keyring: &Keyring) -> Result<(), CaError> {
        let plane = &self.config.plane;
        let service = plane.service_name();
        // The CLI reaches the plane as `localhost`, through a port-forward.
        let dns_names = vec![
            plane.host(),
            format!("{service}.{}", plane.namespace),
            service,
            "localhost".into(),
        ];
        let key = PendingKey::generate()?;
        let now = SystemTime::now();
        let (chain, _) = self.sign(&Subject::Plane { dns_names }, key.csr(), |leaf| {
            self.audit.issued(None, None, leaf)
        })?;
        keyring.credential.store(Some(Arc::new(key.certified(
            chain,
            &keyring.trust.load(),
            now,
        )?)));
        Ok(())
    }

    pub(crate) async fn keep_plane_certified(&self, keyring: &Keyring) -> ! {
        loop {
            // This polls the wall clock, because one long sleep would end too late after a VM was
            // suspended.
            tokio::time::sleep(RENEWAL_CHECK_INTERVAL).await;
            let now = SystemTime::now();
            let is_due = keyring.credential.load().as_ref().is_none_or(|own| {
                own.renewal_time(0.0) <= now || !own.is_valid(&keyring.trust.load(), now)
            });
            if is_due && let Err(error) = self.certify_plane(keyring) {
                tracing::error!(%error, "cannot renew the plane's own certificate");
                tokio::time::sleep(PAUSE_AFTER_FAILURE).await;
            }
        }
    }

    /// The trust for the plane's own listeners. It has no revocations, so that a revoked proxy can
    /// connect and be told that it is revoked.
    pub(crate) fn trust(&self) -> Result<Trust, InvalidRoots> {
        let domain = &self.config.trust_domain;
        Ok(self.authority().root_set().trust(domain, [])?.with_every_namespace_of(domain))
    }

    fn sign(
        &self,
        subject: &Subject,
        csr: &[u8],
        record: impl FnOnce(&Issued),
    ) -> Result<(Vec<CertificateDer<'static>>, String), IssueError> {
        let authority = self.authority();
        let (chain, leaf) = authority.issue_on_record(
            subject,
            csr,
            self.config.lifetimes.leaf,
            SystemTime::now(),
        )?;
        record(&leaf);
        Ok((chain, authority.signing_root().to_string()))
    }

    pub(crate) async fn publish(&self, agent: &dyn Agent) -> Result<(), ClusterError> {
        let authority = self.authority();
        let RootSet { sequence, lineage, .. } = authority.root_set();
        let record = TrustRecord {
            trust_domain: self.config.trust_domain.clone(),
            roots_pem: authority.roots_pem(),
            sequence,
            lineage,
            jwks: json!(Jwks { keys: authority.jwt_keys() }).to_string(),
            proxy_image: self.config.proxy_image.clone(),
            proxy_pull_secrets: self.config.image_pull_secrets.clone(),
        };
        if self.read_published(agent).await?.as_ref() == Some(&record) {
            return Ok(());
        }
        agent.publish_trust(&record).await
    }

    /// What the member's trust ConfigMap holds, or `None` if it is empty or damaged. The format of
    /// a later release is an error, so that it is never overwritten.
    pub(crate) async fn read_published(
        &self,
        agent: &dyn Agent,
    ) -> Result<Option<TrustRecord>, ClusterError> {
        match agent.read_trust().await? {
            Err(error) if error.is_later_format() => Err(ClusterError::new(
                format!("write the ConfigMap {}", self.config.plane.object_name(Role::Trust)),
                format!("{error}, or remove the ConfigMap's data"),
            )),
            record => Ok(record.ok()),
        }
    }
}

/// How often the CA's Secrets are read. They are polled, because a watch can lose an event.
pub(crate) fn poll_interval(cluster: &dyn Cluster) -> Duration {
    cluster.consent_interval() / 2
}
