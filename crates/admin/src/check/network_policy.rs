//! What the NetworkPolicies of one pod let through, as far as that can be told from one namespace.

use borough_config::{pod::PROXY_CONTAINER, ports};
use k8s_openapi::{
    api::{
        core::v1::{ContainerPort, Pod},
        networking::v1::{NetworkPolicy, NetworkPolicyPeer, NetworkPolicyPort},
    },
    apimachinery::pkg::util::intstr::IntOrString,
};
use kube::{
    ResourceExt,
    core::{Selector, SelectorExt},
};

const NAME_LABEL: &str = "kubernetes.io/metadata.name";

/// What the policies that select one pod allow in one direction.
pub(super) struct EffectiveRules<'a> {
    pub(super) names: Vec<String>,
    /// An empty list allows every port, or anyone.
    pub(super) rules: Vec<(&'a [NetworkPolicyPort], &'a [NetworkPolicyPeer])>,
    pod: &'a Pod,
}

impl<'a> EffectiveRules<'a> {
    pub(super) fn of(pod: &'a Pod, policies: &'a [NetworkPolicy], is_ingress: bool) -> Self {
        let mut fence = Self { names: Vec::new(), rules: Vec::new(), pod };
        for (name, spec) in
            policies.iter().filter_map(|policy| Some((policy.name_any(), policy.spec.as_ref()?)))
        {
            let selector = Selector::try_from(spec.pod_selector.clone().unwrap_or_default());
            // The API server fills in the types.
            let governs = spec
                .policy_types
                .iter()
                .flatten()
                .any(|direction| (direction == "Ingress") == is_ingress);
            if governs && selector.is_ok_and(|selector| selector.matches(pod.labels())) {
                let ingress = spec
                    .ingress
                    .iter()
                    .flatten()
                    .filter(|_| is_ingress)
                    .map(|rule| (&rule.ports, &rule.from));
                let egress = spec
                    .egress
                    .iter()
                    .flatten()
                    .filter(|_| !is_ingress)
                    .map(|rule| (&rule.ports, &rule.to));
                fence.rules.extend(ingress.chain(egress).map(|(ports, peers)| {
                    (ports.as_deref().unwrap_or_default(), peers.as_deref().unwrap_or_default())
                }));
                fence.names.push(name);
            }
        }
        fence
    }

    /// Whether the port is open to at least one peer.
    pub(super) fn allows(&self, port: u16) -> bool {
        self.names.is_empty() || !self.peers_at(port).is_empty()
    }

    /// Whether someone who may reach the tunnel is not plainly among those who may reach `port`.
    pub(super) fn is_bypassed_by_tunnel(&self, port: u16) -> bool {
        has_more(&self.peers_at(ports::TUNNEL), &self.peers_at(port))
    }

    pub(super) fn opens_more_than(&self, other: &Self, port: u16) -> bool {
        has_more(&self.peers_at(port), &other.peers_at(port))
    }

    /// True only if no pod of `namespace` can reach the tunnel, whatever its other labels are.
    pub(super) fn keeps_out(&self, namespace: &str) -> bool {
        let may_admit = |peer: &NetworkPolicyPeer| match &peer.namespace_selector {
            Some(selector) => selector
                .match_labels
                .iter()
                .filter_map(|labels| labels.get(NAME_LABEL))
                .all(|name| name == namespace),
            None => {
                peer.ip_block.is_some() || self.pod.metadata.namespace.as_deref() == Some(namespace)
            }
        };
        !self.names.is_empty()
            && !self
                .peers_at(ports::TUNNEL)
                .iter()
                .any(|peers| peers.is_empty() || peers.iter().any(may_admit))
    }

    /// The peers of each rule that covers this port.
    fn peers_at(&self, port: u16) -> Vec<&'a [NetworkPolicyPeer]> {
        let port = i32::from(port);
        let covers = |listed: &NetworkPolicyPort| {
            listed.protocol.as_deref().is_none_or(|protocol| protocol == "TCP")
                && match &listed.port {
                    None => true,
                    Some(IntOrString::Int(first)) => {
                        (*first..=listed.end_port.unwrap_or(*first)).contains(&port)
                    }
                    Some(IntOrString::String(name)) => declared(self.pod, true).any(|named| {
                        named.name.as_ref() == Some(name) && named.container_port == port
                    }),
                }
        };
        self.rules
            .iter()
            .filter(|(ports, _)| ports.is_empty() || ports.iter().any(covers))
            .map(|(_, peers)| *peers)
            .collect()
    }
}

/// Whether `these` rules admit a peer that `those` do not. An empty list of peers admits anyone.
fn has_more(these: &[&[NetworkPolicyPeer]], those: &[&[NetworkPolicyPeer]]) -> bool {
    let is_covered = |peers: &&[NetworkPolicyPeer]| {
        !peers.is_empty()
            && peers.iter().all(|peer| those.iter().any(|admitted| admitted.contains(peer)))
    };
    !those.iter().any(|peers| peers.is_empty()) && !these.iter().all(is_covered)
}

pub(super) fn declared(pod: &Pod, includes_proxy: bool) -> impl Iterator<Item = &ContainerPort> {
    let containers = pod
        .spec
        .iter()
        .flat_map(|spec| spec.init_containers.iter().flatten().chain(&spec.containers));
    let ports = containers
        .filter(move |container| includes_proxy || container.name != PROXY_CONTAINER)
        .flat_map(|container| container.ports.iter().flatten());
    ports.filter(|port| port.protocol.as_deref().is_none_or(|protocol| protocol == "TCP"))
}
