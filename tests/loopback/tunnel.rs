//! What the two ends of a tunnel refuse.

use std::net::{IpAddr, Ipv4Addr};

use borough_config::ports;
use borough_demo::sandbox::{Pod, ServiceSpec};
use borough_pki::tls::{self, ClientCertificate, Keyring};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
};
use tokio_rustls::{TlsAcceptor, client::TlsStream};

use crate::{
    mesh::*,
    tcp::{assert_reset, pass},
};

const OPEN: u8 = 0;
const DATA: u8 = 2;
const END: u8 = 3;
const CLOSE: u8 = 4;
const DESTINATION: u8 = 0x02;
const SERVICE: u8 = 0x81;
const ACCEPTED: [u8; 4] = [1, 0, 0, 0];

fn frame(kind: u8, session: u8, rest: &[u8]) -> Vec<u8> {
    [&[kind, session], &(rest.len() as u16).to_be_bytes(), rest].concat()
}

/// An open with the port, and then these tagged fields.
pub fn open_frame(session: u8, port: u16, fields: &[(u8, &[u8])]) -> Vec<u8> {
    let mut body = [&[1, 0, 2][..], &port.to_be_bytes()].concat();
    for (tag, value) in fields {
        body.push(*tag);
        body.extend((value.len() as u16).to_be_bytes());
        body.extend(*value);
    }
    frame(OPEN, session, &body)
}

pub fn open_message(port: u16, service: &str) -> Vec<u8> {
    open_frame(0, port, &[(SERVICE, service.as_bytes())])
}

fn open_of_version_2() -> Vec<u8> {
    frame(OPEN, 0, &[&APP_PORT.to_be_bytes()[..], b"shop/api"].concat())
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
    let mesh = Mesh::start().await;
    let other_plane = Mesh::start().await;
    let ours = mesh.keyring_of(&mesh.web).await;
    let foreign = other_plane.keyring_of(&other_plane.web).await;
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
    let mut client = mesh.dial().await;
    let (mut server, caller) = soon(app.accept()).await.unwrap();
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
        let mut server = soon(mesh.app.accept()).await.unwrap().0;
        let mut heard = String::new();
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
    let (mut client, mut bystander) = mesh.connection().await;
    let keyring = mesh.keyring_of(&mesh.web).await;
    let more_than_it_had = vec![7, 0, 0, 65];
    for breach in
        [more_than_it_had, open_message(APP_PORT, ""), frame(DATA, 1, b"x"), frame(99, 1, b"")]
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

#[tokio::test]
async fn a_proxy_that_speaks_only_version_2_can_call() {
    let mesh = Mesh::start().await;
    let keyring = mesh.keyring_of(&mesh.web).await;
    let mut tunnel = mesh.raw_tunnel(&keyring, b"borough/2").await.unwrap();
    tunnel.write_all(&[open_of_version_2(), frame(DATA, 0, b"?")].concat()).await.unwrap();
    let mut server = soon(mesh.app.accept()).await.unwrap().0;
    assert_eq!(soon(server.read_u8()).await.unwrap(), b'?');
    server.write_all(b"!").await.unwrap();
    expect(&mut tunnel, &[ACCEPTED.into(), frame(DATA, 0, b"!")].concat()).await;
}

/// Stands in for api's proxy with these protocols, and checks the open that web's proxy sends.
async fn assert_called_with(protocols: &[&[u8]], open: impl Fn(&Pod) -> Vec<u8>) {
    let mut mesh = Mesh::start().await;
    mesh.api_proxy = None;
    let keyring = mesh.keyring_of(&mesh.api).await;
    let config = keyring.server_config(ClientCertificate::Required, b"");
    let mut config = std::sync::Arc::unwrap_or_clone(config);
    config.alpn_protocols = protocols.iter().map(|name| name.to_vec()).collect();
    let listener = listen_in(&mesh.api, ports::TUNNEL);

    let serve = async {
        let socket = soon(listener.accept()).await.unwrap().0;
        let acceptor = TlsAcceptor::from(std::sync::Arc::new(config));
        let mut tunnel = soon(acceptor.accept(socket)).await.unwrap();
        expect(&mut tunnel, &open(&mesh.api)).await;
        tunnel.write_all(&[ACCEPTED.into(), frame(DATA, 0, b"!")].concat()).await.unwrap();
        tunnel
    };
    let (mut client, _tunnel) = tokio::join!(mesh.dial(), serve);
    assert_eq!(soon(client.read_u8()).await.unwrap(), b'!');
}

#[tokio::test]
async fn a_proxy_that_speaks_only_version_2_can_be_called() {
    assert_called_with(&[b"borough/2"], |_| open_of_version_2()).await;
}

#[tokio::test]
async fn a_caller_names_the_pod_that_it_wants() {
    let open = |api: &Pod| {
        let fields = [(DESTINATION, api.uid.as_str().as_bytes()), (SERVICE, b"shop/api")];
        open_frame(0, APP_PORT, &fields)
    };
    assert_called_with(&[b"borough/3", b"borough/2"], open).await;
}

#[tokio::test]
async fn an_open_for_another_pod_or_with_an_unknown_critical_field_is_refused_alone() {
    let mesh = Mesh::start().await;
    let mut tunnel = mesh.raw_tunnel(&mesh.keyring_of(&mesh.web).await, tls::TUNNEL).await.unwrap();
    let another_pod = (DESTINATION, mesh.web.uid.as_str().as_bytes());
    for (session, field, refusal) in [(1, another_pod, 5), (2, (0x7f, b"later"), 6)] {
        tunnel.write_all(&open_frame(session, APP_PORT, &[field])).await.unwrap();
        expect(&mut tunnel, &[1, session, 0, refusal, CLOSE, session, 0, 0]).await;
    }
    assert!(!has_caller(&mesh.app).await);

    let fields = [(DESTINATION, mesh.api.uid.as_str().as_bytes()), (0xf0, b"later")];
    tunnel.write_all(&open_frame(0, APP_PORT, &fields)).await.unwrap();
    expect(&mut tunnel, &ACCEPTED).await;
}

#[tokio::test]
async fn an_unknown_frame_costs_at_most_its_own_session() {
    let mesh = Mesh::start().await;
    let mut tunnel = mesh.raw_tunnel(&mesh.keyring_of(&mesh.web).await, tls::TUNNEL).await.unwrap();
    let mut servers = Vec::new();
    for session in [0, 1] {
        tunnel.write_all(&open_frame(session, APP_PORT, &[])).await.unwrap();
        servers.push(soon(mesh.app.accept()).await.unwrap().0);
        expect(&mut tunnel, &[1, session, 0, 0]).await;
    }
    let optional = frame(0xf0, 0, b"later");
    let critical = frame(0x7f, 1, b"later");
    tunnel.write_all(&[optional, critical, frame(DATA, 0, b"?")].concat()).await.unwrap();
    assert_reset(servers.pop().unwrap()).await;
    expect(&mut tunnel, &frame(CLOSE, 1, b"")).await;
    assert_eq!(soon(servers[0].read_u8()).await.unwrap(), b'?');
}
