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

use super::{MAX_EXPORTED_PORTS, Member, PodEntry};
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
    member.pods = pods
        .values()
        .map(|pod| (pod.uid.clone(), entry(config, siblings, pod, &services)))
        .collect();
    member.holders = holders(&member.pods);
    member.every_pod = Arc::new(every_pod(&member.pods));
    member.services = all_services.values().map(|it| (it.name.clone(), it.clone())).collect();
    if all_services.len() > MAX_SERVICES {
        member.watch_errors.push(format!(
            "only the first {MAX_SERVICES} Services of {namespace}, by name, are meshed"
        ));
    }

    let mut bytes = 0;
    // Without a selector a Service's endpoints are not pods, and its name is best left alone.
    for service in services.into_iter().filter(|service| !service.selector.is_empty()) {
        let live = member.pods.values().filter(|entry| !entry.pod.finished);
        let selected: Vec<_> = live.filter(|entry| service.selects(&entry.pod)).collect();
        let meshed = selected.iter().any(|entry| entry.is_meshed());
        let obstacle = obstacle(service, &selected);
        let is_meshed = meshed || selected.is_empty();
        member
            .service_flaws
            .extend(service.flaws.iter().map(|flaw| format!("Service {}: {flaw}", service.name)));
        if let Some(reason) = obstacle.filter(|_| meshed) {
            member
                .uncaptured
                .push(UncapturedService { name: service.name.clone(), reason: reason.into() });
        }
        let mut spec = ServiceSpec {
            ports: service.ports.iter().map(|port| port.port.into()).collect(),
            // A caller that starts before its server may keep its first answer for good.
            capture: obstacle.is_none() && is_meshed,
            sticky: service.sticky,
            imported: false,
            headless: service.headless,
            addresses: service.addresses.iter().map(ToString::to_string).collect(),
            by_address: is_meshed && !service.opted_out,
            rules: service.rules.clone(),
        };
        let slices = slices.values().map(Arc::as_ref).filter(|slice| slice.service == service.name);
        let mut endpoints = if bytes > MAX_CATALOG_BYTES {
            BTreeMap::new()
        } else {
            endpoints(service, slices, &member.pods)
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
    if bytes > MAX_CATALOG_BYTES {
        let limit = MAX_CATALOG_BYTES >> 20;
        member.watch_errors.push(format!("the endpoints of {namespace} take over {limit} MiB, so its last Services, by name, have none"));
    }
    Some(member)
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
        .flat_map(|pod| {
            pod.address.into_iter().chain(pod.other_address).map(|ip| (ip, pod.uid.clone()))
        })
        .collect()
}

/// The meshed pods as if they were a headless Service's, ready or not.
fn every_pod(pods: &Pods) -> catalog::Service {
    let meshed = pods.values().filter(|entry| entry.is_meshed());
    let endpoints = meshed.filter_map(|entry| endpoint(entry, own_ports(entry).collect()));
    let mut bytes = 0;
    let endpoints = endpoints.take_while(|endpoint| {
        bytes += endpoint.encoded_len();
        bytes <= MAX_CATALOG_BYTES
    });
    catalog::Service {
        spec: ServiceSpec { headless: true, by_address: true, ..ServiceSpec::default() },
        endpoints: endpoints.map(|endpoint| (endpoint.pod_uid.clone(), endpoint)).collect(),
    }
}

fn own_ports(entry: &PodEntry) -> impl Iterator<Item = (u32, u32)> {
    entry.local.open_ports.iter().map(|&port| (port, port))
}

fn entry(config: &Config, siblings: &Siblings, pod: &Arc<Pod>, services: &[&Service]) -> PodEntry {
    let services: Vec<_> = services.iter().filter(|service| service.selects(pod)).collect();
    let targeted = services
        .iter()
        .flat_map(|service| &service.ports)
        .filter_map(|port| pod.resolve(&port.target));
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
                .collect(),
            ..LocalPod::default()
        },
    }
}

/// The ready pods or, as with kube-proxy, those that are terminating when none is ready. A pod
/// that the pod watch has not shown yet is left out: it might be dialled in plaintext by mistake.
fn endpoints<'a>(
    service: &Service,
    slices: impl Iterator<Item = &'a Slice>,
    pods: &Pods,
) -> BTreeMap<String, Endpoint> {
    let (mut ready, mut terminating) = (BTreeMap::new(), BTreeMap::new());
    for slice in slices {
        for listed in &slice.endpoints {
            let entry = pods.get(&listed.pod_uid);
            if let Some(mut endpoint) =
                entry.and_then(|entry| endpoint(entry, target_ports(service, slice, entry)))
            {
                endpoint.hostname = listed.hostname.clone().unwrap_or_default();
                let group = if listed.ready { &mut ready } else { &mut terminating };
                group.insert(endpoint.pod_uid.clone(), endpoint);
            }
        }
    }
    if ready.is_empty() { terminating } else { ready }
}

fn target_ports(service: &Service, slice: &Slice, entry: &PodEntry) -> BTreeMap<u32, u32> {
    if service.headless {
        return own_ports(entry).collect();
    }
    let target =
        |port: &ServicePort| Some((port.port.into(), (*slice.ports.get(&port.name)?).into()));
    service.ports.iter().filter_map(target).collect()
}

fn endpoint(entry: &PodEntry, target_ports: BTreeMap<u32, u32>) -> Option<Endpoint> {
    let (local, targets) = (&entry.local, || target_ports.values().copied());
    Some(Endpoint {
        pod_uid: entry.pod.uid.to_string(),
        address: entry.pod.address.filter(|_| !entry.pod.finished)?.to_string(),
        spiffe_id: entry.presents().map(SpiffeId::to_string).unwrap_or_default(),
        opaque_ports: targets().filter(|port| local.opaque_ports.contains(port)).collect(),
        mesh_only: targets().any(|port| local.loopback_ports.contains(&port)),
        hostname: String::new(),
        other_address: entry.pod.other_address.map(|it| it.to_string()).unwrap_or_default(),
        opens_any_port: entry.pod.is_redirected,
        target_ports,
    })
}
