//! Sums tapped requests by route, for `top`.

use std::collections::{BTreeMap, HashMap};

use borough_api::{
    latency,
    v1::{Direction, Party, Resource, TapEvent, TapRequest},
};

/// Past this, a new route counts as [`OTHER`].
pub const MAX_ROUTES: usize = 1000;
const OTHER: &str = "(other)";

#[derive(Default)]
pub struct Routes {
    metrics: HashMap<RouteKey, RouteMetrics>,
    /// Both ends of a call within the namespace are tapped, and only its server is to count it.
    taps_both_ends: bool,
    pub dropped: u64,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Hash)]
pub struct RouteKey {
    pub client: Option<Resource>,
    pub server: Option<Resource>,
    pub method: String,
    pub path: String,
}

#[derive(Debug, Default)]
pub struct RouteMetrics {
    pub requests: u64,
    pub failures: u64,
    pub max_millis: Option<f64>,
    latency: BTreeMap<u32, u64>,
}

impl Routes {
    /// An empty table for the events of this tap.
    pub fn of_tap(request: &TapRequest) -> Self {
        Self { taps_both_ends: taps_both_ends(request), ..Self::default() }
    }

    pub fn add(&mut self, event: TapEvent) {
        let is_meshed_neighbour =
            |party: &Party| !party.pod.is_empty() && !party.spiffe_id.is_empty();
        if self.taps_both_ends
            && event.direction() == Direction::Outbound
            && event.server.as_ref().is_some_and(is_meshed_neighbour)
        {
            return;
        }
        let exchange = event.exchange.unwrap_or_default();
        let mut route = RouteKey {
            client: event.client.and_then(|party| party.workload),
            server: event.server.and_then(|party| party.workload),
            method: exchange.method,
            path: template(&exchange.path),
        };
        if self.metrics.len() >= MAX_ROUTES && !self.metrics.contains_key(&route) {
            route = RouteKey { path: OTHER.to_owned(), ..RouteKey::default() };
        }
        let metrics = self.metrics.entry(route).or_default();
        metrics.requests += 1;
        metrics.failures += u64::from(!exchange.success);
        if let Some(Ok(latency)) = exchange.latency.map(std::time::Duration::try_from) {
            *metrics.latency.entry(latency::bucket(latency) as u32).or_default() += 1;
            metrics.max_millis =
                Some(metrics.max_millis.unwrap_or(0.0).max(latency.as_micros() as f64 / 1000.0));
        }
    }

    pub fn clear(&mut self) {
        *self = Self { taps_both_ends: self.taps_both_ends, ..Self::default() };
    }

    /// The routes with the greatest `weight` first.
    pub fn sorted(&self, weight: impl Fn(&RouteMetrics) -> u64) -> Vec<(&RouteKey, &RouteMetrics)> {
        let mut routes: Vec<_> = self.metrics.iter().collect();
        routes.sort_by_cached_key(|&(route, metrics)| {
            let ends = [&route.client, &route.server]
                .map(|end| end.as_ref().map(|resource| &resource.name));
            (
                std::cmp::Reverse((weight(metrics), metrics.requests)),
                &route.path,
                &route.method,
                ends,
            )
        });
        routes
    }
}

impl RouteMetrics {
    /// An estimate, though never above the slowest that was seen.
    pub fn quantile_millis(&self, share: f64) -> Option<f64> {
        Some(latency::quantile_millis(&self.latency, share)?.min(self.max_millis?))
    }
}

fn taps_both_ends(request: &TapRequest) -> bool {
    let is_whole = request.target.as_ref().is_none_or(|target| {
        target.kind == "Namespace"
            || (target.name.is_empty() && ["Workload", "Pod"].contains(&target.kind.as_str()))
    });
    is_whole && request.peer.is_none()
}

/// The path, with `{id}` for each segment that is a number, a UUID or a long run of hex digits.
fn template(path: &str) -> String {
    let is_id = |segment: &str| {
        let is_hex = segment.bytes().all(|byte| byte.is_ascii_hexdigit() || byte == b'-');
        segment.contains(|c: char| c.is_ascii_digit())
            && (segment.bytes().all(|byte| byte.is_ascii_digit())
                || (is_hex && segment.len() >= 16))
    };
    path.split('/')
        .map(|segment| if is_id(segment) { "{id}" } else { segment })
        .collect::<Vec<_>>()
        .join("/")
}

#[cfg(test)]
mod tests {
    use borough_api::v1::Exchange;

    use super::*;

    fn event(path: &str, success: bool) -> TapEvent {
        TapEvent {
            exchange: Some(Exchange { path: path.into(), success, ..Default::default() }),
            ..Default::default()
        }
    }

    #[test]
    fn ids_fold_into_one_route_and_words_do_not() {
        assert_eq!(
            template("/v1/orders/42/items/3f2504e0-4f89-11d3-9a0c-0305e82c3301/"),
            "/v1/orders/{id}/items/{id}/"
        );
        assert_eq!(
            template("/cafe/b2b/grpc.health.v1.Health/Check"),
            "/cafe/b2b/grpc.health.v1.Health/Check"
        );
    }

    #[test]
    fn ten_thousand_paths_stay_under_the_cap_and_all_count() {
        let mut routes = Routes::default();
        for index in 0..10_000 {
            routes.add(event(&format!("/page-{index}"), index != 7));
        }
        let sorted = routes.sorted(|metrics| metrics.requests);
        assert_eq!(
            (sorted.len(), sorted[0].0.path.as_str(), sorted[0].1.requests),
            (MAX_ROUTES + 1, OTHER, 9000)
        );
        assert_eq!(routes.sorted(|metrics| metrics.failures)[0].0.path, "/page-7");
    }

    #[test]
    fn a_call_that_both_ends_report_counts_once() {
        let server = |spiffe_id: &str| {
            Some(Party { pod: "api-1".into(), spiffe_id: spiffe_id.into(), workload: None })
        };
        let mut routes = Routes { taps_both_ends: true, ..Routes::default() };
        for (direction, id) in
            [(Direction::Inbound, "id"), (Direction::Outbound, "id"), (Direction::Outbound, "")]
        {
            routes.add(TapEvent {
                direction: direction.into(),
                server: server(id),
                ..event("/", true)
            });
        }
        assert_eq!(routes.sorted(|metrics| metrics.requests)[0].1.requests, 2);
    }
}
