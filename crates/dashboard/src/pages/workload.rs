//! One workload: its charts, its callers, what it calls, and its pods.

use crate::view::names::full_name;
use borough_api::units;
use borough_api::{
    Client,
    v1::{EdgesResponse, HealthResponse, Resource, StatRow, TcpFigures},
};
use borough_config::policy::Reason;
use maud::{Markup, html};

use crate::{
    graph::{
        self, Flow, hosts,
        table::{self, CALLER, Column, SERVER},
    },
    problem::Problem,
    query::{Query, Window},
    view::{
        chart,
        parts::{self, Tone},
        shell::{Content, refresh_after},
    },
};

pub async fn render(client: &Client, query: &Query) -> Result<Content, Problem> {
    let named = query.target.as_ref().and_then(|target| Some((target, target.resource.as_ref()?)));
    let unnamed = || Problem::bad_address("Choose a workload in the overview");
    let (target, asked) = named.ok_or_else(unnamed)?;
    let client = client.in_namespace(target.namespace.clone());
    let window = query.window;

    // Alone first, so that a refusal costs one call.
    let stat = client.stat(window.stat(Some(asked.clone()))).await?;
    let row = stat.rows.first().ok_or_else(unnamed)?;
    let workload = row.resource.as_ref().unwrap_or(asked);
    let every_pod = Resource { kind: "Pod".into(), ..Default::default() };
    let (history, edges, pods, health) = tokio::try_join!(
        client.history(window.stat(Some(workload.clone()))),
        client.edges(window.edges(None)),
        client.stat(window.stat(Some(every_pod))),
        client.health(),
    )?;
    let points = history.rows.first().map_or(&[][..], |row| &row.points);
    let calls = graph::calls(&[&edges]);
    let with_it_as = |(_, end): Column| -> Vec<&Flow> {
        calls.iter().filter(|call| end(call).0.as_ref() == Some(workload)).collect()
    };
    let outside = edges.outside.iter().filter(|edge| edge.client.as_ref() == Some(workload));
    let has_pod_gaps = pods.has_gaps;
    let pods: Vec<_> =
        pods.rows.iter().filter(|pod| pod.workload.as_ref() == Some(workload)).collect();

    let body = html! {
        @if row.meshed_pods < row.pods {
            (parts::warning("Not every pod has a proxy", &format!(
                "Calls to those are plaintext, and are not in these charts. Mesh them with: borough inject -n {0} app.yaml | kubectl apply -n {0} -f -",
                target.namespace,
            )))
        }
        (parts::partial([(stat.unheard_proxies, stat.has_gaps || edges.has_gaps || has_pod_gaps)]))
        (totals(row))
        (refusals_card(workload, &edges, window))
        div.charts {
            @for chart in [chart::RATE, chart::SUCCESS, chart::LATENCY, chart::CONNECTIONS] { (chart.draw(points)) }
        }
        (zones_card(row.tcp.unwrap_or_default()))
        (calls_card("Called by", &with_it_as(SERVER), CALLER, window, "Nothing called it through the mesh in this window."))
        (calls_card("Calls to", &with_it_as(CALLER), SERVER, window, "It called nothing through the mesh in this window."))
        (hosts::card(&Vec::from_iter(outside), window))
        (parts::card("Pods", html! {}, pods_table(&pods, &health)))
    };
    Ok(Content {
        title: workload.name.clone(),
        subtitle: html! {
            (workload.kind) " in " (target.namespace) ". What it received in the last " (window.words)
        },
        body,
        refresh: refresh_after(5),
    })
}

fn totals(row: &StatRow) -> Markup {
    let [p50, p95, p99] = [
        row.latency.map(|latency| latency.p50),
        row.latency.map(|latency| latency.p95),
        row.latency.map(|latency| latency.p99),
    ]
    .map(units::latency);
    let tcp = row.tcp.unwrap_or_default();
    html! {
        dl.tiles {
            (parts::tile("Requests", units::rate(row.requests_per_second), format!("{} in the window", row.requests)))
            (parts::tile("Success", parts::success(row.requests, row.failures), format!("{} failed", row.failures)))
            (parts::tile("P95 latency", p95, format!("P50 {p50} · P99 {p99}")))
            (parts::tile("Open connections", tcp.open, format!("{} made · {} failed", tcp.opened, tcp.failed)))
        }
    }
}

/// Nothing, unless the plane knows where some of the callers were.
fn zones_card(tcp: TcpFigures) -> Markup {
    if tcp.unknown_zone_bytes() == tcp.bytes() {
        return html! {};
    }
    let by_place = [
        ("The same zone", tcp.same_zone_bytes),
        ("Another zone", tcp.cross_zone_bytes),
        ("Another cluster", tcp.other_cluster_bytes),
        ("Not known", tcp.unknown_zone_bytes()),
    ];
    let rows = html! {
        @for (place, bytes) in by_place {
            tr {
                td { (place) }
                td.figure { (units::bytes(bytes)) }
                td.figure { (units::percent(100.0 * bytes as f64 / tcp.bytes() as f64)) }
            }
        }
    };
    let table = parts::table("Bytes by zone", &["Caller in"], &["Bytes", "Share"], rows);
    parts::card("Zones", html! {}, table)
}

fn calls_card(title: &str, calls: &[&Flow], far_end: Column, window: Window, none: &str) -> Markup {
    let body = match calls {
        [] => html! { p.none { (none) } },
        calls => table::render(calls, &[far_end], window),
    };
    parts::card(title, html! {}, body)
}

fn refusals_card(workload: &Resource, edges: &EdgesResponse, window: Window) -> Markup {
    let refused = Vec::from_iter(
        edges
            .edges
            .iter()
            .filter(|edge| edge.server.as_ref() == Some(workload) && !edge.refusals.is_empty()),
    );
    let rows = html! {
        @for (edge, refusal) in refused.iter().flat_map(|edge| edge.refusals.iter().map(move |refusals| (edge, refusals))) {
            tr {
                td { @match &edge.client {
                    Some(client) => (parts::resource(client, &full_name(client), window)),
                    None => span.quiet { "deleted pods" },
                } }
                td { (if refusal.enforced { Tone::Bad.mark("Refused") } else { Tone::Warn.mark("Audit would refuse") }) }
                td { (Reason::named(&refusal.reason).map_or_else(|| refusal.reason.clone(), |reason| reason.to_string())) }
                td.figure { (refusal.count) }
            }
        }
    };
    html! {
        @if !refused.is_empty() {
            (parts::card("Policy", html! {}, parts::table("Refusals", &["Caller", "Verdict", "Reason"], &["Calls"], rows)))
        }
    }
}

fn pods_table(pods: &[&StatRow], health: &HealthResponse) -> Markup {
    let rows = html! {
        @for (row, pod) in pods.iter().filter_map(|row| Some((row, row.resource.as_ref()?))) {
            tr {
                td { span.name { (pod.name) } }
                td { @match health.proxies.iter().find(|proxy| proxy.pod == pod.name) {
                    Some(proxy) if proxy.connected => { (Tone::Good.mark("Connected")) span.kind { (proxy.version) } },
                    Some(_) => (Tone::Bad.mark("Not reporting")),
                    None if row.pods == 0 => span.quiet { "Finished" },
                    None => (Tone::Warn.mark("No proxy")),
                } }
                (parts::figures(row))
            }
        }
    };
    parts::table("Pods", &["Pod", "Proxy"], &parts::FIGURES, rows)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn card(cross_zone_bytes: u64) -> String {
        let tcp = TcpFigures { response_bytes: 400, cross_zone_bytes, ..TcpFigures::default() };
        zones_card(tcp).into_string()
    }

    #[test]
    fn the_zones_card_keeps_the_bytes_that_crossed_apart_from_the_unknown_ones() {
        let card = card(100);
        for (place, bytes, share) in
            [("Another zone", "100B", "25.0%"), ("Not known", "300B", "75.0%")]
        {
            let cells =
                format!(r#"{place}</td><td class="figure">{bytes}</td><td class="figure">{share}"#);
            assert!(card.contains(&cells), "{card}");
        }
    }

    #[test]
    fn a_workload_whose_callers_zones_are_all_unknown_has_no_zones_card() {
        assert_eq!(card(0), "");
    }
}
