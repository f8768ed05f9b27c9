//! Which Service, or pod of one, a DNS name stands for.

use std::{collections::HashSet, fs, io, net::SocketAddr, sync::Arc};

use borough_config::{PEER_ZONE, ServiceKey};
use hickory_proto::rr::Name;

use super::{Capture, resolv::Resolv};
use crate::view::Destination;

pub(crate) struct Names {
    pub(super) capture: Arc<Capture>,
    pub(super) zones: Zones,
    /// The names in `/etc/hosts`, which a resolver looks at first.
    pub(super) aliases: HashSet<String>,
    /// The cluster's.
    pub(super) nameservers: Vec<SocketAddr>,
}

pub(super) struct Zones {
    /// `svc.<cluster domain>`.
    pub(super) services: Name,
    /// The pod's search path.
    search: Vec<Name>,
}

/// A name that may be in the mesh.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Meshed {
    pub(super) service: Arc<str>,
    pub(super) host: Option<Arc<str>>,
}

impl Names {
    pub(super) fn new(capture: Arc<Capture>, resolv: &Resolv) -> io::Result<Self> {
        let hosts = capture
            .config
            .owns_network
            .then(|| fs::read_to_string("/etc/hosts").ok())
            .flatten()
            .unwrap_or_default();
        let aliases = hosts
            .lines()
            .filter_map(|line| line.split('#').next())
            .flat_map(|line| line.split_whitespace().skip(1));
        let port = capture.config.nameserver_port;
        Ok(Self {
            capture,
            nameservers: resolv.nameservers.iter().map(|&ip| (ip, port).into()).collect(),
            zones: Zones::of(resolv)?,
            aliases: aliases.map(str::to_ascii_lowercase).collect(),
        })
    }
}

impl Meshed {
    /// As the address book has it.
    pub(super) fn line(&self) -> String {
        self.host
            .as_ref()
            .map_or_else(|| self.service.to_string(), |host| format!("{}#{host}", self.service))
    }

    pub(super) fn of_line(line: &str) -> Self {
        let (service, host) = line
            .split_once('#')
            .map_or((line, None), |(service, host)| (service, Some(host.into())));
        Self { service: service.into(), host }
    }

    pub(super) fn is_by_address(&self) -> bool {
        self.host.as_ref().is_some_and(|host| {
            [".", ":"]
                .iter()
                .any(|mark| host.replace('-', mark).parse::<std::net::IpAddr>().is_ok())
        })
    }

    pub(super) fn destination(&self, port: u16) -> Destination {
        match self.clone() {
            Self { service, host: None } => Destination::Service { service, port },
            Self { service, host: Some(host) } => Destination::Pod { service, host, port },
        }
    }
}

impl Zones {
    pub(super) fn of(resolv: &Resolv) -> io::Result<Self> {
        let services = Name::from_ascii(format!("svc.{}.", resolv.cluster_domain))
            .map_err(io::Error::other)?;
        let search =
            resolv.search.iter().filter_map(|domain| Name::from_ascii(format!("{domain}.")).ok());
        Ok(Self { services, search: search.collect() })
    }

    /// Of `<name>.<namespace>.svc.<cluster domain>` or `<name>.<namespace>.<peer>.borough`, perhaps with
    /// a pod's label in front. A resolver also tries the latter under each suffix of its search path,
    /// where a wildcard must not answer it.
    pub(super) fn meshed(&self, name: &Name) -> Option<Meshed> {
        let labels: Vec<_> =
            name.iter().map(|label| String::from_utf8_lossy(label).to_ascii_lowercase()).collect();
        let labels: Vec<_> = labels.iter().map(String::as_str).collect();
        let before = |suffix: &Name| {
            suffix.zone_of(name).then(|| &labels[..labels.len() - suffix.iter().len()])
        };
        let named = |labels: &[&str], peer| {
            let (host, name, namespace) = match *labels {
                _ if labels.iter().any(|label| label.contains(['/', '@', '#', '*'])) => {
                    return None;
                }
                [name, namespace] => (None, name, namespace),
                [host, name, namespace] => (Some(host.into()), name, namespace),
                _ => return None,
            };
            Some(Meshed { service: ServiceKey { namespace, name, peer }.to_string().into(), host })
        };
        before(&self.services).and_then(|labels| named(labels, None)).or_else(|| {
            let mut stems = [&labels[..]].into_iter().chain(self.search.iter().filter_map(before));
            stems.find_map(|stem| match stem {
                [labels @ .., peer, PEER_ZONE] => named(labels, Some(peer)),
                _ => None,
            })
        })
    }

    /// What a resolver would try for `host`, in its order.
    pub(super) fn candidates(&self, host: &str) -> Vec<Meshed> {
        let Ok(name) = Name::from_ascii(host) else { return Vec::new() };
        let searched = self
            .search
            .iter()
            .filter(|_| !name.is_fqdn())
            .filter_map(|suffix| name.clone().append_domain(suffix).ok());
        searched.chain([name.clone()]).filter_map(|name| self.meshed(&name)).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn zones() -> Zones {
        let search = ["shop.svc.k8s", "svc.k8s", "corp"].map(String::from).into();
        let cluster_domain = "k8s".into();
        let patience = Default::default();
        Zones::of(&Resolv { nameservers: vec![], cluster_domain, search, patience }).unwrap()
    }

    #[test]
    fn a_service_has_its_usual_name_and_a_peers_service_has_its_own() {
        let key =
            |name| zones().meshed(&Name::from_ascii(name).unwrap()).map(|meshed| meshed.line());
        assert_eq!(key("API.bank.svc.k8s.").unwrap(), "bank/api");
        assert_eq!(key("db-0.db.borough.svc.k8s.").unwrap(), "borough/db#db-0");
        assert_eq!(key("db-0.db.bank.east.borough.").unwrap(), "bank/db@east#db-0");
        for name in [
            "api.bank.east.borough.",
            "api.bank.east.borough.shop.svc.k8s.",
            "api.bank.east.borough.corp.",
        ] {
            assert_eq!(key(name).unwrap(), "bank/api@east");
        }
        for other in [
            "api.bank.",
            "api.bank.east.borough.example.",
            "a.b.db.shop.svc.k8s.",
            "svc.k8s.",
            "*.shop.svc.k8s.",
        ] {
            assert_eq!(key(other), None);
        }
    }

    #[test]
    fn a_short_name_is_tried_along_the_search_path() {
        let tried = |host| zones().candidates(host).iter().map(Meshed::line).collect::<Vec<_>>();
        assert_eq!(tried("api.bank"), ["shop/bank#api", "bank/api"]);
        assert_eq!(tried("api.bank.svc.k8s"), ["bank/api"]);
        assert!(tried("api.bank.").is_empty());
    }
}
