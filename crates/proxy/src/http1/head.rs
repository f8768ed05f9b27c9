//! What the heads of HTTP/1 requests and responses have in common.

use httparse::Header;

use crate::{io::Pipe, pipeline::LocalReply};

/// The longest head, or line of a chunked body.
pub(crate) const MAX_HEAD: usize = 64 * 1024;
pub(super) const MAX_HEADERS: usize = 256;
pub(super) const CONTENT_LENGTH: &str = "content-length";
pub(super) const TRANSFER_ENCODING: &str = "transfer-encoding";

pub(super) enum Parsed<T> {
    Whole(T),
    /// More bytes are needed. `is_http` is whether those so far have a whole first line of HTTP.
    Partial {
        is_http: bool,
    },
    /// The first line is not one of HTTP.
    NotHttp,
    Refused(LocalReply),
}

/// Moves the headers that the proxy reads to the front, and returns them in their order. Each later
/// search then passes over a few, and not over all.
pub(super) fn relevant<'a, 'b>(headers: &'b mut [Header<'a>]) -> &'b [Header<'a>] {
    let mut count = 0;
    for place in 0..headers.len() {
        if is_relevant(headers[place].name) {
            headers[count] = headers[place];
            count += 1;
        }
    }
    &headers[..count]
}

fn is_relevant(name: &str) -> bool {
    let of_that_length = match name.len() {
        7 => "upgrade",
        8 => "location",
        10 => "connection",
        12 => "proxy-status",
        13 => "authorization",
        14 if name.starts_with(['h', 'H']) => "http2-settings",
        14 => CONTENT_LENGTH,
        17 => TRANSFER_ENCODING,
        19 => "proxy-authorization",
        _ => return false,
    };
    name.eq_ignore_ascii_case(of_that_length)
}

/// `headers` are the [`relevant`] ones.
#[inline]
pub(super) fn values<'a>(headers: &[Header<'a>], name: &str) -> impl Iterator<Item = &'a [u8]> {
    debug_assert!(is_relevant(name) && headers.iter().all(|header| is_relevant(header.name)));
    let named = headers.iter().filter(move |header| header.name.eq_ignore_ascii_case(name));
    named.map(|header| header.value)
}

/// The elements of a header whose values are lists.
pub(super) fn elements<'a>(headers: &[Header<'a>], name: &str) -> impl Iterator<Item = &'a [u8]> {
    values(headers, name).flat_map(|list| list.split(|&byte| byte == b',')).map(<[u8]>::trim_ascii)
}

/// Whether the sender will close the connection after this exchange (RFC 9112, 9.3).
pub(super) fn closes_connection(headers: &[Header<'_>], is_http10: bool) -> bool {
    let mut stays_open = !is_http10;
    for option in elements(headers, "connection") {
        if option.eq_ignore_ascii_case(b"close") {
            return true;
        }
        stays_open = stays_open || option.eq_ignore_ascii_case(b"keep-alive");
    }
    !stays_open
}

/// Some programs follow a body with a line end that they do not count. It belongs to no message.
#[inline]
pub(super) fn discard_padding(pipe: &mut Pipe) {
    if pipe.held().iter().all(u8::is_ascii_whitespace) {
        pipe.discard_held();
    }
}
