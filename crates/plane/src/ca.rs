//! The plane's CA: kept up by the [`keeper`], published to members, and used only for what was
//! attested.

mod keeper;
#[cfg(test)]
mod tests;
mod witnesses;

use std::{
    collections::BTreeSet,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::{Duration, SystemTime},
};

use borough_cluster::{Agent, Cluster, ClusterError};
use borough_config::{Revocation, TrustRecord};
use borough_pki::{
    Authority, CertificateDer, CredentialError, InvalidRoots, IssueError, Issued, PendingKey,
    RootSet, Subject, Trust, ca::Concern, tls::Keyring,
};
use parking_lot::Mutex;
use tokio::sync::watch;

use self::keeper::Keeper;
pub(crate) use self::witnesses::{Voice, Words};
use crate::{
    Config, Plane, RETRY,
    audit::{Audit, Origin},
    control::Attested,
    election::Election,
    federation,
};

const PAUSE_AFTER_FAILURE: Duration = Duration::from_secs(20);

pub(crate) struct Ca {
    authority: watch::Sender<Arc<Authority>>,
    concerns: Mutex<Vec<Concern>>,
    pub(crate) words: Words,
    config: Config,
    audit: Arc<Audit>,
}

/// What proxies and peers are told of the CA.
#[derive(Debug, Default, PartialEq)]
pub(crate) struct Published {
    pub(crate) roots: RootSet,
    pub(crate) signing_root: String,
    pub(crate) revoked: BTreeSet<Revocation>,
}

/// Drives the [`Keeper`].
pub(crate) struct Upkeep(Keeper);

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
    /// Loads the CA, or on a plane's first start makes it. With none that can sign, it says why
    /// and waits for a repair: a crash loop would be minutes late for one.
    pub(crate) async fn open(
        config: &Config,
        cluster: &Arc<dyn Cluster>,
        election: &Election,
        had_ca: bool,
        audit: Arc<Audit>,
    ) -> (Self, Upkeep) {
        let mut keeper = Keeper::new(config.ca_settings(), cluster.clone(), had_ca);
        loop {
            // One that holds the Lease has a CA, and may be the only one that can repair it.
            election.stand_aside().await;
            keeper.set_writing(!election.another_writes());
            while keeper.step(None, SystemTime::now()).await {}
            let concerns = keeper.report(None, SystemTime::now()).await;
            if let Some(authority) =
                keeper.authority().filter(|it| SystemTime::now() < it.issuer_expiry())
            {
                let (authority, concerns) = (watch::Sender::new(authority), concerns.into());
                let ca = Self {
                    authority,
                    concerns,
                    words: Words::default(),
                    config: config.clone(),
                    audit,
                };
                return (ca, Upkeep(keeper));
            }
            tokio::time::sleep(poll_interval(&**cluster)).await;
        }
    }

    pub(crate) fn authority(&self) -> Arc<Authority> {
        self.authority.borrow().clone()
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

    pub(crate) fn published(&self) -> Arc<Published> {
        let authority = self.authority();
        Arc::new(Published {
            roots: authority.root_set(),
            signing_root: authority.signing_root().to_string(),
            revoked: authority.revoked().cloned().collect(),
        })
    }

    /// The chain, and the fingerprint of its root.
    pub(crate) fn certify_pod(
        &self,
        pod: &Attested,
        csr: &[u8],
        origin: Option<&Origin>,
    ) -> Result<(Vec<CertificateDer<'static>>, String), IssueError> {
        self.sign(&pod.subject(), csr, |leaf| self.audit.issued(origin, Some(pod), leaf))
    }

    pub(crate) fn certify_plane(&self, keyring: &Keyring) -> Result<(), CaError> {
        let plane = &self.config.plane;
        let service = plane.service_name();
        // `localhost` is the near end of a port-forward.
        let dns_names = vec![
            plane.host(),
            format!("{service}.{}", plane.namespace),
            service,
            "localhost".into(),
        ];
        let (key, now) = (PendingKey::generate()?, SystemTime::now());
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
            // Asking the wall clock often, and not sleeping until the time, survives a suspended VM.
            tokio::time::sleep(RETRY).await;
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

    /// With no revocations, so that a revoked proxy can be told that it is.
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
            proxy_image: self.config.proxy_image.clone(),
        };
        if agent.read_trust().await?.as_ref() == Ok(&record) {
            return Ok(());
        }
        agent.publish_trust(&record).await
    }
}

impl Upkeep {
    /// Until the plane is `ready` it does not know its members, and so nobody's silence is consent.
    pub(crate) async fn run(self, plane: &Plane, ready: &AtomicBool) -> ! {
        let Self(mut keeper) = self;
        let witnesses = || ready.load(Ordering::Relaxed).then(|| witnesses::of(plane));
        loop {
            keeper.set_writing(plane.election.is_writer());
            let may_have_more = keeper.step(witnesses().as_deref(), SystemTime::now()).await;
            if let Some(authority) = keeper.authority() {
                adopt(plane, authority);
            }
            if !may_have_more {
                let concerns = keeper.report(witnesses().as_deref(), SystemTime::now()).await;
                *plane.ca.concerns.lock() = concerns;
                tokio::time::sleep(poll_interval(&*plane.cluster)).await;
            }
        }
    }
}

/// The plane is ready for the new roots before anyone is told of them.
fn adopt(plane: &Plane, authority: Arc<Authority>) {
    let before = plane.ca.authority();
    if Arc::ptr_eq(&before, &authority) {
        return;
    }
    let has_new_issuer = before.signing_issuer() != authority.signing_issuer();
    plane.ca.authority.send_replace(authority);
    federation::publish(plane);
    if has_new_issuer && let Err(error) = plane.ca.certify_plane(&plane.keyring) {
        tracing::error!(%error, "cannot renew the plane's own certificate");
    }
    plane.directory.send_modify(|directory| Arc::make_mut(directory).ca = plane.ca.published());
}

/// The Secrets are read and not watched, so there is no event to lose.
fn poll_interval(cluster: &dyn Cluster) -> Duration {
    cluster.consent_interval() / 2
}
