//! Changes an HTTP/1 head line by line. Every line that is not changed keeps its bytes.

use borough_api::v1::HeaderChanges;

use super::head::{CONTENT_LENGTH, TRANSFER_ENCODING};

/// The value of the first header of this name, in a head that has no folded lines.
pub(super) fn find<'a>(head: &'a [u8], name: &str) -> Option<&'a [u8]> {
    values(head, name).next()
}

pub(super) fn values<'a>(head: &'a [u8], name: &str) -> impl Iterator<Item = &'a [u8]> {
    let (_, headers) = split_first_line(head);
    let named = lines(headers).filter(move |line| is_named(line, name));
    named.filter_map(|line| line.splitn(2, |&byte| byte == b':').nth(1)).map(<[u8]>::trim_ascii)
}

/// A copy of a whole head with a route's changes. The route table has checked the names and values.
pub(super) fn change(head: &[u8], changes: &HeaderChanges) -> Vec<u8> {
    let replaced = changes.set.iter().map(|header| &header.name);
    let names = Vec::from_iter(replaced.chain(&changes.remove).map(String::as_str));
    let mut added = Vec::new();
    for header in changes.set.iter().chain(&changes.add) {
        for part in [&header.name, ": ", &header.value, "\r\n"] {
            added.extend(part.as_bytes());
        }
    }
    replace(head, &names, &added)
}

/// A copy of a whole head which says that its connection closes. Other options of `Connection` stay.
pub(super) fn announce_close(head: &[u8]) -> Vec<u8> {
    let mut line = b"Connection: close".to_vec();
    let options = values(head, "connection").flat_map(|list| list.split(|&byte| byte == b','));
    for option in options.map(<[u8]>::trim_ascii) {
        let replaced = [&b""[..], b"close", b"keep-alive"];
        if !replaced.iter().any(|replaced| option.eq_ignore_ascii_case(replaced)) {
            line.extend(b", ");
            line.extend(option);
        }
    }
    line.extend(b"\r\n");
    replace(head, &["connection", "keep-alive"], &line)
}

/// A copy of a whole head without the headers of these names, and with `added` as its last lines.
pub(super) fn replace(head: &[u8], names: &[&str], added: &[u8]) -> Vec<u8> {
    let (first_line, headers) = split_first_line(head);
    let mut edited = Vec::with_capacity(head.len() + added.len());
    edited.extend(first_line);
    let mut is_removed = false;
    for line in lines(headers) {
        if is_blank(line) {
            edited.extend(added);
            edited.extend(line);
            break;
        }
        if !is_continuation(line) {
            is_removed = names.iter().any(|name| is_named(line, name));
        }
        if !is_removed {
            edited.extend(line);
        }
    }
    edited
}

/// Joins each folded line to the one before it (RFC 9112, 5.2), up to the end of the head or of `bytes`.
/// Returns the result, and how many of `bytes` it stands for.
///
/// `None` if a reader that knows no folding could take the head to frame its body differently.
pub(super) fn unfold(bytes: &[u8]) -> Option<(Vec<u8>, usize)> {
    let is_framing =
        |line| [CONTENT_LENGTH, TRANSFER_ENCODING].iter().any(|name| is_named(line, name));
    let (first_line, headers) = split_first_line(bytes);
    let mut unfolded = first_line.to_vec();
    let mut taken = first_line.len();
    let mut may_be_continued = false;
    for line in lines(headers) {
        taken += line.len();
        if !is_continuation(line) {
            unfolded.extend(line);
            may_be_continued = !is_framing(line);
            if is_blank(line) {
                break;
            }
            continue;
        }
        let text = line.trim_ascii_start();
        // Some readers take a line of only spaces for the end of the head.
        let is_only_space = text.is_empty() && line.ends_with(b"\n");
        if !may_be_continued || is_only_space || is_framing(text) {
            return None;
        }
        unfolded.truncate(unfolded.trim_ascii_end().len());
        unfolded.push(b' ');
        unfolded.extend(text);
    }
    Some((unfolded, taken))
}

/// The first part ends with the start line, and has any blank lines that came before that.
pub(super) fn split_first_line(head: &[u8]) -> (&[u8], &[u8]) {
    let padding: usize = lines(head).take_while(|line| is_blank(line)).map(<[u8]>::len).sum();
    let start_line = lines(&head[padding..]).next().unwrap_or_default();
    head.split_at(padding + start_line.len())
}

pub(super) fn lines(bytes: &[u8]) -> impl Iterator<Item = &[u8]> {
    bytes.split_inclusive(|&byte| byte == b'\n')
}

fn is_blank(line: &[u8]) -> bool {
    matches!(line, b"\r\n" | b"\n")
}

fn is_continuation(line: &[u8]) -> bool {
    matches!(line, [b' ' | b'\t', ..])
}

fn is_named(line: &[u8], name: &str) -> bool {
    line.split_at_checked(name.len()).is_some_and(|(start, rest)| {
        start.eq_ignore_ascii_case(name.as_bytes()) && rest.trim_ascii_start().starts_with(b":")
    })
}
