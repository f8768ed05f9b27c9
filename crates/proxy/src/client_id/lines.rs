//! Looks for the header at the start of each line of a stream that may be HTTP/1.
//!
//! It does not tell heads from bodies, since the server may frame them in a way of its own.

use borough_config::client_id::{HEADER, fits};

use super::{Forged, is_blank};

/// How the preface of HTTP/2 ends. Servers differ in what they take before this.
const PREFACE_END: &[u8] = b"\nSM\r\n\r\n";
const WHOLE_NAME: usize = HEADER.len();

#[derive(Default)]
pub(super) struct Lines {
    /// How much of the name the current line has had. `None` if it is some other line.
    name_length: Option<usize>,
    /// How much of [`PREFACE_END`] has just passed.
    preface_length: usize,
}

impl Lines {
    pub(super) fn from_line_start() -> Self {
        Self { name_length: Some(0), preface_length: 0 }
    }

    /// Fails before the header's value can begin. It stops after a preface of HTTP/2, and returns the rest.
    pub(super) fn read<'a>(&mut self, mut bytes: &'a [u8]) -> Result<Option<&'a [u8]>, Forged> {
        loop {
            if self.name_length.is_none() && self.preface_length == 0 {
                let end = bytes.iter().position(|byte| matches!(byte, b'\r' | b'\n'));
                bytes = &bytes[end.unwrap_or(bytes.len())..];
            }
            let Some(&byte) = bytes.split_off_first() else { return Ok(None) };
            self.follow_name(byte)?;
            if self.ends_preface(byte) {
                return Ok(Some(bytes));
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

    fn ends_preface(&mut self, byte: u8) -> bool {
        // A line feed among the bytes that have matched may itself begin the real one.
        let follows_line_feed = PREFACE_END[..self.preface_length].ends_with(b"\n");
        self.preface_length = match byte {
            _ if PREFACE_END.get(self.preface_length) == Some(&byte) => self.preface_length + 1,
            b'S' if follows_line_feed => 2,
            b'\n' => 1,
            _ => 0,
        };
        self.preface_length == PREFACE_END.len()
    }
}
