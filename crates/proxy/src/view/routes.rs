//! Which routes apply to a call that the pod makes, and which lead to its own ports.

use borough_api::{
    catalog::namespace_of,
    v1::{RouteBackend, RouteRule, RouteTable, ServiceChange, ServiceRoutes, route_filter::Kind},
};

use super::{
    View,
    catalog::{Editor, Entry},
};

impl View {
    /// Keeps the routes that `before` had from namespaces whose routes the plane cannot read now.
    pub(super) fn keep_unknown_routes(&mut self, before: &Self) {
        if self.pod.has_unknown_routes {
            self.pod.consumer_routes.clone_from(&before.pod.consumer_routes);
        }
        let mut editor = Editor::of(self.catalog.clone());
        let theirs = self.unknown_routes.iter().flat_map(|name| before.catalog.entries_in(name));
        for known in theirs.filter(|known| known.flags().has_routes) {
            let Some(mut spec) = self.catalog.entry(known.key()).map(Entry::spec) else { continue };
            spec.routes = known.spec().routes;
            // The routes may be the only reason why its calls come through the proxy.
            spec.capture |= known.flags().capture;
            spec.by_address |= known.flags().by_address;
            let service = known.key().to_owned();
            editor.apply(ServiceChange { service, spec: Some(spec), ..ServiceChange::default() });
        }
        self.catalog = editor.finish();
    }

    /// The routes of the pod's own namespace for the Service's port, or else the Service's.
    pub(crate) fn routes_at(&self, service: &str, port: u16) -> Option<&RouteTable> {
        let of_consumer = self.pod.consumer_routes.get(service);
        let of_producer = routes_of(self.catalog.entry(service)?);
        of_consumer.into_iter().chain(of_producer).find_map(|routes| routes.at_port(port))
    }

    /// Whether the port has a rule with a backend that is up, or one that the proxy answers itself. A dial
    /// then succeeds even if the Service has no endpoint of its own.
    pub(crate) fn routes_can_answer(&self, service: &str, port: u16) -> bool {
        let table = self.routes_at(service, port);
        table.is_some_and(|table| table.rules.iter().any(|rule| self.can_answer(rule)))
    }

    /// The routes of the pod's namespace that lead to one of its ports, each with the Service by which
    /// they do. A Service's own routes come before those that have it as a backend.
    pub(crate) fn inbound_routes(&self, port: u16) -> Vec<(&str, &RouteTable)> {
        let mut own = Vec::new();
        let mut as_backend = Vec::new();
        for key in &self.pod.services {
            let Some(service) = self.catalog.get(key) else { continue };
            let leads_here = |service_port: &u32| {
                let mut endpoints = service.endpoints.values();
                endpoints
                    .any(|endpoint| endpoint.target_ports.get(service_port) == Some(&port.into()))
            };
            let is_this_port =
                |backend: &RouteBackend| backend.service == *key && leads_here(&backend.port);
            for (parent, table) in self.routes_in_namespace_of(key) {
                let mut backends = table.rules.iter().flat_map(|rule| &rule.backends);
                if parent == key && table.ports.iter().any(leads_here) {
                    own.push((key.as_str(), table));
                } else if backends.any(is_this_port) {
                    as_backend.push((key.as_str(), table));
                }
            }
        }
        [own, as_backend].concat()
    }

    /// The tables of all Services in the namespace of this one, with the key of each one's Service.
    fn routes_in_namespace_of(&self, service: &str) -> impl Iterator<Item = (&str, &RouteTable)> {
        self.catalog.entries_in(namespace_of(service)).flat_map(|entry| {
            let tables = routes_of(entry).into_iter().flat_map(|routes| &routes.tables);
            tables.map(move |table| (entry.key(), table))
        })
    }

    fn can_answer(&self, rule: &RouteRule) -> bool {
        let mut weighted = rule.backends.iter().filter(|backend| backend.weight > 0).peekable();
        let is_down = |backend: &RouteBackend| {
            let service = self.catalog.get(&backend.service);
            service.is_some_and(|service| service.endpoints.is_empty())
                && !self.can_fall_back(&backend.service, backend.port)
        };
        rule.all_filters()
            .any(|filter| matches!(filter.kind, None | Some(Kind::Redirect(_) | Kind::Fault(_))))
            || weighted.peek().is_none()
            || !weighted.all(is_down)
    }
}

/// A Service that has none is not decoded.
fn routes_of(entry: Entry<'_>) -> Option<&ServiceRoutes> {
    entry.flags().has_routes.then(|| entry.service())?.spec.routes.as_ref()
}

#[cfg(test)]
mod tests {
    use borough_api::{catalog::Service, v1::Endpoint};

    use super::*;

    /// Two Services, each with one endpoint. With `has_routes` both have routes, and so has the pod.
    fn view(endpoint: &str, has_routes: bool) -> View {
        let mut view = View::default();
        for key in ["bank/api", "shop/api"] {
            let mut service = Service::default();
            let pod_uid = endpoint.into();
            service.endpoints.insert(endpoint.into(), Endpoint { pod_uid, ..Default::default() });
            service.spec.routes = has_routes.then(Default::default);
            view.catalog.insert(key, service);
            view.pod.consumer_routes.extend(has_routes.then(|| (key.into(), Default::default())));
        }
        view
    }

    #[test]
    fn a_member_whose_routes_are_unknown_keeps_them_and_gets_its_new_endpoints() {
        let mut view = View { unknown_routes: vec!["bank".into()], ..view("new", false) };
        view.keep_unknown_routes(&self::view("old", true));
        let [bank, shop] = ["bank/api", "shop/api"].map(|key| view.catalog.get(key).unwrap());
        assert!(bank.spec.routes.is_some() && bank.endpoints.contains_key("new"));
        assert!(shop.spec.routes.is_none() && view.pod.consumer_routes.is_empty());
    }

    #[test]
    fn a_pod_keeps_its_own_routes_while_those_of_its_namespace_are_unknown() {
        let mut now = view("new", false);
        now.pod.has_unknown_routes = true;
        now.keep_unknown_routes(&view("old", true));
        assert_eq!(now.pod.consumer_routes.len(), 2);
    }
}
