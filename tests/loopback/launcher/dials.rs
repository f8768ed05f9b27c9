//! A launched program's dials and lookups.

use std::{
    io::{ErrorKind, Read, Write},
    net::{Ipv4Addr, SocketAddr, TcpStream},
};

use borough_api::listen;
use borough_demo::sandbox::ServiceSpec;
use borough_takeover::snapshot::MeshSnapshot;
use hickory_proto::{op::Message, rr::RecordType};
use tokio::io::AsyncWriteExt;

use super::*;
use crate::capture::{REAL, serve_cluster_dns};

/// Blocking, and then as an event loop would.
pub(super) async fn dial_both_ways(server: SocketAddr) -> [std::io::Result<TcpStream>; 2] {
    let from_loop = tokio::net::TcpStream::connect(server).await.and_then(|it| it.into_std());
    [TcpStream::connect(server), from_loop]
}

#[tokio::test]
async fn a_dial_of_a_pod_at_any_port_is_meshed_and_shows_the_real_server() {
    if let Some(server) = orders() {
        let server = server.parse().unwrap();
        for stream in dial_both_ways(server).await {
            let mut stream = stream.unwrap();
            assert_eq!(stream.peer_addr().unwrap(), server);
            stream.set_nonblocking(false).unwrap();
            stream.read_exact(&mut [0]).unwrap();
        }
        return;
    }
    let mesh = mesh_with(|_, _, _| ()).await;
    let undeclared = listen_in(&mesh.api, 0);
    let app = launch_self(&mesh.web, undeclared.local_addr().unwrap());
    for _ in 0..2 {
        let (mut server, caller) = soon(undeclared.accept()).await.unwrap();
        assert_eq!(caller.ip(), mesh.api.address, "it came through that pod's proxy");
        server.write_all(b"x").await.unwrap();
    }
    assert_passes(app).await;
}

#[tokio::test]
async fn a_dial_with_no_server_is_refused() {
    if let Some(server) = orders() {
        for stream in dial_both_ways(server.parse().unwrap()).await {
            assert_eq!(stream.unwrap_err().kind(), ErrorKind::ConnectionRefused);
        }
        return;
    }
    let mesh = mesh_with(|_, _, _| ()).await;
    assert_passes(launch_self(&mesh.web, format!("{}:17720", mesh.api.address))).await;
    let failed = |row: &borough_api::v1::StatRow| row.tcp.is_some_and(|tcp| tcp.failed == 2);
    mesh.api_row(failed).await;
}

#[tokio::test]
async fn a_dial_of_a_service_with_no_endpoint_is_refused_and_counted() {
    let address = Ipv4Addr::new(127, 1, 0, 98);
    if orders().is_some() {
        for stream in dial_both_ways((address, SERVICE_PORT).into()).await {
            assert_eq!(stream.unwrap_err().kind(), ErrorKind::ConnectionRefused);
        }
        return;
    }
    let db = ServiceSpec { address: Some(address), ..ServiceSpec::of("db", SERVICE_PORT, 1) };
    let mesh = mesh_with(|sandbox, _, _| sandbox.put_service(db).unwrap()).await;
    assert_passes(launch_self(&mesh.web, "")).await;
    mesh.await_failed_dials("db", 2).await;
}

#[tokio::test]
async fn while_the_proxy_is_away_a_dial_into_the_mesh_fails_and_one_to_the_outside_goes_on() {
    if let Some(servers) = orders() {
        let (meshed, outside) = servers.split_once(' ').unwrap();
        for stream in dial_both_ways(meshed.parse().unwrap()).await {
            assert_eq!(stream.unwrap_err().kind(), ErrorKind::ConnectionRefused);
        }
        TcpStream::connect(outside).unwrap();
        std::io::stdin().read_exact(&mut [0]).unwrap();
        TcpStream::connect(meshed).unwrap().write_all(b"x").unwrap();
        return;
    }
    let mut mesh = mesh_with(|_, _, _| ()).await;
    let folder = mesh.web.proxy.state_dir.join(pod::TAKEOVER_FOLDER);
    eventually(async || MeshSnapshot::read(&folder).context("no snapshot")).await.unwrap();
    mesh.web_proxy = None;
    let outside = listen::bind(mesh.sandbox.plane_address(0)).unwrap();
    let servers = [&mesh.app, &outside].map(|it| it.local_addr().unwrap().to_string());
    let mut app = launch_self(&mesh.web, servers.join(" "));
    soon(outside.accept()).await.unwrap();
    assert!(!has_caller(&mesh.app).await);

    mesh.web_proxy = Some(mesh.web.start_proxy().await.unwrap());
    app.stdin.as_mut().unwrap().write_all(b"x").await.unwrap();
    assert_eq!(soon(mesh.app.accept()).await.unwrap().1.ip(), mesh.api.address);
    assert_passes(app).await;
}

#[tokio::test]
async fn a_launched_program_is_told_the_real_address_of_a_meshed_name() {
    if let Some(orders) = orders() {
        let (server, question): (SocketAddr, Vec<u8>) = serde_json::from_str(&orders).unwrap();
        let socket = std::net::UdpSocket::bind("0.0.0.0:0").unwrap();
        socket.send_to(&question, server).unwrap();
        let mut answer = [0; 512];
        let length = socket.recv(&mut answer).unwrap();
        let answer = Message::from_vec(&answer[..length]).unwrap();
        assert_eq!(answer.answers[0].data.ip_addr(), Some(REAL.into()));
        return;
    }
    let mesh = mesh_with(|_, _, _| ()).await;
    serve_cluster_dns(&mesh).await;
    let question = mesh.web.question("api", RecordType::A).unwrap();
    let orders = serde_json::json!([mesh.web.proxy.dns_address, question]);
    assert_passes(launch_self(&mesh.web, orders)).await;
    assert_ne!(mesh.web.resolve("api").await.unwrap(), REAL, "any other gets a stand-in");
}
