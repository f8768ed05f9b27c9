//! The life of one request, in either version of HTTP.
//!
//! The protocol's own module reads a head and calls [`run`]. That routes a request on its way out, or
//! admits one on its way in. It then checks a connection out, sends the request, decides whether to send
//! it again, and relays the response. All that differs between the versions is behind [`RequestHead`]
//! and [`Exchange`].

mod attempt;
mod exchange;
mod handler;
mod mirror;
mod probe;
mod reply;
mod route;
mod span;

use std::{pin::pin, time::Duration};

use borough_api::{routes::Request as _, v1::Protocol};
use http::{HeaderValue, StatusCode, header};
use tokio::time::Instant;

use self::{
    attempt::Attempt, exchange::change_headers, probe::ProbeRequest, route::Routing,
    span::MaybeSpan,
};
pub(crate) use self::{
    attempt::count_unread_head,
    exchange::{Exchange, Failure, RequestHead, ResponseSummary, append_target},
    handler::Handler,
    mirror::{Mirror, MirroredBody, Tee},
    reply::LocalReply,
};
use crate::{
    app_port::InFlight,
    balance::Outcome,
    enforce::{Enforcer, PolicyCheck},
    metrics::Ending,
    routing::Router,
    upstream::Meters,
};

struct Request<'a, E: Exchange> {
    head: &'a mut E::Head,
    exchange: &'a mut E,
    handler: &'a Handler,
    route: Routing<'a>,
    policy: PolicyCheck<'a>,
    in_flight: Option<InFlight<'a>>,
    probe: Option<ProbeRequest>,
    span: MaybeSpan,
}

/// Returns when the request and its response have both ended, well or not.
pub(crate) async fn run<E: Exchange>(head: &mut E::Head, exchange: &mut E, handler: &Handler) {
    let settings = handler.router.as_ref().map(Router::settings);
    let route = match handler.router.as_ref().zip(settings.as_ref()) {
        Some((router, settings)) => {
            Routing::apply_rule(router, settings, &handler.account, head, exchange)
        }
        None => Routing::default(),
    };
    let policy = PolicyCheck::for_request(handler.enforcer.as_ref());
    let mut request = Request::new(head, exchange, handler, route, policy);
    if let Err(failure) = request.prepare().await {
        return request.fail_unsent(failure);
    }
    if let Some(attempt) = request.until_response().await {
        request.relay_response(attempt).await;
    }
}

/// Answers and counts a request whose head is not fit to be routed or judged.
pub(crate) fn refuse<E: Exchange>(
    head: &mut E::Head,
    exchange: &mut E,
    handler: &Handler,
    reply: LocalReply,
) {
    let policy = PolicyCheck::for_request(None);
    let mut request = Request::new(head, exchange, handler, Routing::default(), policy);
    request.fail_unsent(Failure::Local(reply));
}

impl<'a, E: Exchange> Request<'a, E> {
    fn new(
        head: &'a mut E::Head,
        exchange: &'a mut E,
        handler: &'a Handler,
        route: Routing<'a>,
        policy: PolicyCheck<'a>,
    ) -> Self {
        let span = MaybeSpan::default();
        Self { head, exchange, handler, route, policy, in_flight: None, probe: None, span }
    }

    /// Fails if the request is to go to no server.
    async fn prepare(&mut self) -> Result<(), Failure> {
        let admitted = self.admit();
        if self.probe.is_none() {
            self.span.begin(self.head, self.handler, self.route.name.as_ref());
        }
        admitted.map_err(Failure::Local)?;
        if !self.route.delay.is_zero() {
            let began = Instant::now();
            let paused = self.pause(self.route.delay).await;
            // A timeout may have cut it short, and the metrics are to show what the caller waited.
            self.route.delay = began.elapsed();
            paused?;
        }
        self.route.reply.map_or(Ok(()), |reply| Err(Failure::Local(reply)))
    }

    /// Holds a request on its way in to the Policies, their rate limits, and the Service's bound.
    fn admit(&mut self) -> Result<(), LocalReply> {
        let Handler { enforcer, app_port, called_service, .. } = self.handler;
        let Some(Enforcer { authorizer, .. }) = enforcer else { return Ok(()) };

        self.probe = ProbeRequest::recognize(self.head, authorizer, self.handler);
        if let Some(probe) = &self.probe {
            // A probe that was refused would have the kubelet restart the pod, so no limit holds for it.
            self.policy = PolicyCheck::for_request(None);
            probe.prepare(self.head, &mut self.route, authorizer);
            return Ok(());
        }

        let traffic = self.head.traffic();
        if self.policy.refuses(traffic) {
            return Err(LocalReply::Denied);
        }
        if let Some(wait) = self.policy.charge(traffic) {
            return Err(LocalReply::rate_limited(wait));
        }
        if let Some(port) = app_port {
            // Only an admitted request is matched, since that is work which its sender can choose.
            self.route.name = port.route_of(called_service, self.head);
            let max_requests = port.max_requests();
            if max_requests > 0 {
                self.in_flight =
                    Some(port.begin_request(max_requests).ok_or(LocalReply::Overloaded)?);
            }
        }
        // No route of a Policy could be applied to what follows such an upgrade.
        if self.head.asks_for_opaque_upgrade() && authorizer.is_strict() {
            self.head.remove_header("upgrade");
        }
        Ok(())
    }

    /// Waits, unless the request's deadline or its client's patience ends first.
    async fn pause(&mut self, time: Duration) -> Result<(), Failure> {
        if time.is_zero() {
            return Ok(());
        }
        // Boxed, so that other requests do not carry the size of a timer.
        let waiting = Box::pin(tokio::time::timeout(time, self.exchange.cancelled()));
        match self.route.attempts.before_deadline(waiting).await {
            Some(Ok(())) => Err(Failure::Cancelled),
            Some(Err(_elapsed)) => Ok(()),
            None => Err(Failure::Local(LocalReply::ResponseTimeout)),
        }
    }

    /// Returns the attempt whose response is to be relayed. `None` if the request has failed, or the
    /// proxy has answered in the response's place.
    async fn until_response(&mut self) -> Option<Attempt> {
        loop {
            let meters = match self.check_out().await {
                Ok(meters) => meters,
                Err(failure) => {
                    self.fail_unsent(failure);
                    return None;
                }
            };
            self.span.note(|span| span.note_peer(&meters.metrics));
            let mut attempt = Attempt::begin(meters, self.head, &mut self.route);
            let response = self.send().await;
            if let Ok(response) = &response {
                attempt.note_response(response);
            }
            let outcome = match &response {
                Ok(response) => Some(response.outcome()),
                Err(failure) => failure.outcome(),
            };
            let goes_again = outcome.is_some_and(|outcome| {
                self.exchange.can_resend() && self.route.attempts.try_again(outcome, attempt.host())
            });
            if goes_again && let Some(outcome) = outcome {
                self.span.note(|span| span.note_retry(outcome));
            }
            match response {
                Err(Failure::Unprocessed) if goes_again => attempt.forget(),
                _ if goes_again => attempt.end(Ending::Broken, self.policy.refusal()),
                Ok(response) => {
                    self.note_response(&response);
                    let Some(reply) = self.route.reply else { return Some(attempt) };
                    attempt.end(Ending::Complete, None);
                    self.reply(reply);
                    return None;
                }
                Err(failure) => {
                    self.fail(failure, attempt);
                    return None;
                }
            }
            self.exchange.rewind();
        }
    }

    /// Begins an attempt. A dial that uses up the attempt's own time is retried as a request would be.
    async fn check_out(&mut self) -> Result<Meters, Failure> {
        loop {
            let backoff = self.route.attempts.take_backoff();
            self.pause(backoff).await?;
            let Routing { dialer, attempts, .. } = &mut self.route;
            attempts.begin();
            let checked_out = {
                let checkout = pin!(self.exchange.check_out(self.head, dialer.as_ref(), attempts));
                attempts.before_deadline(checkout).await
            };
            match checked_out {
                Some(checked_out) => return checked_out,
                None if attempts.try_again(Outcome::NoResponse, None) => {
                    self.span.note(|span| span.note_retry(Outcome::NoResponse));
                }
                None => return Err(Failure::Local(LocalReply::DialTimeout)),
            }
        }
    }

    /// Sends the request, and waits for the head of its final response.
    async fn send(&mut self) -> Result<ResponseSummary, Failure> {
        self.exchange.send(self.head, &self.route.attempts);
        let response = pin!(self.exchange.response_head());
        let response = pin!(self.route.attempts.before_deadline(response));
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
            let relaying = pin!(self.exchange.relay_response(&self.route.response_changes));
            let relaying = pin!(self.route.attempts.before_deadline(relaying));
            match self.policy.unless_refused(traffic, relaying).await {
                Some(Some(relayed)) => relayed,
                Some(None) => Err(Failure::Local(LocalReply::ResponseTimeout)),
                None => Err(DENIED),
            }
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
        self.span.finish(|span| span.end(relayed, self.policy.refusal()));
        self.in_flight = None;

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

    fn note_response(&mut self, response: &ResponseSummary) {
        self.span.note(|span| span.note_response(response));
        let is_upgrade =
            response.status == StatusCode::SWITCHING_PROTOCOLS || self.head.method() == "CONNECT";
        self.route.attempts.begin_response(is_upgrade);
        if let Some((probe, enforcer)) = self.probe.as_ref().zip(self.handler.enforcer.as_ref()) {
            probe.note_response(self.head, response, &mut self.route, &enforcer.authorizer);
        }
        if let Some(router) = self.handler.router.as_ref().filter(|_| self.route.name.is_some()) {
            router.own.balancer.note_http();
        }
    }

    /// Ends a request that has no connection. It counts only if the proxy answers it.
    fn fail_unsent(&mut self, failure: Failure) {
        let Failure::Local(reply) = failure else {
            self.span.finish(|span| span.end(Err(failure), self.policy.refusal()));
            return self.exchange.abort(failure);
        };
        let of_backend = self.route.dialer.as_ref().map(|dialer| dialer.unconnected());
        match of_backend.or_else(|| self.handler.unconnected()) {
            Some(meters) => {
                self.span.note(|span| span.note_peer(&meters.metrics));
                let attempt = Attempt::begin(meters, self.head, &mut self.route);
                self.fail(failure, attempt);
            }
            None => self.reply(reply),
        }
    }

    /// Ends a request of whose final response the client has seen nothing.
    fn fail(&mut self, failure: Failure, attempt: Attempt) {
        let refusal = self.policy.refusal();
        match failure {
            Failure::Local(reply) => {
                attempt.end_with(reply, refusal);
                return self.reply(reply);
            }
            Failure::WrongProtocol => attempt.forget(),
            Failure::Cancelled => attempt.end(Ending::Cancelled, refusal),
            Failure::Broken | Failure::Unprocessed => attempt.end(Ending::Broken, refusal),
        }
        self.span.finish(|span| span.end(Err(failure), self.policy.refusal()));
        self.exchange.abort(failure);
    }

    fn reply(&mut self, reply: LocalReply) {
        self.span.finish(|span| span.end_with(reply, self.policy.refusal()));
        let mut response = reply.response_in(self.head.protocol() == Protocol::Grpc);
        let location = self.route.location.take().filter(|_| self.route.reply == Some(reply));
        if let Some(location) = location.and_then(|bytes| HeaderValue::from_bytes(&bytes).ok()) {
            response.headers_mut().insert(header::LOCATION, location);
        }
        for changes in &self.route.response_changes {
            change_headers(response.headers_mut(), changes);
        }
        self.exchange.reply(reply, response);
    }
}
