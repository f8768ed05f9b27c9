//! The requests of one series since the last harvest, by route and by status.
//!
//! A route is found by the addresses of its names, and counts keep their memory from one harvest to the
//! next. So a request of a busy route allocates nothing and hashes nothing.

use std::{
    collections::{BTreeMap, btree_map::Entry},
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use borough_api::{
    latency,
    quota::Quota,
    statuses::{self, Status},
    v1::{RouteLabel, RouteName, SeriesDelta},
};

/// For the routes of all series of one direction together.
pub(super) const ROUTES: Quota = Quota { shared: 1024, max: 2048, reserved: 16 };
/// How many parent Services the overflow of one series keeps apart.
const MAX_OVERFLOW_PARENTS: usize = 8;
/// A tally that has grown past this gives the rest of its memory back at the harvest.
const KEPT_CAPACITY: usize = 64;

pub(super) struct Route {
    pub(super) rule: Option<Arc<RouteName>>,
    pub(super) method: Option<Arc<str>>,
    /// Its method would have had a name, but there was no room for that.
    pub(super) lacks_room: bool,
}

pub(super) struct Outcome {
    pub(super) verdict: Verdict,
    pub(super) status: Status,
    pub(super) latency: Option<Duration>,
}

pub(super) enum Verdict {
    Success,
    Failure,
    Refused,
}

#[derive(Default)]
pub(super) struct Requests {
    unrouted: Counts,
    /// Each holds its route's `Arc`s, so no other route can get the same addresses.
    routes: BTreeMap<[usize; 2], (Route, Counts)>,
    /// By the parent Service, which `stat --to` needs. That is empty for a request with no rule.
    overflow: Vec<(String, Counts)>,
}

#[derive(Default)]
struct Counts {
    successes: u64,
    failures: u64,
    refused: u64,
    latency: Tally<u32>,
    latency_micros: u64,
    statuses: Tally<Status>,
}

/// Counts in the order of their keys. Unlike a `BTreeMap`, it keeps its memory when it is emptied.
struct Tally<K>(Vec<(K, u64)>);

impl Requests {
    /// `all_routes` is the number of routes in all the series that share [`ROUTES`].
    pub(super) fn count(&mut self, route: Route, outcome: Outcome, all_routes: &AtomicUsize) {
        if route.lacks_room {
            return self.overflow_of(&route).add(outcome);
        }
        if route.rule.is_none() && route.method.is_none() {
            return self.unrouted.add(outcome);
        }
        let held = self.routes.len();
        let add_one = |all| ROUTES.admits(all, held).then_some(all + 1);
        match self.routes.entry(route.addresses()) {
            Entry::Occupied(entry) => entry.into_mut().1.add(outcome),
            Entry::Vacant(entry) if all_routes.fetch_update(Relaxed, Relaxed, add_one).is_ok() => {
                entry.insert((route, Counts::default())).1.add(outcome);
            }
            Entry::Vacant(_) => self.overflow_of(&route).add(outcome),
        }
    }

    pub(super) fn take_unrouted(&mut self) -> SeriesDelta {
        self.unrouted.take()
    }

    /// A delta for each route that had a request. The others are forgotten.
    pub(super) fn take_routed(&mut self, all_routes: &AtomicUsize) -> Vec<SeriesDelta> {
        let idle = self.routes.extract_if(.., |_, (_, counts)| counts.is_empty()).count();
        all_routes.fetch_sub(idle, Relaxed);
        self.overflow.retain(|(_, counts)| !counts.is_empty());

        let named = self.routes.values_mut().map(|(route, counts)| (route.label(), counts));
        let overflow = self.overflow.iter_mut().map(|(parent, counts)| {
            let rule = RouteName { service: parent.clone(), ..RouteName::default() };
            let rule = (!parent.is_empty()).then_some(rule);
            (RouteLabel { rule, grpc_method: String::new(), is_overflow: true }, counts)
        });
        let deltas = named.chain(overflow);
        deltas.map(|(label, counts)| SeriesDelta { route: Some(label), ..counts.take() }).collect()
    }

    pub(super) fn route_count(&self) -> usize {
        self.routes.len()
    }

    fn overflow_of(&mut self, route: &Route) -> &mut Counts {
        let position = |parent: &str| self.overflow.iter().position(|(known, _)| known == parent);
        let mut parent = route.rule.as_ref().map_or("", |rule| &rule.service);
        if self.overflow.len() >= MAX_OVERFLOW_PARENTS && position(parent).is_none() {
            parent = "";
        }
        let index = position(parent).unwrap_or(self.overflow.len());
        if index == self.overflow.len() {
            self.overflow.push((parent.to_owned(), Counts::default()));
        }
        &mut self.overflow[index].1
    }
}

impl Route {
    fn addresses(&self) -> [usize; 2] {
        [
            self.rule.as_ref().map_or(0, |rule| Arc::as_ptr(rule).addr()),
            self.method.as_ref().map_or(0, |method| method.as_ptr().addr()),
        ]
    }

    fn label(&self) -> RouteLabel {
        RouteLabel {
            rule: self.rule.as_deref().cloned(),
            grpc_method: self.method.as_deref().unwrap_or_default().to_owned(),
            is_overflow: false,
        }
    }
}

impl Counts {
    fn add(&mut self, outcome: Outcome) {
        self.statuses.add(outcome.status);
        match outcome.verdict {
            Verdict::Success => self.successes += 1,
            Verdict::Failure => self.failures += 1,
            Verdict::Refused => return self.refused += 1,
        }
        if let Some(latency) = outcome.latency {
            self.latency.add(latency::bucket(latency) as u32);
            self.latency_micros += latency.as_micros() as u64;
        }
    }

    fn is_empty(&self) -> bool {
        self.statuses.0.is_empty()
    }

    fn take(&mut self) -> SeriesDelta {
        use std::mem::take;
        SeriesDelta {
            successes: take(&mut self.successes),
            failures: take(&mut self.failures),
            refused_requests: take(&mut self.refused),
            latency: self.latency.take(),
            latency_micros: take(&mut self.latency_micros),
            statuses: statuses::to_message(&self.statuses.take()),
            ..SeriesDelta::default()
        }
    }
}

impl<K> Default for Tally<K> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<K: Copy + Ord> Tally<K> {
    fn add(&mut self, key: K) {
        match self.0.binary_search_by_key(&key, |(key, _)| *key) {
            Ok(index) => self.0[index].1 += 1,
            Err(index) => self.0.insert(index, (key, 1)),
        }
    }

    fn take(&mut self) -> BTreeMap<K, u64> {
        let counts = self.0.drain(..).collect();
        self.0.shrink_to(KEPT_CAPACITY);
        counts
    }
}
