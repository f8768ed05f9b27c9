//! Frames as they are on the wire (RFC 9113, 4 and 6).

mod reader;
pub(crate) mod write;

pub(crate) use self::reader::Reader;
use crate::error::{ConnectionError, Reason};

/// What a client sends first (RFC 9113, 3.4).
pub const PREFACE: &[u8] = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n";
pub(crate) const HEADER_SIZE: usize = 9;
/// Every peer takes a payload of this size. This end neither sends nor takes a larger one.
pub(crate) const MAX_PAYLOAD: usize = 16_384;
pub(crate) const MAX_STREAM_ID: StreamId = (1 << 31) - 1;

pub(crate) type StreamId = u32;

pub(crate) mod kind {
    pub(crate) const DATA: u8 = 0x0;
    pub(crate) const HEADERS: u8 = 0x1;
    pub(crate) const PRIORITY: u8 = 0x2;
    pub(crate) const RST_STREAM: u8 = 0x3;
    pub(crate) const SETTINGS: u8 = 0x4;
    pub(crate) const PUSH_PROMISE: u8 = 0x5;
    pub(crate) const PING: u8 = 0x6;
    pub(crate) const GOAWAY: u8 = 0x7;
    pub(crate) const WINDOW_UPDATE: u8 = 0x8;
    pub(crate) const CONTINUATION: u8 = 0x9;
}

pub(crate) mod flag {
    pub(crate) const END_STREAM: u8 = 0x1;
    pub(crate) const ACK: u8 = 0x1;
    pub(crate) const END_HEADERS: u8 = 0x4;
    pub(crate) const PADDED: u8 = 0x8;
    pub(crate) const PRIORITY: u8 = 0x20;
}

pub(crate) mod setting {
    pub(crate) const HEADER_TABLE_SIZE: u16 = 0x1;
    pub(crate) const ENABLE_PUSH: u16 = 0x2;
    pub(crate) const MAX_CONCURRENT_STREAMS: u16 = 0x3;
    pub(crate) const INITIAL_WINDOW_SIZE: u16 = 0x4;
    pub(crate) const MAX_FRAME_SIZE: u16 = 0x5;
    pub(crate) const MAX_HEADER_LIST_SIZE: u16 = 0x6;
    /// RFC 8441, 3.
    pub(crate) const ENABLE_CONNECT_PROTOCOL: u16 = 0x8;
}

/// A frame that is well formed. Whether it fits the state of its connection is not known yet.
pub(crate) enum Frame<'a> {
    /// `padding` is the rest of the payload, which flow control counts too.
    Data {
        id: StreamId,
        bytes: &'a [u8],
        padding: usize,
        is_last: bool,
    },
    Headers {
        id: StreamId,
        fragment: &'a [u8],
        is_last: bool,
        ends_block: bool,
    },
    Continuation {
        id: StreamId,
        fragment: &'a [u8],
        ends_block: bool,
    },
    Reset {
        id: StreamId,
        reason: Reason,
    },
    Settings(Settings<'a>),
    Ping([u8; 8]),
    Pong([u8; 8]),
    GoAway {
        last_id: StreamId,
    },
    WindowUpdate {
        id: StreamId,
        increment: u32,
    },
    /// A priority, an acknowledgement of settings, or a frame of an unknown type.
    Ignored,
}

pub(crate) struct Settings<'a>(&'a [[u8; 6]]);

impl Settings<'_> {
    /// Each identifier with its value, in the order in which they apply.
    pub(crate) fn iter(&self) -> impl ExactSizeIterator<Item = (u16, u32)> {
        self.0.iter().map(|&[high, low, value @ ..]| {
            (u16::from_be_bytes([high, low]), u32::from_be_bytes(value))
        })
    }
}

impl<'a> Frame<'a> {
    fn parse(header: &[u8; HEADER_SIZE], payload: &'a [u8]) -> Result<Self, ConnectionError> {
        let [_, _, _, kind, flags, id @ ..] = *header;
        let id = without_reserved_bit(id);
        check_stream(kind, id)?;
        let is_last = flags & flag::END_STREAM != 0;
        let is_ack = flags & flag::ACK != 0;
        let ends_block = flags & flag::END_HEADERS != 0;
        Ok(match kind {
            kind::DATA => {
                let bytes = unpadded(flags, payload)?;
                Self::Data { id, bytes, padding: payload.len() - bytes.len(), is_last }
            }
            kind::HEADERS => {
                let mut fragment = unpadded(flags, payload)?;
                if flags & flag::PRIORITY != 0 {
                    check_priority(id, fragment.split_off(..5).ok_or_else(wrong_length)?)?;
                }
                Self::Headers { id, fragment, is_last, ends_block }
            }
            kind::CONTINUATION => Self::Continuation { id, fragment: payload, ends_block },
            kind::PRIORITY => {
                check_priority(id, payload)?;
                Self::Ignored
            }
            kind::RST_STREAM => {
                Self::Reset { id, reason: Reason(u32::from_be_bytes(exactly(payload)?)) }
            }
            kind::SETTINGS => match payload.as_chunks() {
                ([], []) if is_ack => Self::Ignored,
                (settings, []) if !is_ack => Self::Settings(Settings(settings)),
                _ => return Err(wrong_length()),
            },
            kind::PUSH_PROMISE => return Err(ConnectionError::protocol("a push, which is off")),
            kind::PING if is_ack => Self::Pong(exactly(payload)?),
            kind::PING => Self::Ping(exactly(payload)?),
            kind::GOAWAY => {
                let [last_id @ .., _, _, _, _] =
                    *payload.first_chunk::<8>().ok_or_else(wrong_length)?;
                Self::GoAway { last_id: without_reserved_bit(last_id) }
            }
            kind::WINDOW_UPDATE => {
                Self::WindowUpdate { id, increment: without_reserved_bit(exactly(payload)?) }
            }
            _ => Self::Ignored,
        })
    }
}

fn check_stream(kind: u8, id: StreamId) -> Result<(), ConnectionError> {
    match (kind, id) {
        (
            kind::DATA | kind::HEADERS | kind::PRIORITY | kind::RST_STREAM | kind::CONTINUATION,
            0,
        ) => Err(ConnectionError::protocol("a stream's frame with no stream")),
        (kind::SETTINGS | kind::PING | kind::GOAWAY, 1..) => {
            Err(ConnectionError::protocol("the connection's frame on a stream"))
        }
        _ => Ok(()),
    }
}

fn check_priority(id: StreamId, priority: &[u8]) -> Result<(), ConnectionError> {
    let [dependency @ .., _weight] = exactly::<5>(priority)?;
    if without_reserved_bit(dependency) == id {
        return Err(ConnectionError::protocol("a stream that depends on itself"));
    }
    Ok(())
}

fn unpadded(flags: u8, payload: &[u8]) -> Result<&[u8], ConnectionError> {
    if flags & flag::PADDED == 0 {
        return Ok(payload);
    }
    let (padding, rest) = payload.split_first().ok_or_else(wrong_length)?;
    let length = rest.len().checked_sub((*padding).into());
    Ok(&rest[..length.ok_or(ConnectionError::protocol("more padding than payload"))?])
}

fn without_reserved_bit(bytes: [u8; 4]) -> u32 {
    u32::from_be_bytes(bytes) & MAX_STREAM_ID
}

fn exactly<const N: usize>(payload: &[u8]) -> Result<[u8; N], ConnectionError> {
    payload.try_into().or(Err(wrong_length()))
}

fn wrong_length() -> ConnectionError {
    ConnectionError::frame_size("a frame of the wrong length for its type")
}
