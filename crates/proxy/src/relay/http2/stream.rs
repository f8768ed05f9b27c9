//! Relays one HTTP/2 stream: heads, bodies and resets, and the sending of a request anew.

use std::{
    future::{pending, poll_fn},
    sync::Arc,
    task::Poll,
};

use borough_api::v1::Protocol;
use borough_config::policy::{Refusal, Traffic};
use bytes::Bytes;
use h2::{Reason, RecvStream, SendStream, client::ResponseFuture, server::SendResponse};
use http::{HeaderValue, Request, Response, StatusCode, Version, header, request::Parts};
use tokio::time::{Instant, sleep_until};

use super::{
    backend::Backend,
    backends::Backends,
    body::{Cut, Pump},
    grpc::{grpc_failure, grpc_status, protocol, status_to_retry_by},
};
use crate::{
    authz::PolicyChanges,
    observe::{Ending, Summary},
    outbound::{Allowance, Target},
    relay::{Meter, server::Attempt},
};

/// Of a request that servers have not begun on.
const MAX_REFUSALS: usize = 3;

struct Call {
    head: Parts,
    protocol: Protocol,
    is_bodiless: bool,
    upload: Pump,
    respond: SendResponse<Bytes>,
    allowance: Allowance,
    /// Of the Policies, since the request was last judged.
    changes: PolicyChanges,
}

/// Why an attempt has no response.
enum Miss {
    /// The server saw none of it.
    Refused,
    Failed(h2::Error),
    TimedOut,
    Cancelled,
    Forbidden,
}

pub(super) fn spawn(
    request: Request<RecvStream>,
    respond: SendResponse<Bytes>,
    backends: Arc<Backends>,
) {
    let (mut head, body) = request.into_parts();
    if head.uri.authority().is_none() {
        // Only then does h2 send a request with no `:authority`, as the client did.
        head.version = Version::HTTP_11;
    }
    let allowance = backends
        .dialer
        .as_ref()
        .map(|dialer| dialer.allowance(head.method.as_str()))
        .unwrap_or_default();
    let (protocol, is_bodiless) = (protocol(&head.headers), body.is_end_stream());
    let upload = Pump::new(body, backends.only().is_none() || allowance.has_retries());
    let changes = PolicyChanges::of(None);
    let mut call =
        Box::new(Call { head, protocol, is_bodiless, upload, respond, allowance, changes });
    // Boxed, or the task's whole state would be copied as it is handed on and as it ends.
    tokio::spawn(Box::pin(async move { call.run(&backends).await }));
}

impl Call {
    async fn run(&mut self, backends: &Backends) {
        let (mut tried, mut refusals) = (Vec::new(), 0);
        while let Some(backend) = self.choose(backends, &tried).await {
            let mut attempt = self.begin(&backend.meter);
            let outcome = self.send(&backend, &mut attempt.exchange.refusal).await;
            if let Ok((response, _)) = &outcome {
                attempt.exchange.responded(response.status().as_u16());
                grpc_status(response.headers())
                    .inspect(|status| attempt.exchange.set_grpc_status(*status));
            }
            let is_balanced = backends.only().is_none();
            let goes_again = self.upload.can_rewind()
                && match &outcome {
                    Ok((response, _)) => {
                        self.allowance.spend_retry(Some(status_to_retry_by(response)))
                    }
                    Err(Miss::Refused) => is_balanced && refusals < MAX_REFUSALS,
                    Err(Miss::Failed(error)) => {
                        (is_balanced || !error.is_io()) && self.allowance.spend_retry(None)
                    }
                    Err(Miss::TimedOut | Miss::Cancelled | Miss::Forbidden) => false,
                };
            match outcome {
                Err(Miss::Refused) if goes_again => {
                    refusals += 1;
                    attempt.forget();
                }
                _ if goes_again => attempt.end(Ending::Broken),
                Ok((response, to_server)) => {
                    return self.pass_on(response, to_server, attempt, &backend, backends).await;
                }
                Err(miss) => return self.fail(miss, attempt, backends),
            }
            tried.extend(backend.meter.target.clone());
            if !self.is_bodiless {
                self.upload.rewind();
            }
        }
    }

    /// `None` once the client has been told that there is none, or has left.
    async fn choose(&mut self, backends: &Backends, tried: &[Arc<Target>]) -> Option<Arc<Backend>> {
        let status = tokio::select! {
            biased;
            chosen = backends.choose(tried) => match chosen {
                Ok(backend) => return Some(backend),
                Err(_) => StatusCode::SERVICE_UNAVAILABLE,
            },
            () = expiry(self.allowance.deadline) => StatusCode::GATEWAY_TIMEOUT,
            _ = poll_fn(|cx| self.respond.poll_reset(cx)) => return None,
        };
        let attempt = self.begin(&backends.dialer.as_ref()?.unconnected());
        self.answer(status, attempt);
        None
    }

    fn begin(&self, meter: &Meter) -> Attempt {
        let Parts { method, uri, headers, .. } = &self.head;
        meter.begin(self.protocol, || Summary {
            method: method.as_str(),
            authority: uri.authority().map_or("", |authority| authority.as_str()),
            target: uri.path(),
            user_agent: headers.get(header::USER_AGENT).map_or(&[], HeaderValue::as_bytes),
        })
    }

    /// Up to the head of the final response. Dropping both ends of a stream cancels it.
    async fn send(
        &mut self,
        backend: &Backend,
        refusal: &mut Option<Refusal>,
    ) -> Result<(Response<RecvStream>, SendStream<Bytes>), Miss> {
        self.changes = PolicyChanges::of(backend.meter.guard.as_deref());
        if backend.meter.refuses(traffic(&self.head), refusal) {
            return Err(Miss::Forbidden);
        }
        let headers = std::mem::take(&mut self.head.headers);
        let mut request = Request::from_parts(self.head.clone(), ());
        if self.upload.can_rewind() {
            self.head.headers = headers.clone();
        }
        *request.headers_mut() = headers;
        let (response, mut to_server) = backend
            .requests
            .clone()
            .send_request(request, self.is_bodiless)
            .or(Err(Miss::Refused))?;
        let upload = async {
            // How the stream ended shows on the response's side.
            let _ = self.upload.copy(&mut to_server).await;
            pending().await
        };
        let response = tokio::select! {
            biased;
            response = final_response(response, &mut self.respond) => response,
            never = upload => never,
            () = until_refused(&mut self.changes, &backend.meter, &self.head, refusal) => return Err(Miss::Forbidden),
            () = expiry(self.allowance.deadline) => return Err(Miss::TimedOut),
        };
        match response {
            Ok(response) => Ok((response, to_server)),
            Err(Cut::Destination) => Err(Miss::Cancelled),
            Err(Cut::Source(error)) if reset_reason(&error) == Reason::REFUSED_STREAM => {
                Err(Miss::Refused)
            }
            Err(Cut::Source(error)) => Err(Miss::Failed(error)),
        }
    }

    async fn pass_on(
        &mut self,
        response: Response<RecvStream>,
        mut to_server: SendStream<Bytes>,
        attempt: Attempt,
        backend: &Backend,
        backends: &Backends,
    ) {
        let (head, body) = response.into_parts();
        let Ok(mut to_client) =
            self.respond.send_response(Response::from_parts(head, ()), body.is_end_stream())
        else {
            return attempt.end(Ending::Cancelled);
        };
        self.upload.commit();
        let upload = async {
            let _ = self.upload.copy(&mut to_server).await;
            Ok(())
        };
        let (mut refusal, mut attempt) = (attempt.exchange.refusal, Some(attempt));
        let download = async {
            let mut download = Pump::new(body, false);
            let outcome = download.copy(&mut to_client).await;
            let Some(mut attempt) = attempt.take() else { return outcome };
            download
                .trailers()
                .and_then(grpc_status)
                .inspect(|status| attempt.exchange.set_grpc_status(*status));
            attempt.end(match &outcome {
                Ok(()) => Ending::Complete,
                Err(Cut::Destination) => Ending::Cancelled,
                Err(Cut::Source(_)) => Ending::Broken,
            });
            outcome
        };
        let copied = tokio::select! {
            biased;
            copied = async { tokio::try_join!(upload, download) } => Some(copied),
            () = until_refused(&mut self.changes, &backend.meter, &self.head, &mut refusal) => None,
        };
        let Some(copied) = copied else {
            to_server.send_reset(Reason::CANCEL);
            if self.protocol != Protocol::Grpc
                || to_client.send_trailers(grpc_failure(StatusCode::FORBIDDEN)).is_err()
            {
                to_client.send_reset(Reason::CANCEL);
            }
            return attempt.into_iter().for_each(|mut attempt| {
                attempt.exchange.refusal = refusal;
                attempt.end(Ending::Broken);
            });
        };
        match (copied, backends.only()) {
            (Ok(_), _) => {}
            (Err(Cut::Destination), _) => to_server.send_reset(Reason::CANCEL),
            (Err(Cut::Source(error)), Some(only)) if error.is_io() => only.signs.lost.cancel(),
            // What a gRPC client makes of a lost connection, and so knows to try again.
            (Err(Cut::Source(error)), None) if error.is_io() && self.protocol == Protocol::Grpc => {
                let _ = to_client.send_trailers(grpc_failure(StatusCode::BAD_GATEWAY));
            }
            (Err(Cut::Source(error)), _) => to_client.send_reset(reset_reason(&error)),
        }
    }

    fn fail(&mut self, miss: Miss, attempt: Attempt, backends: &Backends) {
        match (miss, backends.only()) {
            (Miss::Cancelled, _) => return attempt.end(Ending::Cancelled),
            (Miss::TimedOut, _) => return self.answer(StatusCode::GATEWAY_TIMEOUT, attempt),
            (Miss::Forbidden, _) => return self.answer(StatusCode::FORBIDDEN, attempt),
            (Miss::Failed(error), None) if error.is_io() => {
                return self.answer(StatusCode::BAD_GATEWAY, attempt);
            }
            (Miss::Failed(error), Some(only)) if error.is_io() => only.signs.lost.cancel(),
            (Miss::Failed(error), _) => self.respond.send_reset(reset_reason(&error)),
            (Miss::Refused, _) => self.respond.send_reset(Reason::REFUSED_STREAM),
        }
        attempt.end(Ending::Broken);
    }

    /// The proxy's own answer.
    fn answer(&mut self, status: StatusCode, mut attempt: Attempt) {
        let mut response = Response::new(());
        if self.protocol == Protocol::Grpc {
            *response.headers_mut() = grpc_failure(status);
            response
                .headers_mut()
                .insert(header::CONTENT_TYPE, HeaderValue::from_static("application/grpc"));
            grpc_status(response.headers()).inspect(|code| attempt.exchange.set_grpc_status(*code));
        } else {
            *response.status_mut() = status;
        }
        attempt.exchange.responded(response.status().as_u16());
        attempt.end(Ending::Complete);
        let _ = self.respond.send_response(response, true);
    }
}

async fn final_response(
    mut response: ResponseFuture,
    respond: &mut SendResponse<Bytes>,
) -> Result<Response<RecvStream>, Cut> {
    loop {
        let interim = poll_fn(|cx| match respond.poll_reset(cx) {
            Poll::Ready(_) => Poll::Ready(Err(Cut::Destination)),
            Poll::Pending => response
                .poll_informational(cx)
                .map(|interim| interim.transpose().map_err(Cut::Source)),
        });
        let Some(interim) = interim.await? else { return response.await.map_err(Cut::Source) };
        respond.send_informational(interim).or(Err(Cut::Destination))?;
    }
}

fn traffic(head: &Parts) -> Traffic<'_> {
    Traffic::Request { method: head.method.as_str(), target: head.uri.path() }
}

/// Returns when a change of the Policies refuses the request.
async fn until_refused(
    changes: &mut PolicyChanges,
    meter: &Meter,
    head: &Parts,
    noted: &mut Option<Refusal>,
) {
    changes.next().await;
    while !meter.refuses(traffic(head), noted) {
        changes.next().await;
    }
}

async fn expiry(deadline: Option<Instant>) {
    match deadline {
        Some(deadline) => sleep_until(deadline).await,
        None => pending().await,
    }
}

fn reset_reason(error: &h2::Error) -> Reason {
    match error.reason() {
        // A graceful GOAWAY fails only the streams that the server never began.
        Some(Reason::NO_ERROR) if error.is_go_away() && error.is_remote() => Reason::REFUSED_STREAM,
        Some(reason) if error.is_reset() && error.is_remote() => reason,
        _ => Reason::INTERNAL_ERROR,
    }
}
