//! Joins a namespace's pods, Services and EndpointSlices.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
    sync::Arc,
};

use borough_api::{
    catalog,
    v1::{Endpoint, LocalPod, ServiceSpec, UncapturedService, uncaptured_service::Reason},
};
use borough_cluster::model::{Pod, Service, ServicePort, Slice, Snapshot};
use borough_config::{Namespace, PlaneRef, PodUid, TrustDomain};
use borough_pki::SpiffeId;

use prost::Message;

use super::{MAX_EXPORTED_PORTS, Member, PodEntry, Selectorless};
use crate::Config;

/// Every proxy of the plane holds each member's Services, so no member may have them without limit.
pub(super) const MAX_SERVICES: usize = 1000;
const MAX_CATALOG_BYTES: usize = 2 << 20;

pub(super) type Siblings = BTreeMap<PlaneRef, TrustDomain>;
type Pods = BTreeMap<PodUid, PodEntry>;

/// `None` until every kind has been listed, or something has failed.
pub(super) fn member(
    config: &Config,
    siblings: &Siblings,
    namespace: &Namespace,
    snapshot: &Snapshot,
) -> Option<Member> {
    if !snapshot.is_whole() && snapshot.errors.is_empty() {
        return None;
    }
    let mut member = Member {
        watch_errors: snapshot.errors.values().cloned().collect(),
        config_maps: snapshot.documents().cloned().collect(),
        is_whole: snapshot.is_whole(),
        ..Member::default()
    };
    let (Some(pods), Some(all_services), Some(slices)) =
        (&snapshot.pods, &snapshot.services, &snapshot.slices)
    else {
        return Some(member);
    };
    let services: Vec<&Service> =
        all_services.values().take(MAX_SERVICES).map(Arc::as_ref).collect();
    member.is_listed = true;
    let slices_of = |service: &Service| {
        Vec::from_iter(slices.values().map(Arc::as_ref).filter(|it| it.service == service.name))
    };
    // One that has opted out is left out. In the catalog it would take the pods that it names out of
    // the mesh for all their callers, and those pods may be another member's.
    let selectorless = services.iter().filter(|it| it.selector.is_empty() && !it.opted_out);
    let mut selectorless =
        Vec::from_iter(selectorless.map(|it| Selectorless::new(namespace, it, &slices_of(it))));
    member.pods = pods
        .values()
        .map(|pod| (pod.uid.clone(), entry(config, siblings, pod, &services, &selectorless)))
        .collect();
    member.holders = holders(&member.pods);
    let (every_pod, left_out) = every_pod(&member.pods);
    member.every_pod = Arc::new(every_pod);
    if let Some(first) = left_out.first() {
        member.watch_errors.push(format!(
            "the meshed pods of {namespace} take over {} MiB, so calls by address to {} of them, such as {first}, may go in plaintext",
            MAX_CATALOG_BYTES >> 20,
            left_out.len()
        ));
    }
    member.services = all_services.values().map(|it| (it.name.clone(), it.clone())).collect();
    if all_services.len() > MAX_SERVICES {
        member.watch_errors.push(format!(
            "only the first {MAX_SERVICES} Services of {namespace}, by name, are meshed"
        ));
    }

    let mut bytes = 0;
    for service in services {
        member
            .service_flaws
            .extend(service.flaws.iter().map(|flaw| format!("Service {}: {flaw}", service.name)));
        if service.selector.is_empty() {
            continue;
        }
        let live = member.pods.values().filter(|entry| !entry.pod.finished);
        let selected: Vec<_> = live.filter(|entry| service.selects(&entry.pod)).collect();
        let meshed = selected.iter().any(|entry| entry.is_meshed());
        let obstacle = obstacle(service, &selected);
        let is_meshed = meshed || selected.is_empty();
        if let Some(reason) = obstacle.filter(|_| meshed) {
            member
                .uncaptured
                .push(UncapturedService { name: service.name.clone(), reason: reason.into() });
        }
        let mut spec = ServiceSpec {
            // A caller that starts before its server may keep its first answer for good.
            capture: obstacle.is_none() && is_meshed,
            by_address: is_meshed && !service.opted_out,
            ..unmeshed_spec(service)
        };
        let mut endpoints = if bytes > MAX_CATALOG_BYTES {
            BTreeMap::new()
        } else {
            endpoints(service, &slices_of(service), &member.pods)
        };
        bytes += spec.encoded_len() + endpoints.values().map(Message::encoded_len).sum::<usize>();
        // Its name stays captured, so that its callers fail and do not go on in plaintext.
        if bytes > MAX_CATALOG_BYTES {
            endpoints.clear();
            spec.ports.truncate(MAX_EXPORTED_PORTS);
        }
        let name = format!("{namespace}/{}", service.name);
        member.catalog.0.insert(name.into(), Arc::new(catalog::Service { spec, endpoints }));
    }
    selectorless.retain(|service| {
        bytes += service.most_bytes();
        bytes <= MAX_CATALOG_BYTES
    });
    member.selectorless = selectorless;
    if bytes > MAX_CATALOG_BYTES {
        let limit = MAX_CATALOG_BYTES >> 20;
        member.watch_errors.push(format!("the endpoints of {namespace} take over {limit} MiB, so its last Services, by name, have none, and those with no selector may not be meshed"));
    }
    Some(member)
}

pub(super) fn unmeshed_spec(service: &Service) -> ServiceSpec {
    ServiceSpec {
        ports: service.ports.iter().map(|port| port.port.into()).collect(),
        sticky: service.sticky,
        headless: service.headless,
        addresses: service.addresses.iter().map(ToString::to_string).collect(),
        rules: service.rules.clone(),
        ..ServiceSpec::default()
    }
}

fn obstacle(service: &Service, selected: &[&PodEntry]) -> Option<Reason> {
    // A loopback answer would lose the UDP that is sent to it.
    let has_other_ports = service.has_other_ports
        || (service.headless && selected.iter().any(|it| it.pod.has_other_ports));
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

/// The meshed pods as if they were a headless Service's, ready or not, and the names of those for
/// which there is no room.
fn every_pod(pods: &Pods) -> (catalog::Service, Vec<&str>) {
    let spec = ServiceSpec { headless: true, by_address: true, ..ServiceSpec::default() };
    let mut service = catalog::Service { spec, endpoints: BTreeMap::new() };
    let mut left_out = Vec::new();
    let mut room = MAX_CATALOG_BYTES;
    for entry in pods.values().filter(|entry| entry.is_meshed()) {
        let Some(endpoint) = at_own_ports(entry) else { continue };
        if let Some(rest) = room.checked_sub(endpoint.encoded_len()) {
            room = rest;
            service.endpoints.insert(endpoint.pod_uid.clone(), endpoint);
        } else {
            left_out.push(entry.pod.name.as_str());
        }
    }
    (service, left_out)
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
    let services: Vec<_> = services.iter().filter(|service| service.selects(pod)).collect();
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
            services: services
                .iter()
                .map(|service| format!("{}/{}", pod.account.namespace, service.name))
                .chain(listing.iter().map(|service| service.key.to_string()))
                .collect(),
            is_running: pod.has_started,
            ..LocalPod::default()
        },
    }
}

/// The ready pods or, as with kube-proxy, those that are terminating when none is ready. A pod
/// that the pod watch has not shown yet is left out: it might be dialled in plaintext by mistake.
fn endpoints(service: &Service, slices: &[&Slice], pods: &Pods) -> BTreeMap<String, Endpoint> {
    let (mut ready, mut terminating) = (BTreeMap::new(), BTreeMap::new());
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
                let group = if listed.ready { &mut ready } else { &mut terminating };
                group.insert(endpoint.pod_uid.clone(), endpoint);
            }
        }
    }
    if ready.is_empty() { terminating } else { ready }
}

pub(super) fn target_ports(service: &Service, slice: &Slice) -> BTreeMap<u32, u32> {
    let target =
        |port: &ServicePort| Some((port.port.into(), (*slice.ports.get(&port.name)?).into()));
    service.ports.iter().filter_map(target).collect()
}

pub(super) fn endpoint(entry: &PodEntry, target_ports: BTreeMap<u32, u32>) -> Option<Endpoint> {
    let (local, targets) = (&entry.local, || target_ports.values().copied());
    Some(Endpoint {
        pod_uid: entry.pod.uid.to_string(),
        address: entry.pod.address.filter(|_| !entry.pod.finished)?.to_string(),
        spiffe_id: entry.presents().map(SpiffeId::to_string).unwrap_or_default(),
        opaque_ports: targets().filter(|port| local.opaque_ports.contains(port)).collect(),
        mesh_only: targets().any(|port| local.loopback_ports.contains(&port)),
        other_address: entry.pod.other_address.map(|it| it.to_string()).unwrap_or_default(),
        opens_any_port: entry.pod.opens_any_port,
        target_ports,
        ..Endpoint::default()
    })
}
