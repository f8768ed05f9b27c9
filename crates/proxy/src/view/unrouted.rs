//! Finds the routes that the app goes round by dialling a Service's pods itself, as most ingress
//! controllers do unless they are told otherwise.

use std::net::IpAddr;

use super::{Destination, View, catalog::Holder};

impl View {
    /// The Services whose routes would have applied to these calls of pods, in order and each once.
    pub(crate) fn unrouted_services(&self, dialled: &[Destination]) -> Vec<String> {
        let mut services = Vec::<String>::new();
        for destination in dialled {
            let Destination::Pod { host, port, .. } = destination else { continue };
            let holders = address_of_label(host).map(|address| self.catalog.holders(address));
            for holder in holders.iter().flatten() {
                let key = holder.entry.key();
                if self.has_routes_to(holder, *port)
                    && let Err(place) = services.binary_search_by(|known| known.as_str().cmp(key))
                {
                    services.insert(place, key.to_owned());
                }
            }
        }
        services
    }

    /// Whether the holder's Service has routes at a port that leads to this port of its pod.
    fn has_routes_to(&self, holder: &Holder<'_>, pod_port: u16) -> bool {
        let Some(endpoint) = &holder.endpoint else { return false };
        endpoint.target_ports.iter().any(|(&service_port, &target)| {
            target == u32::from(pod_port)
                && u16::try_from(service_port)
                    .is_ok_and(|port| self.routes_at(holder.entry.key(), port).is_some())
        })
    }
}

/// The reverse of [`address_label`](super::address_label). `None` for a pod's own host name.
fn address_of_label(label: &str) -> Option<IpAddr> {
    label.replace('-', ".").parse().or_else(|_| label.replace('-', ":").parse()).ok()
}

#[cfg(test)]
mod tests {
    use borough_api::{
        catalog::Service,
        v1::{Endpoint, RouteTable, ServiceRoutes, ServiceSpec},
    };

    use super::*;

    /// `all` and `api` have the same two pods. Only `api` has routes, at the port that leads to 8080.
    fn unrouted(dialled: &[&str]) -> Vec<String> {
        let endpoint = |address: &str| Endpoint {
            pod_uid: address.into(),
            address: address.into(),
            spiffe_id: "spiffe://main.shop.borough/ns/shop/sa/api".into(),
            target_ports: [(80, 8080), (90, 9090)].into(),
            ..Default::default()
        };
        let tables = vec![RouteTable { ports: vec![80], rules: Vec::new() }];
        let mut view = View::default();
        for (key, routes, address) in [
            ("shop/all", None, "10.96.0.8"),
            ("shop/api", Some(ServiceRoutes { tables }), "10.96.0.9"),
        ] {
            let spec = ServiceSpec {
                ports: vec![80, 90],
                addresses: vec![address.into()],
                by_address: true,
                routes,
                ..Default::default()
            };
            let endpoints = ["10.0.0.7", "fd00::8"].map(|pod| (pod.to_owned(), endpoint(pod)));
            view.catalog.insert(key, Service { spec, endpoints: endpoints.into() });
        }
        let dialled =
            dialled.iter().map(|address| view.destination_of(address.parse().unwrap()).unwrap());
        view.unrouted_services(&Vec::from_iter(dialled))
    }

    #[test]
    fn a_service_whose_pods_are_dialled_at_a_routed_port_is_named_once() {
        assert_eq!(unrouted(&["[fd00::8]:8080"]), ["shop/api"]);
        assert_eq!(unrouted(&["10.0.0.7:8080", "[fd00::8]:8080"]), ["shop/api"]);
    }

    #[test]
    fn a_dial_of_the_service_or_of_a_port_with_no_routes_goes_round_nothing() {
        assert_eq!(unrouted(&["10.96.0.9:80", "10.0.0.7:9090"]), [""; 0]);
    }
}
