//! Takes one HTTP/1 request through the steps of the pipeline, and decides what becomes of its connection.

mod transfer;

use std::{
    future::{pending, poll_fn},
    io,
    sync::Arc,
};

use borough_api::v1::HeaderChanges;
use http::Response;
use tokio::time::Instant;
use tokio_stream::StreamExt;
use tokio_util::io::StreamReader;

use super::{
    body::Body,
    connection::{Connection, Next},
    edit,
    head::Parsed,
    request::{self, Method},
    response,
};
use crate::{
    balance::{Attempts, MAX_REPLAY_BYTES},
    io::Pipe,
    pipeline::{
        self, Exchange, Failure, Handler, LocalReply, Mirror, MirroredBody, RequestHead,
        ResponseSummary, Tee,
    },
    routing::Router,
    upstream::{Dialer, Meters, Upstream},
};

const SMALL_HEAD: usize = 1024;

struct Http1Exchange<'a, 'b> {
    connection: &'a mut Connection<'b>,
    method: Method,
    /// How many bytes the client sent for the head.
    head_length: usize,
    pins_connection: bool,
    /// Set if the client has asked to close, and the server is not told. The proxy then closes in its place.
    hides_close: bool,
    /// Set while the request is its server's trial: when it goes again, as that server may never read it.
    answer_due: Option<Instant>,
    tee: Tee,
    /// What the client has yet to send of the request's body.
    upload: Body,
    /// What the server has yet to send of the response's body.
    download: Body,
    is_head_queued: bool,
    /// The final response's head, from its coming until it is relayed.
    response: Option<response::Head>,
    /// The client has closed its half, and the server has been told.
    has_client_closed: bool,
    /// When the server stopped taking the request. It may have answered before that.
    upload_failed_at: Option<Instant>,
    /// Whether the bytes after the request may be of another protocol.
    may_upgrade: bool,
    is_upgraded: bool,
    /// The proxy's own reply, if the connection goes on after it.
    local_reply: Option<Vec<u8>>,
    /// Set if the connection takes no more requests.
    next: Option<Next>,
}

/// Takes one request through the pipeline. `None` if the connection can take another.
pub(super) async fn run(connection: &mut Connection<'_>, mut head: request::Head) -> Option<Next> {
    let handler = connection.handler;
    // The parsed head is a copy, with one more of its target. A small one is part of a connection's cost.
    let _copy = (head.received_length > SMALL_HEAD)
        .then(|| handler.account.charge(2 * head.received_length));
    // After an upgrade to HTTP/2 no limit or route would apply to the connection's later requests.
    if head.asks_for_http2()
        && (handler.is_limited() || handler.router.as_ref().is_some_and(Router::has_routes))
    {
        head.remove_header("upgrade");
    }
    connection.is_repeatable = head.is_repeatable;
    let mut exchange = Http1Exchange::new(connection, &head);
    // This comes before the pipeline, so that a rate limit counts only the request's second arrival.
    if exchange.should_turn_away() {
        return Some(Next::CloseUnprocessed);
    }
    pipeline::run(&mut head, &mut exchange, handler).await;
    let Some(reply) = exchange.local_reply.take() else { return exchange.finish(&head) };
    let mut unwritten = Pipe::new(reply);
    unwritten.release_held();
    let written = poll_fn(|cx| unwritten.poll_drain(cx, &mut connection.client, |_| ())).await;
    connection.local_reply_at = Some(Instant::now());
    written.err().map(Next::Reset)
}

/// Plays a client that makes the one request, stays open, and drops all that it is sent.
async fn run_mirror(head: request::Head, body: MirroredBody, handler: Handler) {
    let reader = StreamReader::new(body.chain(tokio_stream::pending()));
    let mut client = tokio::io::join(reader, tokio::io::sink());
    let mut connection =
        Connection::new(&mut client, &handler, None, head.bytes().to_vec(), Vec::new());
    connection.to_server.start_recording(MAX_REPLAY_BYTES);
    match run(&mut connection, head).await {
        None => connection.release_upstream(),
        Some(Next::ClientDone) => connection.drop_upstream(),
        Some(_) => {}
    }
}

impl<'a, 'b> Http1Exchange<'a, 'b> {
    fn new(connection: &'a mut Connection<'b>, head: &request::Head) -> Self {
        Self {
            connection,
            method: head.method_kind(),
            head_length: head.received_length,
            pins_connection: head.pins_connection,
            hides_close: false,
            answer_due: None,
            tee: Tee::default(),
            upload: head.body,
            download: Body::Ended,
            is_head_queued: false,
            response: None,
            has_client_closed: false,
            upload_failed_at: None,
            may_upgrade: head.may_upgrade(),
            is_upgraded: false,
            local_reply: None,
            next: None,
        }
    }

    /// `None` if the connection can take another request.
    fn finish(self, head: &request::Head) -> Option<Next> {
        if self.is_upgraded && self.next.is_none() {
            self.connection.has_switched = self.upload == Body::Ended;
            return Some(Next::Opaque { websocket: head.websocket_target().map(Into::into) });
        }
        if let Some(upstream) = &mut self.connection.upstream {
            upstream.become_idle(head.is_repeatable && self.next.is_none());
        }
        if self.hides_close {
            return self.next.or(Some(Next::ClientDone));
        }
        // A request that pins the connection is itself still balanced, and may be retried.
        self.connection.is_pinned |= head.pins_connection && self.next.is_none();
        self.next
    }

    /// Takes `Connection: close` out of a request whose upstream could serve the app's next connection.
    fn hide_close(&mut self, head: &mut request::Head) {
        self.hides_close = head.says_only_close
            && head.is_repeatable
            && self.connection.can_change_upstream()
            && self.connection.upstream.as_ref().is_some_and(Upstream::is_worth_keeping);
        if self.hides_close {
            head.remove_header("connection");
        }
    }

    /// The start of the first line, if it was let through before it was known to be HTTP.
    fn gone_early(&self) -> &[u8] {
        self.connection.to_server.recorded_and_released()
    }

    /// Whether the app has closed its idle connection or is about to, and the calling proxy still has the
    /// whole request to send on another.
    fn should_turn_away(&self) -> bool {
        let room = MAX_REPLAY_BYTES.saturating_sub(self.head_length) as u64;
        let fits = match self.upload {
            Body::Ended => true,
            Body::Sized(length) => length <= room,
            _ => false,
        };
        let has_closed =
            || self.connection.upstream.as_ref().is_some_and(Upstream::has_just_closed);
        fits && self.connection.client_resends()
            && (self.connection.is_about_to_close() || has_closed())
    }

    /// Takes a request that no server has seen out of the pipe, if all of it has come.
    fn discard_request(&mut self) -> bool {
        if self.is_head_queued || !self.gone_early().is_empty() {
            return false;
        }
        let to_server = &mut self.connection.to_server;
        let mut length = self.head_length;
        while self.upload != Body::Ended {
            let Ok(Some(count @ 1..)) = self.upload.advance(&to_server.held()[length..]) else {
                return false;
            };
            self.tee.copy(&to_server.held()[length..length + count]);
            length += count;
        }
        self.tee.end(None);
        to_server.replace_held(length, b"");
        true
    }
}

impl Exchange for Http1Exchange<'_, '_> {
    type Head = request::Head;

    fn pinned_to(&self) -> Option<&Dialer> {
        self.connection.pinned_to()
    }

    fn mirror(&mut self, head: &request::Head, mirror: Mirror) {
        if !head.may_upgrade()
            && let Parsed::Whole(copy) = request::parse(head.bytes())
        {
            mirror.start(&mut self.tee, |handler, body| run_mirror(copy, body, handler));
        }
    }

    /// It never returns, since a client that closes its half may still be waiting for the response.
    async fn cancelled(&mut self) {
        // Nothing would notice the server's closing of the upstream meanwhile.
        if self.connection.can_change_upstream() {
            self.connection.release_upstream();
        }
        pending().await
    }

    async fn check_out(
        &mut self,
        head: &request::Head,
        dialer: Option<&Arc<Dialer>>,
        attempts: &Attempts,
    ) -> Result<Meters, Failure> {
        // A server that has the start of a line which a route has since rewritten is of no more use.
        if !self.is_head_queued && !head.bytes().starts_with(self.gone_early()) {
            self.connection.upstream = None;
            self.connection.to_server.hold_recorded();
        }
        self.connection.check_out(dialer, attempts).await
    }

    fn send(&mut self, head: &mut request::Head, attempts: &Attempts) {
        if !std::mem::replace(&mut self.is_head_queued, true) {
            self.hide_close(head);
            let gone_early = self.gone_early().len();
            let to_server = &mut self.connection.to_server;
            if head.is_edited() {
                to_server.replace_held(self.head_length - gone_early, &head.bytes()[gone_early..]);
            }
            let mut length = head.bytes().len() - gone_early;
            // It goes straight into the pipe, before the head's empty line, so the head is not copied for it.
            if let Some(line) = self.connection.handler.origin.line() {
                to_server.insert_held(length - b"\r\n".len(), line.as_bytes());
                length += line.len();
            }
            to_server.release(length);
        }
        let Connection { upstream, to_server, .. } = &mut *self.connection;
        let patience = upstream.as_ref().and_then(Upstream::trial_patience);
        self.answer_due = patience.map(|patience| attempts.end_of_wait(patience));
        // Only on a connection that has been idle can the far proxy say that its app has closed.
        let may_go_unprocessed = upstream
            .as_ref()
            .is_some_and(|upstream| upstream.reports_idle_close && upstream.idle_since.is_some());
        if !attempts.has_retries() && !may_go_unprocessed {
            to_server.stop_recording();
        }
    }

    async fn response_head(&mut self) -> Result<ResponseSummary, Failure> {
        let mut head = poll_fn(|cx| self.beside_upload(cx, Self::poll_response_head)).await?;
        let location = head.location.take();
        let response::Head { status, is_over_limit, .. } = *self.response.insert(head);
        if let Some(upstream) = &mut self.connection.upstream {
            upstream.note_status(status);
        }
        Ok(ResponseSummary { status, grpc_status: None, location, is_over_limit })
    }

    fn can_resend(&self) -> bool {
        self.connection.to_server.is_recording() && self.connection.can_change_upstream()
    }

    fn rewind(&mut self) {
        // A server that has only part of a request must not take that for the whole. One that does not read
        // would not notice an orderly close.
        if !self.is_uploaded() || self.answer_due.is_some() {
            self.connection.upstream = None;
        }
        self.connection.drop_upstream();
        self.response = None;
        self.has_client_closed = false;
        self.upload_failed_at = None;
    }

    async fn relay_response(&mut self, changes: &[&HeaderChanges]) -> Result<Option<u32>, Failure> {
        let mut head = self.response.take().ok_or(Failure::Broken)?;
        let Connection { to_server, to_client, is_pinned, is_closing, .. } = &mut *self.connection;
        to_server.stop_recording();
        for changes in changes {
            let present =
                head.edited.as_deref().unwrap_or(&to_client.held()[..head.received_length]);
            head.edited = Some(edit::change(present, changes));
        }
        if self.hides_close && head.body.is_some() {
            let present =
                head.edited.as_deref().unwrap_or(&to_client.held()[..head.received_length]);
            head.edited = Some(edit::announce_close(present));
        }
        if let Some(edited) = &head.edited {
            to_client.replace_held(head.received_length, edited);
        }
        // The head of an upgrade stays held, until the Policies have allowed what follows it.
        let Some(body) = head.body else {
            self.is_upgraded = true;
            return Ok(None);
        };
        to_client.release(head.edited.as_ref().map_or(head.received_length, Vec::len));
        *is_pinned |= head.closes_connection;
        *is_closing |= head.closes_connection;
        self.download = body;
        poll_fn(|cx| self.beside_upload(cx, Self::poll_download)).await.map(|()| None)
    }

    async fn finish_request(&mut self) -> Result<(), Failure> {
        if self.is_upgraded {
            return Ok(());
        }
        let mut progress = None;
        poll_fn(|cx| self.poll_rest_of_upload(cx, &mut progress)).await
    }

    fn reply(&mut self, cause: LocalReply, response: Response<String>) {
        // The app may still be writing its answer to the probe, and is not to get a reset for that.
        if matches!(cause, LocalReply::ProbeStatus { .. }) {
            self.connection.drop_upstream();
        }
        let goes_on = cause.keeps_connection()
            && !self.pins_connection
            && !self.may_upgrade
            && self.discard_request();
        let bytes = response::encode(&response, self.method != Method::Head, !goes_on);
        if goes_on {
            self.local_reply = Some(bytes);
        } else {
            self.next = Some(Next::Reply(bytes));
        }
    }

    fn abort(&mut self, failure: Failure) {
        let server_end = self.connection.to_client.source_end();
        self.next.get_or_insert(match (failure, server_end) {
            (Failure::WrongProtocol, _) => Next::Opaque { websocket: None },
            (Failure::Local(LocalReply::Denied), _) => Next::Reset(io::ErrorKind::PermissionDenied),
            (Failure::Local(LocalReply::ResponseTimeout), _) => {
                Next::Reset(io::ErrorKind::TimedOut)
            }
            (Failure::Local(_), _) => Next::Reset(io::ErrorKind::InvalidData),
            (Failure::Unprocessed, _) if !self.is_head_queued => Next::CloseUnprocessed,
            (Failure::Unprocessed, _) | (_, Some(Ok(()))) => Next::Close,
            (_, Some(Err(kind))) => Next::Reset(kind),
            (_, None) => Next::Reset(io::ErrorKind::ConnectionAborted),
        });
    }
}
