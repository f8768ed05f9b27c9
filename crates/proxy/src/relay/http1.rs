//! Follows the HTTP/1 of a connection, one request at a time, and says which bytes may go on.
//!
//! A head is held until it is whole and sound, and a pipelined request until
//! the one before it is answered. What does not begin as HTTP is carried as bytes.

mod body;
#[cfg(feature = "fuzz")]
pub(crate) mod fuzz;
mod head;
#[cfg(any(test, feature = "fuzz"))]
mod play;
mod screen;
#[cfg(test)]
mod tests;

use std::{borrow::Cow, time::Duration};

use borough_api::v1::Protocol;
use borough_config::policy::Traffic;
use http::StatusCode;
use tokio::time::Instant;

use self::{
    body::Body,
    head::{Method, Parsed},
    screen::Screen,
};
use super::{
    IDLE_LIMIT, Meter,
    pipe::{Admit, Gate},
    server::Attempt,
};
use crate::{
    observe::{Ending, Summary},
    outbound::{Allowance, Dialer, MAX_REPLAY_BYTES},
};

const HEAD_TIME_LIMIT: Duration = Duration::from_secs(60);

pub(super) struct Conversation<'a> {
    meter: Meter,
    dialer: Option<&'a Dialer>,
    speech: Speech,
    screen: Screen,
    upload: Body,
    call: Option<Box<Call>>,
    /// When the connection fell idle, and when the head that is being read began.
    idle_since: Instant,
    head_since: Option<Instant>,
    /// Set when the next request has had its change of server, with what is left to it if it is a retry.
    redialled: Option<Option<Allowance>>,
    /// The client gave up before the server did.
    client_left: bool,
    /// The client has been told that the server has closed.
    server_left: bool,
    is_holding: bool,
    turn: Option<Turn>,
}

enum Speech {
    /// With the client's bytes so far. They have gone on, as another protocol might wait for an answer.
    Unknown(Vec<u8>),
    Http,
    Other,
}

/// The request that waits for its response to end.
struct Call {
    attempt: Attempt,
    method: Method,
    allowance: Allowance,
    /// All of it that has gone on, while it may be sent again.
    sent: Option<Vec<u8>>,
    /// `None` until the final response begins.
    download: Option<Body>,
}

/// What only the relay can do.
pub(super) enum Turn {
    /// Go on with another server.
    Redial,
    /// After this answer, if any.
    Close(Option<StatusCode>),
    Abort,
}

pub(super) struct Requests<'a, 'b>(pub(super) &'a mut Conversation<'b>);
pub(super) struct Responses<'a, 'b>(pub(super) &'a mut Conversation<'b>);

impl<'a> Conversation<'a> {
    pub(super) fn new(meter: Meter, dialer: Option<&'a Dialer>, is_opaque: bool) -> Self {
        Self {
            meter,
            dialer,
            speech: if is_opaque { Speech::Other } else { Speech::Unknown(Vec::new()) },
            screen: Screen::default(),
            upload: Body::Ended,
            call: None,
            idle_since: Instant::now(),
            head_since: None,
            redialled: None,
            client_left: false,
            server_left: false,
            is_holding: false,
            turn: None,
        }
    }

    pub(super) fn take_turn(&mut self) -> Option<Turn> {
        self.turn.take()
    }

    /// Whether a request that was held may now go on.
    pub(super) fn take_release(&mut self) -> bool {
        self.call.is_none() && std::mem::take(&mut self.is_holding)
    }

    pub(super) fn deadline(&self) -> Option<Instant> {
        match (&self.call, self.head_since) {
            (Some(call), _) => call.allowance.deadline.filter(|_| call.download.is_none()),
            (None, Some(since)) => Some(since + HEAD_TIME_LIMIT),
            (None, None) => (self.server_left
                || (matches!(self.speech, Speech::Http) && self.upload == Body::Ended))
                .then(|| self.idle_since + IDLE_LIMIT),
        }
    }

    pub(super) fn time_out(&mut self) {
        match (&self.call, self.head_since) {
            (Some(_), _) => drop(self.refuse(StatusCode::GATEWAY_TIMEOUT)),
            (None, Some(_)) => drop(self.refuse(StatusCode::REQUEST_TIMEOUT)),
            (None, None) => self.turn = Some(Turn::Close(None)),
        }
    }

    /// Returns the request, if it is to be sent again.
    pub(super) fn move_to(&mut self, meter: Meter) -> Vec<u8> {
        self.meter = meter;
        let Some(Call { attempt, allowance, sent, .. }) = self.call.take().map(|call| *call) else {
            self.redialled = Some(None);
            return Vec::new();
        };
        attempt.end(Ending::Broken);
        self.redialled = Some(Some(allowance));
        sent.unwrap_or_default()
    }

    pub(super) fn stay(&mut self) {
        match &mut self.call {
            Some(call) => call.sent = None,
            None => self.redialled = Some(None),
        }
    }

    fn request_head(&mut self, bytes: &mut [u8]) -> Admit {
        let (whole, is_first) = match &self.speech {
            Speech::Unknown(earlier) if !earlier.is_empty() => {
                (Cow::Owned([earlier, &*bytes].concat()), true)
            }
            speech => (Cow::Borrowed(&*bytes), matches!(speech, Speech::Unknown(_))),
        };
        let earlier = whole.len() - bytes.len();
        // The client has seen the end, so it would not hear the answer of another server.
        if self.server_left && !is_first {
            self.turn = Some(Turn::Close(None));
            return Admit::Wait;
        }
        let may_move = !is_first && self.redialled.is_none();
        if may_move
            && self
                .dialer
                .zip(self.meter.target.as_ref())
                .is_some_and(|(dialer, target)| dialer.should_leave(target))
        {
            self.turn = Some(Turn::Redial);
            return Admit::Wait;
        }
        let parsed = head::request(&whole, |request| {
            (
                self.begin(&request, &whole[..earlier]),
                Screen::upgrades_to_undo(&request, &whole, &self.meter),
            )
        });
        match parsed {
            Parsed::Whole((length, upgrades)) => {
                upgrades
                    .into_iter()
                    .for_each(|offset| screen::undo_upgrade(&mut bytes[offset - earlier..]));
                self.review();
                if self.turn.is_some() { Admit::Wait } else { Admit::Pass(length - earlier) }
            }
            Parsed::Partial { is_http: false } if is_first && !self.meter.is_strict() => {
                self.speech = Speech::Unknown(whole.into_owned());
                Admit::Pass(bytes.len())
            }
            Parsed::Refused { is_http: false, .. } if is_first => self.give_up(bytes),
            // Some clients end a body with a line end that it does not count.
            Parsed::Partial { .. } if !is_first && bytes.trim_ascii().is_empty() => {
                Admit::Pass(bytes.len())
            }
            Parsed::Partial { .. } => {
                self.head_since.get_or_insert_with(Instant::now);
                Admit::NeedMore
            }
            Parsed::Refused { status, .. } => self.refuse(status),
        }
    }

    /// Returns the length of the head.
    fn begin(&mut self, request: &head::Request<'_>, gone_on: &[u8]) -> usize {
        let allowance = self.redialled.take().flatten();
        let allowance =
            allowance.or_else(|| Some(self.dialer?.allowance(request.method))).unwrap_or_default();
        let attempt = self.meter.begin(Protocol::Http1, || request.summary());
        self.screen.note_request(request, &self.meter);
        let sent = allowance.has_retries().then(|| gone_on.to_vec());
        self.call = Some(Box::new(Call {
            attempt,
            method: request.kind(),
            allowance,
            sent,
            download: None,
        }));
        (self.speech, self.upload, self.head_since) = (Speech::Http, request.body, None);
        request.length
    }

    fn response(&mut self, bytes: &[u8]) -> Admit {
        let Some(call) = &mut self.call else {
            let is_padding = matches!(self.speech, Speech::Http) && bytes.trim_ascii().is_empty();
            // Such as a 408 before it closes. That is no reason to count the caller as refused.
            if !is_padding && matches!(self.speech, Speech::Http) && self.meter.is_strict() {
                self.turn = Some(Turn::Close(None));
                return Admit::Wait;
            }
            return if is_padding { Admit::Pass(bytes.len()) } else { self.give_up(bytes) };
        };
        let taken = match &mut call.download {
            Some(body) => match body.advance(bytes) {
                Ok(Some(taken)) => taken,
                Ok(None) => return Admit::NeedMore,
                Err(_) => return self.refuse(StatusCode::BAD_GATEWAY),
            },
            None => match head::response(bytes, call.method) {
                Parsed::Whole(response) => return self.response_head(&response),
                Parsed::Partial { .. } => return Admit::NeedMore,
                Parsed::Refused { is_http: true, status } => return self.refuse(status),
                Parsed::Refused { .. } => return self.give_up(bytes),
            },
        };
        if call.download == Some(Body::Ended) {
            self.end_call(Ending::Complete);
        }
        Admit::Pass(taken)
    }

    fn response_head(
        &mut self,
        &head::Response { length, status, body, ref location }: &head::Response,
    ) -> Admit {
        location.iter().for_each(|location| self.screen.note_redirect(location, &self.meter));
        let Some(call) = self.call.as_mut().filter(|_| status >= 200 || body.is_none()) else {
            return Admit::Pass(length);
        };
        call.attempt.exchange.responded(status);
        if self.upload == Body::Ended
            && call.sent.is_some()
            && call.allowance.spend_retry(Some(status))
        {
            self.turn = Some(Turn::Redial);
            return Admit::Wait;
        }
        (call.download, call.sent) = (body, None);
        if body.is_none() {
            self.speech = Speech::Other;
        }
        if body.is_none_or(|body| body == Body::Ended) {
            self.end_call(Ending::Complete);
        }
        Admit::Pass(length)
    }

    /// It is not HTTP after all.
    fn give_up(&mut self, bytes: &[u8]) -> Admit {
        self.call.take().into_iter().for_each(|call| call.attempt.forget());
        self.screen.note_other_protocol();
        (self.speech, self.head_since) = (Speech::Other, None);
        Admit::Pass(bytes.len())
    }

    /// Ends the connection, with an answer if the client still waits for one.
    fn refuse(&mut self, status: StatusCode) -> Admit {
        let mut attempt = match self.call.take() {
            Some(call) if call.download.is_none() => call.attempt,
            None if self.upload == Body::Ended => {
                self.meter.begin(Protocol::Http1, Summary::default)
            }
            answered => {
                (self.call, self.turn) = (answered, Some(Turn::Abort));
                return Admit::Wait;
            }
        };
        attempt.exchange.responded(status.as_u16());
        attempt.end(Ending::Complete);
        self.turn = Some(Turn::Close(Some(status)));
        Admit::Wait
    }

    fn end_call(&mut self, ending: Ending) {
        if let Some(call) = self.call.take() {
            call.attempt.end(ending);
            self.idle_since = Instant::now();
        }
    }

    fn break_off(&mut self) {
        self.end_call(if self.client_left { Ending::Cancelled } else { Ending::Broken });
    }
}

impl Gate for Requests<'_, '_> {
    fn admit(&mut self, bytes: &mut [u8]) -> Admit {
        let it = &mut *self.0;
        let admit = match it.speech {
            _ if it.turn.is_some() => Admit::Wait,
            Speech::Other => Admit::Pass(bytes.len()),
            _ if it.upload != Body::Ended => match it.upload.advance(bytes) {
                Ok(taken) => taken.map_or(Admit::NeedMore, Admit::Pass),
                Err(_) => it.refuse(StatusCode::BAD_REQUEST),
            },
            _ if it.call.is_some() => {
                it.is_holding = true;
                Admit::Wait
            }
            _ => it.request_head(bytes),
        };
        let admit = it.screen_bytes(admit, true);
        if let Admit::Pass(count) = admit {
            if !matches!(it.speech, Speech::Http) {
                it.meter.link.confirm();
            }
            if it.server_left {
                it.idle_since = Instant::now();
            }
            it.meter.link.count_request_bytes(count);
            if let Some(call) = &mut it.call {
                call.sent.take_if(|sent| sent.len() + count > MAX_REPLAY_BYTES);
                call.sent.iter_mut().for_each(|sent| sent.extend(&bytes[..count]));
            }
        }
        admit
    }

    fn admit_end(&mut self, _: bool) -> bool {
        (self.0.client_left, self.0.head_since) = (true, None);
        true
    }
}

impl Gate for Responses<'_, '_> {
    fn admit(&mut self, bytes: &mut [u8]) -> Admit {
        let it = &mut *self.0;
        let admit = match it.speech {
            _ if it.turn.is_some() => Admit::Wait,
            Speech::Other => Admit::Pass(bytes.len()),
            _ => it.response(bytes),
        };
        let admit = it.screen_bytes(admit, false);
        if let Admit::Pass(count) = admit {
            it.meter.link.count_response_bytes(count);
        }
        admit
    }

    fn admit_end(&mut self, is_clean: bool) -> bool {
        let it = &mut *self.0;
        let may_retry = it.upload == Body::Ended && !it.client_left;
        match it.call.as_deref_mut() {
            _ if it.turn.is_some() => {}
            Some(Call { download: Some(Body::UntilClose), .. }) if is_clean => {
                it.end_call(Ending::Complete)
            }
            Some(Call { sent: Some(_), allowance, .. }) if may_retry => {
                match allowance.spend_retry(None) {
                    true => it.turn = Some(Turn::Redial),
                    false => it.break_off(),
                }
            }
            _ => it.break_off(),
        }
        (it.server_left, it.idle_since) = (it.turn.is_none(), Instant::now());
        it.server_left
    }
}

impl Drop for Conversation<'_> {
    fn drop(&mut self) {
        // It began as a request might, and never became one.
        if self.head_since.is_some() && self.meter.is_shut() {
            self.meter.refuses_connection(Traffic::Any, &mut None);
        }
        self.break_off();
    }
}
