//! Follows one peer's roots and exports. Whatever fails, the last known ones stay.

use std::{
    collections::BTreeSet,
    sync::Arc,
    time::{Duration, SystemTime},
};

use borough_api::{
    batch::MAX_MESSAGE_BYTES,
    catalog::Catalog,
    channel, text,
    v1::{FollowRequest, PeerFacts, Readiness, federation_service_client::FederationServiceClient},
};
use borough_config::{
    MAX_REVOCATIONS, Namespace, PeerName, PlaneRef, Revocation, TrustDomain,
    document::{HostPort, MAX_LISTED_NAMESPACES, SpiffeBundle},
};
use borough_pki::{CertificateDer, Fingerprint, MAX_ROOTS, Roots, Trust, tls::Keyring};
use tokio::time::Instant;
use tonic::transport::Channel;
use tower::BoxError;

use super::{MAX_PEERS, imports};
use crate::{Plane, ledger::PeerRecord, membership::MAX_OFFERS};

const FIRST_RETRY: Duration = Duration::from_millis(200);
const LAST_RETRY: Duration = Duration::from_secs(4);
const FIRST_ANSWER_TIME_LIMIT: Duration = Duration::from_secs(20);
/// Each message can mean work for every proxy, so a peer's are read no faster than this.
const PAUSE_BETWEEN_MESSAGES: Duration = Duration::from_millis(100);
/// A change of the peer's facts is also a write to Kubernetes.
const PAUSE_AFTER_FACTS: Duration = Duration::from_secs(1);

/// The part of a Federation under which its peer is followed. A change starts a new follower.
#[derive(Clone, PartialEq)]
pub(super) struct Terms {
    pub(super) trust_domain: TrustDomain,
    config_map_uid: String,
    endpoint: HostPort,
    sibling: Option<PlaneRef>,
    namespaces: BTreeSet<Namespace>,
    roots: SpiffeBundle,
}

/// How following a peer goes.
#[derive(Debug, Clone, Default, PartialEq)]
pub(crate) struct Link {
    /// `None` while the peer is being followed.
    pub(crate) failure: Option<String>,
    /// Our namespaces that the peer lists.
    pub(crate) accepted: Vec<Namespace>,
    /// The sequence number of the roots that it last sent.
    pub(crate) sequence: u64,
    /// Our roots that it has acknowledged.
    pub(crate) held_roots: BTreeSet<Fingerprint>,
    /// Of a sibling.
    pub(crate) readiness: Option<Readiness>,
}

pub(super) struct Follower {
    pub(super) plane: Arc<Plane>,
    pub(super) name: PeerName,
    pub(super) terms: Terms,
}

impl Terms {
    pub(super) fn of(PeerRecord { config_map_uid, spec, .. }: &PeerRecord) -> Self {
        Self {
            trust_domain: spec.trust_domain.clone(),
            config_map_uid: config_map_uid.clone(),
            endpoint: spec.endpoint.clone(),
            sibling: spec.sibling_plane(),
            namespaces: spec.namespaces.clone(),
            roots: spec.roots.clone(),
        }
    }
}

impl Follower {
    pub(super) async fn run(self) {
        let mut retry = FIRST_RETRY;
        loop {
            let started = Instant::now();
            if let Err(error) = self.follow().await {
                self.note(|link| link.failure = Some(text::printable(&text::root_cause(&*error))));
            }
            retry = if started.elapsed() > 4 * LAST_RETRY {
                FIRST_RETRY
            } else {
                LAST_RETRY.min(retry * 2)
            };
            tokio::time::sleep(retry.mul_f64(0.5 + fastrand::f64() / 2.0)).await;
        }
    }

    /// Returns when a root by which the peer may have been verified has gone.
    async fn follow(&self) -> Result<(), BoxError> {
        let anchors = self.anchors();
        let Terms { trust_domain, namespaces, .. } = &self.terms;
        let mut client = FederationServiceClient::new(self.channel(&anchors)?)
            .max_decoding_message_size(MAX_MESSAGE_BYTES);
        let request =
            FollowRequest { namespaces: namespaces.iter().map(ToString::to_string).collect() };
        let late = |_| "the peer did not answer in time";
        let mut updates = tokio::time::timeout(FIRST_ANSWER_TIME_LIMIT, client.follow(request))
            .await
            .map_err(late)??
            .into_inner();
        let mut catalog = Catalog::default();
        let is_verified = |now: &[CertificateDer]| anchors.iter().all(|root| now.contains(root));
        loop {
            let update = updates.message().await?.ok_or("the peer ended the stream")?;
            if !is_verified(&self.anchors()) {
                return Ok(());
            }
            let pause =
                if update.facts.is_some() { PAUSE_AFTER_FACTS } else { PAUSE_BETWEEN_MESSAGES };
            if let Some(facts) = update.facts {
                self.take(facts)?;
            }
            imports::apply(&mut catalog, update.services, trust_domain, |namespace| {
                namespaces.contains(namespace) && self.terms.sibling.is_none()
            })?;
            if update.synced {
                self.plane.imports.put(&self.name, trust_domain, catalog.clone());
                self.note(|link| link.failure = None);
            }
            tokio::time::sleep(pause).await;
        }
    }

    fn anchors(&self) -> Vec<CertificateDer<'static>> {
        let state = self.plane.ledger.subscribe();
        let anchors = state.borrow().peers.get(&self.name).map(|it| it.anchors(SystemTime::now()));
        anchors.unwrap_or_default()
    }

    fn channel(&self, anchors: &[CertificateDer<'_>]) -> Result<Channel, BoxError> {
        let domain = self.terms.trust_domain.clone();
        let trust = Trust::default().with_domain(domain.clone(), anchors, []);
        let keyring = Keyring::anonymous(trust.or(Err("none of its roots counts"))?);
        keyring.credential.store(self.plane.keyring.credential.load_full());
        let address: Arc<str> = match &self.terms.sibling {
            Some(sibling) => self.plane.cluster.control_address(sibling).into(),
            None => self.terms.endpoint.to_string().into(),
        };
        Ok(channel::to_plane(&keyring, domain, move || channel::dial_tcp(address.clone())))
    }

    fn take(&self, facts: PeerFacts) -> Result<(), BoxError> {
        if facts.disowned {
            self.record(|record| record.disowned = true);
            return Err("the peer has declared its roots compromised".into());
        }
        let unusable = |error| format!("the peer sent roots that cannot be used: {error}");
        let roots = Roots::new(&self.terms.trust_domain, facts.roots_sequence, facts.roots)
            .map_err(unusable)?;
        if roots.unexpired(SystemTime::now()).is_empty() {
            return Err("the peer sent only roots that have expired".into());
        }
        let is_absent = |listed: &&Namespace| !facts.members.iter().any(|it| it == listed.as_str());
        let revoked =
            facts.revoked.iter().take(MAX_REVOCATIONS).map(|text| text.parse::<Revocation>());
        let mut revoked = revoked.collect::<Result<BTreeSet<_>, _>>()?;
        let is_sibling = self.terms.sibling.is_some();
        revoked.retain(|it| is_sibling || self.terms.namespaces.contains(it.namespace()));
        let siblings: BTreeSet<_> =
            facts.siblings.iter().take(MAX_PEERS).filter_map(|it| it.parse().ok()).collect();
        let is_mutual = is_sibling && siblings.contains(&self.plane.config.trust_domain);
        let members = facts.members.iter().take(MAX_OFFERS + 1).filter(|_| is_mutual);
        self.record(|record| {
            record.follow(&roots);
            record.absent = self.terms.namespaces.iter().filter(is_absent).cloned().collect();
            (record.revoked, record.siblings) = (revoked, siblings);
            record.members = members.filter_map(|it| it.parse().ok()).collect();
        });
        let held = facts.held_roots.iter().take(MAX_ROOTS);
        let accepted = facts.accepted_namespaces.iter().take(MAX_LISTED_NAMESPACES);
        self.note(|link| {
            link.accepted = accepted.filter_map(|name| name.parse().ok()).collect();
            link.sequence = roots.sequence;
            link.readiness = facts.readiness.filter(|_| is_mutual);
            link.held_roots = held.filter_map(|root| root.parse().ok()).collect();
        });
        Ok(())
    }

    fn record(&self, change: impl FnOnce(&mut PeerRecord)) {
        self.plane.ledger.change(|state| {
            // The admin may have replaced the roots by which this connection was verified.
            let record = state.peers.get_mut(&self.name).filter(|it| Terms::of(it) == self.terms);
            record.map_or((), change)
        });
    }

    fn note(&self, change: impl FnOnce(&mut Link)) {
        self.plane.board.send_if_modified(|board| {
            let before = board.links.get(&self.name).cloned();
            let link = board.links.entry(self.name.clone()).or_insert_with(Link::connecting);
            change(link);
            before.as_ref() != Some(link)
        });
    }
}

impl Link {
    pub(crate) fn connecting() -> Self {
        Self { failure: Some("it has not answered yet".to_owned()), ..Self::default() }
    }
}
