//! The names by which a session's program calls Services, and their stand-in addresses.
//!
//! A name stays once it is known. Otherwise a program would ask the machine's own DNS for a Service that
//! has gone, and call whoever answers.

use std::{
    collections::{BTreeMap, HashMap},
    fmt::Write,
    fs, io,
    net::{IpAddr, Ipv4Addr, SocketAddr},
    path::PathBuf,
    sync::Arc,
};

use borough_api::catalog::Service;
use borough_config::{Namespace, ServiceKey};
use borough_takeover::local::HOSTS_FILE;

use crate::view::{Catalog, Destination, address_label};

/// Of a headless Service's pods under its own name.
const MAX_ADDRESSES_PER_NAME: usize = 256;
/// Those of 127.128.0.0/16 that end in neither 0 nor 255, which some programs refuse.
const MAX_ADDRESSES: usize = 256 * 254;

pub(super) struct Names {
    /// Its Services also go by their bare names.
    namespace: Namespace,
    cluster_domain: String,
    /// Where the launcher reads them.
    folder: Option<PathBuf>,
    by_name: BTreeMap<String, (Target, Vec<Ipv4Addr>)>,
    addresses: HashMap<Target, Ipv4Addr>,
    targets: HashMap<IpAddr, Target>,
    written: Option<String>,
}

/// A Service, or one pod of a headless one.
#[derive(Clone, PartialEq, Eq, Hash)]
struct Target {
    service: Arc<str>,
    host: Option<Arc<str>>,
}

impl Names {
    pub(super) fn new(
        namespace: Namespace,
        cluster_domain: String,
        folder: Option<PathBuf>,
    ) -> Self {
        Self {
            namespace,
            cluster_domain,
            folder,
            by_name: BTreeMap::new(),
            addresses: HashMap::new(),
            targets: HashMap::new(),
            written: None,
        }
    }

    pub(super) fn follow(&mut self, catalog: &Catalog) -> io::Result<()> {
        for entry in catalog.entries() {
            if entry.flags().capture || entry.flags().by_address {
                self.add_service(&entry.key().into(), &entry.decode());
            }
        }
        let Some(folder) = &self.folder else { return Ok(()) };
        let hosts = self.as_hosts();
        if self.written.as_ref() != Some(&hosts) {
            // It is renamed into place, so that the launcher never reads half of it.
            let draft = folder.join("draft");
            fs::write(&draft, &hosts)?;
            fs::rename(draft, folder.join(HOSTS_FILE))?;
            self.written = Some(hosts);
        }
        Ok(())
    }

    pub(super) fn by_name(&self, name: &str, port: u16) -> Option<Destination> {
        Some(self.by_name.get(&name.to_ascii_lowercase())?.0.at(port))
    }

    pub(super) fn by_address(&self, address: SocketAddr) -> Option<Destination> {
        Some(self.targets.get(&address.ip())?.at(address.port()))
    }

    fn add_service(&mut self, key: &Arc<str>, service: &Service) {
        let spellings = ServiceKey::split(key).map(|key| self.spellings(key)).unwrap_or_default();
        if spellings.is_empty() {
            return;
        }
        let mut addresses = Vec::new();
        // A client that picks one pod of a headless Service keeps that pod, as it does in the cluster.
        for endpoint in service.endpoints.values().filter(|_| service.spec.headless) {
            let has_name = !endpoint.hostname.is_empty();
            let label = if has_name { endpoint.hostname.clone() } else { address_label(endpoint) };
            if !is_label(&label) {
                continue;
            }
            let pod = Target { service: key.clone(), host: Some(label.as_str().into()) };
            let Some(address) = self.address_of(&pod) else { continue };
            addresses.push(address);
            for name in &spellings {
                self.by_name.insert(format!("{label}.{name}"), (pod.clone(), vec![address]));
            }
        }
        addresses.truncate(MAX_ADDRESSES_PER_NAME);
        let whole = Target { service: key.clone(), host: None };
        if addresses.is_empty() {
            addresses.extend(self.address_of(&whole));
        }
        for name in spellings {
            self.by_name.insert(name, (whole.clone(), addresses.clone()));
        }
    }

    /// Those that a pod's search path would complete, and the full name.
    fn spellings(&self, key: ServiceKey<'_>) -> Vec<String> {
        if !is_label(key.name) || !is_label(key.namespace) {
            return Vec::new();
        }
        let host = key.host();
        if key.peer.is_some() {
            return vec![format!("{host}."), host];
        }
        let full = format!("{host}.svc.{}", self.cluster_domain);
        let mut spellings = vec![format!("{full}."), full, format!("{host}.svc"), host];
        if key.namespace == self.namespace.as_str() {
            spellings.push(key.name.to_owned());
        }
        spellings
    }

    /// An address is never given to a second target, since programs cache them.
    fn address_of(&mut self, target: &Target) -> Option<Ipv4Addr> {
        if let Some(address) = self.addresses.get(target) {
            return Some(*address);
        }
        let index = Some(self.addresses.len()).filter(|count| *count < MAX_ADDRESSES)?;
        let address = Ipv4Addr::new(127, 128, (index / 254) as u8, (index % 254 + 1) as u8);
        self.addresses.insert(target.clone(), address);
        self.targets.insert(address.into(), target.clone());
        Some(address)
    }

    fn as_hosts(&self) -> String {
        let mut text = String::new();
        for (name, (_, addresses)) in &self.by_name {
            for address in addresses {
                let _ = writeln!(text, "{address} {name}");
            }
        }
        text
    }
}

impl Target {
    fn at(&self, port: u16) -> Destination {
        let service = self.service.clone();
        match self.host.clone() {
            Some(host) => Destination::Pod { service, host, port },
            None => Destination::Service { service, port },
        }
    }
}

/// Other tenants choose these texts, and one with a space or a dot could claim any name.
fn is_label(text: &str) -> bool {
    let is_allowed = |byte: u8| byte.is_ascii_lowercase() || byte.is_ascii_digit() || byte == b'-';
    (1..=63).contains(&text.len()) && text.bytes().all(is_allowed)
}

#[cfg(test)]
mod tests {
    use borough_api::v1::{Endpoint, ServiceSpec};

    use super::*;

    fn catalog(key: &str, pods: &[&str]) -> Catalog {
        let spec = ServiceSpec { capture: true, headless: !pods.is_empty(), ..Default::default() };
        let endpoint = |name: &&str| {
            let pod_uid = name.to_string();
            (pod_uid.clone(), Endpoint { hostname: pod_uid.clone(), pod_uid, ..Default::default() })
        };
        let service = Service { spec, endpoints: pods.iter().map(endpoint).collect() };
        let mut catalog = Catalog::default();
        catalog.insert(key, service);
        catalog
    }

    fn names_after(catalogs: &[Catalog]) -> Names {
        let mut names = Names::new("shop".parse().unwrap(), "k8s".into(), None);
        for catalog in catalogs {
            names.follow(catalog).unwrap();
        }
        names
    }

    fn listed(key: &str) -> Vec<String> {
        names_after(&[catalog(key, &[])]).by_name.into_keys().collect()
    }

    #[test]
    fn a_service_has_the_names_that_it_has_in_a_pod_of_the_namespace() {
        let full = ["api.bank", "api.bank.svc", "api.bank.svc.k8s", "api.bank.svc.k8s."];
        assert_eq!(listed("bank/api"), full);
        assert_eq!(listed("shop/api")[0], "api");
        assert_eq!(listed("bank/api@east"), ["api.bank.east.borough", "api.bank.east.borough."]);
        assert!(listed("shop/*").is_empty());
    }

    #[test]
    fn a_service_that_has_gone_keeps_its_name_and_its_address() {
        let hosts = names_after(&[catalog("shop/old", &[]), catalog("shop/new", &[])]).as_hosts();
        assert!(hosts.contains("127.128.0.1 old\n"), "{hosts}");
        assert!(hosts.contains("127.128.0.2 new\n"), "{hosts}");
    }

    #[test]
    fn each_pod_of_a_headless_service_has_an_address_of_its_own() {
        let names = names_after(&[catalog("shop/db", &["db-0", "db-1"])]);
        assert!(names.as_hosts().starts_with("127.128.0.1 db\n127.128.0.2 db\n"));
        let second = Destination::Pod { service: "shop/db".into(), host: "db-1".into(), port: 9 };
        assert_eq!(names.by_address("127.128.0.2:9".parse().unwrap()), Some(second.clone()));
        assert_eq!(names.by_name("DB-1.db", 9), Some(second));
    }

    #[test]
    fn a_host_name_cannot_add_a_name_or_a_line() {
        let hosts = names_after(&[catalog("bank/db", &["x example.test\n", "a.b"])]).as_hosts();
        assert!(hosts.lines().all(|line| line.starts_with("127.128.0.1 db.bank")), "{hosts}");
    }
}
