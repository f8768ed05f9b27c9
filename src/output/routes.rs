//! What `top` prints.

use std::time::Duration;

use serde_json::{Value, json};

use super::units::{self, NOTHING};
use crate::{
    resource,
    routes::{Figures, Route},
};

/// A longer one would push the figures out of the window.
const PATH_CHARS: usize = 48;

pub fn table(routes: &[(&Route, &Figures)], elapsed: Duration, namespace: &str) -> String {
    let rows = routes.iter().map(|(route, figures)| {
        let ends = [&route.client, &route.server].map(|end| {
            end.as_ref().map_or_else(|| NOTHING.to_owned(), |it| resource::display(it, namespace))
        });
        let path = match route.path.char_indices().nth(PATH_CHARS) {
            Some((cut, _)) => format!("{}…", &route.path[..cut]),
            None => route.path.clone(),
        };
        let counts = [
            route.method.clone(),
            path,
            figures.requests.to_string(),
            format!("{:.1}", per_second(figures, elapsed)),
            units::percent(figures.requests - figures.failures, figures.requests),
        ];
        ends.into_iter().chain(counts).chain(
            latencies(figures).map(|it| it.map_or_else(|| NOTHING.to_owned(), units::millis)),
        )
    });
    super::table(
        &["CLIENT", "SERVER", "METHOD", "PATH", "REQUESTS", "RPS", "SUCCESS", "P50", "P95", "MAX"],
        4,
        rows,
    )
}

pub fn json(routes: &[(&Route, &Figures)], elapsed: Duration, dropped: u64) -> Value {
    let rows = routes.iter().map(|(route, figures)| {
        let [p50, p95, max] = latencies(figures);
        json!({
            "client": units::resource_json(route.client.as_ref()),
            "server": units::resource_json(route.server.as_ref()),
            "method": route.method,
            "path": route.path,
            "requests": figures.requests,
            "failures": figures.failures,
            "requestsPerSecond": per_second(figures, elapsed),
            "latencyMs": max.map(|max| json!({"p50": p50, "p95": p95, "max": max})),
        })
    });
    json!({"windowSeconds": elapsed.as_millis() as f64 / 1000.0, "dropped": dropped, "routes": rows.collect::<Value>()})
}

fn latencies(figures: &Figures) -> [Option<f64>; 3] {
    [figures.quantile_millis(0.5), figures.quantile_millis(0.95), figures.max_millis]
}

fn per_second(figures: &Figures, elapsed: Duration) -> f64 {
    figures.requests as f64 / elapsed.as_secs_f64().max(1.0)
}
