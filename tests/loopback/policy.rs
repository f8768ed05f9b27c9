//! What a receiving proxy lets through under a Policy.

use std::sync::atomic::{AtomicU16, Ordering::Relaxed};

use anyhow::ensure;
use borough_api::{
    refusals,
    v1::{RequestFilter, SuggestRequest, TapRequest, tap_response::Message},
};
use borough_config::keys;
use borough_demo::sandbox::{ServiceSpec, eventually};
use http::{Request, Response};
use serde_json::{Value, json};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};

use crate::{
    cli::run,
    http2::Ends,
    mesh::*,
    tcp::{assert_reset, hear, pass},
    variables::head,
};

const OK: &str = "HTTP/1.1 204 Done\r\n\r\n";
const ONLY_V1: &str = "{selector: {app: api}, allow: [{from: [{serviceAccount: web}], routes: [{pathPrefix: /v1/}]}]}";

pub fn document(spec: &str) -> String {
    format!("{{apiVersion: borough.mesh/v1, kind: Policy, metadata: {{name: api}}, spec: {spec}}}")
}

/// Returns once the plane has judged it, and api's proxy has heard.
pub async fn apply(mesh: &mut Mesh, spec: &str, reason: &str) {
    put(mesh, spec);
    await_proxy(mesh).await;
    document_status(&mesh.sandbox, "api", reason).await;
    await_proxy(mesh).await;
}

/// As the Policy `api`.
pub fn put(mesh: &Mesh, spec: &str) {
    let metadata = json!({"name": "borough.policy.api", "namespace": "shop", "labels": {keys::DOCUMENT: "policy"}});
    let config_map = json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": {"document.yaml": document(spec)}});
    mesh.sandbox.apply("policy", vec![config_map]).unwrap();
}

/// Discovery keeps its order, so a later Service shows that all before it has arrived.
async fn await_proxy(mesh: &mut Mesh) {
    static NUMBER: AtomicU16 = AtomicU16::new(0);
    let name = format!("mark-{}", NUMBER.fetch_add(1, Relaxed));
    mesh.sandbox.put_service(ServiceSpec::of(&name, 17_699, 1)).unwrap();
    eventually(async || mesh.api.resolve(&name).await).await.unwrap();
}

pub async fn await_refusals(mesh: &Mesh, enforced: bool, expected: &str) -> u64 {
    mesh.api_row(|row| refusals::in_words(&row.refusals, enforced).as_deref() == Some(expected))
        .await
        .requests
}

pub async fn assert_forbidden(client: &mut TcpStream, request: &str) {
    client.write_all(request.as_bytes()).await.unwrap();
    let head = head(client).await;
    assert!(head.starts_with("HTTP/1.1 403 "), "{request}");
    assert!(head.contains("\r\nproxy-status: borough; error=http_request_denied\r\n"), "{head}");
}

/// What the app has received by the time that its connection ends.
async fn heard(mut server: TcpStream) -> String {
    let mut bytes = Vec::new();
    let _ = soon(server.read_to_end(&mut bytes)).await;
    String::from_utf8(bytes).unwrap()
}

pub async fn grpc_status(ends: &mut Ends, path: &str) -> String {
    let request =
        Request::post(format!("http://api{path}")).header("content-type", "application/grpc");
    let response =
        soon(ends.client.send_request(request.body(()).unwrap(), true).unwrap().0).await.unwrap();
    response.headers()["grpc-status"].to_str().unwrap().to_owned()
}

#[tokio::test]
async fn an_unlisted_caller_is_refused_in_its_own_protocol_and_the_app_hears_nothing() {
    let mut mesh = Mesh::start().await;
    apply(&mut mesh, "{selector: {app: api}, allow: [{from: [{serviceAccount: other}, {plaintext: 0.0.0.0/0}]}]}", "Enforcing").await;
    assert_forbidden(
        &mut mesh.dial().await,
        "GET / HTTP/1.1\r\nUser-Agent: kube-probe/1.34\r\n\r\n",
    )
    .await;
    for opening in ["", "\x16\x03\x01"] {
        let mut client = mesh.dial().await;
        client.write_all(opening.as_bytes()).await.unwrap();
        assert_reset(client).await;
    }
    let grpc = borough_demo::app::Grpc::connect(
        (mesh.web.resolve("api").await.unwrap(), SERVICE_PORT).into(),
        "api",
    )
    .await
    .unwrap();
    for _ in 0..3 {
        let status = grpc.check().await.unwrap_err().downcast::<tonic::Status>().unwrap();
        assert_eq!(status.code(), tonic::Code::PermissionDenied, "{status}");
    }
    assert!(!has_caller(&mesh.app).await);
    assert_eq!(await_refusals(&mesh, true, "6 caller").await, 0);
}

#[tokio::test]
async fn an_unlisted_caller_keeps_only_so_many_connections_waiting_for_their_refusal() {
    let mut mesh = Mesh::start().await;
    apply(&mut mesh, "{selector: {app: api}}", "Enforcing").await;
    let keyring = mesh.keyring_of(&mesh.web).await;
    let opens = (0..=255).flat_map(|session| crate::tunnel::open_frame(session, APP_PORT, &[]));
    let opens = Vec::from_iter(opens);
    let mut tunnels = Vec::new();
    // Those that wait are let go after a second, so a slow machine may need more than two tunnels.
    let refused = soon(async {
        loop {
            tunnels.push(mesh.raw_tunnel(&keyring, borough_pki::tls::TUNNEL).await.unwrap());
            let tunnel = tunnels.last_mut().unwrap();
            tunnel.write_all(&opens).await.unwrap();
            match tunnel.read_u32().await.unwrap() as u8 {
                0 => {}
                refusal => break refusal,
            }
        }
    });
    assert_eq!(refused.await, 2);
    assert!(tunnels.len() > 1);
}

#[tokio::test]
async fn no_request_gets_past_a_route_rule() {
    let mut mesh = Mesh::start().await;
    apply(&mut mesh, ONLY_V1, "Enforcing").await;
    let allowed = "GET /v1/a HTTP/1.1\r\n\r\n";
    for target in [
        "/admin",
        "/v1/../admin",
        "/v1/%2e%2e/admin",
        "/v1//a",
        "/v1/..%2fadmin",
        "http://api/v1/../admin",
    ] {
        let (mut client, mut server) = mesh.connection().await;
        client
            .write_all(format!("{allowed}GET {target} HTTP/1.1\r\n\r\n").as_bytes())
            .await
            .unwrap();
        hear(&mut server, allowed).await;
        pass(&mut server, &mut client, OK).await;
        assert_forbidden(&mut client, "").await;
        assert_eq!(heard(server).await, "");
    }
    // With no version, or cut short, a lenient server would still answer.
    for (line, greeting) in [("GET /admin\r\n", ""), ("", "220 smtp\r\n")] {
        let (mut client, mut server) = mesh.connection().await;
        server.write_all(greeting.as_bytes()).await.unwrap();
        client.write_all(line.as_bytes()).await.unwrap();
        assert_eq!([heard(client).await, heard(server).await], ["", ""]);
    }
    let (mut client, server) = mesh.connection().await;
    client.write_all(b"GET /admin").await.unwrap();
    client.shutdown().await.unwrap();
    assert_eq!(heard(server).await, "");

    let mut ends = Ends::connect(&mesh).await;
    assert_eq!(
        [grpc_status(&mut ends, "/admin").await, grpc_status(&mut ends, "/v1/../admin").await],
        ["7", "7"]
    );
    assert_eq!(await_refusals(&mesh, true, "2 not-http, 6 ambiguous-path, 2 route").await, 6);
}

#[tokio::test]
async fn under_a_route_rule_only_a_websocket_is_an_upgrade() {
    let mut mesh = Mesh::start().await;
    apply(&mut mesh, ONLY_V1, "Enforcing").await;
    let request = |to| format!("GET /v1/ HTTP/1.1\r\nupgrade: {to}\r\n\r\n");
    let switching = "HTTP/1.1 101 Go\r\n\r\n";
    let (mut client, mut server) = mesh.connection().await;
    client.write_all(request("h2c").as_bytes()).await.unwrap();
    assert!(!head(&mut server).await.to_lowercase().contains("upgrade"));
    server.write_all(switching.as_bytes()).await.unwrap();
    assert_eq!(heard(client).await, "");

    let (mut client, mut server) = mesh.connection().await;
    pass(&mut client, &mut server, &request("websocket").replace("GET", "CONNECT")).await;
    server.write_all(b"HTTP/1.1 200 OK\r\n\r\n").await.unwrap();
    assert_eq!(heard(client).await, "");

    let (mut client, mut server) = mesh.connection().await;
    pass(&mut client, &mut server, &request("websocket")).await;
    pass(&mut server, &mut client, switching).await;
    apply(&mut mesh, &ONLY_V1.replace("/v1/", "/v1"), "Enforcing").await;
    pass(&mut client, &mut server, "\x01\x02hi").await;
    apply(&mut mesh, &ONLY_V1.replace("/v1/", "/v2/"), "Enforcing").await;
    assert_reset(client).await;
}

#[tokio::test]
async fn over_http2_a_route_rule_treats_a_websocket_as_a_get_and_refuses_other_protocols() {
    let mut mesh = Mesh::start().await;
    apply(&mut mesh, &ONLY_V1.replace("pathPrefix", "methods: [GET], pathPrefix"), "Enforcing")
        .await;
    let mut ends = Ends::connect(&mesh).await;
    for (protocol, path) in [("websocket", "/admin"), ("connect-udp", "/v1/")] {
        let (response, _upload) = ends.connect_to(protocol, path);
        assert_eq!(soon(response).await.unwrap().status(), 403, "{protocol}");
    }
    let _allowed = ends.connect_to("websocket", "/v1/chat");
    assert_eq!(ends.accept().await.0.uri().path(), "/v1/chat");
}

#[tokio::test]
async fn no_route_matches_a_path_that_has_a_space_or_is_not_utf8() {
    let mut mesh = Mesh::start().await;
    apply(&mut mesh, ONLY_V1, "Enforcing").await;
    for target in [&b"/v1/\xc0\xae\xc0\xae/admin"[..], b"/v1/a /admin"] {
        let (mut client, server) = mesh.connection().await;
        client.write_all(&[b"GET ", target].concat()).await.unwrap();
        assert_forbidden(&mut client, " HTTP/1.1\r\n\r\n").await;
        assert_eq!(heard(server).await, "");
    }
}

#[tokio::test]
async fn a_change_ends_what_it_refuses_of_open_connections_and_nothing_else() {
    let mut mesh = Mesh::start().await;
    let mut tcp = mesh.connection().await;
    let mut kept = mesh.connection().await;
    let mut waiting = mesh.connection().await;
    pass(&mut tcp.0, &mut tcp.1, "\0").await;
    pass(&mut kept.0, &mut kept.1, "GET /v1/slow HTTP/1.1\r\n\r\n").await;
    pass(&mut waiting.0, &mut waiting.1, "GET /admin HTTP/1.1\r\n\r\n").await;
    let mut ends = Ends::connect(&mesh).await;
    let mut streaming = ends.call("application/grpc").await;
    let unanswered = ends.call("text/plain").await;
    let _download = streaming.respond.send_response(Response::new(()), false).unwrap();
    let mut stream = soon(streaming.response).await.unwrap().into_body();

    apply(&mut mesh, &ONLY_V1.replace("allow", "mode: audit, allow"), "Auditing").await;
    await_refusals(&mesh, false, "1 not-http, 3 route").await;
    pass(&mut tcp.1, &mut tcp.0, "still open").await;

    apply(&mut mesh, ONLY_V1, "Enforcing").await;
    assert_reset(tcp.0).await;
    assert_forbidden(&mut waiting.0, "").await;
    assert_eq!(soon(stream.trailers()).await.unwrap().unwrap()["grpc-status"], "7");
    assert_eq!(soon(unanswered.response).await.unwrap().status(), 403);
    pass(&mut kept.1, &mut kept.0, OK).await;
    assert_forbidden(&mut kept.0, "GET /admin HTTP/1.1\r\n\r\n").await;
}

#[tokio::test]
async fn audit_refuses_nothing_and_tap_says_what_enforcing_would() {
    let mut mesh = Mesh::start().await;
    apply(&mut mesh, &ONLY_V1.replace("allow", "mode: audit, allow"), "Auditing").await;
    let filter = Some(RequestFilter { only_refused: true, ..Default::default() });
    let mut tap = mesh.admin().tap(TapRequest { filter, ..Default::default() }).await.unwrap();
    let (mut client, mut server) = mesh.connection().await;
    let calls = async {
        for path in ["/v1/a", "/admin"].iter().cycle() {
            pass(&mut client, &mut server, &format!("GET {path} HTTP/1.1\r\n\r\n")).await;
            pass(&mut server, &mut client, OK).await;
        }
    };
    let events = async {
        for _ in 0..4 {
            if let Message::Event(event) = soon(tap.next()).await.unwrap() {
                let it = event.exchange.unwrap();
                assert_eq!(
                    (&*it.path, it.status, &*it.refusal, it.refusal_is_audit, it.success),
                    ("/admin", 204, "route", true, true)
                );
            }
        }
    };
    tokio::select! {
        () = calls => unreachable!(),
        () = events => {}
    }
}

#[tokio::test]
async fn a_policy_in_audit_beside_an_enforcing_one_allows_nothing_and_says_so() {
    let mut mesh = Mesh::start().await;
    let closed = document("{selector: {}}").replace("name: api", "name: all");
    mesh.sandbox
        .apply(
            "all",
            run("render -n shop -o json -", &closed).json()["items"].as_array().unwrap().clone(),
        )
        .unwrap();
    apply(&mut mesh, &ONLY_V1.replace("allow", "mode: audit, allow"), "Overlaps").await;
    assert_forbidden(&mut mesh.dial().await, "GET /v1/a HTTP/1.1\r\n\r\n").await;
    crate::metrics::await_line(
        &mesh,
        &[
            "borough_policy_refusals_total{",
            r#"remote="web""#,
            r#"reason="caller",mode="enforce"} 1"#,
        ],
    )
    .await;
}

#[tokio::test]
async fn a_broken_policy_opens_nothing_after_a_restart_of_the_plane_too() {
    let mut mesh = Mesh::start().await;
    apply(&mut mesh, ONLY_V1, "Enforcing").await;
    apply(&mut mesh, "{selector: {app: nobody}, alow: []}", "Rejected").await;
    for _ in ["before", "after"] {
        let (mut client, mut server) = mesh.connection().await;
        pass(&mut client, &mut server, "GET /v1/a HTTP/1.1\r\n\r\n").await;
        pass(&mut server, &mut client, OK).await;
        assert_forbidden(&mut client, "GET /admin HTTP/1.1\r\n\r\n").await;
        (mesh.plane, mesh.api_proxy) = (None, None);
        mesh.plane = Some(mesh.sandbox.start_plane().await.unwrap());
        mesh.api_proxy = Some(mesh.api.start_proxy().await.unwrap());
    }

    // Another ConfigMap of the same name has no earlier version.
    mesh.sandbox.delete("policy").unwrap();
    apply(&mut mesh, "{selector: 7}", "Rejected").await;
    assert!(document_status(&mesh.sandbox, "api", "Rejected").await.remedy.contains("every pod"));
    assert_forbidden(&mut mesh.dial().await, "GET /v1/a HTTP/1.1\r\n\r\n").await;
    await_refusals(&mesh, true, "1 broken-policy").await;
    apply(&mut mesh, "{selector: {app: nobody}}", "NoPods").await;
    let (mut client, mut server) = mesh.connection().await;
    pass(&mut client, &mut server, "x").await;
}

#[tokio::test]
async fn what_is_suggested_allows_what_was_seen_and_needs_the_stat_right() {
    let mut mesh = Mesh::start().await;
    let (mut client, mut server) = mesh.connection().await;
    pass(&mut client, &mut server, "x").await;
    let suggested = eventually(async || {
        let documents = mesh.admin().suggest(SuggestRequest::default()).await?.documents;
        ensure!(documents[0].contains("from"));
        Ok(Vec::from_iter(documents.iter().map(|it| it.parse::<Value>().unwrap()["spec"].take())))
    });
    let suggested = suggested.await.unwrap();
    let rule =
        json!({"from": [{"namespace": "shop", "serviceAccount": "web"}], "ports": [APP_PORT]});
    let expected = [("api", json!([rule])), ("web", json!([]))]
        .map(|(app, allow)| json!({"selector": {"app": app}, "mode": "audit", "allow": allow}));
    assert_eq!(suggested, expected);

    apply(&mut mesh, &suggested[0].to_string().replace("audit", "enforce"), "Enforcing").await;
    pass(&mut server, &mut client, "y").await;
    let again = mesh.admin().suggest(SuggestRequest::default()).await.unwrap();
    assert!(
        again.documents.len() == 1 && again.notes[0].contains("api has an enforcing Policy"),
        "{again:?}"
    );

    let borrowed = mesh
        .sandbox
        .client(borough_demo::ADMIN)
        .with_token(borough_api::Token::new("a.b.c").unwrap());
    assert!(
        borrowed.policies().await.is_err()
            && borrowed.suggest(SuggestRequest::default()).await.is_err()
    );
}

#[test]
fn a_policy_is_rendered_and_fenced_in_any_namespace_with_no_cluster() {
    let example = include_str!("../../examples/policy.yaml");
    for flags in ["-n lab", "-n lab --plane team-a/main"] {
        let config_map = &run(&format!("render {flags} -o json -"), example).json()["items"][0];
        assert_eq!(
            config_map["metadata"],
            json!({"name": "borough.policy.api", "namespace": "lab", "labels": {keys::DOCUMENT: "policy"}})
        );
        run(&format!("validate {flags} -"), &config_map.to_string()).ok();
    }
    run("render -n lab -", &example.replace("name: api", "name: api\n  namespace: shop"))
        .fails_with("it is for namespace shop");

    run("render -n lab -", &example.repeat(2)).fails_with("line 14: this key is given twice");
    let carried =
        run("render -", &example.replace("name: api", "name: api\n  namespace: shop")).ok();
    assert!(
        run("validate -", &carried.replacen("namespace: shop", "namespace: prod", 1))
            .err
            .contains("of namespace shop")
    );
    run("render --plane mesh/main -", example).fails_with("name a namespace with -n");

    let fence = |spec| run("policy network -n lab -o json -", &document(spec));
    let ingress = fence("{selector: {a: b}, allow: [{from: [{serviceAccount: web}, {plaintext: 10.0.0.0/8}], ports: [90]}]}").json()["items"][0]["spec"]["ingress"].take();
    assert_eq!(
        ingress[0],
        json!({"from": [{"namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": "lab"}}}], "ports": [{"protocol": "TCP", "port": 7643}]})
    );
    assert_eq!(
        ingress[1],
        json!({"from": [{"ipBlock": {"cidr": "10.0.0.0/8"}}], "ports": [{"protocol": "TCP", "port": 90}]})
    );
    fence("{selector: {}, mode: audit}").fails_with("no enforcing Policy");
    fence("{selector: {}, allow: [{from: []}]}").fails_with("list one or more");
}

/// What `policy network` prints for a Policy that lists plaintext at port 90.
fn network_policies(flags: &str) -> Vec<Value> {
    let spec = "{selector: {a: b}, allow: [{from: [{plaintext: 10.0.0.0/8}], ports: [90]}]}";
    let printed = run(&format!("policy network{flags} -n lab -o json -"), &document(spec));
    printed.json()["items"].as_array().unwrap().clone()
}

#[test]
fn plaintext_ports_are_open_to_pods_unless_a_flag_says_otherwise() {
    let ports = json!([{"protocol": "TCP", "port": 90}]);
    let opened = |flags: &str| network_policies(flags)[1]["spec"]["ingress"].clone();
    assert_eq!(opened(""), json!([{"from": [{"namespaceSelector": {}}], "ports": ports}]));
    assert_eq!(opened(" --plaintext-from anyone"), json!([{"ports": ports}]));
    assert_eq!(network_policies(" --plaintext-from addresses"), network_policies("")[..1]);
}

#[test]
fn a_pod_with_no_proxy_is_opened_to_the_listed_addresses_only() {
    let [fence, opening] = network_policies(" --plaintext-from anyone").try_into().unwrap();
    assert_eq!(fence["spec"]["ingress"][0]["from"], json!([{"ipBlock": {"cidr": "10.0.0.0/8"}}]));
    let selector = &opening["spec"]["podSelector"];
    assert_eq!(selector["matchLabels"], json!({"a": "b"}));
    let has_proxy = json!({"key": keys::PLANE_NAME, "operator": "Exists"});
    assert_eq!(selector["matchExpressions"][0], has_proxy);
}
