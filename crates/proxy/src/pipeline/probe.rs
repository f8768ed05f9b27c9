//! A request that looks like one of the kubelet's, on its way in.

use std::sync::Arc;

use borough_api::v1::HeaderChanges;

use super::{
    Handler,
    exchange::{RequestHead, ResponseSummary},
    reply::LocalReply,
    route::Routing,
};
use crate::authz::{Answer, ConnectionAuthorizer, Probe};

pub(super) struct ProbeRequest {
    probe: Arc<Probe>,
    is_due: bool,
    /// Set if it passes a Policy or a limit only because it looks like a probe. The app then gets the
    /// request as the pod declares it, and the caller gets only the status.
    is_confined: bool,
}

impl ProbeRequest {
    pub(super) fn recognize(
        head: &impl RequestHead,
        authorizer: &ConnectionAuthorizer,
        handler: &Handler,
    ) -> Option<Self> {
        let (probe, is_due) = authorizer.find_probe(head.protocol(), head)?;
        let is_refused =
            authorizer.check(head.traffic()).is_some_and(|refusal| refusal.is_enforced);
        let is_confined = !probe.is_grpc() && (is_refused || handler.is_limited());
        Some(Self { probe, is_due, is_confined })
    }

    pub(super) fn prepare(
        &self,
        head: &mut impl RequestHead,
        route: &mut Routing<'_>,
        authorizer: &ConnectionAuthorizer,
    ) {
        route.is_due_probe = self.is_due;
        if !self.is_confined {
            return;
        }
        // One that is out of turn may still be the kubelet's, so it cannot be refused. The last answer
        // serves it as well, and a flood of them then sends the app no request.
        if let Some(answer) = self.probe.recent_answer().filter(|_| !self.is_due) {
            return reply_with(answer, route);
        }
        if let Some(add) = self.probe.headers_for(head, authorizer.pod_ip()) {
            head.remove_all_headers();
            head.change_headers(&HeaderChanges { add, ..HeaderChanges::default() });
        }
    }

    pub(super) fn note_response(
        &self,
        head: &impl RequestHead,
        response: &ResponseSummary,
        route: &mut Routing<'_>,
        authorizer: &ConnectionAuthorizer,
    ) {
        if let Some(location) = &response.location {
            authorizer.note_redirect(&self.probe, head.summary().target, location);
        }
        if self.is_confined {
            let answer = Answer { status: response.status, location: response.location.clone() };
            self.probe.note_answer(answer.clone());
            reply_with(answer, route);
        }
    }
}

fn reply_with(answer: Answer, route: &mut Routing<'_>) {
    route.reply = Some(LocalReply::ProbeStatus { status: answer.status });
    route.location = answer.location.map(String::into_bytes);
}
