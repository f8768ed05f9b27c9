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

use borough_api::{
    catalog::Service,
    routes::RouteTable,
    v1::{Endpoint, LocalPod},
};
use parking_lot::{Mutex, MutexGuard};

use super::{
    host::Host,
    load::Ejection,
    settings::{Rules, Settings},
    tier::{self, Preference, Tier},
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
    /// Whether `endpoints` has hosts of a fallback. A request can read this without the lock.
    has_fallback: AtomicBool,
    endpoints: Mutex<EndpointSet>,
}

/// What one call has against a host. The default is nothing.
#[derive(Default)]
pub(crate) struct Rank {
    pub(crate) was_tried: bool,
    /// It would cost a connection that the caller would rather not make, or not keep.
    pub(crate) is_unwanted: bool,
    /// Near hosts keep failing, so the call looks among the farthest first.
    pub(crate) prefers_far: bool,
}

/// The host with the lowest standing is chosen, and the fields count in their order. So a retry leaves
/// its zone to reach another endpoint, but does not leave for the fallback.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Standing {
    is_ejected: bool,
    is_fallback: bool,
    was_tried: bool,
    distance: u8,
    is_unwanted: bool,
}

/// The hosts of the last view, by their fallback and their pod. A peer could reuse the UID of a local pod.
type KnownHosts = HashMap<(Option<Arc<Destination>>, String), Arc<Host>>;

#[derive(Default)]
struct EndpointSet {
    /// The view that the rest was made from.
    view: Weak<View>,
    service: Option<Arc<Service>>,
    /// The peer's Service, if this pod may use it.
    fallback: Option<Arc<Service>>,
    /// The pod's own, from which the tiers were worked out.
    node: String,
    zone: String,
    /// In the order of their tiers.
    hosts: Vec<Arc<Host>>,
    /// How many of them are in the first tier that has any.
    nearest: usize,
    settings: Settings,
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
                has_fallback: false.into(),
                endpoints: Mutex::default(),
            })
        };
        let mut by_destination = self.by_destination.lock();
        let balancer = by_destination.entry(destination.clone()).or_insert_with_key(new);
        balancer.was_used.store(true, Relaxed);
        balancer.clone()
    }

    /// Those that the app has dialled lately.
    pub(crate) fn destinations(&self) -> Vec<Destination> {
        self.by_destination.lock().keys().cloned().collect()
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

    /// As of the last look at the endpoints.
    pub(crate) fn has_fallback(&self) -> bool {
        self.has_fallback.load(Relaxed)
    }

    pub(crate) fn has_host(&self, host: &Arc<Host>) -> bool {
        host.is_among(&self.endpoints().hosts)
    }

    /// Whether a healthy host of a higher tier could take the calls of this one.
    pub(crate) fn has_spare_for(&self, host: &Host) -> bool {
        let endpoints = self.endpoints();
        let mut farther =
            endpoints.hosts.iter().rev().take_while(|other| other.tier() > host.tier());
        farther.any(|other| other.is_healthy())
    }

    /// The plane's absence, while the endpoints may be outdated because of it.
    pub(crate) fn outage(&self) -> Option<Arc<Outage>> {
        self.endpoints().outage.clone()
    }

    /// Why [`choose`](Self::choose) has nothing to offer.
    pub(crate) fn why_empty(&self) -> &'static str {
        match self.endpoints().outage {
            Some(_) => "the plane is away, and no endpoint that is known can be used without it",
            None => NO_ENDPOINT_MESSAGE,
        }
    }

    /// Chooses among the hosts with the lowest [`Standing`]. One that `rank` gives `None` for is never chosen.
    pub(crate) fn choose(&self, rank: impl Fn(&Arc<Host>) -> Option<Rank>) -> Option<Arc<Host>> {
        let endpoints = self.endpoints();
        if let Some(outage) = &endpoints.outage
            && outage.elapsed() < HURRY_LIMIT
        {
            outage.hurry();
        }
        let allows_plaintext =
            endpoints.outage.as_ref().is_none_or(|outage| outage.elapsed() < PLAINTEXT_GRACE);
        let standing = |host: &Arc<Host>| {
            let rank = rank(host).filter(|_| host.is_meshed || allows_plaintext)?;
            Some(Standing::of(host, &rank, host.load().is_ejected()))
        };

        // Usually any two of the nearest hosts will do, and then a request's cost does not grow with
        // their number.
        let is_as_good_as_any =
            |host: &&Arc<Host>| standing(host) == Some(Standing::of(host, &Rank::default(), false));
        if !endpoints.is_sticky()
            && let Some(pair) = random_pair(&endpoints.hosts[..endpoints.nearest])
            && pair.iter().all(is_as_good_as_any)
        {
            return Some(better_of(pair).clone());
        }

        // Each host is judged once, since another worker may eject it at any moment.
        let mut best = None;
        let mut candidates = Vec::new();
        for host in &endpoints.hosts {
            let Some(own) = standing(host) else { continue };
            if best.is_none_or(|best| own < best) {
                best = Some(own);
                candidates.clear();
            }
            if best == Some(own) {
                candidates.push(host.clone());
            }
        }
        if endpoints.is_sticky() {
            let hasher = BuildHasherDefault::<DefaultHasher>::default();
            let affinity =
                |host: &Arc<Host>| hasher.hash_one((self.pod_ip, &host.endpoint().pod_uid));
            return candidates.into_iter().min_by_key(affinity);
        }
        random_pair(&candidates).map(better_of).cloned()
    }

    /// The set as of the current view. That is loaded under the lock, so no worker can bring back an older one.
    fn endpoints(&self) -> MutexGuard<'_, EndpointSet> {
        let mut endpoints = self.endpoints.lock();
        if let Some(view) = &*self.view.load()
            && endpoints.view.as_ptr() != Arc::as_ptr(view)
        {
            endpoints.follow(view, &self.destination);
            let has_fallback = endpoints.hosts.last().is_some_and(|host| host.fallback.is_some());
            self.has_fallback.store(has_fallback, Relaxed);
        }
        endpoints
    }
}

impl Standing {
    fn of(host: &Host, rank: &Rank, is_ejected: bool) -> Self {
        let Tier(tier) = host.tier();
        Self {
            is_ejected,
            is_fallback: host.fallback.is_some(),
            was_tried: rank.was_tried,
            distance: if rank.prefers_far { u8::MAX - tier } else { tier },
            is_unwanted: rank.is_unwanted,
        }
    }
}

impl EndpointSet {
    fn is_sticky(&self) -> bool {
        self.service.as_ref().is_some_and(|service| service.spec.sticky)
    }

    fn follow(&mut self, view: &Arc<View>, destination: &Destination) {
        self.view = Arc::downgrade(view);
        self.outage.clone_from(&view.outage);
        let service = view.catalog.get(destination.service());
        let fallback = view.fallback_of(destination);
        let of_peer = fallback.as_ref().map(|(_, service)| *service);
        if self.service.as_ref().map(Arc::as_ptr) != service.map(Arc::as_ptr)
            || self.fallback.as_ref().map(Arc::as_ptr) != of_peer.map(Arc::as_ptr)
            || self.node != view.pod.node
            || self.zone != view.pod.zone
        {
            self.service = service.cloned();
            self.fallback = of_peer.cloned();
            self.node.clone_from(&view.pod.node);
            self.zone.clone_from(&view.pod.zone);
            self.update(destination, fallback.map(|(destination, _)| destination), &view.pod);
        }
        // A call of one pod stays with that pod, whatever its Service's routes say.
        let Destination::Service { service, port } = destination else { return };
        self.settings.is_balanced = !self.is_sticky();
        let table = view.routes_at(service, *port).map(|table| view.as_caller().confine(table));
        self.settings.routes =
            table.map(|table| RouteTable::reuse_or_new(&self.settings.routes, &table));
    }

    /// A host that stays keeps its load record and its connections.
    fn update(&mut self, destination: &Destination, fallback: Option<Destination>, pod: &LocalPod) {
        let with_key =
            |host: Arc<Host>| ((host.fallback.clone(), host.endpoint().pod_uid.clone()), host);
        let mut before: KnownHosts = self.hosts.drain(..).map(with_key).collect();
        if let Some(service) = &self.service {
            self.hosts = own_hosts(service, destination, pod, &mut before);
        }
        if let Some((service, fallback)) = self.fallback.as_ref().zip(fallback) {
            self.hosts.extend(fallback_hosts(service, &Arc::new(fallback), pod, &mut before));
        }
        for host in before.values() {
            host.mark_gone();
        }
        let first_tier = self.hosts.first().map(|host| host.tier());
        self.nearest = self.hosts.partition_point(|host| Some(host.tier()) == first_tier);

        let spec = self.service.as_ref().map(|service| &service.spec);
        self.settings.has_tiers = spec.is_some_and(|spec| spec.fallback.is_some())
            || self.hosts.iter().any(|host| host.endpoint().topology.is_some());
        let rules = spec.and_then(|spec| spec.rules.clone()).unwrap_or_default();
        for host in &self.hosts {
            host.load().ejection = Ejection::of(&rules);
        }
        if self.settings.rules.spec != rules {
            self.settings.rules = Arc::new(Rules::new(rules));
        }
    }
}

/// In the order of their tiers.
fn own_hosts(
    service: &Service,
    destination: &Destination,
    pod: &LocalPod,
    before: &mut KnownHosts,
) -> Vec<Arc<Host>> {
    // A call of one pod goes to that pod wherever it is.
    let is_for_pod = matches!(destination, Destination::Pod { .. });
    let endpoints = service.endpoints.values();
    let allowed =
        endpoints.filter(|endpoint| is_for_pod || tier::is_allowed(&service.spec, pod, endpoint));
    let endpoints = Vec::from_iter(
        allowed.filter_map(|endpoint| Some((endpoint, port_at(endpoint, service, destination)?))),
    );
    let preference = Preference::of(pod, &endpoints);
    let mut hosts = Vec::new();
    // Three passes take less code than a sort, and the proxy's memory is mostly its code.
    for tier in [Tier::PREFERRED, Tier::ZONE, Tier::CLUSTER] {
        for &(endpoint, port) in &endpoints {
            if preference.tier_of(endpoint) != tier {
                continue;
            }
            let is_meshed =
                !endpoint.spiffe_id.is_empty() && (service.spec.imported || opens(endpoint, port));
            let host = reuse_or_new(before, endpoint, port, is_meshed, None);
            host.set_tier(tier);
            hosts.push(host);
        }
    }
    hosts
}

/// An endpoint with no identity is left out, so a call never moves to plaintext.
fn fallback_hosts(
    service: &Service,
    fallback: &Arc<Destination>,
    pod: &LocalPod,
    before: &mut KnownHosts,
) -> Vec<Arc<Host>> {
    let mut hosts = Vec::new();
    for endpoint in service.endpoints.values() {
        if endpoint.spiffe_id.is_empty() || !tier::is_allowed(&service.spec, pod, endpoint) {
            continue;
        }
        let Some(port) = port_at(endpoint, service, fallback) else { continue };
        let host = reuse_or_new(before, endpoint, port, true, Some(fallback.clone()));
        host.set_tier(Tier::FALLBACK);
        hosts.push(host);
    }
    hosts
}

/// Takes the endpoint's host out of `before` if it is still the same server.
fn reuse_or_new(
    before: &mut KnownHosts,
    endpoint: &Endpoint,
    port: u16,
    is_meshed: bool,
    fallback: Option<Arc<Destination>>,
) -> Arc<Host> {
    let key = (fallback, endpoint.pod_uid.clone());
    let is_same = before.get(&key).is_some_and(|host| host.update(endpoint, port, is_meshed));
    let known = if is_same { before.remove(&key) } else { None };
    known.unwrap_or_else(|| Host::new(endpoint, port, is_meshed, key.0))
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
        view.catalog.insert("shop/api", service);
        view
    }

    fn balancer(view: View) -> Arc<Balancer> {
        let balancers = Balancers::new(SharedView::default(), [10, 0, 0, 1].into());
        balancers.view.store(Some(view.into()));
        balancers.of(&Destination::Service { service: "shop/api".into(), port: 80 })
    }

    fn chosen(balancer: &Balancer) -> String {
        balancer.choose(|_| Some(Rank::default())).unwrap().endpoint().pod_uid.clone()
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
    fn a_host_that_another_worker_ejects_during_the_choice_is_still_better_than_none() {
        let balancer = balancer(view(|service| {
            service.spec.sticky = true;
            service.endpoints.remove("plain");
        }));
        let hosts = balancer.endpoints().hosts.clone();
        let chosen = balancer.choose(|host| {
            if Arc::ptr_eq(host, &hosts[1]) {
                for host in &hosts {
                    host.load().eject();
                }
            }
            Some(Rank::default())
        });
        assert!(chosen.is_some());
    }

    #[test]
    fn workers_that_race_with_new_views_never_lose_a_host_that_stays() {
        let balancer = balancer(view(|_| ()));
        std::thread::scope(|scope| {
            for _ in 0..3 {
                scope.spawn(|| choices(&balancer));
            }
            for number in 0..50 {
                let grown = view(|service| {
                    let model = service.endpoints["a"].clone();
                    for uid in (0..=number).map(|number| format!("new-{number}")) {
                        let endpoint = Endpoint { pod_uid: uid.clone(), ..model.clone() };
                        service.endpoints.insert(uid, endpoint);
                    }
                });
                let before = balancer.endpoints().hosts.clone();
                balancer.view.store(Some(grown.into()));
                assert!(before.iter().all(|host| balancer.has_host(host) && !host.is_gone()));
            }
        });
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
        view.outage = Some(Arc::default());
        let balancer = balancer(view);
        for expected in [&["a", "b", "plain"][..], &["a", "b"]] {
            assert_eq!(choices(&balancer), expected);
            tokio::time::advance(PLAINTEXT_GRACE).await;
        }
    }
}
