//! What is kept of one request until its span is exported. It takes far less memory than OTLP's form.

use std::{
    sync::Arc,
    time::{Duration, SystemTime},
};

use borough_api::v1::{Protocol, RouteName};
use borough_config::policy::Refusal;
use opentelemetry::SpanId;

use super::traceparent::TraceParent;

#[derive(Debug, Clone)]
pub(crate) struct SpanRecord {
    /// As the next hop gets it, with this span as the parent.
    pub(crate) context: TraceParent,
    /// `None` if this proxy has started the trace.
    pub(crate) parent_id: Option<SpanId>,
    pub(crate) is_inbound: bool,
    pub(crate) started: SystemTime,
    pub(crate) duration: Duration,
    pub(crate) protocol: Protocol,
    pub(crate) method: String,
    pub(crate) authority: String,
    /// It has no query.
    pub(crate) path: String,
    /// The other end's identity. Empty in plaintext.
    pub(crate) peer_id: String,
    /// A plaintext caller's address, if that is a private one.
    pub(crate) caller_address: String,
    /// The Service that was called, as `NAMESPACE/NAME`.
    pub(crate) service: String,
    pub(crate) route: Option<Arc<RouteName>>,
    pub(crate) retries: Vec<Retry>,
    pub(crate) status: Option<u16>,
    pub(crate) grpc_status: Option<u32>,
    pub(crate) refusal: Option<Refusal>,
    /// Why the proxy answered in the server's place, or broke the response off.
    pub(crate) local_reply: Option<&'static str>,
    /// Why the caller did not get a whole response, in one word.
    pub(crate) breakage: Option<&'static str>,
    pub(crate) is_cancelled: bool,
}

/// An attempt after which the request was sent again. A route or a Service allows only a few.
#[derive(Debug, Clone)]
pub(crate) struct Retry {
    /// From the start of the span to the end of the attempt.
    pub(crate) after: Duration,
    /// The attempt's HTTP status, or the word for its lack of one.
    pub(crate) cause: String,
    pub(crate) server_id: String,
}

impl SpanRecord {
    /// The record of a request that begins now, of which nothing else is known yet.
    pub(crate) fn new(context: TraceParent) -> Self {
        Self {
            context,
            parent_id: None,
            is_inbound: false,
            started: SystemTime::now(),
            duration: Duration::ZERO,
            protocol: Protocol::Unspecified,
            method: String::new(),
            authority: String::new(),
            path: String::new(),
            peer_id: String::new(),
            caller_address: String::new(),
            service: String::new(),
            route: None,
            retries: Vec::new(),
            status: None,
            grpc_status: None,
            refusal: None,
            local_reply: None,
            breakage: None,
            is_cancelled: false,
        }
    }

    /// About how much memory it takes.
    pub(crate) fn bytes(&self) -> usize {
        let Self { method, authority, path, peer_id, caller_address, service, .. } = self;
        let texts = [method, authority, path, peer_id, caller_address, service];
        let retries =
            self.retries.iter().map(|retry| size_of::<Retry>() + retry.server_id.capacity());
        size_of::<Self>() + texts.into_iter().map(String::capacity).chain(retries).sum::<usize>()
    }
}
