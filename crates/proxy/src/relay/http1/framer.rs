//! Finds where the HTTP/1 messages of one direction begin and end.
//!
//! Bytes are looked at where they lie. Only a head or a line that spans reads is copied.

use httparse::Status;

/// The longest head, or line of a chunked body, that is followed.
pub(super) const MAX_HEAD: usize = 64 * 1024;

pub(super) trait Messages {
    /// Called with more bytes each time, until the head is whole.
    fn head(&mut self, bytes: &[u8]) -> Parsed<Body>;
    fn end(&mut self);
}

pub(super) enum Parsed<T> {
    /// With the number of bytes that it took.
    Complete(usize, T),
    Partial,
    Invalid,
}

/// What follows a head.
#[derive(Debug, Clone, Copy)]
pub(super) enum Body {
    Sized(u64),
    Chunked,
    UntilClose,
    /// Another head of the same message.
    Interim,
    /// Another protocol, or a length that cannot be told.
    NotHttp,
}

#[derive(Default)]
pub(super) struct Framer {
    state: State,
    unfinished: Vec<u8>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq)]
enum State {
    #[default]
    Head,
    Sized(u64),
    ChunkSize,
    /// With the line end after it.
    Chunk(u64),
    Trailers,
    UntilClose,
    Lost,
}

impl Framer {
    pub(super) fn lost() -> Self {
        Self { state: State::Lost, unfinished: Vec::new() }
    }

    pub(super) fn is_lost(&self) -> bool {
        self.state == State::Lost
    }

    pub(super) fn ends_at_close(&self) -> bool {
        self.state == State::UntilClose
    }

    pub(super) fn feed(&mut self, mut bytes: &[u8], messages: &mut impl Messages) {
        while !bytes.is_empty() {
            let (next, message_ended) = match self.state {
                State::UntilClose | State::Lost => return,
                State::Head => match self.take(&mut bytes, |bytes| messages.head(bytes)) {
                    None => return,
                    Some(Body::Sized(0)) => (State::Head, true),
                    Some(Body::Sized(length)) => (State::Sized(length), false),
                    Some(Body::Chunked) => (State::ChunkSize, false),
                    Some(Body::UntilClose) => (State::UntilClose, false),
                    Some(Body::Interim) => (State::Head, false),
                    Some(Body::NotHttp) => (State::Lost, true),
                },
                State::Sized(left) => match skip(&mut bytes, left) {
                    0 => (State::Head, true),
                    left => (State::Sized(left), false),
                },
                State::ChunkSize => match self.take(&mut bytes, chunk_size) {
                    None => return,
                    Some(0) => (State::Trailers, false),
                    Some(size) => (State::Chunk(size.saturating_add(2)), false),
                },
                State::Chunk(left) => match skip(&mut bytes, left) {
                    0 => (State::ChunkSize, false),
                    left => (State::Chunk(left), false),
                },
                State::Trailers => match self.take(&mut bytes, line_is_blank) {
                    None => return,
                    Some(true) => (State::Head, true),
                    Some(false) => (State::Trailers, false),
                },
            };
            self.state = next;
            if message_ended {
                messages.end();
            }
        }
    }

    /// Parses one item from what was left unfinished and `bytes`. `None` when it needs more, or is
    /// lost.
    fn take<T>(&mut self, bytes: &mut &[u8], parse: impl FnOnce(&[u8]) -> Parsed<T>) -> Option<T> {
        let earlier = self.unfinished.len();
        let more = &bytes[..bytes.len().min(MAX_HEAD - earlier)];
        if earlier > 0 {
            self.unfinished.extend_from_slice(more);
        }
        match parse(if earlier > 0 { &self.unfinished } else { more }) {
            Parsed::Complete(length, item) => {
                *bytes = &bytes[length.saturating_sub(earlier)..];
                self.unfinished = Vec::new();
                return Some(item);
            }
            Parsed::Partial if earlier + more.len() < MAX_HEAD => {
                if earlier == 0 {
                    self.unfinished = more.to_vec();
                }
            }
            Parsed::Partial | Parsed::Invalid => *self = Self::lost(),
        }
        None
    }
}

/// Returns how many are still to skip.
fn skip(bytes: &mut &[u8], count: u64) -> u64 {
    let skipped = bytes.len().min(usize::try_from(count).unwrap_or(usize::MAX));
    *bytes = &bytes[skipped..];
    count - skipped as u64
}

fn chunk_size(bytes: &[u8]) -> Parsed<u64> {
    match httparse::parse_chunk_size(bytes) {
        Ok(Status::Complete((length, size))) => Parsed::Complete(length, size),
        Ok(Status::Partial) => Parsed::Partial,
        Err(_) => Parsed::Invalid,
    }
}

fn line_is_blank(bytes: &[u8]) -> Parsed<bool> {
    match bytes.iter().position(|&byte| byte == b'\n') {
        Some(end) => Parsed::Complete(end + 1, matches!(bytes[..end], [] | [b'\r'])),
        None => Parsed::Partial,
    }
}
