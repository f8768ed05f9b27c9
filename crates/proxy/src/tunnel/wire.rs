//! Version 2 of the tunnel's protocol. Numbers are big-endian.
//!
//! ```text
//! frame: kind: u8, session: u8, number: u16
//!
//! 0 open     caller  then `number` bytes: port: u16, and the Service as NAMESPACE/NAME.
//!                    A `+` after that says that the call is for the pod's second address
//! 1 verdict  server  `number` is a Verdict
//! 2 data             then `number` bytes
//! 3 end              the app has closed its write side
//! 4 close            the last frame of this session; before an end, it is a reset
//! 5 credit           the receiver has room for `number` KiB more
//! 6 starved          the sender has run out of credit
//! 7 surplus          the sender gives `number` KiB of credit back
//! ```
//!
//! A session starts with [`FIRST_WINDOW`](super::window::FIRST_WINDOW) of credit each way. Its number
//! is free again after a close each way. Any breach ends the tunnel, and so resets all its sessions.

use std::io;

const HEADER: usize = 4;
const MAX_SERVICE_BYTES: usize = 255;

pub(super) type SessionId = u8;

#[derive(Debug, PartialEq)]
pub(super) enum Frame<'a> {
    Open(Open),
    Verdict(Verdict),
    /// As much of a frame's data as has come.
    Data(&'a [u8]),
    End,
    Close,
    Credit(u16),
    Starved,
    Surplus(u16),
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Open {
    /// The pod's own port, not the Service's.
    pub(crate) port: u16,
    pub(crate) service: String,
    /// The app dialled in the family of the pod's second address, and the tunnel goes to its first.
    pub(crate) is_for_other_address: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Verdict {
    Accepted = 0,
    PortClosed = 1,
    AppRefused = 2,
    NotExported = 3,
    /// This tunnel takes no more sessions. A new one might.
    Retired = 4,
}

/// Takes frames apart, however their bytes are split.
#[derive(Default)]
pub(super) struct Decoder {
    /// A header, or an open, that is not whole yet.
    partial: Vec<u8>,
    /// The data frame that is under way, and how much of it is still to come.
    data: (SessionId, usize),
}

impl Frame<'_> {
    pub(super) fn encode(&self, session: SessionId, out: &mut Vec<u8>) {
        let mut put = |kind: u8, number: u16, rest: &[u8]| {
            let [high, low] = number.to_be_bytes();
            out.extend_from_slice(&[kind, session, high, low]);
            out.extend_from_slice(rest);
        };
        match self {
            Self::Open(Open { port, service, is_for_other_address }) => {
                // Two DNS labels and a slash always fit. The name is only a label for statistics.
                let service = if service.len() < MAX_SERVICE_BYTES { service } else { "" };
                let mark = if *is_for_other_address { "+" } else { "" };
                let rest = [&port.to_be_bytes(), service.as_bytes(), mark.as_bytes()].concat();
                put(0, rest.len() as u16, &rest);
            }
            Self::Verdict(verdict) => put(1, *verdict as u16, &[]),
            Self::Data(data) => {
                data.chunks(u16::MAX.into()).for_each(|part| put(2, part.len() as u16, part));
            }
            Self::End => put(3, 0, &[]),
            Self::Close => put(4, 0, &[]),
            Self::Credit(kib) => put(5, *kib, &[]),
            Self::Starved => put(6, 0, &[]),
            Self::Surplus(kib) => put(7, *kib, &[]),
        }
    }
}

impl Decoder {
    /// `None` once all of `bytes` are taken.
    pub(super) fn next<'a>(
        &mut self,
        bytes: &mut &'a [u8],
    ) -> io::Result<Option<(SessionId, Frame<'a>)>> {
        while self.data.1 == 0 {
            let Some(&[kind, session, high, low]) = self.gather(HEADER, bytes) else {
                return Ok(None);
            };
            let number = u16::from_be_bytes([high, low]);
            let frame = match kind {
                0 if (2..=2 + MAX_SERVICE_BYTES).contains(&number.into()) => {
                    let Some(whole) = self.gather(HEADER + usize::from(number), bytes) else {
                        return Ok(None);
                    };
                    let (port, service) = whole[HEADER..].split_at(2);
                    let service = str::from_utf8(service).or(Err(breach("a garbled open")))?;
                    let port = u16::from_be_bytes([port[0], port[1]]);
                    let unmarked = service.strip_suffix('+');
                    let service = unmarked.unwrap_or(service).to_owned();
                    Frame::Open(Open { port, service, is_for_other_address: unmarked.is_some() })
                }
                1 => Frame::Verdict(Verdict::of(number)),
                2 => {
                    self.data = (session, number.into());
                    self.partial.clear();
                    continue;
                }
                3 => Frame::End,
                4 => Frame::Close,
                5 => Frame::Credit(number),
                6 => Frame::Starved,
                7 => Frame::Surplus(number),
                _ => return Err(breach("a frame of no known kind or size")),
            };
            self.partial.clear();
            return Ok(Some((session, frame)));
        }
        let data = take(bytes, self.data.1);
        self.data.1 -= data.len();
        Ok((!data.is_empty()).then_some((self.data.0, Frame::Data(data))))
    }

    /// The frame's first `count` bytes, once they have all come.
    fn gather(&mut self, count: usize, bytes: &mut &[u8]) -> Option<&[u8]> {
        self.partial.extend_from_slice(take(bytes, count.saturating_sub(self.partial.len())));
        self.partial.get(..count)
    }
}

fn take<'a>(bytes: &mut &'a [u8], at_most: usize) -> &'a [u8] {
    bytes.split_off(..at_most.min(bytes.len())).unwrap_or_default()
}

pub(super) fn breach(what: &str) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, format!("the far proxy sent {what}"))
}

impl Verdict {
    pub(crate) fn to_error(self, port: u16) -> io::Error {
        let reason = match self {
            Self::PortClosed => format!("the pod's proxy does not open port {port}"),
            Self::NotExported => format!("port {port} is not exported to the caller's plane"),
            Self::Retired => "the far proxy is stopping, or does not trust this one".to_owned(),
            _ => format!("the app does not accept connections at port {port}"),
        };
        io::Error::new(io::ErrorKind::ConnectionRefused, reason)
    }

    /// A code that a later release adds is a refusal too.
    fn of(code: u16) -> Self {
        match code {
            0 => Self::Accepted,
            1 => Self::PortClosed,
            3 => Self::NotExported,
            4 => Self::Retired,
            _ => Self::AppRefused,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn decode(bytes: &[u8], piece: usize) -> io::Result<Vec<(SessionId, Frame<'_>)>> {
        let (mut decoder, mut frames) = (Decoder::default(), Vec::new());
        for mut piece in bytes.chunks(piece) {
            while let Some(frame) = decoder.next(&mut piece)? {
                frames.push(frame);
            }
            assert!(piece.is_empty());
        }
        Ok(frames)
    }

    #[test]
    fn frames_keep_their_bytes_however_those_are_split() {
        let open = |is_for_other_address| {
            Frame::Open(Open { port: 8080, service: "a/b".into(), is_for_other_address })
        };
        let cases: [(Frame, &[u8]); _] = [
            (open(false), b"\0\x09\0\x05\x1f\x90a/b"),
            (open(true), b"\0\x09\0\x06\x1f\x90a/b+"),
            (Frame::Verdict(Verdict::Accepted), b"\x01\x09\0\0"),
            (Frame::Verdict(Verdict::PortClosed), b"\x01\x09\0\x01"),
            (Frame::Verdict(Verdict::AppRefused), b"\x01\x09\0\x02"),
            (Frame::Verdict(Verdict::NotExported), b"\x01\x09\0\x03"),
            (Frame::Verdict(Verdict::Retired), b"\x01\x09\0\x04"),
            (Frame::Data(b"x"), b"\x02\x09\0\x01x"),
            (Frame::End, b"\x03\x09\0\0"),
            (Frame::Close, b"\x04\x09\0\0"),
            (Frame::Credit(258), b"\x05\x09\x01\x02"),
            (Frame::Starved, b"\x06\x09\0\0"),
            (Frame::Surplus(7), b"\x07\x09\0\x07"),
        ];
        let mut all = Vec::new();
        for (frame, bytes) in &cases {
            frame.encode(9, &mut all);
            assert!(all.ends_with(bytes), "{frame:?}");
        }
        let frames = Vec::from(cases.map(|(frame, _)| (9, frame)));
        for piece in 1..=all.len() {
            assert_eq!(decode(&all, piece).unwrap(), frames);
        }
    }

    #[test]
    fn a_garbled_frame_is_a_breach_and_an_unknown_verdict_a_refusal() {
        for bytes in [&b"\0\0\0\x01x"[..], b"\0\0\x01\x02", b"\0\0\0\x03\0\x50\xff", b"\x08\0\0\0"]
        {
            assert!(decode(bytes, 100).is_err(), "{bytes:?}");
        }
        assert_eq!(decode(b"\x01\0\x01\0", 9).unwrap(), [(0, Frame::Verdict(Verdict::AppRefused))]);
    }
}
