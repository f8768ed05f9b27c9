//! What the plane knows of its members and peers, in the form that its services need. It is a pure
//! function of the members' snapshots and the peers' facts, and is published only when it differs.

mod build;
mod exports;
#[cfg(test)]
pub(crate) mod fixtures;
mod peer;
mod selectorless;
#[cfg(test)]
mod tests;

use std::{collections::BTreeMap, net::IpAddr, sync::Arc};

use borough_api::{
    catalog::{self, Catalog},
    v1::{LocalPod, PodPolicy, TrustedDomain, UncapturedService},
};
use borough_cluster::model::{Account, ConfigMap, Pod, Service, Snapshot};
use borough_config::{
    Namespace, PeerName, PodUid, Revocation, Role, ServiceKey, TrustDomain, keys,
};
use borough_pki::{Principal, SpiffeId};
use tokio::sync::watch;

use self::selectorless::Selectorless;
pub(crate) use self::{
    exports::{Exports, MAX_EXPORTED_ENDPOINTS, MAX_EXPORTED_PORTS, Obstacle},
    peer::Peer,
};
use crate::{
    Config, Plane,
    ca::Published,
    ledger::State,
    policies::{self, Judged, Policies},
};

/// The current directory, and word of the next.
pub(crate) type Current = watch::Receiver<Arc<Directory>>;

#[derive(Debug, Clone)]
pub(crate) struct Directory {
    home: Namespace,
    pub(crate) trust_domain: TrustDomain,
    pub(crate) ca: Arc<Published>,
    members: BTreeMap<Namespace, Arc<Member>>,
    peers: Arc<BTreeMap<PeerName, Peer>>,
    /// What is exported to each peer, in the same order.
    exports: Vec<Exports>,
    /// The Services of all members, and those of peers.
    pub(crate) catalog: Catalog,
}

#[derive(Debug, Default, PartialEq)]
pub(crate) struct Member {
    pub(crate) pods: BTreeMap<PodUid, PodEntry>,
    /// The live pod that has each address.
    holders: BTreeMap<IpAddr, PodUid>,
    pub(crate) catalog: Catalog,
    pub(crate) uncaptured: Vec<UncapturedService>,
    pub(crate) watch_errors: Vec<String>,
    pub(crate) service_flaws: Vec<String>,
    /// `None` until its documents have been listed.
    pub(crate) policies: Option<Arc<Policies>>,
    every_pod: Arc<catalog::Service>,
    /// They are not in its `catalog`, as their endpoints depend on other members' pods.
    selectorless: Vec<Selectorless>,
    /// By name.
    services: BTreeMap<String, Arc<Service>>,
    pub(crate) config_maps: Vec<Arc<ConfigMap>>,
    /// Every kind has been listed.
    pub(crate) is_whole: bool,
    /// Its pods, Services and EndpointSlices have. Until then it has none of them.
    pub(crate) is_listed: bool,
}

#[derive(Debug, Clone, PartialEq)]
pub(crate) struct PodEntry {
    pub(crate) pod: Arc<Pod>,
    /// What its proxy must present, if it has a proxy of this plane.
    pub(crate) identity: Option<SpiffeId>,
    /// The same, if it has a sibling's.
    pub(crate) sibling_identity: Option<SpiffeId>,
    pub(crate) local: LocalPod,
}

impl PodEntry {
    /// It is a plane or a dashboard.
    pub(crate) fn is_boroughs(&self) -> bool {
        let role = self.pod.labels.get(keys::ROLE).map(String::as_str);
        [Role::Plane, Role::Dashboard].iter().any(|own| role == Some(own.as_str()))
    }

    /// It has a proxy of this plane, and has not finished.
    pub(crate) fn has_live_proxy(&self) -> bool {
        self.identity.is_some() && !self.pod.finished
    }

    /// The same, of this plane or a sibling.
    pub(crate) fn is_meshed(&self) -> bool {
        self.presents().is_some() && !self.pod.finished
    }

    fn presents(&self) -> Option<&SpiffeId> {
        self.identity.as_ref().or(self.sibling_identity.as_ref())
    }
}

impl Directory {
    pub(crate) fn new(config: &Config, ca: Arc<Published>) -> Self {
        let (members, peers, exports, catalog) = Default::default();
        let (home, trust_domain) = (config.plane.namespace.clone(), config.trust_domain.clone());
        Self { home, trust_domain, ca, members, peers, exports, catalog }
    }

    /// Whether `id` is that of a member's workload.
    pub(crate) fn is_ours(&self, id: &SpiffeId) -> bool {
        id.trust_domain == self.trust_domain
            && id.namespace().is_some_and(|it| self.members.contains_key(it))
    }

    /// Whether a caller is a member's pod that exists and is not revoked.
    pub(crate) fn is_in_good_standing(&self, caller: &borough_pki::PeerIdentity) -> bool {
        let (Principal::Workload { namespace, account: name }, Some(uid)) =
            (caller.id.principal.clone(), &caller.pod_uid)
        else {
            return false;
        };
        self.is_ours(&caller.id)
            && self.pod_in(&namespace, uid).is_some()
            && self.revocation_of(&Account { namespace, name }, uid).is_none()
    }

    pub(crate) fn is_replica(&self, caller: &borough_pki::PeerIdentity) -> bool {
        caller.id.principal == Principal::Plane && caller.id.trust_domain == self.trust_domain
    }

    /// Its proxy is one that the plane ought to be hearing now.
    pub(crate) fn expects_reports(&self, entry: &PodEntry) -> bool {
        entry.has_live_proxy()
            && entry.pod.is_ready
            && self.revocation_of(&entry.pod.account, &entry.pod.uid).is_none()
    }

    pub(crate) fn revocation_of(&self, account: &Account, uid: &PodUid) -> Option<Revocation> {
        Revocation::reaching(&account.namespace, &account.name, uid)
            .into_iter()
            .find(|it| self.ca.revoked.contains(it))
    }

    pub(crate) fn peers(&self) -> impl Iterator<Item = (&PeerName, &Peer, &Exports)> {
        self.peers.iter().zip(&self.exports).map(|((name, peer), exports)| (name, peer, exports))
    }

    pub(crate) fn peer_of(&self, domain: &TrustDomain) -> Option<(&PeerName, &Peer, &Exports)> {
        self.peers().find(|(_, peer, _)| peer.spec.trust_domain == *domain)
    }

    pub(crate) fn siblings(&self) -> impl Iterator<Item = &TrustDomain> {
        self.peers.values().filter(|peer| peer.spec.sibling).map(|peer| &peer.spec.trust_domain)
    }

    /// The namespaces that a peer may vouch for. A sibling's must be members of both.
    pub(crate) fn trusted_of<'a>(&'a self, peer: &'a Peer) -> impl Iterator<Item = &'a Namespace> {
        peer.trusted.iter().filter(|it| !peer.spec.sibling || self.members.contains_key(it))
    }

    /// What proxies are told of a peer, unless they are to trust none of its workloads.
    pub(crate) fn trusted_domain(&self, peer: &Peer) -> Option<TrustedDomain> {
        let namespaces: Vec<_> = self.trusted_of(peer).map(ToString::to_string).collect();
        let also_revoked = self.ca.revoked.iter().filter(|_| peer.spec.sibling);
        (!peer.anchors.is_empty() && !namespaces.is_empty()).then(|| TrustedDomain {
            name: peer.spec.trust_domain.to_string(),
            roots: peer.anchors.iter().map(|root| root.to_vec()).collect(),
            namespaces,
            lineage: peer.lineage.clone(),
            revoked: peer.revoked.iter().chain(also_revoked).map(ToString::to_string).collect(),
        })
    }

    /// What a pod's proxy is told of it, but for the Policies' rules: discovery adds those, in the
    /// form that the proxy understands.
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
        LocalPod {
            exports,
            policy,
            siblings: self.siblings().map(ToString::to_string).collect(),
            ..entry.local.clone()
        }
    }

    /// `None` while they are not known.
    pub(crate) fn policies_of<'a>(
        &'a self,
        entry: &'a PodEntry,
    ) -> Option<impl Iterator<Item = &'a Judged> + Clone> {
        Some(policies::selecting(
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
        self.policies_of(entry).into_iter().flatten().any(|it| it.in_force.is_enforcing())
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
        self.members.values().find_map(|member| member.pods.get(member.holders.get(&address)?))
    }

    /// The keys under which proxies know a peer's Service. Its usual name is never taken from a
    /// member, or from another cluster, and goes to the first peer by name that has it.
    pub(crate) fn keys_of_import(&self, peer: &PeerName, service: &str) -> Vec<Arc<str>> {
        let is_members = service
            .split_once('/')
            .is_some_and(|(namespace, _)| self.members.keys().any(|it| it.as_str() == namespace));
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

    pub(crate) fn pod(&self, uid: &PodUid) -> Option<&PodEntry> {
        self.members.values().find_map(|member| member.pods.get(uid))
    }

    pub(crate) fn pod_in(&self, namespace: &Namespace, uid: &PodUid) -> Option<&PodEntry> {
        self.member(namespace)?.pods.get(uid)
    }

    pub(crate) fn pods(&self) -> impl Iterator<Item = &PodEntry> {
        self.members.values().flat_map(|member| member.pods.values())
    }

    pub(crate) fn pods_in(
        &self,
        namespace: &Namespace,
    ) -> impl Iterator<Item = &PodEntry> + Clone + use<'_> {
        self.member(namespace).into_iter().flat_map(|member| member.pods.values())
    }

    /// `None` when nothing would change.
    fn with_member(&self, namespace: &Namespace, mut member: Member) -> Option<Self> {
        if self.member(namespace) == Some(&member) {
            return None;
        }
        // Comparing two catalogs is quick for the Services that they share.
        for (name, service) in &mut member.catalog.0 {
            share_if_equal(service, self.catalog.0.get(name));
        }
        share_if_equal(&mut member.every_pod, self.member(namespace).map(|it| &it.every_pod));
        let mut members = self.members.clone();
        members.insert(namespace.clone(), Arc::new(member));
        Some(self.assemble(members, self.peers.clone()))
    }

    pub(crate) fn without_member(&self, namespace: &Namespace) -> Self {
        let mut members = self.members.clone();
        members.remove(namespace);
        self.assemble(members, self.peers.clone())
    }

    /// `None` when nothing would change.
    pub(crate) fn with_peers(&self, peers: BTreeMap<PeerName, Peer>) -> Option<Self> {
        (*self.peers != peers).then(|| self.assemble(self.members.clone(), Arc::new(peers)))
    }

    fn assemble(
        &self,
        members: BTreeMap<Namespace, Arc<Member>>,
        peers: Arc<BTreeMap<PeerName, Peer>>,
    ) -> Self {
        let exports = peers
            .iter()
            .map(|(name, peer)| Exports::new(name, &peer.spec.exports, &self.home, &members))
            .collect();
        let catalog =
            Catalog(members.values().flat_map(|member| member.catalog.0.clone()).collect());
        let (home, trust_domain) = (self.home.clone(), self.trust_domain.clone());
        let mut next = Self {
            home,
            trust_domain,
            ca: self.ca.clone(),
            members,
            peers: peers.clone(),
            exports,
            catalog,
        };
        for member in next.members.values() {
            for service in &member.selectorless {
                let mut resolved = Arc::new(service.resolve(&next));
                share_if_equal(&mut resolved, self.catalog.0.get(&service.key));
                next.catalog.0.insert(service.key.clone(), resolved);
            }
        }
        for (name, peer) in &*peers {
            for (service, imported) in &peer.imports.0 {
                let (keys, mut imported) = (next.keys_of_import(name, service), imported.clone());
                // While a peer moves to its sibling, each exports the pods that it has.
                let twins = peers.values().filter(|other| peer.is_sibling_of(other));
                for theirs in twins.filter_map(|twin| twin.imports.0.get(service)) {
                    Arc::make_mut(&mut imported).endpoints.extend(theirs.endpoints.clone());
                }
                next.catalog.0.extend(keys.into_iter().map(|key| (key, imported.clone())));
            }
        }
        next
    }
}

fn share_if_equal(service: &mut Arc<catalog::Service>, before: Option<&Arc<catalog::Service>>) {
    if let Some(same) = before.filter(|before| *before == service) {
        *service = same.clone();
    }
}

/// Keeps one member's part of the directory current. A burst of changes costs one rebuild.
pub(crate) async fn keep_current(
    plane: &Plane,
    namespace: &Namespace,
    mut snapshots: watch::Receiver<Snapshot>,
    mut policies: watch::Receiver<Option<Arc<Policies>>>,
) -> ! {
    // From the ledger, so that after a restart a sibling's pods are never taken for unmeshed ones.
    let mut ledger = plane.ledger.subscribe();
    let siblings_in = |state: &State| -> build::Siblings {
        let specs = state.peers.values().map(|peer| &peer.spec);
        specs.filter_map(|spec| Some((spec.sibling_plane()?, spec.trust_domain.clone()))).collect()
    };
    loop {
        let siblings = siblings_in(&ledger.borrow_and_update());
        let member =
            build::member(&plane.config, &siblings, namespace, &snapshots.borrow_and_update());
        let policies_now = policies.borrow_and_update().clone();
        if let Some(member) = member {
            put_member(&plane.directory, namespace, Member { policies: policies_now, ..member });
        }
        let changed = tokio::select! {
            changed = snapshots.changed() => changed,
            changed = policies.changed() => changed,
            changed = async { ledger.wait_for(|state| siblings_in(state) != siblings).await.map(drop) } => changed,
        };
        changed.expect("the member's work holds the senders");
    }
}

pub(crate) fn put_member(
    publisher: &watch::Sender<Arc<Directory>>,
    namespace: &Namespace,
    member: Member,
) {
    publisher.send_if_modified(|directory| {
        directory.with_member(namespace, member).map(|next| *directory = Arc::new(next)).is_some()
    });
}
