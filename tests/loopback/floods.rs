//! A caller, known or not, can hold only so much, and cannot shut others out.

use std::net::SocketAddr;

use borough_config::ports;
use borough_demo::app;
use borough_pki::tls::{self, Expected, Keyring};
use hickory_proto::rr::RecordType;
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt},
    net::{TcpStream, UdpSocket},
    task::JoinSet,
};
use tokio_rustls::TlsConnector;

use crate::{mesh::*, tcp::pass, tunnel};

#[tokio::test]
async fn the_plane_drops_the_oldest_of_too_many_connections_with_no_certificate_and_serves_on() {
    let mesh = Mesh::start().await;
    let expected = Expected::plane(mesh.sandbox.plane.trust_domain.clone());
    let connector =
        TlsConnector::from(Keyring::anonymous(mesh.trust().await).client_config(expected, tls::H2));
    for port in [ports::API, ports::CONTROL] {
        // These answer pings, so only the limit can end them.
        let mut idle = JoinSet::new();
        let mut handles = Vec::new();
        for number in 0..130 {
            let stream = TcpStream::connect(mesh.sandbox.plane_address(port)).await.unwrap();
            let stream = connector.connect(tls::unused_server_name(), stream).await.unwrap();
            let (handle, connection) = h2::client::handshake(stream).await.unwrap();
            idle.spawn(async move { (number, connection.await) });
            handles.push(handle);
        }
        assert!(soon(idle.join_next()).await.unwrap().unwrap().0 < 2);
        mesh.keyring_of(&mesh.web).await;
        mesh.admin().health().await.unwrap();
    }
}

#[tokio::test]
async fn silent_connections_to_a_proxy_keep_out_neither_a_tunnel_nor_a_probe() {
    let mesh = Mesh::start().await;
    let mut silent = Vec::new();
    for (port, count) in [(ports::TUNNEL, 260), (ports::HEALTH, 70)] {
        for _ in 0..count {
            silent.push(
                TcpStream::connect(SocketAddr::from((mesh.api.address, port))).await.unwrap(),
            );
        }
    }
    let (mut client, mut server) = mesh.connection().await;
    pass(&mut client, &mut server, "x").await;
    let probe = TcpStream::connect(mesh.api.health_address()).await.unwrap();
    assert_eq!(app::get(probe, "api", "/ready").await.unwrap(), 200);

    // The first of each has been closed by now, with no wait for its time limit.

    for first in [0, 260] {
        assert_eq!(
            tokio::time::timeout(std::time::Duration::from_secs(1), silent[first].read(&mut [0]))
                .await
                .unwrap()
                .unwrap(),
            0
        );
    }
}

#[tokio::test]
async fn a_silent_name_server_ties_up_few_queries_and_meshed_names_still_resolve() {
    let mesh = Mesh::start().await;
    let silent = UdpSocket::bind(mesh.sandbox.cluster_dns()).await.unwrap();
    let app = UdpSocket::bind((mesh.web.address, 0)).await.unwrap();
    let query = mesh.web.question("elsewhere", RecordType::A).unwrap();
    let mut forwarded = 0;
    let mut datagram = [0; 512];
    for _ in 0..600 {
        app.send_to(&query, mesh.web.proxy.dns_address).await.unwrap();
        mesh.web.resolve("api").await.unwrap();
        forwarded += std::iter::from_fn(|| silent.try_recv(&mut datagram).ok()).count();
        // A query that timed out was answered, and waits no more.
        forwarded -= std::iter::from_fn(|| app.try_recv(&mut datagram).ok()).count();
    }
    assert!((1..=520).contains(&forwarded), "{forwarded}");
}

#[tokio::test]
async fn an_honest_burst_of_connections_all_get_through_on_as_few_tunnels_as_hold_them() {
    const BURST: usize = 400;
    let mesh = Mesh::start().await;
    let address = mesh.web.resolve("api").await.unwrap();

    let clients: Vec<_> = (0..BURST)
        .map(|_| std::net::TcpStream::connect((address, SERVICE_PORT)).unwrap())
        .collect();
    let mut servers = Vec::new();
    for _ in &clients {
        servers.push(soon(mesh.app.accept()).await.unwrap());
    }
    let row = mesh.api_row(|row| row.tcp.is_some_and(|tcp| tcp.open == BURST as u64)).await;
    assert_eq!((row.tcp.unwrap().failed, crate::tcp::tunnels_to_api(&mesh)), (0, 2));
}

#[tokio::test]
async fn a_pod_s_connections_to_the_plane_past_its_share_count_as_a_stranger_s() {
    let mesh = Mesh::start().await;
    let expected = Expected::plane(mesh.sandbox.plane.trust_domain.clone());
    let connector =
        TlsConnector::from(mesh.keyring_of(&mesh.web).await.client_config(expected, tls::H2));
    let mut idle = JoinSet::new();
    let mut handles = Vec::new();
    for number in 0..142 {
        let stream = TcpStream::connect(mesh.sandbox.plane_address(ports::CONTROL)).await.unwrap();
        let mut stream = connector.connect(tls::unused_server_name(), stream).await.unwrap();
        soon(stream.fill_buf()).await.unwrap();
        let (handle, connection) = h2::client::handshake(stream).await.unwrap();
        idle.spawn(async move { (number, connection.await) });
        handles.push(handle);
    }
    // Its proxy has one of the pod's two, and its member has eight more.
    assert!((9..15).contains(&soon(idle.join_next()).await.unwrap().unwrap().0));
    assert!(mesh.admin().health().await.unwrap().proxies.iter().all(|proxy| proxy.connected));
}

#[tokio::test]
async fn a_pod_that_asks_for_certificates_without_end_is_refused_and_another_is_not() {
    let mesh = Mesh::start_with(|sandbox, _, _| {
        sandbox.plane.certificates_per_second = 100.try_into().unwrap();
    })
    .await;
    let token = mesh.sandbox.folder.mint(mesh.sandbox.token_spec(&mesh.web).unwrap()).unwrap();
    let refusal = soon(async {
        loop {
            if let Err(status) = mesh.certify(&token).await {
                break status;
            }
        }
    })
    .await;
    assert_eq!(refusal.code(), tonic::Code::ResourceExhausted, "{refusal}");
    mesh.keyring_of(&mesh.api).await;
}

#[tokio::test]
async fn a_pod_has_only_so_many_tunnels_to_another_and_a_third_pod_still_gets_one() {
    let mesh = Mesh::start().await;
    let mut tunnels = Vec::new();
    let keyring = mesh.keyring_of(&mesh.web).await;
    while tunnels.len() < 200
        && let Some((tunnel, _)) = tunnel::opened(&mesh, &keyring, tls::TUNNEL, 1).await
    {
        tunnels.push(tunnel);
    }
    assert_eq!(tunnels.len(), 128);
    assert!(tunnel::open(&mesh, &mesh.keyring_of(&mesh.api).await, tls::TUNNEL, 1).await.is_some());
}
