//! Converts a Service and a pod to the forms in which proxies are told of them.

use std::collections::BTreeMap;

use borough_api::v1::{Endpoint, ServiceSpec};
use borough_cluster::model::{Service, ServicePort, Slice};
use borough_pki::SpiffeId;

use super::PodEntry;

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
        target_ports,
        ..Endpoint::default()
    })
}
