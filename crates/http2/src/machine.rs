//! The state of one connection, in either role. It does no I/O and reads no clock.
//!
//! This file has the state and the connection's life. `receive` and `heads` apply the peer's frames,
//! `send` turns what the caller gives into frames, and `lifecycle` ends streams.

mod allowance;
mod heads;
mod inbox;
mod lifecycle;
mod outbox;
mod output;
mod receive;
mod send;
mod streams;
mod window;

use std::{collections::VecDeque, time::Instant};

use self::{
    allowance::Allowance,
    heads::PartialBlock,
    output::Output,
    streams::Streams,
    window::{DEFAULT_WINDOW, MAX_WINDOW, ReceiveWindow, SendWindow},
};
pub(crate) use self::{output::recycle, streams::Key};
use crate::{
    budget::{Budget, Footprint},
    error::{ConnectionError, Reason, StreamError},
    frame::{MAX_STREAM_ID, PREFACE, Reader, StreamId, setting, write},
    hpack::{Decoder, Encoder},
    message::RequestHead,
};

/// How many streams a client opens before the server has said how many it takes. RFC 9113 recommends
/// that servers take no fewer.
const ASSUMED_STREAMS: u32 = 100;
/// After a burst, the queue of notices keeps room for no more than this many.
const KEPT_NOTICES: usize = 16;
/// The machine itself, and a full HPACK table.
const FIXED_BYTES: usize = size_of::<Machine>() + 6 * 1024;
const LIVENESS_PING: [u8; 8] = *b"liveness";
const SHUTDOWN_PING: [u8; 8] = *b"shutdown";

/// The cause of an [`Event::Refused`](crate::Event::Refused) for a head that the budget has no room for.
pub const NO_MEMORY: &str = "a request that there is no memory for";

/// What one end allows its peer.
#[derive(Debug, Clone, Copy)]
pub struct Limits {
    /// How many streams a server lets its client have open.
    pub max_streams: u32,
    /// The size of one head or of trailers, with 32 bytes more for each field.
    pub max_head_bytes: u32,
    /// At least 65,535 counts, which a peer may send before it has read any setting.
    pub stream_window: u32,
    /// At least 65,535 counts here too.
    pub connection_window: u32,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Role {
    Client,
    Server,
}

/// What the caller has yet to hear of.
pub(crate) enum Notice {
    Request { key: Key, head: RequestHead, is_last: bool },
    Refused(&'static str),
    Greeted,
    GoingAway,
    Pong,
}

pub(crate) struct Machine {
    role: Role,
    limits: Limits,
    budget: Budget,
    footprint: Footprint,
    phase: Phase,
    peer: PeerSettings,

    reader: Reader,
    decoder: Decoder,
    partial_block: Option<PartialBlock>,
    receive_window: ReceiveWindow,
    /// The body bytes in the inboxes of all streams.
    unread: usize,
    allowance: Allowance,
    /// When the frames came that are being applied.
    now: Option<Instant>,
    notices: VecDeque<Notice>,

    output: Output,
    /// The size of the last batch that was taken, which the driver holds until it takes the next.
    batch_bytes: usize,
    encoder: Encoder,
    send_window: SendWindow,
    /// The body bytes in the outboxes of all streams.
    unsent: usize,
    awaits_pong: bool,

    streams: Streams,
    /// The highest stream that the client has begun. With no push, a server begins none.
    last_id: StreamId,
    /// The highest stream that this end has taken from its peer, which is what a GOAWAY says.
    last_accepted_id: StreamId,
    /// The highest stream that this end has reset. The peer may have had frames for that one or a lower
    /// one under way, so those are dropped in silence (RFC 9113, 5.1).
    last_reset_id: StreamId,
}

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    Open,
    /// A server has sent a GOAWAY that refuses no stream yet, and a ping. By the answer, every request
    /// that was under way has come (RFC 9113, 6.8).
    Warned,
    /// No stream is added, and the connection closes when those that it has have ended.
    Draining,
    Closed,
}

struct PeerSettings {
    has_greeted: bool,
    max_streams: u32,
    stream_window: u32,
    takes_extended_connect: bool,
}

impl Machine {
    pub(crate) fn new(role: Role, mut limits: Limits, budget: Budget) -> Self {
        limits.stream_window = limits.stream_window.clamp(DEFAULT_WINDOW, MAX_WINDOW);
        limits.connection_window = limits.connection_window.clamp(DEFAULT_WINDOW, MAX_WINDOW);
        let mut machine = Self {
            role,
            limits,
            footprint: Footprint::new(budget.clone()),
            budget,
            phase: Phase::Open,
            peer: PeerSettings {
                has_greeted: false,
                max_streams: ASSUMED_STREAMS,
                stream_window: DEFAULT_WINDOW,
                takes_extended_connect: false,
            },
            reader: if role == Role::Server { Reader::after_preface() } else { Reader::default() },
            decoder: Decoder::default(),
            partial_block: None,
            receive_window: ReceiveWindow::new(limits.connection_window),
            unread: 0,
            allowance: Allowance::default(),
            now: None,
            notices: VecDeque::new(),
            output: Output::default(),
            batch_bytes: 0,
            encoder: Encoder::default(),
            send_window: SendWindow::new(DEFAULT_WINDOW),
            unsent: 0,
            awaits_pong: false,
            streams: Streams::default(),
            last_id: 0,
            last_accepted_id: 0,
            last_reset_id: 0,
        };
        machine.greet();
        machine
    }

    /// Applies the next bytes from the peer. After an error the output ends with a GOAWAY.
    pub(crate) fn receive(&mut self, bytes: &[u8], now: Instant) -> Result<(), ConnectionError> {
        if self.phase == Phase::Closed {
            return Ok(());
        }
        self.now = Some(now);
        let mut reader = std::mem::take(&mut self.reader);
        let received = reader.read(bytes, |frame| {
            self.receive_frame(frame)?;
            self.allowance.check(now)?;
            self.output.check_backlog(self.limits.connection_window)
        });
        self.reader = reader;
        if let Err(error) = received {
            write::go_away(self.output.buffer(), self.last_accepted_id, error.reason, error.cause);
            self.close(StreamError::ConnectionFailed(error));
        }
        self.update_footprint();
        received
    }

    /// A request that its client has already reset is never reported, and so costs no work.
    pub(crate) fn next_notice(&mut self) -> Option<Notice> {
        loop {
            let Some(notice) = self.notices.pop_front() else {
                self.notices.shrink_to(KEPT_NOTICES);
                return None;
            };
            match notice {
                Notice::Request { key, .. } if self.streams[key].error.is_some() => {
                    self.let_go(key)
                }
                notice => return Some(notice),
            }
        }
    }

    /// The next batch of bytes for the peer. It is empty if there is nothing to send.
    pub(crate) fn take_output(&mut self) -> Vec<u8> {
        self.fill_output();
        if self.is_drained() {
            if self.role == Role::Client {
                write::go_away(self.output.buffer(), 0, Reason::NO_ERROR, "");
            }
            self.phase = Phase::Closed;
        }
        let batch = self.output.take();
        self.batch_bytes = batch.capacity();
        self.update_footprint();
        batch
    }

    /// Tells the budget's meter what the connection holds now.
    pub(crate) fn update_footprint(&mut self) {
        let arriving = self.reader.footprint()
            + self.partial_block.as_ref().map_or(0, PartialBlock::footprint);
        let leaving = self.unsent + self.output.footprint() + self.batch_bytes;
        self.footprint
            .set(FIXED_BYTES + self.streams.footprint() + arriving + self.unread + leaving);
    }

    /// Whether the next call of `take_output` or `next_notice` would do something.
    pub(crate) fn has_work(&self) -> bool {
        !self.output.is_empty()
            || self.next_turn().is_some()
            || self.is_drained()
            || !self.notices.is_empty()
    }

    pub(crate) fn is_closed(&self) -> bool {
        self.phase == Phase::Closed
    }

    pub(crate) fn takes_extended_connect(&self) -> bool {
        self.peer.takes_extended_connect
    }

    pub(crate) fn ping(&mut self) {
        if self.phase != Phase::Closed && !std::mem::replace(&mut self.awaits_pong, true) {
            write::ping(self.output.buffer(), LIVENESS_PING);
        }
    }

    pub(crate) fn go_away(&mut self) {
        match (self.phase, self.role) {
            (Phase::Open, Role::Client) => self.phase = Phase::Draining,
            (Phase::Open, Role::Server) => {
                self.phase = Phase::Warned;
                write::go_away(self.output.buffer(), MAX_STREAM_ID, Reason::NO_ERROR, "");
                write::ping(self.output.buffer(), SHUTDOWN_PING);
            }
            _ => {}
        }
    }

    /// Fails every stream that has not ended. What a stream has received can still be read.
    pub(crate) fn close(&mut self, error: StreamError) {
        self.phase = Phase::Closed;
        self.partial_block = None;
        self.fail_unopened();
        self.fail_above(0, error);
    }

    /// Writes this end's preface (RFC 9113, 3.4). Its settings never change afterwards.
    fn greet(&mut self) {
        let out = self.output.buffer();
        let window = (setting::INITIAL_WINDOW_SIZE, self.limits.stream_window);
        let head = (setting::MAX_HEADER_LIST_SIZE, self.limits.max_head_bytes);
        match self.role {
            Role::Client => {
                out.extend_from_slice(PREFACE);
                write::settings(out, &[(setting::ENABLE_PUSH, 0), window, head]);
            }
            Role::Server => {
                let streams = (setting::MAX_CONCURRENT_STREAMS, self.limits.max_streams);
                write::settings(
                    out,
                    &[streams, window, head, (setting::ENABLE_CONNECT_PROTOCOL, 1)],
                );
            }
        }
        if self.limits.connection_window > DEFAULT_WINDOW {
            write::window_update(out, 0, self.limits.connection_window - DEFAULT_WINDOW);
        }
    }

    fn is_drained(&self) -> bool {
        self.phase == Phase::Draining && self.streams.have_all_closed()
    }

    /// Whether the client has not begun this stream (RFC 9113, 5.1).
    fn is_idle(&self, id: StreamId) -> bool {
        id.is_multiple_of(2) || id > self.last_id
    }

    /// A client opens no more streams. Those that still wait are handed back as unprocessed.
    fn stop_opening(&mut self) {
        self.fail_unopened();
        if self.phase == Phase::Open {
            self.phase = Phase::Draining;
            self.notices.push_back(Notice::GoingAway);
        }
    }
}

#[cfg(any(test, feature = "fuzz"))]
impl Machine {
    /// Whether no stream is kept, and the counts of what streams hold are back where they began.
    pub(crate) fn holds_nothing(&self) -> bool {
        self.streams.kept_count() == 0
            && self.unsent == 0
            && self.unread == 0
            && self.receive_window.unspent() == self.limits.connection_window as usize
    }
}
