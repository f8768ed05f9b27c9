//! Stat and tap, from a request in one pod to the reader.

use std::time::{Duration, SystemTime};

use anyhow::ensure;
use borough_api::{
    ClientError, Heard, Tap, Token,
    v1::{
        EdgesRequest, HealthRequest, RenewRequest, RequestFilter, Resource, RouteStatRequest,
        StatRequest, TapEvent, TapRequest, stat_request::Peer,
        stat_service_client::StatServiceClient, tap_response::Message,
        tap_service_client::TapServiceClient,
    },
};
use borough_cluster::{folder::TokenSpec, model::Account};
use borough_config::{Right, ports};
use borough_demo::sandbox::eventually;
use borough_pki::tls::Keyring;
use tokio::net::TcpStream;
use tonic::Code;

use crate::{mesh::*, tcp::pass};

async fn exchange((client, server): &mut (TcpStream, TcpStream), head: &str) {
    pass(client, server, &format!("{head}\r\n\r\n")).await;
    pass(server, client, "HTTP/1.1 200 OK\r\nSet-Cookie: s3cret\r\nContent-Length: 0\r\n\r\n")
        .await;
}

/// Repeats a request until the tap shows one, since the proxies hear of a tap a moment after it opens.
pub async fn first_event(
    tap: &mut Tap,
    connection: &mut (TcpStream, TcpStream),
    head: &str,
) -> TapEvent {
    soon(async {
        loop {
            exchange(connection, head).await;
            if let Ok(Ok(Message::Event(event))) =
                tokio::time::timeout(Duration::from_millis(100), tap.next()).await
            {
                return event;
            }
        }
    })
    .await
}

/// A ticket with `seconds_left` of its 60.
fn ticket(mesh: &Mesh, right: Right, seconds_left: u64) -> Token {
    let plane = &mesh.sandbox.plane.plane;
    let account = Account {
        namespace: plane.namespace.clone(),
        name: plane.object_name(right.role()).parse().unwrap(),
    };
    let issued = SystemTime::now() - Duration::from_secs(60 - seconds_left);
    mesh.sandbox
        .folder
        .mint(TokenSpec { issued, ..TokenSpec::new(account, plane.api_audience()) })
        .unwrap()
}

#[tokio::test]
async fn every_method_refuses_a_caller_with_no_token_even_one_with_a_proxys_certificate() {
    let mesh = Mesh::start().await;
    let channel = mesh.channel(&mesh.keyring_of(&mesh.web).await, ports::API);
    let namespace = || "shop".to_owned();
    let mut stats = StatServiceClient::new(channel.clone());
    let mut taps = TapServiceClient::new(channel);
    let refusals = [
        stats.stat(StatRequest { namespace: namespace(), ..Default::default() }).await.unwrap_err(),
        stats
            .edges(EdgesRequest { namespace: namespace(), ..Default::default() })
            .await
            .unwrap_err(),
        stats
            .route_stat(RouteStatRequest {
                calls: Some(StatRequest { namespace: namespace(), ..Default::default() }),
                ..Default::default()
            })
            .await
            .unwrap_err(),
        stats.health(HealthRequest { namespace: namespace() }).await.unwrap_err(),
        taps.tap(TapRequest { namespace: namespace(), ..Default::default() }).await.unwrap_err(),
        taps.renew(RenewRequest { tap_id: 1 }).await.unwrap_err(),
    ];
    assert_eq!(refusals.map(|status| status.code()), [Code::Unauthenticated; 6]);
}

#[tokio::test]
async fn a_client_sends_no_ticket_to_a_plane_with_another_ca() {
    let mesh = Mesh::start().await;
    let other = Mesh::start().await;
    let misled = mesh.admin().with_address(&other.sandbox.plane_address(ports::API).to_string());
    let error = misled.health().await.unwrap_err();
    assert!(
        matches!(&error, ClientError::Unreachable { cause, .. } if cause.contains("does not verify")),
        "{error}"
    );
}

#[tokio::test]
async fn a_tap_names_both_ends_and_shows_no_secret_and_no_control_character() {
    let mesh = Mesh::start().await;
    let admin = mesh.admin();
    let mut tap =
        admin.tap(TapRequest { target: deployment("api"), ..Default::default() }).await.unwrap();
    let head = "GET /a\u{9b}2J\u{202e}?key=s3cret HTTP/1.1\r\nHost: api\r\nAuthorization: Bearer s3cret\r\nCookie: s3cret";
    let event = first_event(&mut tap, &mut mesh.connection().await, head).await;

    assert!(!format!("{event:?}").contains("s3cret"), "{event:?}");
    let client = event.client.unwrap();
    let server = event.server.unwrap();
    let exchange = event.exchange.unwrap();
    assert_eq!(
        (
            exchange.method.as_str(),
            exchange.authority.as_str(),
            exchange.path.as_str(),
            exchange.status
        ),
        ("GET", "api", "/a2J", 200)
    );
    assert_eq!([client.pod, server.pod], [mesh.web.name.clone(), mesh.api.name.clone()]);
    assert_eq!(client.spiffe_id, "spiffe://main.shop.borough/ns/shop/sa/web");
}

#[tokio::test]
async fn a_tap_accounts_for_every_matching_request_that_it_does_not_show() {
    let mesh = Mesh::start().await;
    let admin = mesh.admin();
    let mut connection = mesh.connection().await;
    let narrow = |prefix: &str| TapRequest {
        target: deployment("api"),
        filter: Some(RequestFilter { path_prefix: prefix.into(), ..Default::default() }),
        max_per_second: 2,
        ..Default::default()
    };
    let mut tap = admin.tap(narrow("/wanted")).await.unwrap();
    // Orders come as one list, so a proxy that serves the later tap serves the earlier one too.
    first_event(
        &mut admin.tap(narrow("/later")).await.unwrap(),
        &mut connection,
        "GET /later HTTP/1.1",
    )
    .await;
    for _ in 0..300 {
        exchange(&mut connection, "GET /wanted HTTP/1.1").await;
        exchange(&mut connection, "GET /other HTTP/1.1").await;
    }

    let mut shown = 0;
    let mut dropped = 0;
    while shown + dropped < 300 {
        match soon(tap.next()).await.unwrap() {
            Message::Event(event) => shown += u64::from(event.exchange.unwrap().path == "/wanted"),
            Message::Dropped(count) => dropped += count,
            Message::UnheardProxies(count) => panic!("{count} are not heard"),
            Message::Started(started) => assert_eq!(started.proxies, 1),
        }
    }
    assert!(
        shown > 0 && dropped > 0 && shown + dropped == 300,
        "{shown} shown and {dropped} dropped"
    );
}

#[tokio::test]
async fn a_tap_ends_with_its_ticket_unless_a_tap_ticket_renews_it() {
    let mesh = Mesh::start().await;
    let mut taps =
        TapServiceClient::new(mesh.channel(&Keyring::anonymous(mesh.trust().await), ports::API));
    let short = ticket(&mesh, Right::Tap, 6);
    let request = TapRequest { namespace: "shop".into(), ..Default::default() };
    let mut opened = Vec::new();
    for _ in 0..2 {
        let mut stream = taps.tap(short.request(request.clone())).await.unwrap().into_inner();
        let Some(Message::Started(started)) = stream.message().await.unwrap().unwrap().message
        else {
            panic!()
        };
        opened.push((stream, RenewRequest { tap_id: started.tap_id }));
    }
    let [(mut renewed, first), (mut lapsing, second)] = opened.try_into().unwrap();
    taps.renew(ticket(&mesh, Right::Tap, 60).request(first)).await.unwrap();
    let with_stat = taps.renew(ticket(&mesh, Right::Stat, 60).request(second)).await;
    assert_eq!(with_stat.unwrap_err().code(), Code::PermissionDenied);

    assert_eq!(soon(lapsing.message()).await.unwrap_err().code(), Code::Unauthenticated);
    exchange(&mut mesh.connection().await, "GET / HTTP/1.1").await;
    assert!(matches!(
        soon(renewed.message()).await.unwrap().unwrap().message,
        Some(Message::Event(_))
    ));
}

#[tokio::test]
async fn revoking_a_grant_ends_an_open_tap_whichever_proof_it_uses() {
    let mesh = Mesh::start().await;
    mesh.sandbox.grant(Right::Tap, "vic").unwrap();
    let by_ticket = mesh.sandbox.client("vic");
    let by_token =
        mesh.sandbox.client("vic").with_token(mesh.sandbox.folder.user_token("vic").unwrap());
    let mut taps = [
        by_ticket.tap(TapRequest::default()).await.unwrap(),
        by_token.tap(TapRequest::default()).await.unwrap(),
    ];
    mesh.sandbox.revoke(Right::Tap, "vic").unwrap();
    for tap in &mut taps {
        assert!(matches!(tap.next().await, Ok(Message::Started(_))));
        let error = soon(tap.next()).await.unwrap_err().to_string();
        assert!(
            error.contains("borough grant tap -n shop --plane shop/main --user vic"),
            "{error}"
        );
    }
}

#[tokio::test]
async fn a_proxy_that_stops_carries_the_last_reply_and_reports_it() {
    let mut mesh = Mesh::start().await;
    let (mut client, mut server) = mesh.connection().await;
    pass(&mut client, &mut server, "GET / HTTP/1.1\r\n\r\n").await;
    let proxy = mesh.api_proxy.take().unwrap();
    let health = mesh.api.health_address();
    let finish = async {
        eventually(async || {
            ensure!(TcpStream::connect(health).await.is_err());
            Ok(())
        })
        .await
        .unwrap();
        pass(&mut server, &mut client, "HTTP/1.1 204 Done\r\n\r\n").await;
        drop((client, server));
    };
    tokio::join!(proxy.stop(), finish).0.unwrap();

    let row = mesh.api_row(|_| true).await;
    assert_eq!((row.requests, row.failures), (1, 0));
}

#[tokio::test]
async fn a_deleted_pod_leaves_no_row_and_no_edge_of_its_own() {
    let mut mesh = Mesh::start().await;
    exchange(&mut mesh.connection().await, "GET / HTTP/1.1").await;
    let from_web = StatRequest {
        target: deployment("api"),
        peer: deployment("web").map(Peer::From),
        ..Default::default()
    };
    mesh.row(from_web.clone(), |row| row.requests == 1).await;

    mesh.sandbox.delete_pod(&mesh.web).unwrap();
    let admin = mesh.admin();
    let pods = Some(Resource { kind: "Pod".into(), ..Default::default() });
    eventually(async || {
        let stat = admin.stat(StatRequest { target: pods.clone(), ..Default::default() }).await?;
        let edges =
            admin.edges(EdgesRequest { target: pods.clone(), ..Default::default() }).await?;
        ensure!(!format!("{stat:?} {edges:?}").contains(&mesh.web.name));
        Ok(())
    })
    .await
    .unwrap();
    assert_eq!(mesh.row(from_web, |_| true).await.requests, 1);
}

#[tokio::test]
async fn many_open_taps_do_not_hold_up_a_clients_other_calls() {
    let mesh = Mesh::start().await;
    let admin = mesh.admin();
    let mut taps = Vec::new();
    for _ in 0..10 {
        taps.push(admin.tap(TapRequest::default()).await.unwrap());
    }
    assert_eq!(admin.health().await.unwrap().proxies.len(), 2);
}

#[tokio::test]
async fn a_callers_ninth_tap_is_refused_and_another_caller_is_not() {
    let mesh = Mesh::start().await;
    mesh.sandbox.grant(Right::Tap, "vic").unwrap();
    let client =
        |user| mesh.sandbox.client(user).with_token(mesh.sandbox.folder.user_token(user).unwrap());
    let mut taps = Vec::new();
    for _ in 0..8 {
        taps.push(client("vic").tap(TapRequest::default()).await.unwrap());
    }
    let refusal = client("vic").tap(TapRequest::default()).await.err().unwrap().to_string();
    assert!(refusal.contains("a caller can have 8 open taps"), "{refusal}");
    assert!(client(borough_demo::ADMIN).tap(TapRequest::default()).await.is_ok());
    taps.pop();
    eventually(async || Ok(client("vic").tap(TapRequest::default()).await?)).await.unwrap();
}

#[tokio::test]
async fn a_client_and_its_lasting_tap_outlive_the_plane_and_a_refusal_ends_the_tap() {
    let mut mesh = Mesh::start().await;
    mesh.sandbox.grant(Right::Tap, "vic").unwrap();
    let client = mesh.sandbox.client("vic");
    let mut tap = client.lasting_tap(TapRequest::default()).await.unwrap();
    client.health().await.unwrap();
    for _ in 0..2 {
        assert!(matches!(soon(tap.next()).await, Ok(Heard::Message(Message::Started(_)))));
        mesh.plane = None;
        assert!(matches!(soon(tap.next()).await, Ok(Heard::Gap(_))));
        mesh.plane = Some(mesh.sandbox.start_plane().await.unwrap());
        client.health().await.unwrap();
    }
    mesh.sandbox.revoke(Right::Tap, "vic").unwrap();
    assert!(soon(tap.next()).await.unwrap_err().is_refusal());
}

#[tokio::test]
async fn the_access_log_has_a_line_for_a_request_and_for_its_connection_and_no_secret() {
    let mut mesh = Mesh::start().await;
    let file = tempfile::NamedTempFile::new().unwrap();
    mesh.api_proxy = None;
    mesh.api.proxy.access_log = Some(borough_proxy::AccessLog::to(file.reopen().unwrap()).unwrap());
    mesh.api_proxy = Some(mesh.api.start_proxy().await.unwrap());
    exchange(&mut mesh.connection().await, "GET /a\"b?key=s3cret HTTP/1.1\r\nCookie: s3cret").await;

    let log = eventually(async || {
        let log = std::fs::read_to_string(&file)?;
        ensure!(log.matches('\n').count() == 2, "{log}");
        Ok(log)
    });
    let log = log.await.unwrap();
    let lines: Vec<serde_json::Value> =
        log.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    assert!(
        lines[0]["path"] == "/a\"b" && lines[0]["status"] == 200 && !log.contains("s3cret"),
        "{log}"
    );
    assert!(
        lines[1]["type"] == "connection"
            && lines[1]["remoteId"] == "spiffe://main.shop.borough/ns/shop/sa/web",
        "{log}"
    );
}
