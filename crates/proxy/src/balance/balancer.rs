//! The endpoints of one destination, and the choice among them.

use std::{
    collections::HashMap,
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher},
    net::IpAddr,
    sync::{
        Arc, Weak,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use borough_api::{catalog::Service, routes::RouteTable, v1::Endpoint};
use parking_lot::{Mutex, MutexGuard};
use tokio::time::Instant;

use super::{
    host::Host,
    load::Ejection,
    settings::{Rules, Settings},
};
use crate::view::{Destination, Outage, SharedView, View, is_named, opens};

pub(crate) const NO_ENDPOINT_MESSAGE: &str = "the Service has no ready endpoint";
/// Nothing proves who answers in plaintext, and a pod's address soon passes to another pod. So an
/// endpoint with no proxy is dialled for only this long after the plane was lost.
const PLAINTEXT_GRACE: Duration = Duration::from_secs(30);
/// For this long after the plane was lost, every call hurries the proxy's return to it. That covers a
/// restart. In a longer outage only the calls that find no endpoint do.
const HURRY_LIMIT: Duration = Duration::from_secs(300);
/// A balancer, with what it has learnt of its endpoints, is kept this long after its last use.
const IDLE_LIMIT: Duration = Duration::from_secs(120);

pub(crate) struct Balancers {
    view: SharedView,
    pod_ip: IpAddr,
    by_destination: Mutex<HashMap<Destination, Arc<Balancer>>>,
}

pub(crate) struct Balancer {
    pub(crate) destination: Destination,
    view: SharedView,
    /// Decides which endpoint of a sticky Service this pod keeps to.
    pod_ip: IpAddr,
    was_used: AtomicBool,
    /// Set once a request that took a route has had a response.
    has_served_http: AtomicBool,
    endpoints: Mutex<EndpointSet>,
}

#[derive(Default)]
struct EndpointSet {
    /// The view that the rest was made from.
    view: Weak<View>,
    service: Option<Arc<Service>>,
    hosts: Vec<Arc<Host>>,
    settings: Settings,
    /// When the plane was lost, if it is not back.
    unconfirmed_since: Option<Instant>,
    outage: Option<Arc<Outage>>,
}

impl Balancers {
    pub(crate) fn new(view: SharedView, pod_ip: IpAddr) -> Self {
        Self { view, pod_ip, by_destination: Mutex::default() }
    }

    pub(crate) fn of(&self, destination: &Destination) -> Arc<Balancer> {
        let new = |destination: &Destination| {
            Arc::new(Balancer {
                destination: destination.clone(),
                view: self.view.clone(),
                pod_ip: self.pod_ip,
                was_used: true.into(),
                has_served_http: false.into(),
                endpoints: Mutex::default(),
            })
        };
        let mut by_destination = self.by_destination.lock();
        let balancer = by_destination.entry(destination.clone()).or_insert_with_key(new);
        balancer.was_used.store(true, Relaxed);
        balancer.clone()
    }

    pub(crate) async fn keep_tidy(&self) -> ! {
        loop {
            tokio::time::sleep(IDLE_LIMIT).await;
            self.by_destination.lock().retain(|_, balancer| {
                balancer.was_used.swap(false, Relaxed) || Arc::strong_count(balancer) > 1
            });
        }
    }
}

impl Balancer {
    pub(crate) fn settings(&self) -> Settings {
        self.endpoints().settings.clone()
    }

    pub(crate) fn note_http(&self) {
        self.has_served_http.store(true, Relaxed);
    }

    pub(crate) fn has_served_http(&self) -> bool {
        self.has_served_http.load(Relaxed)
    }

    /// Whether a connection has to be dialled before its client speaks, as its server may speak first.
    pub(crate) fn may_speak_first(&self) -> bool {
        !self.has_served_http() && !self.endpoints().hosts.is_empty()
    }

    pub(crate) fn has_opaque_hosts(&self) -> bool {
        self.endpoints().hosts.iter().any(|host| host.is_opaque())
    }

    /// The plane's absence, while the endpoints may be outdated because of it.
    pub(crate) fn outage(&self) -> Option<Arc<Outage>> {
        self.endpoints().outage.clone()
    }

    /// Why [`choose`](Self::choose) has nothing to offer.
    pub(crate) fn why_empty(&self) -> &'static str {
        match self.endpoints().unconfirmed_since {
            Some(_) => "the plane is away, and no endpoint that is known can be used without it",
            None => NO_ENDPOINT_MESSAGE,
        }
    }

    /// Chooses among the hosts that are not ejected, if there are any, and among those the ones with
    /// the lowest `rank`. A host that `rank` gives `None` for is never chosen.
    pub(crate) fn choose(&self, rank: impl Fn(&Arc<Host>) -> Option<u8>) -> Option<Arc<Host>> {
        let endpoints = self.endpoints();
        if let Some(outage) = &endpoints.outage
            && endpoints.unconfirmed_since.is_some_and(|since| since.elapsed() < HURRY_LIMIT)
        {
            outage.hurry();
        }
        let allows_plaintext =
            endpoints.unconfirmed_since.is_none_or(|since| since.elapsed() < PLAINTEXT_GRACE);
        let standing = |host: &Arc<Host>| {
            let rank = rank(host).filter(|_| host.is_meshed || allows_plaintext)?;
            Some((host.load().is_ejected(), rank))
        };

        // Usually any two hosts will do, and then a request's cost does not grow with their number.
        if !endpoints.is_sticky()
            && let Some(pair) = random_pair(&endpoints.hosts)
            && pair.iter().all(|host| standing(host) == Some((false, 0)))
        {
            return Some(better_of(pair).clone());
        }

        let best = endpoints.hosts.iter().filter_map(standing).min()?;
        // An ejection can only end between the two passes, so some host still qualifies.
        let is_candidate = |host: &&Arc<Host>| standing(host).is_some_and(|own| own <= best);
        let candidates = Vec::from_iter(endpoints.hosts.iter().filter(is_candidate).cloned());
        if endpoints.is_sticky() {
            let hasher = BuildHasherDefault::<DefaultHasher>::default();
            let affinity =
                |host: &Arc<Host>| hasher.hash_one((self.pod_ip, &host.endpoint().pod_uid));
            return candidates.into_iter().min_by_key(affinity);
        }
        random_pair(&candidates).map(better_of).cloned()
    }

    /// The set as of the current view.
    fn endpoints(&self) -> MutexGuard<'_, EndpointSet> {
        let mut endpoints = self.endpoints.lock();
        if let Some(view) = &*self.view.load()
            && endpoints.view.as_ptr() != Arc::as_ptr(view)
        {
            endpoints.follow(view, &self.destination);
        }
        endpoints
    }
}

impl EndpointSet {
    fn is_sticky(&self) -> bool {
        self.service.as_ref().is_some_and(|service| service.spec.sticky)
    }

    fn follow(&mut self, view: &Arc<View>, destination: &Destination) {
        self.view = Arc::downgrade(view);
        self.unconfirmed_since = view.unconfirmed_since;
        self.outage.clone_from(&view.outage);
        let service = view.catalog.0.get(destination.service());
        if self.service.as_ref().map(Arc::as_ptr) != service.map(Arc::as_ptr) {
            self.update(service, destination);
        }
        // A call of one pod stays with that pod, whatever its Service's routes say.
        let Destination::Service { service, port } = destination else { return };
        self.settings.is_balanced = !self.is_sticky();
        let reuse_or_new = |spec| RouteTable::reuse_or_new(&self.settings.routes, spec);
        self.settings.routes = view.routes_at(service, *port).map(reuse_or_new);
    }

    /// A host that stays keeps its load record and its connections.
    fn update(&mut self, service: Option<&Arc<Service>>, destination: &Destination) {
        let by_pod = |host: Arc<Host>| (host.endpoint().pod_uid.clone(), host);
        let mut before: HashMap<String, Arc<Host>> = self.hosts.drain(..).map(by_pod).collect();
        if let Some(service) = service {
            for endpoint in service.endpoints.values() {
                let Some(port) = port_at(endpoint, service, destination) else { continue };
                let is_meshed = !endpoint.spiffe_id.is_empty()
                    && (service.spec.imported || opens(endpoint, port));
                let known = before.get(&endpoint.pod_uid);
                if known.is_some_and(|host| host.update(endpoint, port, is_meshed)) {
                    self.hosts.extend(before.remove(&endpoint.pod_uid));
                } else {
                    self.hosts.push(Host::new(endpoint, port, is_meshed));
                }
            }
        }
        for host in before.values() {
            host.mark_gone();
        }

        let rules = service.and_then(|service| service.spec.rules.clone()).unwrap_or_default();
        for host in &self.hosts {
            host.load().ejection = Ejection::of(&rules);
        }
        if self.settings.rules.spec != rules {
            self.settings.rules = Arc::new(Rules::new(rules));
        }
        self.service = service.cloned();
    }
}

/// The endpoint's own port for this destination, if the destination leads to it.
fn port_at(endpoint: &Endpoint, service: &Service, destination: &Destination) -> Option<u16> {
    match destination {
        Destination::Service { port, .. } if service.spec.headless => Some(*port),
        Destination::Service { port, .. } => {
            (*endpoint.target_ports.get(&(*port).into())?).try_into().ok()
        }
        Destination::Pod { host, port, .. } => is_named(endpoint, host).then_some(*port),
        Destination::Outside(_) => None,
    }
}

/// Two different hosts, or the only one twice.
fn random_pair(hosts: &[Arc<Host>]) -> Option<[&Arc<Host>; 2]> {
    match hosts {
        [] => None,
        [only] => Some([only, only]),
        _ => {
            let first = fastrand::usize(..hosts.len());
            let second = (first + fastrand::usize(1..hosts.len())) % hosts.len();
            Some([&hosts[first], &hosts[second]])
        }
    }
}

/// Picks one at random, with odds by their load and weight.
pub(crate) fn better_of([first, second]: [&Arc<Host>; 2]) -> &Arc<Host> {
    if Arc::ptr_eq(first, second) {
        return first;
    }
    let load = *first.load();
    let odds = load.odds_against(&second.load()) * first.weight() / second.weight();
    if fastrand::f64() * (odds + 1.0) < odds { first } else { second }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;
    use crate::view::View;

    /// `a` and `b` are meshed, `plain` is not, and `other` lacks the port.
    fn view(edit: impl FnOnce(&mut Service)) -> View {
        let mut service = Service::default();
        for (uid, spiffe_id, port) in
            [("a", "id", 80), ("b", "id", 80), ("plain", "", 80), ("other", "id", 81)]
        {
            let endpoint = Endpoint {
                pod_uid: uid.into(),
                spiffe_id: spiffe_id.into(),
                target_ports: [(port, 8080)].into(),
                ..Default::default()
            };
            service.endpoints.insert(uid.into(), endpoint);
        }
        edit(&mut service);
        let mut view = View::default();
        view.catalog.0.insert("shop/api".into(), service.into());
        view
    }

    fn balancer(view: View) -> Arc<Balancer> {
        let balancers = Balancers::new(SharedView::default(), [10, 0, 0, 1].into());
        balancers.view.store(Some(view.into()));
        balancers.of(&Destination::Service { service: "shop/api".into(), port: 80 })
    }

    fn chosen(balancer: &Balancer) -> String {
        balancer.choose(|_| Some(0)).unwrap().endpoint().pod_uid.clone()
    }

    fn choices(balancer: &Balancer) -> Vec<String> {
        (0..200).map(|_| chosen(balancer)).collect::<BTreeSet<_>>().into_iter().collect()
    }

    #[test]
    fn callers_spread_over_the_endpoints_that_have_the_port() {
        assert_eq!(choices(&balancer(view(|_| ()))), ["a", "b", "plain"]);
    }

    #[test]
    fn an_endpoint_gets_calls_by_its_weight() {
        fastrand::seed(1);
        let balancer = balancer(view(|service| {
            service.endpoints.remove("plain");
            service.endpoints.get_mut("a").unwrap().weight = 9;
        }));
        let to_heavy = (0..1000).filter(|_| chosen(&balancer) == "a").count();
        assert!((860..940).contains(&to_heavy), "{to_heavy}");
    }

    #[test]
    fn a_sticky_service_has_one_endpoint_for_a_caller() {
        assert_eq!(choices(&balancer(view(|service| service.spec.sticky = true))).len(), 1);
    }

    #[test]
    fn an_endpoint_stays_ejected_through_a_change_of_its_details_unless_all_are() {
        let balancer = balancer(view(|_| ()));
        let expected = [&["b", "plain"][..], &["plain"], &["a", "b", "plain"]];
        for (index, expected) in expected.into_iter().enumerate() {
            balancer.endpoints().hosts[index].load().eject();
            let renamed = view(|service| {
                for endpoint in service.endpoints.values_mut() {
                    endpoint.hostname = index.to_string();
                }
            });
            balancer.view.store(Some(renamed.into()));
            assert_eq!(choices(&balancer), expected);
        }
    }

    #[test]
    fn an_endpoint_with_a_new_identity_is_a_new_host() {
        let balancer = balancer(view(|_| ()));
        let before = balancer.endpoints().hosts.clone();
        let changed = view(|service| service.endpoints.get_mut("a").unwrap().spiffe_id.push('2'));
        balancer.view.store(Some(changed.into()));
        assert_eq!(balancer.endpoints().hosts.len(), 3);
        assert_eq!(Vec::from_iter(before.iter().map(|host| host.is_gone())), [true, false, false]);
    }

    #[tokio::test(start_paused = true)]
    async fn without_the_plane_only_endpoints_that_can_prove_who_they_are_stay_in_use() {
        let mut view = view(|_| ());
        view.unconfirmed_since = Some(Instant::now());
        let balancer = balancer(view);
        for expected in [&["a", "b", "plain"][..], &["a", "b"]] {
            assert_eq!(choices(&balancer), expected);
            tokio::time::advance(PLAINTEXT_GRACE).await;
        }
    }
}
