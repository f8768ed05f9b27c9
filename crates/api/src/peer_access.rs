//! Whether a fallback or a route may send a caller's calls to a peer's Service. Proxies, statuses and
//! `route explain` all ask here.
//!
//! The calls carry their caller's identity, and a route can rewrite them. A member that could send
//! another member's calls to any peer could therefore act there with that member's rights.

use std::{borrow::Cow, sync::Arc};

use borough_config::ServiceKey;

use crate::{
    catalog::{Service, Services},
    v1::{PeerAccess, RouteRule, RouteTable, route_filter::Kind},
};

/// The most namespaces that one Service can agree to be a backend for.
pub const MAX_BACKEND_FOR: usize = 16;

/// What the proxies of one namespace are told.
#[derive(Clone, Copy)]
pub struct Caller<'a> {
    pub catalog: &'a dyn Services,
    pub access: Option<&'a PeerAccess>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Obstacle {
    /// The peer does not list the caller's namespace, and so would refuse the calls.
    Unlisted,
    /// Another member names the Service, and its owner has not agreed to that.
    NotAgreed,
    NotImported,
    NoPort,
}

/// The fallback of one port of a Service.
pub struct Fallback<'a> {
    pub key: &'a str,
    pub port: u32,
    pub service: Result<&'a Arc<Service>, Obstacle>,
}

impl<'a> Caller<'a> {
    /// The peer's Service `key`, if a fallback or a route of the namespace `owner` may lead there.
    pub fn reach(&self, owner: &str, key: &str, port: u32) -> Result<&'a Arc<Service>, Obstacle> {
        let peer = peer_of(key).ok_or(Obstacle::NotImported)?;
        let access = self.access.ok_or(Obstacle::NotImported)?;
        if contains(&access.unlisted_by, peer) {
            return Err(Obstacle::Unlisted);
        }
        let service = self.catalog.get(key).filter(|service| service.spec.imported);
        let is_agreed = service.is_some_and(|service| contains(&service.spec.backend_for, owner));
        if !is_agreed && !contains(&access.trusted_namespaces, owner) {
            return Err(Obstacle::NotAgreed);
        }
        let service = service.ok_or(Obstacle::NotImported)?;
        // An export keeps all ports in its spec, and only the exported ones in its endpoints.
        let mut endpoints = service.endpoints.values();
        let is_exported = service.endpoints.is_empty()
            || endpoints.any(|endpoint| endpoint.target_ports.contains_key(&port));
        if is_exported && service.spec.ports.contains(&port) {
            Ok(service)
        } else {
            Err(Obstacle::NoPort)
        }
    }

    /// `None` if the Service `key` names no fallback.
    pub fn fallback_of(&self, key: &str, dialled_port: u32) -> Option<Fallback<'a>> {
        let named = self.catalog.get(key)?.spec.fallback.as_ref()?;
        let owner = ServiceKey::split(key)?.namespace;
        let port = if named.port == 0 { dialled_port } else { named.port };
        let service = self.reach(owner, &named.service, port);
        Some(Fallback { key: &named.service, port, service })
    }

    /// The table as it holds for this caller. A peer's Service that is not for this caller loses its
    /// weight to the rule's other backends. One that is missing is an invalid backend, like any other.
    pub fn confine<'t>(&self, table: &'t RouteTable) -> Cow<'t, RouteTable> {
        if !table.rules.iter().any(names_peer) {
            return Cow::Borrowed(table);
        }
        let mut table = table.clone();
        for rule in &mut table.rules {
            self.confine_rule(rule);
        }
        Cow::Owned(table)
    }

    fn confine_rule(&self, rule: &mut RouteRule) {
        let owner = rule.name.as_ref().map_or("", |name| name.namespace.as_str());
        let obstacle = |key: &str, port: u32| {
            peer_of(key)?;
            self.reach(owner, key, port).err()
        };
        for backend in &mut rule.backends {
            match obstacle(&backend.service, backend.port) {
                Some(Obstacle::Unlisted | Obstacle::NotAgreed) => backend.weight = 0,
                Some(Obstacle::NotImported | Obstacle::NoPort) => backend.service.clear(),
                None => {}
            }
        }
        let of_backends = rule.backends.iter_mut().flat_map(|backend| &mut backend.filters);
        for filter in rule.filters.iter_mut().chain(of_backends) {
            if let Some(Kind::Mirror(mirror)) = &mut filter.kind
                && obstacle(&mirror.service, mirror.port).is_some()
            {
                mirror.share = 0;
            }
        }
    }
}

/// Whether a backend or a mirror of the rule is a peer's Service.
pub fn names_peer(rule: &RouteRule) -> bool {
    rule.backends.iter().any(|backend| peer_of(&backend.service).is_some())
        || rule.all_filters().any(|filter| {
            matches!(&filter.kind, Some(Kind::Mirror(mirror)) if peer_of(&mirror.service).is_some())
        })
}

/// The peer under whose name a Service's key is.
pub fn peer_of(key: &str) -> Option<&str> {
    ServiceKey::split(key)?.peer
}

fn contains(names: &[String], name: &str) -> bool {
    names.iter().any(|listed| listed == name)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::catalog::Catalog;
    use crate::v1::{Endpoint, Mirror, RouteBackend, RouteFilter, RouteName, ServiceSpec};

    const IMPORT: &str = "bank/api@east";

    /// The import has the ports 80 and 81, exports only the first, and is a backend for `agreed`.
    fn catalog() -> Catalog {
        let spec = ServiceSpec {
            imported: true,
            ports: vec![80, 81],
            backend_for: vec!["agreed".into()],
            ..ServiceSpec::default()
        };
        let endpoint = Endpoint { target_ports: [(80, 8080)].into(), ..Endpoint::default() };
        let service = Service { spec, endpoints: [("u".into(), endpoint)].into() };
        Catalog([(IMPORT.into(), Arc::new(service))].into())
    }

    fn access(unlisted_by: &[&str]) -> PeerAccess {
        PeerAccess {
            trusted_namespaces: vec!["own".into()],
            unlisted_by: unlisted_by.iter().map(ToString::to_string).collect(),
        }
    }

    fn obstacle(access: &PeerAccess, owner: &str, key: &str, port: u32) -> Option<Obstacle> {
        Caller { catalog: &catalog(), access: Some(access) }.reach(owner, key, port).err()
    }

    /// A rule of `owner` that splits between a local Service and `key`, and mirrors to `key`.
    fn confined(owner: &str, key: &str) -> RouteRule {
        let backend = |service: &str| RouteBackend {
            service: service.into(),
            port: 80,
            weight: 1,
            filters: Vec::new(),
        };
        let mirror = Mirror { service: key.into(), port: 80, share: 7 };
        let rule = RouteRule {
            name: Some(RouteName { namespace: owner.into(), ..RouteName::default() }),
            backends: vec![backend("shop/api"), backend(key)],
            filters: vec![RouteFilter { kind: Some(Kind::Mirror(mirror)) }],
            ..RouteRule::default()
        };
        let table = RouteTable { ports: vec![80], rules: vec![rule] };
        let catalog = catalog();
        let access = access(&[]);
        Caller { catalog: &catalog, access: Some(&access) }.confine(&table).rules[0].clone()
    }

    fn shares(rule: &RouteRule) -> [u32; 3] {
        let Some(Kind::Mirror(mirror)) = &rule.filters[0].kind else { panic!("{rule:?}") };
        [rule.backends[0].weight, rule.backends[1].weight, mirror.share]
    }

    #[test]
    fn another_member_sends_a_callers_calls_to_a_peer_only_if_the_peers_service_agrees() {
        let found =
            ["own", "agreed", "other"].map(|owner| obstacle(&access(&[]), owner, IMPORT, 80));
        assert_eq!(found, [None, None, Some(Obstacle::NotAgreed)]);
    }

    #[test]
    fn no_call_goes_to_a_peer_that_does_not_list_its_caller() {
        assert_eq!(obstacle(&access(&["east"]), "own", IMPORT, 80), Some(Obstacle::Unlisted));
        assert_eq!(obstacle(&access(&["west"]), "own", IMPORT, 80), None);
    }

    #[test]
    fn a_port_counts_only_if_it_is_exported() {
        let found = [81, 82].map(|port| obstacle(&access(&[]), "own", IMPORT, port));
        assert_eq!(found, [Some(Obstacle::NoPort); 2]);
    }

    #[test]
    fn a_route_neither_sends_nor_mirrors_to_a_peer_that_is_not_for_the_caller() {
        assert_eq!(shares(&confined("own", IMPORT)), [1, 1, 7]);
        assert_eq!(shares(&confined("other", IMPORT)), [1, 0, 0]);
    }

    #[test]
    fn a_missing_import_is_an_invalid_backend_for_the_callers_that_it_was_meant_for() {
        let rule = confined("own", "bank/gone@east");
        assert_eq!((shares(&rule), rule.backends[1].service.as_str()), ([1, 1, 0], ""));
        assert_eq!(shares(&confined("other", "bank/gone@east")), [1, 0, 0]);
    }
}
