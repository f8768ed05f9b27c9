//! Connections to an app that serve one caller's connections in turn, through two real proxies.

use std::{collections::HashMap, sync::Arc};

use borough_demo::sandbox::Pod;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
    sync::Mutex,
};

use crate::{mesh::*, named_server::GET};

/// The heads that each connection of the app has carried, by its number.
type Heard = Mutex<HashMap<usize, Vec<String>>>;

/// Makes `call` over and over while it plays an app that keeps connections open unless it is asked not to.
/// Returns what that has heard once it `is_enough`.
async fn heard_until(
    mesh: &Mesh,
    call: impl AsyncFn(),
    is_enough: impl Fn(&[Vec<String>]) -> bool,
) -> Vec<Vec<String>> {
    let heard = Arc::<Heard>::default();
    let serving = async {
        for number in 0.. {
            let (stream, _) = mesh.app.accept().await.unwrap();
            tokio::spawn(answer(stream, number, heard.clone()));
        }
    };
    let calling = async {
        loop {
            call().await;
            let connections = Vec::from_iter(heard.lock().await.values().cloned());
            if is_enough(&connections) {
                return connections;
            }
        }
    };
    tokio::select! {
        () = serving => unreachable!(),
        connections = soon(calling) => connections,
    }
}

async fn answer(mut stream: TcpStream, number: usize, heard: Arc<Heard>) {
    let mut bytes = Vec::with_capacity(1024);
    while stream.read_buf(&mut bytes).await.is_ok_and(|count| count > 0) {
        if !bytes.ends_with(b"\r\n\r\n") {
            continue;
        }
        let head = String::from_utf8_lossy(&bytes).into_owned();
        let closes = head.contains("connection: close");
        bytes.clear();
        heard.lock().await.entry(number).or_default().push(head);
        let header = if closes { "Connection: close\r\n" } else { "" };
        let response = format!("HTTP/1.1 204 Done\r\n{header}\r\n");
        if stream.write_all(response.as_bytes()).await.is_err() || closes {
            return;
        }
    }
}

async fn call(caller: &Pod) {
    let mut stream = caller.connect("api", SERVICE_PORT).await.unwrap();
    stream.write_all(GET.as_bytes()).await.unwrap();
    let mut response = String::new();
    stream.read_to_string(&mut response).await.unwrap();
    assert_eq!(response, "HTTP/1.1 204 Done\r\nConnection: close\r\n\r\n");
}

fn requests(connections: &[Vec<String>]) -> usize {
    connections.iter().map(Vec::len).sum()
}

#[tokio::test]
async fn each_connection_of_a_caller_counts_though_the_app_sees_fewer() {
    let mesh = Mesh::start().await;
    let has_reuse = |connections: &[Vec<String>]| requests(connections) > connections.len();
    let connections = heard_until(&mesh, async || call(&mesh.web).await, has_reuse).await;
    let calls = requests(&connections) as u64;
    let row =
        mesh.api_row(|row| row.requests == calls && row.tcp.is_some_and(|tcp| tcp.open == 0)).await;
    assert_eq!(row.tcp.unwrap().opened, calls);
}

#[tokio::test]
async fn two_callers_never_share_a_kept_connection() {
    let mut mesh = Mesh::start().await;
    let (billing, _proxy) = start_pod(&mut mesh.sandbox, "shop", "billing", &[]).await;
    let both = async || {
        tokio::join!(call(&mesh.web), call(&billing));
    };
    let has_reuse = |connections: &[Vec<String>]| requests(connections) > connections.len() + 4;
    for heads in heard_until(&mesh, both, has_reuse).await {
        let of_web = heads.iter().filter(|head| head.contains("/sa/web\r\n")).count();
        assert!(of_web == 0 || of_web == heads.len(), "{heads:?}");
    }
}

#[tokio::test]
async fn a_port_that_takes_the_proxy_protocol_gets_a_connection_for_each() {
    let mesh = Mesh::start_with(|_, _, api| api.proxy_protocol_ports = vec![APP_PORT]).await;
    let is_enough = |connections: &[Vec<String>]| requests(connections) == 60;
    let connections = heard_until(&mesh, async || call(&mesh.web).await, is_enough).await;
    assert!(connections.iter().all(|heads| heads[0].contains("connection: close")));
    assert_eq!(connections.len(), 60);
}
