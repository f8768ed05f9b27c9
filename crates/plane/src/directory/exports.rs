//! What one peer may see and reach of the plane's members.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use borough_api::{
    catalog::{self, Catalog},
    v1::{Endpoint, ExportedPorts, ServiceSpec},
};
use borough_cluster::model::Service;
use borough_config::{Namespace, PeerName, PodUid, document::Export};

use super::{Member, PodEntry};

/// Of all the Services that go to one peer. Each has an equal share.
pub(crate) const MAX_EXPORTED_ENDPOINTS: usize = 2000;
pub(crate) const MAX_EXPORTED_PORTS: usize = 64;

#[derive(Debug, Clone, Default)]
pub(crate) struct Exports {
    /// With their meshed endpoints, and of those only the exported ports.
    pub(crate) catalog: Catalog,
    pub(crate) obstacles: BTreeMap<Export, Obstacle>,
    ports: BTreeMap<PodUid, BTreeSet<u32>>,
}

/// Why something that a Federation lists is not exported.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Obstacle {
    NotMember,
    NoService,
    NotAgreed,
    NotMeshed,
    NoSelector,
    NoPort,
    TooManyPorts,
}

/// A Service that is exported, and which of its ports.
struct Chosen<'a> {
    member: &'a Member,
    service: &'a Service,
    entry: &'a catalog::Service,
    ports: BTreeSet<u32>,
}

impl Exports {
    pub(super) fn new(
        peer: &PeerName,
        listed: &BTreeSet<Export>,
        home: &Namespace,
        members: &BTreeMap<Namespace, Arc<Member>>,
    ) -> Self {
        let (mut exports, mut services) = (Self::default(), BTreeMap::<String, Chosen>::new());
        for export in listed {
            let key = format!("{}/{}", export.namespace, export.service);
            let member = members.get(&export.namespace).ok_or(Obstacle::NotMember);
            match member.and_then(|member| {
                choose(export, &key, member, (export.namespace != *home).then_some(peer))
            }) {
                Ok(chosen) => {
                    services
                        .entry(key)
                        .and_modify(|known| known.ports.extend(&chosen.ports))
                        .or_insert(chosen);
                }
                Err(obstacle) => drop(exports.obstacles.insert(export.clone(), obstacle)),
            }
        }
        let share = MAX_EXPORTED_ENDPOINTS / services.len().max(1);
        for (key, chosen) in services {
            exports.open_ports(&chosen);
            exports.catalog.0.insert(key.into(), Arc::new(chosen.as_the_peer_sees_it(share)));
        }
        exports
    }

    pub(super) fn ports_of(&self, pod: &PodUid) -> Option<ExportedPorts> {
        self.ports.get(pod).map(|ports| ExportedPorts { ports: ports.iter().copied().collect() })
    }

    /// By selector and not by endpoint, so that a pod which stops being ready keeps its connections.
    fn open_ports(&mut self, Chosen { member, service, ports, .. }: &Chosen) {
        for pod in member.pods.values().map(|entry| &entry.pod).filter(|pod| service.selects(pod)) {
            let exported = service.ports.iter().filter(|port| ports.contains(&port.port.into()));
            let targets = exported.filter_map(|port| pod.resolve(&port.target)).map(u32::from);
            self.ports.entry(pod.uid.clone()).or_default().extend(targets);
        }
    }
}

/// `must_name` is the peer that the Service's annotation has to name, if it needs one.
fn choose<'a>(
    export: &Export,
    key: &str,
    member: &'a Member,
    must_name: Option<&PeerName>,
) -> Result<Chosen<'a>, Obstacle> {
    let service = member.services.get(export.service.as_str()).ok_or(Obstacle::NoService)?;
    if must_name.is_some_and(|peer| !service.export_to.contains(peer)) {
        return Err(Obstacle::NotAgreed);
    }
    // Its endpoints can be the pods of a member that has agreed to nothing.
    if service.selector.is_empty() {
        return Err(Obstacle::NoSelector);
    }
    let entry =
        member.catalog.0.get(key).filter(|entry| entry.spec.capture).ok_or(Obstacle::NotMeshed)?;
    let is_wanted = |port: &u32| export.port.is_none_or(|wanted| *port == u32::from(wanted.get()));
    let ports: BTreeSet<_> = entry.spec.ports.iter().copied().filter(is_wanted).collect();
    match entry.spec.ports.len() {
        _ if ports.is_empty() => Err(Obstacle::NoPort),
        count if count > MAX_EXPORTED_PORTS => Err(Obstacle::TooManyPorts),
        _ => Ok(Chosen { member, service, entry, ports }),
    }
}

impl Chosen<'_> {
    /// The spec keeps every port, so that the caller's proxy holds them all and refuses the others.
    fn as_the_peer_sees_it(&self, most_endpoints: usize) -> catalog::Service {
        // A sibling exports its own pods.
        let is_ours = |uid: &str| {
            uid.parse()
                .is_ok_and(|uid| self.member.pods.get(&uid).is_some_and(PodEntry::has_live_proxy))
        };
        let meshed = self.entry.endpoints.iter().filter(|(uid, _)| is_ours(uid));
        let endpoints = meshed.take(most_endpoints).map(|(uid, endpoint)| {
            let mut endpoint = Endpoint { opens_any_port: false, ..endpoint.clone() };
            endpoint.target_ports.retain(|port, _| self.ports.contains(port));
            endpoint
                .opaque_ports
                .retain(|port| endpoint.target_ports.values().any(|it| it == port));
            (uid.clone(), endpoint)
        });
        let spec = ServiceSpec { addresses: Vec::new(), ..self.entry.spec.clone() };
        catalog::Service { spec, endpoints: endpoints.collect() }
    }
}
