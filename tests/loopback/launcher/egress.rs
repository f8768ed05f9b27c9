//! A launched program's calls that leave the mesh.

use std::{
    io::{ErrorKind, Read, Write},
    net::{Ipv4Addr, Shutdown, SocketAddr, SocketAddrV4, TcpStream},
    path::PathBuf,
};

use borough_api::listen;
use borough_takeover::{egress::EgressSnapshot, snapshot::MeshSnapshot};
use hickory_proto::rr::RecordType;
use serde_json::{Value, json};
use socket2::{Domain, Protocol, Socket, Type};
use tempfile::NamedTempFile;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpListener,
};

use super::{dials::dial_both_ways, *};
use crate::{
    capture,
    cli::run,
    tcp::{assert_reset, pass},
    variables,
};

/// The full name of `listed.far`, which is in a namespace that is no member.
const LISTED: &str = "listed.far.svc.sandbox.test";
const PASSES: &str = "passes";
const DENIED: &str = "PermissionDenied";

/// Two servers outside the mesh. The cluster's DNS gives the first for `listed.far`.
struct Hosts {
    listed: SocketAddr,
    unlisted: SocketAddr,
    listeners: [TcpListener; 2],
}

async fn serve_hosts(mesh: &Mesh) -> Hosts {
    let [a, b, c, _] = mesh.web.address.octets();
    let [listed, unlisted] = [251, 252].map(|host| Ipv4Addr::new(a, b, c, host));
    let address_of = move |name: &str| if name.starts_with("listed.") { listed } else { unlisted };
    capture::serve_cluster_dns_with(mesh, address_of).await;
    let listeners = [listed, unlisted].map(|ip| listen::bind((ip, 0).into()).unwrap());
    let [listed, unlisted] = listeners.each_ref().map(|it| it.local_addr().unwrap());
    Hosts { listed, unlisted, listeners }
}

fn folder(mesh: &Mesh) -> PathBuf {
    mesh.web.proxy.state_dir.join(pod::TAKEOVER_FOLDER)
}

/// Returns once web's proxy holds it to this one rule.
async fn enforce(mesh: &Mesh, rule: Value) {
    let spec = json!({"selector": {"app": "web"}, "allow": [rule]});
    let metadata = json!({"name": "web"});
    let egress = json!({"apiVersion": "borough.mesh/v1", "kind": "Egress", "metadata": metadata, "spec": spec});
    let rendered = run("render -n shop -o json -", &egress.to_string()).json();
    mesh.sandbox.apply("egress", rendered["items"].as_array().unwrap().clone()).unwrap();
    eventually(async || EgressSnapshot::read(&folder(mesh)).context("no Egress")).await.unwrap();
}

/// Restarts web's proxy with an access log.
async fn log_access(mesh: &mut Mesh) -> NamedTempFile {
    let file = NamedTempFile::new().unwrap();
    mesh.web_proxy = None;
    mesh.web.proxy.access_log = Some(borough_proxy::AccessLog::to(file.reopen().unwrap()).unwrap());
    mesh.web_proxy = Some(mesh.web.start_proxy().await.unwrap());
    file
}

async fn await_line(log: &NamedTempFile, kind: &str, host: &str) -> Value {
    let line = eventually(async || {
        let log = std::fs::read_to_string(log)?;
        let mut lines = log.lines().filter_map(|line| serde_json::from_str::<Value>(line).ok());
        let found = lines.find(|line| line["type"] == kind && line["outside"]["host"] == host);
        found.with_context(|| log.clone())
    });
    line.await.unwrap()
}

/// Has the calling test, which must begin with [`dial_as_ordered`], dial each server as web's app.
async fn assert_dials(mesh: &Mesh, expected: &[(SocketAddr, &str)]) {
    assert_passes(launch_self(&mesh.web, json!(expected))).await;
}

async fn dial_as_ordered(orders: &str) {
    for (server, expected) in serde_json::from_str::<Vec<(SocketAddr, String)>>(orders).unwrap() {
        for dialled in dial_both_ways(server).await {
            let outcome =
                dialled.map_or_else(|error| format!("{:?}", error.kind()), |_| PASSES.into());
            assert_eq!(outcome, expected, "{server}");
        }
    }
}

#[tokio::test]
async fn a_call_outside_the_mesh_is_logged_by_name_with_its_bytes() {
    if let Some(server) = orders() {
        let mut stream = TcpStream::connect(server).unwrap();
        stream.write_all(b"hello").unwrap();
        stream.shutdown(Shutdown::Write).unwrap();
        assert_eq!(stream.read_to_end(&mut Vec::new()).unwrap(), 1000);
        return;
    }
    let mut mesh = mesh_with(|_, _, _| ()).await;
    let log = log_access(&mut mesh).await;
    let hosts = serve_hosts(&mesh).await;
    mesh.web.resolve("listed.far").await.unwrap();
    let app = launch_self(&mesh.web, hosts.listed);
    let mut server = soon(hosts.listeners[0].accept()).await.unwrap().0;
    soon(server.read_to_end(&mut Vec::new())).await.unwrap();
    server.write_all(&[0; 1000]).await.unwrap();
    drop(server);
    assert_passes(app).await;

    let line = await_line(&log, "connection", LISTED).await;
    assert_eq!(line["outside"]["port"], hosts.listed.port());
    // The kernel counts the server's FIN too.
    assert_eq!([&line["requestBytes"], &line["responseBytes"]], [5, 1001]);
}

#[tokio::test]
async fn a_dial_outside_the_mesh_with_no_server_is_refused_and_logged() {
    if let Some(orders) = orders() {
        return dial_as_ordered(&orders).await;
    }
    let mut mesh = mesh_with(|_, _, _| ()).await;
    let log = log_access(&mut mesh).await;
    let unserved = SocketAddr::new(serve_hosts(&mesh).await.unlisted.ip(), 17_760);
    assert_dials(&mesh, &[(unserved, "ConnectionRefused")]).await;
    await_line(&log, "failure", &unserved.ip().to_string()).await;
}

#[tokio::test]
async fn a_call_outside_the_mesh_outlives_the_proxy() {
    if let Some(server) = orders() {
        let mut stream = TcpStream::connect(server).unwrap();
        stream.read_exact(&mut [0]).unwrap();
        return;
    }
    let mut mesh = mesh_with(|_, _, _| ()).await;
    let hosts = serve_hosts(&mesh).await;
    let app = launch_self(&mesh.web, hosts.listed);
    let mut server = soon(hosts.listeners[0].accept()).await.unwrap().0;
    mesh.web_proxy = None;
    server.write_all(b"x").await.unwrap();
    assert_passes(app).await;
}

#[tokio::test]
async fn an_egress_refuses_an_unlisted_host_at_connect_by_name_and_by_address() {
    if let Some(orders) = orders() {
        return dial_as_ordered(&orders).await;
    }
    let mut mesh = mesh_with(|_, _, _| ()).await;
    let log = log_access(&mut mesh).await;
    let hosts = serve_hosts(&mesh).await;
    enforce(&mesh, json!({"hosts": [LISTED]})).await;
    let meshed = mesh.app.local_addr().unwrap();
    assert_dials(&mesh, &[(hosts.listed, DENIED), (hosts.unlisted, DENIED), (meshed, PASSES)])
        .await;
    assert!(!has_caller(&hosts.listeners[0]).await);

    let mut over_tcp = tokio::net::TcpStream::connect(mesh.web.proxy.dns_address).await.unwrap();
    capture::send(&mut over_tcp, &mesh.web.question("listed.far", RecordType::A).unwrap()).await;
    capture::receive(&mut over_tcp).await;
    mesh.web.resolve("unlisted.far").await.unwrap();
    assert_dials(&mesh, &[(hosts.listed, PASSES), (hosts.unlisted, DENIED)]).await;
    assert!(!has_caller(&hosts.listeners[1]).await);
    let line = await_line(&log, "request", "unlisted.far.svc.sandbox.test").await;
    assert_eq!(line["refusal"], json!({"reason": "egress-host", "enforced": true}));
}

#[tokio::test]
async fn an_egress_holds_for_a_mapped_address_multipath_and_fast_open() {
    const MSG_FASTOPEN: i32 = 0x2000_0000;
    if let Some(server) = orders() {
        let server: SocketAddrV4 = server.parse().unwrap();
        let mapped = TcpStream::connect((server.ip().to_ipv6_mapped(), server.port()));
        assert_eq!(mapped.unwrap_err().kind(), ErrorKind::PermissionDenied);
        let socket = |protocol| Socket::new(Domain::IPV4, Type::STREAM, Some(protocol)).unwrap();
        let multipath = socket(Protocol::MPTCP).connect(&server.into());
        assert_eq!(multipath.unwrap_err().kind(), ErrorKind::PermissionDenied);
        socket(Protocol::TCP).send_to_with_flags(b"x", &server.into(), MSG_FASTOPEN).unwrap_err();
        return;
    }
    let mesh = mesh_with(|_, _, _| ()).await;
    let hosts = serve_hosts(&mesh).await;
    enforce(&mesh, json!({"hosts": [LISTED]})).await;
    assert_passes(launch_self(&mesh.web, hosts.unlisted)).await;
    assert!(!has_caller(&hosts.listeners[1]).await);
}

#[tokio::test]
async fn an_egress_holds_while_the_proxy_is_away_or_has_not_heard_from_its_plane() {
    if let Some(orders) = orders() {
        return dial_as_ordered(&orders).await;
    }
    let mut mesh = mesh_with(|_, _, _| ()).await;
    let hosts = serve_hosts(&mesh).await;
    enforce(&mesh, json!({"hosts": [LISTED]})).await;
    mesh.web.resolve("listed.far").await.unwrap();
    eventually(async || MeshSnapshot::read(&folder(&mesh)).context("no snapshot")).await.unwrap();
    let expected = [(hosts.listed, PASSES), (hosts.unlisted, DENIED)];

    mesh.web_proxy = None;
    assert_dials(&mesh, &expected).await;
    mesh.web_proxy = Some(mesh.web.start_proxy().await.unwrap());
    assert_dials(&mesh, &expected).await;

    mesh.web_proxy = None;
    mesh.plane = None;
    mesh.web_proxy = Some(mesh.web.spawn_proxy().unwrap());
    let socket = folder(&mesh).join(pod::SOCKET_FILE);
    eventually(async || Ok(tokio::net::UnixStream::connect(&socket).await?)).await.unwrap();
    assert_dials(&mesh, &expected).await;
    assert!(!has_caller(&hosts.listeners[1]).await);
}

#[tokio::test]
async fn an_egress_holds_for_calls_through_the_proxy_variables() {
    let mesh = Mesh::start().await;
    let Hosts { listed, unlisted, listeners } = serve_hosts(&mesh).await;
    enforce(&mesh, json!({"networks": [format!("{}/32", listed.ip())]})).await;
    for (line, answer) in [
        (format!("CONNECT {listed}"), "HTTP/1.1 200 "),
        (format!("CONNECT {unlisted}"), "HTTP/1.1 403 "),
        (format!("GET http://{unlisted}/"), "HTTP/1.1 403 "),
    ] {
        // The header names a host that is listed, and counts for nothing.
        let request = format!("{line} HTTP/1.1\r\nHost: {listed}\r\n\r\n");
        let head = variables::head(&mut variables::send(&mesh, &request).await).await;
        assert!(head.starts_with(answer), "{line}: {head}");
    }
    assert!(!has_caller(&listeners[1]).await);
}

#[tokio::test]
async fn a_new_egress_resets_the_carried_connection_that_it_refuses_and_no_other() {
    let mesh = Mesh::start().await;
    let Hosts { listed, listeners, .. } = serve_hosts(&mesh).await;
    let open = async |listener: &TcpListener| {
        let request = format!("CONNECT {} HTTP/1.1\r\n\r\n", listener.local_addr().unwrap());
        let mut client = variables::send(&mesh, &request).await;
        assert!(variables::head(&mut client).await.starts_with("HTTP/1.1 200 "));
        let mut server = soon(listener.accept()).await.unwrap().0;
        pass(&mut client, &mut server, "before").await;
        (client, server)
    };
    let (mut client, mut server) = open(&listeners[0]).await;
    let (refused_client, refused_server) = open(&listeners[1]).await;

    enforce(&mesh, json!({"networks": [format!("{}/32", listed.ip())]})).await;
    assert_reset(refused_client).await;
    assert_reset(refused_server).await;
    pass(&mut client, &mut server, "after").await;
}
