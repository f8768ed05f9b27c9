//! Proxies with several workers: work spreads, and counts, limits, revocations and drains cover all of them.

use anyhow::ensure;
use borough_api::v1::{
    Hello, ReportRequest, report_request::Message, report_service_client::ReportServiceClient,
};
use borough_config::{keys, ports};
use borough_demo::sandbox::{ServiceSpec, eventually};
use borough_pki::ca::AdminCommand;
use borough_proxy::{Work, Workers};
use futures::{StreamExt, stream};
use tokio::net::TcpStream;

use crate::{
    ca::order,
    enforcement::Cli,
    limits::{GET, OK, call, hourly, refusal},
    mesh::*,
    policy::apply,
    tcp::{assert_reset, pass},
};

const CONNECTIONS: usize = 6;

pub fn workers(count: usize) -> Workers {
    Workers::fixed(count.to_string().parse().unwrap())
}

async fn start(mut mesh: Mesh, of_web: usize, of_api: usize) -> Mesh {
    mesh.web.proxy.workers = workers(of_web);
    mesh.api.proxy.workers = workers(of_api);
    mesh.plane = Some(mesh.sandbox.start_plane().await.unwrap());
    mesh.api_proxy = Some(mesh.api.start_proxy().await.unwrap());
    mesh.web_proxy = Some(mesh.web.start_proxy().await.unwrap());
    mesh
}

async fn with_three_each() -> Mesh {
    start(Mesh::lay_out(|_, _, _| ()), 3, 3).await
}

/// A worker that is busy at the moment is passed over, so not every one is sure to have its share.
fn assert_spread(workers: &Workers, work: Work, total: usize) {
    let carrying = workers.carrying(work);
    assert_eq!(carrying.iter().sum::<usize>(), total, "{carrying:?}");
    assert!(carrying.iter().all(|count| *count < total), "{carrying:?}");
}

async fn connections(mesh: &Mesh) -> Vec<(TcpStream, TcpStream)> {
    let mut open = Vec::new();
    for _ in 0..CONNECTIONS {
        open.push(mesh.connection().await);
    }
    open
}

#[tokio::test]
async fn requests_on_several_workers_all_count() {
    let mesh = with_three_each().await;
    let mut open = connections(&mesh).await;
    assert_spread(&mesh.web.proxy.workers, Work::Connection, CONNECTIONS);
    let calling = open.iter_mut().map(async |ends| {
        for _ in 0..20 {
            call(ends, GET).await;
        }
    });
    futures::future::join_all(calling).await;
    mesh.api_row(|row| row.requests == 20 * CONNECTIONS as u64).await;
}

#[tokio::test]
async fn a_caller_with_one_worker_keeps_a_tunnel_for_each_worker_of_the_server_and_no_more() {
    let mesh = start(Mesh::lay_out(|_, _, _| ()), 1, 3).await;
    let mut open = Vec::new();
    for _ in 0..CONNECTIONS {
        let mut ends = mesh.connection().await;
        // The server's number of workers has come by the time of its first answer.
        call(&mut ends, GET).await;
        open.push(ends);
    }
    assert_spread(&mesh.api.proxy.workers, Work::Tunnel, 3);
}

#[tokio::test]
async fn a_rate_limit_is_for_all_workers_together() {
    let mut mesh = with_three_each().await;
    apply(&mut mesh, &hourly(2), "Enforcing").await;
    let mut open = connections(&mesh).await;
    let (allowed, refused) = open.split_at_mut(2);
    for ends in allowed {
        call(ends, GET).await;
    }
    for (client, _) in refused {
        assert!(refusal(client, GET).await.starts_with("HTTP/1.1 429 "));
    }
}

#[tokio::test]
async fn a_limit_on_concurrent_requests_is_for_all_workers_together() {
    let mesh = Mesh::lay_out(|sandbox, _, _| {
        let annotations = [("borough.mesh/max-concurrent-requests".into(), "1".into())].into();
        let service = ServiceSpec { annotations, ..ServiceSpec::of("api", SERVICE_PORT, APP_PORT) };
        sandbox.put_service(service).unwrap();
    });
    let mesh = start(mesh, 3, 3).await;
    let mut open = connections(&mesh).await;
    let ((client, server), others) = open.split_first_mut().unwrap();
    pass(client, server, GET).await;
    for (other, _) in others {
        assert!(refusal(other, GET).await.starts_with("HTTP/1.1 503 "));
    }
    pass(server, client, OK).await;
}

#[tokio::test]
async fn a_revocation_ends_the_connections_of_every_worker() {
    let mesh = with_three_each().await;
    let open = connections(&mesh).await;
    let revocation = format!("shop/pod/{}", mesh.web.uid).parse().unwrap();
    order(&mesh.sandbox, AdminCommand::Revoke { revocation, pod: None }).await.unwrap();
    for (client, server) in open {
        assert_reset(client).await;
        assert_reset(server).await;
    }
}

#[tokio::test]
async fn a_proxy_that_stops_lets_the_last_bytes_of_every_worker_out() {
    let mut mesh = with_three_each().await;
    let open = connections(&mesh).await;
    let stopping = mesh.web_proxy.take().unwrap().stop();
    let say_last = async {
        let has_begun = eventually(async || {
            ensure!(TcpStream::connect(mesh.web.health_address()).await.is_err(), "it listens");
            Ok(())
        });
        has_begun.await.unwrap();
        for (mut client, mut server) in open {
            pass(&mut client, &mut server, "\0last").await;
        }
    };
    let (stopped, ()) = tokio::join!(soon(stopping), say_last);
    stopped.unwrap();
    assert_eq!(mesh.web.proxy.workers.carrying(Work::Connection), [0, 0, 0]);
}

#[tokio::test]
async fn check_shows_the_workers_of_a_proxy_that_has_several() {
    let mesh = start(Mesh::lay_out(|_, _, _| ()), 1, 3).await;
    let reported = eventually(async || {
        let proxies = mesh.admin().health().await?.proxies;
        ensure!(proxies.iter().all(|proxy| proxy.workers > 0), "{proxies:?}");
        Ok(())
    });
    reported.await.unwrap();
    let shown = Cli::of(&mesh).run("check").await.out;
    assert!(shown.contains(&format!("{} uses 3 of 3", mesh.api.name)), "{shown}");
    assert!(!shown.contains("uses 1 of 1"), "{shown}");
}

#[tokio::test]
async fn check_names_only_the_pod_whose_proxy_is_too_old_for_its_workers() {
    let mut mesh = Mesh::lay_out(|_, web, api| {
        for pod in [web, api] {
            pod.annotations.push((keys::PROXY_WORKERS.into(), "2".into()));
        }
    });
    mesh.plane = Some(mesh.sandbox.start_plane().await.unwrap());
    mesh.web_proxy = Some(mesh.web.start_proxy().await.unwrap());

    // The test plays api's proxy, which lists no capability.
    let channel = mesh.channel(&mesh.keyring_of(&mesh.api).await, ports::CONTROL);
    let hello = ReportRequest { message: Some(Message::Hello(Hello::default())) };
    let reports = stream::iter([hello]).chain(stream::pending());
    let mut plane = ReportServiceClient::new(channel);
    let _replies = plane.report(reports).await.unwrap();

    let named = eventually(async || {
        let shown = Cli::of(&mesh).run("check").await.out;
        let line =
            shown.lines().find(|line| line.contains("too old for borough.mesh/proxy-workers"));
        let names = |pod: &str| line.is_some_and(|line| line.contains(pod));
        ensure!(names(&mesh.api.name) && !names(&mesh.web.name), "{shown}");
        Ok(())
    });
    named.await.unwrap();
}
