//! The HTTP and CONNECT proxy behind the proxy variables.

use std::net::Ipv4Addr;

use borough_config::ports;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
};

use crate::{mesh::*, tcp::pass};

pub async fn send(mesh: &Mesh, request: &str) -> TcpStream {
    let mut client =
        TcpStream::connect((mesh.web.proxy.dns_address.ip(), ports::OUTBOUND)).await.unwrap();
    client.write_all(request.as_bytes()).await.unwrap();
    client
}

/// As much of a head as there is.
pub async fn head(stream: &mut TcpStream) -> String {
    let mut head = String::new();
    while !head.ends_with("\r\n\r\n")
        && let Ok(byte) = soon(stream.read_u8()).await
    {
        head.push(byte.into());
    }
    head
}

#[tokio::test]
async fn a_service_whose_port_clashes_is_reached_under_mtls_by_name_and_by_address() {
    let mesh = Mesh::start_with(|_, web, _| web.ports = vec![SERVICE_PORT]).await;
    for host in ["api", "api.shop", "API.shop.svc.sandbox.test.", "127.0.0.98"] {
        let mut client =
            send(&mesh, &format!("CONNECT {host}:{SERVICE_PORT} HTTP/1.1\r\n\r\nearly")).await;
        assert!(head(&mut client).await.starts_with("HTTP/1.1 200 "), "{host}");
        let (mut server, caller) = soon(mesh.app.accept()).await.unwrap();
        let mut early = [0; 5];
        server.read_exact(&mut early).await.unwrap();
        assert_eq!((caller.ip(), &early), (mesh.api.address.into(), b"early"));
        pass(&mut server, &mut client, "x").await;
    }
}

#[tokio::test]
async fn requests_go_on_as_if_there_were_no_proxy_and_may_be_upgraded() {
    let mesh = Mesh::start().await;
    let request = |path, more| {
        format!("GET http://api:{SERVICE_PORT}{path} HTTP/1.1\r\nhOsT: api\r\n{more}\r\n")
    };
    let mut client = send(&mesh, &request("/a?b", "Proxy-Authorization: secret\r\n")).await;
    let mut server = soon(mesh.app.accept()).await.unwrap().0;
    assert_eq!(head(&mut server).await, "GET /a?b HTTP/1.1\r\nhOsT: api\r\n\r\n");
    pass(&mut server, &mut client, "HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok").await;

    client
        .write_all(request("/ws", "Connection: Upgrade\r\nUpgrade: websocket\r\n").as_bytes())
        .await
        .unwrap();
    assert!(head(&mut server).await.contains("Upgrade: websocket"));
    pass(
        &mut server,
        &mut client,
        "HTTP/1.1 101 Switching Protocols\r\nUpgrade: websocket\r\n\r\nhi",
    )
    .await;
    pass(&mut client, &mut server, "ho").await;
    mesh.api_row(|row| row.requests == 2).await;
}

#[tokio::test]
async fn an_address_outside_the_mesh_is_dialled_as_it_is() {
    let mesh = Mesh::start().await;
    let outside = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await.unwrap();
    let mut client =
        send(&mesh, &format!("CONNECT {} HTTP/1.1\r\n\r\n", outside.local_addr().unwrap())).await;
    assert!(head(&mut client).await.starts_with("HTTP/1.1 200 "));
    pass(&mut client, &mut soon(outside.accept()).await.unwrap().0, "\x16\x03\x01").await;
}

#[tokio::test]
async fn what_cannot_be_carried_safely_is_refused() {
    let mut mesh = Mesh::start().await;
    mesh.api_proxy = None;
    let api = format!("api:{SERVICE_PORT}");
    let itself = format!("{}:{}", mesh.web.address, ports::OUTBOUND);
    for (line, answer) in [
        (format!("GET https://{api}/"), "HTTP/1.1 400"),
        ("GET /".to_owned(), "HTTP/1.1 400"),
        ("CONNECT api".to_owned(), "HTTP/1.1 400"),
        (format!("CONNECT {itself}"), "HTTP/1.1 502"),
        (format!("CONNECT {api}"), "HTTP/1.1 502"),
        (format!("CONNECT {}:{APP_PORT}", mesh.api.address), "HTTP/1.1 502"),
        (format!("GET http://{api}/"), ""),
    ] {
        let head = head(&mut send(&mesh, &format!("{line} HTTP/1.1\r\n\r\n")).await).await;
        assert_eq!(head.get(..12).unwrap_or_default(), answer, "{line}");
    }
    assert!(!has_caller(&mesh.app).await);
}

#[tokio::test]
async fn a_response_that_is_cut_short_does_not_seem_whole() {
    let mesh = Mesh::start().await;
    for version in ["1.0", "1.1"] {
        let request = format!("GET http://api:{SERVICE_PORT}/ HTTP/{version}\r\nHost: api\r\n\r\n");
        let mut client = send(&mesh, &request).await;
        let mut server = soon(mesh.app.accept()).await.unwrap().0;
        head(&mut server).await;
        server.write_all(b"HTTP/1.1 200 OK\r\n\r\nhalf").await.unwrap();
        assert!(head(&mut client).await.contains(" 200 "));
        server.set_zero_linger().unwrap();
        drop(server);
        let cut = soon(client.read_to_end(&mut Vec::new())).await.unwrap_err();
        assert_eq!(cut.kind(), std::io::ErrorKind::ConnectionReset, "HTTP/{version}");
    }
}
