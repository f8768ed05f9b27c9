//! A Policy's rate limits, and a Service's bound on its concurrent requests.

use anyhow::ensure;
use borough_demo::sandbox::{ServiceSpec, eventually};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};

use crate::{
    http2::Ends,
    mesh::*,
    policy::{apply, await_refusals, grpc_status},
    tcp::{assert_reset, hear, pass},
    variables::head,
};

pub const GET: &str = "GET / HTTP/1.1\r\n\r\n";
pub const OK: &str = "HTTP/1.1 204 Done\r\n\r\n";

/// Lets every workload of the namespace make so many calls an hour.
pub fn hourly(requests: u32) -> String {
    let limit = format!("{{requests: {requests}, per: hour}}");
    format!(
        "{{selector: {{app: api}}, allow: [{{from: [{{namespace: shop}}], rateLimit: {limit}}}]}}"
    )
}

pub async fn call((client, server): &mut (TcpStream, TcpStream), request: &str) {
    pass(client, server, request).await;
    pass(server, client, OK).await;
}

/// Returns the head of the proxy's own reply, and reads past its one line of body.
pub async fn refusal(client: &mut TcpStream, request: &str) -> String {
    client.write_all(request.as_bytes()).await.unwrap();
    let head = head(client).await;
    while soon(client.read_u8()).await.unwrap() != b'\n' {}
    head
}

async fn with_annotation(key: &str, value: &str) -> Mesh {
    Mesh::start_with(|sandbox, _, _| {
        let annotations = [(format!("borough.mesh/{key}"), value.into())].into();
        let service = ServiceSpec { annotations, ..ServiceSpec::of("api", SERVICE_PORT, APP_PORT) };
        sandbox.put_service(service).unwrap();
    })
    .await
}

#[tokio::test]
async fn a_caller_over_its_rate_is_told_when_to_come_back_and_keeps_its_connection() {
    let mut mesh = Mesh::start().await;
    apply(&mut mesh, &hourly(2), "Enforcing").await;
    let mut first = mesh.connection().await;
    call(&mut first, GET).await;
    call(&mut mesh.connection().await, GET).await;
    for _ in 0..2 {
        let head = refusal(&mut first.0, GET).await;
        assert!(
            head.starts_with("HTTP/1.1 429 ") && head.contains("proxy-status: borough;"),
            "{head}"
        );
        let wait = head.lines().find_map(|line| line.strip_prefix("retry-after: ")).unwrap();
        assert!((1700..=1800).contains(&wait.parse::<u32>().unwrap()), "{head}");
    }
    assert_eq!(grpc_status(&mut Ends::connect(&mesh).await, "/a.B/C").await, "8");
    assert_eq!(await_refusals(&mesh, true, "3 rate-limit").await, 2);

    apply(&mut mesh, &hourly(3), "Enforcing").await;
    call(&mut first, GET).await;
}

#[tokio::test]
async fn each_account_has_a_rate_of_its_own_which_all_its_pods_share() {
    let mut mesh = Mesh::start().await;
    let (job, _job_proxy) = start_pod(&mut mesh.sandbox, "shop", "job", &[]).await;
    let (twin, _twin_proxy) = start_pod(&mut mesh.sandbox, "shop", "web", &[]).await;
    apply(&mut mesh, &hourly(1), "Enforcing").await;
    call(&mut mesh.connection().await, GET).await;
    call(&mut connection(&job, "api", &mesh.app).await, GET).await;
    let (mut client, _server) = connection(&twin, "api", &mesh.app).await;
    assert!(refusal(&mut client, GET).await.starts_with("HTTP/1.1 429 "));
}

#[tokio::test]
async fn another_change_of_the_policy_does_not_refill_a_callers_allowance() {
    let mut mesh = Mesh::start().await;
    apply(&mut mesh, &hourly(1), "Enforcing").await;
    let mut ends = mesh.connection().await;
    call(&mut ends, GET).await;
    apply(&mut mesh, &hourly(1).replace("}}]", "}}, {from: [{namespace: lab}]}]"), "Enforcing")
        .await;
    assert!(refusal(&mut ends.0, GET).await.starts_with("HTTP/1.1 429 "));
}

#[tokio::test]
async fn a_limit_in_audit_refuses_nothing_and_counts_what_it_would() {
    for (spec, reason) in [
        (hourly(1).replace("allow", "mode: audit, allow"), "Auditing"),
        (hourly(1).replace("per", "audit: true, per"), "Enforcing"),
    ] {
        let mut mesh = Mesh::start().await;
        apply(&mut mesh, &spec, reason).await;
        let mut ends = mesh.connection().await;
        for _ in 0..3 {
            call(&mut ends, GET).await;
        }
        await_refusals(&mesh, false, "2 rate-limit").await;
    }
}

#[tokio::test]
async fn a_connection_that_is_not_http_counts_as_one_request() {
    let mut mesh = Mesh::start().await;
    apply(&mut mesh, &hourly(1), "Enforcing").await;
    let (mut client, mut server) = mesh.connection().await;
    for _ in 0..3 {
        pass(&mut client, &mut server, "\0query").await;
    }
    let (mut second, _server) = mesh.connection().await;
    second.write_all(b"\0query").await.unwrap();
    assert_reset(second).await;
}

#[tokio::test]
async fn a_limited_caller_cannot_get_out_of_sight_by_an_upgrade_to_http2() {
    let mut mesh = Mesh::start().await;
    apply(&mut mesh, &hourly(9), "Enforcing").await;
    let (mut client, mut server) = mesh.connection().await;
    client.write_all(b"GET / HTTP/1.1\r\nUpgrade: h2c\r\n\r\n").await.unwrap();
    hear(&mut server, GET).await;
}

#[tokio::test]
async fn a_limited_caller_cannot_pass_its_http_off_as_another_protocol() {
    let mut mesh = Mesh::start().await;
    apply(&mut mesh, &hourly(9), "Enforcing").await;
    let (mut client, _server) = mesh.connection().await;
    assert!(refusal(&mut client, "GET / HTTP/1.2\r\n\r\n").await.starts_with("HTTP/1.1 400 "));

    // Only a proxy that speaks HTTP/2 itself sends its settings while the app is silent.
    let (mut client, _server) = mesh.connection().await;
    client.write_all(b"P").await.unwrap();
    tokio::time::sleep(std::time::Duration::from_millis(200)).await;
    client.write_all(b"RI * HTTP/2.0\r\n\r\nSM\r\n\r\n").await.unwrap();
    const SETTINGS: u32 = 4;
    assert_eq!(soon(client.read_u32()).await.unwrap() & 0xff, SETTINGS);
}

#[tokio::test]
async fn a_pod_takes_only_as_many_requests_at_once_as_its_service_allows() {
    let mesh = with_annotation("max-concurrent-requests", "2").await;
    let mut slow = mesh.connection().await;
    pass(&mut slow.0, &mut slow.1, GET).await;
    let mut streams = Ends::connect(&mesh).await;
    let _unanswered = streams.call("application/grpc").await;

    let mut third = mesh.connection().await;
    let head = refusal(&mut third.0, GET).await;
    assert!(
        head.starts_with("HTTP/1.1 503 ") && head.contains("connection_limit_reached"),
        "{head}"
    );
    assert_eq!(grpc_status(&mut streams, "/a.B/C").await, "14");

    pass(&mut slow.1, &mut slow.0, OK).await;
    call(&mut third, GET).await;
}

#[tokio::test]
async fn the_plane_names_a_services_unknown_annotation() {
    let mesh = with_annotation("max-concurent-requests", "2").await;
    let named = eventually(async || {
        let flaws = mesh.admin().health().await?.service_flaws;
        ensure!(!flaws.is_empty());
        Ok(flaws)
    });
    assert_eq!(
        named.await.unwrap(),
        [
            "Service api: its annotation borough.mesh/max-concurent-requests is unknown; did you mean \
          borough.mesh/max-concurrent-requests?"
        ]
    );
}
