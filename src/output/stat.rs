//! What `stat` prints.

use borough_api::units;
use borough_api::v1::{StatResponse, StatRow};
use serde_json::{Value, json};

use super::cells::{self, NOTHING};
use borough_api::resource;

pub fn table(stat: &StatResponse, with_namespace: bool) -> String {
    let skipped = usize::from(!with_namespace);
    let header = [
        "NAMESPACE",
        "NAME",
        "MESHED",
        "REQUESTS",
        "RPS",
        "SUCCESS",
        "P50",
        "P95",
        "P99",
        "TCP_OPEN",
        "TCP_NEW",
        "TCP_FAILED",
        "BYTES",
    ];
    let refusals = cells::refusal_columns(stat.rows.iter().flat_map(|row| &row.refusals));
    let header = Vec::from_iter(header.into_iter().chain(refusals.iter().map(|(name, _)| *name)));
    let rows = stat.rows.iter().map(|row| {
        let resource = row.resource.clone().unwrap_or_default();
        let tcp = row.tcp.unwrap_or_default();
        let [p50, p95, p99] = match row.latency {
            Some(latency) => [latency.p50, latency.p95, latency.p99].map(units::compact_latency),
            None => [NOTHING; 3].map(String::from),
        };
        let mut values = [
            resource::display(&resource, &resource.namespace),
            format!("{}/{}", row.meshed_pods, row.pods),
            row.requests.to_string(),
            format!("{:.1}", row.requests_per_second),
            cells::percent(successes(row), row.requests),
            p50,
            p95,
            p99,
            tcp.open.to_string(),
            tcp.opened.to_string(),
            tcp.failed.to_string(),
            units::bytes(tcp.request_bytes.saturating_add(tcp.response_bytes)),
        ];
        // With no proxy to look, zero would be a claim.
        if row.meshed_pods == 0 && row.requests == 0 && tcp == Default::default() {
            values[2..].fill(NOTHING.to_owned());
        }
        [resource.namespace]
            .into_iter()
            .chain(values)
            .chain(cells::refusal_cells(&row.refusals, &refusals))
            .skip(skipped)
    });
    super::table(&header[skipped..], 2 - skipped, rows)
}

pub fn json(stat: &StatResponse) -> Value {
    let rows = stat.rows.iter().map(|row| {
        let resource = row.resource.clone().unwrap_or_default();
        json!({
            "kind": resource.kind,
            "namespace": resource.namespace,
            "name": resource.name,
            "pods": row.pods,
            "meshedPods": row.meshed_pods,
            "requests": row.requests,
            "successes": successes(row),
            "failures": row.failures,
            "successRate": (row.requests > 0).then(|| successes(row) as f64 / row.requests as f64),
            "requestsPerSecond": row.requests_per_second,
            "latencyMs": row.latency.map(|latency| json!({"p50": latency.p50, "p95": latency.p95, "p99": latency.p99})),
            "tcp": cells::tcp_json(row.tcp.unwrap_or_default()),
            "refusals": cells::refusals_json(&row.refusals),
        })
    });
    json!({"windowSeconds": cells::window_seconds(stat.window), "partial": stat.unheard_proxies > 0, "rows": rows.collect::<Value>()})
}

fn successes(row: &StatRow) -> u64 {
    row.requests.saturating_sub(row.failures)
}
