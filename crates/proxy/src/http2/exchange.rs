//! Moves one HTTP/2 stream, as the pipeline directs: its heads, bodies, trailers and resets.

use std::{
    future::poll_fn,
    sync::Arc,
    task::{Context, Poll, ready},
};

use borough_api::{
    routes::Request,
    v1::{HeaderChanges, Protocol},
};
use borough_http2::{Reason, Response, Stream, StreamError};

use super::{
    body::{Cut, Pump},
    connection::Connection,
    fields, mirror,
    request::Head,
    upstreams::Upstreams,
};
use crate::{
    balance::Attempts,
    pipeline::{Exchange, Failure, Handler, LocalReply, Mirror, RequestHead, ResponseSummary},
    upstream::{Dialer, Meters},
};

/// Dropping it cancels whichever of the two streams has not ended.
pub(super) struct Http2Exchange<'a> {
    handler: &'a Handler,
    upstreams: &'a Arc<Upstreams>,
    /// Set if the request goes to the one server whose fate the client's connection shares.
    only: Option<&'a Arc<Connection>>,
    is_grpc: bool,
    is_head: bool,
    is_extended_connect: bool,
    is_bodiless: bool,
    upload: Pump<'a>,
    client: Stream,
    server: Option<Stream>,
    connection: Option<Arc<Connection>>,
    /// The head of the server's final response, until it is passed on.
    response: Option<Response>,
    /// How the last attempt broke, if it did.
    breakage: Option<Breakage>,
}

#[derive(Clone, Copy, PartialEq)]
enum Breakage {
    ConnectionLost,
    /// Only the stream ended. The client's is reset for the same reason.
    Reset(Reason),
}

impl<'a> Http2Exchange<'a> {
    pub(super) fn new(
        head: &Head,
        is_bodiless: bool,
        client: Stream,
        handler: &'a Handler,
        upstreams: &'a Arc<Upstreams>,
    ) -> Self {
        Self {
            handler,
            upstreams,
            only: None,
            is_grpc: head.protocol() == Protocol::Grpc,
            is_head: head.method() == "HEAD",
            is_extended_connect: head.connect_protocol().is_some(),
            is_bodiless,
            upload: Pump::of_request(is_bodiless, &handler.account),
            client,
            server: None,
            connection: None,
            response: None,
            breakage: None,
        }
    }

    /// If the client's connection is about to be reset for the loss of its only server, waits for that.
    /// A stream that is dropped sooner is cancelled, and the client would not take that for a loss.
    pub(super) async fn outlast_lost_connection(&mut self) {
        if self.breakage == Some(Breakage::ConnectionLost) && self.only.is_some() {
            self.cancelled().await;
        }
    }

    /// Notes how the copy from the server ended, and says what that means for the request.
    fn failure(&mut self, cut: Cut) -> Failure {
        let Cut::Source(error) = cut else { return Failure::Cancelled };
        let breakage = breakage(error);
        self.breakage = Some(breakage);
        if let StreamError::Violation(_, cause) = error {
            tracing::debug!("refused an HTTP/2 response: {cause}");
            return Failure::Local(LocalReply::MalformedResponse);
        }
        match breakage {
            Breakage::Reset(Reason::REFUSED_STREAM) => Failure::Unprocessed,
            Breakage::Reset(Reason::HTTP_1_1_REQUIRED) => Failure::WrongProtocol,
            // The client's connection goes on with other endpoints, so it cannot show the loss.
            Breakage::ConnectionLost if self.only.is_none() => {
                Failure::Local(LocalReply::ConnectionLost)
            }
            Breakage::ConnectionLost | Breakage::Reset(_) => Failure::Broken,
        }
    }

    /// Ends a response that has begun. A gRPC client can still be told why.
    fn cut_response(&mut self, reply: LocalReply) {
        let trailers = reply.grpc_trailers().filter(|_| self.is_grpc);
        if trailers.is_none_or(|trailers| {
            self.client.send_trailers(&fields::of_reply(None, &trailers)).is_err()
        }) {
            let is_denied = reply == LocalReply::Denied;
            self.client.reset(if is_denied { Reason::CANCEL } else { Reason::INTERNAL_ERROR });
        }
    }

    fn cancel_upstream(&self) {
        if let Some(server) = &self.server {
            server.reset(Reason::CANCEL);
        }
    }
}

impl Exchange for Http2Exchange<'_> {
    type Head = Head;

    fn mirror(&mut self, head: &Head, mirror: Mirror) {
        if !head.may_upgrade() {
            let has_body = !self.is_bodiless;
            mirror.start(&mut self.upload.tee, |handler, body| {
                mirror::send(
                    head.clone(),
                    has_body.then_some(body),
                    handler,
                    self.upstreams.clone(),
                )
            });
        }
    }

    async fn cancelled(&mut self) {
        poll_fn(|cx| self.client.poll_failure(cx)).await;
    }

    async fn check_out(
        &mut self,
        _: &Head,
        dialer: Option<&Arc<Dialer>>,
        attempts: &Attempts,
    ) -> Result<Meters, Failure> {
        let own = self.handler.router.as_ref().map(|router| &router.own);
        let is_for_own = own.map(Arc::as_ptr) == dialer.map(Arc::as_ptr);
        self.only = self.upstreams.only().filter(|_| is_for_own);
        let checkout = async {
            let connection = match dialer.filter(|_| self.only.is_none()) {
                Some(dialer) => self.upstreams.check_out(dialer, attempts).await,
                None => self.only.cloned().ok_or(LocalReply::NoEndpoint),
            };
            let connection = connection.map_err(Failure::Local)?;
            if self.is_extended_connect && !connection.takes_extended_connect().await {
                self.breakage = Some(Breakage::Reset(Reason::HTTP_1_1_REQUIRED));
                return Err(Failure::WrongProtocol);
            }
            Ok(connection)
        };
        let connection = tokio::select! {
            biased;
            _ = poll_fn(|cx| self.client.poll_failure(cx)) => return Err(Failure::Cancelled),
            connection = checkout => connection?,
        };
        Ok(self.connection.insert(connection).meters.clone())
    }

    fn send(&mut self, head: &mut Head, attempts: &Attempts) {
        let Some(connection) = &self.connection else { return };
        self.server = connection.requests.open(head.fields(), self.is_bodiless).ok();
        if self.only.is_none() || attempts.has_retries() {
            self.upload.start_recording(&self.upstreams.replay_budget);
        } else {
            self.upload.stop_recording();
        }
        if !self.upload.can_rewind() {
            head.remove_all_headers();
        }
    }

    async fn response_head(&mut self) -> Result<ResponseSummary, Failure> {
        let Self { client, server: Some(server), upload, .. } = self else {
            // The connection took no more streams.
            return Err(self.failure(Cut::Source(StreamError::Unprocessed)));
        };
        let response = poll_fn(|cx| {
            // How the upload ended shows on the response's side.
            let _ = upload.poll_copy(cx, client, server);
            poll_final_response(cx, server, client)
        });
        let response = response.await.map_err(|cut| self.failure(cut))?;
        Ok(fields::summary(self.response.insert(response)))
    }

    /// With only one connection, a request that it has lost or refused is the client's to send again.
    fn can_resend(&self) -> bool {
        let needs_other_connection = matches!(
            self.breakage,
            Some(Breakage::ConnectionLost | Breakage::Reset(Reason::REFUSED_STREAM))
        );
        self.upload.can_rewind() && !(needs_other_connection && self.only.is_some())
    }

    fn rewind(&mut self) {
        self.response = None;
        self.server = None;
        self.connection = None;
        self.breakage = None;
        if !self.is_bodiless {
            self.upload.rewind();
        }
    }

    async fn relay_response(&mut self, changes: &[&HeaderChanges]) -> Result<Option<u32>, Failure> {
        let Self { client, server: Some(server), upload, response, handler, .. } = self else {
            return Err(Failure::Broken);
        };
        upload.stop_recording();
        let response = response.take().ok_or(Failure::Broken)?;
        let mut download = Pump::new(response.is_last, &handler.account);
        begin_response(response, changes, client)?;
        let copied = poll_fn(|cx| {
            let _ = upload.poll_copy(cx, client, server);
            download.poll_copy(cx, server, client)
        });
        copied.await.map_err(|cut| self.failure(cut))?;
        Ok(download.trailers().and_then(fields::grpc_status))
    }

    async fn finish_request(&mut self) -> Result<(), Failure> {
        if let Some(server) = &self.server {
            // The response is whole, so a reset from either side now only means "no more".
            let _ = poll_fn(|cx| self.upload.poll_copy(cx, &self.client, server)).await;
        }
        Ok(())
    }

    fn reply(&mut self, _: LocalReply, response: http::Response<String>) {
        let has_body = !self.is_head && !response.body().is_empty();
        let head = fields::of_reply(Some(response.status()), response.headers());
        if self.client.send_response(&head, !has_body).is_ok() && has_body {
            let _ = self.client.send_data(response.body().as_bytes(), true);
        }
    }

    fn abort(&mut self, failure: Failure) {
        match (failure, self.breakage) {
            (Failure::Local(reply), _) => {
                self.cancel_upstream();
                self.cut_response(reply);
            }
            (_, Some(Breakage::Reset(reason))) => self.client.reset(reason),
            (_, Some(Breakage::ConnectionLost)) => {
                if let Some(only) = self.only {
                    only.signals.lost.cancel();
                }
            }
            (_, None) => self.cancel_upstream(),
        }
    }
}

/// Passes interim responses on to the client.
fn poll_final_response(
    cx: &Context<'_>,
    server: &Stream,
    client: &Stream,
) -> Poll<Result<Response, Cut>> {
    if client.poll_failure(cx).is_ready() {
        return Poll::Ready(Err(Cut::Destination));
    }
    loop {
        let response = ready!(server.poll_response(cx)).map_err(Cut::Source)?;
        if !response.is_interim() {
            return Poll::Ready(Ok(response));
        }
        client.send_response(&response.fields, false).or(Err(Cut::Destination))?;
    }
}

/// Passes the final response's head on.
fn begin_response(
    mut response: Response,
    changes: &[&HeaderChanges],
    client: &Stream,
) -> Result<(), Failure> {
    for changes in changes {
        fields::change(&mut response.fields, changes);
    }
    client.send_response(&response.fields, response.is_last).or(Err(Failure::Cancelled))
}

fn breakage(error: StreamError) -> Breakage {
    match error {
        StreamError::ConnectionLost => Breakage::ConnectionLost,
        StreamError::Unprocessed => Breakage::Reset(Reason::REFUSED_STREAM),
        StreamError::Reset(reason) => Breakage::Reset(reason),
        StreamError::Violation(..) | StreamError::ConnectionFailed(_) | StreamError::Closed => {
            Breakage::Reset(Reason::INTERNAL_ERROR)
        }
    }
}
