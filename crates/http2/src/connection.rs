//! The handles by which tasks share a connection and its streams.

use std::{
    sync::Arc,
    task::{Context, Poll, Waker},
};

use parking_lot::Mutex;

use crate::{
    budget::Budget,
    error::{Reason, StreamError},
    fields::Fields,
    machine::{Key, Limits, Machine, Notice, Role},
    message::{Body, RequestHead, Response},
};

/// One connection. Nothing is sent or received unless a [`Driver`](crate::Driver) is polled for it.
#[derive(Clone)]
pub struct Connection(Arc<Mutex<Shared>>);

struct Shared {
    machine: Machine,
    /// Set while the driver has nothing to write.
    driver: Option<Waker>,
}

/// One request with its response, from either side. It wakes only the task that polled it last.
///
/// Dropping it cancels the stream, unless it has been given the whole of its own message. Then that is
/// still sent, and a server asks the client to send no more.
pub struct Stream {
    connection: Connection,
    key: Key,
}

pub enum Event {
    /// A server has got a request.
    Request(Request),
    /// A server has reset a request that was malformed or that it had no room for. This says which.
    Refused(&'static str),
    /// The peer's first settings have come.
    Greeted,
    /// A client can open no more streams. Those that are open go on.
    GoingAway,
    /// The peer has answered [`Connection::ping`].
    Pong,
    /// The peer has closed its half of the socket, or all streams have ended after a GOAWAY.
    Closed,
}

pub struct Request {
    pub head: RequestHead,
    /// No body and no trailers follow.
    pub is_last: bool,
    pub stream: Stream,
}

impl Connection {
    /// `budget` is for the heads and trailers of responses.
    pub fn client(limits: Limits, budget: Budget) -> Self {
        Self::new(Machine::new(Role::Client, limits, budget))
    }

    /// `budget` is for the heads and trailers of requests. A server takes extended CONNECT (RFC 8441).
    pub fn server(limits: Limits, budget: Budget) -> Self {
        Self::new(Machine::new(Role::Server, limits, budget))
    }

    /// Sends a request's head, as soon as the server takes one more stream. Fails if the connection takes
    /// no more requests.
    pub fn open(&self, head: &Fields, is_last: bool) -> Result<Stream, StreamError> {
        let key = self.change(|machine| machine.open(head, is_last))?;
        Ok(Stream { connection: self.clone(), key })
    }

    /// Whether the server takes an extended CONNECT. That is not known before [`Event::Greeted`].
    pub fn takes_extended_connect(&self) -> bool {
        self.with(|machine| machine.takes_extended_connect())
    }

    /// Sends a ping, unless one is unanswered.
    pub fn ping(&self) {
        self.change(Machine::ping);
    }

    /// Closes the connection once its streams have ended. A server still takes the requests that its
    /// client has sent before it hears of this.
    pub fn go_away(&self) {
        self.change(Machine::go_away);
    }

    pub(crate) fn next_event(&self) -> Option<Event> {
        Some(match self.with(Machine::next_notice)? {
            Notice::Request { key, head, is_last } => Event::Request(Request {
                head,
                is_last,
                stream: Stream { connection: self.clone(), key },
            }),
            Notice::Refused(cause) => Event::Refused(cause),
            Notice::Greeted => Event::Greeted,
            Notice::GoingAway => Event::GoingAway,
            Notice::Pong => Event::Pong,
        })
    }

    /// The next bytes to write. If there are none, the task is woken when there are.
    pub(crate) fn take_output(&self, cx: &Context<'_>) -> Vec<u8> {
        let mut shared = self.0.lock();
        let output = shared.machine.take_output();
        shared.driver = output.is_empty().then(|| cx.waker().clone());
        output
    }

    /// For calls that give the driver nothing to do, and for those of the driver itself.
    pub(crate) fn with<T>(&self, call: impl FnOnce(&mut Machine) -> T) -> T {
        call(&mut self.0.lock().machine)
    }

    fn new(machine: Machine) -> Self {
        Self(Arc::new(Mutex::new(Shared { machine, driver: None })))
    }

    /// The driver is woken once and runs after the tasks that are ready, so their frames share a write.
    fn change<T>(&self, call: impl FnOnce(&mut Machine) -> T) -> T {
        let Shared { machine, driver } = &mut *self.0.lock();
        let outcome = call(machine);
        machine.update_footprint();
        if let Some(driver) = driver.take_if(|_| machine.has_work()) {
            driver.wake();
        }
        outcome
    }
}

impl Stream {
    /// A client's next response. After an interim one, another follows.
    pub fn poll_response(&self, cx: &Context<'_>) -> Poll<Result<Response, StreamError>> {
        self.connection.with(|machine| machine.poll_response(self.key, cx))
    }

    /// The next part of the peer's message. The peer sends more data only as it is [released](Self::release).
    pub fn poll_body(&self, cx: &Context<'_>) -> Poll<Result<Body, StreamError>> {
        self.connection.with(|machine| machine.poll_body(self.key, cx))
    }

    /// Lets the peer send this many more bytes. Dropping the stream releases all.
    pub fn release(&self, bytes: usize) {
        if bytes > 0 {
            self.connection.change(|machine| machine.release(self.key, bytes));
        }
    }

    /// Gives the connection's window back for the bytes that are not released yet, if `may_take` agrees to
    /// their number. The stream's own window stays closed, and the caller must bound that memory itself.
    pub fn set_aside(&self, may_take: impl FnOnce(usize) -> bool) {
        self.connection.change(|machine| machine.set_aside(self.key, may_take));
    }

    /// Whether a client's stream still waits for a place among those that the server takes at once.
    pub fn is_unopened(&self) -> bool {
        self.connection.with(|machine| machine.is_unopened(self.key))
    }

    /// Ready once the stream has been reset or lost.
    pub fn poll_failure(&self, cx: &Context<'_>) -> Poll<StreamError> {
        self.connection.with(|machine| machine.poll_failure(self.key, cx))
    }

    /// Ready once the stream has been reset or lost before the peer's message was whole.
    pub fn poll_cut_short(&self, cx: &Context<'_>) -> Poll<StreamError> {
        self.connection.with(|machine| machine.poll_cut_short(self.key, cx))
    }

    /// Sends the head of an interim or a final response.
    pub fn send_response(&self, head: &Fields, is_last: bool) -> Result<(), StreamError> {
        self.connection.change(|machine| machine.send_fields(self.key, head, is_last))
    }

    /// Sends what the windows allow, and keeps a copy of the rest. The caller bounds that copy, by giving
    /// no more until [`watch_unsent`](Self::watch_unsent) says that it has gone.
    pub fn send_data(&self, bytes: &[u8], is_last: bool) -> Result<(), StreamError> {
        self.connection.change(|machine| machine.send_data(self.key, bytes, is_last))
    }

    pub fn send_trailers(&self, trailers: &Fields) -> Result<(), StreamError> {
        self.connection.change(|machine| machine.send_fields(self.key, trailers, true))
    }

    /// How many body bytes still wait to be sent. The task is woken when that changes or the stream fails.
    pub fn watch_unsent(&self, cx: &Context<'_>) -> Result<usize, StreamError> {
        self.connection.with(|machine| machine.watch_unsent(self.key, cx))
    }

    /// Ends the stream at once, and drops what it has not sent.
    pub fn reset(&self, reason: Reason) {
        self.connection.change(|machine| machine.reset(self.key, reason));
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        self.connection.change(|machine| machine.let_go(self.key));
    }
}
