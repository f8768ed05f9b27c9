//! Any TCP goes through as it would with no mesh.

use std::{collections::BTreeSet, io::ErrorKind, time::Duration};

use anyhow::ensure;
use borough_api::v1::EdgesRequest;
use borough_config::ports;
use borough_demo::sandbox::{PodSpec, eventually};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};

use crate::mesh::*;

/// Sends `text` one way and checks that it arrives.
pub async fn pass(from: &mut TcpStream, to: &mut TcpStream, text: &str) {
    from.write_all(text.as_bytes()).await.unwrap();
    hear(to, text).await;
}

/// Checks that exactly `text` comes next, though a request's head may have gained its caller's identity.
pub async fn hear(to: &mut TcpStream, text: &str) {
    let is_request = text.lines().next().is_some_and(|line| line.contains(" HTTP/1."));
    let Some(last_line_end) = text.find("\r\n\r\n").filter(|_| is_request) else {
        return hear_exactly(to, text).await;
    };
    let (headers, rest) = text.split_at(last_line_end + 2);
    hear_exactly(to, headers).await;
    let mut next = [0];
    soon(to.peek(&mut next)).await.unwrap();
    if next != *b"\r" {
        hear_exactly(to, "Borough-Client-Id: spiffe://").await;
        while soon(to.read_u8()).await.unwrap() != b'\n' {}
    }
    hear_exactly(to, rest).await;
}

async fn hear_exactly(to: &mut TcpStream, text: &str) {
    let mut heard = vec![0; text.len()];
    soon(to.read_exact(&mut heard)).await.unwrap();
    assert_eq!(String::from_utf8_lossy(&heard), text);
}

pub async fn assert_reset(mut stream: TcpStream) {
    assert_eq!(
        soon(stream.read_to_end(&mut Vec::new())).await.unwrap_err().kind(),
        ErrorKind::ConnectionReset
    );
}

#[tokio::test]
async fn a_server_that_speaks_first_is_heard_by_a_silent_client() {
    let mesh = Mesh::start().await;
    let (mut client, mut server) = mesh.connection().await;
    pass(&mut server, &mut client, "220 smtp\r\n").await;
    pass(&mut client, &mut server, "HELO\r\n").await;
}

#[tokio::test]
async fn after_the_client_closes_its_write_side_the_whole_reply_arrives_and_is_counted() {
    let mesh = Mesh::start().await;
    let (mut client, mut server) = mesh.connection().await;
    client.write_all(b"question").await.unwrap();
    client.shutdown().await.unwrap();
    let mut question = String::new();
    soon(server.read_to_string(&mut question)).await.unwrap();
    assert_eq!(question, "question");

    let (reply, mut heard): (Vec<u8>, _) =
        ((0..3_000_000u32).map(|n| (n % 251) as u8).collect(), Vec::new());
    let answer = async {
        server.write_all(&reply).await?;
        server.shutdown().await
    };
    soon(async { tokio::try_join!(answer, client.read_to_end(&mut heard)) }).await.unwrap();
    assert!(heard == reply);

    let row = mesh.api_row(|row| row.tcp.is_some_and(|tcp| tcp.opened == 1 && tcp.open == 0)).await;
    let tcp = row.tcp.unwrap();
    assert_eq!((row.requests, tcp.request_bytes, tcp.response_bytes), (0, 8, 3_000_000));
}

#[tokio::test]
async fn bulk_data_flows_both_ways_at_once() {
    let mesh = Mesh::start().await;
    let (mut client, mut server) = mesh.connection().await;
    tokio::spawn(async move {
        let (mut from, mut to) = server.split();
        tokio::io::copy(&mut from, &mut to).await
    });
    let (sent, mut echoed): (Vec<u8>, _) =
        ((0..16_000_000u32).map(|n| (n % 253) as u8).collect(), Vec::new());
    let (mut from, mut to) = client.split();
    let send = async {
        to.write_all(&sent).await?;
        to.shutdown().await
    };
    soon(async { tokio::try_join!(send, from.read_to_end(&mut echoed)) }).await.unwrap();
    assert!(echoed == sent);
}

#[tokio::test]
async fn a_reset_or_a_dead_proxy_reaches_the_other_app_as_a_reset_and_not_as_an_end() {
    let mut mesh = Mesh::start().await;
    for client_resets in [true, false] {
        let (mut client, mut server) = mesh.connection().await;
        pass(&mut client, &mut server, "half of it").await;
        let (resetting, other) = if client_resets { (client, server) } else { (server, client) };
        resetting.set_zero_linger().unwrap();
        drop(resetting);
        assert_reset(other).await;
    }
    let (mut client, mut server) = mesh.connection().await;
    pass(&mut server, &mut client, "half of it").await;
    mesh.api_proxy = None;
    assert_reset(client).await;
}

#[tokio::test]
async fn http1_passes_byte_for_byte_through_a_continue_and_an_upgrade() {
    let mesh = Mesh::start().await;
    let (mut client, mut server) = mesh.connection().await;
    let head = "PUT /a HTTP/1.1\r\nhOsT: api\r\nExpect: 100-continue\r\nContent-Length: 4\r\n\r\n";
    pass(&mut client, &mut server, head).await;
    pass(&mut server, &mut client, "HTTP/1.1 100 Continue\r\n\r\n").await;
    pass(&mut client, &mut server, "body").await;
    pass(&mut server, &mut client, "HTTP/1.1 503 Busy\r\nContent-Length: 0\r\n\r\n").await;
    pass(
        &mut client,
        &mut server,
        "GET /ws HTTP/1.1\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n",
    )
    .await;
    pass(
        &mut server,
        &mut client,
        "HTTP/1.1 101 Switching\r\nUpgrade: websocket\r\n\r\n\x01\x02hi",
    )
    .await;
    pass(&mut client, &mut server, "\x01\x02ho").await;

    let row = mesh.api_row(|row| row.requests >= 2).await;
    assert_eq!((row.requests, row.failures, row.tcp.unwrap().open), (2, 1, 1));
}

/// Those that have closed are listed too, for a minute.
pub fn tunnels_to_api(mesh: &Mesh) -> usize {
    let far_end =
        format!("{:08X}:{:04X}", u32::from_ne_bytes(mesh.api.address.octets()), ports::TUNNEL);
    let sockets = std::fs::read_to_string("/proc/net/tcp").unwrap();
    let fields =
        sockets.lines().map(|socket| Vec::from_iter(socket.split_whitespace().skip(1).take(2)));
    fields.filter(|ends| ends[1] == far_end).collect::<BTreeSet<_>>().len()
}

#[tokio::test]
async fn connections_share_a_tunnel_and_those_that_stall_or_are_reset_disturb_no_other() {
    let mesh = Mesh::start().await;
    let (mut client, mut server) = mesh.connection().await;
    let mut stalled = Vec::new();
    for _ in 0..20 {
        stalled.push(mesh.connection().await);
    }
    assert_eq!(tunnels_to_api(&mesh), 1);
    let fill = async |stream: &mut TcpStream| {
        while tokio::time::timeout(Duration::from_secs(1), stream.write_all(&[0; 65_536]))
            .await
            .is_ok()
        {}
    };
    let ends = stalled[..3].iter_mut().flat_map(|(client, server)| [client, server]);
    futures::future::join_all(ends.map(fill)).await;
    loop {
        pass(&mut client, &mut server, "up").await;
        pass(&mut server, &mut client, "down").await;
        let Some((reset, _server)) = stalled.pop() else { break };
        reset.set_zero_linger().unwrap();
    }
}

#[tokio::test]
async fn an_upload_arrives_whole_though_its_client_and_that_proxy_are_gone_before_the_app_reads() {
    let mut mesh = Mesh::start().await;
    let (mut client, mut server) = mesh.connection().await;
    server.shutdown().await.unwrap();
    client.write_all(&[7; 50_000]).await.unwrap();
    soon(client.read_to_end(&mut Vec::new())).await.unwrap();
    drop(client);
    mesh.api_row(|row| row.tcp.is_some_and(|tcp| tcp.opened == 1 && tcp.open == 0)).await;
    mesh.web_proxy = None;
    assert_eq!(soon(server.read_to_end(&mut Vec::new())).await.unwrap(), 50_000);
}

#[tokio::test]
async fn a_connection_survives_an_idle_tunnel_whose_far_proxy_restarted() {
    let mut mesh = Mesh::start().await;
    for _ in 0..2 {
        let (mut client, mut server) = mesh.connection().await;
        pass(&mut client, &mut server, "x").await;
        drop(server);
        soon(client.read_to_end(&mut Vec::new())).await.unwrap();
        drop(client);
        mesh.api_row(|row| row.tcp.is_some_and(|tcp| tcp.opened > 0 && tcp.open == 0)).await;
        mesh.api_proxy = None;
        mesh.api_proxy = Some(mesh.api.start_proxy().await.unwrap());
    }
}

#[tokio::test]
async fn an_endpoint_that_cannot_be_reached_is_passed_over() {
    let mesh =
        Mesh::start_with(|sandbox, _, api| drop(sandbox.add_pod(api.clone()).unwrap())).await;
    for _ in 0..20 {
        let (mut client, mut server) = mesh.connection().await;
        pass(&mut client, &mut server, "x").await;
    }
}

#[tokio::test]
async fn a_pod_with_no_proxy_behind_a_meshed_service_is_called_in_plaintext_and_edges_says_so() {
    let mut mesh = Mesh::start().await;
    let address = mesh.web.resolve("api").await.unwrap();
    let plain = mesh.sandbox.add_pod(PodSpec { meshed: false, ..mesh.api.spec.clone() }).unwrap();
    let app = listen_in(&plain, APP_PORT);
    let (mut client, mut server) = soon(async {
        loop {
            let client = TcpStream::connect((address, SERVICE_PORT)).await.unwrap();
            tokio::select! {
                accepted = app.accept() => break (client, accepted.unwrap().0),
                _ = mesh.app.accept() => {}
            }
        }
    })
    .await;
    pass(&mut client, &mut server, "x").await;

    let admin = mesh.admin();
    eventually(async || {
        let edges = admin.edges(EdgesRequest::default()).await?.edges;
        ensure!(
            edges
                .iter()
                .any(|edge| edge.client_spiffe_id.is_empty() && edge.server_spiffe_id.is_empty())
        );
        Ok(())
    })
    .await
    .unwrap();
}

#[tokio::test]
async fn a_client_that_dies_with_both_directions_full_frees_the_server() {
    let mesh = Mesh::start().await;
    let (mut client, mut server) = mesh.connection().await;
    let echo = tokio::spawn(async move {
        let (mut from, mut to) = server.split();
        tokio::io::copy(&mut from, &mut to).await
    });
    let chunk = [0; 65_536];
    while tokio::time::timeout(Duration::from_secs(1), client.write_all(&chunk)).await.is_ok() {}
    drop(client);
    assert!(soon(echo).await.unwrap().is_err());
    mesh.api_row(|row| row.tcp.is_some_and(|tcp| tcp.opened == 1 && tcp.open == 0)).await;
}

#[tokio::test]
async fn an_opaque_port_carries_http_of_either_version_untouched_and_counts_no_request() {
    let mesh = Mesh::start_with(|_, _, api| api.opaque_ports = vec![APP_PORT]).await;
    for opening in ["PRI * HTTP/2.0\r\n\r\nSM\r\n\r\nno frame at all", "GET / HTTP/1.1\r\n\r\n"] {
        let (mut client, mut server) = mesh.connection().await;
        pass(&mut client, &mut server, opening).await;
        pass(&mut server, &mut client, "HTTP/1.1 204 Done\r\n\r\n").await;
    }
    let row = mesh.api_row(|row| row.tcp.is_some_and(|tcp| tcp.opened == 2 && tcp.open == 0)).await;
    assert_eq!(row.requests, 0);
}

#[tokio::test]
async fn a_request_on_a_kept_connection_that_the_app_has_closed_is_not_lost() {
    let request = "POST / HTTP/1.1\r\nContent-Length: 1\r\n\r\na";
    let response = "HTTP/1.1 204 Done\r\n\r\n";
    let mesh = Mesh::start().await;
    let (mut client, mut server) = mesh.connection().await;
    for _ in 0..5 {
        pass(&mut client, &mut server, request).await;
        pass(&mut server, &mut client, response).await;
        tokio::time::sleep(Duration::from_millis(200)).await;

        // The client writes before the close can have reached it.
        server.shutdown().await.unwrap();
        client.write_all(request.as_bytes()).await.unwrap();
        assert_eq!(soon(server.read_to_end(&mut Vec::new())).await.unwrap(), 0);
        server = soon(mesh.app.accept()).await.unwrap().0;
        hear(&mut server, request).await;
        pass(&mut server, &mut client, response).await;
    }
}
