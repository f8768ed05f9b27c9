//! The life of one request, in either version of HTTP.
//!
//! The protocol's own module reads a head and calls [`run`]. That authorizes the request, checks a
//! connection out, sends the request, decides whether to send it again, and relays the response. All
//! that differs between the versions is behind [`RequestHead`] and [`Exchange`].

mod attempt;
mod exchange;
mod reply;

use std::pin::pin;

use self::attempt::Attempt;
pub(crate) use self::{
    exchange::{Exchange, Failure, RequestHead, ResponseSummary},
    reply::LocalReply,
};
use crate::{
    balance::Attempts,
    enforce::{Enforcer, PolicyCheck},
    metrics::Ending,
    upstream::{Dialer, Meters},
};

/// What the proxy does with the requests of one client connection.
#[derive(Default)]
pub(crate) struct Handler {
    /// Set on the way out, where each request can go to any endpoint of its destination.
    pub(crate) dialer: Option<Dialer>,
    /// Set on the way in, where the Policies apply.
    pub(crate) enforcer: Option<Enforcer>,
    /// Whether the client is a proxy that sends a request again if it is told that the app never got it.
    pub(crate) client_resends: bool,
}

struct Request<'a, E: Exchange> {
    head: &'a mut E::Head,
    exchange: &'a mut E,
    handler: &'a Handler,
    attempts: Attempts,
    policy: PolicyCheck<'a>,
}

impl Handler {
    /// Whether a Policy lets this caller send only some requests, and nothing that is not a request.
    pub(crate) fn requires_http(&self) -> bool {
        self.enforcer.as_ref().is_some_and(|enforcer| enforcer.authorizer.is_strict())
    }

    /// Where a request counts that is on no upstream connection.
    pub(crate) fn unconnected(&self) -> Option<Meters> {
        match (&self.enforcer, &self.dialer) {
            (Some(enforcer), _) => Some(Meters { metrics: enforcer.metrics.clone(), host: None }),
            (None, dialer) => dialer.as_ref().map(Dialer::unconnected),
        }
    }
}

/// Returns when the request and its response have both ended, well or not.
pub(crate) async fn run<E: Exchange>(head: &mut E::Head, exchange: &mut E, handler: &Handler) {
    let attempts = handler.dialer.as_ref().map(|dialer| dialer.attempts(head.method()));
    let mut request = Request {
        head,
        exchange,
        handler,
        attempts: attempts.unwrap_or_default(),
        policy: PolicyCheck::for_request(handler.enforcer.as_ref()),
    };
    if let Some(attempt) = request.until_response().await {
        request.relay_response(attempt).await;
    }
}

impl<E: Exchange> Request<'_, E> {
    /// Returns the attempt whose response is to be relayed. `None` if the request has failed.
    async fn until_response(&mut self) -> Option<Attempt> {
        if self.policy.refuses(self.head.traffic()) {
            self.fail_unsent(Failure::Local(LocalReply::Denied));
            return None;
        }
        // After an upgrade to HTTP/2 the Policy could not see the requests. Refusing such a request
        // would shut out Java's client, which always asks.
        if self.head.asks_for_opaque_upgrade() && self.handler.requires_http() {
            self.head.remove_header("upgrade");
        }

        loop {
            let meters = match self.check_out().await {
                Ok(meters) => meters,
                Err(failure) => {
                    self.fail_unsent(failure);
                    return None;
                }
            };
            let mut attempt = Attempt::begin(meters, self.head);
            let response = self.send().await;
            if let Ok(response) = &response {
                attempt.note_response(response.status, response.grpc_status);
            }
            let outcome = match &response {
                Ok(response) => Some(response.outcome()),
                Err(failure) => failure.outcome(),
            };
            let goes_again = outcome.is_some_and(|outcome| {
                self.exchange.can_resend() && self.attempts.try_again(outcome, attempt.host())
            });
            match response {
                Err(Failure::Unprocessed) if goes_again => attempt.forget(),
                _ if goes_again => attempt.end(Ending::Broken, self.policy.refusal()),
                Ok(response) => {
                    self.note_redirect(&response);
                    return Some(attempt);
                }
                Err(failure) => {
                    self.fail(failure, attempt);
                    return None;
                }
            }
            self.exchange.rewind();
        }
    }

    async fn check_out(&mut self) -> Result<Meters, Failure> {
        let checkout = pin!(self.exchange.check_out(&self.attempts));
        let checked_out = self.attempts.before_deadline(checkout).await;
        checked_out.unwrap_or(Err(Failure::Local(LocalReply::DialTimeout)))
    }

    /// Sends the request, and waits for the head of its final response.
    async fn send(&mut self) -> Result<ResponseSummary, Failure> {
        self.exchange.send(self.head, &self.attempts);
        let response = pin!(self.exchange.response_head());
        let response = pin!(self.attempts.before_deadline(response));
        match self.policy.unless_refused(self.head.traffic(), response).await {
            Some(Some(response)) => response,
            Some(None) => Err(Failure::Local(LocalReply::ResponseTimeout)),
            None => Err(Failure::Local(LocalReply::Denied)),
        }
    }

    async fn relay_response(&mut self, mut attempt: Attempt) {
        const DENIED: Failure = Failure::Local(LocalReply::Denied);
        let traffic = self.head.traffic();
        let relayed = {
            let relaying = pin!(self.exchange.relay_response());
            self.policy.unless_refused(traffic, relaying).await.unwrap_or(Err(DENIED))
        };
        let ending = match relayed {
            Ok(grpc_status) => {
                attempt.note_trailers(grpc_status);
                Ending::Complete
            }
            Err(Failure::Cancelled) => Ending::Cancelled,
            Err(_) => Ending::Broken,
        };
        attempt.end(ending, self.policy.refusal());

        // A server may answer before it has read the whole request, and go on reading.
        let mut failure = relayed.err();
        if failure.is_none() {
            let finishing = pin!(self.exchange.finish_request());
            let finished = self.policy.unless_refused(traffic, finishing).await;
            failure = finished.unwrap_or(Err(DENIED)).err();
        }
        if let Some(failure) = failure {
            self.exchange.abort(failure);
        }
    }

    /// The kubelet follows a probe's redirect, so the authorizer has to know where that leads.
    fn note_redirect(&self, response: &ResponseSummary) {
        if let Some((enforcer, location)) =
            self.handler.enforcer.as_ref().zip(response.location.as_ref())
        {
            enforcer.authorizer.note_redirect(self.head.traffic(), location);
        }
    }

    /// Ends a request that has no connection. It counts only if the proxy answers it.
    fn fail_unsent(&mut self, failure: Failure) {
        match (failure, self.handler.unconnected()) {
            (Failure::Local(_), Some(meters)) => {
                self.fail(failure, Attempt::begin(meters, self.head));
            }
            (Failure::Local(reply), None) => self.exchange.reply(reply),
            _ => self.exchange.abort(failure),
        }
    }

    /// Ends a request of whose final response the client has seen nothing.
    fn fail(&mut self, failure: Failure, attempt: Attempt) {
        let refusal = self.policy.refusal();
        match failure {
            Failure::Local(reply) => {
                attempt.end_with(reply, refusal);
                return self.exchange.reply(reply);
            }
            Failure::WrongProtocol => attempt.forget(),
            Failure::Cancelled => attempt.end(Ending::Cancelled, refusal),
            Failure::Broken | Failure::Unprocessed => attempt.end(Ending::Broken, refusal),
        }
        self.exchange.abort(failure);
    }
}
