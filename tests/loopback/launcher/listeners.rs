//! A launched program's listeners, and what becomes of a pod whose port is open.

use std::{
    fs::File,
    io::{ErrorKind, Read},
    net::{Ipv4Addr, TcpListener, TcpStream},
};

use borough_api::v1::port_coverage::State;
use borough_config::keys;
use borough_demo::{app, sandbox::ServiceSpec};
use borough_takeover::callers::{self, AppDial, CallerTable, Ends};
use serde_json::json;
use tokio::io::AsyncWriteExt;

use super::{processes::stop, *};

const BOROUGH: &str = env!("CARGO_BIN_EXE_borough");
const POLICY: &str = "{apiVersion: borough.mesh/v1, kind: Policy, metadata: {name: web}, spec: {selector: {app: web}}}";

pub(super) async fn declaring(port: u16) -> Mesh {
    mesh_with(|_, web, _| web.ports = vec![port]).await
}

/// HTTP, on all addresses.
fn serve(pod: &Pod, port: u16) -> Child {
    let words = format!("demo-app serve --http {port} --grpc 0 --greeter 0");
    launcher(pod).arg(BOROUGH).args(words.split(' ')).spawn().unwrap()
}

pub(super) async fn await_state(mesh: &Mesh, state: State) {
    await_coverage(mesh, |coverage| coverage.ports[0].state() == state).await;
}

/// From the proxy's own source address, but with no entry in its table of callers.
pub(super) async fn call_unnamed(port: u16) -> tokio::net::TcpStream {
    let socket = tokio::net::TcpSocket::new_v4().unwrap();
    socket.bind((borough_takeover::marks::PROXY_SOURCE, 0).into()).unwrap();
    socket.connect((Ipv4Addr::LOCALHOST, port).into()).await.unwrap()
}

async fn readiness(pod: &Pod) -> u16 {
    let stream = tokio::net::TcpStream::connect(pod.health_address()).await.unwrap();
    app::get(stream, "pod", pod::ENFORCED_PATH).await.unwrap()
}

async fn enforce(mesh: &mut Mesh) {
    let shop = mesh.web.namespace.clone();
    let labels = json!({keys::DOCUMENT: "policy"});
    let metadata = json!({"name": "borough.policy.web", "namespace": shop, "labels": labels});
    let data = json!({"document.yaml": POLICY});
    let carrier =
        json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": data});
    mesh.sandbox.apply("policy", vec![carrier]).unwrap();
    let guarded = eventually(async || {
        ensure!(mesh.admin().health().await?.proxies.iter().any(|proxy| proxy.is_guarded));
        Ok(())
    });
    guarded.await.unwrap();
    // So that the proxy has heard of it.
    mesh.web_proxy = None;
    mesh.web_proxy = Some(mesh.web.start_proxy().await.unwrap());
}

#[tokio::test]
async fn a_port_that_is_bound_while_the_proxy_is_away_is_taken_over_all_the_same() {
    let port = 17_721;
    let mut mesh = declaring(port).await;
    mesh.web_proxy = None;
    let app = serve(&mesh.web, port);
    eventually(async || Ok(TcpStream::connect((Ipv4Addr::LOCALHOST, port))?)).await.unwrap();
    mesh.web_proxy = Some(mesh.web.start_proxy().await.unwrap());
    await_state(&mesh, State::TakenOver).await;
    assert!(stop(app).await.success());
    await_state(&mesh, State::NotListening).await;
}

#[tokio::test]
async fn a_closed_listener_refuses_at_once_and_its_port_is_free() {
    if orders().is_some() {
        let address = TcpListener::bind("0.0.0.0:0").unwrap().local_addr().unwrap();
        assert!(address.ip().is_unspecified());
        let again = TcpListener::bind(address).unwrap();
        assert_eq!(TcpListener::bind(address).unwrap_err().kind(), ErrorKind::AddrInUse);
        drop(again);
        let refused = TcpStream::connect((Ipv4Addr::LOCALHOST, address.port())).unwrap_err();
        assert_eq!(refused.kind(), ErrorKind::ConnectionRefused);
        return;
    }
    let mesh = mesh_with(|_, _, _| ()).await;
    assert_passes(launch_self(&mesh.web, "")).await;
}

#[tokio::test]
async fn a_blocking_accept_waits_and_names_a_local_caller_as_the_kernel_does() {
    if orders().is_some() {
        let listener = TcpListener::bind("0.0.0.0:0").unwrap();
        let port = listener.local_addr().unwrap().port();
        let accepting = thread::spawn(move || listener.accept().unwrap());
        let client = TcpStream::connect((Ipv4Addr::LOCALHOST, port)).unwrap();
        let (server, caller) = accepting.join().unwrap();
        assert_eq!([caller, server.peer_addr().unwrap()], [client.local_addr().unwrap(); 2]);
        return;
    }
    let mesh = mesh_with(|_, _, _| ()).await;
    assert_passes(launch_self(&mesh.web, "")).await;
}

#[tokio::test]
async fn a_caller_that_the_proxy_has_not_named_is_shown_as_nobody_local() {
    let port = 17_722;
    if orders().is_some() {
        let listener = TcpListener::bind((Ipv4Addr::UNSPECIFIED, port)).unwrap();
        let (mut server, caller) = listener.accept().unwrap();
        assert_eq!(caller.ip(), Ipv4Addr::new(192, 0, 0, 8));
        assert_eq!(server.peer_addr().unwrap(), caller);
        server.read_exact(&mut [0]).unwrap();
        return;
    }
    let mesh = declaring(port).await;
    let app = launch_self(&mesh.web, "");
    await_state(&mesh, State::TakenOver).await;
    let mut client = call_unnamed(port).await;
    client.write_all(b"x").await.unwrap();
    assert_passes(app).await;
}

#[tokio::test]
async fn a_program_outside_the_launcher_reaches_a_service_at_the_apps_own_port() {
    let port = 17_723;
    let mesh = mesh_with(|sandbox, web, _| {
        sandbox.put_service(ServiceSpec::of("api", port, APP_PORT)).unwrap();
        web.ports = vec![port];
    })
    .await;
    let _app = serve(&mesh.web, port);
    await_state(&mesh, State::TakenOver).await;
    let _call = mesh.web.connect("api", port).await.unwrap();
    assert_eq!(soon(mesh.app.accept()).await.unwrap().1.ip(), mesh.api.address);
}

#[tokio::test]
async fn under_an_enforcing_policy_a_new_pod_with_an_open_port_does_not_become_ready() {
    let port = 17_724;
    let mut mesh = declaring(port).await;
    enforce(&mut mesh).await;
    assert_eq!(readiness(&mesh.web).await, 503, "its container has no launcher");

    let open = TcpListener::bind((Ipv4Addr::UNSPECIFIED, port)).unwrap();
    assert!(launcher(&mesh.web).args(["sleep", "0.2"]).status().await.unwrap().success());
    await_coverage(&mesh, |it| it.holds_readiness && it.ports[0].state() == State::Open).await;
    assert_eq!(readiness(&mesh.web).await, 503);

    drop(open);
    let _app = serve(&mesh.web, port);
    await_state(&mesh, State::TakenOver).await;
    assert_eq!(readiness(&mesh.web).await, 200);
}

#[tokio::test]
async fn a_pod_that_was_ready_stays_so_under_a_new_policy_and_a_new_proxy() {
    let port = 17_725;
    let mut mesh = declaring(port).await;
    let _open = TcpListener::bind((Ipv4Addr::UNSPECIFIED, port)).unwrap();
    assert_eq!(readiness(&mesh.web).await, 200);
    enforce(&mut mesh).await;
    assert_eq!(readiness(&mesh.web).await, 200);
}

/// A sandbox's proxy dials from loopback, where no caller is looked up, so this test fills the table.
#[tokio::test]
async fn a_caller_is_shown_only_for_the_address_that_the_proxy_dialled() {
    let port = 17_739;
    if orders().is_some() {
        let listener = TcpListener::bind((Ipv4Addr::UNSPECIFIED, port)).unwrap();
        let calls = [(); 2].map(|()| listener.accept().unwrap());
        assert_eq!(calls.map(|(_, caller)| caller.ip().to_string()), ["192.0.2.7", "192.0.0.8"]);
        return;
    }
    let mesh = declaring(port).await;
    let app = launch_self(&mesh.web, "");
    await_state(&mesh, State::TakenOver).await;
    let file = mesh.web.proxy.state_dir.join(pod::TAKEOVER_FOLDER).join(callers::FILE);
    let table = CallerTable(File::options().write(true).open(file).unwrap());
    let ends = Ends { caller: ([192, 0, 2, 7], 1).into(), local: ([192, 0, 2, 1], port).into() };
    let mut clients = Vec::new();
    for listed in ["127.0.0.1", "::1"] {
        let socket = tokio::net::TcpSocket::new_v4().unwrap();
        socket.bind((borough_takeover::marks::PROXY_SOURCE, 0).into()).unwrap();
        let source_port = socket.local_addr().unwrap().port();
        let dialled = std::net::SocketAddr::new(listed.parse().unwrap(), port);
        table.put(AppDial { source_port, app: dialled }, ends).unwrap();
        clients.push(socket.connect((Ipv4Addr::LOCALHOST, port).into()).await.unwrap());
    }
    assert_passes(app).await;
}
