//! Finds where an HTTP/1 body ends, by RFC 9112 and with no leniency: what two readers could take
//! in two ways is malformed.

use httparse::{Header, Status};

use super::head::{MAX_HEAD, values};

/// What is left of a body.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub(super) enum Body {
    #[default]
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
    /// `None` if the headers do not say.
    pub(super) fn declared(
        headers: &[Header<'_>],
        is_http10: bool,
    ) -> Result<Option<Self>, Malformed> {
        let mut lengths = values(headers, "content-length").map(|value| {
            str::from_utf8(value)
                .ok()
                .filter(|digits| !digits.starts_with('+'))?
                .parse::<u64>()
                .ok()
        });
        let codings =
            values(headers, "transfer-encoding").flat_map(|list| list.split(|&byte| byte == b','));
        let mut codings =
            codings.map(|coding| coding.trim_ascii().eq_ignore_ascii_case(b"chunked")).peekable();
        match (lengths.next(), codings.peek()) {
            (None, None) => Ok(None),
            (Some(Some(length)), None) if lengths.all(|other| other == Some(length)) => {
                Ok(Some(Self::sized(length, Self::Sized, Self::Ended)))
            }
            (None, Some(_)) if !is_http10 => {
                match (codings.any(|is_chunked| is_chunked), codings.next()) {
                    (true, None) => Ok(Some(Self::ChunkSize)),
                    (true, Some(_)) => Err(Malformed),
                    (false, _) => Ok(Some(Self::UntilClose)),
                }
            }
            _ => Err(Malformed),
        }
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

/// With its CRLF, and with no other CR or LF.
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
