//! The tunnel's protocol, in the [`Version`] that ALPN chose. Numbers are big-endian.
//!
//! ```text
//! frame: kind: u8, session: u8, number: u16
//!
//! 0 open     caller  then `number` bytes of fields
//! 1 reply    server  `number` is an OpenReply
//! 2 data             then `number` bytes
//! 3 end              the app has closed its write side
//! 4 close            the last frame of this session; before an end, it is a reset
//! 5 credit           the receiver has room for `number` KiB more
//! 6 starved          the sender has run out of credit
//! 7 surplus          the sender gives `number` KiB of credit back
//! 8 and up           then `number` bytes; all but these seven are for later releases
//!
//! 0x84 workers       the sender uses `session` workers, and so would like as many tunnels
//! 0x85 no reuse server before the reply: the session is to carry only its first connection
//! 0x86 reused  caller  the session now carries another HTTP/1 connection of the same app
//!
//! Only to and between gateways, where each session's data starts with a `GatewayOpen`:
//! 0x80 ping          asks for a pong
//! 0x81 pong
//! 0x82 go away       new sessions and requests should take another tunnel
//! 0x83 drain         the same, for what runs over this session
//!
//! field: tag: u8, length: u16, and then `length` bytes
//!
//! 0x01 port            u16; every open has it
//! 0x02 destination     the UID of the pod that the call is for
//! 0x81 service         NAMESPACE/NAME
//! 0x82 other address   no bytes; the call is for the pod's second address
//! ```
//!
//! A kind or a tag of 128 or more is *optional*: a receiver that does not know it skips it. Any other
//! is *critical*. An unknown critical field refuses its session, and an unknown critical frame resets
//! its session. The tunnel's other sessions go on.
//!
//! A session starts with [`FIRST_WINDOW`](super::window::FIRST_WINDOW) of credit each way. Its number
//! is free again after a close each way. A protocol error ends the tunnel, and so resets all its
//! sessions.

#[cfg(test)]
mod tests;

use std::io;

use borough_config::PodUid;
use borough_pki::tls;

const HEADER: usize = 4;
/// An open is held in memory until it is whole. A longer one is refused.
const MAX_OPEN_BYTES: usize = 4096;
const MAX_SERVICE_BYTES: usize = 255;
const FIRST_OPTIONAL: u8 = 0x80;

mod kind {
    pub(super) const OPEN: u8 = 0;
    pub(super) const REPLY: u8 = 1;
    pub(super) const DATA: u8 = 2;
    pub(super) const END: u8 = 3;
    pub(super) const CLOSE: u8 = 4;
    pub(super) const CREDIT: u8 = 5;
    pub(super) const STARVED: u8 = 6;
    pub(super) const SURPLUS: u8 = 7;
    pub(super) const PING: u8 = 0x80;
    pub(super) const PONG: u8 = 0x81;
    pub(super) const GO_AWAY: u8 = 0x82;
    pub(super) const DRAIN: u8 = 0x83;
    pub(super) const WORKERS: u8 = 0x84;
    pub(super) const NO_REUSE: u8 = 0x85;
    pub(super) const REUSED: u8 = 0x86;
}

mod tag {
    pub(super) const PORT: u8 = 0x01;
    pub(super) const DESTINATION: u8 = 0x02;
    pub(super) const SERVICE: u8 = 0x81;
    pub(super) const OTHER_ADDRESS: u8 = 0x82;
}

pub(super) type SessionId = u8;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Version {
    /// Spoken with proxies of the last release before version 3. An open is a port and then the
    /// Service's name, and a frame of an unknown kind is a protocol error.
    V2,
    V3,
}

#[derive(Debug, PartialEq)]
pub(super) enum Frame<'a> {
    /// With the pod that it is for, if it names one.
    Open(Open, Option<PodUid>),
    Reply(OpenReply),
    /// As much of a frame's data as has come.
    Data(&'a [u8]),
    End,
    Close,
    Credit(u16),
    Starved,
    Surplus(u16),
    Notice(Notice),
}

/// An optional frame, which needs no open session. Only a tunnel to a gateway acts on the first four.
#[derive(Debug, Clone, Copy, PartialEq)]
#[repr(u8)]
pub(super) enum Notice {
    Ping = kind::PING,
    Pong = kind::PONG,
    GoAway = kind::GO_AWAY,
    Drain = kind::DRAIN,
    Workers = kind::WORKERS,
    Reused = kind::REUSED,
    NoReuse = kind::NO_REUSE,
}

/// What the decoder found.
#[derive(Debug, PartialEq)]
pub(super) enum Received<'a> {
    Frame(Frame<'a>),
    /// An open that is garbled or too long, or that has an unknown critical field.
    UnsupportedOpen,
    UnknownCriticalFrame,
}

/// What a caller asks of the far proxy when it starts a session.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Open {
    /// The pod's own port, not the Service's.
    pub(crate) port: u16,
    /// Only a label for metrics. It may be empty.
    pub(crate) service: String,
    /// The app dialled in the family of the pod's second address, and the tunnel goes to its first.
    pub(crate) is_for_other_address: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum OpenReply {
    Accepted = 0,
    PortClosed = 1,
    AppRefused = 2,
    NotExported = 3,
    /// This tunnel takes no more sessions. A new one might.
    Retired = 4,
    WrongDestination = 5,
    Unsupported = 6,
}

/// Takes frames apart, however their bytes are split.
pub(super) struct Decoder {
    version: Version,
    /// A header, or an open, that is not whole yet.
    partial: Vec<u8>,
    /// How many bytes of the current frame's body are still to come.
    remaining: usize,
    /// The session whose data those are. `None` if they are to be skipped.
    recipient: Option<SessionId>,
}

impl Version {
    /// The newest first, which is the order of preference.
    const ALL: [Self; 2] = [Self::V3, Self::V2];

    pub(super) fn alpn_protocols() -> Vec<Vec<u8>> {
        Self::ALL.map(|version| version.alpn().to_vec()).into()
    }

    pub(super) fn of_alpn(name: &[u8]) -> Option<Self> {
        Self::ALL.into_iter().find(|version| version.alpn() == name)
    }

    fn alpn(self) -> &'static [u8] {
        match self {
            Self::V2 => tls::TUNNEL_V2,
            Self::V3 => tls::TUNNEL,
        }
    }
}

impl Frame<'_> {
    pub(super) fn encode(&self, version: Version, session: SessionId, out: &mut Vec<u8>) {
        let mut put = |kind: u8, number: u16, body: &[u8]| {
            let [high, low] = number.to_be_bytes();
            out.extend_from_slice(&[kind, session, high, low]);
            out.extend_from_slice(body);
        };
        match self {
            Self::Open(open, destination) => {
                let body = match version {
                    Version::V2 => [&open.port.to_be_bytes(), open.service_label()].concat(),
                    Version::V3 => encode_fields(open, destination.as_ref()),
                };
                put(kind::OPEN, body.len() as u16, &body);
            }
            Self::Reply(reply) => put(kind::REPLY, *reply as u16, &[]),
            Self::Data(data) => {
                for part in data.chunks(u16::MAX.into()) {
                    put(kind::DATA, part.len() as u16, part);
                }
            }
            Self::End => put(kind::END, 0, &[]),
            Self::Close => put(kind::CLOSE, 0, &[]),
            Self::Credit(kib) => put(kind::CREDIT, *kib, &[]),
            Self::Starved => put(kind::STARVED, 0, &[]),
            Self::Surplus(kib) => put(kind::SURPLUS, *kib, &[]),
            Self::Notice(notice) => put(*notice as u8, 0, &[]),
        }
    }
}

/// What comes before so many bytes of data.
pub(super) fn data_header(session: SessionId, length: u16) -> [u8; HEADER] {
    let [high, low] = length.to_be_bytes();
    [kind::DATA, session, high, low]
}

impl Notice {
    fn of(kind: u8) -> Option<Self> {
        let all = [
            Self::Ping,
            Self::Pong,
            Self::GoAway,
            Self::Drain,
            Self::Workers,
            Self::Reused,
            Self::NoReuse,
        ];
        all.into_iter().find(|notice| *notice as u8 == kind)
    }
}

impl Open {
    /// The open of a session to a gateway, whose target is in the session's first bytes.
    pub(super) const TO_GATEWAY: Self =
        Self { port: 0, service: String::new(), is_for_other_address: false };

    /// Two DNS labels and a slash always fit. Anything longer is left out, as no call depends on it.
    fn service_label(&self) -> &[u8] {
        if self.service.len() <= MAX_SERVICE_BYTES { self.service.as_bytes() } else { &[] }
    }
}

fn encode_fields(open: &Open, destination: Option<&PodUid>) -> Vec<u8> {
    let mut fields = Vec::with_capacity(128);
    let mut put = |tag: u8, value: &[u8]| {
        fields.push(tag);
        fields.extend_from_slice(&(value.len() as u16).to_be_bytes());
        fields.extend_from_slice(value);
    };
    put(tag::PORT, &open.port.to_be_bytes());
    if let Some(pod) = destination {
        put(tag::DESTINATION, pod.as_str().as_bytes());
    }
    put(tag::SERVICE, open.service_label());
    if open.is_for_other_address {
        put(tag::OTHER_ADDRESS, &[]);
    }
    fields
}

/// `None` if the open must be refused. That includes a critical field that comes twice, which a
/// gateway and a proxy could otherwise read differently.
fn decode_fields(mut fields: &[u8]) -> Option<Frame<'static>> {
    let mut port = None;
    let mut destination = None;
    let mut service = "";
    let mut is_for_other_address = false;
    while !fields.is_empty() {
        let (&[tag, high, low], rest) = fields.split_first_chunk()?;
        let (value, rest) = rest.split_at_checked(u16::from_be_bytes([high, low]).into())?;
        fields = rest;
        match tag {
            tag::PORT if port.is_none() => port = Some(u16::from_be_bytes(value.try_into().ok()?)),
            tag::DESTINATION if destination.is_none() => {
                destination = Some(str::from_utf8(value).ok()?.parse().ok()?);
            }
            tag::SERVICE => service = str::from_utf8(value).ok()?,
            tag::OTHER_ADDRESS => is_for_other_address = true,
            FIRST_OPTIONAL.. => {}
            _ => return None,
        }
    }
    let open = Open { port: port?, service: service.to_owned(), is_for_other_address };
    Some(Frame::Open(open, destination))
}

fn decode_open_v2(body: &[u8]) -> Option<Frame<'static>> {
    let (port, service) = body.split_first_chunk()?;
    let port = u16::from_be_bytes(*port);
    let service = str::from_utf8(service).ok()?.to_owned();
    Some(Frame::Open(Open { port, service, is_for_other_address: false }, None))
}

impl Decoder {
    pub(super) fn new(version: Version) -> Self {
        Self { version, partial: Vec::new(), remaining: 0, recipient: None }
    }

    /// `None` once all of `bytes` are taken.
    pub(super) fn next<'a>(
        &mut self,
        bytes: &mut &'a [u8],
    ) -> io::Result<Option<(SessionId, Received<'a>)>> {
        loop {
            if self.remaining > 0 {
                let body = take(bytes, self.remaining);
                self.remaining -= body.len();
                match self.recipient {
                    _ if body.is_empty() => return Ok(None),
                    Some(session) => {
                        return Ok(Some((session, Received::Frame(Frame::Data(body)))));
                    }
                    None => continue,
                }
            }
            // Most frames are data whose header has come whole, and that needs no gathering.
            match **bytes {
                [] => return Ok(None),
                [kind::DATA, session, high, low, ref rest @ ..] if self.partial.is_empty() => {
                    *bytes = rest;
                    self.expect_body(u16::from_be_bytes([high, low]).into(), Some(session));
                    continue;
                }
                _ => {}
            }
            let Some(&[kind, session, high, low]) = self.gather(HEADER, bytes) else {
                return Ok(None);
            };
            let number = u16::from_be_bytes([high, low]);
            let length = usize::from(number);
            let received = match kind {
                kind::DATA => {
                    self.expect_body(length, Some(session));
                    continue;
                }
                kind::OPEN if length <= MAX_OPEN_BYTES => {
                    let decode = match self.version {
                        Version::V2 => decode_open_v2,
                        Version::V3 => decode_fields,
                    };
                    let Some(whole) = self.gather(HEADER + length, bytes) else { return Ok(None) };
                    decode(&whole[HEADER..]).map_or(Received::UnsupportedOpen, Received::Frame)
                }
                kind::OPEN => {
                    self.expect_body(length, None);
                    Received::UnsupportedOpen
                }
                kind::REPLY => Received::Frame(Frame::Reply(OpenReply::of(number))),
                kind::END => Received::Frame(Frame::End),
                kind::CLOSE => Received::Frame(Frame::Close),
                kind::CREDIT => Received::Frame(Frame::Credit(number)),
                kind::STARVED => Received::Frame(Frame::Starved),
                kind::SURPLUS => Received::Frame(Frame::Surplus(number)),
                _ if self.version == Version::V2 => {
                    return Err(protocol_error("a frame of no known kind"));
                }
                FIRST_OPTIONAL.. => {
                    self.expect_body(length, None);
                    let Some(notice) = Notice::of(kind) else { continue };
                    Received::Frame(Frame::Notice(notice))
                }
                _ => {
                    self.expect_body(length, None);
                    Received::UnknownCriticalFrame
                }
            };
            self.partial.clear();
            return Ok(Some((session, received)));
        }
    }

    /// The body is passed on or skipped as it comes, so it takes no memory here.
    fn expect_body(&mut self, length: usize, recipient: Option<SessionId>) {
        self.remaining = length;
        self.recipient = recipient;
        self.partial.clear();
    }

    /// The frame's first `count` bytes, once they have all come.
    fn gather(&mut self, count: usize, bytes: &mut &[u8]) -> Option<&[u8]> {
        self.partial.extend_from_slice(take(bytes, count.saturating_sub(self.partial.len())));
        self.partial.get(..count)
    }
}

fn take<'a>(bytes: &mut &'a [u8], at_most: usize) -> &'a [u8] {
    bytes.split_off(..at_most.min(bytes.len())).unwrap_or_default()
}

pub(super) fn protocol_error(what: &str) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, format!("the far proxy sent {what}"))
}

/// The cause of a dial that reached the far proxy, and was turned down there.
#[derive(Debug)]
struct Refused(String);

impl std::fmt::Display for Refused {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for Refused {}

impl OpenReply {
    /// Whether the error stands for a far proxy's reply, and not for the lack of one.
    pub(crate) fn is_cause_of(error: &io::Error) -> bool {
        error.get_ref().is_some_and(|cause| cause.is::<Refused>())
    }

    pub(crate) fn to_error(self, port: u16) -> io::Error {
        let reason = match self {
            Self::PortClosed => format!("the pod's proxy does not open port {port}"),
            Self::NotExported => format!("port {port} is not exported to the caller's plane"),
            Self::Retired => "the far proxy is stopping, or does not trust this one".to_owned(),
            Self::WrongDestination => "the far proxy is not of the pod that was called".to_owned(),
            Self::Unsupported => "the far proxy is too old to understand this call".to_owned(),
            Self::Accepted | Self::AppRefused => {
                format!("the app does not accept connections at port {port}")
            }
        };
        io::Error::new(io::ErrorKind::ConnectionRefused, Refused(reason))
    }

    /// A code that a later release adds is a refusal too.
    fn of(code: u16) -> Self {
        match code {
            0 => Self::Accepted,
            1 => Self::PortClosed,
            3 => Self::NotExported,
            4 => Self::Retired,
            5 => Self::WrongDestination,
            6 => Self::Unsupported,
            _ => Self::AppRefused,
        }
    }
}
