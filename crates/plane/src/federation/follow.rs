//! Follows one peer's roots and exports. Whatever fails, the last known ones stay.

use std::{
    collections::{BTreeMap, BTreeSet},
    future, io,
    sync::Arc,
    time::{Duration, SystemTime},
};

use backon::{BackoffBuilder, ExponentialBuilder};
use borough_api::{
    batch::MAX_MESSAGE_BYTES,
    catalog::Catalog,
    channel, text,
    v1::{
        FollowRequest, GatewayFault, PeerFacts, federation_service_client::FederationServiceClient,
    },
};
use borough_cluster::Cluster;
use borough_config::{
    MAX_REVOCATIONS, Namespace, PeerName, PlaneRef, Revocation, TrustDomain,
    document::{HostPort, MAX_LISTED_NAMESPACES, SpiffeBundle},
};
use borough_pki::{
    CertificateDer, MAX_ROOTS, Roots, Trust,
    jwt::{JwtKey, MAX_JWT_KEYS},
    tls::Keyring,
};
use parking_lot::Mutex;
use tokio::time::Instant;
use tonic::transport::Channel;
use tower::BoxError;

use super::{
    dial,
    imports::{self, Imports},
};
use crate::{
    config::Config,
    controller_status::{ControllerStatus, PeerStatus, SharedStatus},
    directory::DirectoryReader,
    limits::{MAX_GATEWAY_REPLICAS, MAX_OFFERS, MAX_PEERS},
    state::{PeerRecord, StateStore},
};

/// Jitter adds up to as much again, so the longest pause is four seconds.
const BACKOFF: ExponentialBuilder = ExponentialBuilder::new()
    .with_min_delay(Duration::from_millis(200))
    .with_max_delay(Duration::from_secs(2))
    .with_jitter()
    .without_max_times();
/// A stream that lasted this long was healthy, so the backoff starts again.
const HEALTHY_AFTER: Duration = Duration::from_secs(16);
const FIRST_ANSWER_TIME_LIMIT: Duration = Duration::from_secs(20);
/// Each message can mean work for every proxy, so a peer's are read no faster than this.
const PAUSE_BETWEEN_MESSAGES: Duration = Duration::from_millis(100);
/// A change of the peer's facts also causes a write to Kubernetes, so the pause after one is
/// longer.
const PAUSE_AFTER_FACTS: Duration = Duration::from_secs(1);

/// The fields of a Federation that its follower depends on. A change to them restarts the follower.
#[derive(Clone, PartialEq)]
pub(crate) struct FollowConfig {
    pub(super) trust_domain: TrustDomain,
    config_map_uid: String,
    endpoint: Option<HostPort>,
    via_gateway: bool,
    sibling: Option<PlaneRef>,
    namespaces: BTreeSet<Namespace>,
    roots: SpiffeBundle,
}

pub(super) struct Follower {
    pub(super) config: Arc<Config>,
    pub(super) cluster: Arc<dyn Cluster>,
    pub(super) keyring: Arc<Keyring>,
    pub(super) state: Arc<StateStore>,
    pub(super) imports: Arc<Imports>,
    pub(super) status: SharedStatus,
    pub(super) directory: DirectoryReader,
    pub(super) name: PeerName,
    pub(super) following: FollowConfig,
}

impl FollowConfig {
    pub(super) fn of(PeerRecord { config_map_uid, spec, .. }: &PeerRecord) -> Self {
        Self {
            trust_domain: spec.trust_domain.clone(),
            config_map_uid: config_map_uid.clone(),
            endpoint: spec.endpoint.clone(),
            via_gateway: spec.gateway,
            sibling: spec.sibling_plane(),
            namespaces: spec.namespaces.clone(),
            roots: spec.roots.clone(),
        }
    }
}

impl Follower {
    pub(super) async fn run(self) {
        let mut delays = BACKOFF.build();
        loop {
            let started = Instant::now();
            let had_link = self.has_link(&self.status.borrow());
            let mut has_synced = false;
            let ended = self.follow(&mut has_synced).await;
            if started.elapsed() > HEALTHY_AFTER {
                delays = BACKOFF.build();
            }
            // A gateway that drains cuts the stream. That is a failure only if no other replica takes
            // it over. A stream that had the peer's facts lasts at least the pause after them, so a
            // shorter one is a failure, and must not be dialled again at once.
            if has_synced && self.following.via_gateway && started.elapsed() >= PAUSE_AFTER_FACTS {
                continue;
            }
            if let Err(error) = ended {
                self.update_status(|link| {
                    link.failure = Some(text::printable(&text::root_cause(&*error)));
                    link.fault = GatewayFault::of(&*error);
                });
            }
            tokio::select! {
                () = tokio::time::sleep(delays.next().expect("the backoff has no end")) => {}
                () = self.link_comes_up(), if self.following.via_gateway && !had_link => {}
            }
        }
    }

    /// Whether a ready replica of the gateway has a link to the peer.
    fn has_link(&self, status: &ControllerStatus) -> bool {
        let directory = self.directory.current();
        let mut gateways =
            directory.ready_gateways().filter_map(|pod| status.gateways.get(&pod.uid));
        gateways.any(|gateway| gateway.has_link_to(&self.following.trust_domain))
    }

    async fn link_comes_up(&self) {
        let mut statuses = self.status.subscribe();
        let mut directories = self.directory.subscribe();
        loop {
            if self.has_link(&statuses.borrow_and_update()) {
                return;
            }
            tokio::select! {
                _ = statuses.changed() => {}
                _ = directories.changed() => {}
            }
        }
    }

    /// Follows one stream. Returns `Ok` when a root that may have verified the peer is no longer
    /// trusted, so that the caller connects and verifies again.
    async fn follow(&self, has_synced: &mut bool) -> Result<(), BoxError> {
        let anchors = self.anchors();
        let FollowConfig { trust_domain, namespaces, .. } = &self.following;
        let channel = self.channel(&anchors).await?;
        let mut client =
            FederationServiceClient::new(channel).max_decoding_message_size(MAX_MESSAGE_BYTES);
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
                self.apply_facts(facts)?;
            }
            imports::apply(&mut catalog, update.services, trust_domain, |namespace| {
                namespaces.contains(namespace) && self.following.sibling.is_none()
            })?;
            if update.synced {
                self.imports.put(&self.name, trust_domain, catalog.clone());
                self.update_status(|link| {
                    link.failure = None;
                    link.fault = None;
                });
                *has_synced = true;
            }
            tokio::time::sleep(pause).await;
        }
    }

    fn anchors(&self) -> Vec<CertificateDer<'static>> {
        let state = self.state.subscribe();
        let anchors =
            state.borrow().peers.get(&self.name).map(|record| record.anchors(SystemTime::now()));
        anchors.unwrap_or_default()
    }

    async fn channel(&self, anchors: &[CertificateDer<'static>]) -> Result<Channel, BoxError> {
        let domain = self.following.trust_domain.clone();
        let trust = Trust::default().with_domain(domain.clone(), anchors, []);
        let keyring = Keyring::anonymous(trust.or(Err("none of its roots counts"))?);
        keyring.credential.store(self.keyring.credential.load_full());
        if self.following.via_gateway {
            // The dial is made here and not by the channel, whose errors would not say which hop failed.
            let dialling =
                dial::through_gateway(self.keyring.clone(), self.directory.clone(), domain.clone());
            let stream = Mutex::new(Some(dialling.await?));
            let once = move || {
                let stream = stream.lock().take();
                future::ready(stream.ok_or_else(|| io::Error::other("the connection has closed")))
            };
            return Ok(channel::to_plane(&keyring, domain, once));
        }
        let address: Arc<str> = match (&self.following.sibling, &self.following.endpoint) {
            (Some(sibling), _) => self.cluster.control_address(sibling).into(),
            (None, Some(endpoint)) => endpoint.to_string().into(),
            (None, None) => return Err("its Federation has no endpoint".into()),
        };
        Ok(channel::to_plane(&keyring, domain, move || channel::dial_tcp(address.clone())))
    }

    fn apply_facts(&self, facts: PeerFacts) -> Result<(), BoxError> {
        if facts.disowned {
            self.record(|record| record.disowned = true);
            return Err("the peer has declared its roots compromised".into());
        }
        let unusable = |error| format!("the peer sent roots that cannot be used: {error}");
        let jwt_keys = facts.jwt_keys.iter().take(MAX_JWT_KEYS);
        let roots = Roots::new(&self.following.trust_domain, facts.roots_sequence, facts.roots)
            .map_err(unusable)?
            .with_jwt_keys(jwt_keys.filter_map(|key| JwtKey::new(&key.key_id, &key.public_key)));
        if roots.unexpired(SystemTime::now()).is_empty() {
            return Err("the peer sent only roots that have expired".into());
        }
        let is_absent =
            |listed: &&Namespace| !facts.members.iter().any(|member| member == listed.as_str());
        let revoked =
            facts.revoked.iter().take(MAX_REVOCATIONS).map(|text| text.parse::<Revocation>());
        let mut revoked = revoked.collect::<Result<BTreeSet<_>, _>>()?;
        let is_sibling = self.following.sibling.is_some();
        // The peer's gateway may be in a namespace that is not listed. A peer's revocations reach only
        // its own certificates, so keeping more of them gives it nothing.
        let keeps_all = is_sibling || self.following.via_gateway;
        revoked.retain(|revocation| {
            keeps_all || self.following.namespaces.contains(revocation.namespace())
        });
        let siblings: BTreeSet<_> = facts
            .siblings
            .iter()
            .take(MAX_PEERS)
            .filter_map(|domain| domain.parse().ok())
            .collect();
        let is_mutual = is_sibling && siblings.contains(&self.config.trust_domain);
        let members = facts.members.iter().take(MAX_OFFERS + 1).filter(|_| is_mutual);
        let mut epochs = BTreeMap::new();
        for (namespace, epoch) in facts.epochs.iter().take(MAX_OFFERS) {
            let namespace: Namespace = namespace.parse()?;
            if is_sibling || self.following.namespaces.contains(&namespace) {
                epochs.insert(namespace, epoch.parse()?);
            }
        }
        self.record(|record| {
            record.follow(&roots);
            record.absent = self.following.namespaces.iter().filter(is_absent).cloned().collect();
            record.revoked = revoked;
            record.epochs = epochs;
            record.siblings = siblings;
            record.members = members.filter_map(|member| member.parse().ok()).collect();
        });
        let held = facts.held_roots.iter().take(MAX_ROOTS);
        let accepted = facts.accepted_namespaces.iter().take(MAX_LISTED_NAMESPACES);
        let replicas = facts.gateway_replicas.iter().take(MAX_GATEWAY_REPLICAS);
        self.update_status(|link| {
            link.gateway_replicas = replicas.filter_map(|uid| uid.parse().ok()).collect();
            link.accepted = accepted.filter_map(|name| name.parse().ok()).collect();
            link.sequence = roots.sequence;
            link.readiness = facts.readiness.filter(|_| is_mutual);
            link.held_roots = held.filter_map(|root| root.parse().ok()).collect();
        });
        Ok(())
    }

    fn record(&self, change: impl FnOnce(&mut PeerRecord)) {
        self.state.change(|state| {
            // A follower whose settings are outdated changes nothing: the admin may have replaced
            // the roots that verified its connection.
            let record = state
                .peers
                .get_mut(&self.name)
                .filter(|record| FollowConfig::of(record) == self.following);
            if let Some(record) = record {
                change(record);
            }
        });
    }

    fn update_status(&self, change: impl FnOnce(&mut PeerStatus)) {
        self.status.send_if_modified(|status| {
            let before = status.peers.get(&self.name).cloned();
            let link = status.peers.entry(self.name.clone()).or_insert_with(PeerStatus::connecting);
            change(link);
            before.as_ref() != Some(link)
        });
    }
}
