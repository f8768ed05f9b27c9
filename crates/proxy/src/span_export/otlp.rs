//! Spans in OTLP's form, under OpenTelemetry's conventions for HTTP, RPC and Kubernetes. What those have
//! no word for starts with `borough.`.

use std::time::{SystemTime, UNIX_EPOCH};

use borough_api::{
    grpc_method, statuses,
    v1::{Protocol, TracedPod},
};
use borough_config::{VERSION, pod::PROXY_CONTAINER};
use http::uri::Authority;
use opentelemetry_proto::tonic::{
    collector::trace::v1::ExportTraceServiceRequest,
    common::v1::{AnyValue, InstrumentationScope, KeyValue, any_value::Value},
    resource::v1::Resource,
    trace::v1::{
        ResourceSpans, ScopeSpans, Span, SpanFlags, Status,
        span::{Event, SpanKind},
        status::StatusCode,
    },
};
use opentelemetry_semantic_conventions::{SCHEMA_URL, attribute as key};

use crate::{
    metrics::GRPC_SERVER_FAULTS,
    trace::{Retry, SpanRecord},
};

const CLIENT_ID: &str = "borough.client.id";
const SERVER_ID: &str = "borough.server.id";
/// What the conventions give for a value that is not among the known ones.
const OTHER: &str = "_OTHER";
const KNOWN_METHODS: [&str; 10] =
    ["CONNECT", "DELETE", "GET", "HEAD", "OPTIONS", "PATCH", "POST", "PUT", "QUERY", "TRACE"];
const WORKLOAD_KEYS: [(&str, &str); 6] = [
    ("Deployment", key::K8S_DEPLOYMENT_NAME),
    ("StatefulSet", key::K8S_STATEFULSET_NAME),
    ("DaemonSet", key::K8S_DAEMONSET_NAME),
    ("ReplicaSet", key::K8S_REPLICASET_NAME),
    ("Job", key::K8S_JOB_NAME),
    ("CronJob", key::K8S_CRONJOB_NAME),
];

#[derive(Default)]
struct Attributes(Vec<KeyValue>);

impl Attributes {
    fn add(&mut self, key: &str, value: Value) {
        let value = Some(AnyValue { value: Some(value) });
        self.0.push(KeyValue { key: key.to_owned(), value, ..KeyValue::default() });
    }

    /// Empty text stands for what is not known, and is left out.
    fn text(&mut self, key: &str, text: &str) {
        if !text.is_empty() {
            self.add(key, Value::StringValue(text.to_owned()));
        }
    }
}

pub(super) fn request(pod: &TracedPod, spans: Vec<Span>) -> ExportTraceServiceRequest {
    let scope = InstrumentationScope {
        name: PROXY_CONTAINER.into(),
        version: VERSION.into(),
        ..InstrumentationScope::default()
    };
    let spans = ScopeSpans { scope: Some(scope), spans, schema_url: SCHEMA_URL.into() };
    ExportTraceServiceRequest {
        resource_spans: vec![ResourceSpans {
            resource: Some(resource(pod)),
            scope_spans: vec![spans],
            schema_url: SCHEMA_URL.into(),
        }],
    }
}

fn resource(pod: &TracedPod) -> Resource {
    let mut attributes = Attributes::default();
    attributes.text(key::SERVICE_NAME, &pod.workload_name);
    attributes.text(key::SERVICE_NAMESPACE, &pod.namespace);
    attributes.text(key::K8S_NAMESPACE_NAME, &pod.namespace);
    attributes.text(key::K8S_POD_NAME, &pod.name);
    attributes.text(key::K8S_POD_UID, &pod.uid);
    attributes.text(key::K8S_CONTAINER_NAME, PROXY_CONTAINER);
    attributes.text(key::K8S_NODE_NAME, &pod.node);
    if let Some((_, key)) = WORKLOAD_KEYS.iter().find(|(kind, _)| *kind == pod.workload_kind) {
        attributes.text(key, &pod.workload_name);
    }
    Resource { attributes: attributes.0, ..Resource::default() }
}

pub(super) fn span(record: &SpanRecord, pod: &TracedPod) -> Span {
    let mut attributes = Attributes::default();
    let name = if record.protocol == Protocol::Grpc {
        describe_rpc(record, &mut attributes)
    } else {
        describe_http(record, &mut attributes)
    };
    describe_ends(record, pod, &mut attributes);
    describe_handling(record, &mut attributes);
    let status = error_type(record).map(|error_type| {
        attributes.text(key::ERROR_TYPE, &error_type);
        let message = record.local_reply.unwrap_or_default().to_owned();
        Status { code: StatusCode::Error.into(), message }
    });

    // A parent is always of another process: the app, or another proxy.
    let mut flags =
        u32::from(record.context.flags.to_u8()) | SpanFlags::ContextHasIsRemoteMask as u32;
    if record.parent_id.is_some() {
        flags |= SpanFlags::ContextIsRemoteMask as u32;
    }
    Span {
        trace_id: record.context.trace_id.to_bytes().into(),
        span_id: record.context.parent_id.to_bytes().into(),
        parent_span_id: record.parent_id.map(|id| id.to_bytes().into()).unwrap_or_default(),
        flags,
        name: name.to_owned(),
        kind: if record.is_inbound { SpanKind::Server } else { SpanKind::Client }.into(),
        start_time_unix_nano: unix_nanos(record.started),
        end_time_unix_nano: unix_nanos(record.started + record.duration),
        attributes: attributes.0,
        events: record.retries.iter().map(|retry| retry_event(record, retry)).collect(),
        status,
        ..Span::default()
    }
}

/// Returns the span's name.
fn describe_http<'a>(record: &'a SpanRecord, attributes: &mut Attributes) -> &'a str {
    if record.is_inbound {
        attributes.text(key::URL_SCHEME, "http");
        attributes.text(key::URL_PATH, &record.path);
    } else {
        attributes.text(key::URL_FULL, &format!("http://{}{}", record.authority, record.path));
    }
    if record.protocol == Protocol::Http2 {
        attributes.text(key::NETWORK_PROTOCOL_VERSION, "2");
    }
    if let Some(status) = record.status {
        attributes.add(key::HTTP_RESPONSE_STATUS_CODE, Value::IntValue(status.into()));
    }
    if KNOWN_METHODS.contains(&record.method.as_str()) {
        attributes.text(key::HTTP_REQUEST_METHOD, &record.method);
        return &record.method;
    }
    attributes.text(key::HTTP_REQUEST_METHOD, OTHER);
    attributes.text(key::HTTP_REQUEST_METHOD_ORIGINAL, &record.method);
    "HTTP"
}

/// Returns the span's name.
fn describe_rpc<'a>(record: &'a SpanRecord, attributes: &mut Attributes) -> &'a str {
    attributes.text(key::RPC_SYSTEM_NAME, "grpc");
    if let Some(code) = record.grpc_status {
        attributes.text(key::RPC_RESPONSE_STATUS_CODE, &statuses::Status::grpc(code).to_string());
    }
    let method = record.path.trim_start_matches('/');
    if grpc_method::is_well_formed(method) {
        attributes.text(key::RPC_METHOD, method);
        return method;
    }
    attributes.text(key::RPC_METHOD, OTHER);
    attributes.text(key::RPC_METHOD_ORIGINAL, method);
    "grpc"
}

fn describe_ends(record: &SpanRecord, pod: &TracedPod, attributes: &mut Attributes) {
    if let Ok(authority) = record.authority.parse::<Authority>() {
        attributes.text(key::SERVER_ADDRESS, authority.host().trim_matches(['[', ']']));
        attributes
            .add(key::SERVER_PORT, Value::IntValue(authority.port_u16().unwrap_or(80).into()));
    }
    let (own, peer) =
        if record.is_inbound { (SERVER_ID, CLIENT_ID) } else { (CLIENT_ID, SERVER_ID) };
    attributes.text(own, &pod.spiffe_id);
    attributes.text(peer, &record.peer_id);
    attributes.text(key::CLIENT_ADDRESS, &record.caller_address);
    attributes.text("borough.service", &record.service);
}

/// What the proxy has done with the request.
fn describe_handling(record: &SpanRecord, attributes: &mut Attributes) {
    if let Some(route) = &record.route {
        attributes.text("borough.route.kind", &route.kind);
        attributes.text("borough.route.name", &format!("{}/{}", route.namespace, route.name));
        attributes.text("borough.route.rule", &route.rule);
    }
    if !record.retries.is_empty() {
        let count = record.retries.len() as i64;
        attributes.add(key::HTTP_REQUEST_RESEND_COUNT, Value::IntValue(count));
    }
    if let Some(refusal) = record.refusal {
        attributes.text("borough.refusal.reason", refusal.reason.as_str());
        attributes.add("borough.refusal.enforced", Value::BoolValue(refusal.is_enforced));
    }
    attributes.text("borough.local_reply", record.local_reply.unwrap_or_default());
    if record.is_cancelled {
        attributes.add("borough.cancelled", Value::BoolValue(true));
    }
}

/// `None` unless the conventions take the request for an error. A caller's own mistake is one only in its
/// own span, and giving a request up is none.
fn error_type(record: &SpanRecord) -> Option<String> {
    if let Some(breakage) = record.breakage {
        return Some(breakage.to_owned());
    }
    if let Some(code) = record.grpc_status.filter(|_| record.protocol == Protocol::Grpc) {
        let is_error =
            if record.is_inbound { GRPC_SERVER_FAULTS.contains(&code) } else { code != 0 };
        return is_error.then(|| statuses::Status::grpc(code).to_string());
    }
    let first_error = if record.is_inbound { 500 } else { 400 };
    match record.status {
        Some(status) if status >= first_error => Some(status.to_string()),
        // A gRPC call that ends with no status has failed.
        _ if record.protocol == Protocol::Grpc && !record.is_cancelled => Some(OTHER.to_owned()),
        _ => None,
    }
}

fn retry_event(record: &SpanRecord, retry: &Retry) -> Event {
    let mut attributes = Attributes::default();
    attributes.text(key::ERROR_TYPE, &retry.cause);
    attributes.text(SERVER_ID, &retry.server_id);
    Event {
        time_unix_nano: unix_nanos(record.started + retry.after),
        name: "borough.retry".into(),
        attributes: attributes.0,
        ..Event::default()
    }
}

fn unix_nanos(time: SystemTime) -> u64 {
    time.duration_since(UNIX_EPOCH).unwrap_or_default().as_nanos() as u64
}

#[cfg(test)]
mod tests {
    use opentelemetry::TraceFlags;

    use super::*;
    use crate::trace::TraceParent;

    fn record(protocol: Protocol) -> SpanRecord {
        SpanRecord { protocol, ..SpanRecord::new(TraceParent::of_new_trace(TraceFlags::SAMPLED)) }
    }

    /// The error types of the client's span and of the server's.
    fn errors(record: SpanRecord) -> [String; 2] {
        [false, true].map(|is_inbound| {
            error_type(&SpanRecord { is_inbound, ..record.clone() }).unwrap_or_default()
        })
    }

    #[test]
    fn a_callers_mistake_is_an_error_only_in_its_own_span() {
        let http = |status| errors(SpanRecord { status: Some(status), ..record(Protocol::Http1) });
        assert_eq!([200, 404, 503].map(http), [["", ""], ["404", ""], ["503", "503"]]);
        let grpc = |grpc_status| {
            errors(SpanRecord { status: Some(200), grpc_status, ..record(Protocol::Grpc) })
        };
        assert_eq!(
            [Some(0), Some(5), Some(13), None].map(grpc),
            [["", ""], ["NOT_FOUND", ""], ["INTERNAL", "INTERNAL"], [OTHER, OTHER]]
        );
    }

    #[test]
    fn a_response_that_breaks_off_is_an_error_and_one_that_is_given_up_is_not() {
        let begun = SpanRecord { status: Some(200), ..record(Protocol::Grpc) };
        assert_eq!(errors(SpanRecord { breakage: Some("cut"), ..begun.clone() }), ["cut", "cut"]);
        assert_eq!(errors(SpanRecord { is_cancelled: true, ..begun }), ["", ""]);
    }

    #[test]
    fn a_caller_cannot_name_a_span_by_an_unknown_method_or_by_a_path() {
        let name = |protocol| {
            let record =
                SpanRecord { method: "BREW".into(), path: "/a/42".into(), ..record(protocol) };
            span(&record, &TracedPod::default()).name
        };
        assert_eq!([Protocol::Http1, Protocol::Grpc].map(name), ["HTTP", "grpc"]);
    }
}
