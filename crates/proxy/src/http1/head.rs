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

pub(super) fn values<'a>(headers: &[Header<'a>], name: &str) -> impl Iterator<Item = &'a [u8]> {
    headers
        .iter()
        .filter(move |header| header.name.eq_ignore_ascii_case(name))
        .map(|header| header.value)
}

/// The elements of a header whose values are lists.
pub(super) fn elements<'a>(headers: &[Header<'a>], name: &str) -> impl Iterator<Item = &'a [u8]> {
    values(headers, name).flat_map(|list| list.split(|&byte| byte == b',')).map(<[u8]>::trim_ascii)
}

/// Whether the sender will close the connection after this exchange (RFC 9112, 9.3).
pub(super) fn closes_connection(headers: &[Header<'_>], is_http10: bool) -> bool {
    let has_option = |option: &[u8]| {
        elements(headers, "connection").any(|element| element.eq_ignore_ascii_case(option))
    };
    has_option(b"close") || (is_http10 && !has_option(b"keep-alive"))
}

/// Some programs follow a body with a line end that they do not count. It belongs to no message.
pub(super) fn discard_padding(pipe: &mut Pipe) {
    if pipe.held().trim_ascii_start().is_empty() {
        pipe.discard_held();
    }
}
