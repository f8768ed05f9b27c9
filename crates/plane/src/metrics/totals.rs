//! One member's counts that only grow, by workload, for Prometheus. A rollout adds no series and resets none.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
    time::Duration,
};

use borough_api::{
    quota::Quota,
    v1::{Direction, Resource, RouteLabel},
};
use borough_cluster::model::Workload;

use super::{
    hashed::Hashed,
    key::Key,
    route_label,
    series::{Counters, HOUR},
};

/// Past this limit, a workload's calls are still counted, but under no peer and no Service.
pub(crate) const MAX_FLOWS_PER_NAMESPACE: usize = 1000;
/// The named routes of all of a member's flows.
pub(crate) const ROUTES_PER_NAMESPACE: Quota = Quota { shared: 500, max: 1000, reserved: 16 };
/// A flow or a route keeps the first statuses that it sees. A scrape shows the rest as one.
pub(crate) const MAX_STATUSES: usize = 16;
/// The flows of a workload with no pod stay for so long, so that their last counts are scraped and a
/// workload that is recreated keeps them.
const LINGER: Duration = Duration::from_secs(600);

#[derive(Default)]
pub(crate) struct Totals {
    flows: HashMap<Hashed<Flow>, Total>,
    named_routes: usize,
}

/// One workload's calls to or from one far end.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub(crate) struct Flow {
    pub(crate) workload: Workload,
    pub(crate) direction: Direction,
    pub(crate) far_end: Option<Resource>,
    /// `None` when no far end is known.
    pub(crate) is_mtls: Option<bool>,
    pub(crate) service: String,
}

#[derive(Default)]
pub(crate) struct FlowCounters {
    pub(crate) all: Counters,
    /// Those of its requests that have a rule or a gRPC method.
    pub(crate) routes: Vec<(Arc<RouteLabel>, Counters)>,
}

#[derive(Default)]
struct Total {
    all: Tally,
    routes: HashMap<Arc<RouteLabel>, Tally>,
    /// The far end, if that is a workload of the same member.
    far_workload: Option<Workload>,
}

#[derive(Default)]
struct Tally {
    counters: Counters,
    last_active: Duration,
}

impl Totals {
    /// Returns the flow, for [`Self::add_to`].
    pub(crate) fn add(
        &mut self,
        workload: &Workload,
        key: &Key,
        counters: &Counters,
        now: Duration,
    ) -> Hashed<Flow> {
        let flow = Hashed::new(Flow::new(workload, key));
        let flow = self.flows.get_key_value(&flow).map_or(flow.clone(), |(own, _)| own.clone());
        self.add_to(&flow, key, counters, now);
        flow
    }

    pub(crate) fn add_to(
        &mut self,
        flow: &Hashed<Flow>,
        key: &Key,
        counters: &Counters,
        now: Duration,
    ) {
        let has_room = self.flows.len() < MAX_FLOWS_PER_NAMESPACE || self.flows.contains_key(flow);
        let total = if has_room {
            let new = || Total { far_workload: key.peer.workload.clone(), ..Total::default() };
            self.flows.entry(flow.clone()).or_insert_with(new)
        } else {
            self.flows.entry(Hashed::new(Flow::clone(flow).into_overflow())).or_default()
        };
        total.all.add(counters, now);

        let Some(mut route) = key.route.clone() else { return };
        let is_new = !total.routes.contains_key(&route);
        if route.is_overflow
            || (is_new && !ROUTES_PER_NAMESPACE.admits(self.named_routes, total.routes.len()))
        {
            route = Arc::new(route_label::overflow(&RouteLabel::default()));
        } else if is_new {
            self.named_routes += 1;
        }
        total.routes.entry(route).or_default().add(counters, now);
    }

    /// Returns the counters of each flow. `open` gives the number of connections that are open now.
    pub(crate) fn read(
        &self,
        open: impl Iterator<Item = (Flow, u64)>,
    ) -> HashMap<Flow, FlowCounters> {
        let flows = self.flows.iter().map(|(flow, total)| {
            let routes =
                total.routes.iter().map(|(route, tally)| (route.clone(), tally.counters.clone()));
            (
                Flow::clone(flow),
                FlowCounters { all: total.all.counters.clone(), routes: routes.collect() },
            )
        });
        let mut by_flow: HashMap<_, _> = flows.collect();
        for (flow, count) in open {
            let is_known = by_flow.contains_key(&flow) || by_flow.len() < MAX_FLOWS_PER_NAMESPACE;
            let tcp = &mut by_flow
                .entry(if is_known { flow } else { flow.into_overflow() })
                .or_default()
                .all
                .tcp;
            tcp.open = tcp.open.saturating_add(count);
        }
        by_flow
    }

    /// Drops what has been idle for an hour, and sooner if the workload at either end is not among `live`.
    pub(crate) fn prune<'a>(&mut self, live: impl Iterator<Item = &'a Workload>, now: Duration) {
        let live: HashSet<_> = live.collect();
        self.flows.retain(|flow, total| {
            let has_pods = [&flow.workload]
                .into_iter()
                .chain(&total.far_workload)
                .all(|end| live.contains(end));
            total.routes.retain(|_, tally| now < tally.last_active + HOUR);
            now < total.all.last_active + if has_pods { HOUR } else { LINGER }
        });
        let routes = self.flows.values().flat_map(|total| total.routes.keys());
        self.named_routes = routes.filter(|route| !route.is_overflow).count();
    }
}

impl Tally {
    fn add(&mut self, more: &Counters, now: Duration) {
        let listed = &self.counters.statuses;
        let room = MAX_STATUSES.saturating_sub(listed.len());
        let new = more.statuses.keys().filter(|status| !listed.contains_key(status));
        let unlisted = Vec::from_iter(new.skip(room));
        self.counters.add(more);
        for status in unlisted {
            self.counters.statuses.remove(status);
        }
        self.last_active = now;
    }
}

impl Flow {
    pub(crate) fn new(workload: &Workload, key: &Key) -> Self {
        let flow = Self {
            workload: workload.clone(),
            direction: key.direction,
            far_end: key.peer.workload_resource(),
            is_mtls: (key.peer.namespace.is_some() || key.peer.plaintext.is_some())
                .then(|| key.peer.identity.is_some()),
            service: if route_label::is_service(&key.service) {
                key.service.clone()
            } else {
                String::new()
            },
        };
        // The other hosts have one flow, whichever limit has taken their names.
        if key.is_outside() && !key.has_named_host() { flow.into_overflow() } else { flow }
    }

    fn into_overflow(self) -> Self {
        Self { far_end: None, is_mtls: None, service: String::new(), ..self }
    }
}
