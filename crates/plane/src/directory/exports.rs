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

use super::{Member, failover};

/// The limit for all the Services that go to one peer. Each Service has an equal share.
pub(crate) const MAX_EXPORTED_ENDPOINTS: usize = 2000;
pub(crate) const MAX_EXPORTED_PORTS: usize = 64;

#[derive(Debug, Clone, Default, PartialEq)]
pub(crate) struct Exports {
    /// The exported Services, with only their meshed endpoints and their exported ports.
    pub(crate) catalog: Catalog,
    pub(crate) obstacles: BTreeMap<Export, ExportObstacle>,
    pub(super) ports: BTreeMap<PodUid, BTreeSet<u32>>,
}

/// Why something that a Federation lists is not exported.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum ExportObstacle {
    NotMember,
    NoService,
    NotAgreed,
    NotMeshed,
    NoSelector,
    NoPort,
    TooManyPorts,
}

/// A Service that is exported, and which of its ports.
struct ExportedService<'a> {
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
        let mut exports = Self::default();
        let mut services = BTreeMap::<String, ExportedService>::new();
        for export in listed {
            let key = format!("{}/{}", export.namespace, export.service);
            let member = members.get(&export.namespace).ok_or(ExportObstacle::NotMember);
            match member.and_then(|member| {
                resolve(export, &key, member, (export.namespace != *home).then_some(peer))
            }) {
                Ok(exported) => {
                    services
                        .entry(key)
                        .and_modify(|known| known.ports.extend(&exported.ports))
                        .or_insert(exported);
                }
                Err(obstacle) => {
                    exports.obstacles.insert(export.clone(), obstacle);
                }
            }
        }
        let share = MAX_EXPORTED_ENDPOINTS / services.len().max(1);
        for (key, exported) in services {
            exports.open_ports(&exported);
            let mut entry = exported.to_catalog_entry(share);
            failover::prepare_export(&mut entry, exported.service, peer);
            exports.catalog.0.insert(key.into(), Arc::new(entry));
        }
        exports
    }

    pub(super) fn ports_of(&self, pod: &PodUid) -> Option<ExportedPorts> {
        self.ports.get(pod).map(|ports| ExportedPorts { ports: ports.iter().copied().collect() })
    }

    /// Opens the exported ports of every pod that the Service selects. Going by the selector and
    /// not by the endpoints lets a pod that stops being ready keep its connections.
    fn open_ports(&mut self, ExportedService { member, service, ports, .. }: &ExportedService) {
        for pod in member.pods.values().map(|entry| &entry.pod).filter(|pod| service.selects(pod)) {
            let ports_to_open =
                service.ports.iter().filter(|port| ports.contains(&port.port.into()));
            let targets = ports_to_open.filter_map(|port| pod.resolve(&port.target)).map(u32::from);
            self.ports.entry(pod.uid.clone()).or_default().extend(targets);
        }
    }
}

/// `must_name` is the peer that the Service's annotation has to name, if it needs one.
fn resolve<'a>(
    export: &Export,
    key: &str,
    member: &'a Member,
    must_name: Option<&PeerName>,
) -> Result<ExportedService<'a>, ExportObstacle> {
    let service = member.services.get(export.service.as_str()).ok_or(ExportObstacle::NoService)?;
    if must_name.is_some_and(|peer| !service.export_to.contains(peer)) {
        return Err(ExportObstacle::NotAgreed);
    }
    // The endpoints of a Service with no selector can be the pods of a member that has not agreed
    // to any export.
    if service.selector.is_empty() {
        return Err(ExportObstacle::NoSelector);
    }
    let entry = member
        .catalog
        .0
        .get(key)
        .filter(|entry| entry.spec.capture && !member.captured_for_routes.contains(key))
        .ok_or(ExportObstacle::NotMeshed)?;
    let is_wanted = |port: &u32| export.port.is_none_or(|wanted| *port == u32::from(wanted.get()));
    let ports: BTreeSet<_> = entry.spec.ports.iter().copied().filter(is_wanted).collect();
    match entry.spec.ports.len() {
        _ if ports.is_empty() => Err(ExportObstacle::NoPort),
        count if count > MAX_EXPORTED_PORTS => Err(ExportObstacle::TooManyPorts),
        _ => Ok(ExportedService { member, service, entry, ports }),
    }
}

impl ExportedService<'_> {
    /// The exported form of the Service. Its spec keeps every port, so that the caller's proxy
    /// captures them all and refuses those that are not exported.
    fn to_catalog_entry(&self, most_endpoints: usize) -> catalog::Service {
        // A sibling's pods are left out, because the sibling exports them itself.
        let is_ours = |uid: &str| {
            uid.parse().is_ok_and(|uid| {
                self.member.pods.get(&uid).is_some_and(|entry| entry.has_live_proxy())
            })
        };
        let meshed = self.entry.endpoints.iter().filter(|(uid, _)| is_ours(uid));
        let endpoints = meshed.take(most_endpoints).map(|(uid, endpoint)| {
            let mut endpoint = Endpoint { opens_any_port: false, ..endpoint.clone() };
            endpoint.target_ports.retain(|port, _| self.ports.contains(port));
            endpoint
                .opaque_ports
                .retain(|port| endpoint.target_ports.values().any(|target| target == port));
            (uid.clone(), endpoint)
        });
        let spec = ServiceSpec { addresses: Vec::new(), routes: None, ..self.entry.spec.clone() };
        catalog::Service { spec, endpoints: endpoints.collect() }
    }
}
