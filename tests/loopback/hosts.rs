//! The calls that leave the mesh, from a proxy's report to each reader.

use borough_api::v1::{
    CounterReport, Direction, EdgesRequest, OutsideTarget, Refusals, Resource, SeriesDelta,
    SeriesKey, StatRequest, SuggestEgressRequest, report_request::Message,
};
use borough_config::{Capabilities, Capability};
use borough_demo::{ADMIN, sandbox::eventually};
use serde_json::json;

use crate::{
    cli::run,
    dashboard::page_for,
    enforcement::{Cli, Reporter},
    mesh::*,
    metrics::{await_line, scrape},
};

const HOSTILE: &str = "\"}<script>\x1b[2J";

fn series(host: &str, port: u32) -> SeriesDelta {
    let key = SeriesKey {
        direction: Direction::Outbound.into(),
        peer_address: "public".into(),
        outside: Some(OutsideTarget { host: host.into(), port }),
        ..SeriesKey::default()
    };
    SeriesDelta { key: Some(key), ..SeriesDelta::default() }
}

async fn with_reporter(capabilities: Capabilities) -> (Mesh, Reporter) {
    let mut mesh = Mesh::lay_out(|_, _, _| ());
    mesh.plane = Some(mesh.sandbox.start_plane().await.unwrap());
    let reporter = Reporter::connect_with(&mesh, &mesh.web, capabilities).await;
    (mesh, reporter)
}

/// web has reached one host, been refused another, and named a third that is no host at all.
async fn after_calls() -> (Mesh, Reporter) {
    let (mesh, reporter) = with_reporter(Capabilities::all()).await;
    let reached = SeriesDelta {
        connections_opened: 3,
        connections_failed: 2,
        connections_open: 1,
        request_bytes: 40,
        response_bytes: 500,
        ..series("pay.example.com", 443)
    };
    let refusals = vec![Refusals { reason: "egress-host".into(), enforced: true, count: 6 }];
    let refused = SeriesDelta { refusals, ..series("ads.test", 80) };
    let hostile = SeriesDelta { connections_opened: 7, ..series(HOSTILE, 443) };
    let series = vec![reached, refused, hostile];
    reporter.send(Message::Counters(CounterReport { sequence: 1, series, ..Default::default() }));
    await_line(&mesh, &["borough_egress_connections_total{", "pay.example.com"]).await;
    (mesh, reporter)
}

fn words(table: &str) -> Vec<String> {
    table.lines().map(|line| Vec::from_iter(line.split_whitespace()).join(" ")).collect()
}

#[tokio::test]
async fn edges_and_stat_show_each_host_with_its_bytes_failures_and_refusals() {
    let (mesh, _reporter) = after_calls().await;
    let cli = Cli::of(&mesh);
    let rows = [
        "(other) 0 7 0 0B 0B -",
        "ads.test:80 0 0 0 0B 0B 6 egress-host",
        "pay.example.com:443 1 3 2 40B 500B -",
    ];
    let stat = words(&cli.run("stat hosts -t 10m").await.ok());
    assert_eq!(stat[0], "HOST TCP_OPEN TCP_NEW TCP_FAILED SENT RECEIVED REFUSED");
    assert_eq!(stat[1..], rows);
    let edges = words(&cli.run("edges -t 10m").await.ok());
    assert_eq!(edges[1..], rows.map(|row| format!("deploy/web {row}")));

    let edges = cli.run("edges host/*.example.com -t 10m -o json").await.json();
    let edge = &edges["outside"][0];
    let shown = json!([edge["client"]["name"], edge["host"], edge["port"], edge["tcp"]["failed"]]);
    assert_eq!(shown, json!(["web", "pay.example.com", 443, 2]), "{edges}");
    assert_eq!(edges["edges"], json!([]));
    let stat = cli.run("stat deploy/web --to host/pay.example.com -t 10m -o json").await.json();
    assert_eq!(stat["rows"][0]["tcp"]["responseBytes"], 500, "{stat}");
    cli.run("stat host/*").await.fails_with("a wildcard is");
}

#[tokio::test]
async fn prometheus_has_the_hosts_in_families_of_their_own() {
    let (mesh, _reporter) = after_calls().await;
    let (_, text) = scrape(&mesh, ADMIN, "").await;
    for (family, rest) in [
        ("bytes_total", r#"host="pay.example.com",port="443",towards="client"} 500"#),
        ("open_connections", r#"host="pay.example.com",port="443"} 1"#),
        ("connection_failures_total", r#"host="pay.example.com",port="443"} 2"#),
        ("refusals_total", r#"host="ads.test",port="80",reason="egress-host",mode="enforce"} 6"#),
        ("connections_total", r#"host="(other)"} 7"#),
    ] {
        let workload = r#"{namespace="shop",workload_kind="Deployment",workload="web""#;
        let line = format!("borough_egress_{family}{workload},{rest}\n");
        assert!(text.contains(&line), "{line} in {text}");
    }
    for absent in ["script", "borough_tcp_connections_total{", "borough_policy_refusals_total{"] {
        assert!(!text.contains(absent), "{absent} in {text}");
    }
}

#[tokio::test]
async fn the_dashboard_shows_the_hosts_in_the_graph_and_on_their_callers_page() {
    let (mesh, _reporter) = after_calls().await;
    for page in ["graph?window=15m", "workload?window=15m&target=shop/Deployment/web"] {
        let body = page_for(&mesh.sandbox, ADMIN, page).await;
        for shown in ["pay.example.com:443", "500B", "Refused: 6 egress-host"] {
            assert!(body.contains(shown), "{shown} in {body}");
        }
        assert!(!body.contains("[2J"), "{body}");
    }
}

#[tokio::test]
async fn only_those_who_may_stat_the_callers_namespace_see_its_hosts() {
    let (mesh, _reporter) = after_calls().await;
    let staging = "staging".parse().unwrap();
    mesh.sandbox.offer(&staging).unwrap();
    mesh.sandbox.enroll(&staging, "stan").unwrap();
    let target = Some(Resource { kind: "Host".into(), ..Default::default() });
    let hosts = StatRequest { target, ..Default::default() };

    // With his own token and no ticket, it is the plane that refuses him.
    let token = mesh.sandbox.folder.user_token("stan").unwrap();
    let in_shop = mesh.admin().with_token(token);
    let refusals = [
        in_shop.stat(hosts.clone()).await.unwrap_err(),
        in_shop.history(hosts.clone()).await.unwrap_err(),
        in_shop.edges(EdgesRequest::default()).await.unwrap_err(),
        in_shop.suggest_egress(SuggestEgressRequest::default()).await.unwrap_err(),
    ];
    for refusal in refusals {
        assert!(refusal.to_string().contains("grant stat"), "{refusal}");
    }
    let at_home = in_shop.in_namespace(staging);
    let once_admitted = eventually(async || Ok(at_home.stat(hosts.clone()).await?));
    assert!(once_admitted.await.unwrap().rows.is_empty());
    assert!(at_home.edges(EdgesRequest::default()).await.unwrap().outside.is_empty());
    let (status, text) = scrape(&mesh, "stan", "").await;
    assert!(status == 200 && !text.contains("example.com"), "{text}");
}

#[tokio::test]
async fn egress_suggest_prints_a_valid_document_and_says_what_it_left_out() {
    let (mesh, _reporter) = after_calls().await;
    let ran = Cli::of(&mesh).run("egress suggest deploy/web").await;
    assert!(ran.err.contains("ads.test:80") && ran.err.contains("limit on hosts"), "{}", ran.err);
    let document = ran.ok();
    for part in ["kind: Egress", "mode: audit", "pay.example.com"] {
        assert!(document.contains(part), "{part} in {document}");
    }
    assert!(!document.contains("ads.test"), "{document}");
    run("validate -", &document).ok();
}

#[tokio::test]
async fn a_proxy_that_is_too_old_to_report_hosts_gets_a_warning() {
    let older = Capabilities::all().iter().filter(|capability| *capability != Capability::Egress);
    let (mesh, _reporter) = with_reporter(older.collect()).await;
    let cli = Cli::of(&mesh);
    for command in ["edges", "stat hosts"] {
        let warned = eventually(async || {
            let warnings = cli.run(command).await.err;
            anyhow::ensure!(warnings.contains("1 proxy is too old"), "{warnings}");
            Ok(())
        });
        warned.await.unwrap();
    }
}
