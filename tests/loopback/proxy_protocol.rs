//! The header of the PROXY protocol, for callers under mutual TLS.

use std::net::Ipv4Addr;

use anyhow::{Context, ensure};
use borough_config::{Capabilities, Capability};
use borough_demo::sandbox::{Pod, ServiceSpec, eventually};
use ppp::v2::{Addresses, Header};
use serde_json::{Value, json};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};

use crate::{
    enforcement::{Cli, Reporter},
    mesh::*,
    tcp::pass,
    variables::head,
};

const SPIFFE_ID_TYPE: u8 = 0xe0;

async fn asking_mesh() -> Mesh {
    Mesh::start_with(|_, _, api| api.proxy_protocol_ports = vec![APP_PORT]).await
}

/// Reads the header, which must have the caller's address and identity.
async fn expect_header(server: &mut TcpStream, caller: &Pod, mesh: &Mesh) {
    let mut bytes = vec![0; 16];
    soon(server.read_exact(&mut bytes)).await.unwrap();
    bytes.resize(16 + usize::from(u16::from_be_bytes([bytes[14], bytes[15]])), 0);
    soon(server.read_exact(&mut bytes[16..])).await.unwrap();
    let header = Header::try_from(&bytes[..]).unwrap();

    let Addresses::IPv4(ends) = header.addresses else { panic!("{header}") };
    // Every dial on loopback comes from there. A cluster test sees a pod's own address.
    assert_eq!(ends.source_address, Ipv4Addr::LOCALHOST);
    assert_eq!((ends.destination_address, ends.destination_port), (mesh.api.address, APP_PORT));
    let id = header.tlvs().map(Result::unwrap).find(|tlv| tlv.kind == SPIFFE_ID_TYPE).unwrap();
    let expected = format!("spiffe://main.shop.borough/ns/shop/sa/{}", caller.spec.app);
    assert_eq!(String::from_utf8_lossy(&id.value), expected);
}

/// The line of `check` with this name, once it has this status.
pub async fn await_finding(cli: &Cli, check: &str, status: &str) -> Value {
    let finding = eventually(async || {
        let report: Value = serde_json::from_str(&cli.run("check -o json").await.out)?;
        let mut findings = report["checks"].as_array().into_iter().flatten();
        let finding = findings.find(|finding| finding["check"] == check);
        let finding = finding.with_context(|| report.to_string())?;
        ensure!(finding["status"] == status, "{finding}");
        Ok(finding.clone())
    });
    finding.await.unwrap()
}

#[tokio::test]
async fn a_server_that_speaks_first_has_the_header_before_its_client_says_anything() {
    let mesh = asking_mesh().await;
    let (mut client, mut server) = mesh.connection().await;
    expect_header(&mut server, &mesh.web, &mesh).await;
    pass(&mut server, &mut client, "220 smtp\r\n").await;
    pass(&mut client, &mut server, "HELO\r\n").await;
}

#[tokio::test]
async fn a_callers_own_header_comes_second_at_an_opaque_port() {
    let mesh = Mesh::start_with(|_, _, api| {
        api.proxy_protocol_ports = vec![APP_PORT];
        api.opaque_ports = vec![APP_PORT];
    })
    .await;
    let forged = b"\r\n\r\n\0\r\nQUIT\n\x21\x11\0\x14\xcb\0\x71\x09\x0a\0\0\x01\x9c\x40\0\x50\xe0\0\x05admin";
    let mut client = mesh.dial().await;
    client.write_all(forged).await.unwrap();
    let mut server = soon(mesh.app.accept()).await.unwrap().0;
    expect_header(&mut server, &mesh.web, &mesh).await;
    let mut rest = vec![0; forged.len()];
    soon(server.read_exact(&mut rest)).await.unwrap();
    assert_eq!(rest, forged);
}

#[tokio::test]
async fn each_callers_requests_stay_behind_its_own_header_and_are_counted() {
    let mut mesh = asking_mesh().await;
    let (billing, _proxy) = start_pod(&mut mesh.sandbox, "shop", "billing", &[]).await;
    let mut connections = Vec::new();
    for caller in [&mesh.web, &billing] {
        let (client, mut server) = connection(caller, "api", &mesh.app).await;
        expect_header(&mut server, caller, &mesh).await;
        connections.push((format!("GET /{} HTTP/1.1\r\n", caller.spec.app), client, server));
    }
    for _ in 0..2 {
        for (line, client, server) in &mut connections {
            client.write_all(format!("{line}Host: api\r\n\r\n").as_bytes()).await.unwrap();
            let heard = head(server).await;
            assert!(heard.starts_with(line.as_str()), "{heard}");
            pass(server, client, "HTTP/1.1 204 Done\r\n\r\n").await;
        }
    }
    mesh.api_row(|row| row.requests == 4).await;
}

#[tokio::test]
async fn http2_follows_the_header() {
    let mesh = asking_mesh().await;
    let (client, mut server) = mesh.connection().await;
    let (mut sender, driver) = soon(h2::client::handshake(client)).await.unwrap();
    tokio::spawn(driver);
    let request = http::Request::get("http://api/cart").body(()).unwrap();
    let _response = sender.send_request(request, true).unwrap();

    expect_header(&mut server, &mesh.web, &mesh).await;
    let mut server = soon(h2::server::handshake(server)).await.unwrap();
    let (request, _respond) = soon(server.accept()).await.unwrap().unwrap();
    assert_eq!(request.uri().path(), "/cart");
}

#[tokio::test]
async fn a_port_that_is_not_listed_gets_no_header() {
    const OTHER_PORT: u16 = APP_PORT + 1;
    let mesh = Mesh::start_with(|sandbox, _, api| {
        sandbox.put_service(ServiceSpec::of("api", SERVICE_PORT, OTHER_PORT)).unwrap();
        api.proxy_protocol_ports = vec![APP_PORT];
    })
    .await;
    let other = listen_in(&mesh.api, OTHER_PORT);
    let (mut client, mut server) = connection(&mesh.web, "api", &other).await;
    pass(&mut client, &mut server, "\0first").await;
}

#[tokio::test]
async fn check_fails_until_the_proxy_is_new_enough_to_send_the_header() {
    let mut mesh = Mesh::lay_out(|_, _, api| api.proxy_protocol_ports = vec![APP_PORT]);
    mesh.plane = Some(mesh.sandbox.start_plane().await.unwrap());
    let cli = Cli::of(&mesh);
    let older = Capabilities::all().without(Capabilities::from_iter([Capability::ProxyProtocol]));
    let _older = Reporter::connect_with(&mesh, &mesh.api, older).await;
    let finding = await_finding(&cli, "proxy-protocol", "failed").await;
    assert_eq!(finding["state"], "needsNewerProxy");
    assert_eq!(finding["pods"], json!([mesh.api.name]));
    assert!(finding["remedy"].to_string().contains("borough update -n shop"), "{finding}");

    let _updated = Reporter::connect_with(&mesh, &mesh.api, Capabilities::all()).await;
    assert_eq!(await_finding(&cli, "proxy-protocol", "ok").await["ports"], json!([APP_PORT]));
}
