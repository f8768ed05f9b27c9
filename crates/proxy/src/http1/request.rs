//! Reads the head of an HTTP/1 request.

use std::{borrow::Cow, mem::MaybeUninit, ops::Range};

use borough_api::{
    routes::{self, Request},
    v1::{HeaderChanges, Protocol},
};
use borough_config::policy::Traffic;
use httparse::{Header, Status};

use super::{
    body::Body,
    client_id, edit,
    head::{MAX_HEAD, MAX_HEADERS, Parsed, closes_connection, elements, relevant, values},
};
use crate::{
    client_id::is_set_by,
    metrics::RequestSummary,
    pipeline::{self, LocalReply, RequestHead},
};

/// These schemes authenticate the connection, and not the request.
const CONNECTION_SCHEMES: [&[u8]; 4] = [b"NTLM", b"Negotiate", b"Nego2", b"Kerberos"];
const VERSIONS: [&[u8]; 2] = [b" HTTP/1.1", b" HTTP/1.0"];

pub(super) struct Head {
    /// What goes to the server.
    bytes: Vec<u8>,
    is_edited: bool,
    /// Set while [`client_id::clean`] has yet to be applied.
    needs_cleaning: bool,
    /// How many bytes the client sent for it.
    pub(super) received_length: usize,
    /// The method, and then the target.
    words: String,
    method_length: usize,
    /// Where the target is in `bytes`.
    target: Range<usize>,
    pub(super) body: Body,
    upgrade: Upgrade,
    /// Whether the client's connection has to stay with the upstream that takes this request.
    pub(super) pins_connection: bool,
    /// Whether it may be sent again though a server may have seen it (RFC 9110, 9.2.2), and leaves
    /// nothing behind on its connection.
    pub(super) is_repeatable: bool,
    /// Whether its connection would stay open if it had no `Connection`, which says only `close`.
    pub(super) says_only_close: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Upgrade {
    None,
    WebSocket,
    /// `h2c` as RFC 7540 has it, whose client goes on with HTTP/1.1 if the server does.
    Http2Offer,
    /// `h2c` with no `HTTP2-Settings`. Docker's client sends that, and fails without the upgrade.
    Http2,
    Other,
}

/// The methods that change how a response is framed.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Method {
    Head,
    Connect,
    Other,
}

pub(super) fn parse(bytes: &[u8]) -> Parsed<Head> {
    let bytes = &bytes[..bytes.len().min(MAX_HEAD)];
    let mut parsed = match parse_strictly(bytes) {
        Parsed::Refused(LocalReply::MalformedRequest) => {
            parse_leniently(bytes).unwrap_or(Parsed::Refused(LocalReply::MalformedRequest))
        }
        parsed => parsed,
    };
    if let Parsed::Whole(head) = &mut parsed {
        head.keep_identity_in_sight();
    }
    match parsed {
        Parsed::Partial { is_http: true } if bytes.len() == MAX_HEAD => {
            Parsed::Refused(LocalReply::HeadTooLarge)
        }
        Parsed::Partial { is_http: false } if bytes.len() == MAX_HEAD => Parsed::NotHttp,
        parsed => parsed,
    }
}

/// `None` while more bytes are needed to tell.
pub(crate) fn starts_with_request_line(bytes: &[u8]) -> Option<bool> {
    match parse(bytes) {
        Parsed::Partial { is_http: false } => None,
        Parsed::NotHttp => Some(false),
        Parsed::Partial { is_http: true } | Parsed::Whole(_) | Parsed::Refused(_) => Some(true),
    }
}

/// Whether the first line names some version of HTTP, which a lenient server would take for its own.
pub(super) fn names_a_version(bytes: &[u8]) -> bool {
    edit::split_first_line(bytes).0.windows(5).any(|window| window.eq_ignore_ascii_case(b"HTTP/"))
}

fn parse_strictly(bytes: &[u8]) -> Parsed<Head> {
    let mut headers = [const { MaybeUninit::uninit() }; MAX_HEADERS];
    let mut request = httparse::Request::new(&mut []);
    let outcome = request.parse_with_uninit_headers(bytes, &mut headers);
    let is_http = request.version.is_some();
    let length = match outcome {
        Ok(Status::Complete(length)) => length,
        Ok(Status::Partial) => return Parsed::Partial { is_http },
        Err(httparse::Error::TooManyHeaders) => return Parsed::Refused(LocalReply::HeadTooLarge),
        Err(_) if is_http => return Parsed::Refused(LocalReply::MalformedRequest),
        Err(_) if request.method.is_some() => return judge_by_line_end(bytes),
        Err(_) => return Parsed::NotHttp,
    };
    let needs_cleaning = client_id::needs_cleaning(&bytes[..length], request.headers);
    let headers = relevant(request.headers);
    let is_http10 = request.version == Some(0);
    let Ok(body) = Body::of_request(headers, is_http10) else {
        return Parsed::Refused(LocalReply::MalformedRequest);
    };
    let method = request.method.unwrap_or_default();
    let target = request.path.unwrap_or_default();
    let target_start = target.as_ptr().addr() - bytes.as_ptr().addr();
    let mut words = String::with_capacity(method.len() + target.len());
    words.push_str(method);
    words.push_str(target);
    let upgrade = upgrade(method, headers);
    let closes = closes_connection(headers, is_http10);
    let authenticates = authenticates_connection(headers);
    Parsed::Whole(Head {
        bytes: bytes[..length].to_vec(),
        is_edited: false,
        needs_cleaning,
        received_length: length,
        words,
        method_length: method.len(),
        target: target_start..target_start + target.len(),
        body,
        upgrade,
        pins_connection: closes || authenticates,
        is_repeatable: matches!(method, "GET" | "HEAD" | "OPTIONS")
            && body == Body::Ended
            && upgrade == Upgrade::None
            && !authenticates,
        says_only_close: closes && !is_http10 && elements(headers, "connection").count() == 1,
    })
}

/// Some servers take a first line that httparse does not. If it ends as one of HTTP, it must not be
/// carried as another protocol, with no check of its framing.
fn judge_by_line_end(bytes: &[u8]) -> Parsed<Head> {
    let (first_line, _) = edit::split_first_line(bytes);
    if !first_line.ends_with(b"\n") {
        return Parsed::Partial { is_http: false };
    }
    let line = first_line.trim_ascii_end();
    if line.ends_with(b"HTTP/1.1") || line.ends_with(b"HTTP/1.0") {
        return Parsed::Refused(LocalReply::MalformedRequest);
    }
    Parsed::NotHttp
}

/// Takes what real clients send and httparse refuses: folded headers, and a target that has spaces or
/// is not UTF-8. The headers go on unfolded, and the target as it came.
fn parse_leniently(bytes: &[u8]) -> Option<Parsed<Head>> {
    let (unfolded, received_length) = edit::unfold(bytes)?;
    let target = find_target(&unfolded)?;
    let mut masked = unfolded.clone();
    masked[target.clone()].fill(b'/');
    let mut head = match parse_strictly(&masked) {
        Parsed::Whole(head) => head,
        other => return Some(other),
    };
    let target = &unfolded[target];
    // A server that ends the target at its first space reads another version, with other framing.
    if target.contains(&b' ') && head.body != Body::Ended {
        return None;
    }
    head.note_target(target);
    let is_edited = unfolded != bytes[..received_length];
    Some(Parsed::Whole(Head { bytes: unfolded, is_edited, received_length, ..head }))
}

/// Where the target is in the first line. `None` if it has something that a server could take for the version.
fn find_target(head: &[u8]) -> Option<Range<usize>> {
    let line = edit::split_first_line(head).0.trim_ascii_end();
    let line = VERSIONS.iter().find_map(|version| line.strip_suffix(*version))?;
    let start = line.iter().position(|&byte| byte == b' ')? + 1;
    let target = &line[start..];
    let is_clear = !target.is_empty()
        && target.trim_ascii() == target
        && !target.iter().any(u8::is_ascii_control)
        && !target.windows(6).any(|window| window.eq_ignore_ascii_case(b" HTTP/"));
    is_clear.then_some(start..line.len())
}

fn upgrade(method: &str, headers: &[Header<'_>]) -> Upgrade {
    let mut protocols = values(headers, "upgrade").peekable();
    if protocols.peek().is_none() {
        Upgrade::None
    } else if elements(headers, "upgrade").any(|protocol| protocol.eq_ignore_ascii_case(b"h2c")) {
        let has_settings = values(headers, "http2-settings").next().is_some();
        if has_settings { Upgrade::Http2Offer } else { Upgrade::Http2 }
    } else if !protocols.all(|protocol| protocol.eq_ignore_ascii_case(b"websocket")) {
        Upgrade::Other
    } else if method == "GET" {
        Upgrade::WebSocket
    } else {
        Upgrade::None
    }
}

fn authenticates_connection(headers: &[Header<'_>]) -> bool {
    let credentials =
        values(headers, "authorization").chain(values(headers, "proxy-authorization"));
    let mut schemes = credentials.filter_map(|value| value.split(u8::is_ascii_whitespace).next());
    schemes.any(|scheme| CONNECTION_SCHEMES.iter().any(|known| scheme.eq_ignore_ascii_case(known)))
}

impl Head {
    pub(super) fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    pub(super) fn is_edited(&self) -> bool {
        self.is_edited
    }

    pub(super) fn method_kind(&self) -> Method {
        match self.method() {
            "HEAD" => Method::Head,
            "CONNECT" => Method::Connect,
            _ => Method::Other,
        }
    }

    pub(super) fn websocket_target(&self) -> Option<&str> {
        (self.upgrade == Upgrade::WebSocket).then(|| self.target_text())
    }

    pub(super) fn asks_for_http2(&self) -> bool {
        self.upgrade == Upgrade::Http2
    }

    /// Removes what the client says of its identity, and the means to say it unseen.
    fn keep_identity_in_sight(&mut self) {
        if std::mem::take(&mut self.needs_cleaning) {
            self.set_bytes(client_id::clean(&self.bytes));
        }
        // After the upgrade no later request would get an identity. Java's client always offers it.
        if self.upgrade == Upgrade::Http2Offer {
            self.remove_header("upgrade");
        }
    }

    fn target_text(&self) -> &str {
        &self.words[self.method_length..]
    }

    fn note_target(&mut self, target: &[u8]) {
        self.words.truncate(self.method_length);
        pipeline::append_target(&mut self.words, target);
    }

    fn set_bytes(&mut self, bytes: Vec<u8>) {
        self.bytes = bytes;
        self.is_edited = true;
    }
}

impl Request for Head {
    fn method(&self) -> &str {
        &self.words[..self.method_length]
    }

    fn target(&self) -> &[u8] {
        &self.bytes[self.target.clone()]
    }

    fn header(&self, name: &str) -> Option<Cow<'_, [u8]>> {
        routes::join_values(name, edit::values(&self.bytes, name))
    }
}

impl RequestHead for Head {
    fn protocol(&self) -> Protocol {
        Protocol::Http1
    }

    fn traffic(&self) -> Traffic<'_> {
        Traffic::Request { method: self.method(), target: self.target_text() }
    }

    fn summary(&self) -> RequestSummary<'_> {
        let host = edit::find(&self.bytes, "host").unwrap_or_default();
        RequestSummary {
            method: self.method(),
            authority: str::from_utf8(host).unwrap_or_default(),
            target: self.target_text(),
        }
    }

    fn asks_for_opaque_upgrade(&self) -> bool {
        matches!(self.upgrade, Upgrade::Http2 | Upgrade::Other)
    }

    fn may_upgrade(&self) -> bool {
        self.upgrade != Upgrade::None || self.method_kind() == Method::Connect
    }

    fn change_headers(&mut self, changes: &HeaderChanges) {
        self.set_bytes(edit::change(&self.bytes, changes));
        if is_set_by(changes) {
            self.set_bytes(client_id::clean(&self.bytes));
        }
    }

    fn set_target(&mut self, target: &[u8]) {
        let Range { start, end } = self.target;
        self.set_bytes([&self.bytes[..start], target, &self.bytes[end..]].concat());
        self.target = start..start + target.len();
        self.note_target(target);
    }

    fn set_host(&mut self, host: &str) {
        self.set_bytes(edit::replace(
            &self.bytes,
            &["host"],
            format!("Host: {host}\r\n").as_bytes(),
        ));
    }

    fn remove_all_headers(&mut self) {
        self.set_bytes([edit::split_first_line(&self.bytes).0, b"\r\n"].concat());
    }

    fn remove_header(&mut self, name: &str) {
        self.set_bytes(edit::replace(&self.bytes, &[name], b""));
        if name == "upgrade" {
            self.upgrade = Upgrade::None;
        }
    }
}
