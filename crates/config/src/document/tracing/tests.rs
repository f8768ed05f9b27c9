use serde_json::{Value, json};

use super::*;
use crate::document::{Document, DocumentRef, Kind};

fn read(spec: Value) -> Result<Document, String> {
    let document = json!({"apiVersion": "borough.mesh/v1", "kind": "Tracing", "metadata": {"name": "all"}, "spec": spec});
    Document::read(&document).map_err(|flaw| flaw.to_string())
}

fn flaw_of(collector: Value) -> String {
    read(json!({"selector": {}, "collector": collector})).unwrap_err()
}

#[test]
fn a_tracing_reads_back_from_what_it_prints() {
    let collector = json!({"endpoint": "http://Otel.lab:4318/", "protocol": "http/protobuf"});
    let spec = json!({"selector": {"app": "web"}, "collector": collector, "startTraces": "0.5%"});
    let document = read(spec).unwrap();
    assert_eq!(document.to_value()["spec"]["collector"]["endpoint"], "http://otel.lab:4318");
    assert_eq!(Document::read(&document.to_value()), Ok(document));
    assert_eq!(DocumentRef::of_config_map("borough.tracing.all").unwrap().kind, Kind::Tracing);
}

#[test]
fn a_url_gives_the_host_the_port_and_the_path_for_spans() {
    for (text, host, port, path) in [
        ("http://otel", "otel", 80, "/v1/traces"),
        ("https://otel.test./otlp/", "otel.test.", 443, "/otlp/v1/traces"),
        ("http://10.0.0.1:4318/v1/traces", "10.0.0.1", 4318, "/v1/traces"),
        ("http://[fd00::1]", "fd00::1", 80, "/v1/traces"),
        ("http://[fd00::1]:4317", "fd00::1", 4317, "/v1/traces"),
    ] {
        let url: CollectorUrl = text.parse().unwrap();
        assert_eq!((url.host(), url.port(), url.traces_path().as_str()), (host, port, path));
    }
}

#[test]
fn a_bad_url_is_refused_with_its_cause_and_is_not_quoted() {
    let long = format!("http://otel/{}", "s3cret".repeat(100));
    for (endpoint, cause) in [
        ("otel:4317", "start it with http://"),
        ("http://ann:s3cret@otel", "no user name"),
        ("http://otel/?key=s3cret", "no user name"),
        ("http://", "its host"),
        ("http://fd00::1", "its host"),
        ("http://otel\r\ns3cret", "its host"),
        ("http://otel:0", "its port"),
        ("http://otel:65536", "its port"),
        ("http://otel/a s3cret", "its path"),
        (&long, "512 characters"),
    ] {
        let flaw = flaw_of(json!({"endpoint": endpoint, "protocol": "http/protobuf"}));
        assert!(flaw.starts_with("spec.collector.endpoint: ") && flaw.contains(cause), "{flaw}");
        assert!(!flaw.contains("s3cret"), "{flaw}");
    }
}

#[test]
fn a_collector_whose_fields_do_not_fit_together_is_refused() {
    let large = "a".repeat(MAX_CA_BYTES + 1);
    for (collector, cause) in [
        (json!({"endpoint": "http://otel/v1/traces", "protocol": "grpc"}), "has no path"),
        (json!({"endpoint": "http://otel", "protocol": "grpc", "ca": "a"}), "only for an https"),
        (json!({"endpoint": "https://otel", "protocol": "grpc", "ca": large}), "8 KiB"),
        (json!({"endpoint": "http://otel", "protocol": "http/json"}), "http/protobuf"),
        (json!({"endpoint": "http://otel"}), "protocol"),
    ] {
        let flaw = flaw_of(collector);
        assert!(flaw.contains(cause), "{flaw}");
    }
}

#[test]
fn a_share_with_no_unit_and_a_selector_that_no_pod_can_match_are_refused() {
    let collector = json!({"endpoint": "http://otel", "protocol": "grpc"});
    for (spec, cause) in [
        (json!({"selector": {}, "collector": collector, "startTraces": 0.1}), "with the sign"),
        (json!({"selector": {"app": "a b"}, "collector": collector}), "no pod can have"),
        (json!({"selector": {"matchLabels": {}}, "collector": collector}), "labels themselves"),
    ] {
        let flaw = read(spec).unwrap_err();
        assert!(flaw.contains(cause), "{flaw}");
    }
}
