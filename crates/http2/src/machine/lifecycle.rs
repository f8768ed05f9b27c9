//! How streams end: in good order, by a reset, or because their caller lets go.

use std::task::{Context, Poll};

use super::{
    Machine, Role,
    streams::{Key, Queue},
};
use crate::{
    error::{Reason, StreamError, Violation},
    frame::{StreamId, write},
};

const SHORT_MESSAGE_BYTES: usize = 512;

impl Machine {
    pub(crate) fn poll_failure(&mut self, key: Key, cx: &Context<'_>) -> Poll<StreamError> {
        let stream = &mut self.streams[key];
        if let Some(error) = stream.error {
            return Poll::Ready(error);
        }
        stream.watch(cx);
        Poll::Pending
    }

    /// The caller's own reset. It does nothing to a stream that has closed.
    pub(crate) fn reset(&mut self, key: Key, reason: Reason) {
        self.reset_with(key, reason, StreamError::Closed);
    }

    /// The caller drops its handle. A message that it has given whole is still sent.
    pub(crate) fn let_go(&mut self, key: Key) {
        self.discard_inbox(key);

        let stream = &self.streams[key];
        let abandons_response = self.role == Role::Client && !stream.inbox.has_ended();
        // A stream that nobody holds keeps its unsent bytes, and no window bounds the sum of those. So on a
        // busy connection only a short message, such as an error, may wait.
        let keeps_too_much = stream.outbox.unsent() > SHORT_MESSAGE_BYTES
            && self.unsent > self.limits.connection_window as usize;
        if !stream.outbox.is_complete || abandons_response || keeps_too_much {
            self.reset(key, Reason::CANCEL);
        }
        self.streams[key].let_go();
        self.settle(key);
    }

    /// Closes the stream if its last change has ended it. After this, `key` may name no stream.
    pub(super) fn settle(&mut self, key: Key) {
        let stream = &self.streams[key];
        if stream.is_closed() {
            self.streams.close(key);
        } else if !stream.is_held && stream.outbox.has_ended() {
            // The response is whole, and nobody reads the rest of the request (RFC 9113, 8.1).
            self.reset(key, Reason::NO_ERROR);
        }
    }

    /// Resets an open stream on which the peer has broken a rule.
    pub(super) fn punish(&mut self, key: Key, Violation(reason, cause): Violation) {
        self.allowance.spend(1);
        self.reset_with(key, reason, StreamError::Violation(reason, cause));
    }

    /// Resets a stream for which no state is kept.
    pub(super) fn refuse(&mut self, id: StreamId, reason: Reason) {
        self.allowance.spend(1);
        self.write_reset(id, reason);
    }

    /// Ends a stream that has not closed, and sends nothing.
    pub(super) fn fail(&mut self, key: Key, error: StreamError) {
        let stream = &mut self.streams[key];
        stream.error = Some(error);
        self.unsent -= stream.outbox.discard();
        stream.wake();
        self.streams.close(key);
    }

    pub(super) fn fail_above(&mut self, last_id: StreamId, error: StreamError) {
        while let Some((id, key)) = self.streams.last_open()
            && id > last_id
        {
            self.fail(key, error);
        }
    }

    pub(super) fn fail_unopened(&mut self) {
        while let Some(key) = self.streams.dequeue(Queue::Opening) {
            self.fail(key, StreamError::Unprocessed);
        }
    }

    fn reset_with(&mut self, key: Key, reason: Reason, error: StreamError) {
        let stream = &self.streams[key];
        if stream.is_closed() {
            return;
        }
        if stream.id != 0 {
            self.write_reset(stream.id, reason);
        }
        self.fail(key, error);
    }

    fn write_reset(&mut self, id: StreamId, reason: Reason) {
        self.last_reset_id = self.last_reset_id.max(id);
        self.output.answer(|out| write::reset(out, id, reason));
    }
}
