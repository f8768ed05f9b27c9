//! The plane's own end of TLS, with clients that are odd or broken.

use std::sync::Arc;

use borough_config::ports;
use borough_pki::tls::{self, Expected, Keyring};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};
use tokio_rustls::{TlsConnector, client::TlsStream};

use crate::mesh::*;

const ALERT: u8 = 0x15;
const REQUEST: &[u8] = b"GET /metrics HTTP/1.1\r\nHost: plane\r\nConnection: close\r\n\r\n";

async fn plane_alone() -> Mesh {
    let mut mesh = Mesh::lay_out(|_, _, _| ());
    mesh.plane = Some(mesh.sandbox.start_plane().await.unwrap());
    mesh
}

async fn dial(mesh: &Mesh) -> TcpStream {
    TcpStream::connect(mesh.sandbox.plane_address(ports::API)).await.unwrap()
}

/// A client that names no protocol, and cuts all that it sends into the smallest records.
async fn odd_client(mesh: &Mesh) -> TlsStream<TcpStream> {
    let expected = Expected::plane(mesh.sandbox.plane.trust_domain.clone());
    let config = Keyring::anonymous(mesh.trust().await).client_config(expected, tls::H2);
    let mut config = Arc::unwrap_or_clone(config);
    config.alpn_protocols.clear();
    config.max_fragment_size = Some(32);
    let connector = TlsConnector::from(Arc::new(config));
    soon(connector.connect(tls::unused_server_name(), dial(mesh).await)).await.unwrap()
}

#[tokio::test]
async fn a_garbled_hello_gets_an_alert() {
    let mesh = plane_alone().await;
    let mut socket = dial(&mesh).await;
    socket.write_all(b"\x16\x03\x01\0\x05\x01\0\0\x01?").await.unwrap();
    assert_eq!(soon(socket.read_u8()).await.unwrap(), ALERT);
}

#[tokio::test]
async fn a_hello_that_takes_too_many_bytes_is_cut_off_before_it_is_whole() {
    let mesh = plane_alone().await;
    let mut socket = dial(&mesh).await;
    let begun = b"\x16\x03\x01\0\x04\x01\0\xff\xff";
    let dribbled = [&begun[..], &b"\x16\x03\x01\0\x01\0".repeat(0xffff)].concat();
    let _ = soon(socket.write_all(&dribbled)).await;
    // Had the plane read it all, it would have answered these zeros with an alert.
    assert!(soon(socket.read_u8()).await.is_err());
}

#[tokio::test]
async fn a_client_that_changes_its_keys_gets_its_answer_and_a_proper_end() {
    let mesh = plane_alone().await;
    let mut client = odd_client(&mesh).await;
    client.get_mut().1.refresh_traffic_keys().unwrap();
    client.write_all(REQUEST).await.unwrap();
    client.flush().await.unwrap();
    let mut answer = String::new();
    soon(client.read_to_string(&mut answer)).await.unwrap();
    assert!(answer.starts_with("HTTP/1.1 401"), "{answer}");
}

#[tokio::test]
async fn a_record_that_was_not_made_with_the_clients_keys_ends_the_connection() {
    let mesh = plane_alone().await;
    let mut client = odd_client(&mesh).await;
    let forged = [&b"\x17\x03\x03\0\x20"[..], &[0; 0x20]].concat();
    client.get_mut().0.write_all(&forged).await.unwrap();
    let _ = client.write_all(REQUEST).await;
    let mut answer = Vec::new();
    let _ = soon(client.read_to_end(&mut answer)).await;
    assert_eq!(answer, b"");
}

#[tokio::test]
async fn a_client_may_speak_http2_without_having_named_it() {
    let mesh = plane_alone().await;
    let (mut client, connection) = h2::client::handshake(odd_client(&mesh).await).await.unwrap();
    tokio::spawn(connection);
    let request = http::Request::get("https://plane/metrics").body(()).unwrap();
    let (response, _) = client.send_request(request, true).unwrap();
    assert_eq!(soon(response).await.unwrap().status(), 401);
}
