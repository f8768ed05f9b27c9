//! The accounting of one sending of a request: its metrics, and the load on its endpoint.

use std::sync::Arc;

use borough_api::v1::Protocol;
use borough_config::policy::Refusal;
use http::StatusCode;

use super::{
    exchange::{RequestHead, ResponseSummary},
    reply::LocalReply,
    route::Routing,
    span,
};
use crate::{
    balance::Host,
    metrics::{Ending, RequestMetrics, RequestSummary},
    upstream::Meters,
};

/// One that is dropped before it is ended counts as broken.
pub(super) struct Attempt {
    meters: Meters,
    /// `None` once it has been counted.
    request: Option<RequestMetrics>,
    is_grpc: bool,
    was_over_limit: bool,
}

impl Attempt {
    pub(super) fn begin(
        meters: Meters,
        head: &impl RequestHead,
        routing: &mut Routing<'_>,
    ) -> Self {
        if let Some(host) = &meters.host {
            host.load().begin();
        }
        let mut request = if routing.is_due_probe {
            RequestMetrics::of_probe(head.protocol())
        } else {
            meters.metrics.begin(head.protocol(), || head.summary())
        };
        request.route.clone_from(&routing.name);
        request.note_trace(|| span::trace_id(head));
        request.delay = std::mem::take(&mut routing.delay);
        Self {
            meters,
            request: Some(request),
            is_grpc: head.protocol() == Protocol::Grpc,
            was_over_limit: false,
        }
    }

    pub(super) fn host(&self) -> Option<&Arc<Host>> {
        self.meters.host.as_ref()
    }

    pub(super) fn note_response(&mut self, response: &ResponseSummary) {
        self.was_over_limit = response.is_over_limit;
        self.note_status(response.status, response.grpc_status);
    }

    fn note_status(&mut self, status: u16, grpc_status: Option<u32>) {
        if let Some(request) = &mut self.request {
            request.responded(status);
        }
        self.note_trailers(grpc_status);
    }

    pub(super) fn note_trailers(&mut self, grpc_status: Option<u32>) {
        if let Some((request, grpc_status)) = self.request.as_mut().zip(grpc_status) {
            request.set_grpc_status(grpc_status);
        }
    }

    pub(super) fn end(mut self, ending: Ending, refusal: Option<Refusal>) {
        if let Some(request) = &mut self.request {
            request.refusal = refusal;
        }
        self.count(ending);
    }

    /// Counts the proxy's own reply as the response.
    pub(super) fn end_with(mut self, reply: LocalReply, refusal: Option<Refusal>) {
        match reply.grpc_status().filter(|_| self.is_grpc) {
            Some(status) => self.note_status(StatusCode::OK.as_u16(), Some(status)),
            None => self.note_status(reply.status().as_u16(), None),
        }
        self.end(Ending::Complete, refusal);
    }

    /// Ends the attempt without counting it as a request.
    pub(super) fn forget(mut self) {
        if let Some((request, host)) = self.request.take().zip(self.host()) {
            host.load().end(request.wait(), None);
        }
    }

    fn count(&mut self, ending: Ending) {
        let Some(request) = self.request.take() else { return };
        if let Some(host) = self.host() {
            // A request that its client gave up says nothing of the endpoint's health. Nor does one that
            // met a limit: a quick 429 must not draw more traffic, and a 503 must not eject a busy pod.
            let is_telling = ending != Ending::Cancelled && !self.was_over_limit;
            let success = is_telling.then(|| request.succeeded(ending));
            host.load().end(request.wait(), success);
        }
        self.meters.metrics.end(request, ending);
    }
}

/// An HTTP/1 head that cannot be read never enters the pipeline, and still counts as a request.
pub(crate) fn count_unread_head(meters: Meters, reply: LocalReply) {
    let request = meters.metrics.begin(Protocol::Http1, RequestSummary::default);
    let meters = Meters { host: None, ..meters };
    Attempt { meters, request: Some(request), is_grpc: false, was_over_limit: false }
        .end_with(reply, None);
}

impl Drop for Attempt {
    fn drop(&mut self) {
        self.count(Ending::Broken);
    }
}
