//! A collector built on the OTLP protos, for both transports. The cluster tests use it too.

use std::{
    convert::Infallible,
    sync::{Arc, Mutex},
};

use anyhow::ensure;
use bytes::Bytes;
use http::{HeaderMap, Request, Response};
use http_body_util::{BodyExt, Full, combinators::BoxBody};
use hyper::{body::Incoming, service::service_fn};
use hyper_util::{
    rt::{TokioExecutor, TokioIo},
    server::conn::auto,
};
use opentelemetry_proto::tonic::{
    collector::trace::v1::ExportTraceServiceRequest,
    common::v1::{KeyValue, any_value::Value},
    trace::v1::{Span, span::SpanKind},
};
use prost::Message;
use tokio::net::TcpListener;
use tokio_rustls::TlsAcceptor;

const GRPC_METHOD: &str = "/opentelemetry.proto.collector.trace.v1.TraceService/Export";

#[derive(Clone, Default)]
pub struct Collector(Arc<Mutex<Vec<Collected>>>);

#[derive(Debug, Clone)]
pub struct Collected {
    pub span: Span,
    resource: Vec<KeyValue>,
    /// The `traceparent` of the request that brought it.
    pub context_of_export: String,
}

impl Collector {
    pub fn serve(listener: TcpListener, tls: Option<TlsAcceptor>) -> Self {
        let collector = Self::default();
        let served = collector.clone();
        serve(listener, tls, move |request| served.clone().answer(request));
        collector
    }

    pub fn spans(&self) -> Vec<Collected> {
        self.0.lock().unwrap().clone()
    }

    /// Fails unless the trace has just so many spans.
    pub fn trace(&self, id: &str, count: usize) -> anyhow::Result<Vec<Collected>> {
        let mut spans = self.spans();
        spans.retain(|collected| hexadecimal(&collected.span.trace_id) == id);
        ensure!(spans.len() == count, "{spans:#?}");
        Ok(spans)
    }

    async fn answer(self, request: Request<Incoming>) -> Response<BoxBody<Bytes, Infallible>> {
        let (head, body) = request.into_parts();
        let body = body.collect().await.unwrap().to_bytes();
        let content_type = head.headers["content-type"].to_str().unwrap();
        let response = Response::builder().header("content-type", content_type);
        match (head.uri.path(), content_type) {
            ("/v1/traces", "application/x-protobuf") => {
                self.keep(&body, &head.headers);
                response.body(Full::default().boxed()).unwrap()
            }
            (GRPC_METHOD, "application/grpc") => {
                self.keep(&body[5..], &head.headers);
                let trailers = HeaderMap::from_iter([("grpc-status".parse().unwrap(), 0.into())]);
                let empty_message = Full::from(vec![0; 5]);
                let body = empty_message.with_trailers(std::future::ready(Some(Ok(trailers))));
                response.body(body.boxed()).unwrap()
            }
            _ => response.status(404).body(Full::default().boxed()).unwrap(),
        }
    }

    fn keep(&self, message: &[u8], headers: &HeaderMap) {
        let context_of_export = headers["traceparent"].to_str().unwrap();
        let mut kept = self.0.lock().unwrap();
        for of_resource in ExportTraceServiceRequest::decode(message).unwrap().resource_spans {
            let resource = of_resource.resource.unwrap().attributes;
            for span in of_resource.scope_spans.into_iter().flat_map(|scope| scope.spans) {
                let context_of_export = context_of_export.to_owned();
                kept.push(Collected { span, resource: resource.clone(), context_of_export });
            }
        }
    }
}

impl Collected {
    /// An attribute of the span or of its resource, as text. Empty if neither has it.
    pub fn get(&self, key: &str) -> String {
        let found = self.span.attributes.iter().chain(&self.resource).find(|pair| pair.key == key);
        match found.and_then(|pair| pair.value.clone()?.value) {
            Some(Value::StringValue(text)) => text,
            Some(Value::IntValue(number)) => number.to_string(),
            Some(Value::BoolValue(truth)) => truth.to_string(),
            _ => String::new(),
        }
    }

    pub fn id(&self) -> String {
        hexadecimal(&self.span.span_id)
    }
}

/// The spans below `parent`, in the order of their starts. Each has a line that is indented by its depth,
/// with its service, its kind and its status.
pub fn tree(spans: &[Collected], parent: &str) -> Vec<String> {
    let is_child = |child: &&Collected| hexadecimal(&child.span.parent_span_id) == parent;
    let mut children = Vec::from_iter(spans.iter().filter(is_child));
    children.sort_by_key(|child| child.span.start_time_unix_nano);
    let mut lines = Vec::new();
    for child in children {
        let kind = match child.span.kind() {
            SpanKind::Client => "client",
            SpanKind::Server => "server",
            other => other.as_str_name(),
        };
        let status =
            child.get("http.response.status_code") + &child.get("rpc.response.status_code");
        lines.push(format!("{} {kind} {status}", child.get("service.name")));
        lines.extend(tree(spans, &child.id()).iter().map(|line| format!("  {line}")));
    }
    lines
}

/// Serves HTTP/1 and HTTP/2 until the runtime ends.
pub fn serve<F>(
    listener: TcpListener,
    tls: Option<TlsAcceptor>,
    answer: impl Fn(Request<Incoming>) -> F + Clone + Send + 'static,
) where
    F: Future<Output = Response<BoxBody<Bytes, Infallible>>> + Send + 'static,
{
    tokio::spawn(async move {
        while let Ok((stream, _)) = listener.accept().await {
            let tls = tls.clone();
            let answer = answer.clone();
            let service = service_fn(move |request| {
                let answering = answer(request);
                async move { Ok::<_, Infallible>(answering.await) }
            });
            tokio::spawn(async move {
                let stream: Box<dyn borough_api::channel::Transport> = match tls {
                    Some(tls) => Box::new(tls.accept(stream).await.ok()?),
                    None => Box::new(stream),
                };
                let server = auto::Builder::new(TokioExecutor::new());
                server.serve_connection(TokioIo::new(stream), service).await.ok()
            });
        }
    });
}

fn hexadecimal(id: &[u8]) -> String {
    data_encoding::HEXLOWER.encode(id)
}
