//! The span of one request in a sampled trace: a server's on the way in, and a client's on the way out.
//!
//! One span covers all attempts, since a request that is sent again keeps the head that it had.

use std::{net::IpAddr, sync::Arc, time::Instant};

use borough_api::v1::{Header, HeaderChanges, Protocol, RouteName};
use borough_config::policy::Refusal;
use http::StatusCode;
use opentelemetry::{SpanId, TraceFlags};

use super::{
    Handler,
    exchange::{Failure, RequestHead, ResponseSummary},
    reply::LocalReply,
};
use crate::{
    balance::Outcome,
    memory::Charge,
    metrics::{self, ConnectionMetrics},
    trace::{
        Queue, Recorder, Retry, SpanRecord, TRACEPARENT, TRACESTATE, TraceParent, new_span_id,
    },
};

const CONNECTION_TERMINATED: &str = "connection_terminated";
const UNPROCESSED: &str = "unprocessed";

/// A request's span, if it has one. If it has none, each call here costs one branch.
#[derive(Default)]
pub(super) struct MaybeSpan(Option<Box<Span>>);

/// It goes to the queue when it is dropped. If that is before it has been ended, it shows as broken.
pub(super) struct Span {
    record: SpanRecord,
    began: Instant,
    queue: Arc<Queue>,
    _charge: Charge,
}

impl MaybeSpan {
    #[inline]
    pub(super) fn begin(
        &mut self,
        head: &mut impl RequestHead,
        handler: &Handler,
        route: Option<&Arc<RouteName>>,
    ) {
        if handler.tracer.as_ref().is_some_and(|tracer| tracer.is_on()) {
            self.0 = Span::begin(head, handler, route);
        }
    }

    #[inline]
    pub(super) fn note(&mut self, note: impl FnOnce(&mut Span)) {
        if let Some(span) = &mut self.0 {
            note(span);
        }
    }

    /// Hands the span to the queue, once `end` has said how the request went.
    #[inline]
    pub(super) fn finish(&mut self, end: impl FnOnce(&mut Span)) {
        if let Some(mut span) = self.0.take() {
            end(&mut span);
        }
    }
}

impl Span {
    /// Begins a span if the request is to have one, and makes it the parent of the next hop's. A request
    /// that gets none keeps the parent that it has, so the rest of its trace still nests.
    #[inline(never)]
    fn begin(
        head: &mut impl RequestHead,
        handler: &Handler,
        route: Option<&Arc<RouteName>>,
    ) -> Option<Box<Self>> {
        let recorder = handler.tracer.as_ref()?.recorder()?;
        let is_inbound = handler.enforcer.is_some();
        let (context, parent_id) = sample(head, &recorder)?;
        if !recorder.admits(is_inbound) {
            return None;
        }
        // A `tracestate` that came with no `traceparent` belongs to no trace.
        let remove = Vec::from_iter(parent_id.is_none().then(|| TRACESTATE.to_owned()));
        let set = vec![Header { name: TRACEPARENT.into(), value: context.to_string() }];
        head.change_headers(&HeaderChanges { set, remove, ..HeaderChanges::default() });

        let mut request = metrics::detail(head.protocol(), &head.summary());
        // Java's servers put a session's ID after a semicolon.
        request.path.truncate(request.path.find(';').unwrap_or(request.path.len()));
        let record = SpanRecord {
            parent_id,
            is_inbound,
            protocol: head.protocol(),
            method: request.method,
            authority: request.authority,
            path: request.path,
            route: route.cloned(),
            breakage: Some(CONNECTION_TERMINATED),
            ..SpanRecord::new(context)
        };
        let _charge = handler.account.charge(record.bytes());
        let queue = recorder.queue.clone();
        let mut span = Box::new(Self { record, began: Instant::now(), queue, _charge });
        if let Some(enforcer) = &handler.enforcer {
            span.note_peer(&enforcer.metrics);
        }
        Some(span)
    }

    /// Takes the other end from the series that an attempt counts in.
    pub(super) fn note_peer(&mut self, connection: &ConnectionMetrics) {
        let key = connection.key();
        self.record.peer_id.clone_from(&key.peer_spiffe_id);
        self.record.service.clone_from(&key.service);
        if self.record.is_inbound && key.peer_address.parse::<IpAddr>().is_ok() {
            self.record.caller_address.clone_from(&key.peer_address);
        }
    }

    pub(super) fn note_retry(&mut self, outcome: Outcome) {
        let cause = match outcome {
            Outcome::Status(status) => status.to_string(),
            Outcome::NoResponse => "no_response".to_owned(),
            Outcome::Unprocessed => UNPROCESSED.to_owned(),
        };
        let server_id = std::mem::take(&mut self.record.peer_id);
        self.record.retries.push(Retry { after: self.began.elapsed(), cause, server_id });
    }

    pub(super) fn note_response(&mut self, response: &ResponseSummary) {
        self.record.status = Some(response.status);
        self.record.grpc_status = response.grpc_status;
    }

    /// Ends the span of a request that the proxy has answered itself.
    pub(super) fn end_with(&mut self, reply: LocalReply, refusal: Option<Refusal>) {
        let grpc_status = reply.grpc_status().filter(|_| self.record.protocol == Protocol::Grpc);
        let status = if grpc_status.is_some() { StatusCode::OK } else { reply.status() };
        self.record.status = Some(status.as_u16());
        self.record.local_reply = Some(reply.message());
        self.end(Ok(grpc_status), refusal);
    }

    /// `relayed` has the gRPC status in the trailers of a response that ended well.
    pub(super) fn end(&mut self, relayed: Result<Option<u32>, Failure>, refusal: Option<Refusal>) {
        let record = &mut self.record;
        record.refusal = refusal;
        record.breakage = None;
        match relayed {
            Ok(grpc_status) => record.grpc_status = grpc_status.or(record.grpc_status),
            Err(Failure::Cancelled) => record.is_cancelled = true,
            Err(Failure::Local(reply)) => {
                record.local_reply = Some(reply.message());
                record.breakage = Some(error_type(reply));
            }
            Err(Failure::Broken) => record.breakage = Some(CONNECTION_TERMINATED),
            Err(Failure::Unprocessed) => record.breakage = Some(UNPROCESSED),
            Err(Failure::WrongProtocol) => record.breakage = Some("http_protocol_error"),
        }
    }
}

impl Drop for Span {
    fn drop(&mut self) {
        let empty = SpanRecord::new(self.record.context);
        let record = std::mem::replace(&mut self.record, empty);
        self.queue.push(SpanRecord { duration: self.began.elapsed(), ..record });
    }
}

/// The trace of a request, sampled or not.
pub(super) fn trace_id(head: &impl RequestHead) -> Option<String> {
    Some(TraceParent::parse(&head.header(TRACEPARENT)?)?.trace_id.to_string())
}

/// What the next hop is to be told of a sampled request, and the parent of this proxy's span.
fn sample(
    head: &mut impl RequestHead,
    recorder: &Recorder,
) -> Option<(TraceParent, Option<SpanId>)> {
    let received = head.header(TRACEPARENT).map(|value| TraceParent::parse(&value));
    match received {
        Some(Some(received)) => received.flags.is_sampled().then(|| {
            (TraceParent { parent_id: new_span_id(), ..received }, Some(received.parent_id))
        }),
        // The standard has such a trace end here, with its state. A later hop may start a new one.
        Some(None) => {
            head.remove_header(TRACEPARENT);
            head.remove_header(TRACESTATE);
            None
        }
        None => recorder
            .draws_new_trace()
            .then(|| (TraceParent::of_new_trace(TraceFlags::SAMPLED), None)),
    }
}

/// The error type in the reply's `Proxy-Status`.
fn error_type(reply: LocalReply) -> &'static str {
    let mut parameters = reply.proxy_status().split("; ");
    parameters.find_map(|parameter| parameter.strip_prefix("error=")).unwrap_or_default()
}
