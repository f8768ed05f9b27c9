//! What the plane last said.

use std::{
    collections::HashMap,
    net::{IpAddr, SocketAddr},
    sync::{Arc, OnceLock},
};

use borough_api::{
    catalog::{Catalog, Service},
    v1::LocalPod,
};
use borough_config::ServiceKey;
use borough_takeover::snapshot::MeshSnapshot;
use tokio::time::Instant;

use crate::outbound::{Route, address_label};

#[derive(Debug, Clone, Default)]
pub(crate) struct View {
    pub(crate) pod: LocalPod,
    pub(crate) catalog: Catalog,
    /// Members whose Services the plane cannot list.
    pub(crate) unknown_namespaces: Vec<String>,
    /// When the plane was lost, if it is not back.
    pub(crate) unconfirmed_since: Option<Instant>,
    /// Made when it is first needed.
    holders: OnceLock<HashMap<IpAddr, Vec<Holder>>>,
}

/// A Service that has an address: as its own, or as that of the meshed pod with this UID.
type Holder = (Arc<str>, Option<String>);

impl View {
    pub(crate) fn is_unknown(&self, service: &str) -> bool {
        ServiceKey::split(service).is_some_and(|key| {
            key.peer.is_none() && self.unknown_namespaces.iter().any(|it| it == key.namespace)
        })
    }

    /// If not, an address that it lacks may be meshed all the same.
    pub(crate) fn is_whole_and_current(&self) -> bool {
        self.unknown_namespaces.is_empty() && self.unconfirmed_since.is_none()
    }

    /// The address in the other family, of the meshed pod that has this one.
    pub(crate) fn other_address_of(&self, address: IpAddr) -> Option<IpAddr> {
        let endpoint = |(key, uid): &Holder| self.catalog.0.get(key)?.endpoints.get(uid.as_ref()?);
        self.holders().get(&address)?.iter().find_map(endpoint)?.other_address.parse().ok()
    }

    /// Adds what was last known of the unknown namespaces, but for endpoints that prove no identity.
    pub(crate) fn with_last_known(mut self, before: &Self) -> Self {
        for (name, service) in &before.catalog.0 {
            if self.is_unknown(name) {
                let mut service = Service::clone(service);
                service.endpoints.retain(|_, endpoint| !endpoint.spiffe_id.is_empty());
                self.catalog.0.insert(name.clone(), Arc::new(service));
            }
        }
        self
    }

    /// How the mesh carries a dial of a literal address, if it does.
    pub(crate) fn route_to(&self, address: SocketAddr) -> Option<Route> {
        let holders = self.holders().get(&address.ip())?.iter();
        let mut holders =
            holders.filter_map(|(key, uid)| Some((key, self.catalog.0.get(key)?, uid)));
        if holders.clone().any(|(_, service, _)| !service.spec.by_address) {
            return None;
        }
        let port = address.port();
        holders.find_map(|(key, service, uid)| match uid {
            None => service
                .spec
                .ports
                .contains(&port.into())
                .then(|| Route::Service { service: key.clone(), port }),
            Some(uid) => {
                let endpoint = service
                    .endpoints
                    .get(uid)
                    .filter(|endpoint| crate::outbound::opens(endpoint, port))?;
                Some(Route::Pod {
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
        snapshot.unmeshed.extend(plain.filter_map(|it| it.address.parse::<IpAddr>().ok()));
        for (address, holders) in self.holders() {
            let is_meshed = |(key, _): &Holder| self.catalog.0[key].spec.by_address;
            let set = match holders.first() {
                _ if !holders.iter().all(is_meshed) => &mut snapshot.unmeshed,
                Some((_, Some(_))) => &mut snapshot.pods,
                _ => &mut snapshot.services,
            };
            set.insert(*address);
        }
    }

    /// The Service whose cluster address this is.
    pub(crate) fn service_at(&self, address: IpAddr) -> Option<&str> {
        self.holders().get(&address)?.iter().find(|(_, uid)| uid.is_none()).map(|(key, _)| &**key)
    }

    /// A peer's addresses may be of another network, or claim anyone's calls.
    fn holders(&self) -> &HashMap<IpAddr, Vec<Holder>> {
        self.holders.get_or_init(|| {
            let mut holders = HashMap::<_, Vec<_>>::new();
            let own = self.catalog.0.iter().filter(|(_, service)| !service.spec.imported);
            let mut own = Vec::from_iter(own);
            // A dial of a pod's address counts for the Service whose name it may have come from.
            own.sort_by_key(|(key, it)| (key.ends_with(ServiceKey::EVERY_POD), !it.spec.headless));
            for (key, service) in own {
                // A Service with no selector can name another member's pod, and must not get its dials.
                let namespace = ServiceKey::split(key).map(|key| key.namespace).unwrap_or_default();
                let of_namespace = format!("/ns/{namespace}/sa/");
                let meshed =
                    service.endpoints.values().filter(|it| it.spiffe_id.contains(&of_namespace));
                let pods = meshed.flat_map(|endpoint| {
                    [&endpoint.address, &endpoint.other_address]
                        .map(|address| (address, Some(endpoint.pod_uid.clone())))
                });
                for (address, uid) in
                    service.spec.addresses.iter().map(|address| (address, None)).chain(pods)
                {
                    if let Ok(address) = address.parse() {
                        holders.entry(address).or_default().push((key.clone(), uid));
                    }
                }
            }
            holders
        })
    }
}

#[cfg(test)]
mod tests {
    use borough_api::v1::{Endpoint, ServiceSpec};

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
            .map(|it| view.route_to(it.parse().unwrap()).is_some())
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
