//! The NetworkPolicies that stand behind a Policy, for calls that would go round the proxy.

mod connect;
mod egress;

use std::collections::BTreeSet;

use borough_config::{
    Namespace,
    document::{DocumentRef, PolicyMode, PolicySpec},
    keys,
    policy::InForce,
    ports,
};
use serde_json::{Value, json};

pub use self::{
    connect::open_to_plane,
    egress::{EGRESS_FENCE_PREFIX, EgressFence, FenceOptions},
};

/// With the Policy's name after it, the name of its [`unmeshed_fence`].
pub const UNMESHED_FENCE_PREFIX: &str = "borough.unmeshed.";
/// With the Policy's name after it, the name of its [`plaintext_opening`].
pub const PLAINTEXT_OPENING_PREFIX: &str = "borough.plaintext.";

/// Closes the pods that a Policy selects and that have no proxy to enforce it. It has no rule, so it
/// opens nothing that another NetworkPolicy closes. `None` for a Policy in audit.
pub fn unmeshed_fence(namespace: &Namespace, policy: &str, spec: &PolicySpec) -> Option<Value> {
    let lacks = |key| json!({"key": key, "operator": "DoesNotExist"});
    let mut selector = json!({"matchExpressions": [lacks(keys::PLANE_NAME), lacks(keys::ROLE)]});
    // The API server drops an empty map, and the next apply would count that as a change.
    if !spec.selector.is_empty() {
        selector["matchLabels"] = json!(spec.selector);
    }
    (spec.mode == PolicyMode::Enforce).then(|| {
        json!({
            "apiVersion": "networking.k8s.io/v1",
            "kind": "NetworkPolicy",
            "metadata": {"name": format!("{UNMESHED_FENCE_PREFIX}{policy}"), "namespace": namespace},
            "spec": {"podSelector": selector, "policyTypes": ["Ingress"]},
        })
    })
}

/// Whom a [`plaintext_opening`] lets in. On Cilium an `ipBlock` matches neither a pod nor a node.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum PlaintextPeers {
    AnyPod,
    /// For callers on a node's network, which no selector matches either.
    Anyone,
}

/// It lets in the tunnel from the listed namespaces, and the listed plaintext. `None` for a Policy in
/// audit, which must change no verdict.
pub fn network_policy(policy: &InForce) -> Option<Value> {
    let meshed = policy
        .spec
        .allow
        .iter()
        .flat_map(|rule| &rule.from)
        .filter(|source| source.plaintext.is_none());
    let namespaces: BTreeSet<_> = meshed
        .clone()
        .map(|source| source.namespace.as_ref().unwrap_or(&policy.namespace))
        .collect();

    let mut ingress = Vec::new();
    if meshed.clone().any(|source| source.peer.is_some()) {
        // A peer's calls come from another cluster, or from a gateway in the plane's namespace.
        ingress.push(json!({"ports": [tcp(ports::TUNNEL)]}));
    } else if !namespaces.is_empty() {
        let from = namespaces.iter().map(|name| json!({"namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": name}}}));
        ingress.push(json!({"from": Value::from_iter(from), "ports": [tcp(ports::TUNNEL)]}));
    }
    for rule in &policy.spec.allow {
        let from: Vec<_> = rule
            .from
            .iter()
            .filter_map(|source| Some(json!({"ipBlock": {"cidr": source.plaintext?}})))
            .collect();
        let ports = tcp_ports(rule.ports.iter().map(|port| port.get()));
        ingress.extend((!from.is_empty()).then(|| json!({"from": from, "ports": ports})));
    }
    // The mesh leaves these alone, and so does its fence.
    ingress.push(json!({"ports": [{"protocol": "UDP"}, {"protocol": "SCTP"}]}));

    let selector = &policy.spec.selector;
    let selector =
        if selector.is_empty() { every_app_pod() } else { json!({"matchLabels": selector}) };
    policy.is_enforcing().then(|| {
        json!({
            "apiVersion": "networking.k8s.io/v1",
            "kind": "NetworkPolicy",
            "metadata": {"name": DocumentRef::of_policy(&policy.name).to_string(), "namespace": policy.namespace},
            "spec": {"podSelector": selector, "policyTypes": ["Ingress"], "ingress": ingress},
        })
    })
}

/// Lets the listed plaintext callers that an `ipBlock` may not match reach the proxy, which checks
/// their address. It selects no pod that lacks a proxy, as nothing would check there. `None` for a
/// Policy that is in audit, or lists no plaintext.
pub fn plaintext_opening(policy: &InForce, peers: PlaintextPeers) -> Option<Value> {
    let rules = policy.spec.allow.iter();
    let rules = rules.filter(|rule| rule.from.iter().any(|source| source.plaintext.is_some()));
    let ingress = Vec::from_iter(rules.map(|rule| {
        let ports = tcp_ports(rule.ports.iter().map(|port| port.get()));
        match peers {
            PlaintextPeers::AnyPod => json!({"from": [{"namespaceSelector": {}}], "ports": ports}),
            PlaintextPeers::Anyone => json!({"ports": ports}),
        }
    }));
    let has_proxy = json!({"key": keys::PLANE_NAME, "operator": "Exists"});
    let is_app = json!({"key": keys::ROLE, "operator": "DoesNotExist"});
    let mut selector = json!({"matchExpressions": [has_proxy, is_app]});
    if !policy.spec.selector.is_empty() {
        selector["matchLabels"] = json!(policy.spec.selector);
    }
    (policy.is_enforcing() && !ingress.is_empty()).then(|| {
        let name = format!("{PLAINTEXT_OPENING_PREFIX}{}", policy.name);
        json!({
            "apiVersion": "networking.k8s.io/v1",
            "kind": "NetworkPolicy",
            "metadata": {"name": name, "namespace": policy.namespace},
            "spec": {"podSelector": selector, "policyTypes": ["Ingress"], "ingress": ingress},
        })
    })
}

fn tcp(port: u16) -> Value {
    json!({"protocol": "TCP", "port": port})
}

/// A rule that names no port is for all of them.
fn tcp_ports(ports: impl Iterator<Item = u16>) -> Value {
    let listed = Vec::from_iter(ports.map(tcp));
    if listed.is_empty() { json!([{"protocol": "TCP"}]) } else { listed.into() }
}

/// A plane and its gateway may run in the namespace, and proxies and peers must still reach them.
fn every_app_pod() -> Value {
    json!({"matchExpressions": [{"key": keys::ROLE, "operator": "DoesNotExist"}]})
}
