//! Finds where an HTTP/1 body ends, by RFC 9112. What two readers could take in two ways is malformed.

use httparse::{Header, Status};

use super::head::{CONTENT_LENGTH, MAX_HEAD, TRANSFER_ENCODING, elements, values};

/// What is left of a body.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Body {
    Ended,
    Sized(u64),
    ChunkSize,
    Chunk(u64),
    ChunkEnd,
    Trailers,
    UntilClose,
}

#[derive(Debug)]
pub(super) struct Malformed;

impl Body {
    /// A request's headers must say its framing in exactly one way, since the server reads them too.
    pub(super) fn of_request(headers: &[Header<'_>], is_http10: bool) -> Result<Self, Malformed> {
        let length = content_length(values(headers, CONTENT_LENGTH))?;
        let mut codings = elements(headers, TRANSFER_ENCODING).peekable();
        if codings.peek().is_none() {
            return Ok(Self::of_length(length.unwrap_or_default()));
        }
        let ends_with_only_chunked = codings.any(is_chunked) && codings.next().is_none();
        if ends_with_only_chunked && length.is_none() && !is_http10 {
            return Ok(Self::ChunkSize);
        }
        Err(Malformed)
    }

    pub(super) fn of_length(length: u64) -> Self {
        Self::sized(length, Self::Sized, Self::Ended)
    }

    /// Takes some of `bytes`, and says how many. `None` when it needs more to tell.
    pub(super) fn advance(&mut self, bytes: &[u8]) -> Result<Option<usize>, Malformed> {
        let within = |left: u64| bytes.len().min(usize::try_from(left).unwrap_or(usize::MAX));
        let (taken, next) = match *self {
            Self::Ended | Self::UntilClose => (bytes.len(), *self),
            Self::Sized(left) => {
                (within(left), Self::sized(left - within(left) as u64, Self::Sized, Self::Ended))
            }
            Self::Chunk(left) => {
                (within(left), Self::sized(left - within(left) as u64, Self::Chunk, Self::ChunkEnd))
            }
            Self::ChunkSize | Self::ChunkEnd | Self::Trailers => {
                let Some(line) = line(bytes)? else { return Ok(None) };
                (line.len(), self.after_line(line)?)
            }
        };
        *self = next;
        Ok(Some(taken))
    }

    fn after_line(self, line: &[u8]) -> Result<Self, Malformed> {
        match (self, line) {
            (Self::ChunkEnd, b"\r\n") => Ok(Self::ChunkSize),
            (Self::Trailers, b"\r\n") => Ok(Self::Ended),
            (Self::Trailers, _) if line.contains(&b':') => Ok(Self::Trailers),
            (Self::ChunkSize, [first, ..]) if first.is_ascii_hexdigit() => {
                match httparse::parse_chunk_size(line) {
                    Ok(Status::Complete((_, size))) => {
                        Ok(Self::sized(size, Self::Chunk, Self::Trailers))
                    }
                    _ => Err(Malformed),
                }
            }
            _ => Err(Malformed),
        }
    }

    fn sized(left: u64, some: fn(u64) -> Self, none: Self) -> Self {
        if left == 0 { none } else { some(left) }
    }
}

pub(super) fn is_chunked(coding: &[u8]) -> bool {
    coding.eq_ignore_ascii_case(b"chunked")
}

/// The length that all of these values agree on. `None` if there are none.
pub(super) fn content_length<'a>(
    values: impl Iterator<Item = &'a [u8]>,
) -> Result<Option<u64>, Malformed> {
    let mut agreed = None;
    for value in values {
        let digits = str::from_utf8(value).ok().filter(|digits| !digits.starts_with('+'));
        let length = digits.and_then(|digits| digits.parse().ok()).ok_or(Malformed)?;
        if *agreed.get_or_insert(length) != length {
            return Err(Malformed);
        }
    }
    Ok(agreed)
}

/// The first line with its CRLF, once that has come. It may have no other CR or LF.
fn line(bytes: &[u8]) -> Result<Option<&[u8]>, Malformed> {
    match bytes
        .iter()
        .take(MAX_HEAD)
        .position(|byte| b"\r\n".contains(byte))
        .map(|end| (end, &bytes[end..]))
    {
        Some((end, [b'\r', b'\n', ..])) => Ok(Some(&bytes[..end + 2])),
        Some((_, b"\r")) => Ok(None),
        None if bytes.len() < MAX_HEAD => Ok(None),
        _ => Err(Malformed),
    }
}
