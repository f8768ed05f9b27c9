//! Counts the HTTP/1 requests of a connection by looking on.
//!
//! No byte is changed or held back, and a client's connection is one server connection, so the
//! proxy cannot disagree with the server about where a request ends. What it cannot follow it
//! stops counting, and still carries.

mod framer;
#[cfg(test)]
mod tests;

use std::{collections::VecDeque, mem::MaybeUninit};

use borough_api::v1::Protocol;
use httparse::{Header, ParserConfig, Status};

use self::framer::{Body, Framer, Messages, Parsed};
use super::pipe::Event;
use crate::observe::{Ending, Exchange, Link, Summary};

const MAX_HEADERS: usize = 256;
const MAX_PIPELINED: usize = 1024;

pub(super) struct Onlooker<'a> {
    requests: Framer,
    responses: Framer,
    pending: Pending<'a>,
    /// The client gave up before the server did.
    client_left: bool,
}

/// The requests that wait for their response, oldest first.
struct Pending<'a> {
    link: &'a Link,
    queue: VecDeque<(Exchange, Method)>,
}

/// The methods that change how a response is framed.
#[derive(Clone, Copy, PartialEq)]
enum Method {
    Head,
    Connect,
    Other,
}

struct Requests<'a, 'link>(&'a mut Pending<'link>);
struct Responses<'a, 'link>(&'a mut Pending<'link>);

impl<'a> Onlooker<'a> {
    pub(super) fn new(link: &'a Link) -> Self {
        let pending = Pending { link, queue: VecDeque::new() };
        Self {
            requests: Framer::default(),
            responses: Framer::default(),
            pending,
            client_left: false,
        }
    }

    /// One that counts bytes and no requests.
    pub(super) fn of_bytes(link: &'a Link) -> Self {
        let mut onlooker = Self::new(link);
        onlooker.responses = Framer::lost();
        onlooker
    }

    pub(super) fn of_client(&mut self, event: Event<'_>) {
        match event {
            Event::Sent(bytes) => {
                self.pending.link.count_request_bytes(bytes.len());
                if !self.responses.is_lost() {
                    self.requests.feed(bytes, &mut Requests(&mut self.pending));
                }
            }
            Event::Closed | Event::Failed => self.client_left = true,
        }
    }

    pub(super) fn of_server(&mut self, event: Event<'_>) {
        match event {
            Event::Sent(bytes) => {
                self.pending.link.count_response_bytes(bytes.len());
                self.responses.feed(bytes, &mut Responses(&mut self.pending));
                if self.responses.is_lost() {
                    // How these end cannot be known, and a guess would be a false figure.
                    self.pending.queue.clear();
                }
            }
            Event::Closed if self.responses.ends_at_close() => {
                self.pending.end_oldest(Ending::Complete)
            }
            Event::Closed | Event::Failed => self.end_all(),
        }
    }

    fn end_all(&mut self) {
        let ending = if self.client_left { Ending::Cancelled } else { Ending::Broken };
        while !self.pending.queue.is_empty() {
            self.pending.end_oldest(ending);
        }
    }
}

impl Drop for Onlooker<'_> {
    fn drop(&mut self) {
        self.end_all();
    }
}

impl Pending<'_> {
    fn end_oldest(&mut self, ending: Ending) {
        if let Some((exchange, _)) = self.queue.pop_front() {
            self.link.end(exchange, ending);
        }
    }
}

impl Messages for Requests<'_, '_> {
    fn head(&mut self, bytes: &[u8]) -> Parsed<Body> {
        let (mut headers, mut request) =
            ([const { MaybeUninit::uninit() }; MAX_HEADERS], httparse::Request::new(&mut []));
        let length = match request.parse_with_uninit_headers(bytes, &mut headers) {
            Ok(Status::Complete(length)) if self.0.queue.len() < MAX_PIPELINED => length,
            Ok(Status::Partial) => return Parsed::Partial,
            _ => return Parsed::Invalid,
        };
        let (method, target) =
            (request.method.unwrap_or_default(), request.path.unwrap_or_default());
        let exchange = self.0.link.begin(Protocol::Http1, || {
            let host =
                values(request.headers, "host").next().and_then(|host| str::from_utf8(host).ok());
            Summary { method, authority: host.unwrap_or_default(), target }
        });
        let method = match method {
            "HEAD" => Method::Head,
            "CONNECT" => Method::Connect,
            _ => Method::Other,
        };
        self.0.queue.push_back((exchange, method));
        Parsed::Complete(
            length,
            declared_body(request.headers).map_or(Body::Sized(0), |body| match body {
                Body::UntilClose => Body::NotHttp,
                body => body,
            }),
        )
    }

    fn end(&mut self) {}
}

impl Messages for Responses<'_, '_> {
    fn head(&mut self, bytes: &[u8]) -> Parsed<Body> {
        let Some((exchange, method)) = self.0.queue.front_mut() else { return Parsed::Invalid };
        let (mut headers, mut response) =
            ([const { MaybeUninit::uninit() }; MAX_HEADERS], httparse::Response::new(&mut []));
        let mut parser = ParserConfig::default();
        let parser = parser
            .allow_obsolete_multiline_headers_in_responses(true)
            .ignore_invalid_headers_in_responses(true);
        let length =
            match parser.parse_response_with_uninit_headers(&mut response, bytes, &mut headers) {
                Ok(Status::Complete(length)) => length,
                Ok(Status::Partial) => return Parsed::Partial,
                Err(_) => return Parsed::Invalid,
            };
        let status = response.code.unwrap_or_default();
        let body = match (status, *method) {
            (101, _) | (200..300, Method::Connect) => Body::NotHttp,
            (100..200, _) => return Parsed::Complete(length, Body::Interim),
            (204 | 304, _) | (_, Method::Head) => Body::Sized(0),
            _ => declared_body(response.headers).unwrap_or(Body::UntilClose),
        };
        exchange.responded(status);
        Parsed::Complete(length, body)
    }

    fn end(&mut self) {
        self.0.end_oldest(Ending::Complete);
    }
}

/// RFC 9112, section 6.3.
fn declared_body(headers: &[Header<'_>]) -> Option<Body> {
    if let Some(codings) = values(headers, "transfer-encoding").last() {
        let last = codings.rsplit(|&byte| byte == b',').next().unwrap_or_default();
        return Some(if last.trim_ascii().eq_ignore_ascii_case(b"chunked") {
            Body::Chunked
        } else {
            Body::UntilClose
        });
    }
    let mut lengths = values(headers, "content-length")
        .map(|value| str::from_utf8(value).ok()?.trim().parse().ok());
    let first = lengths.next()?;
    Some(first.filter(|_| lengths.all(|other| other == first)).map_or(Body::NotHttp, Body::Sized))
}

fn values<'a>(headers: &[Header<'a>], name: &str) -> impl Iterator<Item = &'a [u8]> {
    headers
        .iter()
        .filter(move |header| header.name.eq_ignore_ascii_case(name))
        .map(|header| header.value)
}
