//! The bundles that a pod's Workload API serves.
//!
//! A bundle cannot say which of a peer's namespaces count, so an app that holds one accepts them all.
//! That is why a pod gets a peer's only by asking for it.

use std::collections::BTreeMap;

use borough_api::v1::{self, PodBundles, SvidBundle};
use borough_cluster::model::Pod;
use borough_config::{Namespace, PeerName, TrustDomain};
use borough_pki::{CertificateDer, jwt::JwtKey};

use super::{Directory, FederatedPeer};
use crate::limits::MAX_PEERS;

impl Directory {
    /// `None` unless the pod asks for the Workload API.
    pub(super) fn bundles_for(&self, pod: &Pod) -> Option<PodBundles> {
        let asked = pod.workload_api.as_ref()?;
        let own = bundle(&self.trust_domain, &self.ca.roots.roots, &self.ca.jwt_keys);
        let peers =
            asked.iter().filter_map(|name| self.peer_for(name, &pod.account.namespace).ok());
        let peers =
            peers.map(|peer| bundle(&peer.spec.trust_domain, &peer.anchors, peer.roots.jwt_keys()));
        Some(PodBundles { bundles: std::iter::once(own).chain(peers).collect() })
    }

    /// A sentence for each peer whose bundle a pod of the namespace asks for, and does not get.
    pub(crate) fn withheld_bundles(&self, namespace: &Namespace) -> Vec<String> {
        let mut first_askers = BTreeMap::new();
        for entry in self.pods_in(namespace).filter(|entry| entry.has_live_proxy()) {
            for name in entry.pod.workload_api.iter().flatten() {
                first_askers.entry(name).or_insert(&entry.pod.name);
            }
        }
        let withheld = first_askers.into_iter().filter_map(|(name, pod)| {
            let cause = self.peer_for(name, namespace).err()?;
            Some(format!("pod {pod} asks for the bundle of {name} and does not get it: {cause}"))
        });
        withheld.take(MAX_PEERS).collect()
    }

    /// The peer, or why the pods of `namespace` have no dealings with it.
    fn peer_for(
        &self,
        name: &PeerName,
        namespace: &Namespace,
    ) -> Result<&FederatedPeer, &'static str> {
        let peer = self.peers.get(name).ok_or("the plane has no such Federation")?;
        if peer.anchors.is_empty() {
            return Err("that peer's roots have expired, or were declared compromised");
        }
        if self.trusted_of(peer).next().is_none() {
            return Err("the plane trusts no namespace of that peer");
        }
        // As for calls, a peer that has not answered since the plane started counts as listing. A
        // restart would otherwise take the bundle from apps that are using it.
        let is_listed = if peer.spec.sibling {
            self.trusted_of(peer).any(|shared| shared == namespace)
        } else {
            self.listings.get(name).is_none_or(|listed| listed.contains(namespace))
        };
        is_listed.then_some(peer).ok_or("that peer does not list this namespace")
    }
}

pub(crate) fn jwt_keys_as_sent(keys: &[JwtKey]) -> Vec<v1::JwtKey> {
    let as_sent =
        |key: &JwtKey| v1::JwtKey { key_id: key.id().to_owned(), public_key: key.point().to_vec() };
    keys.iter().map(as_sent).collect()
}

fn bundle(domain: &TrustDomain, roots: &[CertificateDer<'_>], jwt_keys: &[JwtKey]) -> SvidBundle {
    SvidBundle {
        trust_domain: domain.to_string(),
        x509_roots: roots.iter().map(|root| root.to_vec()).collect(),
        jwt_keys: jwt_keys_as_sent(jwt_keys),
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;
    use crate::directory::{Listings, fixtures::*};

    const OWN: &str = "main.shop.borough";

    fn asking(peers: &[&str]) -> Pod {
        let peers = peers.iter().map(|name| name.parse().unwrap()).collect();
        Pod { workload_api: Some(peers), ..pod("web-1") }
    }

    fn domains(directory: &Directory) -> Option<Vec<String>> {
        let bundles = directory.local_pod(directory.pods().next().unwrap()).workload_api?.bundles;
        Some(bundles.into_iter().map(|bundle| bundle.trust_domain).collect())
    }

    fn with(pod: Pod, peer: FederatedPeer) -> Directory {
        with_peer(&directory(vec![pod], vec![], vec![]), peer)
    }

    #[test]
    fn a_pod_gets_a_peers_bundle_only_by_asking_for_it() {
        assert_eq!(domains(&with(pod("web-1"), east())), None);
        assert_eq!(domains(&with(asking(&[]), east())).unwrap(), [OWN]);
        assert_eq!(domains(&with(asking(&["east"]), east())).unwrap(), [OWN, "east"]);
    }

    #[test]
    fn a_pod_gets_no_bundle_of_a_peer_that_its_namespace_has_no_dealings_with() {
        let only_bank = BTreeSet::from(["bank".parse().unwrap()]);
        let mut unlisted = with(asking(&["east"]), east());
        unlisted.listings = Listings::from([("east".parse().unwrap(), only_bank.clone())]).into();
        let mut sibling = FederatedPeer { trusted: only_bank, ..east() };
        sibling.spec.sibling = true;
        let disowned = FederatedPeer { anchors: vec![], ..east() };
        let untrusted = FederatedPeer { trusted: [].into(), ..east() };
        for (directory, cause) in [
            (with(asking(&["west"]), east()), "no such Federation"),
            (with(asking(&["east"]), disowned), "compromised"),
            (with(asking(&["east"]), untrusted), "trusts no namespace"),
            (with(asking(&["east"]), sibling), "does not list"),
            (unlisted, "does not list"),
        ] {
            assert_eq!(domains(&directory).unwrap(), [OWN], "{cause}");
            let told = directory.withheld_bundles(&"shop".parse().unwrap()).concat();
            assert!(told.contains("web-1") && told.contains(cause), "{told}");
        }
    }
}
