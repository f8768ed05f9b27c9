//! How spans get to a collector, and what becomes of them when they cannot.

use borough_config::{Capabilities, Capability};
use rustls::{ServerConfig, crypto::ring, pki_types::PrivatePkcs8KeyDer};
use tokio_rustls::TlsAcceptor;

use super::*;
use crate::{
    cli::run,
    enforcement::{Cli, Reporter},
    metrics::await_line,
};

const EXAMPLE: &str = include_str!("../../../examples/tracing.yaml");

/// Nothing runs yet but api's app, which answers every request.
fn lay_out() -> Mesh {
    let mut mesh = Mesh::lay_out(|_, _, _| ());
    serve_app(take_app(&mut mesh), |_| std::future::ready(200));
    mesh
}

/// A server's side of TLS at this address, and its certificate.
fn self_signed(address: &str) -> (TlsAcceptor, String) {
    let made = rcgen::generate_simple_self_signed([address.to_owned()]).unwrap();
    let key = PrivatePkcs8KeyDer::from(made.signing_key.serialize_der());
    #[expect(deprecated, reason = "ring is the one backend")]
    let config = ServerConfig::builder_with_provider(ring::default_provider().into())
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_no_client_auth()
        .with_single_cert(vec![made.cert.der().clone()], key.into())
        .unwrap();
    (Arc::new(config).into(), made.cert.pem())
}

#[tokio::test]
async fn a_collector_that_never_answers_holds_up_no_request_and_check_reports_it() {
    let mut mesh = lay_out();
    let (silent, url) = listen_outside(&mesh.sandbox);
    put(&mesh.sandbox, "shop", "Tracing", tracing(&url, "grpc"));
    start(&mut mesh).await;
    await_tracing(&mesh.admin(), 2).await;

    assert_eq!(get(&mesh.web, "api", "/", &sampled(TRACE)).await, 200);
    let _unanswered = [soon(silent.accept()).await, soon(silent.accept()).await];
    // If each waited for an export to time out, they would take minutes.
    soon(async {
        for _ in 0..50 {
            assert_eq!(get(&mesh.web, "api", "/", &sampled(TRACE)).await, 200);
        }
    })
    .await;

    document_status(&mesh.sandbox, "all", "CollectorFailing").await;
    let check = Cli::of(&mesh).run("check").await.out;
    let line = check.lines().find(|line| line.contains("Tracing all")).unwrap();
    assert!(line.starts_with("warning") && line.contains("has not answered"), "{check}");
    soon(mesh.web_proxy.take().unwrap().stop()).await.unwrap();
}

#[tokio::test]
async fn a_collector_in_the_mesh_knows_each_exporter_by_its_identity() {
    let mut mesh = lay_out();
    let (pod, collector) = add_collector(&mut mesh.sandbox);
    let allow = json!([{"from": [{"serviceAccount": "api"}]}]);
    put(&mesh.sandbox, "shop", "Policy", json!({"selector": {"app": "collector"}, "allow": allow}));
    put(&mesh.sandbox, "shop", "Tracing", tracing(IN_MESH, "grpc"));
    start(&mut mesh).await;
    let _proxy = pod.start_proxy().await.unwrap();
    await_tracing(&mesh.admin(), 3).await;

    assert_eq!(get(&mesh.web, "api", "/", &sampled(TRACE)).await, 200);
    let detail = document_status(&mesh.sandbox, "all", "CollectorFailing").await.detail;
    assert!(detail.starts_with(&mesh.web.name) && detail.contains("PERMISSION_DENIED"), "{detail}");
    assert!(detail.contains("1 dropped as undelivered"), "{detail}");
    for (pod, outcome) in [(&mesh.web.name, "undelivered"), (&mesh.api.name, "exported")] {
        let labels = format!(r#"namespace="shop",proxy="{pod}",outcome="{outcome}""#);
        await_line(&mesh, &[&format!("borough_spans_total{{{labels}}} 1\n")]).await;
    }
    assert_eq!(await_trace(&collector, TRACE, 1).await[0].get("service.name"), "api");
}

#[tokio::test]
async fn a_proxy_that_stops_exports_its_last_spans_and_an_export_starts_no_trace() {
    let mut mesh = lay_out();
    let (pod, collector) = add_collector(&mut mesh.sandbox);
    let mut spec = tracing(IN_MESH, "http/protobuf");
    spec["startTraces"] = json!("100%");
    put(&mesh.sandbox, "shop", "Tracing", spec);
    start(&mut mesh).await;
    let _proxy = pod.start_proxy().await.unwrap();
    await_tracing(&mesh.admin(), 3).await;

    assert_eq!(get(&mesh.web, "api", "/", &sampled(TRACE)).await, 200);
    mesh.web_proxy.take().unwrap().stop().await.unwrap();
    let spans = collector.spans();
    let exported = span_with(&spans, &[("service.name", "web")]);
    // A proxy that had given the export a span would have marked it as sampled.
    assert!(exported.context_of_export.ends_with("-00"), "{exported:?}");
}

#[tokio::test]
async fn an_https_collector_gets_no_span_until_its_certificate_verifies() {
    let mut mesh = lay_out();
    let (listener, url) = listen_outside(&mesh.sandbox);
    let address = listener.local_addr().unwrap().ip().to_string();
    let (tls, ca) = self_signed(&address);
    let collector = Collector::serve(listener, Some(tls));
    let mut spec = tracing(&url.replace("http", "https"), "grpc");
    spec["collector"]["ca"] = json!(self_signed(&address).1);
    put(&mesh.sandbox, "shop", "Tracing", spec.clone());
    start(&mut mesh).await;
    await_tracing(&mesh.admin(), 2).await;

    assert_eq!(get(&mesh.web, "api", "/", &sampled(TRACE)).await, 200);
    let detail = document_status(&mesh.sandbox, "all", "CollectorFailing").await.detail;
    assert!(detail.contains("certificate") && collector.spans().is_empty(), "{detail}");

    spec["collector"]["ca"] = json!(ca);
    put(&mesh.sandbox, "shop", "Tracing", spec);
    await_trace(&collector, TRACE, 2).await;
    document_status(&mesh.sandbox, "all", "Tracing").await;
}

#[tokio::test]
async fn with_no_ca_an_https_collector_needs_a_certificate_from_a_public_root() {
    let mut mesh = lay_out();
    let (listener, url) = listen_outside(&mesh.sandbox);
    let (tls, _) = self_signed(&listener.local_addr().unwrap().ip().to_string());
    let collector = Collector::serve(listener, Some(tls));
    put(&mesh.sandbox, "shop", "Tracing", tracing(&url.replace("http", "https"), "grpc"));
    start(&mut mesh).await;
    await_tracing(&mesh.admin(), 2).await;

    assert_eq!(get(&mesh.web, "api", "/", &sampled(TRACE)).await, 200);
    let detail = document_status(&mesh.sandbox, "all", "CollectorFailing").await.detail;
    assert!(detail.contains("UnknownIssuer") && collector.spans().is_empty(), "{detail}");
}

#[tokio::test]
async fn a_collector_outside_the_mesh_must_be_allowed_by_the_pods_egress() {
    let mut mesh = lay_out();
    let (listener, url) = listen_outside(&mesh.sandbox);
    let collector = Collector::serve(listener, None);
    put(&mesh.sandbox, "shop", "Egress", json!({"selector": {"app": "web"}}));
    put(&mesh.sandbox, "shop", "Tracing", tracing(&url, "grpc"));
    start(&mut mesh).await;
    await_tracing(&mesh.admin(), 2).await;

    assert_eq!(get(&mesh.web, "api", "/", &sampled(TRACE)).await, 200);
    let detail = document_status(&mesh.sandbox, "all", "CollectorFailing").await.detail;
    assert!(detail.starts_with(&mesh.web.name) && detail.contains("an Egress refuses"), "{detail}");
    let (address, port) = url.trim_start_matches("http://").split_once(':').unwrap();
    let rule = format!(r#"{{networks: ["{address}"], ports: [{port}]}}"#);
    assert!(detail.contains(&rule), "{detail}");
    assert_eq!(await_trace(&collector, TRACE, 1).await[0].get("service.name"), "api");
}

#[tokio::test]
async fn a_broken_tracing_stays_in_force_through_a_restart_and_a_deleted_one_ends() {
    let mut mesh = lay_out();
    let (_listener, url) = listen_outside(&mesh.sandbox);
    put(&mesh.sandbox, "shop", "Tracing", tracing(&url, "grpc"));
    start(&mut mesh).await;
    await_tracing(&mesh.admin(), 2).await;

    put(&mesh.sandbox, "shop", "Tracing", tracing("collector:4317", "grpc"));
    document_status(&mesh.sandbox, "all", "Rejected").await;
    mesh.plane.take().unwrap().stop().await.unwrap();
    mesh.plane = Some(mesh.sandbox.start_plane().await.unwrap());
    let status = document_status(&mesh.sandbox, "all", "Rejected").await;
    assert!(status.remedy.contains("stays in force"), "{status:?}");
    await_tracing(&mesh.admin(), 2).await;

    mesh.sandbox.delete("tracing-shop").unwrap();
    await_tracing(&mesh.admin(), 0).await;
}

#[tokio::test]
async fn a_tracing_says_which_pod_needs_a_newer_proxy() {
    let mut mesh = lay_out();
    put(&mesh.sandbox, "shop", "Tracing", tracing(IN_MESH, "grpc"));
    mesh.plane = Some(mesh.sandbox.start_plane().await.unwrap());
    document_status(&mesh.sandbox, "all", "Tracing").await;
    let older = Capabilities::all().without([Capability::Tracing].into_iter().collect());
    let _reporter = Reporter::connect_with(&mesh, &mesh.api, older).await;
    let status = document_status(&mesh.sandbox, "all", "NeedsNewerProxy").await;
    assert!(status.detail.contains(&mesh.api.name), "{status:?}");
}

#[test]
fn the_example_renders_and_a_ca_that_is_no_certificate_is_refused() {
    assert!(run("render -n shop -", EXAMPLE).ok().contains("borough.tracing.ingress"));
    let with_ca = EXAMPLE.replace("endpoint: http:", "ca: ca.crt\n    endpoint: https:");
    let ran = run("validate -", &with_ca);
    let said = ran.out + &ran.err;
    assert!(ran.code == 1 && said.contains("spec.collector.ca: it has no certificate"), "{said}");
}
