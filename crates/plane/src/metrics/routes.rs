//! Sums requests into the rows of `routes`: by the rule of a route, and by gRPC method.

use std::{
    cmp::Reverse,
    collections::{HashMap, HashSet},
    time::Duration,
};

use borough_api::{
    statuses,
    v1::{Direction, RouteLabel, RouteStatRequest, RouteStatResponse, RouteStatRow},
};

use super::{
    history,
    losses::Detail,
    selector::not_for_hosts,
    series::{self, Counters},
    stat::{self, Query, RowName},
    store::{MetricsStore, WindowMetrics},
};
use crate::{access::StatPermit, directory::Directory, error::RequestError};

/// Past this, the quietest routes are summed in the overflow row of their resource.
pub(super) const MAX_ROWS: usize = 2000;
pub(super) const MAX_ROWS_WITH_HISTORY: usize = 100;

static OVERFLOW: RouteLabel =
    RouteLabel { rule: None, grpc_method: String::new(), is_overflow: true };

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct RowKey<'a> {
    name: RowName<'a>,
    route: Option<&'a RouteLabel>,
    backend: &'a str,
}

pub(crate) fn routes(
    store: &MetricsStore,
    permit: &StatPermit,
    directory: &Directory,
    mut request: RouteStatRequest,
    now: Duration,
) -> Result<RouteStatResponse, RequestError> {
    let calls = request.calls.take().unwrap_or_default();
    let window = series::window(calls.window)?;
    let metrics = stat::read(store, permit, directory, &calls, now)?;
    let query = Query::new(&metrics, directory, calls)?;
    if query.is_about_hosts() {
        return Err(not_for_hosts());
    }
    let mut sums = sum(&metrics, &query, &request);
    let service = query.called_service().filter(|_| !request.with_history).unwrap_or_default();
    let rules = rules_of(directory, &service);
    let used = HashSet::<_>::from_iter(sums.keys().filter_map(|key| key.route?.rule.as_ref()));
    // A rule that no request matches is often the mistake that its reader is looking for.
    let unused =
        rules.iter().filter(|label| label.rule.as_ref().is_some_and(|rule| !used.contains(rule)));
    for label in unused.filter(|label| is_wanted(Some(label), &request)) {
        let name = ("Service", service.split_once('/').unwrap_or_default().1);
        sums.insert(RowKey { name, route: Some(label), backend: "" }, Counters::default());
    }
    let sums = bounded(sums);

    let mut points = vec![Vec::new(); sums.len()];
    if request.with_history {
        if sums.len() > MAX_ROWS_WITH_HISTORY {
            return Err(RequestError::invalid_argument(format!(
                "history is for {MAX_ROWS_WITH_HISTORY} rows at most, and there are {}; name a route or a gRPC method",
                sums.len()
            )));
        }
        for slot in history::slots(store, permit, directory, &query, window, now) {
            let in_slot = sum(&slot.metrics, &query, &request);
            for ((key, _), points) in sums.iter().zip(&mut points) {
                points.push(slot.point(in_slot.get(key)));
            }
        }
    }

    let rows = sums.into_iter().zip(points).map(|((key, counters), points)| RouteStatRow {
        resource: Some(stat::resource(key.name, &metrics.namespace)),
        route: key.route.cloned(),
        backend: key.backend.to_owned(),
        requests: counters.requests,
        failures: counters.failures,
        requests_per_second: counters.requests_per_second(metrics.covered),
        latency: counters.latency(),
        statuses: statuses::to_message(&counters.statuses),
        refused: counters.refused_requests,
        points,
    });
    Ok(RouteStatResponse {
        window: metrics.covered.try_into().ok(),
        unheard_proxies: metrics.unheard,
        has_gaps: metrics.has_gaps(query.detail().max(Detail::Peers))
            || hides_overflow(&metrics, &query, &request),
        rows: rows.collect(),
        step: series::slot_width(window).try_into().ok(),
    })
}

fn sum<'a>(
    metrics: &'a WindowMetrics,
    query: &Query<'_>,
    request: &RouteStatRequest,
) -> HashMap<RowKey<'a>, Counters> {
    let mut sums = HashMap::<_, Counters>::new();
    for observation in metrics.observations.iter().filter(|seen| seen.counters.has_requests()) {
        let key = &observation.key;
        let route =
            key.route.as_deref().map(|route| if route.is_overflow { &OVERFLOW } else { route });
        if !is_wanted(route, request) {
            continue;
        }
        let backend =
            if query.direction() == Direction::Outbound { key.service.as_str() } else { "" };
        for name in query.rows_of(observation) {
            sums.entry(RowKey { name, route, backend }).or_default().add(&observation.counters);
        }
    }
    sums
}

/// Whether the request's filter leaves out calls that lost their route's name, and so might have passed it.
fn hides_overflow(metrics: &WindowMetrics, query: &Query<'_>, request: &RouteStatRequest) -> bool {
    !is_wanted(Some(&OVERFLOW), request)
        && metrics.observations.iter().any(|seen| {
            seen.key.route.as_ref().is_some_and(|route| route.is_overflow)
                && !query.rows_of(seen).is_empty()
        })
}

/// The rules of a Service's own routes.
fn rules_of(directory: &Directory, service: &str) -> Vec<RouteLabel> {
    let routes = directory.catalog.0.get(service).and_then(|service| service.spec.routes.as_ref());
    let rules = routes.into_iter().flat_map(|routes| &routes.tables).flat_map(|table| &table.rules);
    rules.map(|rule| RouteLabel { rule: rule.name.clone(), ..RouteLabel::default() }).collect()
}

fn is_wanted(route: Option<&RouteLabel>, request: &RouteStatRequest) -> bool {
    let rule = route.and_then(|route| route.rule.as_ref());
    let passes =
        |wanted: &String, actual: Option<&String>| wanted.is_empty() || actual == Some(wanted);
    passes(&request.route, rule.map(|rule| &rule.name))
        && passes(&request.rule, rule.map(|rule| &rule.rule))
        && passes(&request.grpc_method, route.map(|route| &route.grpc_method))
}

/// The rows in the order in which they are shown.
fn bounded(mut sums: HashMap<RowKey<'_>, Counters>) -> Vec<(RowKey<'_>, Counters)> {
    if sums.len() > MAX_ROWS {
        let mut busiest_first = Vec::from_iter(sums.drain());
        busiest_first.sort_by_key(|(key, counters)| (Reverse(counters.requests), key.order()));
        for (index, (mut key, counters)) in busiest_first.into_iter().enumerate() {
            if index >= MAX_ROWS {
                key = RowKey { route: Some(&OVERFLOW), backend: "", ..key };
            }
            sums.entry(key).or_default().add(&counters);
        }
    }
    let mut rows = Vec::from_iter(sums);
    rows.sort_by_key(|(key, _)| key.order());
    rows
}

impl<'a> RowKey<'a> {
    /// Named routes come first, then the overflow, and then the requests that have no route.
    fn order(&self) -> impl Ord + use<'a> {
        let rule = self.route.and_then(|route| route.rule.as_ref()).map(|rule| {
            // Rules that are known by their index go in the order of those numbers.
            let index = rule.rule.parse::<u32>().ok();
            (&rule.name, &rule.namespace, &rule.kind, &rule.service, index, &rule.rule)
        });
        let method = self.route.map(|route| &route.grpc_method);
        let is_overflow = self.route.is_some_and(|route| route.is_overflow);
        (self.name, self.route.is_none(), is_overflow, rule.is_none(), rule, method, self.backend)
    }
}
