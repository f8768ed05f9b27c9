//! `/metrics`, on the wire. `tests/cluster` has a real Prometheus.

use std::{collections::BTreeSet, net::SocketAddr};

use anyhow::ensure;
use borough_api::Token;
use borough_config::{Right, ports};
use borough_demo::{ADMIN, app, sandbox::eventually};
use borough_pki::tls::{self, Expected, Keyring};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};
use tokio_rustls::TlsConnector;

use crate::{federation::federated, mesh::*, tcp::pass};

/// The status and the body.
pub async fn get(mesh: &Mesh, port: u16, path: &str, token: Option<&Token>) -> (u16, String) {
    get_at(mesh, mesh.sandbox.plane_address(port), path, token).await
}

pub async fn get_at(
    mesh: &Mesh,
    address: SocketAddr,
    path: &str,
    token: Option<&Token>,
) -> (u16, String) {
    let plane = Expected::plane(mesh.sandbox.plane.trust_domain.clone());
    let connector = TlsConnector::from(
        Keyring::anonymous(mesh.trust().await).client_config(plane, b"http/1.1"),
    );
    let stream = TcpStream::connect(address).await.unwrap();
    let mut stream = connector.connect(tls::unused_server_name(), stream).await.unwrap();
    let bearer =
        token.map(|it| format!("authorization: Bearer {}\r\n", it.expose())).unwrap_or_default();
    stream.write_all(format!("GET {path} HTTP/1.0\r\n{bearer}\r\n").as_bytes()).await.unwrap();
    let mut response = String::new();
    stream.read_to_string(&mut response).await.unwrap();
    (response[9..12].parse().unwrap(), response.split_once("\r\n\r\n").unwrap().1.to_owned())
}

pub async fn scrape(mesh: &Mesh, user: &str, query: &str) -> (u16, String) {
    get(
        mesh,
        ports::API,
        &format!("/metrics{query}"),
        Some(&mesh.sandbox.folder.user_token(user).unwrap()),
    )
    .await
}

pub async fn await_line(mesh: &Mesh, parts: &[&str]) -> String {
    let found = eventually(async || {
        let (_, text) = scrape(mesh, ADMIN, "").await;
        ensure!(
            text.lines().any(|line| parts.iter().all(|part| format!("{line}\n").contains(part))),
            "{parts:?} in {text}"
        );
        Ok(text)
    });
    found.await.unwrap()
}

async fn call_api(mesh: &Mesh, path: &str, status: u16) {
    let (mut client, mut server) = mesh.connection().await;
    pass(&mut client, &mut server, &format!("GET {path} HTTP/1.1\r\nHost: {path}\r\n\r\n")).await;
    pass(&mut server, &mut client, &format!("HTTP/1.1 {status} X\r\nContent-Length: 0\r\n\r\n"))
        .await;
}

fn metric_names(text: &str) -> BTreeSet<&str> {
    let words = text
        .split(|c: char| !c.is_ascii_lowercase() && c != '_')
        .filter(|word| word.starts_with("borough_"));
    words
        .map(|word| {
            ["_total", "_bucket", "_sum", "_count"]
                .iter()
                .fold(word, |word, end| word.trim_end_matches(end))
        })
        .collect()
}

#[tokio::test]
async fn counts_are_exact_and_outlast_a_pod_and_no_text_of_the_traffic_is_in_them() {
    let mut mesh = Mesh::start().await;
    let (second, _proxy) = start_pod(&mut mesh.sandbox, "shop", "web", &[]).await;
    for status in [200, 404, 500] {
        call_api(&mesh, "/\"}secret", status).await;
    }
    let successes = [
        "borough_requests_total{",
        r#"workload="api""#,
        r#"remote="web""#,
        r#"result="success"} 2"#,
    ];
    await_line(&mesh, &successes).await;
    await_line(
        &mesh,
        &[
            r#"workload="web",direction="outbound""#,
            r#"target_service="shop/api",mtls="true",result="failure"} 1"#,
        ],
    )
    .await;
    await_line(&mesh, &["borough_response_latency_seconds_count{", "inbound", "} 3\n"]).await;

    let first = std::mem::replace(&mut mesh.web, second);
    mesh.sandbox.delete_pod(&first).unwrap();
    call_api(&mesh, "/", 200).await;
    await_line(&mesh, &[r#"borough_watched_objects{namespace="shop",kind="Pod"} 2"#]).await;
    let text = await_line(&mesh, &[successes[0], successes[1], r#"result="success"} 3"#]).await;
    assert!(!text.contains("secret") && text.ends_with("# EOF\n"), "{text}");
}

#[tokio::test]
async fn a_scraper_gets_only_what_it_may_stat_and_nobody_gets_figures_without_a_token() {
    let mut mesh = Mesh::start().await;
    let staging = "staging".parse().unwrap();
    mesh.sandbox.offer(&staging).unwrap();
    mesh.sandbox.enroll(&staging, "stan").unwrap();
    let _canary = start_pod(&mut mesh.sandbox, "staging", "canary", &[]).await;
    call_api(&mesh, "/", 200).await;
    let text = await_line(&mesh, &["borough_requests_total{"]).await;
    assert!(!text.contains(r#"namespace="staging""#) && !text.contains("canary"), "{text}");

    let (status, text) = scrape(&mesh, "stan", "").await;
    assert!(status == 200 && text.contains(r#"borough_proxies{namespace="staging""#), "{text}");
    assert!(!text.contains("shop") && !text.contains("borough_members"), "{text}");
    for (user, query, status, cause) in [
        ("stan", "?namespace=shop", 403, "borough grant stat -n shop"),
        ("eve", "", 403, "--user eve"),
        (ADMIN, "?namespace=other", 403, "not a member"),
        (ADMIN, "?namespace=Shop", 400, "not a valid namespace"),
        (ADMIN, "?name=shop", 400, "the one parameter"),
    ] {
        let answer = scrape(&mesh, user, query).await;
        assert!(answer.0 == status && answer.1.contains(cause), "{user} {query}: {answer:?}");
    }
    let tap_ticket = mesh.admin().ticket(Right::Tap).await.unwrap();
    for (token, status) in [(None, 401), (Token::new("junk"), 401), (Some(tap_ticket), 403)] {
        assert_eq!(get(&mesh, ports::API, "/metrics", token.as_ref()).await.0, status);
    }
    assert_eq!(get(&mesh, ports::CONTROL, "/metrics", None).await.1, "");
    for address in [mesh.sandbox.plane_address(ports::HEALTH), mesh.api.health_address()] {
        assert_eq!(
            app::get(TcpStream::connect(address).await.unwrap(), "x", "/metrics").await.unwrap(),
            404
        );
    }
    await_line(&mesh, &[r#"borough_api_refusals_total{code="Unauthenticated"} 2"#]).await;
}

#[tokio::test]
async fn the_manual_has_each_metric_and_the_rules_and_grafana_use_no_other() {
    let (mesh, _bank, _) = federated().await;
    crate::traces::trace_all(&mesh.sandbox);
    await_line(&mesh, &["borough_spans_total{"]).await;
    call_api(&mesh, "/", 200).await;
    let text = await_line(&mesh, &["borough_response_latency_seconds_count{"]).await;
    let served = metric_names(&text);
    assert_eq!(metric_names(include_str!("../../docs/metrics.md")), served);
    for file in [
        include_str!("../../monitoring/alerts.yaml"),
        include_str!("../../monitoring/grafana.json"),
    ] {
        assert_eq!(Vec::from_iter(metric_names(file).difference(&served)), [&""; 0]);
    }
}
