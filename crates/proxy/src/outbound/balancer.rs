//! The endpoints of one route, and the choice among them.

use std::{
    collections::HashMap,
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher},
    net::IpAddr,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use borough_api::{catalog::Service, v1::Endpoint};
use parking_lot::{Mutex, MutexGuard};

use super::{Destination, is_named, load::Load, opens, rules::Rules};
use crate::View;

/// Nothing proves who answers in plaintext, and a pod's address soon passes to another. So such an
/// endpoint is dialled for only this long after the plane was lost.
const PLAINTEXT_GRACE: Duration = Duration::from_secs(30);
/// What is known of a route is kept for at least this long after its last use.
const MEMORY: Duration = Duration::from_secs(120);

#[derive(Default)]
pub(crate) struct Balancers(Mutex<HashMap<Destination, Arc<Balancer>>>);

pub(super) struct Balancer {
    pub(super) route: Destination,
    was_used: AtomicBool,
    roster: Mutex<Roster>,
}

#[derive(Default)]
pub(super) struct Roster {
    service: Option<Arc<Service>>,
    targets: Vec<Arc<Target>>,
    pub(super) rules: Option<Arc<Rules>>,
    is_current: bool,
}

/// One port of one endpoint.
pub(crate) struct Target {
    pub(super) endpoint: Endpoint,
    pub(super) port: u16,
    /// False for a pod with no proxy, and for a port that its proxy does not open.
    pub(super) is_meshed: bool,
    load: Mutex<Load>,
    is_gone: AtomicBool,
}

impl Balancers {
    pub(super) fn of(&self, route: &Destination) -> Arc<Balancer> {
        let new = |route: &Destination| {
            Arc::new(Balancer {
                route: route.clone(),
                was_used: true.into(),
                roster: Mutex::default(),
            })
        };
        let balancer = self.0.lock().entry(route.clone()).or_insert_with_key(new).clone();
        balancer.was_used.store(true, Relaxed);
        balancer
    }

    pub(crate) async fn keep_tidy(&self) -> ! {
        loop {
            tokio::time::sleep(MEMORY).await;
            self.0.lock().retain(|_, balancer| {
                balancer.was_used.swap(false, Relaxed) || Arc::strong_count(balancer) > 1
            });
        }
    }
}

impl Balancer {
    pub(super) fn service(&self) -> &str {
        match &self.route {
            Destination::Service { service, .. } | Destination::Pod { service, .. } => service,
            Destination::Outside(_) => "",
        }
    }

    /// As of `view`. An endpoint that stays keeps its record.
    pub(super) fn roster(&self, view: &View) -> MutexGuard<'_, Roster> {
        let (mut roster, service) = (self.roster.lock(), view.catalog.0.get(self.service()));
        roster.is_current =
            view.unconfirmed_since.is_none_or(|since| since.elapsed() < PLAINTEXT_GRACE);
        if roster.service.as_ref().map(Arc::as_ptr) == service.map(Arc::as_ptr) {
            return roster;
        }
        let mut before: HashMap<_, _> =
            roster.targets.drain(..).map(|it| (it.endpoint.pod_uid.clone(), it)).collect();
        for (service, endpoint) in service
            .iter()
            .flat_map(|service| service.endpoints.values().map(move |it| (service, it)))
        {
            let kept = before.get(&endpoint.pod_uid).is_some_and(|it| it.endpoint == *endpoint);
            let kept = kept.then(|| before.remove(&endpoint.pod_uid)).flatten();
            roster.targets.extend(kept.or_else(|| self.target(service, endpoint).map(Arc::new)));
        }
        before.values().for_each(|target| target.is_gone.store(true, Relaxed));
        let rules = service.and_then(|service| service.spec.rules.as_ref());
        if roster.rules.as_ref().map(|known| &known.spec) != rules {
            roster.rules = rules.cloned().map(Rules::new);
        }
        roster.service = service.cloned();
        roster
    }

    fn target(&self, service: &Service, endpoint: &Endpoint) -> Option<Target> {
        let port = match &self.route {
            Destination::Service { port, .. } if !service.spec.headless => {
                (*endpoint.target_ports.get(&(*port).into())?).try_into().ok()?
            }
            Destination::Service { port, .. } => *port,
            Destination::Pod { host, port, .. } if is_named(endpoint, host) => *port,
            Destination::Pod { .. } | Destination::Outside(_) => return None,
        };
        let is_meshed =
            !endpoint.spiffe_id.is_empty() && (service.spec.imported || opens(endpoint, port));
        Some(Target {
            endpoint: endpoint.clone(),
            port,
            is_meshed,
            load: Mutex::default(),
            is_gone: false.into(),
        })
    }
}

impl Roster {
    pub(super) fn is_sticky(&self) -> bool {
        self.service.as_ref().is_some_and(|service| service.spec.sticky)
    }

    /// Of those that are not set aside, if any, and with the least `reluctance`, where `None` is never:
    /// the better of two, or for a sticky Service one that depends only on the two pods.
    pub(super) fn choose(
        &self,
        caller: IpAddr,
        reluctance: impl Fn(&Arc<Target>) -> Option<u8>,
    ) -> Option<Arc<Target>> {
        let usable = self.targets.iter().filter(|target| self.is_current || target.is_meshed);
        let mut ranked: Vec<_> =
            usable.filter_map(|it| Some(((it.load().is_aside(), reluctance(it)?), it))).collect();
        let best = ranked.iter().map(|(rank, _)| *rank).min()?;
        ranked.retain(|(rank, _)| *rank == best);
        if self.is_sticky() {
            let hasher = BuildHasherDefault::<DefaultHasher>::default();
            return ranked
                .into_iter()
                .map(|(_, it)| it)
                .min_by_key(|it| hasher.hash_one((caller, &it.endpoint.pod_uid)))
                .cloned();
        }
        let (_, first) = ranked.swap_remove(fastrand::usize(..ranked.len()));
        let second = fastrand::choice(ranked).map_or(first, |(_, second)| second);
        let load = *first.load();
        Some(
            if fastrand::f64() < load.chance_against(&second.load()) { first } else { second }
                .clone(),
        )
    }
}

impl Target {
    pub(crate) fn load(&self) -> MutexGuard<'_, Load> {
        self.load.lock()
    }

    /// Whether it has left its Service.
    pub(crate) fn is_gone(&self) -> bool {
        self.is_gone.load(Relaxed)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use tokio::time::Instant;

    use super::*;

    /// `a` and `b` are meshed, `plain` is not, and `other` lacks the port.
    fn view(sticky: bool) -> View {
        let mut service = Service::default();
        service.spec.sticky = sticky;
        for (uid, spiffe_id, port) in
            [("a", "id", 80), ("b", "id", 80), ("plain", "", 80), ("other", "id", 81)]
        {
            let (pod_uid, spiffe_id, target_ports) =
                (uid.into(), spiffe_id.into(), [(port, 8080)].into());
            service.endpoints.insert(
                uid.into(),
                Endpoint { pod_uid, spiffe_id, target_ports, ..Default::default() },
            );
        }
        let mut view = View::default();
        view.catalog.0.insert("shop/api".into(), service.into());
        view
    }

    fn balancer() -> Arc<Balancer> {
        Balancers::default().of(&Destination::Service { service: "shop/api".into(), port: 80 })
    }

    fn choices(balancer: &Balancer, view: &View) -> Vec<String> {
        let choose = |_| {
            balancer
                .roster(view)
                .choose([10, 0, 0, 1].into(), |_| Some(0))
                .unwrap()
                .endpoint
                .pod_uid
                .clone()
        };
        (0..200).map(choose).collect::<BTreeSet<_>>().into_iter().collect()
    }

    #[test]
    fn callers_spread_over_the_endpoints_with_the_port_unless_the_service_is_sticky() {
        assert_eq!(choices(&balancer(), &view(false)), ["a", "b", "plain"]);
        assert_eq!(choices(&balancer(), &view(true)).len(), 1);
    }

    #[test]
    fn an_endpoint_stays_aside_through_a_new_view_unless_all_are() {
        let balancer = balancer();
        for (index, expected) in
            [&["b", "plain"][..], &["plain"], &["a", "b", "plain"]].into_iter().enumerate()
        {
            let target = balancer.roster(&view(false)).targets[index].clone();
            (0..2).for_each(|_| target.load().dialled(false));
            assert_eq!(choices(&balancer, &view(false)), expected);
        }
    }

    #[tokio::test(start_paused = true)]
    async fn without_the_plane_only_endpoints_that_can_prove_who_they_are_stay_in_use() {
        let mut view = view(false);
        view.unconfirmed_since = Some(Instant::now());
        for expected in [&["a", "b", "plain"][..], &["a", "b"]] {
            assert_eq!(choices(&balancer(), &view), expected);
            tokio::time::advance(PLAINTEXT_GRACE).await;
        }
    }
}
