//! Tells the kubelet's probes from other plaintext. A header would prove nothing, and the node's
//! address alone too little, as NodePort traffic comes from there too. So a probe needs that address
//! and a request that the pod declares.

use std::{
    collections::VecDeque,
    fs,
    net::{IpAddr, Ipv4Addr},
};

use borough_api::v1::{PodPolicy, Probe};
use borough_config::policy::{Traffic, normal_path};
use http::{Uri, uri::Scheme};

const MAX_REDIRECTS: usize = 32;

#[derive(Default)]
pub(super) struct Kubelet {
    pod_ip: Option<IpAddr>,
    gateways: Vec<IpAddr>,
    node: Vec<IpAddr>,
    /// On some networks the kubelet calls from none of those addresses. So the first caller of the
    /// proxy's own probe counts as the kubelet, until a gateway or the node calls that probe.
    first_prober: Option<IpAddr>,
    probes: Vec<Probe>,
    redirects: VecDeque<Probe>,
}

impl Kubelet {
    pub(super) fn new(pod_ip: IpAddr, owns_network: bool) -> Self {
        let routes = owns_network.then(|| fs::read_to_string("/proc/net/route").ok()).flatten();
        Self {
            pod_ip: Some(pod_ip),
            gateways: gateways(&routes.unwrap_or_default()),
            ..Self::default()
        }
    }

    pub(super) fn update(&mut self, policy: &PodPolicy) {
        self.node =
            policy.node_addresses.iter().filter_map(|address| address.parse().ok()).collect();
        self.probes.clone_from(&policy.probes);
    }

    pub(super) fn note_prober(&mut self, address: IpAddr) {
        if self.first_prober.is_none() || self.is_of_node(address) {
            self.first_prober = Some(address);
        }
    }

    pub(super) fn is_at(&self, address: IpAddr) -> bool {
        self.is_of_node(address) || self.first_prober == Some(address)
    }

    pub(super) fn sends_requests_to(&self, port: u16) -> bool {
        self.probes.iter().chain(&self.redirects).any(|probe| probe.port == u32::from(port))
    }

    pub(super) fn sends(&self, port: u16, traffic: Traffic<'_>) -> bool {
        self.probes.iter().chain(&self.redirects).filter(|probe| probe.port == u32::from(port)).any(
            |probe| match traffic {
                Traffic::Any => probe.method.is_empty(),
                Traffic::Request { method, target } => {
                    probe.method == method && is_same_path(&probe.path, target)
                }
            },
        )
    }

    /// The kubelet follows a redirect only to the same host, but at any port.
    pub(super) fn note_redirect(&mut self, port: u16, request: Traffic<'_>, location: &str) {
        let Traffic::Request { target, .. } = request else { return };
        let get = |port: u16, path| Probe { port: port.into(), method: "GET".into(), path };
        let next = match location.parse::<Uri>().ok().filter(|uri| uri.scheme().is_some()) {
            Some(uri)
                if uri.host().and_then(|host| host.trim_matches(['[', ']']).parse().ok())
                    != self.pod_ip =>
            {
                return;
            }
            Some(uri) if uri.scheme() == Some(&Scheme::HTTPS) => {
                Probe { port: uri.port_u16().unwrap_or(443).into(), ..Probe::default() }
            }
            Some(uri) => get(uri.port_u16().unwrap_or(80), uri.path().to_owned()),
            None if location.starts_with("//") => return,
            None => get(port, resolve(without_query(target), without_query(location))),
        };
        if self.sends(port, request) && !self.redirects.contains(&next) {
            self.redirects.push_front(next);
            self.redirects.truncate(MAX_REDIRECTS);
        }
    }

    fn is_of_node(&self, address: IpAddr) -> bool {
        self.node.contains(&address) || self.gateways.contains(&address)
    }
}

fn resolve(base: &str, reference: &str) -> String {
    let folder =
        if reference.starts_with('/') { "" } else { base.rsplit_once('/').unwrap_or_default().0 };
    let mut segments = Vec::new();
    for segment in
        folder.split('/').skip(1).chain(reference.strip_prefix('/').unwrap_or(reference).split('/'))
    {
        match segment {
            "." => {}
            ".." => drop(segments.pop()),
            name => segments.push(name),
        }
    }
    format!("/{}", segments.join("/"))
}

fn is_same_path(declared: &str, sent: &str) -> bool {
    without_query(declared) == without_query(sent)
        || normal_path(declared).is_some_and(|path| Some(path) == normal_path(sent))
}

fn without_query(target: &str) -> &str {
    target.split('?').next().unwrap_or_default()
}

/// The gateways of the default routes in `/proc/net/route`.
fn gateways(routes: &str) -> Vec<IpAddr> {
    let gateways = routes.lines().filter_map(|line| {
        match line.split_whitespace().take(3).collect::<Vec<_>>()[..] {
            [_, "00000000", gateway] => {
                Some(Ipv4Addr::from(u32::from_str_radix(gateway, 16).ok()?.to_ne_bytes()).into())
            }
            _ => None,
        }
    });
    gateways.collect()
}

/// Uses `text` both as a table of routes and as a redirect's location. No redirect may let a method
/// other than GET through.
#[cfg(feature = "fuzz")]
pub(crate) fn fuzz(text: &str) {
    let probes = vec![Probe { port: 80, method: "GET".into(), path: "/a/b".into() }];
    let pod_ip = Some([10, 0, 0, 1].into());
    let mut kubelet = Kubelet { pod_ip, gateways: gateways(text), probes, ..Kubelet::default() };
    kubelet.note_redirect(80, Traffic::Request { method: "GET", target: "/a/b" }, text);
    let is_open = |port| kubelet.sends(port, Traffic::Request { method: "POST", target: text });
    assert!(kubelet.redirects.len() <= 1 && !is_open(80));
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stranger_that_probes_first_is_believed_only_until_the_node_does() {
        let routes = "Iface\tDestination\tGateway\neth0\t00000000\t0100F40A\t0003\neth0\t0000F40A\t00000000\t0001\n";
        let mut kubelet = Kubelet { gateways: gateways(routes), ..Kubelet::default() };
        let [gateway, first, later] = [1, 2, 3].map(|host| IpAddr::from([10, 244, 0, host]));
        for (prober, expected) in [
            (first, [true, true, false]),
            (later, [true, true, false]),
            (gateway, [true, false, false]),
        ] {
            kubelet.note_prober(prober);
            assert_eq!([gateway, first, later].map(|address| kubelet.is_at(address)), expected);
        }
    }

    #[test]
    fn a_probe_leads_on_to_where_the_app_sends_it_and_another_request_does_not() {
        let get = |target| Traffic::Request { method: "GET", target };
        let mut kubelet = Kubelet {
            probes: vec![Probe { port: 80, method: "GET".into(), path: "/a/up?full".into() }],
            pod_ip: Some([10, 0, 0, 1].into()),
            ..Kubelet::default()
        };
        for (from, location) in [
            ("/a/up", "login?next=1"),
            ("/a/login", "http://10.0.0.1/b"),
            ("/b", "../c/"),
            ("/c/", "https://10.0.0.1:8443/"),
            ("/b", "https://sso.example/admin"),
            ("/other", "/admin"),
        ] {
            kubelet.note_redirect(80, get(from), location);
        }
        assert_eq!(
            ["/a/login?next=1", "/b", "/admin", "/a/up/x"]
                .map(|target| kubelet.sends(80, get(target))),
            [true, true, false, false]
        );
        assert!(!kubelet.sends(81, get("/b")) && !kubelet.sends(80, Traffic::Any));
        assert!(kubelet.sends(8443, Traffic::Any) && !kubelet.sends_requests_to(443));
    }
}
