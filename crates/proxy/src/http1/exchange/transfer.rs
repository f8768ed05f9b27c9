//! Moves the bytes of one request and of its response, which may both be under way at once.

use std::{
    io,
    pin::Pin,
    task::{Context, Poll, ready},
};

use tokio::time::Instant;

use super::Http1Exchange;
use crate::{
    http1::{
        body::{Body, Malformed},
        client_id,
        connection::{Connection, Next},
        head::{Parsed, discard_padding},
        response::{self, UNPROCESSED},
    },
    io::{IDLE_LIMIT, Pipe, alarm::has_come},
    pipeline::{Failure, LocalReply},
    tcp::LAST_WORDS_LIMIT,
};

enum UploadError {
    Failure(Failure),
    Write(io::ErrorKind),
}

impl Http1Exchange<'_, '_> {
    /// Polls the response's side, and keeps the upload going meanwhile. Once the request has been sent,
    /// the client only has to be watched if there is something to wait for.
    pub(super) fn beside_upload<T>(
        &mut self,
        cx: &mut Context<'_>,
        poll: impl FnOnce(&mut Self, &mut Context<'_>) -> Poll<Result<T, Failure>>,
    ) -> Poll<Result<T, Failure>> {
        if !self.is_uploaded() {
            self.drive_upload(cx)?;
            return poll(self, cx);
        }
        let polled = poll(self, cx);
        if polled.is_pending() {
            self.drive_upload(cx)?;
        }
        polled
    }

    /// Does what can be done for the request's body, and notices when the client or the trust in the
    /// server ends.
    fn drive_upload(&mut self, cx: &mut Context<'_>) -> Result<(), Failure> {
        let upstream = self.connection.upstream.as_mut().ok_or(Failure::Broken)?;
        upstream.check_trust(cx).or(Err(Failure::Broken))?;
        if self.upload_failed_at.is_none() {
            match self.poll_upload(cx) {
                Poll::Ready(Err(UploadError::Failure(failure))) => return Err(failure),
                Poll::Ready(Err(UploadError::Write(kind))) => {
                    self.connection.to_client.note_failed_write_to_source(kind);
                    self.upload_failed_at = Some(Instant::now());
                }
                Poll::Ready(Ok(())) | Poll::Pending => {}
            }
        }
        match self.upload_failed_at {
            Some(at) if has_come(at + LAST_WORDS_LIMIT, self.connection.alarm.as_mut(), cx) => {
                Err(Failure::Broken)
            }
            _ => Ok(()),
        }
    }

    /// Ready when there is no more to read from the client for now.
    fn poll_upload(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), UploadError>> {
        let Connection { client, upstream: Some(upstream), to_server, .. } = &mut *self.connection
        else {
            return Poll::Ready(Ok(()));
        };
        let (server, metrics) = upstream.metered_stream();
        while !self.has_client_closed {
            let passes = |part, bytes: &[u8]| {
                let is_forged = part == Body::Trailers && client_id::is_line_of_header(bytes);
                if !is_forged {
                    self.tee.copy(bytes);
                }
                !is_forged
            };
            release_body(&mut self.upload, to_server, passes)
                .or(Err(UploadError::Failure(Failure::Local(LocalReply::MalformedRequest))))?;
            if self.upload == Body::Ended {
                self.tee.end(None);
            }
            let count = |bytes| metrics.count_request_bytes(bytes);
            ready!(to_server.poll_drain(cx, server, count)).map_err(UploadError::Write)?;
            if self.upload == Body::Ended {
                if !self.may_upgrade {
                    discard_padding(to_server);
                }
                // The next request has come, and waits for its turn.
                if !to_server.held().is_empty() {
                    break;
                }
            }
            match to_server.source_end() {
                None => ready!(to_server.poll_fill(cx, client)),
                Some(Err(_)) => return Poll::Ready(Err(UploadError::Failure(Failure::Cancelled))),
                Some(Ok(())) => {
                    let closed = ready!(Pin::new(&mut *server).poll_shutdown(cx));
                    self.has_client_closed = true;
                    closed.map_err(|error| UploadError::Write(error.kind()))?;
                }
            }
        }
        Poll::Ready(Ok(()))
    }

    pub(super) fn poll_response_head(
        &mut self,
        cx: &mut Context<'_>,
    ) -> Poll<Result<response::Head, Failure>> {
        loop {
            ready!(self.poll_write_to_client(cx))?;
            let upstream = self.connection.upstream.as_ref();
            let reports_close = upstream.is_some_and(|upstream| upstream.reports_idle_close);
            let is_reused = upstream.is_some_and(|upstream| upstream.idle_since.is_some());
            let is_inherited = upstream.is_some_and(|upstream| upstream.is_inherited());
            let to_client = &mut self.connection.to_client;
            // On a connection of its own, this request would not have met that end. It is repeatable. But
            // a server that has passed its trial, and closes after its client has, has only given it up.
            let may_repeat = is_inherited && (!self.has_client_closed || self.answer_due.is_some());
            if may_repeat && to_client.held().is_empty() && to_client.source_end().is_some() {
                return Poll::Ready(Err(Failure::Unprocessed));
            }
            if !to_client.held().is_empty() {
                match response::parse(to_client.held(), self.method) {
                    Parsed::Whole(_) if reports_close && to_client.held() == UNPROCESSED => {
                        return Poll::Ready(Err(Failure::Unprocessed));
                    }
                    Parsed::Whole(head) => {
                        self.answer_due = None;
                        if !head.is_interim() {
                            return Poll::Ready(Ok(head));
                        }
                        to_client.release(head.received_length);
                        continue;
                    }
                    Parsed::Partial { .. } => {}
                    // Such bytes could be left over from the response to another client.
                    Parsed::NotHttp if is_inherited => {
                        return Poll::Ready(Err(Failure::Unprocessed));
                    }
                    Parsed::NotHttp if is_reused => {
                        return Poll::Ready(Err(Failure::Local(LocalReply::MalformedResponse)));
                    }
                    Parsed::NotHttp => return Poll::Ready(Err(Failure::WrongProtocol)),
                    Parsed::Refused(reply) => return Poll::Ready(Err(Failure::Local(reply))),
                }
            }
            if self.poll_read_from_server(cx)?.is_pending() {
                let alarm = self.connection.alarm.as_mut();
                if self.answer_due.is_some_and(|due| has_come(due, alarm, cx)) {
                    return Poll::Ready(Err(Failure::Unprocessed));
                }
                return Poll::Pending;
            }
        }
    }

    pub(super) fn poll_download(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Failure>> {
        loop {
            let released =
                release_body(&mut self.download, &mut self.connection.to_client, |_, _| true);
            ready!(self.poll_write_to_client(cx))?;
            released.or(Err(Failure::Local(LocalReply::MalformedResponse)))?;
            let has_server_closed = self.connection.to_client.source_end() == Some(Ok(()));
            match self.download {
                Body::Ended => return Poll::Ready(Ok(())),
                Body::UntilClose if has_server_closed => return Poll::Ready(Ok(())),
                _ => ready!(self.poll_read_from_server(cx))?,
            }
        }
    }

    /// `progress` is the state of the upload when it last moved, and the time of that.
    pub(super) fn poll_rest_of_upload(
        &mut self,
        cx: &mut Context<'_>,
        progress: &mut Option<(Body, Instant)>,
    ) -> Poll<Result<(), Failure>> {
        if !self.is_uploaded() {
            self.drive_upload(cx)?;
        }
        if self.upload_failed_at.is_some() || self.has_client_closed {
            self.next = Some(Next::Close);
            return Poll::Ready(Ok(()));
        }
        if self.is_uploaded() {
            return Poll::Ready(Ok(()));
        }
        // The server may close its half and go on reading. The client has to see that end.
        while self.connection.to_client.held().is_empty() {
            if self.connection.to_client.source_end() == Some(Ok(())) {
                self.connection.is_pinned = true;
                self.connection.is_closing = true;
                let closed = ready!(Pin::new(&mut *self.connection.client).poll_shutdown(cx));
                closed.or(Err(Failure::Cancelled))?;
                progress.take_if(|(upload, _)| *upload != self.upload);
                let (_, since) = *progress.get_or_insert((self.upload, Instant::now()));
                if has_come(since + IDLE_LIMIT, self.connection.alarm.as_mut(), cx) {
                    return Poll::Ready(Err(Failure::Cancelled));
                }
                break;
            }
            ready!(self.poll_read_from_server(cx))?;
        }
        Poll::Pending
    }

    pub(super) fn is_uploaded(&self) -> bool {
        self.upload == Body::Ended && self.connection.to_server.is_drained()
    }

    /// Fails if the server had ended already.
    fn poll_read_from_server(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Failure>> {
        let Connection { upstream, to_client, .. } = &mut *self.connection;
        match upstream.as_mut().filter(|_| to_client.source_end().is_none()) {
            Some(upstream) => to_client.poll_fill(cx, upstream.stream()).map(Ok),
            // A server that closes after its client has is not at fault.
            None if self.has_client_closed => Poll::Ready(Err(Failure::Cancelled)),
            None => Poll::Ready(Err(Failure::Broken)),
        }
    }

    fn poll_write_to_client(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Failure>> {
        let Connection { client, upstream, to_client, .. } = &mut *self.connection;
        let count = |bytes| {
            if let Some(upstream) = upstream.as_ref() {
                upstream.meters.metrics.count_response_bytes(bytes);
            }
        };
        to_client.poll_drain(cx, client, count).map_err(|_| Failure::Cancelled)
    }
}

/// Releases as much of the body as the pipe holds, but for the parts that `passes` refuses.
fn release_body(
    body: &mut Body,
    pipe: &mut Pipe,
    mut passes: impl FnMut(Body, &[u8]) -> bool,
) -> Result<(), Malformed> {
    while *body != Body::Ended && !pipe.held().is_empty() {
        let part = *body;
        let Some(count) = body.advance(pipe.held())? else { break };
        if passes(part, &pipe.held()[..count]) {
            pipe.release(count);
        } else {
            pipe.replace_held(count, b"");
        }
    }
    Ok(())
}
