//! Works out which proxies a new directory has news for.

use std::{collections::BTreeSet, sync::Arc};

use borough_api::catalog::{Catalog, Service};
use borough_config::{Namespace, PodUid};

use super::{
    Directory, Member,
    differences::{Difference, differences},
    peer::FederatedPeer,
};

#[derive(Default)]
pub(super) struct Changes<'a> {
    /// Something has changed that all proxies are told, such as whom to trust. The rest is then left out.
    pub(super) is_for_everyone: bool,
    /// Something has changed that any pod of these members may be told.
    members: BTreeSet<&'a Namespace>,
    pods: BTreeSet<&'a PodUid>,
    /// Some member's meshed pods, or their addresses, have changed.
    pub(super) has_other_meshed_pods: bool,
    pub(super) services: Vec<Difference<'a, Arc<str>, Arc<Service>>>,
}

impl<'a> Changes<'a> {
    pub(super) fn between(before: &'a Directory, now: &'a Directory) -> Self {
        // With no `..`, whoever adds a field has to decide who must hear of it.
        let Directory {
            home: _,
            gateway_account: _,
            trust_domain: _,
            ca,
            members,
            peers: _,
            exports,
            catalog,
            consumer_routes,
            listings,
        } = now;
        if *ca != before.ca
            || *listings != before.listings
            || !members.keys().eq(before.members.keys())
            || !have_same_peers(before, now)
            || now.own_gateway() != before.own_gateway()
        {
            return Self { is_for_everyone: true, ..Self::default() };
        }

        let services = differences(&before.catalog.0, &catalog.0, PartialEq::eq);
        let mut changes = Self { services, ..Self::default() };
        for ((namespace, member), earlier) in members.iter().zip(before.members.values()) {
            if !Arc::ptr_eq(member, earlier) {
                changes.add_member(namespace, earlier, member);
                changes.add_zones(earlier, member, now);
            }
        }
        let routes = differences(&before.consumer_routes, consumer_routes, Arc::ptr_eq);
        changes.members.extend(routes.iter().map(|member| member.key));
        for (exports, earlier) in exports.iter().zip(&before.exports) {
            if !Arc::ptr_eq(exports, earlier) {
                let opened = differences(&earlier.ports, &exports.ports, PartialEq::eq);
                changes.pods.extend(opened.iter().map(|pod| pod.key));
            }
        }
        changes
    }

    /// Whether the pod may have gone, or its proxy be told something new of it or of whom to trust.
    pub(super) fn concern(&self, namespace: &Namespace, pod: &PodUid) -> bool {
        self.is_for_everyone || self.members.contains(namespace) || self.pods.contains(pod)
    }

    fn add_member(&mut self, namespace: &'a Namespace, before: &'a Member, now: &'a Member) {
        let Member {
            epoch,
            is_listed,
            has_unknown_routes,
            policies,
            egress,
            tracings,
            pods,
            every_pod,
            // These reach proxies only through what is compared elsewhere.
            zones: _,
            gateway_pods: _,
            holders: _,
            catalog: _,
            routes: _,
            selectorless: _,
            services: _,
            // These do not reach them.
            namespace_uid: _,
            uncaptured: _,
            watch_errors: _,
            breaches: _,
            service_flaws: _,
            route_outcomes: _,
            captured_for_routes: _,
            config_maps: _,
            is_synced: _,
        } = now;
        self.is_for_everyone |= *epoch != before.epoch
            || *is_listed != before.is_listed
            || *has_unknown_routes != before.has_unknown_routes;
        if !is_shared(policies, &before.policies)
            || !is_shared(egress, &before.egress)
            || !is_shared(tracings, &before.tracings)
        {
            self.members.insert(namespace);
        }
        self.pods.extend(differences(&before.pods, pods, PartialEq::eq).iter().map(|pod| pod.key));
        self.has_other_meshed_pods |= *every_pod != before.every_pod;
    }

    /// What one member says of a node's zone can hold for every member's pods on it.
    fn add_zones(&mut self, before: &Member, now: &Member, directory: &'a Directory) {
        let nodes = differences(&before.zones, &now.zones, PartialEq::eq);
        if nodes.is_empty() {
            return;
        }
        let nodes = BTreeSet::from_iter(nodes.iter().map(|node| node.key));
        let pods = directory.pods().map(|entry| &entry.pod);
        let on_them = pods.filter(|pod| pod.node.as_ref().is_some_and(|node| nodes.contains(node)));
        self.pods.extend(on_them.map(|pod| &pod.uid));
    }
}

/// Their Services are left out, as those are compared in the catalog.
fn have_same_peers(before: &Directory, now: &Directory) -> bool {
    let facts =
        |peer: &FederatedPeer| FederatedPeer { imports: Catalog::default(), ..peer.clone() };
    Arc::ptr_eq(&before.peers, &now.peers)
        || differences(&before.peers, &now.peers, |one, other| facts(one) == facts(other))
            .is_empty()
}

fn is_shared<T>(one: &Option<Arc<T>>, other: &Option<Arc<T>>) -> bool {
    one.as_ref().map(Arc::as_ptr) == other.as_ref().map(Arc::as_ptr)
}
