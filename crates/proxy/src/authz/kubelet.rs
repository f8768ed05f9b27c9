//! Tells the kubelet's probes from other plaintext, as far as that can be done. A header proves nothing,
//! and the node's address too little, as NodePort traffic comes from there too. So a probe needs that
//! address and a request that the pod declares, and `probe` sees that passing for one gains nothing.

use std::{
    collections::VecDeque,
    fs,
    net::{IpAddr, Ipv4Addr},
    sync::Arc,
};

use borough_api::{
    routes::Request,
    v1::{self, PodPolicy},
};
use http::{Uri, uri::Scheme};

use super::probe::{Kind, Probe, split_query, without_fragment};

const MAX_REDIRECTS: usize = 32;

#[derive(Default)]
pub(super) struct Kubelet {
    pod_ip: Option<IpAddr>,
    gateways: Vec<IpAddr>,
    node: Vec<IpAddr>,
    /// On some networks the kubelet calls from none of those addresses. So the first caller of the
    /// proxy's own probe counts as the kubelet, until a gateway or the node calls that probe.
    first_prober: Option<IpAddr>,
    /// The messages that `probes` were made from.
    declared: Vec<v1::Probe>,
    probes: Vec<Arc<Probe>>,
    redirects: VecDeque<Arc<Probe>>,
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
        if self.declared != policy.probes {
            self.declared.clone_from(&policy.probes);
            self.probes = policy.probes.iter().filter_map(Probe::of).map(Arc::new).collect();
        }
    }

    pub(super) fn note_prober(&mut self, address: IpAddr) {
        if self.first_prober.is_none() || self.is_of_node(address) {
            self.first_prober = Some(address);
        }
    }

    pub(super) fn is_at(&self, address: IpAddr) -> bool {
        self.is_of_node(address) || self.first_prober == Some(address)
    }

    /// Whether it sends some request to this port, over TLS or else in the clear.
    pub(super) fn sends_to(&self, port: u16, over_tls: bool) -> bool {
        self.at(port).any(|probe| (probe.kind == Kind::Https) == over_tls)
    }

    /// Uses up the turn of one of the port's HTTPS probes. False if none is due.
    pub(super) fn take_https_turn(&self, port: u16) -> bool {
        self.at(port).any(|probe| probe.kind == Kind::Https && probe.take_turn())
    }

    /// The probe that `request` looks like, and whether it was due. Several may look alike.
    pub(super) fn find(
        &self,
        port: u16,
        kind: Kind,
        request: &impl Request,
    ) -> Option<(Arc<Probe>, bool)> {
        let matching =
            || self.at(port).filter(|probe| probe.kind == kind && probe.matches(request));
        let best_fit = matching().map(|probe| probe.fit(request)).max()?;
        let alike = || matching().filter(|probe| probe.fit(request) == best_fit);
        if let Some(due) = alike().find(|probe| probe.take_turn()) {
            return Some((due.clone(), true));
        }
        // The answer of a probe with a longer period could be too old for the others.
        Some((alike().min_by_key(|probe| probe.period())?.clone(), false))
    }

    /// The kubelet follows a redirect only to the same host, but at any port. `target` is that of the
    /// request which was redirected.
    pub(super) fn note_redirect(&mut self, probe: &Probe, target: &str, location: &str) {
        let location = without_fragment(location);
        let next = match location.parse::<Uri>().ok().filter(|uri| uri.scheme().is_some()) {
            Some(uri) => {
                let host = uri.host().and_then(|host| host.trim_matches(['[', ']']).parse().ok());
                if host != self.pod_ip {
                    return;
                }
                let is_https = uri.scheme() == Some(&Scheme::HTTPS);
                let (kind, usual_port) =
                    if is_https { (Kind::Https, 443) } else { (Kind::Http, 80) };
                let target = format!("{}?{}", uri.path(), uri.query().unwrap_or_default());
                probe.redirected(kind, uri.port_u16().unwrap_or(usual_port), target, false)
            }
            None if location.starts_with("//") => return,
            None => {
                let (path, query) = split_query(location);
                let target = format!("{}?{query}", resolve(split_query(target).0, path));
                probe.redirected(probe.kind, probe.port, target, true)
            }
        };
        if !self.redirects.iter().any(|known| known.is_same_request(&next)) {
            self.redirects.push_front(Arc::new(next));
            self.redirects.truncate(MAX_REDIRECTS);
        }
    }

    fn at(&self, port: u16) -> impl Iterator<Item = &Arc<Probe>> {
        self.probes.iter().chain(&self.redirects).filter(move |probe| probe.port == port)
    }

    fn is_of_node(&self, address: IpAddr) -> bool {
        self.node.contains(&address) || self.gateways.contains(&address)
    }
}

fn resolve(base: &str, reference: &str) -> String {
    if reference.is_empty() {
        return base.to_owned();
    }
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

/// A request with the kubelet's `User-Agent`.
#[cfg(any(test, feature = "fuzz"))]
struct Sent<'a> {
    method: &'a str,
    target: &'a str,
}

#[cfg(any(test, feature = "fuzz"))]
impl Request for Sent<'_> {
    fn method(&self) -> &str {
        self.method
    }

    fn target(&self) -> &[u8] {
        self.target.as_bytes()
    }

    fn header(&self, name: &str) -> Option<std::borrow::Cow<'_, [u8]>> {
        (name == "user-agent").then(|| b"kube-probe/1.34".as_slice().into())
    }
}

/// That of the pod 10.0.0.1, which has one probe at port 80.
#[cfg(any(test, feature = "fuzz"))]
fn probing(path: &str) -> Kubelet {
    let probe = v1::Probe { port: 80, method: "GET".into(), path: path.into(), details: None };
    let mut kubelet = Kubelet::new([10, 0, 0, 1].into(), false);
    kubelet.update(&PodPolicy { probes: vec![probe], ..PodPolicy::default() });
    kubelet
}

/// Uses `text` both as a table of routes and as a redirect's location. No redirect may let a method
/// other than GET through.
#[cfg(feature = "fuzz")]
pub(crate) fn fuzz(text: &str) {
    let mut kubelet = Kubelet { gateways: gateways(text), ..probing("/a/b") };
    kubelet.note_redirect(&kubelet.probes[0].clone(), "/a/b", text);
    let found = kubelet.find(80, Kind::Http, &Sent { method: "POST", target: text });
    assert!(kubelet.redirects.len() <= 1 && found.is_none());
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
    fn a_probe_leads_on_to_where_the_app_sends_it_within_the_pod() {
        let find = |kubelet: &Kubelet, port, kind, target| {
            kubelet.find(port, kind, &Sent { method: "GET", target }).map(|(probe, _)| probe)
        };
        let mut kubelet = probing("/a/up?full");
        for (from, location) in [
            ("/a/up?full", "login?next=1#top"),
            ("/a/login?next=1", "http://10.0.0.1/b"),
            ("/b", "../c/"),
            ("/c/", "https://10.0.0.1:8443/"),
            ("/b", "https://sso.example/admin"),
        ] {
            let probe = find(&kubelet, 80, Kind::Http, from).unwrap();
            kubelet.note_redirect(&probe, from, location);
        }
        for other in ["/a/login?next=2", "/admin", "/a/up/x", "/"] {
            assert!(find(&kubelet, 80, Kind::Http, other).is_none(), "{other}");
        }
        assert!(find(&kubelet, 8443, Kind::Https, "/").is_some());
        assert!(find(&kubelet, 8443, Kind::Https, "/admin").is_none());
        assert!(!kubelet.sends_to(443, true) && !kubelet.sends_to(8443, false));
    }
}
