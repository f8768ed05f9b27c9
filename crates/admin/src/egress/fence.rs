//! The NetworkPolicies for the Egress documents that are in force.

use std::collections::BTreeSet;

use anyhow::{Result, bail, ensure};
use borough_api::{
    Client,
    v1::{Peer, PoliciesResponse},
};
use borough_config::{EgressName, Namespace, ServiceKey, ports};
use borough_manifest::{EgressFence, FenceOptions};
use serde_json::Value;

pub struct Fences {
    pub network_policies: Vec<Value>,
    /// What a person should know before they apply them.
    pub notes: Vec<String>,
}

/// The namespaces that a pod must reach to use the mesh.
pub(crate) struct MeshNamespaces {
    members: BTreeSet<String>,
    of_peers: BTreeSet<String>,
}

/// For the Egress with this name, or else for each.
pub async fn make(
    client: &Client,
    name: Option<&EgressName>,
    options: &FenceOptions,
) -> Result<Fences> {
    let known = client.policies().await?;
    let peers = client.peers().await?.peers;
    let namespace = client.namespace();
    let mut documents = super::in_force(&known)?;
    if let Some(name) = name {
        documents.retain(|egress| egress.name == name.as_str());
        ensure!(!documents.is_empty(), "there is no Egress {name} in namespace {namespace}");
    }
    if let Some(broken) = documents.iter().find(|egress| egress.is_broken) {
        bail!("the Egress {} is invalid; `borough check` says why", broken.name);
    }
    let mesh = MeshNamespaces::of(&known, &peers);
    let fence = mesh.fence(namespace, options);
    let mut network_policies = Vec::new();
    let mut notes = Vec::new();
    for egress in &documents {
        let Some(network_policy) = fence.network_policy(egress) else { continue };
        network_policies.push(network_policy);
        notes.extend(fence.differences(egress));
        let mut selected = known.pods.iter().filter(|pod| pod.egress.contains(&egress.name));
        if let Some(pod) = selected.find(|pod| !pod.other_plane.is_empty()) {
            notes.push(format!(
                "The Egress {} also selects {}, of plane {}. Only this plane's members are open to it.",
                egress.name, pod.name, pod.other_plane
            ));
        }
    }
    ensure!(
        !network_policies.is_empty(),
        "there is no enforcing Egress; one in audit gets no fence"
    );
    notes.extend(documents.iter().filter(|egress| !egress.is_enforcing()).map(|egress| {
        format!("The Egress {} is in audit, and gets no NetworkPolicy.", egress.name)
    }));
    notes.extend(peers.iter().filter(|peer| is_dialled_in_another_cluster(peer)).map(|peer| {
        format!(
            "The pods of peer {} are in another cluster. To call them, list their network with port {} in the Egress.",
            peer.name,
            ports::TUNNEL
        )
    }));
    if options.dns.is_empty() {
        notes.push(
            "DNS is open to the pods of kube-dns in kube-system. If your pods ask another server, such as a node's cache, name it with --dns.".to_owned(),
        );
    }
    Ok(Fences { network_policies, notes })
}

impl MeshNamespaces {
    pub(crate) fn of(known: &PoliciesResponse, peers: &[Peer]) -> Self {
        let members = BTreeSet::from_iter(known.members.iter().cloned());
        let near = peers.iter().filter(|peer| peer.same_cluster && !peer.via_gateway);
        let imports = near.flat_map(|peer| &peer.imports);
        let of_peers = imports
            .filter_map(|import| Some(ServiceKey::split(&import.service)?.namespace.to_owned()))
            .filter(|namespace| !members.contains(namespace))
            .collect();
        Self { members, of_peers }
    }

    pub(crate) fn fence<'a>(
        &'a self,
        namespace: &'a Namespace,
        options: &'a FenceOptions,
    ) -> EgressFence<'a> {
        EgressFence { namespace, members: &self.members, peer_namespaces: &self.of_peers, options }
    }
}

fn is_dialled_in_another_cluster(peer: &Peer) -> bool {
    !peer.same_cluster && !peer.via_gateway && !peer.imports.is_empty()
}

#[cfg(test)]
mod tests {
    use borough_api::v1::Import;

    use super::*;

    #[test]
    fn only_the_peers_whose_pods_are_dialled_in_this_cluster_add_namespaces() {
        let peer = |service: &str, same_cluster, via_gateway| Peer {
            imports: vec![Import { service: service.into(), ..Import::default() }],
            same_cluster,
            via_gateway,
            ..Peer::default()
        };
        let peers = [
            peer("bank/api", true, false),
            peer("shop/api", true, false),
            peer("far/api", false, false),
            peer("behind/api", true, true),
        ];
        let known = PoliciesResponse { members: vec!["shop".into()], ..Default::default() };
        assert_eq!(Vec::from_iter(MeshNamespaces::of(&known, &peers).of_peers), ["bank"]);
        assert_eq!(
            peers.each_ref().map(is_dialled_in_another_cluster),
            [false, false, true, false]
        );
    }
}
