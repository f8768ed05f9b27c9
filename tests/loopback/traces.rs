//! The spans that proxies add to traces, as a collector gets them.

mod collector;
mod exports;

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering::Relaxed},
};

use anyhow::ensure;
use borough_api::{Client, listen, v1::TapRequest};
use borough_config::{Namespace, keys};
use borough_demo::sandbox::{Pod, PodSpec, Sandbox, ServiceSpec, eventually};
use http::{Request, Response};
use http_body_util::{BodyExt, Full};
use serde_json::{Value, json};
use tokio::{io::AsyncWriteExt, net::TcpListener};

use self::collector::{Collected, Collector, serve, tree};
use crate::{http2::Ends, mesh::*, routes, tcp::pass, telemetry::first_event, variables::head};

const TRACE: &str = "4bf92f3577b34da6a3ce929d0e0e4736";
const OTHER_TRACE: &str = "0af7651916cd43dd8448eb211c80319c";
/// The span of the app that makes the first call.
const PARENT: &str = "00f067aa0ba902b7";
const DONE: &str = "HTTP/1.1 204 Done\r\n\r\n";
/// The Service `collector`, which a test has to add.
const IN_MESH: &str = "http://collector.shop.svc.sandbox.test:17690";

fn sampled(trace: &str) -> String {
    format!("00-{trace}-{PARENT}-01")
}

fn id_of(account: &str) -> String {
    format!("spiffe://main.shop.borough/ns/shop/sa/{account}")
}

/// Applies a document named `all`.
fn put(sandbox: &Sandbox, namespace: &str, kind: &str, spec: Value) {
    let document = json!({"apiVersion": "borough.mesh/v1", "kind": kind, "metadata": {"name": "all"}, "spec": spec});
    let kind = kind.to_lowercase();
    let metadata = json!({"name": format!("borough.{kind}.all"), "namespace": namespace, "labels": {keys::DOCUMENT: kind}});
    let config_map = json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": {"document.yaml": document.to_string()}});
    sandbox.apply(&format!("{kind}-{namespace}"), vec![config_map]).unwrap();
}

/// The spec of a Tracing for all pods.
fn tracing(endpoint: &str, protocol: &str) -> Value {
    json!({"selector": {}, "collector": {"endpoint": endpoint, "protocol": protocol}})
}

/// Has every pod of shop trace.
pub fn trace_all(sandbox: &Sandbox) {
    put(sandbox, "shop", "Tracing", tracing(IN_MESH, "grpc"));
}

/// A port at an address of the sandbox that no pod has, and its URL.
fn listen_outside(sandbox: &Sandbox) -> (TcpListener, String) {
    let listener = listen::bind(sandbox.plane_address(0)).unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    (listener, url)
}

/// Adds the pod and the Service of [`IN_MESH`].
fn add_collector(sandbox: &mut Sandbox) -> (Pod, Collector) {
    sandbox.put_service(ServiceSpec::of("collector", SERVICE_PORT, APP_PORT)).unwrap();
    let pod = sandbox.add_pod(PodSpec::meshed("collector", &[APP_PORT])).unwrap();
    let collector = Collector::serve(listen_in(&pod, APP_PORT), None);
    (pod, collector)
}

async fn start(mesh: &mut Mesh) {
    mesh.plane = Some(mesh.sandbox.start_plane().await.unwrap());
    mesh.api_proxy = Some(mesh.api.start_proxy().await.unwrap());
    mesh.web_proxy = Some(mesh.web.start_proxy().await.unwrap());
}

/// Waits until so many proxies of the client's namespace say that they trace.
async fn await_tracing(client: &Client, count: usize) {
    let tracing = eventually(async || {
        let proxies = client.health().await?.proxies;
        ensure!(proxies.iter().filter(|it| it.tracing.is_some()).count() == count, "{proxies:?}");
        Ok(())
    });
    tracing.await.unwrap();
}

async fn await_trace(collector: &Collector, id: &str, count: usize) -> Vec<Collected> {
    eventually(async || collector.trace(id, count)).await.unwrap()
}

/// Returns the response's status.
async fn get(pod: &Pod, service: &str, target: &str, traceparent: &str) -> u16 {
    let mut client = pod.connect(service, SERVICE_PORT).await.unwrap();
    let request = format!(
        "GET {target} HTTP/1.1\r\nHost: {service}\r\nCookie: s3cret\r\ntraceparent: {traceparent}\r\ntracestate: a=s3cret\r\n\r\n"
    );
    client.write_all(request.as_bytes()).await.unwrap();
    head(&mut client).await[9..12].parse().unwrap()
}

/// Runs an app that answers each request with a status alone.
fn serve_app<F>(listener: TcpListener, status: impl Fn(Request<()>) -> F + Clone + Send + 'static)
where
    F: Future<Output = u16> + Send + 'static,
{
    serve(listener, None, move |request| {
        let status = status(request.map(drop));
        async move { Response::builder().status(status.await).body(Full::default().boxed()).unwrap() }
    });
}

/// The listener of api's app, which the test then no longer plays itself.
fn take_app(mesh: &mut Mesh) -> TcpListener {
    std::mem::replace(&mut mesh.app, listen_outside(&mesh.sandbox).0)
}

/// The one span with all of these attributes.
#[track_caller]
fn span_with<'a>(spans: &'a [Collected], attributes: &[(&str, &str)]) -> &'a Collected {
    let matches = |span: &&Collected| attributes.iter().all(|(key, value)| span.get(key) == *value);
    let found = Vec::from_iter(spans.iter().filter(matches));
    assert_eq!(found.len(), 1, "{attributes:?} in {spans:#?}");
    found[0]
}

#[tokio::test]
async fn one_trace_spans_three_services_with_a_route_a_retry_and_a_refusal() {
    let mut mesh = Mesh::lay_out(|sandbox, _, _| {
        let annotations = vec![(keys::RETRIES.into(), "1".into())];
        let db = ServiceSpec { annotations, ..ServiceSpec::of("db", SERVICE_PORT, APP_PORT) };
        sandbox.put_service(db).unwrap();
        routes::put(sandbox, "shop", "{name: first, backendRefs: [{name: api, port: 17690}]}");
        let allow = json!([{"from": [{"serviceAccount": "api"}]}]);
        put(sandbox, "shop", "Policy", json!({"selector": {"app": "db"}, "allow": allow}));
        put(sandbox, "shop", "Tracing", tracing(IN_MESH, "grpc"));
    });
    let db = mesh.sandbox.add_pod(PodSpec::meshed("db", &[APP_PORT])).unwrap();
    let (collector_pod, collector) = add_collector(&mut mesh.sandbox);
    let has_failed = Arc::new(AtomicBool::new(false));
    serve_app(listen_in(&db, APP_PORT), move |request| {
        assert_eq!(request.headers()["tracestate"], "a=s3cret");
        std::future::ready(if has_failed.swap(true, Relaxed) { 200 } else { 503 })
    });
    let api = mesh.api.clone();
    serve_app(take_app(&mut mesh), move |request| {
        let api = api.clone();
        let traceparent = request.headers()["traceparent"].to_str().unwrap().to_owned();
        async move { get(&api, "db", "/stock", &traceparent).await }
    });
    start(&mut mesh).await;
    let _proxies = [db.start_proxy().await.unwrap(), collector_pod.start_proxy().await.unwrap()];
    await_tracing(&mesh.admin(), 4).await;

    assert_eq!(get(&mesh.web, "api", "/cart;id=s3cret?key=s3cret", &sampled(TRACE)).await, 200);
    assert_eq!(get(&mesh.web, "db", "/stock", &sampled(TRACE)).await, 403);

    let spans = await_trace(&collector, TRACE, 7).await;
    let expected = [
        "web client 200",
        "  api server 200",
        "    api client 200",
        "      db server 503",
        "      db server 200",
        "web client 403",
        "  db server 403",
    ];
    assert_eq!(tree(&spans, PARENT), expected);
    let first = span_with(&spans, &[("service.name", "web"), ("url.full", "http://api/cart")]);
    for (key, value) in [
        ("http.request.method", "GET"),
        ("borough.client.id", &id_of("web")),
        ("borough.server.id", &id_of("api")),
        ("borough.service", "shop/api"),
        ("borough.route.name", "shop/split"),
        ("borough.route.rule", "first"),
        ("k8s.pod.name", &mesh.web.name),
        ("k8s.deployment.name", "web"),
    ] {
        assert_eq!(first.get(key), value, "{key}");
    }
    let retried = span_with(&spans, &[("http.request.resend_count", "1"), ("error.type", "")]);
    assert_eq!((retried.get("service.name").as_str(), retried.span.events.len()), ("api", 1));
    span_with(&spans, &[("service.name", "db"), ("error.type", "503")]);
    let refused = span_with(&spans, &[("borough.refusal.reason", "caller")]);
    assert_eq!(refused.get("borough.refusal.enforced"), "true");
    assert_eq!(refused.get("borough.client.id"), id_of("web"));
    assert!(!format!("{spans:?}").contains("s3cret"), "{spans:#?}");
}

#[tokio::test]
async fn a_grpc_call_gets_spans_under_the_conventions_for_rpc() {
    let mut mesh = Mesh::lay_out(|_, _, _| ());
    let (listener, url) = listen_outside(&mesh.sandbox);
    let collector = Collector::serve(listener, None);
    put(&mesh.sandbox, "shop", "Tracing", tracing(&url, "http/protobuf"));
    start(&mut mesh).await;
    await_tracing(&mesh.admin(), 2).await;

    let mut ends = Ends::connect(&mesh).await;
    let request = Request::post("http://api/shop.Stock/Count")
        .header("content-type", "application/grpc")
        .header("traceparent", sampled(TRACE));
    let (response, _upload) = ends.client.send_request(request.body(()).unwrap(), true).unwrap();
    let (request, mut respond) = ends.accept().await;
    let mut body = respond.send_response(Response::new(()), false).unwrap();
    body.send_trailers([("grpc-status".parse().unwrap(), 5.into())].into_iter().collect()).unwrap();
    soon(soon(response).await.unwrap().into_body().trailers()).await.unwrap();

    let spans = await_trace(&collector, TRACE, 2).await;
    assert_eq!(tree(&spans, PARENT), ["web client NOT_FOUND", "  api server NOT_FOUND"]);
    span_with(&spans, &[("service.name", "web"), ("error.type", "NOT_FOUND")]);
    let server = span_with(&spans, &[("rpc.system.name", "grpc"), ("error.type", "")]);
    assert_eq!([&server.span.name, &server.get("rpc.method")], ["shop.Stock/Count"; 2]);
    assert_eq!(request.headers()["traceparent"], format!("00-{TRACE}-{}-01", server.id()));
    assert_eq!(request.headers()["borough-client-id"], id_of("web"));
}

#[tokio::test]
async fn a_malformed_or_repeated_traceparent_is_dropped_and_makes_no_span() {
    let mut mesh = Mesh::lay_out(|_, _, _| ());
    let (listener, url) = listen_outside(&mesh.sandbox);
    let collector = Collector::serve(listener, None);
    let mut spec = tracing(&url, "grpc");
    spec["selector"] = json!({"app": "api"});
    spec["startTraces"] = json!("100%");
    put(&mesh.sandbox, "shop", "Tracing", spec);
    start(&mut mesh).await;
    await_tracing(&mesh.admin(), 1).await;
    let (mut client, mut server) = mesh.connection().await;
    let mut as_received = async |headers: &str| {
        let request = format!("GET / HTTP/1.1\r\n{headers}TraceState: a=b\r\n\r\n");
        client.write_all(request.as_bytes()).await.unwrap();
        let received = head(&mut server).await;
        pass(&mut server, &mut client, DONE).await;
        received
    };

    let valid = sampled(TRACE);
    for value in [valid.to_uppercase(), format!("{valid}\r\ntraceparent: {valid}"), "x".into()] {
        let received = as_received(&format!("TraceParent: {value}\r\n")).await;
        assert!(!received.to_lowercase().contains("trace"), "{received}");
    }
    let unsampled = format!("TraceParent:  00-{TRACE}-{PARENT}-00\r\n");
    assert!(as_received(&unsampled).await.contains(&format!("{unsampled}TraceState: a=b\r\n")));

    // Spans are exported in their order, so any of the requests above would come before this one's.
    let received = as_received("").await;
    let started = &received.split_once("traceparent: 00-").unwrap().1[..32];
    assert!(!received.contains("TraceState"), "{received}");
    await_trace(&collector, started, 1).await;
    assert_eq!(collector.spans().len(), 1);
    assert_eq!(tree(&collector.spans(), ""), ["api server 204"]);
}

#[tokio::test]
async fn no_span_goes_to_the_collector_of_another_member() {
    let lab: Namespace = "lab".parse().unwrap();
    let mut mesh = Mesh::lay_out(|sandbox, _, _| {
        sandbox.offer(&lab).unwrap();
        sandbox.enroll(&lab, "researcher").unwrap();
    });
    serve_app(take_app(&mut mesh), |_| std::future::ready(200));
    let [(of_shop, shops_url), (of_lab, labs_url)] = [(); 2].map(|()| {
        let (listener, url) = listen_outside(&mesh.sandbox);
        (Collector::serve(listener, None), url)
    });
    put(&mesh.sandbox, "shop", "Tracing", tracing(&shops_url, "grpc"));
    mesh.plane = Some(mesh.sandbox.start_plane().await.unwrap());
    document_status(&mesh.sandbox, "lab", "Joined").await;
    mesh.api_proxy = Some(mesh.api.start_proxy().await.unwrap());
    let (caller, _proxy) = start_pod(&mut mesh.sandbox, "lab", "web", &[]).await;
    await_tracing(&mesh.admin(), 1).await;

    // The plane's own namespace has a Tracing for all pods, and that means its own.
    assert_eq!(get(&caller, "api.shop", "/", &sampled(TRACE)).await, 200);
    assert_eq!(tree(&await_trace(&of_shop, TRACE, 1).await, PARENT), ["api server 200"]);

    put(&mesh.sandbox, "lab", "Tracing", tracing(&labs_url, "grpc"));
    await_tracing(&mesh.sandbox.client("researcher").in_namespace(lab), 1).await;
    assert_eq!(get(&caller, "api.shop", "/", &sampled(OTHER_TRACE)).await, 200);
    let halves =
        [await_trace(&of_shop, OTHER_TRACE, 1).await, await_trace(&of_lab, OTHER_TRACE, 1).await];
    assert_eq!(tree(&halves.concat(), PARENT), ["web client 200", "  api server 200"]);
    let namespaces = |collector: &Collector| {
        Vec::from_iter(collector.spans().iter().map(|span| span.get("k8s.namespace.name")))
    };
    assert_eq!(namespaces(&of_shop), ["shop", "shop"]);
    assert_eq!(namespaces(&of_lab), ["lab"]);
}

#[tokio::test]
async fn tap_and_the_access_log_show_the_traces_id_with_no_tracing() {
    let mut mesh = Mesh::lay_out(|_, _, _| ());
    let file = tempfile::NamedTempFile::new().unwrap();
    mesh.web.proxy.access_log = Some(borough_proxy::AccessLog::to(file.reopen().unwrap()).unwrap());
    start(&mut mesh).await;
    let request = TapRequest { target: deployment("api"), ..Default::default() };
    let mut tap = mesh.admin().tap(request).await.unwrap();

    let head = format!("GET / HTTP/1.1\r\ntraceparent: {}", sampled(TRACE));
    let event = first_event(&mut tap, &mut mesh.connection().await, &head).await;
    assert_eq!(event.exchange.unwrap().trace_id, TRACE);
    let logged = eventually(async || {
        let log = std::fs::read_to_string(&file)?;
        Ok(serde_json::from_str::<Value>(log.lines().next().unwrap_or_default())?)
    });
    assert_eq!(logged.await.unwrap()["traceId"], TRACE);
}
