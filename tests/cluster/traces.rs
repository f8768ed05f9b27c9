//! A trace across real pods. conda-forge's Jaeger is too old for OTLP, so the test is the collector.

#[path = "../loopback/traces/collector.rs"]
#[allow(dead_code, reason = "the loopback tests use the rest")]
mod collector;

use anyhow::ensure;
use serde_json::json;
use tokio::{net::TcpListener, runtime::Runtime};

use self::collector::{Collector, tree};
use crate::harness::{
    app::{self, App, IDLE},
    tenant::Tenant,
    wait::eventually,
};

const HOP: &str = include_str!("traces/hop.py");
/// The test cluster's control host, where the tests run.
const CONTROL_HOST: &str = "10.200.0.1";
const PARENT: &str = "00f067aa0ba902b7";

fn hop(name: &str) -> App {
    App::new(name, app::runtimes(IDLE))
        .container("command", json!(["python3", "-c", HOP]))
        .pod("terminationGracePeriodSeconds", json!(1))
        .ready_at(8080)
        .service(8080, 8080)
}

#[test]
#[ignore = "it is slow, so `cargo xtask e2e --long` runs it"]
fn a_collector_gets_one_trace_across_three_services_by_either_protocol() {
    let runtime = Runtime::new().unwrap();
    let (address, collector) = runtime.block_on(async {
        let listener = TcpListener::bind((CONTROL_HOST, 0)).await.unwrap();
        (listener.local_addr().unwrap(), Collector::serve(listener, None))
    });
    let tenant = Tenant::with_plane("traces");
    for (name, selector, protocol) in
        [("all", json!({}), "grpc"), ("stock", json!({"app": "stock"}), "http/protobuf")]
    {
        let collector = json!({"endpoint": format!("http://{address}"), "protocol": protocol});
        let spec = json!({"selector": selector, "collector": collector});
        let tracing = json!({"apiVersion": "borough.mesh/v1", "kind": "Tracing", "metadata": {"name": name}, "spec": spec});
        tenant.admin.apply(tenant.admin.borough("render -").input(tracing).succeeds());
    }
    tenant.deploy(&[hop("stock"), hop("cart"), hop("shop")]);
    tenant.deploy(&[App::idle("web")]);

    let tap = tenant.admin.tap("deploy/stock");
    let trace = eventually("a call passes all three services, and tap shows its trace", || {
        let trace = format!("{:032x}", fastrand::u128(1..));
        let call =
            format!("--header 'traceparent: 00-{trace}-{PARENT}-01' http://shop:8080/cart/stock");
        tenant.fetch("web", &call).attempt()?;
        ensure!(tap.json_stream().iter().any(|event| event["traceId"].is_string()), "{tap}");
        Ok(trace)
    });

    let spans = eventually("the collector has the trace", || collector.trace(&trace, 6));
    let expected = [
        "web client 200",
        "  shop server 200",
        "    shop client 200",
        "      cart server 200",
        "        cart client 200",
        "          stock server 200",
    ];
    assert_eq!(tree(&spans, PARENT), expected);
    let last = spans.iter().find(|span| span.get("k8s.deployment.name") == "stock").unwrap();
    assert_eq!(last.get("k8s.pod.name"), tenant.pod_name("stock"));
    assert_eq!(last.get("borough.client.id"), tenant.spiffe_id("cart"));
    assert_eq!(last.get("borough.server.id"), tenant.spiffe_id("stock"));
    tenant.await_finding("ok", &["Tracing all", "the spans of 3 pods"]);
    tenant.await_finding("ok", &["Tracing stock", "the spans of 1 pod "]);
}
