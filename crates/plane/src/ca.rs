//! The plane's CA: made once, published to members, and used only for what was attested.

use std::{
    sync::Arc,
    time::{Duration, SystemTime},
};

use borough_cluster::{Agent, Cluster, ClusterError};
use borough_config::{Role, TrustDomain, TrustRecord, TrustRecordError};
use borough_pki::{
    Authority, CertificateDer, CredentialError, InvalidRoots, IssueError, Issued, PendingKey,
    Roots, StoredCaError, Subject, Trust, tls::Keyring,
};

use crate::{
    Config, RETRY,
    audit::{Audit, Origin},
    control::Attested,
    retrying,
};

const PAUSE_AFTER_FAILURE: Duration = Duration::from_secs(20);

pub(crate) struct Ca {
    authority: Authority,
    config: Config,
    audit: Arc<Audit>,
}

#[derive(Debug, thiserror::Error)]
pub enum CaError {
    #[error(
        "the CA in the Secret {secret} cannot be used: {cause}. Restore the Secret from a copy"
    )]
    Damaged { secret: String, cause: StoredCaError },
    #[error(
        "the Secret {secret} is empty, but the ConfigMap {trust} shows that this plane had a CA. \
         Restore the Secret from a copy, or to start again with a new CA, delete that ConfigMap \
         and apply the install again"
    )]
    Lost { secret: String, trust: String },
    #[error(
        "the CA in the Secret {secret} is for the trust domain {stored}, not {asked}. \
         Install with the trust domain {stored}, or install a plane of another name"
    )]
    OtherDomain { secret: String, stored: TrustDomain, asked: TrustDomain },
    #[error(transparent)]
    Issue(#[from] IssueError),
    #[error(transparent)]
    Credential(#[from] CredentialError),
    #[error(transparent)]
    Roots(#[from] InvalidRoots),
}

impl Ca {
    /// Loads the CA, or on a plane's first start makes it. Waits while Kubernetes cannot be asked.
    pub(crate) async fn open(
        config: &Config,
        cluster: &dyn Cluster,
        home: &dyn Agent,
        audit: Arc<Audit>,
    ) -> Result<Self, CaError> {
        let secret = config.plane.object_name(Role::Ca);
        // Trust is read first: a replica that has published it has stored the CA before.
        let had_ca = retrying(|| home.read_trust()).await != Err(TrustRecordError::Empty);
        let stored = match retrying(|| cluster.read_ca()).await {
            Some(stored) => stored,
            None if had_ca => {
                return Err(CaError::Lost { secret, trust: config.plane.object_name(Role::Trust) });
            }
            None => {
                tracing::info!(%secret, "there is no CA yet; making one");
                let candidate =
                    Authority::generate(config.trust_domain.clone(), SystemTime::now())?;
                retrying(|| cluster.initialize_ca(candidate.to_stored())).await
            }
        };
        let authority = match Authority::from_stored(&stored) {
            Ok(authority) => authority,
            Err(cause) => return Err(CaError::Damaged { secret, cause }),
        };
        let (stored, asked) = (authority.trust_domain().clone(), config.trust_domain.clone());
        if stored != asked {
            return Err(CaError::OtherDomain { secret, stored, asked });
        }
        let ca = Self { authority, config: config.clone(), audit };
        retrying(|| ca.publish(home)).await;
        Ok(ca)
    }

    pub(crate) fn certify_pod(
        &self,
        pod: &Attested,
        csr: &[u8],
        origin: Option<&Origin>,
    ) -> Result<Vec<CertificateDer<'static>>, IssueError> {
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
        let chain = self.sign(&Subject::Plane { dns_names }, key.csr(), |leaf| {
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
            let renewal = keyring.credential.load().as_ref().map(|own| own.renewal_time(0.0));
            if renewal.is_none_or(|time| time <= SystemTime::now())
                && let Err(error) = self.certify_plane(keyring)
            {
                tracing::error!(%error, "cannot renew the plane's own certificate");
                tokio::time::sleep(PAUSE_AFTER_FAILURE).await;
            }
        }
    }

    pub(crate) fn trust(&self) -> Result<Trust, InvalidRoots> {
        let trust = Trust::default().with_domain(self.trust_domain().clone(), &self.roots(), [])?;
        Ok(trust.with_every_namespace_of(self.trust_domain()))
    }

    pub(crate) fn trust_domain(&self) -> &TrustDomain {
        self.authority.trust_domain()
    }

    pub(crate) fn roots(&self) -> Vec<CertificateDer<'static>> {
        self.authority.roots()
    }

    pub(crate) fn roots_sequence(&self) -> u64 {
        Roots::FIRST_SEQUENCE
    }

    pub(crate) fn root_expiry(&self) -> SystemTime {
        self.authority.root_expiry()
    }

    pub(crate) fn issuer_expiry(&self) -> SystemTime {
        self.authority.issuer_expiry()
    }

    fn sign(
        &self,
        subject: &Subject,
        csr: &[u8],
        record: impl FnOnce(&Issued),
    ) -> Result<Vec<CertificateDer<'static>>, IssueError> {
        let chain =
            self.authority.issue(subject, csr, self.config.leaf_lifetime, SystemTime::now())?;
        if let Some(leaf) = chain.first().and_then(Issued::of) {
            record(&leaf);
        }
        Ok(chain)
    }

    pub(crate) async fn publish(&self, agent: &dyn Agent) -> Result<(), ClusterError> {
        let record = TrustRecord {
            trust_domain: self.trust_domain().clone(),
            roots_pem: self.authority.roots_pem().to_owned(),
            proxy_image: self.config.proxy_image.clone(),
        };
        if agent.read_trust().await?.as_ref() == Ok(&record) {
            return Ok(());
        }
        agent.publish_trust(&record).await
    }
}

#[cfg(test)]
mod tests {
    use borough_cluster::folder::Folder;

    use super::*;
    use crate::directory::fixtures::config;

    async fn open(
        folder: &Folder,
        config: &Config,
    ) -> Result<Vec<CertificateDer<'static>>, CaError> {
        let cluster = folder.cluster(config.plane.clone());
        let agent = cluster.agent(&config.plane.namespace).unwrap();
        Ca::open(config, &*cluster, &*agent, Arc::default()).await.map(|ca| ca.roots())
    }

    #[tokio::test]
    async fn a_restart_and_a_replica_that_lost_the_race_get_the_same_ca() {
        let dir = tempfile::tempdir().unwrap();
        let (folder, config) = (Folder::create(dir.path()).unwrap(), config());
        let first = open(&folder, &config).await.unwrap();
        assert_eq!(open(&folder, &config).await.unwrap(), first);

        let rival = Authority::generate(config.trust_domain.clone(), SystemTime::now()).unwrap();
        let stored = folder.cluster(config.plane).initialize_ca(rival.to_stored()).await.unwrap();
        assert_eq!(Authority::from_stored(&stored).unwrap().roots(), first);
    }

    #[tokio::test]
    async fn a_lost_damaged_or_mismatched_ca_is_never_replaced_in_silence() {
        let dir = tempfile::tempdir().unwrap();
        let (folder, config) = (Folder::create(dir.path()).unwrap(), config());
        open(&folder, &config).await.unwrap();
        let file = folder.ca_file(&config.plane);

        let renamed = Config { trust_domain: "other.example".parse().unwrap(), ..config.clone() };
        assert!(matches!(open(&folder, &renamed).await, Err(CaError::OtherDomain { .. })));

        std::fs::write(&file, "{").unwrap();
        assert!(matches!(open(&folder, &config).await, Err(CaError::Damaged { .. })));
        assert_eq!(std::fs::read(&file).unwrap(), b"{");

        std::fs::remove_file(&file).unwrap();
        assert!(matches!(open(&folder, &config).await, Err(CaError::Lost { .. })));
        assert!(!file.exists());
    }
}
