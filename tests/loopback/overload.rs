//! The member `lab`, or a stranger, overloads a plane at its default limits, and `shop` loses no request.

use std::net::Ipv4Addr;

use anyhow::{Context, ensure};
use borough_api::{
    Client, Token,
    v1::{
        Hello, LimitReached, ReportRequest, StatRequest, TapRequest, TrustReport, WatchRequest,
        discovery_service_client::DiscoveryServiceClient, report_request::Message,
        report_service_client::ReportServiceClient, tap_response,
    },
};
use borough_config::ports;
use borough_demo::{
    ADMIN,
    sandbox::{Pod, PodSpec, ServiceSpec, eventually},
};
use futures::future::join_all;
use serde_json::json;
use tokio::{io::AsyncReadExt, net::TcpSocket};

use crate::{
    membership::{lab, with_lab},
    mesh::*,
    metrics::scrape,
    tcp::pass,
};

/// What `shop` needs of the plane: a certificate, discovery, and `stat` by ticket and by token.
async fn ask_steadily(mesh: &Mesh) {
    let keyring = mesh.keyring_of(&mesh.web).await;
    let mut discovery = DiscoveryServiceClient::new(mesh.channel(&keyring, ports::CONTROL));
    let mut updates = discovery.watch(WatchRequest::default()).await.unwrap().into_inner();
    while !updates.message().await.unwrap().unwrap().synced {}
    let token = mesh.sandbox.folder.user_token(ADMIN).unwrap();
    for client in [mesh.admin(), mesh.admin().with_token(token)] {
        client.stat(StatRequest::default()).await.unwrap();
    }
}

/// Asks steadily during `flood`, until `user`'s scrape has one of `series` above zero.
async fn outlast(mesh: &Mesh, flood: impl Future, user: &str, series: &[&str]) {
    let steady = async {
        for round in 1.. {
            ask_steadily(mesh).await;
            let (_, text) = scrape(mesh, user, "").await;
            let mut samples = text.lines().filter_map(|line| line.rsplit_once(' '));
            let shows = |(name, value): (&str, &str)| {
                series.contains(&name) && value.parse::<f64>().unwrap() > 0.0
            };
            if round >= 3 && samples.any(shows) {
                return;
            }
        }
    };
    tokio::select! {
        _ = flood => panic!("the flood has ended"),
        () = soon(steady) => {}
    }
}

async fn repeat(loops: usize, request: impl AsyncFn()) {
    let endless = || async {
        loop {
            request().await;
        }
    };
    join_all((0..loops).map(|_| endless())).await;
}

fn lena(mesh: &Mesh) -> Client {
    mesh.sandbox.client("lena").in_namespace(lab())
}

async fn await_limit(mesh: &Mesh, name: &str) -> LimitReached {
    let reached = eventually(async || {
        let limits = lena(mesh).health().await?.limits;
        limits.into_iter().find(|limit| limit.name == name).context("it is not reached")
    });
    reached.await.unwrap()
}

/// Adds a pod to `lab`, and returns its token once the plane accepts that.
async fn job(mesh: &mut Mesh) -> (Pod, Token) {
    let spec = PodSpec { namespace: Some(lab()), ..PodSpec::meshed("job", &[APP_PORT]) };
    let pod = mesh.sandbox.add_pod(spec).unwrap();
    let token = mesh.sandbox.folder.mint(mesh.sandbox.token_spec(&pod).unwrap()).unwrap();
    eventually(async || Ok(mesh.certify(&token).await?)).await.unwrap();
    (pod, token)
}

#[tokio::test]
async fn a_member_that_floods_with_queries_is_throttled() {
    let mesh = with_lab().await;
    let token = lena(&mesh).ticket(borough_config::Right::Stat).await.unwrap();
    let client = lena(&mesh).with_token(token);
    let flood = repeat(8, async || drop(client.stat(StatRequest::default()).await));
    let series = r#"borough_throttled_seconds_total{party="lab",work="queries"}"#;
    outlast(&mesh, flood, "lena", &[series]).await;
}

#[tokio::test]
async fn a_member_whose_proxies_reconnect_without_end_is_throttled() {
    let mut mesh = with_lab().await;
    let (pod, _) = job(&mut mesh).await;
    let keyring = mesh.keyring_of(&pod).await;
    let flood = repeat(8, async || {
        let mut discovery = DiscoveryServiceClient::new(mesh.channel(&keyring, ports::CONTROL));
        if let Ok(updates) = discovery.watch(WatchRequest::default()).await {
            drop(updates.into_inner().message().await);
        }
    });
    let series = r#"borough_throttled_seconds_total{party="lab",work="proxies"}"#;
    outlast(&mesh, flood, "lena", &[series]).await;
}

#[tokio::test]
async fn a_flood_of_certificates_shows_to_its_member_and_to_the_planes_admin() {
    let mut mesh = with_lab().await;
    let (_, token) = job(&mut mesh).await;
    let flood = repeat(16, async || drop(mesh.certify(&token).await));
    outlast(&mesh, flood, ADMIN, &[r#"borough_limited{party="lab",limit="certificates"}"#]).await;
    assert!(!await_limit(&mesh, "certificates").await.is_failure);
    let own = mesh.admin().health().await.unwrap().limits;
    assert!(own.iter().all(|limit| limit.name != "certificates"));
}

#[tokio::test]
async fn a_member_that_floods_with_large_reports_is_held_back() {
    let mut mesh = with_lab().await;
    let (pod, _) = job(&mut mesh).await;
    let channel = mesh.channel(&mesh.keyring_of(&pod).await, ports::CONTROL);
    let large = TrustReport { signed_under: "x".repeat(250_000), roots: Vec::new() };
    let messages = std::iter::once(Message::Hello(Hello::default()))
        .chain(std::iter::repeat(Message::Trust(large)))
        .map(|message| ReportRequest { message: Some(message) });
    let flood = async {
        let replies = ReportServiceClient::new(channel).report(tokio_stream::iter(messages)).await;
        let mut replies = replies.unwrap().into_inner();
        while replies.message().await.unwrap().is_some() {}
    };
    let throttled = r#"borough_throttled_seconds_total{party="lab",work="proxies"}"#;
    let limited = r#"borough_limited{party="lab",limit="reports"}"#;
    // Which limit comes first depends on the speed of the machine.
    outlast(&mesh, flood, "lena", &[throttled, limited]).await;
}

#[tokio::test]
async fn junk_tokens_from_a_callers_own_address_use_up_none_of_its_reviews() {
    let mesh = Mesh::start().await;
    let client = mesh.admin();
    let flood = repeat(8, async || {
        let junk = Token::new(&fastrand::u64(..).to_string()).unwrap();
        assert!(client.clone().with_token(junk).stat(StatRequest::default()).await.is_err());
    });
    let series = r#"borough_throttled_seconds_total{party="(port-forwards)",work="queries"}"#;
    outlast(&mesh, flood, ADMIN, &[series]).await;
}

#[tokio::test]
async fn strangers_at_256_addresses_keep_out_no_caller_and_end_no_tap() {
    let mesh = Mesh::start().await;
    let request = TapRequest { target: deployment("api"), ..TapRequest::default() };
    let mut tap = mesh.admin().tap(request).await.unwrap();
    let hold = async |host, port| {
        loop {
            let socket = TcpSocket::new_v4().unwrap();
            socket.bind((Ipv4Addr::new(127, 0, 9, host), 0).into()).unwrap();
            let mut silent = socket.connect(mesh.sandbox.plane_address(port)).await.unwrap();
            drop(silent.read_u8().await);
        }
    };
    let both = (0..=255).flat_map(|host| [hold(host, ports::API), hold(host, ports::CONTROL)]);
    let series = r#"borough_limit_hits_total{party="(strangers)",limit="connections"}"#;
    outlast(&mesh, join_all(both), ADMIN, &[series]).await;

    let (mut client, mut server) = mesh.connection().await;
    pass(&mut client, &mut server, "GET / HTTP/1.1\r\nHost: api\r\n\r\n").await;
    pass(&mut server, &mut client, "HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n").await;
    while !matches!(soon(tap.next()).await.unwrap(), tap_response::Message::Event(_)) {}
}

#[tokio::test]
async fn a_member_with_a_pod_that_cannot_be_held_fails_its_check_and_gets_no_plaintext() {
    let mut mesh = with_lab().await;
    let (pod, token) = job(&mut mesh).await;
    let _proxy = pod.start_proxy().await.unwrap();
    let service =
        ServiceSpec { namespace: Some(lab()), ..ServiceSpec::of("job", SERVICE_PORT, APP_PORT) };
    mesh.sandbox.put_service(service).unwrap();
    let app = listen_in(&pod, APP_PORT);
    connection(&mesh.web, "job.lab", &app).await;
    let stand_in = mesh.web.resolve("job.lab").await.unwrap();

    let probe = json!({"httpGet": {"port": 80, "path": "/a".repeat(140_000)}});
    let huge = json!({
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": "huge", "namespace": "lab", "uid": "huge"},
        "spec": {"containers": [{"name": "app", "livenessProbe": probe}]},
        "status": {"podIP": "127.0.9.1"},
    });
    mesh.sandbox.folder.apply("huge", &huge.to_string()).unwrap();
    let limit = await_limit(&mesh, "objects").await;
    assert!(limit.is_failure && limit.detail.contains("Pod huge"), "{limit:?}");
    assert!(mesh.certify(&token).await.is_err(), "no new pod of lab may start");
    ask_steadily(&mesh).await;
    assert_eq!(mesh.web.resolve("job.lab").await.unwrap(), stand_in);
    connection(&mesh.web, "job.lab", &app).await;

    mesh.sandbox.folder.apply("huge", "").unwrap();
    let mended = eventually(async || {
        ensure!(lena(&mesh).health().await?.watch_errors.is_empty());
        Ok(mesh.certify(&token).await?)
    });
    mended.await.unwrap();
}
