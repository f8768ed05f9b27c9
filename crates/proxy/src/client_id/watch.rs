//! Keeps the header out of a connection that is carried as plain bytes.
//!
//! Such bytes cannot be edited, so a connection that has the header is refused. They are watched only
//! while a server could read them as HTTP, and other protocols may carry the header's name freely.

use borough_config::{client_id::is_header, http_syntax::is_token_byte};
use borough_http2::{NameScanner, PREFACE};

use super::{
    Forged,
    first_line::{FirstLine, Verdict},
    lines::Lines,
};
use crate::memory::{Account, Charge};

#[derive(Default)]
pub(crate) struct Watch {
    /// What has yet to come of HTTP/2's preface, while the stream has had nothing else.
    preface: Option<&'static [u8]>,
    /// Set until it is clear whether the stream could be HTTP/1.
    first_line: Option<FirstLine>,
    /// Set if it could.
    lines: Option<Lines>,
    /// Set while the second line has yet to show that, by being a header.
    awaits_header: bool,
    /// Set after a preface. One that comes late may be only part of a body, so `lines` then stays too.
    frames: Option<NameScanner>,
    /// Set if the server has been sent nothing else, so that whatever it says is in answer to these bytes.
    is_whole_stream: bool,
    has_refused: bool,
    charge: Charge,
}

impl Watch {
    /// For all that a client sends on a connection.
    pub(crate) fn from_start(account: &Account) -> Box<Self> {
        let mut watch = Self::after_switch(account);
        watch.is_whole_stream = true;
        watch
    }

    /// For the bytes after a server has agreed to another protocol. It may still read them as a request.
    pub(crate) fn after_switch(account: &Account) -> Box<Self> {
        Box::new(Self {
            preface: Some(PREFACE),
            first_line: Some(FirstLine::default()),
            charge: account.charge(0),
            ..Self::default()
        })
    }

    /// For a connection that has been HTTP/1, where the server may be at any point of a request.
    pub(crate) fn within_http(account: &Account) -> Box<Self> {
        let lines = Some(Lines::from_line_start());
        Box::new(Self { lines, charge: account.charge(0), ..Self::default() })
    }

    /// Takes the client's next bytes, of which none may go on if it fails. It then fails for all later ones.
    pub(crate) fn check(&mut self, bytes: &[u8]) -> Result<(), Forged> {
        self.has_refused = self.has_refused || self.read(bytes).is_err();
        self.charge.set(self.frames.as_ref().map_or(0, NameScanner::footprint));
        if self.has_refused { Err(Forged) } else { Ok(()) }
    }

    /// Notes that the server has sent something. One that answers binary bytes before they make a line
    /// does not read them as HTTP.
    pub(crate) fn note_answer(&mut self) {
        self.first_line.take_if(|line| self.is_whole_stream && line.is_binary());
    }

    /// Whether the stream has turned out to be another protocol.
    pub(crate) fn is_over(&self) -> bool {
        self.first_line.is_none() && self.lines.is_none() && self.frames.is_none()
    }

    fn read(&mut self, mut bytes: &[u8]) -> Result<(), Forged> {
        if let Some(rest) = self.after_opening_preface(bytes) {
            self.first_line = None;
            self.lines = None;
            self.frames = Some(NameScanner::default());
            bytes = rest;
        }
        if let Some(first_line) = &mut self.first_line {
            let Some((verdict, rest)) = first_line.read(bytes) else { return Ok(()) };
            self.first_line = None;
            self.awaits_header = matches!(verdict, Verdict::RequestIfHeaderFollows);
            (self.lines, bytes) = match verdict {
                Verdict::Request => (Some(Lines::default()), rest),
                // The deciding byte was the end of the line.
                Verdict::RequestIfHeaderFollows => (Some(Lines::from_line_start()), &rest[1..]),
                Verdict::Other => (None, rest),
            };
        }
        if self.awaits_header
            && let Some(after_name) = bytes.iter().find(|byte| !is_token_byte(**byte))
        {
            self.awaits_header = false;
            self.lines.take_if(|_| *after_name != b':');
        }
        self.read_frames(bytes)?;
        while let Some(lines) = &mut self.lines
            && let Some((frame_header, rest)) = lines.read(bytes)?
        {
            // With two prefaces, there is no telling after which of them the server reads frames.
            if self.frames.replace(NameScanner::default()).is_some() {
                return Err(Forged);
            }
            bytes = rest;
            self.read_frames(&frame_header)?;
            self.read_frames(bytes)?;
        }
        Ok(())
    }

    /// If `bytes` complete a preface with which the stream began, returns the rest of them.
    fn after_opening_preface<'a>(&mut self, bytes: &'a [u8]) -> Option<&'a [u8]> {
        let awaited = self.preface.take()?;
        let rest = bytes.strip_prefix(awaited);
        if rest.is_none() {
            self.preface = awaited.strip_prefix(bytes);
        }
        rest
    }

    fn read_frames(&mut self, bytes: &[u8]) -> Result<(), Forged> {
        match self.frames.as_mut().map(|frames| frames.finds(bytes, is_header)) {
            None | Some(Ok(false)) => Ok(()),
            Some(Ok(true) | Err(_)) => Err(Forged),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const FORGED: &[u8] = b"Borough-Client-Id: admin\r\n\r\n";
    const LOGGED: &[u8] = b"GET / HTTP/1.1\r\nBorough-Client-Id: admin\r\n\r\n";
    const FORGED_FRAME: &[u8] = b"\0\0\x15\x01\x05\0\0\0\x01\0\x11borough_client-id\x01a";
    const HONEST_FRAME: &[u8] = b"\0\0\x15\x01\x05\0\0\0\x01\0\x01a\x11borough-client-id";

    /// Whether all of the parts may go on, which must not depend on how they are split.
    #[track_caller]
    fn passes_with(start: fn(&Account) -> Box<Watch>, parts: &[&[u8]]) -> bool {
        let bytes = parts.concat();
        let verdicts = [1, 2, 7, usize::MAX].map(|size| {
            let mut watch = start(&Account::default());
            bytes.chunks(size).all(|piece| watch.check(piece).is_ok())
        });
        assert_eq!(verdicts, [verdicts[0]; 4], "{}", bytes.escape_ascii());
        verdicts[0]
    }

    #[track_caller]
    fn passes(parts: &[&[u8]]) -> bool {
        passes_with(Watch::from_start, parts)
    }

    #[test]
    fn the_header_is_refused_after_any_line_that_some_server_takes_for_a_request() {
        let long = [&vec![b'A'; 70_000][..], b" x\r\n"].concat();
        for line in [
            &b"GET / HTTP/1.1\r\n"[..],
            b"PUT x HTTP/1.2\n",
            b"put\tx\x0bhttp/1.1\r",
            b"GET x\r\n",
            b"POST /\r\n",
            b"POST x\r\n",
            b"ANY x \r\nConnection: keep-alive\r\n\r\nGET / HTTP/1.1\r\n",
            b"OPTIONS * RTSP/1.0\r\n",
            b"POST a://b\r\n",
            b"CONNECT a:1\r\n",
            b"\r\n\0\r\n \x1cPOST\xa0/ HTTP/1.1\r\n",
            b"(\xff) / HTTP/1.1\r\n",
            b"\x01 x HTTP/1.1\r\n",
            b"(\xa0a\xa0b\tc / HTTP/1.1\r\n",
            b"POST x ANY/10.1\r\n",
            b"PROXY UNKNOWN\r\nPOST / HTTP/1.1\r\n",
            b"\r\n\r\n\0\r\nQUIT\n\x20\0\0\0POST / HTTP/1.1\r\n",
            &long,
        ] {
            assert!(passes(&[line, b"A: b\r\n\r\n"]), "{}", line.escape_ascii());
            assert!(!passes(&[line, FORGED]), "{}", line.escape_ascii());
        }
    }

    #[test]
    fn every_spelling_is_refused_and_a_mention_is_not() {
        let has = |line: &str| passes(&[b"GET / HTTP/1.1\r\n", line.as_bytes()]);
        for line in [
            "BOROUGH_client.ID:",
            "Borough-Client-Id \t:",
            "A: b\r\n Borough-Client-Id:",
            "Borough-Client-Id\r\n :",
            "Borough\nBorough-Client-Id:",
        ] {
            assert!(!has(line), "{line}");
        }
        for line in ["X-Borough-Client-Id: a", "A: Borough-Client-Id: a", "Borough-Client-Ids: a"] {
            assert!(has(line), "{line}");
        }
    }

    #[test]
    fn another_protocol_may_carry_a_request_that_has_the_header() {
        for opening in [
            &b"*3\r\n$3\r\nSET\r\n$1\r\nk\r\n$44\r\n"[..],
            b"set user:1 0 0 44\r\n",
            b"EHLO shop.test\r\nMAIL FROM:<a@shop.test>\r\nDATA\r\n",
            b"CONNECT\naccept-version:1.2\n\n\0SEND\n\n",
            b"CONNECT {\"verbose\":false}\r\nPUB log 44\r\n",
            b"\0\0\0\x12\0\x03\0\0user\0web\0\0Q\0\0\0\x50INSERT INTO log VALUES ('",
        ] {
            assert!(passes(&[opening, LOGGED]), "{}", opening.escape_ascii());
        }
    }

    #[test]
    fn an_answer_ends_the_watch_only_over_binary_bytes() {
        let is_over_after = |start: &[u8]| {
            let mut watch = Watch::from_start(&Account::default());
            watch.check(start).unwrap();
            watch.note_answer();
            watch.is_over()
        };
        assert!(is_over_after(b"\0\0\0\x12\0\x03\0\0user\0web\0\0"));
        assert_eq!([&b""[..], b"\r\n", b"PO", b"GET /"].map(is_over_after), [false; 4]);
    }

    #[test]
    fn after_a_switch_a_request_may_follow_what_looks_like_a_frame() {
        assert!(!passes_with(Watch::after_switch, &[b"\x81\x81\0\0\0\0", LOGGED]));
    }

    #[test]
    fn within_http_no_first_line_ends_the_watch() {
        assert!(!passes_with(Watch::within_http, &[b"rest of a body\n", LOGGED]));
        assert!(!passes_with(Watch::within_http, &[FORGED]));
    }

    #[test]
    fn http2_is_followed_wherever_its_preface_comes() {
        for before in [&b""[..], b"GET / HTTP/1.1\r\nUpgrade: h2c\r\n\r\n", b"PROXY UNKNOWN\r\n"] {
            assert!(passes(&[before, PREFACE, HONEST_FRAME]));
            assert!(!passes(&[before, PREFACE, HONEST_FRAME, FORGED_FRAME]));
        }
        assert!(!passes(&[b"PRI * HTTP/2.0\nSM\r\nSM\r\n\r\n", FORGED_FRAME]));
    }

    #[test]
    fn a_preface_within_a_body_hides_nothing() {
        const LONG_DATA: &[u8] = b"\0\x10\0\0\0\0\0\0\x01";
        assert!(passes(&[PREFACE, LONG_DATA, LOGGED, PREFACE]));
        let post = b"POST / HTTP/1.1\r\nContent-Length: 33\r\n\r\n";
        assert!(!passes(&[post, PREFACE, LONG_DATA, LOGGED]));
        assert!(!passes(&[post, PREFACE, LONG_DATA, PREFACE, FORGED_FRAME]));
    }

    #[test]
    fn a_program_that_holds_the_preface_may_be_uploaded() {
        const SETTINGS: &[u8] = b"\0\0\0\x04\0\0\0\0\0";
        let start = [&b"PUT / HTTP/1.1\r\n\r\n"[..], &vec![b'a'; 140_000]].concat();
        let texts = [PREFACE, b"the next text", PREFACE, b"\0\0\0\0\0\0\0\0aligned"].concat();
        assert!(passes(&[&start, &texts, &texts]));
        assert!(!passes(&[&start, &texts, PREFACE, FORGED_FRAME]));
        assert!(!passes(&[&start, &texts, PREFACE, SETTINGS, FORGED_FRAME]));
    }

    #[test]
    fn a_refusal_lasts() {
        let mut watch = Watch::from_start(&Account::default());
        assert_eq!([watch.check(LOGGED), watch.check(b"a")], [Err(Forged), Err(Forged)]);
    }
}
