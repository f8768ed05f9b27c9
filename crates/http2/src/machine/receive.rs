//! Applies the peer's frames (RFC 9113, 5.1 and 6), and hands the caller what they brought.

use std::{
    task::{Context, Poll},
    time::Duration,
};

use super::{
    LIVENESS_PING, Machine, Notice, Phase, Role, SHUTDOWN_PING, inbox::Inbox, streams::Key,
    window::MAX_WINDOW,
};
use crate::{
    error::{ConnectionError, Reason, StreamError, Violation},
    frame::{Frame, MAX_PAYLOAD, Settings, StreamId, setting, write},
    message::{Body, Response},
};

/// The most that SETTINGS_MAX_FRAME_SIZE may say.
const LARGEST_FRAME_SIZE: usize = (1 << 24) - 1;
/// Changing the windows of this many streams is about the work of one frame.
const STREAMS_PER_UNIT: usize = 32;
/// The reset of a stream that has lived this long is free, as callers' deadlines cause many of those in
/// an outage. The limit on streams bounds their rate.
const SHORTEST_HONEST_LIFE: Duration = Duration::from_millis(50);

impl Machine {
    pub(crate) fn poll_response(
        &mut self,
        key: Key,
        cx: &Context<'_>,
    ) -> Poll<Result<Response, StreamError>> {
        self.poll_inbox(key, cx, Inbox::take_response)
    }

    pub(crate) fn poll_body(
        &mut self,
        key: Key,
        cx: &Context<'_>,
    ) -> Poll<Result<Body, StreamError>> {
        let part = self.poll_inbox(key, cx, Inbox::take_body);
        if let Poll::Ready(Ok(Body::Data { bytes, .. })) = &part {
            self.unread -= bytes.len();
        }
        part
    }

    /// Like `poll_failure`, but never ready if the peer's message had come whole before the failure.
    pub(crate) fn poll_cut_short(&mut self, key: Key, cx: &Context<'_>) -> Poll<StreamError> {
        if self.streams[key].inbox.has_ended() {
            return Poll::Pending;
        }
        self.poll_failure(key, cx)
    }

    pub(crate) fn release(&mut self, key: Key, bytes: usize) {
        let inbox = &mut self.streams[key].inbox;
        let bytes = bytes.min(inbox.unreleased);
        let of_connection = inbox.release(bytes);
        self.release_stream_window(key, bytes);
        self.release_connection_window(of_connection);
    }

    pub(crate) fn set_aside(&mut self, key: Key, may_take: impl FnOnce(usize) -> bool) {
        let inbox = &mut self.streams[key].inbox;
        let bytes = inbox.unreleased - inbox.set_aside;
        if bytes > 0 && may_take(bytes) {
            inbox.set_aside += bytes;
            self.release_connection_window(bytes);
        }
    }

    pub(super) fn receive_frame(&mut self, frame: Frame<'_>) -> Result<(), ConnectionError> {
        if !self.peer.has_greeted && !matches!(frame, Frame::Settings(_)) {
            return Err(ConnectionError::protocol("a frame before its settings"));
        }
        if self.partial_block.is_some() && !matches!(frame, Frame::Continuation { .. }) {
            return Err(ConnectionError::protocol("another frame within a field block"));
        }
        self.charge_for(&frame);
        match frame {
            Frame::Data { id, bytes, padding, is_last } => {
                self.receive_data(id, bytes, padding, is_last)?
            }
            Frame::Headers { id, fragment, is_last, ends_block } => {
                self.receive_headers(id, fragment, is_last, ends_block)?;
            }
            Frame::Continuation { id, fragment, ends_block } => {
                self.receive_continuation(id, fragment, ends_block)?;
            }
            Frame::Reset { id, reason } => {
                if let Some(key) = self.find_begun(id)? {
                    self.fail(key, StreamError::Reset(reason));
                }
            }
            Frame::Settings(settings) => self.receive_settings(&settings)?,
            Frame::Ping(payload) => self.output.answer(|out| write::pong(out, payload)),
            Frame::Pong(payload) => self.receive_pong(payload),
            // A client's GOAWAY is about pushed streams, of which there are none.
            Frame::GoAway { .. } if self.role == Role::Server => {}
            Frame::GoAway { last_id } => self.receive_go_away(last_id),
            Frame::WindowUpdate { id: 0, increment } => self.grow_connection_window(increment)?,
            Frame::WindowUpdate { id, increment } => self.grow_stream_window(id, increment)?,
            Frame::Ignored => {}
        }
        Ok(())
    }

    /// Spends the allowance on a frame that brings no part of a message. A field block is judged when it is whole.
    fn charge_for(&mut self, frame: &Frame<'_>) {
        let is_free = match *frame {
            Frame::WindowUpdate { increment, .. } => {
                return self.allowance.note_window_update(increment as usize);
            }
            Frame::Data { bytes, is_last, .. } => !bytes.is_empty() || is_last,
            Frame::Headers { .. } | Frame::Continuation { .. } => true,
            Frame::Reset { id, .. } => {
                let began =
                    self.streams.find_open(id).and_then(|key| self.streams[key].accepted_at);
                began.zip(self.now).is_some_and(|(began, now)| now - began >= SHORTEST_HONEST_LIFE)
            }
            _ => false,
        };
        if !is_free {
            self.allowance.spend(1);
        }
    }

    /// `None` if the stream has closed.
    pub(super) fn find_begun(&self, id: StreamId) -> Result<Option<Key>, ConnectionError> {
        if self.is_idle(id) {
            return Err(ConnectionError::protocol("a frame for a stream that has not begun"));
        }
        Ok(self.streams.find_open(id))
    }

    pub(super) fn release_connection_window(&mut self, bytes: usize) {
        if let Some(increment) = self.receive_window.release(bytes)
            && self.phase != Phase::Closed
        {
            self.output.answer(|out| write::window_update(out, 0, increment));
        }
    }

    /// Follows up a frame that the stream's inbox has taken or refused.
    pub(super) fn after_delivery(&mut self, key: Key, delivered: Result<(), Violation>) {
        if let Err(violation) = delivered {
            return self.punish(key, violation);
        }
        let stream = &mut self.streams[key];
        stream.wake();
        if !stream.is_held {
            self.discard_inbox(key);
        }
        self.settle(key);
    }

    pub(super) fn discard_inbox(&mut self, key: Key) {
        let inbox = &mut self.streams[key].inbox;
        self.unread -= inbox.unread();
        let freed = inbox.discard();
        self.release_connection_window(freed);
    }

    /// What came before a failure is handed over first.
    fn poll_inbox<T>(
        &mut self,
        key: Key,
        cx: &Context<'_>,
        take: impl FnOnce(&mut Inbox) -> Option<T>,
    ) -> Poll<Result<T, StreamError>> {
        match take(&mut self.streams[key].inbox) {
            Some(part) => Poll::Ready(Ok(part)),
            None => self.poll_failure(key, cx).map(Err),
        }
    }

    fn release_stream_window(&mut self, key: Key, bytes: usize) {
        let stream = &mut self.streams[key];
        let expects_more = !stream.inbox.has_ended() && stream.error.is_none();
        if expects_more && let Some(increment) = stream.inbox.window.release(bytes) {
            self.output.answer(|out| write::window_update(out, stream.id, increment));
        }
    }

    fn receive_data(
        &mut self,
        id: StreamId,
        bytes: &[u8],
        padding: usize,
        is_last: bool,
    ) -> Result<(), ConnectionError> {
        let key = self.find_begun(id)?;
        let size = bytes.len() + padding;
        let spent = self.receive_window.spend(size);
        spent.or(Err(ConnectionError::flow_control("more data than the connection's window")))?;
        let Some(key) = key else {
            self.release_connection_window(size);
            if id > self.last_reset_id {
                self.refuse(id, Reason::STREAM_CLOSED);
            } else if bytes.is_empty() && is_last {
                self.allowance.spend(1);
            }
            return Ok(());
        };

        let delivered = self.streams[key].inbox.put_data(bytes, padding, is_last);
        if delivered.is_err() {
            self.release_connection_window(size);
        } else {
            self.unread += bytes.len();
            // With no padding too: less window is open now, so an update that was put off may be due.
            self.release_stream_window(key, padding);
            self.release_connection_window(padding);
        }
        self.after_delivery(key, delivered);
        Ok(())
    }

    fn receive_settings(&mut self, settings: &Settings<'_>) -> Result<(), ConnectionError> {
        self.allowance.spend(settings.iter().len() / 8);
        if !std::mem::replace(&mut self.peer.has_greeted, true) {
            self.peer.max_streams = u32::MAX;
            self.notices.push_back(Notice::Greeted);
        }
        let old_window = self.peer.stream_window;
        for (identifier, value) in settings.iter() {
            self.apply_setting(identifier, value)?;
        }
        if self.peer.stream_window != old_window {
            self.shift_stream_windows(i64::from(self.peer.stream_window) - i64::from(old_window))?;
        }
        self.output.answer(write::settings_ack);
        Ok(())
    }

    /// RFC 9113, 6.5.2. The peer's limit on heads is only advice, and it answers a larger one itself.
    fn apply_setting(&mut self, identifier: u16, value: u32) -> Result<(), ConnectionError> {
        let is_valid = match identifier {
            setting::ENABLE_PUSH => value == 0 || (value == 1 && self.role == Role::Server),
            setting::MAX_FRAME_SIZE => {
                (MAX_PAYLOAD..=LARGEST_FRAME_SIZE).contains(&(value as usize))
            }
            setting::ENABLE_CONNECT_PROTOCOL => {
                value == 1 || (value == 0 && !self.peer.takes_extended_connect)
            }
            _ => true,
        };
        if !is_valid {
            return Err(ConnectionError::protocol("a setting with a value that is not allowed"));
        }
        match identifier {
            setting::HEADER_TABLE_SIZE => self.encoder.note_table_size(value),
            setting::MAX_CONCURRENT_STREAMS => self.peer.max_streams = value,
            setting::INITIAL_WINDOW_SIZE if value > MAX_WINDOW => return Err(window_too_large()),
            setting::INITIAL_WINDOW_SIZE => self.peer.stream_window = value,
            setting::ENABLE_CONNECT_PROTOCOL => self.peer.takes_extended_connect = value == 1,
            _ => {}
        }
        Ok(())
    }

    /// RFC 9113, 6.9.2.
    fn shift_stream_windows(&mut self, change: i64) -> Result<(), ConnectionError> {
        self.allowance.spend(self.streams.open_count() / STREAMS_PER_UNIT);
        for key in self.streams.open_keys() {
            self.streams[key].outbox.window.adjust(change).or(Err(window_too_large()))?;
            self.schedule(key);
        }
        Ok(())
    }

    fn grow_connection_window(&mut self, increment: u32) -> Result<(), ConnectionError> {
        if increment == 0 {
            return Err(ConnectionError::protocol(ZERO_INCREMENT));
        }
        self.send_window.adjust(increment.into()).or(Err(window_too_large()))
    }

    fn grow_stream_window(&mut self, id: StreamId, increment: u32) -> Result<(), ConnectionError> {
        let Some(key) = self.find_begun(id)? else { return Ok(()) };
        if increment == 0 {
            self.punish(key, Violation(Reason::PROTOCOL_ERROR, ZERO_INCREMENT));
        } else if self.streams[key].outbox.window.adjust(increment.into()).is_err() {
            self.punish(key, Violation(Reason::FLOW_CONTROL_ERROR, window_too_large().cause));
        } else {
            self.schedule(key);
        }
        Ok(())
    }

    fn receive_pong(&mut self, payload: [u8; 8]) {
        if payload == LIVENESS_PING && std::mem::take(&mut self.awaits_pong) {
            self.notices.push_back(Notice::Pong);
        }
        if payload == SHUTDOWN_PING && self.phase == Phase::Warned {
            self.phase = Phase::Draining;
            write::go_away(self.output.buffer(), self.last_accepted_id, Reason::NO_ERROR, "");
        }
    }

    /// Whatever its error code, the server has not begun on a stream above the last (RFC 9113, 8.7).
    fn receive_go_away(&mut self, last_id: StreamId) {
        self.stop_opening();
        self.fail_above(last_id, StreamError::Unprocessed);
    }
}

const ZERO_INCREMENT: &str = "a window update of zero";

fn window_too_large() -> ConnectionError {
    ConnectionError::flow_control("a window above the largest size")
}
