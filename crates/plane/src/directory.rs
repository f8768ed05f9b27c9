//! What the plane knows of its members and peers, in the form that its services need. It is a pure
//! function of the members' snapshots and the peers' facts, and is published only when it differs.

mod assemble;
mod build;
mod bundles;
mod changes;
mod differences;
mod egress;
mod endpoints;
mod exports;
mod failover;
#[cfg(test)]
pub(crate) mod fixtures;
mod gateway;
mod handle;
#[cfg(test)]
mod incremental_tests;
mod peer;
mod policies;
mod routes;
mod selection;
mod selectorless;
mod splits;
mod subscribers;
#[cfg(test)]
mod tests;
mod tracings;
mod zones;

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
    sync::Arc,
};

use borough_api::{
    catalog::{self, Catalog},
    v1::{LocalPod, PodPolicy, TrustedDomain, UncapturedService},
};
use borough_cluster::model::{Account, ConfigMap, Pod, Service};
use borough_config::{
    Epoch, Namespace, PeerName, PodUid, Revocation, Role, ServiceKey, TrustDomain, keys,
};
use borough_pki::{Principal, RootSet, SpiffeId, jwt::JwtKey};

use self::selectorless::Selectorless;
pub(crate) use self::{
    build::{LastBuild, Siblings, rebuild_member},
    bundles::jwt_keys_as_sent,
    egress::{AdmittedEgress, EgressDocuments, egress_selecting},
    exports::{ExportObstacle, Exports, MAX_EXPORTED_ENDPOINTS, MAX_EXPORTED_PORTS},
    failover::{Listings, Unreachable},
    handle::{DirectoryReader, DirectoryWriter},
    peer::FederatedPeer,
    policies::{AdmittedPolicy, Policies, selecting},
    routes::{
        AdmittedRoutes, ConsumerRoutes, MAX_COMPILED_BYTES, ParentOutcome, Problem,
        RoutingDocument, RoutingSpec, apply_routes,
    },
    splits::{
        Backends, MAX_PORTS, MAX_REVISIONS, Obstacle, Revisions, Split, Stage, apply_splits,
        revision_of,
    },
    subscribers::Interest,
    tracings::{AdmittedTracing, Tracings},
};
use crate::config::Config;

/// What proxies and peers are told of the CA.
#[derive(Debug, Default, PartialEq)]
pub(crate) struct CaSnapshot {
    pub(crate) roots: RootSet,
    pub(crate) signing_root: String,
    pub(crate) revoked: BTreeSet<Revocation>,
    /// Those with which a peer may dial the gateway.
    pub(crate) knocks: BTreeSet<String>,
    pub(crate) jwt_keys: Vec<JwtKey>,
}

#[derive(Debug, Clone)]
pub(crate) struct Directory {
    home: Namespace,
    gateway_account: Account,
    pub(crate) trust_domain: TrustDomain,
    pub(crate) ca: Arc<CaSnapshot>,
    members: BTreeMap<Namespace, Arc<Member>>,
    peers: Arc<BTreeMap<PeerName, FederatedPeer>>,
    /// What is exported to each peer, in the order of `peers`.
    exports: Vec<Arc<Exports>>,
    /// The Services of all members, and those of peers.
    pub(crate) catalog: Catalog,
    /// Has an entry for each member that has routes.
    consumer_routes: BTreeMap<Namespace, Arc<ConsumerRoutes>>,
    listings: Arc<Listings>,
}

#[derive(Debug, Default, PartialEq)]
pub(crate) struct Member {
    /// Tells the namespace from an earlier one of its name. Empty for the plane's own.
    pub(crate) namespace_uid: String,
    /// Tells this membership from the namespace's earlier ones.
    pub(crate) epoch: Option<Epoch>,
    pub(crate) pods: BTreeMap<PodUid, Arc<PodEntry>>,
    /// The unfinished pods of the plane's gateway. Only the plane's own namespace has any.
    gateway_pods: Vec<Arc<Pod>>,
    /// The live pod that has each address.
    holders: BTreeMap<IpAddr, PodUid>,
    /// The zone of each node, as far as the member's objects tell it.
    zones: BTreeMap<String, String>,
    pub(crate) catalog: Catalog,
    pub(crate) uncaptured: Vec<UncapturedService>,
    pub(crate) watch_errors: Vec<String>,
    /// The limits on its objects that the member is over. They are among `watch_errors` too.
    pub(crate) breaches: Vec<String>,
    pub(crate) service_flaws: Vec<String>,
    /// `None` until the member's documents have been listed.
    pub(crate) policies: Option<Arc<Policies>>,
    /// Known whenever `policies` is.
    pub(crate) egress: Option<Arc<EgressDocuments>>,
    /// `None` until they have been read.
    pub(crate) tracings: Option<Arc<Tracings>>,
    pub(crate) routes: Arc<AdmittedRoutes>,
    /// Its routes can be neither listed nor read from the store, so proxies keep those that they have.
    pub(crate) has_unknown_routes: bool,
    /// How each route, by its ID, fares at its parents in this member.
    route_outcomes: BTreeMap<String, Vec<ParentOutcome>>,
    /// The keys of the Services that proxies would not capture if they had no routes and no fallback.
    captured_for_routes: BTreeSet<String>,
    every_pod: Arc<catalog::Service>,
    /// The Services with no selector. They are not in `catalog`, because their endpoints depend on
    /// other members' pods.
    selectorless: Vec<Selectorless>,
    /// All of the member's Services, by name.
    services: BTreeMap<String, Arc<Service>>,
    pub(crate) config_maps: Vec<Arc<ConfigMap>>,
    /// Every kind of object has been listed, documents too.
    pub(crate) is_synced: bool,
    /// The pods, Services and EndpointSlices have all been listed, and are within their limits.
    /// Otherwise the member has none of them, and proxies send no call to it in plaintext.
    pub(crate) is_listed: bool,
}

#[derive(Debug, Clone, PartialEq)]
pub(crate) struct PodEntry {
    pub(crate) pod: Arc<Pod>,
    /// The identity that the pod's proxy must present, if the proxy belongs to this plane.
    pub(crate) identity: Option<SpiffeId>,
    /// The identity that the pod's proxy must present, if the proxy belongs to a sibling.
    pub(crate) sibling_identity: Option<SpiffeId>,
    pub(crate) local: LocalPod,
}

/// With this, two `Arc`s of one entry are equal without a look at it.
impl Eq for PodEntry {}

impl Member {
    fn add_breach(&mut self, breach: String) {
        self.watch_errors.push(breach.clone());
        self.breaches.push(breach);
    }

    fn pod_at(&self, address: IpAddr) -> Option<&PodEntry> {
        self.pods.get(self.holders.get(&address)?).map(Arc::as_ref)
    }
}

impl PodEntry {
    /// Whether the pod is one of Borough's own: a plane, a gateway, a dashboard or the install's Job.
    pub(crate) fn is_borough_component(&self) -> bool {
        let role = self.pod.labels.get(keys::ROLE).map(String::as_str);
        [Role::Plane, Role::Gateway, Role::Dashboard, Role::Protect]
            .iter()
            .any(|own| role == Some(own.as_str()))
    }

    /// Whether the pod has a proxy of this plane, and has not finished.
    pub(crate) fn has_live_proxy(&self) -> bool {
        self.identity.is_some() && !self.pod.finished
    }

    /// Whether the pod has a proxy of this plane or of a sibling, and has not finished.
    pub(crate) fn is_meshed(&self) -> bool {
        self.presents().is_some() && !self.pod.finished
    }

    fn presents(&self) -> Option<&SpiffeId> {
        self.identity.as_ref().or(self.sibling_identity.as_ref())
    }
}

impl Directory {
    pub(crate) fn new(config: &Config, ca: Arc<CaSnapshot>) -> Self {
        Self {
            home: config.plane.namespace.clone(),
            gateway_account: Account {
                namespace: config.plane.namespace.clone(),
                name: config.plane.gateway_account(),
            },
            trust_domain: config.trust_domain.clone(),
            ca,
            members: BTreeMap::new(),
            peers: Arc::default(),
            exports: Vec::new(),
            catalog: Catalog::default(),
            consumer_routes: BTreeMap::new(),
            listings: Arc::default(),
        }
    }

    /// Whether `id` is that of a member's workload.
    pub(crate) fn is_ours(&self, id: &SpiffeId) -> bool {
        id.trust_domain == self.trust_domain
            && id.namespace().is_some_and(|namespace| self.members.contains_key(namespace))
    }

    /// Whether a caller is a member's pod that exists and is not revoked.
    pub(crate) fn is_live_member_pod(&self, caller: &borough_pki::PeerIdentity) -> bool {
        let (Principal::Workload { namespace, account: name }, Some(uid)) =
            (caller.id.principal.clone(), &caller.pod_uid)
        else {
            return false;
        };
        self.is_ours(&caller.id)
            && self.accepts_epoch(&namespace, caller.epoch.as_ref())
            && self.pod_in(&namespace, uid).is_some()
            && self.revocation_of(&Account { namespace, name }, uid).is_none()
    }

    pub(crate) fn epoch_of(&self, namespace: &Namespace) -> Option<&Epoch> {
        self.member(namespace)?.epoch.as_ref()
    }

    /// Whether a certificate with this epoch is of the namespace's present membership.
    pub(crate) fn accepts_epoch(&self, namespace: &Namespace, epoch: Option<&Epoch>) -> bool {
        self.epoch_of(namespace).is_none_or(|present| Some(present) == epoch)
    }

    /// The members' epochs, as proxies and peers are told them.
    pub(crate) fn epochs(&self) -> BTreeMap<String, String> {
        let entry = |namespace| Some((namespace, self.epoch_of(namespace)?));
        epochs_as_sent(self.namespaces().filter_map(entry))
    }

    pub(crate) fn is_replica(&self, caller: &borough_pki::PeerIdentity) -> bool {
        caller.id.principal == Principal::Plane && caller.id.trust_domain == self.trust_domain
    }

    /// Whether the pod's proxy should be sending reports now.
    pub(crate) fn expects_reports(&self, entry: &PodEntry) -> bool {
        entry.has_live_proxy()
            && entry.pod.is_ready
            && self.revocation_of(&entry.pod.account, &entry.pod.uid).is_none()
    }

    pub(crate) fn revocation_of(&self, account: &Account, uid: &PodUid) -> Option<Revocation> {
        Revocation::reaching(&account.namespace, &account.name, uid)
            .into_iter()
            .find(|revocation| self.ca.revoked.contains(revocation))
    }

    pub(crate) fn peers(&self) -> impl Iterator<Item = (&PeerName, &FederatedPeer, &Exports)> {
        self.peers.iter().zip(&self.exports).map(|((name, peer), exports)| (name, peer, &**exports))
    }

    pub(crate) fn peer_of(
        &self,
        domain: &TrustDomain,
    ) -> Option<(&PeerName, &FederatedPeer, &Exports)> {
        self.peers().find(|(_, peer, _)| peer.spec.trust_domain == *domain)
    }

    pub(crate) fn siblings(&self) -> impl Iterator<Item = &TrustDomain> {
        self.peers.values().filter(|peer| peer.spec.sibling).map(|peer| &peer.spec.trust_domain)
    }

    /// The namespaces whose workloads a peer may vouch for. For a sibling, only those that are
    /// members of both planes.
    pub(crate) fn trusted_of<'a>(
        &'a self,
        peer: &'a FederatedPeer,
    ) -> impl Iterator<Item = &'a Namespace> {
        peer.trusted
            .iter()
            .filter(|namespace| !peer.spec.sibling || self.members.contains_key(namespace))
    }

    /// What proxies are told of a peer, unless they are to trust none of its workloads.
    pub(crate) fn trusted_domain(&self, peer: &FederatedPeer) -> Option<TrustedDomain> {
        let has_workloads = !peer.anchors.is_empty() && self.trusted_of(peer).next().is_some();
        has_workloads.then(|| self.domain_of(peer))
    }

    /// A peer's roots, and the identities that they may vouch for.
    pub(crate) fn domain_of(&self, peer: &FederatedPeer) -> TrustedDomain {
        let also_revoked = self.ca.revoked.iter().filter(|_| peer.spec.sibling);
        TrustedDomain {
            name: peer.spec.trust_domain.to_string(),
            roots: peer.anchors.iter().map(|root| root.to_vec()).collect(),
            namespaces: self.trusted_of(peer).map(ToString::to_string).collect(),
            lineage: peer.lineage.clone(),
            epochs: epochs_as_sent(&peer.epochs),
            revoked: peer.revoked.iter().chain(also_revoked).map(ToString::to_string).collect(),
        }
    }

    /// What a pod's proxy is told about its own pod, except the Policies' rules and its
    /// namespace's routes. Discovery adds those.
    pub(crate) fn local_pod(&self, entry: &PodEntry) -> LocalPod {
        let exports = self.peers().filter_map(|(_, peer, exports)| {
            Some((peer.spec.trust_domain.to_string(), exports.ports_of(&entry.pod.uid)?))
        });
        let exports: BTreeMap<_, _> = exports.collect();
        let peers = self
            .peers
            .iter()
            .map(|(name, peer)| (peer.spec.trust_domain.to_string(), name.to_string()));
        let policy = self.policies_of(entry).map(|_| PodPolicy {
            peer_names: peers.filter(|(domain, _)| exports.contains_key(domain)).collect(),
            probes: entry.pod.probes.clone(),
            node_addresses: entry.pod.node_addresses.iter().map(ToString::to_string).collect(),
            ..PodPolicy::default()
        });
        let member = self.member(&entry.pod.account.namespace);
        LocalPod {
            workload_api: self.bundles_for(&entry.pod),
            has_unknown_routes: member.is_some_and(|member| member.has_unknown_routes),
            exports,
            policy,
            siblings: self.siblings().map(ToString::to_string).collect(),
            zone: self.zone_of(&entry.pod).unwrap_or_default().to_owned(),
            peer_access: self.peer_access(&entry.pod.account.namespace),
            tracing: member.and_then(|member| member.pod_tracing(entry)),
            has_unknown_tracing: member.is_none_or(|member| member.tracings.is_none()),
            ..entry.local.clone()
        }
    }

    /// The Policies that select the pod. `None` until its member's Policies are known.
    pub(crate) fn policies_of<'a>(
        &'a self,
        entry: &'a PodEntry,
    ) -> Option<impl Iterator<Item = &'a AdmittedPolicy> + Clone> {
        Some(selecting(
            self.member(&entry.pod.account.namespace)?.policies.as_ref()?,
            &entry.pod.labels,
        ))
    }

    pub(crate) fn services_of<'a>(
        &'a self,
        entry: &'a PodEntry,
    ) -> impl Iterator<Item = &'a Service> {
        let services = self
            .member(&entry.pod.account.namespace)
            .into_iter()
            .flat_map(|member| member.services.values());
        services.map(Arc::as_ref).filter(|service| service.selects(&entry.pod))
    }

    pub(crate) fn is_guarded(&self, entry: &PodEntry) -> bool {
        self.policies_of(entry).into_iter().flatten().any(|policy| policy.in_force.is_enforcing())
    }

    /// What every proxy is told of: the Services, and each member's meshed pods.
    pub(crate) fn catalog_for_proxies(&self) -> Catalog {
        let mut catalog = self.catalog.clone();
        for (namespace, member) in &self.members {
            catalog.0.insert(
                format!("{namespace}/{}", ServiceKey::EVERY_POD).into(),
                member.every_pod.clone(),
            );
        }
        catalog
    }

    pub(crate) fn pod_at(&self, address: IpAddr) -> Option<&PodEntry> {
        self.members.values().find_map(|member| member.pod_at(address))
    }

    /// The keys under which proxies know a peer's Service. It always has `NAMESPACE/NAME@PEER`. It
    /// also has the plain key, unless that namespace is a member, the peer is in another cluster,
    /// or a peer whose name sorts earlier exports the same Service.
    pub(crate) fn keys_of_import(&self, peer: &PeerName, service: &str) -> Vec<Arc<str>> {
        let is_members = service.split_once('/').is_some_and(|(namespace, _)| {
            self.members.keys().any(|member| member.as_str() == namespace)
        });
        let first = self
            .peers
            .iter()
            .find(|(_, peer)| peer.is_in_this_cluster() && peer.imports.0.contains_key(service));
        let usual =
            (!is_members && first.is_some_and(|(name, _)| name == peer)).then(|| service.into());
        usual.into_iter().chain([format!("{service}@{peer}").into()]).collect()
    }

    pub(crate) fn member(&self, namespace: &Namespace) -> Option<&Member> {
        self.members.get(namespace).map(Arc::as_ref)
    }

    pub(crate) fn namespaces(&self) -> impl Iterator<Item = &Namespace> {
        self.members.keys()
    }

    pub(crate) fn unknown_namespaces(&self) -> impl Iterator<Item = &Namespace> {
        self.members.iter().filter(|(_, member)| !member.is_listed).map(|(namespace, _)| namespace)
    }

    pub(crate) fn with_unknown_routes(&self) -> impl Iterator<Item = &Namespace> {
        let members = self.members.iter().filter(|(_, member)| member.has_unknown_routes);
        members.map(|(namespace, _)| namespace)
    }

    pub(crate) fn pod(&self, uid: &PodUid) -> Option<&PodEntry> {
        self.members.values().find_map(|member| member.pods.get(uid)).map(Arc::as_ref)
    }

    pub(crate) fn pod_in(&self, namespace: &Namespace, uid: &PodUid) -> Option<&PodEntry> {
        self.member(namespace)?.pods.get(uid).map(Arc::as_ref)
    }

    pub(crate) fn pods(&self) -> impl Iterator<Item = &PodEntry> {
        self.members.values().flat_map(|member| member.pods.values()).map(Arc::as_ref)
    }

    pub(crate) fn pods_in(
        &self,
        namespace: &Namespace,
    ) -> impl Iterator<Item = &PodEntry> + Clone + use<'_> {
        self.member(namespace).into_iter().flat_map(|member| member.pods.values()).map(Arc::as_ref)
    }
}

pub(crate) fn epochs_as_sent<'a>(
    epochs: impl IntoIterator<Item = (&'a Namespace, &'a Epoch)>,
) -> BTreeMap<String, String> {
    epochs
        .into_iter()
        .map(|(namespace, epoch)| (namespace.to_string(), epoch.to_string()))
        .collect()
}
