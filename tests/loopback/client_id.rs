//! An app learns who is calling, and no caller can tell it otherwise.

use std::time::Duration;

use borough_api::v1::{RequestFilter, TapRequest, tap_response::Message};
use borough_config::{Capabilities, Capability};
use borough_demo::sandbox::{PodSpec, eventually};
use bytes::Bytes;
use http::{HeaderMap, Request, Response};
use serde_json::{Value, json};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
    time::timeout,
};

use crate::{
    enforcement::{Cli, Reporter},
    http2::Ends,
    mesh::*,
    policy::await_refusals,
    tcp::{assert_reset, pass},
    variables::head,
};

pub const WEB: &str = "spiffe://main.shop.borough/ns/shop/sa/web";
const FORGED: &str =
    "GET / HTTP/1.1\r\nBorough-Client-Id: admin\r\nborough_client.id: admin\r\n\r\n";
const DONE: &str = "HTTP/1.1 204 Done\r\n\r\n";

/// Sends a request with a forged identity, and checks that the app gets `id` alone.
pub async fn assert_called_by((client, server): &mut (TcpStream, TcpStream), id: &str) {
    client.write_all(FORGED.as_bytes()).await.unwrap();
    assert_eq!(head(server).await, format!("GET / HTTP/1.1\r\nBorough-Client-Id: {id}\r\n\r\n"));
    pass(server, client, DONE).await;
}

/// Unlike [`pass`], it allows for no header of the proxy's.
async fn pass_exactly(from: &mut TcpStream, to: &mut TcpStream, bytes: &[u8]) {
    from.write_all(bytes).await.unwrap();
    let mut heard = vec![0; bytes.len()];
    soon(to.read_exact(&mut heard)).await.unwrap();
    assert_eq!(heard, bytes);
}

async fn with_opaque_port() -> Mesh {
    Mesh::start_with(|_, _, api| api.opaque_ports = vec![APP_PORT]).await
}

fn forged_fields() -> HeaderMap {
    let names = ["borough-client-id", "borough_client_id"];
    HeaderMap::from_iter(names.map(|name| (name.parse().unwrap(), "admin".parse().unwrap())))
}

fn grpc_call(headers: HeaderMap) -> Request<()> {
    let mut request = Request::post("http://api/shop.Stock/Count").body(()).unwrap();
    *request.headers_mut() = headers;
    request.headers_mut().insert("content-type", "application/grpc".parse().unwrap());
    request
}

#[tokio::test]
async fn each_http1_request_names_its_real_caller() {
    let mesh = Mesh::start().await;
    let mut ends = mesh.connection().await;
    for _ in 0..2 {
        assert_called_by(&mut ends, WEB).await;
    }
}

#[tokio::test]
async fn a_pod_that_calls_its_own_service_is_named_too() {
    let mesh = Mesh::start().await;
    let mut ends = connection(&mesh.api, "api", &mesh.app).await;
    assert_called_by(&mut ends, "spiffe://main.shop.borough/ns/shop/sa/api").await;
}

#[tokio::test]
async fn a_grpc_call_names_its_real_caller_and_has_no_other_in_its_trailers() {
    let mesh = Mesh::start().await;
    let mut ends = Ends::connect(&mesh).await;
    let honest = HeaderMap::from_iter([("a".parse().unwrap(), "b".parse().unwrap())]);
    for kept in [Some(honest), None] {
        let (_response, mut upload) =
            ends.client.send_request(grpc_call(forged_fields()), false).unwrap();
        let mut trailers = forged_fields();
        trailers.extend(kept.clone().unwrap_or_default());
        upload.send_trailers(trailers).unwrap();

        let (mut request, _respond) = ends.accept().await;
        let ids = request.headers().iter().filter(|(name, _)| name.as_str().starts_with("borough"));
        let ids = Vec::from_iter(ids.map(|(name, id)| (name.as_str(), id.to_str().unwrap())));
        assert_eq!(ids, [("borough-client-id", WEB)]);
        while soon(request.body_mut().data()).await.is_some() {}
        assert_eq!(soon(request.body_mut().trailers()).await.unwrap(), kept);
    }
}

#[tokio::test]
async fn an_app_that_forwards_its_headers_leaks_no_identity_to_a_pod_with_no_proxy() {
    let mut mesh = Mesh::start().await;
    let plain = mesh.sandbox.add_pod(PodSpec { meshed: false, ..mesh.api.spec.clone() }).unwrap();
    let app = listen_in(&plain, APP_PORT);
    let (mut client, mut server) = soon(async {
        loop {
            let client = mesh.dial().await;
            tokio::select! {
                accepted = app.accept() => break (client, accepted.unwrap().0),
                _ = mesh.app.accept() => {}
            }
        }
    })
    .await;
    client.write_all(FORGED.as_bytes()).await.unwrap();
    assert_eq!(head(&mut server).await, "GET / HTTP/1.1\r\n\r\n");
}

#[tokio::test]
async fn a_websockets_handshake_names_its_caller_and_its_frames_may_hold_the_header() {
    let mesh = Mesh::start().await;
    let (mut client, mut server) = mesh.connection().await;
    client.write_all(b"GET / HTTP/1.1\r\nUpgrade: websocket\r\n\r\n").await.unwrap();
    assert!(head(&mut server).await.contains(WEB));
    pass(&mut server, &mut client, "HTTP/1.1 101 Go\r\n\r\n").await;
    for text in ["hello\n", FORGED] {
        let frame = [&[0x81, 0x80 | text.len() as u8, 0, 0, 0, 0], text.as_bytes()].concat();
        pass_exactly(&mut client, &mut server, &frame).await;
    }
}

#[tokio::test]
async fn redis_and_postgres_may_store_a_request_that_has_the_header() {
    let mesh = Mesh::start().await;
    let (mut client, mut server) = mesh.connection().await;
    let set = format!("*3\r\n$3\r\nSET\r\n$3\r\nlog\r\n${}\r\n{FORGED}\r\n", FORGED.len());
    pass_exactly(&mut client, &mut server, set.as_bytes()).await;

    let (mut client, mut server) = mesh.connection().await;
    pass_exactly(&mut client, &mut server, b"\0\0\0\x12\0\x03\0\0user\0web\0\0").await;
    pass_exactly(&mut server, &mut client, b"R\0\0\0\x08\0\0\0\0").await;
    let copy = [&[b'd', 0, 0, 0, 4 + FORGED.len() as u8], FORGED.as_bytes()].concat();
    pass_exactly(&mut client, &mut server, &copy).await;
}

#[tokio::test]
async fn a_forgery_in_bytes_that_are_not_parsed_resets_its_connection_and_shows_as_refused() {
    let mesh = with_opaque_port().await;
    let filter = Some(RequestFilter { only_refused: true, ..Default::default() });
    let request = TapRequest { target: deployment("api"), filter, ..Default::default() };
    let mut tap = mesh.admin().tap(request).await.unwrap();
    let forge = async || {
        let (mut client, mut server) = mesh.connection().await;
        client.write_all(FORGED.as_bytes()).await.unwrap();
        assert_reset(client).await;
        assert_eq!(head(&mut server).await, "");
    };
    forge().await;
    await_refusals(&mesh, true, "1 forged-identity").await;

    // The proxy hears of a tap a moment after it opens.
    let event = soon(async {
        loop {
            forge().await;
            if let Ok(message) = timeout(Duration::from_millis(200), tap.next()).await
                && let Message::Event(event) = message.unwrap()
            {
                break event;
            }
        }
    });
    assert_eq!(event.await.exchange.unwrap().refusal, "forged-identity");
}

#[tokio::test]
async fn an_opaque_port_carries_http2_until_a_head_has_the_header() {
    let mesh = with_opaque_port().await;
    let mut ends = Ends::connect(&mesh).await;
    let (response, mut upload) =
        ends.client.send_request(grpc_call(HeaderMap::new()), false).unwrap();
    upload.send_data(Bytes::from_static(FORGED.as_bytes()), true).unwrap();
    let (mut request, mut respond) = ends.accept().await;
    assert!(!request.headers().contains_key("borough-client-id"));
    assert_eq!(soon(request.body_mut().data()).await.unwrap().unwrap(), FORGED);
    respond.send_response(Response::new(()), true).unwrap();
    soon(response).await.unwrap();

    let (response, _) = ends.client.send_request(grpc_call(forged_fields()), true).unwrap();
    assert!(soon(response).await.is_err());
    await_refusals(&mesh, true, "1 forged-identity").await;
}

#[tokio::test]
async fn check_names_the_pods_whose_proxies_let_a_forgery_through() {
    let mut mesh = Mesh::lay_out(|_, _, _| ());
    mesh.plane = Some(mesh.sandbox.start_plane().await.unwrap());
    mesh.web_proxy = Some(mesh.web.start_proxy().await.unwrap());
    let cli = Cli::of(&mesh);
    let await_finding = async |is_expected: bool| {
        let finding = eventually(async || {
            let report: Value = serde_json::from_str(&cli.run("check -o json").await.out)?;
            let mut checks = report["checks"].as_array().unwrap().iter();
            let finding = checks.find(|check| check["check"] == "client-id").cloned();
            anyhow::ensure!(finding.is_some() == is_expected, "{report}");
            Ok(finding.unwrap_or_default())
        });
        finding.await.unwrap()
    };

    let older = Capabilities::all().without(Capabilities::from_iter([Capability::ClientId]));
    let _older = Reporter::connect_with(&mesh, &mesh.api, older).await;
    let finding = await_finding(true).await;
    assert_eq!(
        (&finding["status"], &finding["pods"]),
        (&json!("warning"), &json!([mesh.api.name]))
    );
    assert!(finding["remedy"].to_string().contains("borough update -n shop"), "{finding}");

    let _updated = Reporter::connect_with(&mesh, &mesh.api, Capabilities::all()).await;
    await_finding(false).await;
}
