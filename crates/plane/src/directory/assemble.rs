//! Puts the members and the peers together, and works out what depends on several of them.

use std::{collections::BTreeMap, sync::Arc};

use borough_api::catalog::{self, Catalog};
use borough_config::{Namespace, PeerName};

use super::{
    Directory, Member, exports::Exports, peer::FederatedPeer, routes::ConsumerRoutes,
    selectorless::Selectorless,
};

impl Directory {
    /// Returns the directory with this member, or `None` if nothing would change.
    pub(super) fn with_member(&self, namespace: &Namespace, mut member: Member) -> Option<Self> {
        let Some(before) = self.members.get(namespace) else {
            let mut members = self.members.clone();
            members.insert(namespace.clone(), Arc::new(member));
            return Some(self.assemble(members, self.peers.clone()));
        };
        // Unchanged Services keep their `Arc`, which makes comparing two catalogs quick.
        for (key, service) in &mut member.catalog.0 {
            share_if_equal(service, before.catalog.0.get(key));
        }
        share_if_equal(&mut member.every_pod, Some(&before.every_pod));
        (**before != member).then(|| self.with_member_replaced(namespace, before, Arc::new(member)))
    }

    pub(crate) fn without_member(&self, namespace: &Namespace) -> Self {
        let mut members = self.members.clone();
        members.remove(namespace);
        self.assemble(members, self.peers.clone())
    }

    /// Returns the directory with these peers, or `None` if nothing would change.
    pub(crate) fn with_peers(&self, peers: BTreeMap<PeerName, FederatedPeer>) -> Option<Self> {
        (*self.peers != peers).then(|| self.assemble(self.members.clone(), Arc::new(peers)))
    }

    /// Gives what [`Self::assemble`] would, and works out only what the member has a part in.
    fn with_member_replaced(
        &self,
        namespace: &Namespace,
        before: &Member,
        member: Arc<Member>,
    ) -> Self {
        let mut next = self.clone();
        next.members.insert(namespace.clone(), member.clone());
        let gone = before.catalog.0.keys().filter(|key| !member.catalog.0.contains_key(*key));
        for key in gone.chain(before.selectorless.iter().map(|service| &service.key)) {
            next.catalog.0.remove(key);
        }
        next.catalog.0.extend(member.catalog.0.clone());

        for (index, (name, peer)) in self.peers.iter().enumerate() {
            if peer.spec.exports.iter().any(|export| export.namespace == *namespace) {
                next.exports[index] = next.exports_to(name, peer);
            }
        }
        next.resolve_selectorless(self, |owner, service| {
            let has_other_pod = |address: &_| before.pod_at(*address) != member.pod_at(*address);
            owner == namespace || service.addresses().any(has_other_pod)
        });
        next.compile_consumer_routes(self);
        next
    }

    fn assemble(
        &self,
        members: BTreeMap<Namespace, Arc<Member>>,
        peers: Arc<BTreeMap<PeerName, FederatedPeer>>,
    ) -> Self {
        let catalog = members.values().flat_map(|member| member.catalog.0.clone()).collect();
        let mut next = Self {
            home: self.home.clone(),
            gateway_account: self.gateway_account.clone(),
            trust_domain: self.trust_domain.clone(),
            ca: self.ca.clone(),
            members,
            peers,
            exports: Vec::new(),
            catalog: Catalog(catalog),
            consumer_routes: BTreeMap::new(),
            listings: self.listings.clone(),
        };
        next.exports = next.peers.iter().map(|(name, peer)| next.exports_to(name, peer)).collect();
        next.resolve_selectorless(self, |_, _| true);
        next.add_imports();
        next.compile_consumer_routes(self);
        next
    }

    fn exports_to(&self, name: &PeerName, peer: &FederatedPeer) -> Arc<Exports> {
        let mut exports = Exports::new(name, &peer.spec.exports, &self.home, &self.members);
        if !peer.is_in_this_cluster() {
            catalog::topology::remove_from(&mut exports.catalog);
        }
        Arc::new(exports)
    }

    /// Puts each Service with no selector that `is_due` into the catalog.
    fn resolve_selectorless(
        &mut self,
        before: &Self,
        is_due: impl Fn(&Namespace, &Selectorless) -> bool,
    ) {
        for (namespace, member) in &self.members {
            for service in member.selectorless.iter().filter(|service| is_due(namespace, service)) {
                let mut resolved = Arc::new(service.resolve(self));
                share_if_equal(&mut resolved, before.catalog.0.get(&service.key));
                self.catalog.0.insert(service.key.clone(), resolved);
            }
        }
    }

    fn add_imports(&mut self) {
        for (name, peer) in &*self.peers {
            for (service, imported) in &peer.imports.0 {
                let keys = self.keys_of_import(name, service);
                let mut imported = imported.clone();
                // While a peer's workloads move to its sibling, each of the two exports only its
                // own pods. So their endpoints are joined.
                let twins = self.peers.values().filter(|other| peer.is_sibling_of(other));
                for theirs in twins.filter_map(|twin| twin.imports.0.get(service)) {
                    Arc::make_mut(&mut imported).endpoints.extend(theirs.endpoints.clone());
                }
                self.catalog.0.extend(keys.into_iter().map(|key| (key, imported.clone())));
            }
        }
    }

    fn compile_consumer_routes(&mut self, before: &Self) {
        let with_routes =
            self.members.iter().filter(|(_, member)| !member.routes.in_force.is_empty());
        let compiled = with_routes.map(|(namespace, member)| {
            let known = before.consumer_routes(namespace);
            (namespace.clone(), ConsumerRoutes::of(self, namespace, &member.routes, known))
        });
        self.consumer_routes = compiled.collect();
    }
}

fn share_if_equal(service: &mut Arc<catalog::Service>, before: Option<&Arc<catalog::Service>>) {
    if let Some(same) = before.filter(|before| *before == service) {
        *service = same.clone();
    }
}
