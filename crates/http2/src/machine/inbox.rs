//! What a stream has received and its caller has not taken, and the order in which that may come
//! (RFC 9113, 8.1).

use std::collections::VecDeque;

use super::window::ReceiveWindow;
use crate::{
    error::{Malformed, Reason, Violation},
    fields::Fields,
    message::{self, Body, ContentLength, Method, Response},
};

const AFTER_END: Violation =
    Violation(Reason::STREAM_CLOSED, "a frame after the end of its message");
const WRONG_LENGTH: Malformed = Malformed("a body that differs from its content-length");

pub(super) struct Inbox {
    expects: Expects,
    /// How many more bytes the head has promised.
    content_left: ContentLength,
    /// Kept apart from the final response, so that a stream with none allocates no queue.
    interim: VecDeque<Response>,
    response: Option<Response>,
    data: Vec<u8>,
    trailers: Option<Fields>,
    pub(super) window: ReceiveWindow,
    /// Body bytes that have come and that the caller has not released, whether it has taken them or not.
    pub(super) unreleased: usize,
    /// How many of those no longer count against the connection's window.
    pub(super) set_aside: usize,
}

#[derive(Clone, Copy, PartialEq)]
enum Expects {
    Response(Method),
    Body,
    Nothing,
}

impl Inbox {
    /// For a client's stream.
    pub(super) fn for_response(method: Method, window: u32) -> Self {
        Self::new(Expects::Response(method), window)
    }

    /// For a server's stream, whose head has come.
    pub(super) fn for_request_body(
        length: ContentLength,
        is_last: bool,
        window: u32,
    ) -> Result<Self, Violation> {
        let mut inbox = Self { content_left: length, ..Self::new(Expects::Body, window) };
        if is_last {
            inbox.end()?;
        }
        Ok(inbox)
    }

    fn new(expects: Expects, window: u32) -> Self {
        Self {
            expects,
            content_left: None,
            interim: VecDeque::new(),
            response: None,
            data: Vec::new(),
            trailers: None,
            window: ReceiveWindow::new(window),
            unreleased: 0,
            set_aside: 0,
        }
    }

    pub(super) fn has_ended(&self) -> bool {
        self.expects == Expects::Nothing
    }

    /// How many body bytes the caller has not taken.
    pub(super) fn unread(&self) -> usize {
        self.data.len()
    }

    /// Takes a response's head, or trailers.
    pub(super) fn put_fields(&mut self, fields: Fields, is_last: bool) -> Result<(), Violation> {
        match self.expects {
            Expects::Response(method) => self.put_response(fields, method, is_last),
            Expects::Body if is_last => {
                message::check_trailers(&fields)?;
                self.end()?;
                self.trailers = Some(fields);
                Ok(())
            }
            Expects::Body => Err(Malformed("trailers that do not end their message").into()),
            Expects::Nothing => Err(AFTER_END),
        }
    }

    pub(super) fn put_data(
        &mut self,
        bytes: &[u8],
        padding: usize,
        is_last: bool,
    ) -> Result<(), Violation> {
        match self.expects {
            Expects::Response(_) => return Err(Malformed("data before the response's head").into()),
            Expects::Nothing => return Err(AFTER_END),
            Expects::Body => {}
        }
        let spent = self.window.spend(bytes.len() + padding);
        spent
            .or(Err(Violation(Reason::FLOW_CONTROL_ERROR, "more data than the stream's window")))?;
        if let Some(left) = &mut self.content_left {
            *left = left.checked_sub(bytes.len() as u64).ok_or(WRONG_LENGTH)?;
        }
        if is_last {
            self.end()?;
        }
        self.data.extend_from_slice(bytes);
        self.unreleased += bytes.len();
        Ok(())
    }

    pub(super) fn take_response(&mut self) -> Option<Response> {
        let interim = self.interim.pop_front();
        // A queue that a flood has grown would otherwise stay, and no budget counts it once it is empty.
        if self.interim.len() < self.interim.capacity() / 4 {
            self.interim.shrink_to_fit();
        }
        interim.or_else(|| self.response.take())
    }

    pub(super) fn take_body(&mut self) -> Option<Body> {
        let is_last = self.has_ended() && self.trailers.is_none();
        if is_last || !self.data.is_empty() {
            return Some(Body::Data { bytes: std::mem::take(&mut self.data), is_last });
        }
        self.trailers.take().map(Body::Trailers)
    }

    /// Drops all that waits. Returns how many bytes of the connection's window that frees.
    pub(super) fn discard(&mut self) -> usize {
        self.interim = VecDeque::new();
        self.response = None;
        self.data = Vec::new();
        self.trailers = None;
        self.release(self.unreleased)
    }

    /// Returns how many bytes of the connection's window that frees.
    pub(super) fn release(&mut self, bytes: usize) -> usize {
        let set_aside = bytes.min(self.set_aside);
        self.unreleased -= bytes;
        self.set_aside -= set_aside;
        bytes - set_aside
    }

    fn put_response(
        &mut self,
        fields: Fields,
        method: Method,
        is_last: bool,
    ) -> Result<(), Violation> {
        let (status, length) = message::check_response(&fields, method)?;
        let response = Response { status, fields, is_last };
        if response.is_interim() {
            if is_last {
                return Err(Malformed("an interim response that ends its stream").into());
            }
            self.interim.push_back(response);
            return Ok(());
        }
        self.expects = Expects::Body;
        self.content_left = length;
        if is_last {
            self.end()?;
        }
        self.response = Some(response);
        Ok(())
    }

    fn end(&mut self) -> Result<(), Malformed> {
        if self.content_left.is_some_and(|left| left > 0) {
            return Err(WRONG_LENGTH);
        }
        self.expects = Expects::Nothing;
        Ok(())
    }
}
