//! Connections to an app that serve one caller's connections in turn, through two real proxies.

use std::time::Duration;

use borough_demo::sandbox::{Pod, PodSpec};
use borough_pki::ca::AdminCommand;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};

use crate::{
    ca::order,
    mesh::*,
    named_server::GET,
    policy::{apply, assert_forbidden},
    tcp::assert_reset,
    variables::head,
};

/// However slow the machine is, all calls then come in quick succession.
const KEEP_TIME: Duration = Duration::from_secs(3600);
const STAYS: &str = "HTTP/1.1 204 Done\r\n\r\n";
const CLOSES: &str = "HTTP/1.1 204 Done\r\nConnection: close\r\n\r\n";

async fn start(adjust_api: impl FnOnce(&mut PodSpec)) -> Mesh {
    let mut mesh = Mesh::lay_out(|_, _, api| adjust_api(api));
    mesh.web.proxy.keep_time = KEEP_TIME;
    mesh.plane = Some(mesh.sandbox.start_plane().await.unwrap());
    mesh.api_proxy = Some(mesh.api.start_proxy().await.unwrap());
    mesh.web_proxy = Some(mesh.web.start_proxy().await.unwrap());
    mesh
}

/// A new connection with one request, which asks to close.
async fn ask(caller: &Pod) -> TcpStream {
    let mut client = caller.connect("api", SERVICE_PORT).await.unwrap();
    client.write_all(GET.as_bytes()).await.unwrap();
    client
}

/// Plays an app that closes only if it is asked to. Returns the head that it has heard.
async fn answer(mut client: TcpStream, server: &mut TcpStream) -> String {
    let heard = soon(head(server)).await;
    if heard.contains("connection: close") {
        server.write_all(CLOSES.as_bytes()).await.unwrap();
        server.shutdown().await.unwrap();
    } else {
        server.write_all(STAYS.as_bytes()).await.unwrap();
    }
    let mut response = String::new();
    soon(client.read_to_string(&mut response)).await.unwrap();
    assert_eq!(response, CLOSES);
    heard
}

async fn call_on_new_connection(mesh: &Mesh, caller: &Pod) -> TcpStream {
    let client = ask(caller).await;
    let (mut server, _) = soon(mesh.app.accept()).await.unwrap();
    answer(client, &mut server).await;
    server
}

/// Takes the app through its trial, in six calls. Returns its end of the connection that is then kept.
async fn kept_connection(mesh: &Mesh, caller: &Pod) -> TcpStream {
    for _ in 0..2 {
        call_on_new_connection(mesh, caller).await;
    }
    let mut on_trial = call_on_new_connection(mesh, caller).await;
    call_on_new_connection(mesh, caller).await;
    answer(ask(caller).await, &mut on_trial).await;
    call_on_new_connection(mesh, caller).await
}

#[tokio::test]
async fn each_connection_of_a_caller_counts_though_the_app_sees_fewer() {
    let mesh = start(|_| ()).await;
    let mut kept = kept_connection(&mesh, &mesh.web).await;
    for _ in 0..4 {
        answer(ask(&mesh.web).await, &mut kept).await;
    }
    mesh.api_row(|row| row.requests == 10 && row.tcp.is_some_and(|tcp| tcp.opened == 10)).await;
}

#[tokio::test]
async fn two_callers_never_share_a_kept_connection() {
    let mut mesh = start(|_| ()).await;
    let mut billing = mesh.sandbox.add_pod(PodSpec::meshed("billing", &[])).unwrap();
    billing.proxy.keep_time = KEEP_TIME;
    let _proxy = billing.start_proxy().await.unwrap();
    let mut of_web = kept_connection(&mesh, &mesh.web).await;
    let mut of_billing = kept_connection(&mesh, &billing).await;
    assert!(answer(ask(&mesh.web).await, &mut of_web).await.contains("/sa/web\r\n"));
    assert!(answer(ask(&billing).await, &mut of_billing).await.contains("/sa/billing\r\n"));
}

#[tokio::test]
async fn a_revocation_ends_a_kept_connection() {
    let mesh = start(|_| ()).await;
    let kept = kept_connection(&mesh, &mesh.web).await;
    let revocation = format!("shop/pod/{}", mesh.web.uid).parse().unwrap();
    order(&mesh.sandbox, AdminCommand::Revoke { revocation, pod: None }).await.unwrap();
    assert_reset(kept).await;
}

#[tokio::test]
async fn a_kept_connection_is_no_way_around_a_new_policy() {
    let mut mesh = start(|_| ()).await;
    let mut kept = kept_connection(&mesh, &mesh.web).await;
    let only_another = "{selector: {app: api}, allow: [{from: [{serviceAccount: other}]}]}";
    apply(&mut mesh, only_another, "Enforcing").await;
    assert_forbidden(&mut mesh.dial().await, GET).await;
    let mut heard = Vec::new();
    let _ = soon(kept.read_to_end(&mut heard)).await;
    assert_eq!(heard, b"");
}

#[tokio::test]
async fn a_port_that_takes_the_proxy_protocol_gets_a_connection_for_each() {
    let mesh = start(|api| api.proxy_protocol_ports = vec![APP_PORT]).await;
    for _ in 0..6 {
        let client = ask(&mesh.web).await;
        let (mut server, _) = soon(mesh.app.accept()).await.unwrap();
        // The header's length follows its signature, its command and its family.
        soon(server.read_exact(&mut [0; 14])).await.unwrap();
        let length = server.read_u16().await.unwrap();
        server.read_exact(&mut vec![0; length.into()]).await.unwrap();
        assert!(answer(client, &mut server).await.contains("connection: close"));
    }
}
