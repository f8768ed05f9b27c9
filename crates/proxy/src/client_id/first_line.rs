//! Tells whether the most lenient server could take the start of a stream for an HTTP/1 request.
//!
//! A server that cannot read the first line ends the connection, so nothing after such a line is a head.

use borough_config::http_syntax::is_token_byte;

use super::is_blank;

/// A line that is still undecided after so many bytes counts as a request's.
const MAX_LENGTH: usize = 64 * 1024;

pub(super) enum Verdict {
    Request,
    /// Waitress takes any method and any target with no version. But SMTP begins with such a line too.
    RequestIfHeaderFollows,
    Other,
}

#[derive(Default)]
pub(super) struct FirstLine {
    /// From the start of the first word.
    length: usize,
    /// The last eight bytes, with the latest in the lowest bits.
    recent: u64,
    words: usize,
    /// How many words have followed a space, which is the one separator that all servers know.
    words_after_spaces: usize,
    is_in_word: bool,
    is_connect: bool,
    /// There has been a slash after the target.
    has_protocol_name: bool,
    /// The first word is no token. Python's servers take any word for a method, in a line of three.
    has_odd_method: bool,
}

impl FirstLine {
    /// Once that is clear, returns whether it could be a request, and the bytes from the deciding one on.
    pub(super) fn read<'a>(&mut self, bytes: &'a [u8]) -> Option<(Verdict, &'a [u8])> {
        // Netty skips all control characters before a request, and not only empty lines.
        let is_padding = |byte: &&u8| matches!(**byte, 0..=b' ' | 0x7f..=0xa0);
        let padding =
            if self.length == 0 { bytes.iter().take_while(is_padding).count() } else { 0 };
        (padding..bytes.len()).find_map(|index| Some((self.step(bytes[index])?, &bytes[index..])))
    }

    /// Whether it has begun as a binary protocol does.
    pub(super) fn is_binary(&self) -> bool {
        self.has_odd_method
    }

    fn step(&mut self, byte: u8) -> Option<Verdict> {
        let was_in_word = std::mem::replace(&mut self.is_in_word, !is_blank(byte));
        let begins_word = self.is_in_word && !was_in_word;
        if self.words == 1 && was_in_word && !self.is_in_word {
            match self.recent.to_be_bytes().rchunks(self.length).next() {
                // Servers read headers after a `GET` with any target and no version. The other two begin
                // the two versions of the PROXY protocol, which a request may follow.
                Some(b"GET" | b"PROXY" | b"QUIT") => return Some(Verdict::Request),
                method => self.is_connect = method == Some(b"CONNECT"),
            }
        }
        self.words_after_spaces += usize::from(self.ends_with(b" ") && byte != b' ');
        self.length += 1;
        self.recent = self.recent << 8 | u64::from(byte);
        self.words += usize::from(begins_word);
        self.has_odd_method |= self.words == 1 && self.is_in_word && !is_token_byte(byte);
        self.has_protocol_name |= self.words >= 3 && byte == b'/';

        if byte == b'\n' && !self.has_odd_method && self.words_after_spaces > 0 {
            return Some(Verdict::RequestIfHeaderFollows);
        }
        if byte == b'\n' || (self.has_odd_method && self.words_after_spaces >= 3) {
            return Some(Verdict::Other);
        }
        let has_target = self.words == 2 && !self.has_odd_method && self.shows_target(begins_word);
        (has_target || self.shows_version() || self.length > MAX_LENGTH).then_some(Verdict::Request)
    }

    /// Node reads headers after any method and its target, with no version. NATS's `CONNECT` has JSON there.
    fn shows_target(&self, begins_word: bool) -> bool {
        let begins_path = self.ends_with(b"/") || self.ends_with(b"*");
        let begins_host = self.is_connect && !self.ends_with(b"{");
        (begins_word && (begins_path || begins_host)) || self.ends_with(b"://")
    }

    /// Older versions of Netty take any protocol's name before the number.
    fn shows_version(&self) -> bool {
        let has_number = matches!(self.recent.to_be_bytes(), [.., b'0'..=b'9', b'.', b'0'..=b'9']);
        self.ends_with(b"HTTP/") || (self.has_protocol_name && has_number)
    }

    fn ends_with(&self, text: &[u8]) -> bool {
        let recent = self.recent.to_be_bytes();
        recent[recent.len() - text.len()..].eq_ignore_ascii_case(text)
    }
}
