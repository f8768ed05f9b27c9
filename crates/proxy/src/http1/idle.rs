//! The wait for a connection's next request, in which the server may close or turn out not to speak HTTP.

use std::{
    future::poll_fn,
    io,
    task::{Context, Poll, ready},
    time::Duration,
};

use tokio::time::Instant;

use super::{
    client_id::mentions_header,
    connection::{Connection, Next},
    head::{MAX_HEAD, Parsed, discard_padding},
    request::{self, Head},
};
use crate::{
    balance::MAX_REPLAY_BYTES,
    io::{IDLE_LIMIT, alarm::has_come},
    pipeline::LocalReply,
};

const HEAD_TIME_LIMIT: Duration = Duration::from_secs(60);
/// The longest that a client's connection stays open after its server has closed an idle one. A client
/// whose own idle limit equals the server's would otherwise send its next request just as it closes.
const CLOSE_DELAY_LIMIT: Duration = Duration::from_secs(1);
/// Some servers say this before they close an idle connection.
const TIMEOUT_NOTICES: [&[u8]; 2] = [b"HTTP/1.1 408", b"HTTP/1.0 408"];

struct Wait<'a, 'b> {
    connection: &'a mut Connection<'b>,
    since: Instant,
    /// When the proxy began to hold an unfinished head back.
    head_since: Option<Instant>,
    /// When the client is to learn that its server has ended the connection, and how it did.
    server_end: Option<(Instant, Result<(), io::ErrorKind>)>,
}

/// Returns the head of the next request, or else what is to become of the connection.
pub(super) fn next_request(
    connection: &mut Connection<'_>,
) -> impl Future<Output = Result<Head, Next>> {
    connection.to_server.start_recording(MAX_REPLAY_BYTES);
    let last_response = connection.upstream.as_ref().and_then(|upstream| upstream.idle_since);
    let since = connection.local_reply_at.take().or(last_response).unwrap_or_else(Instant::now);
    let mut wait = Wait { connection, since, head_since: None, server_end: None };
    poll_fn(move |cx| wait.poll(cx))
}

impl Wait<'_, '_> {
    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Result<Head, Next>> {
        self.watch_server(cx)?;
        self.connection.leave_draining_upstream();
        if let Poll::Ready(head) = self.poll_head(cx) {
            return Poll::Ready(head);
        }
        let (deadline, next) = match (self.head_since, self.server_end) {
            (Some(since), _) => (since + HEAD_TIME_LIMIT, Next::Refuse(LocalReply::HeadTimeout)),
            (None, Some((at, Ok(())))) => (at, Next::Close),
            (None, Some((at, Err(kind)))) => (at, Next::Reset(kind)),
            (None, None) if self.connection.is_http => (self.since + IDLE_LIMIT, Next::Close),
            (None, None) => return Poll::Pending,
        };
        if has_come(deadline, self.connection.alarm.as_mut(), cx) {
            return Poll::Ready(Err(next));
        }
        Poll::Pending
    }

    /// A server has nothing to say while no request is under way.
    fn watch_server(&mut self, cx: &mut Context<'_>) -> Result<(), Next> {
        let Connection { upstream: Some(upstream), to_client, is_http, handler, .. } =
            &mut *self.connection
        else {
            return Ok(());
        };
        upstream.check_trust(cx).map_err(|error| Next::Reset(error.kind()))?;
        loop {
            if *is_http {
                discard_padding(to_client);
            }
            let said = to_client.held();
            let has_ended = to_client.source_end().is_some();
            if !*is_http && (has_ended || !said.is_empty()) {
                return Err(Next::Opaque { websocket: None });
            }
            let may_be_notice = TIMEOUT_NOTICES.iter().any(|notice| notice.starts_with(said));
            let is_notice = TIMEOUT_NOTICES.iter().any(|notice| said.starts_with(notice));
            if is_notice || (may_be_notice && has_ended) {
                return self.note_server_closed();
            }
            if !may_be_notice {
                // The caller has done nothing wrong, so this does not count as a refusal.
                let is_forbidden = handler.requires_http();
                return Err(if is_forbidden {
                    Next::Close
                } else {
                    Next::Opaque { websocket: None }
                });
            }
            if to_client.poll_fill(cx, upstream.stream()).is_pending() {
                return Ok(());
            }
        }
    }

    fn note_server_closed(&mut self) -> Result<(), Next> {
        let end = self.connection.to_client.source_end().unwrap_or(Ok(()));
        let Connection { upstream, handler, is_pinned, .. } = &*self.connection;
        let idle_since =
            upstream.as_ref().and_then(|upstream| upstream.idle_since).filter(|_| !is_pinned);
        if let Some((port, idle_since)) = handler.app_port.as_ref().zip(idle_since) {
            port.note_idle_close(idle_since.elapsed());
        }
        if !self.connection.can_change_upstream() {
            return Err(match end {
                Err(kind) if !self.connection.client_resends() => Next::Reset(kind),
                _ => Next::CloseUnprocessed,
            });
        }
        self.connection.drop_upstream();
        // A server that closes straight after its response may have a client that reads to the end.
        let delay = self.since.elapsed().min(CLOSE_DELAY_LIMIT);
        self.server_end = Some((Instant::now() + delay, end));
        Ok(())
    }

    fn poll_head(&mut self, cx: &mut Context<'_>) -> Poll<Result<Head, Next>> {
        loop {
            if let Some(head) = self.read_head()? {
                self.connection.is_http = true;
                return Poll::Ready(Ok(head));
            }
            ready!(self.poll_early_bytes(cx))?;
            let Connection { client, to_server, is_http, .. } = &mut *self.connection;
            match to_server.source_end() {
                None => ready!(to_server.poll_fill(cx, client)),
                Some(Err(kind)) => return Poll::Ready(Err(Next::Reset(kind))),
                Some(Ok(())) => {
                    // A lenient server would act on an unfinished head, which no Policy has seen.
                    to_server.discard_held();
                    let next =
                        if *is_http { Next::ClientDone } else { Next::Opaque { websocket: None } };
                    return Poll::Ready(Err(next));
                }
            }
        }
    }

    /// `None` while more bytes are needed.
    fn read_head(&mut self) -> Result<Option<Head>, Next> {
        let Connection { to_server, is_http: has_had_request, handler, .. } = &mut *self.connection;
        let is_first = !*has_had_request;
        if !is_first {
            discard_padding(to_server);
        }
        if to_server.held().is_empty() {
            return Ok(None);
        }
        match request::parse(to_server.recorded()) {
            Parsed::Whole(head) => return Ok(Some(head)),
            Parsed::NotHttp
                if request::names_a_version(to_server.recorded()) && handler.is_limited() =>
            {
                return Err(Next::Refuse(LocalReply::MalformedRequest));
            }
            Parsed::NotHttp if is_first => return Err(Next::Opaque { websocket: None }),
            Parsed::NotHttp if to_server.held().len() >= MAX_HEAD => {
                return Err(Next::Refuse(LocalReply::HeadTooLarge));
            }
            Parsed::NotHttp => return Err(Next::Refuse(LocalReply::MalformedRequest)),
            Parsed::Refused(reply) => return Err(Next::Refuse(reply)),
            // In another protocol these bytes might be all that comes before an answer is due. To a server
            // that ends lines at CR alone they might also be a whole head.
            Parsed::Partial { is_http: false }
                if is_first
                    && !handler.requires_http()
                    && !mentions_header(to_server.recorded()) =>
            {
                to_server.release_held();
            }
            Parsed::Partial { .. } => {
                self.head_since.get_or_insert_with(Instant::now);
            }
        }
        Ok(None)
    }

    /// Writes the bytes that were let through before it was known whether they begin a request.
    fn poll_early_bytes(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Next>> {
        let Connection { upstream: Some(upstream), to_server, to_client, .. } =
            &mut *self.connection
        else {
            return Poll::Ready(Ok(()));
        };
        let (server, metrics) = upstream.metered_stream();
        let count = |bytes| {
            metrics.confirm();
            metrics.count_request_bytes(bytes);
        };
        to_server.poll_drain(cx, server, count).map_err(|kind| {
            to_client.note_failed_write_to_source(kind);
            Next::Opaque { websocket: None }
        })
    }
}
