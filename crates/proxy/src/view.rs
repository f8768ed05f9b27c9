//! The proxy's copy of the mesh, as the plane last described it, and where a dial of an address goes.

mod fallback;
mod members;
mod outage;
mod routes;
mod unrouted;

use std::{
    collections::{HashMap, HashSet},
    net::{IpAddr, SocketAddr},
    sync::{Arc, OnceLock},
};

use arc_swap::ArcSwapOption;
use borough_api::{
    catalog::{Catalog, Service},
    v1::{Endpoint, LocalPod, OwnGateway},
};
use borough_config::ServiceKey;
use borough_takeover::snapshot::MeshSnapshot;

pub(crate) use self::outage::Outage;

/// `None` until the plane has first answered. The last view stays while the plane is away.
pub(crate) type SharedView = Arc<ArcSwapOption<View>>;

/// What the app has dialled.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub(crate) enum Destination {
    /// Any endpoint, by the Service's port.
    Service { service: Arc<str>, port: u16 },
    /// The endpoint that [has this name](is_named), by its own port.
    Pod { service: Arc<str>, host: Arc<str>, port: u16 },
    /// Nothing that the mesh knows.
    Outside(SocketAddr),
}

impl Destination {
    /// The Service's key in the catalog, or nothing for an address outside.
    pub(crate) fn service(&self) -> &str {
        match self {
            Self::Service { service, .. } | Self::Pod { service, .. } => service,
            Self::Outside(_) => "",
        }
    }

    /// A name by which the app could call it, and the port.
    pub(crate) fn authority(&self) -> (String, u16) {
        match self {
            Self::Service { service, port } | Self::Pod { service, port, .. } => {
                (ServiceKey::split(service).map(|key| key.host()).unwrap_or_default(), *port)
            }
            Self::Outside(address) => (address.ip().to_string(), address.port()),
        }
    }
}

#[derive(Debug, Clone, Default)]
pub(crate) struct View {
    pub(crate) pod: LocalPod,
    pub(crate) catalog: Catalog,
    /// The way to the endpoints of peers that share no network with this pod.
    pub(crate) gateway: Arc<OwnGateway>,
    /// Members whose Services the plane cannot list.
    pub(crate) unknown_namespaces: Vec<String>,
    /// Members whose routes the plane cannot read.
    pub(crate) unknown_routes: Vec<String>,
    /// Set from the loss of the plane until it is back.
    pub(crate) outage: Option<Arc<Outage>>,
    /// An index by address, which is built when it is first needed.
    holders: OnceLock<HashMap<IpAddr, Vec<Holder>>>,
    /// The addresses of the endpoints that are pods with no proxy, built in the same way.
    plain_pods: OnceLock<HashSet<IpAddr>>,
}

/// A Service that has some address: as its cluster address, or as the address of one of its meshed pods.
#[derive(Debug, Clone)]
struct Holder {
    service: Arc<str>,
    /// `None` for a cluster address.
    pod_uid: Option<String>,
}

impl View {
    pub(crate) fn is_unknown(&self, service: &str) -> bool {
        ServiceKey::split(service).is_some_and(|key| {
            key.peer.is_none() && self.unknown_namespaces.iter().any(|name| name == key.namespace)
        })
    }

    /// Whether an address that the view lacks is certainly outside the mesh.
    pub(crate) fn is_whole_and_current(&self) -> bool {
        self.unknown_namespaces.is_empty() && self.outage.is_none()
    }

    /// The address in the other family, of the meshed pod that has this one.
    pub(crate) fn other_address_of(&self, address: IpAddr) -> Option<IpAddr> {
        let endpoint = |holder: &Holder| {
            self.catalog.0.get(&holder.service)?.endpoints.get(holder.pod_uid.as_ref()?)
        };
        self.holders().get(&address)?.iter().find_map(endpoint)?.other_address.parse().ok()
    }

    /// Whether the pod's app expects a header of the PROXY protocol at this port.
    pub(crate) fn wants_proxy_header(&self, port: u16) -> bool {
        self.pod.proxy_protocol_ports.contains(&port.into())
    }

    /// Keeps the Services that `before` had in namespaces which the plane cannot list now. Their
    /// plaintext endpoints are dropped, as another pod may have taken such an address.
    pub(crate) fn with_last_known(mut self, before: &Self) -> Self {
        for (name, service) in &before.catalog.0 {
            if self.is_unknown(name) {
                let mut service = Service::clone(service);
                service.endpoints.retain(|_, endpoint| !endpoint.spiffe_id.is_empty());
                self.catalog.0.insert(name.clone(), Arc::new(service));
                // The plane cannot attach the pod's own routes to ports that it does not know.
                if let Some(routes) = before.pod.consumer_routes.get(&**name) {
                    self.pod
                        .consumer_routes
                        .entry(name.to_string())
                        .or_insert_with(|| routes.clone());
                }
            }
        }
        self
    }

    /// How the mesh carries a dial of a literal address, if it does.
    pub(crate) fn destination_of(&self, address: SocketAddr) -> Option<Destination> {
        let holders = self.holders().get(&address.ip())?.iter();
        let mut holders = holders.filter_map(|Holder { service: key, pod_uid }| {
            Some((key, self.catalog.0.get(key)?, pod_uid))
        });
        if holders.clone().any(|(_, service, _)| !service.spec.by_address) {
            return None;
        }
        let port = address.port();
        holders.find_map(|(key, service, uid)| match uid {
            None => service
                .spec
                .ports
                .contains(&port.into())
                .then(|| Destination::Service { service: key.clone(), port }),
            Some(uid) => {
                let endpoint =
                    service.endpoints.get(uid).filter(|endpoint| opens(endpoint, port))?;
                Some(Destination::Pod {
                    service: key.clone(),
                    host: address_label(endpoint).into(),
                    port,
                })
            }
        })
    }

    /// Adds each address that a member's Service or endpoint has.
    pub(crate) fn describe_in(&self, snapshot: &mut MeshSnapshot) {
        let services = self.catalog.0.values().filter(|service| !service.spec.imported);
        let endpoints = services.flat_map(|service| service.endpoints.values());
        let plain = endpoints.filter(|endpoint| endpoint.spiffe_id.is_empty());
        let plain = plain.flat_map(|endpoint| [&endpoint.address, &endpoint.other_address]);
        snapshot.unmeshed.extend(plain.filter_map(|address| address.parse::<IpAddr>().ok()));
        for (address, holders) in self.holders() {
            let is_meshed = |holder: &Holder| self.catalog.0[&holder.service].spec.by_address;
            let set = match holders.first() {
                _ if !holders.iter().all(is_meshed) => &mut snapshot.unmeshed,
                Some(Holder { pod_uid: Some(_), .. }) => &mut snapshot.pods,
                _ => &mut snapshot.services,
            };
            set.insert(*address);
        }
        let unmeshed = snapshot.unmeshed.iter().copied();
        snapshot.foreign = unmeshed.filter(|address| !self.is_of_member(*address)).collect();
    }

    /// Whether this is the Service's cluster address, or that of one of its meshed pods.
    pub(crate) fn is_address_of(&self, service: &str, address: IpAddr) -> bool {
        let mut holders = self.holders().get(&address).into_iter().flatten();
        holders.any(|holder| &*holder.service == service)
    }

    /// The Service whose cluster address this is.
    pub(crate) fn service_at(&self, address: IpAddr) -> Option<&str> {
        let holder =
            self.holders().get(&address)?.iter().find(|holder| holder.pod_uid.is_none())?;
        Some(&holder.service)
    }

    /// Imported Services are left out. A peer's addresses may be of another network, and a peer that
    /// could list any address could divert any call.
    fn holders(&self) -> &HashMap<IpAddr, Vec<Holder>> {
        self.holders.get_or_init(|| {
            let mut holders = HashMap::<_, Vec<_>>::new();
            let own = self.catalog.0.iter().filter(|(_, service)| !service.spec.imported);
            let mut own = Vec::from_iter(own);
            // Headless Services come first, as the app most likely got a pod's address from one.
            own.sort_by_key(|(key, service)| {
                (key.ends_with(ServiceKey::EVERY_POD), !service.spec.headless)
            });
            for (key, service) in own {
                // A Service with no selector can name another member's pod, and must not get its dials.
                let namespace = ServiceKey::split(key).map(|key| key.namespace).unwrap_or_default();
                let of_namespace = format!("/ns/{namespace}/sa/");
                let meshed = service
                    .endpoints
                    .values()
                    .filter(|endpoint| endpoint.spiffe_id.contains(&of_namespace));
                let pods = meshed.flat_map(|endpoint| {
                    [&endpoint.address, &endpoint.other_address]
                        .map(|address| (address, Some(endpoint.pod_uid.clone())))
                });
                for (address, pod_uid) in
                    service.spec.addresses.iter().map(|address| (address, None)).chain(pods)
                {
                    if let Ok(address) = address.parse() {
                        holders
                            .entry(address)
                            .or_default()
                            .push(Holder { service: key.clone(), pod_uid });
                    }
                }
            }
            holders
        })
    }
}

/// Whether the endpoint's proxy would open this port of its pod.
pub(crate) fn opens(endpoint: &Endpoint, port: u16) -> bool {
    endpoint.opens_any_port || endpoint.target_ports.values().any(|open| *open == u32::from(port))
}

/// How the cluster's DNS names an endpoint by its address. One behind a gateway has no address here,
/// and goes by its pod's UID.
pub(crate) fn address_label(endpoint: &Endpoint) -> String {
    if endpoint.via_gateway {
        return endpoint.pod_uid.clone();
    }
    endpoint.address.replace(['.', ':'], "-")
}

pub(crate) fn is_named(endpoint: &Endpoint, host: &str) -> bool {
    if endpoint.via_gateway {
        return endpoint.hostname == host || endpoint.pod_uid == host;
    }
    let dashed =
        endpoint.address.bytes().map(|byte| if b".:".contains(&byte) { b'-' } else { byte });
    endpoint.hostname == host || dashed.eq(host.bytes())
}

#[cfg(test)]
mod tests {
    use borough_api::v1::ServiceSpec;

    use super::*;

    fn routes(edit: impl Fn(&mut ServiceSpec)) -> [bool; 4] {
        routes_in("shop/api", edit)
    }

    fn routes_in(service: &str, edit: impl Fn(&mut ServiceSpec)) -> [bool; 4] {
        let address = "fd00::7".into();
        let spiffe_id = "spiffe://main.shop.borough/ns/shop/sa/api".into();
        let endpoint = Endpoint {
            pod_uid: "u".into(),
            address,
            spiffe_id,
            target_ports: [(80, 8080)].into(),
            ..Default::default()
        };
        let mut spec = ServiceSpec {
            ports: vec![80],
            addresses: vec!["10.96.0.9".into()],
            by_address: true,
            ..Default::default()
        };
        edit(&mut spec);
        let mut view = View::default();
        view.catalog.0.insert(
            service.into(),
            Service { spec, endpoints: [("u".into(), endpoint)].into() }.into(),
        );
        ["10.96.0.9:80", "10.96.0.9:8080", "[fd00::7]:8080", "[fd00::7]:80"]
            .map(|address| view.destination_of(address.parse().unwrap()).is_some())
    }

    #[test]
    fn the_pods_own_routes_for_a_member_that_the_plane_cannot_list_are_kept() {
        let mut before = View::default();
        for key in ["bank/api", "lab/api"] {
            before.catalog.0.insert(key.into(), Arc::default());
            before.pod.consumer_routes.insert(key.into(), Default::default());
        }
        let view = View { unknown_namespaces: vec!["bank".into()], ..View::default() };
        let kept = view.with_last_known(&before).pod.consumer_routes;
        assert_eq!(Vec::from_iter(kept.keys()), ["bank/api"]);
    }

    #[test]
    fn a_service_of_an_unlisted_member_keeps_the_addresses_that_it_had_and_gains_none() {
        let spec = ServiceSpec { addresses: vec!["10.96.0.9".into()], ..Default::default() };
        let mut before = View::default();
        before.catalog.0.insert("bank/api".into(), Service { spec, endpoints: [].into() }.into());
        let view = View { unknown_namespaces: vec!["bank".into()], ..View::default() };
        let view = view.with_last_known(&before);
        assert!(view.is_address_of("bank/api", [10, 96, 0, 9].into()));
        assert!(!view.is_address_of("bank/api", [10, 96, 0, 10].into()));
        assert!(!view.is_address_of("bank/web", [10, 96, 0, 9].into()));
    }

    #[test]
    fn an_endpoint_behind_a_gateway_is_named_by_its_uid_and_never_by_an_address() {
        let endpoint = Endpoint {
            pod_uid: "u1".into(),
            address: "10.0.0.7".into(),
            via_gateway: true,
            ..Default::default()
        };
        assert!(is_named(&endpoint, &address_label(&endpoint)));
        assert!(!is_named(&endpoint, "10-0-0-7"));
    }

    #[test]
    fn another_members_service_does_not_get_the_dials_of_a_pods_address() {
        assert_eq!(routes_in("bank/api", |_| ()), [true, false, false, false]);
    }

    #[test]
    fn an_address_is_carried_at_its_own_ports_unless_it_has_opted_out_or_is_a_peers() {
        assert_eq!(routes(|_| ()), [true, false, true, false]);
        assert_eq!(routes(|spec| spec.by_address = false), [false; 4]);
        assert_eq!(routes(|spec| spec.imported = true), [false; 4]);
    }
}
