//! Takes what a client says of its own identity out of an HTTP/1 request.

use borough_config::client_id::{HEADER, is_header};
use httparse::Header;

use super::edit;

const CONNECTION: &[u8] = b"connection";

/// Whether [`clean`] has anything to do to a whole `head`, into which `headers` point.
pub(super) fn needs_cleaning(head: &[u8], headers: &[Header<'_>]) -> bool {
    let is_suspect = |header: &Header<'_>| {
        let name = header.name.as_bytes();
        let start = name.as_ptr().addr() - head.as_ptr().addr();
        head.get(start.wrapping_sub(2)) != Some(&b'\r')
            || is_header(name)
            || (header.value.len() >= HEADER.len()
                && name.eq_ignore_ascii_case(CONNECTION)
                && mentions_header(header.value))
    };
    !head.ends_with(b"\r\n\r\n") || headers.iter().any(is_suspect)
}

/// A copy of a whole head with no folded lines, without the header and with CRLF after each line.
///
/// A server that ends lines only at CRLF would otherwise read on into the body, and find the header there.
/// The header also goes from `Connection`, where it would have a next hop drop the proxy's own.
pub(super) fn clean(head: &[u8]) -> Vec<u8> {
    let (first_line, headers) = edit::split_first_line(head);
    let mut cleaned = [without_end(first_line), b"\r\n"].concat();
    for line in edit::lines(headers).map(without_end).filter(|line| !is_line_of_header(line)) {
        match split_at_colon(line) {
            Some((name, list)) if name.eq_ignore_ascii_case(CONNECTION) => {
                let options = list.split(|byte| *byte == b',');
                let kept = Vec::from_iter(options.filter(|option| !mentions_header(option)));
                if kept.is_empty() {
                    continue;
                }
                cleaned.extend([name, b":", &kept.join(&b',')].concat());
            }
            _ => cleaned.extend(line),
        }
        cleaned.extend(b"\r\n");
    }
    cleaned
}

/// A trailer's line is not parsed, so it may have white space around its name.
pub(super) fn is_line_of_header(line: &[u8]) -> bool {
    split_at_colon(line).is_some_and(|(name, _)| {
        let start = name.iter().position(u8::is_ascii_graphic).unwrap_or(0);
        let end = name.iter().rposition(u8::is_ascii_graphic).map_or(0, |last| last + 1);
        is_header(&name[start..end])
    })
}

pub(super) fn mentions_header(text: &[u8]) -> bool {
    text.windows(HEADER.len()).any(is_header)
}

fn split_at_colon(line: &[u8]) -> Option<(&[u8], &[u8])> {
    let colon = line.iter().position(|byte| *byte == b':')?;
    Some((&line[..colon], &line[colon + 1..]))
}

fn without_end(line: &[u8]) -> &[u8] {
    line.strip_suffix(b"\r\n").or_else(|| line.strip_suffix(b"\n")).unwrap_or(line)
}
