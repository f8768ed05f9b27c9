//! What the two ends of a tunnel refuse.

use std::net::{IpAddr, Ipv4Addr};

use borough_config::ports;
use borough_demo::sandbox::{Pod, ServiceSpec};
use borough_pki::tls::{self, Keyring};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
};
use tokio_rustls::client::TlsStream;

use crate::{
    mesh::*,
    tcp::{assert_reset, pass},
};

const DATA: u8 = 2;
const END: u8 = 3;
const CLOSE: u8 = 4;
const ACCEPTED: [u8; 4] = [1, 0, 0, 0];

pub fn frame(kind: u8, session: u8, rest: &[u8]) -> Vec<u8> {
    [&[kind, session], &(rest.len() as u16).to_be_bytes(), rest].concat()
}

fn open_message(port: u16, service: &str) -> Vec<u8> {
    frame(0, 0, &[&port.to_be_bytes(), service.as_bytes()].concat())
}

async fn expect(tunnel: &mut (impl AsyncReadExt + Unpin), bytes: &[u8]) {
    let mut heard = vec![9; bytes.len()];
    soon(tunnel.read_exact(&mut heard)).await.unwrap();
    assert_eq!(heard, bytes);
}

/// The far proxy's verdict, if it gives one.
pub async fn open(
    mesh: &Mesh,
    keyring: &std::sync::Arc<Keyring>,
    alpn: &[u8],
    port: u16,
) -> Option<u8> {
    Some(opened(mesh, keyring, alpn, port).await?.1)
}

/// The same, with the tunnel.
pub async fn opened(
    mesh: &Mesh,
    keyring: &std::sync::Arc<Keyring>,
    alpn: &[u8],
    port: u16,
) -> Option<(TlsStream<TcpStream>, u8)> {
    let mut tunnel = mesh.raw_tunnel(keyring, alpn).await.ok()?;
    tunnel.write_all(&open_message(port, "shop/api")).await.ok()?;
    let verdict = soon(tunnel.read_u32()).await.ok()?;
    Some((tunnel, verdict as u8))
}

/// Dials api, and expects the proxy to reset the connection.
async fn assert_refused(mesh: &Mesh) {
    match mesh.web.connect("api", SERVICE_PORT).await {
        Ok(stream) => assert_reset(stream).await,
        Err(error) => assert!(error.to_string().contains("reset"), "{error}"),
    }
}

#[tokio::test]
async fn a_tunnel_needs_a_certificate_of_this_plane_and_a_known_protocol() {
    let (mesh, other_plane) = (Mesh::start().await, Mesh::start().await);
    let (ours, foreign) =
        (mesh.keyring_of(&mesh.web).await, other_plane.keyring_of(&other_plane.web).await);
    foreign.trust.store(mesh.trust().await.into());

    assert_eq!(open(&mesh, &foreign, tls::TUNNEL, APP_PORT).await, None);
    assert_eq!(
        open(&mesh, &Keyring::anonymous(mesh.trust().await), tls::TUNNEL, APP_PORT).await,
        None
    );
    assert_eq!(open(&mesh, &ours, b"borough/0", APP_PORT).await, None);
    let mut plaintext = TcpStream::connect((mesh.api.address, ports::TUNNEL)).await.unwrap();
    plaintext.write_all(&open_message(APP_PORT, "shop/api")).await.unwrap();
    let _ = soon(plaintext.read_to_end(&mut Vec::new())).await;
    assert!(!has_caller(&mesh.app).await);

    assert_eq!(open(&mesh, &ours, tls::TUNNEL, APP_PORT).await, Some(0));
    assert!(has_caller(&mesh.app).await);
}

#[tokio::test]
async fn a_tunnel_opens_any_port_of_the_app_and_none_of_the_proxys() {
    let mesh = Mesh::start().await;
    let keyring = mesh.keyring_of(&mesh.web).await;
    for port in [ports::TUNNEL, ports::HEALTH] {
        assert_eq!(open(&mesh, &keyring, tls::TUNNEL, port).await, Some(1), "port {port}");
    }
    assert_eq!(open(&mesh, &keyring, tls::TUNNEL, 0).await, Some(2));
    let _undeclared = listen_in(&mesh.api, APP_PORT + 1);
    assert_eq!(open(&mesh, &keyring, tls::TUNNEL, APP_PORT + 1).await, Some(0));
}

#[tokio::test]
async fn a_loopback_port_is_private_unless_listed_and_the_caller_never_seems_local() {
    let app = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await.unwrap();
    let port = app.local_addr().unwrap().port();
    let start = |listed: Vec<u16>| {
        Mesh::start_with(move |sandbox, _, api| {
            sandbox.put_service(ServiceSpec::of("api", SERVICE_PORT, port)).unwrap();
            api.loopback_ports = listed;
        })
    };
    assert_refused(&start(vec![]).await).await;
    assert!(!has_caller(&app).await);

    let mesh = start(vec![port]).await;
    let (mut client, (mut server, caller)) = (mesh.dial().await, soon(app.accept()).await.unwrap());
    assert_eq!(caller.ip(), IpAddr::from(mesh.api.address));
    pass(&mut client, &mut server, "x").await;
}

#[tokio::test]
async fn a_meshed_pod_whose_proxy_is_down_is_not_dialled_in_plaintext() {
    let mut mesh = Mesh::start().await;
    mesh.api_proxy = None;
    assert_refused(&mesh).await;
    assert!(!has_caller(&mesh.app).await);
}

#[tokio::test]
async fn another_pod_that_has_taken_over_the_address_gets_no_connection() {
    for app in ["other", "api"] {
        let mut mesh = Mesh::start().await;
        mesh.web_proxy = None;
        let mut spec = mesh.api.spec.clone();
        spec.app = app.into();
        let successor = mesh.sandbox.add_pod(spec).unwrap();
        mesh.api_proxy = None;
        let proxy = borough_proxy::Config {
            token_file: successor.proxy.token_file.clone(),
            ..mesh.api.proxy.clone()
        };
        let _impostor = Pod { proxy, ..mesh.api.clone() }.start_proxy().await.unwrap();
        mesh.web_proxy = Some(mesh.web.start_proxy().await.unwrap());

        assert_refused(&mesh).await;
        assert!(!has_caller(&mesh.app).await, "{app}");
    }
}

#[tokio::test]
async fn a_caller_cannot_book_its_traffic_to_a_service_that_does_not_select_the_pod() {
    let mesh =
        Mesh::start_with(|sandbox, _, _| sandbox.put_service(ServiceSpec::of("db", 1, 1)).unwrap())
            .await;
    let mut tunnel = mesh.raw_tunnel(&mesh.keyring_of(&mesh.web).await, tls::TUNNEL).await.unwrap();
    tunnel.write_all(&open_message(APP_PORT, "shop/db")).await.unwrap();
    mesh.api_row(|row| row.tcp.is_some_and(|tcp| tcp.opened == 1)).await;

    let target = Some(borough_api::v1::Resource {
        kind: "Service".into(),
        name: "db".into(),
        ..Default::default()
    });
    let db =
        mesh.row(borough_api::v1::StatRequest { target, ..Default::default() }, |_| true).await;
    assert_eq!(db.tcp.unwrap().opened, 0);
}

#[tokio::test]
async fn a_session_s_number_is_used_again_after_a_close_each_way() {
    let mesh = Mesh::start().await;
    let mut tunnel = mesh.raw_tunnel(&mesh.keyring_of(&mesh.web).await, tls::TUNNEL).await.unwrap();
    for _ in 0..2 {
        let call = [open_message(APP_PORT, "shop/api"), frame(DATA, 0, b"hi"), frame(END, 0, b"")];
        tunnel.write_all(&call.concat()).await.unwrap();
        let (mut server, mut heard) = (soon(mesh.app.accept()).await.unwrap().0, String::new());
        soon(server.read_to_string(&mut heard)).await.unwrap();
        assert_eq!(heard, "hi");
        server.write_all(b"ho").await.unwrap();
        drop(server);
        let answer =
            [ACCEPTED.into(), frame(DATA, 0, b"ho"), frame(END, 0, b""), frame(CLOSE, 0, b"")];
        expect(&mut tunnel, &answer.concat()).await;
        tunnel.write_all(&frame(CLOSE, 0, b"")).await.unwrap();
    }
}

#[tokio::test]
async fn a_caller_that_breaks_the_protocol_loses_its_tunnel_and_no_other_caller_does() {
    let mesh = Mesh::start().await;
    let ((mut client, mut bystander), keyring) =
        (mesh.connection().await, mesh.keyring_of(&mesh.web).await);
    let more_than_it_had = vec![7, 0, 0, 65];
    for breach in [more_than_it_had, open_message(APP_PORT, ""), frame(DATA, 1, b"x"), vec![99; 4]]
    {
        let mut tunnel = mesh.raw_tunnel(&keyring, tls::TUNNEL).await.unwrap();
        tunnel.write_all(&open_message(APP_PORT, "shop/api")).await.unwrap();
        let server = soon(mesh.app.accept()).await.unwrap().0;
        expect(&mut tunnel, &ACCEPTED).await;
        tunnel.write_all(&breach).await.unwrap();
        assert_reset(server).await;
        pass(&mut client, &mut bystander, "x").await;
    }
}

#[tokio::test]
async fn a_connection_goes_on_through_key_updates_and_ends_at_a_forged_record() {
    let mesh = Mesh::start().await;
    let mut tunnel = mesh.raw_tunnel(&mesh.keyring_of(&mesh.web).await, tls::TUNNEL).await.unwrap();
    tunnel.write_all(&open_message(APP_PORT, "shop/api")).await.unwrap();
    let mut server = soon(mesh.app.accept()).await.unwrap().0;
    expect(&mut tunnel, &ACCEPTED).await;
    for round in 1..=3 {
        tunnel.get_mut().1.refresh_traffic_keys().unwrap();
        tunnel.write_all(&frame(DATA, 0, &[round])).await.unwrap();
        assert_eq!(soon(server.read_u8()).await.unwrap(), round);
        server.write_u8(round).await.unwrap();
        expect(&mut tunnel, &frame(DATA, 0, &[round])).await;
    }
    let forged = [&b"\x17\x03\x03\0\x20"[..], &[0; 0x20]].concat();
    tunnel.get_mut().0.write_all(&forged).await.unwrap();
    assert_reset(server).await;
}
