//! Joins a namespace's pods, Services and EndpointSlices.

mod reuse;

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
    sync::Arc,
};

use borough_api::{
    catalog,
    v1::{Endpoint, LocalPod, ServiceSpec, UncapturedService, uncaptured_service::Reason},
};
use borough_cluster::model::{Pod, Service, Slice, Snapshot};
use borough_config::{Namespace, PlaneRef, PodUid, TrustDomain};
use borough_pki::SpiffeId;

use prost::Message;

pub(crate) use self::reuse::LastBuild;
use super::{
    Member, PodEntry,
    endpoints::{endpoint, target_ports, topology, unmeshed_spec, usable},
    exports::MAX_EXPORTED_PORTS,
    gateway::is_gateway,
    selection::Selection,
    selectorless::Selectorless,
    zones,
};
use crate::config::Config;

/// Every proxy of the plane holds each member's Services, so no member may have them without limit.
const MAX_CATALOG_BYTES: usize = 2 << 20;
const NONE_SERVED: &str = "so the plane serves none of its pods and Services";

pub(crate) type Siblings = BTreeMap<PlaneRef, TrustDomain>;
type Pods = BTreeMap<PodUid, Arc<PodEntry>>;

/// Builds one member from nothing.
#[cfg(test)]
pub(crate) fn member(
    config: &Config,
    siblings: &Siblings,
    namespace: &Namespace,
    snapshot: &Snapshot,
) -> Option<Member> {
    rebuild_member(config, siblings, namespace, snapshot, &mut LastBuild::default())
}

/// Builds one member, and takes from `last` each pod and Service that no change has touched. Returns
/// `None` until every kind has been listed, or a watch has failed.
pub(crate) fn rebuild_member(
    config: &Config,
    siblings: &Siblings,
    namespace: &Namespace,
    snapshot: &Snapshot,
    last: &mut LastBuild,
) -> Option<Member> {
    let before = last.take_for(siblings);
    if !snapshot.is_synced() && snapshot.errors.is_empty() {
        return None;
    }
    let real_routes = snapshot.real_routes().filter_map(|route| route.document.as_ref());
    let mut member = Member {
        watch_errors: snapshot.errors.values().cloned().collect(),
        config_maps: snapshot.documents().chain(real_routes).cloned().collect(),
        is_synced: snapshot.is_synced(),
        ..Member::default()
    };
    for breach in snapshot.breaches.values() {
        member.add_breach(format!("{namespace} has {breach}"));
    }
    let (Some(pods), Some(all_services), Some(slices)) =
        (&snapshot.pods, &snapshot.services, &snapshot.slices)
    else {
        return Some(member);
    };
    if !snapshot.withheld.is_empty() {
        return Some(member);
    }
    let services = Vec::from_iter(all_services.values().map(Arc::as_ref));
    let Ok(selection) = Selection::of(pods.values(), &services, slices.values()) else {
        member.add_breach(format!(
            "{namespace} has too many pairs of a Service's port and a pod, {NONE_SERVED}"
        ));
        return Some(member);
    };
    // A Service that has opted out is left out. In the catalog it would take the pods that it names
    // out of the mesh for all their callers, and those pods may be another member's.
    let selectorless =
        services.iter().filter(|service| service.selector.is_empty() && !service.opted_out);
    let mut selectorless = Vec::from_iter(
        selectorless
            .map(|service| Selectorless::new(namespace, service, selection.slices_of(service))),
    );
    let entries = pods.values().map(|pod| {
        let services = selection.services_of(&pod.uid);
        let known = before.pod_entry(pod, services, &selectorless);
        let build = || Arc::new(entry(config, siblings, pod, services, &selectorless));
        (pod.uid.clone(), known.unwrap_or_else(build))
    });
    let entries: Pods = entries.collect();
    let touched = before.touched_by(&entries, slices);
    let known = before.every_pod(&entries, &touched);
    let Some(every_pod) = known.or_else(|| every_pod(&entries).map(Arc::new)) else {
        let limit = MAX_CATALOG_BYTES >> 20;
        member.add_breach(format!(
            "{namespace} has meshed pods that take over {limit} MiB in every proxy, {NONE_SERVED}"
        ));
        return Some(member);
    };
    member.is_listed = true;
    member.pods = entries.clone();
    member.gateway_pods =
        pods.values().filter(|pod| is_gateway(&config.plane, pod)).cloned().collect();
    member.holders = holders(&member.pods);
    member.zones = zones::by_node(pods.values(), slices.values());
    member.every_pod = every_pod;
    member.services =
        all_services.values().map(|service| (service.name.clone(), service.clone())).collect();

    *last = LastBuild::of(siblings, &member, slices);

    let mut bytes = 0;
    for service in services {
        member
            .service_flaws
            .extend(service.flaws.iter().map(|flaw| format!("Service {}: {flaw}", service.name)));
        if service.selector.is_empty() {
            continue;
        }
        let live = selection.pods_of(service).iter().filter(|pod| !pod.finished);
        let selected: Vec<_> =
            live.filter_map(|pod| entries.get(&pod.uid)).map(Arc::as_ref).collect();
        let meshed = selected.iter().any(|entry| entry.is_meshed());
        let obstacle = obstacle(service, &selected);
        let is_meshed = meshed || selected.is_empty();
        let name = format!("{namespace}/{}", service.name);
        // A proxy must see the calls to move them, also when no pod of the Service is meshed.
        let is_carried = is_meshed || service.fallback.is_some();
        if is_carried && !is_meshed {
            member.captured_for_routes.insert(name.clone());
        }
        if let Some(reason) = obstacle.filter(|_| meshed) {
            member
                .uncaptured
                .push(UncapturedService { name: service.name.clone(), reason: reason.into() });
        }
        let mut spec = ServiceSpec {
            // A Service with no pod yet is captured too, because a caller that starts before its
            // server may cache its first DNS answer forever.
            capture: obstacle.is_none() && is_carried,
            by_address: is_carried && !service.opted_out,
            ..unmeshed_spec(service)
        };
        let slices = selection.slices_of(service);
        let built = (bytes <= MAX_CATALOG_BYTES).then(|| {
            before
                .service(service, &spec, slices, &touched, || endpoints(service, slices, &entries))
        });
        bytes += built.as_ref().map_or(0, |built| built.bytes);
        if let Some(built) = built.filter(|_| bytes <= MAX_CATALOG_BYTES) {
            member.catalog.0.insert(name.into(), built.service.clone());
            last.add_service(service, built);
        } else {
            // A Service past the limit stays in the catalog with no endpoints, so that its callers fail
            // and do not fall back to plaintext.
            spec.ports.truncate(MAX_EXPORTED_PORTS);
            let closed = catalog::Service { spec, endpoints: BTreeMap::new() };
            member.catalog.0.insert(name.into(), Arc::new(closed));
        }
    }
    for service in &mut selectorless {
        bytes += service.most_bytes();
        if bytes > MAX_CATALOG_BYTES {
            service.close(MAX_EXPORTED_PORTS);
        }
    }
    member.selectorless = selectorless;
    if bytes > MAX_CATALOG_BYTES {
        let limit = MAX_CATALOG_BYTES >> 20;
        member.add_breach(format!("{namespace} has endpoints that take over {limit} MiB in every proxy, so its last Services have none: first those with no selector, and then by name"));
    }
    Some(member)
}

fn obstacle(service: &Service, selected: &[&PodEntry]) -> Option<Reason> {
    // A captured name resolves to a loopback address, and UDP that is sent there would be lost.
    let has_other_ports = service.has_other_ports
        || (service.headless && selected.iter().any(|entry| entry.pod.has_other_ports));
    if service.opted_out {
        Some(Reason::OptedOut)
    } else {
        has_other_ports.then_some(Reason::NotTcp)
    }
}

fn holders(pods: &Pods) -> BTreeMap<IpAddr, PodUid> {
    let pods = pods.values().map(|entry| &entry.pod);
    pods.filter(|pod| !pod.finished && !pod.on_host_network)
        .flat_map(|pod| pod.addresses().map(|ip| (ip, pod.uid.clone())))
        .collect()
}

/// Returns all meshed pods, ready or not, in the form of a headless Service. `None` if they do not
/// fit, as one that was left out would be dialled in plaintext.
fn every_pod(pods: &Pods) -> Option<catalog::Service> {
    let spec = ServiceSpec { headless: true, by_address: true, ..ServiceSpec::default() };
    let mut service = catalog::Service { spec, endpoints: BTreeMap::new() };
    let mut room = MAX_CATALOG_BYTES;
    for endpoint in pods.values().filter_map(|entry| among_meshed_pods(entry)) {
        room = room.checked_sub(endpoint.encoded_len())?;
        service.endpoints.insert(endpoint.pod_uid.clone(), endpoint);
    }
    Some(service)
}

fn among_meshed_pods(entry: &PodEntry) -> Option<Endpoint> {
    Some(entry).filter(|entry| entry.is_meshed()).and_then(at_own_ports)
}

/// The pod as it is dialled by its own name or address.
fn at_own_ports(entry: &PodEntry) -> Option<Endpoint> {
    let ports = entry.local.open_ports.iter().map(|&port| (port, port));
    let endpoint = endpoint(entry, ports.collect())?;
    // A port that is not declared can be opaque too.
    Some(Endpoint { opaque_ports: entry.local.opaque_ports.clone(), ..endpoint })
}

fn entry(
    config: &Config,
    siblings: &Siblings,
    pod: &Arc<Pod>,
    services: &[&Service],
    selectorless: &[Selectorless],
) -> PodEntry {
    let listing = Vec::from_iter(selectorless.iter().filter(|service| service.lists(pod)));
    let targeted = services
        .iter()
        .flat_map(|service| &service.ports)
        .filter_map(|port| pod.resolve(&port.target))
        .chain(listing.iter().flat_map(|service| service.ports_of(pod)));
    let open: BTreeSet<u16> = pod.ports.iter().map(|(_, port)| *port).chain(targeted).collect();
    let reserved = &(&open | &pod.probed_ports) | &pod.loopback_ports;
    let numbers = |ports: &BTreeSet<u16>| ports.iter().map(|&port| port.into()).collect();

    let identity = |domain: &TrustDomain| {
        SpiffeId::workload(domain.clone(), pod.account.namespace.clone(), pod.account.name.clone())
    };
    PodEntry {
        pod: pod.clone(),
        identity: (pod.plane.as_ref() == Some(&config.plane))
            .then(|| identity(&config.trust_domain)),
        sibling_identity: pod.plane.as_ref().and_then(|plane| siblings.get(plane)).map(identity),
        local: LocalPod {
            open_ports: numbers(&open),
            loopback_ports: numbers(&pod.loopback_ports),
            reserved_ports: numbers(&reserved),
            opaque_ports: numbers(&pod.opaque_ports),
            proxy_protocol_ports: numbers(&pod.proxy_protocol_ports),
            services: services
                .iter()
                .map(|service| format!("{}/{}", pod.account.namespace, service.name))
                .chain(listing.iter().map(|service| service.key.to_string()))
                .collect(),
            is_running: pod.has_started,
            max_requests: max_requests(pod, services),
            node: pod.node.clone().unwrap_or_default(),
            ..LocalPod::default()
        },
    }
}

/// By the pod's own port. Of two Services that lead to one port, the lower limit counts.
fn max_requests(pod: &Pod, services: &[&Service]) -> BTreeMap<u32, u32> {
    let mut limits = BTreeMap::new();
    for service in services {
        let Some(limit) = service.max_requests else { continue };
        for port in service.ports.iter().filter_map(|port| pod.resolve(&port.target)) {
            let known = limits.entry(port.into()).or_insert(limit);
            *known = limit.min(*known);
        }
    }
    limits
}

/// A pod that the pod watch has not shown yet is left out: it might be dialled in plaintext by mistake.
fn endpoints(service: &Service, slices: &[&Slice], pods: &Pods) -> BTreeMap<String, Endpoint> {
    let mut ready = BTreeMap::new();
    let mut terminating = BTreeMap::new();
    for slice in slices {
        for listed in &slice.endpoints {
            let entry = listed.pod_uid.as_ref().and_then(|uid| pods.get(uid));
            let found = entry.and_then(|entry| {
                if service.headless {
                    at_own_ports(entry)
                } else {
                    endpoint(entry, target_ports(service, slice))
                }
            });
            if let Some(mut endpoint) = found {
                endpoint.hostname = listed.hostname.clone().unwrap_or_default();
                endpoint.zone = listed.zone.clone().unwrap_or_default();
                endpoint.topology = topology(service, listed);
                let group = if listed.ready { &mut ready } else { &mut terminating };
                group.insert(endpoint.pod_uid.clone(), endpoint);
            }
        }
    }
    usable(ready, terminating)
}
