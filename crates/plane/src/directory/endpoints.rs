//! Converts a Service and a pod to the forms in which proxies are told of them.

use std::collections::{BTreeMap, BTreeSet};

use borough_api::v1::{Endpoint, ServiceSpec, Topology};
use borough_cluster::model::{Service, ServicePort, Slice, SliceEndpoint};
use borough_pki::SpiffeId;

use super::PodEntry;

pub(super) fn unmeshed_spec(service: &Service) -> ServiceSpec {
    ServiceSpec {
        ports: service.ports.iter().map(|port| port.port.into()).collect(),
        sticky: service.sticky,
        headless: service.headless,
        addresses: service.addresses.iter().map(ToString::to_string).collect(),
        rules: service.rules.clone(),
        fallback: service.fallback.clone(),
        // A proxy must see the calls to move them, also when no pod of the Service is meshed.
        by_address: service.fallback.is_some(),
        node_local: is_node_local(service),
        ..ServiceSpec::default()
    }
}

/// kube-proxy has no part in the calls to a headless Service.
fn is_node_local(service: &Service) -> bool {
    service.node_local && !service.headless
}

/// What callers need of the endpoint's topology. Like kube-proxy, they ignore hints where the traffic
/// policy is `Local`, and among endpoints that are terminating.
pub(super) fn topology(service: &Service, listed: &SliceEndpoint) -> Option<Box<Topology>> {
    let Topology { node, for_nodes, for_zones } = &listed.topology;
    if is_node_local(service) {
        return Some(Box::new(Topology { node: node.clone(), ..Topology::default() }));
    }
    let has_hints = !for_nodes.is_empty() || !for_zones.is_empty();
    (has_hints && listed.ready && !service.headless)
        .then(|| Box::new(Topology { node: String::new(), ..listed.topology.clone() }))
}

/// The ready endpoints or, as with kube-proxy, those that are terminating when none is ready. Where
/// the traffic policy is `Local`, that holds for each node by itself.
pub(super) fn usable(
    mut ready: BTreeMap<String, Endpoint>,
    mut terminating: BTreeMap<String, Endpoint>,
) -> BTreeMap<String, Endpoint> {
    // Only the endpoints of such a Service have a node, so all others count as being on the same one.
    fn node_of(endpoint: &Endpoint) -> &str {
        endpoint.topology.as_ref().map_or("", |topology| topology.node.as_str())
    }

    if !terminating.is_empty() {
        let served = BTreeSet::from_iter(ready.values().map(node_of));
        terminating.retain(|uid, endpoint| {
            !served.contains(node_of(endpoint)) && !ready.contains_key(uid)
        });
    }
    ready.extend(terminating);
    ready
}

pub(super) fn target_ports(service: &Service, slice: &Slice) -> BTreeMap<u32, u32> {
    let target =
        |port: &ServicePort| Some((port.port.into(), (*slice.ports.get(&port.name)?).into()));
    service.ports.iter().filter_map(target).collect()
}

pub(super) fn endpoint(entry: &PodEntry, target_ports: BTreeMap<u32, u32>) -> Option<Endpoint> {
    let local = &entry.local;
    let targets = || target_ports.values().copied();
    // The lists of ports are sorted.
    Some(Endpoint {
        pod_uid: entry.pod.uid.to_string(),
        address: entry.pod.address.filter(|_| !entry.pod.finished)?.to_string(),
        spiffe_id: entry.presents().map(SpiffeId::to_string).unwrap_or_default(),
        opaque_ports: targets()
            .filter(|port| local.opaque_ports.binary_search(port).is_ok())
            .collect(),
        mesh_only: targets().any(|port| local.loopback_ports.binary_search(&port).is_ok()),

        other_address: entry
            .pod
            .other_address
            .map(|address| address.to_string())
            .unwrap_or_default(),
        opens_any_port: entry.pod.opens_any_port,
        on_host_network: entry.pod.on_host_network,
        target_ports,
        ..Endpoint::default()
    })
}

#[cfg(test)]
mod tests {
    use borough_api::catalog;

    use super::*;
    use crate::directory::{Directory, fixtures::*, tests::peer};

    /// Each pod is on a node, and is ready or terminating. Each has a hint for its node.
    fn placed(service: Service, pods: &[(&str, &str, bool)]) -> Directory {
        let states = Vec::from_iter(pods.iter().map(|&(name, _, is_ready)| (name, is_ready)));
        let mut slice = slice("web", 8080, &states);
        for (endpoint, &(_, node, _)) in slice.endpoints.iter_mut().zip(pods) {
            endpoint.topology.node = node.into();
            endpoint.topology.for_nodes = vec![node.into()];
        }
        directory(pods.iter().map(|(name, ..)| pod(name)).collect(), vec![service], vec![slice])
    }

    fn has_topology(service: &catalog::Service) -> bool {
        service.endpoints.values().any(|endpoint| endpoint.topology.is_some())
    }

    #[test]
    fn under_a_local_policy_a_node_with_no_ready_pod_keeps_its_terminating_ones() {
        let pods = [("web-1", "a", true), ("web-2", "a", false), ("web-3", "b", false)];
        for (node_local, expected) in [(true, &["web-1", "web-3"][..]), (false, &["web-1"])] {
            let directory = placed(Service { node_local, ..service("web") }, &pods);
            let endpoints = directory.catalog.0["shop/web"].endpoints.keys();
            assert_eq!(Vec::from_iter(endpoints.map(String::as_str)), expected);
        }
    }

    #[test]
    fn hints_count_neither_for_terminating_pods_nor_in_a_headless_service() {
        let cases = [(false, true, true), (false, false, false), (true, true, false)];
        for (headless, is_ready, expected) in cases {
            let directory =
                placed(Service { headless, ..service("web") }, &[("web-1", "a", is_ready)]);
            let found = has_topology(&directory.catalog.0["shop/web"]);
            assert_eq!(found, expected, "headless: {headless}, ready: {is_ready}");
        }
    }

    #[test]
    fn an_endpoint_says_that_its_address_is_a_nodes() {
        let mut agent = pod("web-1");
        agent.plane = None;
        agent.on_host_network = true;
        let slices = vec![slice("web", 8080, &[("web-1", true)])];
        let directory = directory(vec![agent], vec![service("web")], slices);
        assert!(directory.catalog.0["shop/web"].endpoints["web-1"].on_host_network);
    }

    #[test]
    fn only_a_peer_in_this_cluster_is_told_of_nodes() {
        for (cluster, expected) in [("same", true), ("other", false)] {
            let local = Service { node_local: true, ..service("web") };
            let peers = [("east".parse().unwrap(), peer(cluster, &["shop/web"]))];
            let directory =
                placed(local, &[("web-1", "a", true)]).with_peers(peers.into()).unwrap();
            let exported = &directory.exports[0].catalog.0["shop/web"];
            assert_eq!(
                [exported.spec.node_local, has_topology(exported)],
                [expected; 2],
                "{cluster}"
            );
        }
    }
}
