//! Looks for the header at the start of each line of a stream that may be HTTP/1.
//!
//! It does not tell heads from bodies, since the server may frame them in a way of its own.

use borough_config::client_id::{HEADER, fits};
use borough_http2::{FrameHeader, NameScanner};

use super::{Forged, is_blank};

/// How the preface of HTTP/2 ends. Servers differ in what they take before this.
const PREFACE_END: &[u8] = b"\nSM\r\n\r\n";
const WHOLE_NAME: usize = HEADER.len();
/// Up to here only a header of the PROXY protocol may have come, so any preface could be the real one.
const OPENING_BYTES: u64 = 128 * 1024;

#[derive(Default)]
pub(super) struct Lines {
    /// How much of the name the current line has had. `None` if it is some other line.
    name_length: Option<usize>,
    /// The last bytes that were not skipped, with the latest in the lowest bits. There is room for
    /// [`PREFACE_END`] and a frame's header.
    recent: u128,
    /// How many more bytes it takes to tell whether those are in `recent`.
    awaited: usize,
    /// How many bytes have passed.
    length: u64,
}

impl Lines {
    pub(super) fn from_line_start() -> Self {
        Self { name_length: Some(0), ..Self::default() }
    }

    /// Fails before the header's value can begin. After a preface of HTTP/2 it stops, and returns the
    /// first frame's header and the rest.
    pub(super) fn read<'a>(
        &mut self,
        mut bytes: &'a [u8],
    ) -> Result<Option<(FrameHeader, &'a [u8])>, Forged> {
        loop {
            if self.name_length.is_none() && self.awaited == 0 {
                let skipped = memchr::memchr2(b'\r', b'\n', bytes).unwrap_or(bytes.len());
                self.length += skipped as u64;
                bytes = &bytes[skipped..];
            }
            let Some(&byte) = bytes.split_off_first() else { return Ok(None) };
            self.length += 1;
            self.follow_name(byte)?;
            if let Some(header) = self.follow_preface(byte) {
                return Ok(Some((header, bytes)));
            }
        }
    }

    fn follow_name(&mut self, byte: u8) -> Result<(), Forged> {
        self.name_length = match (self.name_length, byte) {
            // The colon could also come on a folded line.
            (Some(WHOLE_NAME), b':' | b'\r' | b'\n') => return Err(Forged),
            (_, b'\r' | b'\n') => Some(0),
            (Some(length @ (0 | WHOLE_NAME)), _) if is_blank(byte) => Some(length),
            (Some(length), _) if fits(length, byte) => Some(length + 1),
            _ => None,
        };
        Ok(())
    }

    /// Returns the header of the frame that follows a preface, if `byte` completes one.
    fn follow_preface(&mut self, byte: u8) -> Option<FrameHeader> {
        self.recent = self.recent << 8 | u128::from(byte);
        let recent = self.recent.to_be_bytes();
        let start = &PREFACE_END[..2];
        let is_awaited = self.awaited > 0;
        self.awaited = if recent.ends_with(start) {
            recent.len() - start.len()
        } else {
            self.awaited.saturating_sub(1)
        };
        if !is_awaited {
            return None;
        }
        let header = recent.strip_prefix(PREFACE_END)?.try_into().ok()?;
        // A body may hold the preface. Every program that speaks HTTP/2 has it among its texts.
        (self.length <= OPENING_BYTES || NameScanner::could_be_first(header)).then_some(header)
    }
}
