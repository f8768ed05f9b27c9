//! What `top` prints.

use std::time::Duration;

use borough_api::units;
use serde_json::{Value, json};

use super::cells::{self, NOTHING};
use borough_admin::top::{RouteKey, RouteMetrics};
use borough_api::resource;

const MAX_NAME_CHARS: usize = 48;
/// The width of the method, the first three numbers and the gaps.
const OTHER_CHARS: usize = 42;

pub fn table(routes: &[(&RouteKey, &RouteMetrics)], elapsed: Duration, namespace: &str) -> String {
    let room = super::screen::width().map(|width| width.saturating_sub(OTHER_CHARS) / 3);
    let most = room.unwrap_or(MAX_NAME_CHARS).clamp(8, MAX_NAME_CHARS);
    let short = |text: String| match text.char_indices().nth(most) {
        Some((cut, _)) => format!("{}…", &text[..cut]),
        None => text,
    };
    let rows = routes.iter().map(|(route, metrics)| {
        let ends = [&route.client, &route.server].map(|end| {
            end.as_ref()
                .map_or_else(|| NOTHING.to_owned(), |end| short(resource::display(end, namespace)))
        });
        let counts = [
            route.method.clone(),
            short(route.path.clone()),
            metrics.requests.to_string(),
            format!("{:.1}", per_second(metrics, elapsed)),
            cells::percent(metrics.requests - metrics.failures, metrics.requests),
        ];
        ends.into_iter().chain(counts).chain(
            latencies(metrics)
                .map(|latency| latency.map_or_else(|| NOTHING.to_owned(), units::compact_latency)),
        )
    });
    super::table(
        &["CLIENT", "SERVER", "METHOD", "PATH", "REQUESTS", "RPS", "SUCCESS", "P50", "P95", "MAX"],
        4,
        rows,
    )
}

pub fn json(routes: &[(&RouteKey, &RouteMetrics)], elapsed: Duration, dropped: u64) -> Value {
    let rows = routes.iter().map(|(route, metrics)| {
        let [p50, p95, max] = latencies(metrics);
        json!({
            "client": cells::resource_json(route.client.as_ref()),
            "server": cells::resource_json(route.server.as_ref()),
            "method": route.method,
            "path": route.path,
            "requests": metrics.requests,
            "failures": metrics.failures,
            "requestsPerSecond": per_second(metrics, elapsed),
            "latencyMs": max.map(|max| json!({"p50": p50, "p95": p95, "max": max})),
        })
    });
    json!({"windowSeconds": elapsed.as_millis() as f64 / 1000.0, "dropped": dropped, "routes": rows.collect::<Value>()})
}

fn latencies(metrics: &RouteMetrics) -> [Option<f64>; 3] {
    [metrics.quantile_millis(0.5), metrics.quantile_millis(0.95), metrics.max_millis]
}

fn per_second(metrics: &RouteMetrics, elapsed: Duration) -> f64 {
    metrics.requests as f64 / elapsed.as_secs_f64().max(1.0)
}
