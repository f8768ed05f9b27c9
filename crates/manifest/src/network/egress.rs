//! The NetworkPolicy that stands behind an Egress, for an app that goes round its proxy.

#[cfg(test)]
mod tests;

use std::{collections::BTreeSet, net::SocketAddr};

use borough_config::{
    HostPattern, Namespace,
    document::{Cidr, EgressRule},
    egress::EgressInForce,
    keys, ports,
};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{every_app_pod, tcp, tcp_ports};

/// With the name of the Egress after it, the name of its NetworkPolicy.
pub const EGRESS_FENCE_PREFIX: &str = "borough.fence.";

const NAME_LABEL: &str = "kubernetes.io/metadata.name";
/// Where clusters have their pods and nodes, and clouds their metadata services. The private IPv6
/// addresses need no list, as they are outside `2000::/3`.
const PRIVATE_NETWORKS: [&str; 5] =
    ["10.0.0.0/8", "100.64.0.0/10", "169.254.0.0/16", "172.16.0.0/12", "192.168.0.0/16"];

/// What a tenant cannot read from the cluster. The NetworkPolicy records them, so that `check` can
/// work out what it should be now.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct FenceOptions {
    /// Name servers besides the pods of kube-dns.
    pub dns: Vec<Cidr>,
    /// The API server's own addresses, and not its Service's.
    pub api_servers: Vec<SocketAddr>,
    /// Public networks that the cluster uses, which a rule's hosts must not open.
    pub cluster_networks: Vec<Cidr>,
}

/// All that decides the NetworkPolicy of an Egress, besides the Egress.
pub struct EgressFence<'a> {
    pub namespace: &'a Namespace,
    /// The plane's own namespace is among them, and with it the plane and its gateway.
    pub members: &'a BTreeSet<String>,
    /// The namespaces of this cluster with Services that are imported from peers.
    pub peer_namespaces: &'a BTreeSet<String>,
    pub options: &'a FenceOptions,
}

/// Where a listed host is, as far as its name tells.
#[derive(PartialEq)]
enum Place<'a> {
    ApiServer,
    /// A Service in this namespace of the cluster, or in any.
    Service(Option<&'a str>),
    Outside,
}

impl EgressFence<'_> {
    /// `None` for an Egress in audit, which must change no verdict.
    pub fn network_policy(&self, egress: &EgressInForce) -> Option<Value> {
        if !egress.is_enforcing() {
            return None;
        }
        let mut rules = vec![self.dns_rule(), json!({"to": [namespaces(self.members)]})];
        if !self.peer_namespaces.is_empty() {
            let to = namespaces(self.peer_namespaces);
            rules.push(json!({"to": [to], "ports": [tcp(ports::TUNNEL)]}));
        }
        for server in &self.options.api_servers {
            let to = block(&Cidr(server.ip().to_canonical().into()));
            rules.push(json!({"to": [to], "ports": [tcp(server.port())]}));
        }
        for rule in egress.spec.allow.iter().flat_map(|rule| self.rules_for(rule)) {
            if !rules.contains(&rule) {
                rules.push(rule);
            }
        }

        let mut selector = every_app_pod();
        // The API server drops an empty map, and the next apply would count that as a change.
        if !egress.spec.selector.is_empty() {
            selector["matchLabels"] = json!(egress.spec.selector);
        }
        Some(json!({
            "apiVersion": "networking.k8s.io/v1",
            "kind": "NetworkPolicy",
            "metadata": {
                "name": format!("{EGRESS_FENCE_PREFIX}{}", egress.name),
                "namespace": self.namespace,
                "annotations": {keys::FENCE_OPTIONS: json!(self.options).to_string()},
            },
            "spec": {"podSelector": selector, "policyTypes": ["Egress"], "egress": rules},
        }))
    }

    /// Where the NetworkPolicy lets through more than the Egress does, or less. For people.
    pub fn differences(&self, egress: &EgressInForce) -> Vec<String> {
        let mut differences = Vec::new();
        for (index, rule) in egress.spec.allow.iter().enumerate() {
            let mut note = |words: &str| {
                differences.push(format!("allow[{index}] of the Egress {}: {words}", egress.name));
            };
            let places = Vec::from_iter(rule.hosts.iter().map(place_of));
            if places.contains(&Place::Outside) {
                note(
                    "a NetworkPolicy cannot name a host, so the rule's ports are open at every public address. A host with a private address must be under networks too.",
                );
            }
            if places.iter().any(|place| matches!(place, Place::Service(_))) {
                note(
                    "a NetworkPolicy cannot name a Service, so every TCP port is open at the pods of its namespace.",
                );
            }
            if rule.networks.iter().any(is_private) {
                note(
                    "a NetworkPolicy does not match a Service's address, nor on Cilium a pod's. For the API server, give its own with --api-server.",
                );
            }
            if places.contains(&Place::ApiServer) && self.options.api_servers.is_empty() {
                note("the API server stays closed until you give its address with --api-server.");
            }
        }
        differences
    }

    fn dns_rule(&self) -> Value {
        let kube_dns = json!({
            "namespaceSelector": {"matchLabels": {NAME_LABEL: "kube-system"}},
            "podSelector": {"matchLabels": {"k8s-app": "kube-dns"}},
        });
        let to = Value::from_iter([kube_dns].into_iter().chain(self.options.dns.iter().map(block)));
        json!({"to": to, "ports": [{"protocol": "UDP", "port": ports::DNS}, tcp(ports::DNS)]})
    }

    fn rules_for(&self, rule: &EgressRule) -> Vec<Value> {
        let places = Vec::from_iter(rule.hosts.iter().map(place_of));
        let mut to = Vec::from_iter(rule.networks.iter().map(block));
        if places.contains(&Place::Outside) {
            to.extend(self.public_addresses());
        }
        let mut rules = Vec::new();
        // With an empty list of peers, a rule would allow every address.
        if !to.is_empty() {
            let ports = tcp_ports(rule.ports.iter().map(|port| port.get()));
            rules.push(json!({"to": to, "ports": ports}));
        }
        for place in places {
            let Place::Service(namespace) = place else { continue };
            let selector = namespace
                .map_or_else(|| json!({}), |name| json!({"matchLabels": {NAME_LABEL: name}}));
            // A NetworkPolicy sees the pod's port, and the rule lists the Service's.
            rules.push(
                json!({"to": [{"namespaceSelector": selector}], "ports": [{"protocol": "TCP"}]}),
            );
        }
        rules
    }

    fn public_addresses(&self) -> [Value; 2] {
        let private = PRIVATE_NETWORKS.map(constant);
        ["0.0.0.0/0", "2000::/3"].map(constant).map(|all| {
            // The API server refuses an exception that is not a proper part of its block.
            let is_part = |network: &&Cidr| all.0.contains(&network.0) && **network != all;
            let closed = private.iter().chain(&self.options.cluster_networks);
            let closed = Vec::from_iter(closed.filter(is_part));
            let mut peer = block(&all);
            if !closed.is_empty() {
                peer["ipBlock"]["except"] = json!(closed);
            }
            peer
        })
    }
}

fn place_of(pattern: &HostPattern) -> Place<'_> {
    let (HostPattern::Exact(name) | HostPattern::Below(name)) = pattern;
    let name = name.as_str();
    let name = name.strip_suffix(".cluster.local").unwrap_or(name);
    let is_exact = matches!(pattern, HostPattern::Exact(_));
    match name {
        "kubernetes.default" | "kubernetes.default.svc" if is_exact => Place::ApiServer,
        "svc" | "cluster.local" if !is_exact => Place::Service(None),
        _ => {
            let namespace = name.strip_suffix(".svc").and_then(|rest| rest.rsplit('.').next());
            match namespace.filter(|namespace| namespace.parse::<Namespace>().is_ok()) {
                Some(namespace) => Place::Service(Some(namespace)),
                None => Place::Outside,
            }
        }
    }
}

fn is_private(network: &Cidr) -> bool {
    PRIVATE_NETWORKS.map(constant).iter().any(|private| private.0.contains(&network.0))
}

fn constant(network: &str) -> Cidr {
    network.parse().expect("it is a constant")
}

fn namespaces(names: &BTreeSet<String>) -> Value {
    let is_listed = json!({"key": NAME_LABEL, "operator": "In", "values": names});
    json!({"namespaceSelector": {"matchExpressions": [is_listed]}})
}

fn block(network: &Cidr) -> Value {
    json!({"ipBlock": {"cidr": network}})
}
