//! Looks for a field's name in the frames of a client whose connection is carried as plain bytes.
//!
//! It keeps no HPACK table. A name that is not in the static table has to be spelt out once before an
//! index can stand for it, so the names that are spelt out are all that there is to see.

use crate::{
    error::ConnectionError,
    frame::{HEADER_SIZE, MAX_PAYLOAD, flag, kind},
    hpack,
};

/// The longest field block that is read.
const MAX_BLOCK: usize = 1 << 20;
const PRIORITY_SIZE: usize = 5;

pub type FrameHeader = [u8; HEADER_SIZE];

/// Reads what follows a client's preface. Frames may have any size, as the server's settings are unknown.
#[derive(Default)]
pub struct NameScanner {
    /// What has come of the current frame, up to the end of its fragment.
    frame: Vec<u8>,
    /// How many bytes of padding, or of a frame with no fields, have yet to pass.
    unread: usize,
    /// The fragments of a block whose end has not come.
    block: Option<Vec<u8>>,
}

impl NameScanner {
    /// Whether a server could take this for a client's first frame. Some do not insist on SETTINGS there.
    pub fn could_be_first(header: FrameHeader) -> bool {
        let [high, middle, low, kind, _flags, stream @ ..] = header;
        let length = u32::from_be_bytes([0, high, middle, low]) as usize;
        // No stream can be open yet but that of an upgrade. The highest bit is reserved.
        let is_stray_data = kind == kind::DATA && u32::from_be_bytes(stream) & (u32::MAX >> 1) != 1;
        kind == kind::SETTINGS || (length <= MAX_PAYLOAD && !is_stray_data)
    }

    /// Returns whether `bytes` complete a block that has such a name. A server acts on no block before its
    /// last byte, so all bytes of earlier calls are safe to pass on. After an error nothing more can be told.
    pub fn finds(
        &mut self,
        mut bytes: &[u8],
        is_sought: fn(&[u8]) -> bool,
    ) -> Result<bool, ConnectionError> {
        loop {
            let skipped = self.unread.min(bytes.len());
            self.unread -= skipped;
            bytes = &bytes[skipped..];

            let missing = self.wanted_size()? - self.frame.len();
            if missing == 0 {
                if let Some(block) = self.end_frame()?
                    && hpack::spells_name(&block, is_sought)?
                {
                    return Ok(true);
                }
            } else if bytes.is_empty() {
                return Ok(false);
            } else {
                let (part, rest) = bytes.split_at(missing.min(bytes.len()));
                self.frame.extend_from_slice(part);
                bytes = rest;
            }
        }
    }

    /// The memory that it holds.
    pub fn footprint(&self) -> usize {
        self.frame.capacity() + self.block.as_ref().map_or(0, Vec::capacity)
    }

    /// How much of the current frame has to be read, as far as its bytes so far tell. That leaves the
    /// padding out, since a server need not wait for it.
    fn wanted_size(&self) -> Result<usize, ConnectionError> {
        let Some((length, kind::HEADERS | kind::CONTINUATION, _)) = self.header() else {
            return Ok(HEADER_SIZE);
        };
        if length + self.block.as_ref().map_or(0, Vec::len) > MAX_BLOCK {
            return Err(ConnectionError::flood("a field block that is far too long"));
        }
        let padding = match self.frame.get(HEADER_SIZE) {
            _ if !self.is_headers_with(flag::PADDED) => 0,
            Some(&padding) if usize::from(padding) < length => usize::from(padding),
            None if length > 0 => return Ok(HEADER_SIZE + 1),
            _ => return Err(ConnectionError::protocol("more padding than payload")),
        };
        Ok(HEADER_SIZE + length - padding)
    }

    /// Returns the block that the current frame ends, if it ends one.
    fn end_frame(&mut self) -> Result<Option<Vec<u8>>, ConnectionError> {
        let Some((length, kind, flags)) = self.header() else { return Ok(None) };
        self.unread = HEADER_SIZE + length - self.frame.len();
        if (kind == kind::CONTINUATION) != self.block.is_some() || kind == kind::PUSH_PROMISE {
            return Err(ConnectionError::protocol("a frame out of its place"));
        }
        if !matches!(kind, kind::HEADERS | kind::CONTINUATION) {
            self.frame.clear();
            return Ok(None);
        }
        let start = HEADER_SIZE
            + usize::from(self.is_headers_with(flag::PADDED))
            + usize::from(self.is_headers_with(flag::PRIORITY)) * PRIORITY_SIZE;
        let frame = std::mem::take(&mut self.frame);
        let fragment =
            frame.get(start..).ok_or(ConnectionError::frame_size("a head that is too short"))?;
        self.block.get_or_insert_default().extend_from_slice(fragment);
        Ok(self.block.take_if(|_| flags & flag::END_HEADERS != 0))
    }

    /// The length of the current frame's payload, its kind and its flags.
    fn header(&self) -> Option<(usize, u8, u8)> {
        let &[high, middle, low, kind, flags, ..] = self.frame.first_chunk::<HEADER_SIZE>()?;
        Some((u32::from_be_bytes([0, high, middle, low]) as usize, kind, flags))
    }

    fn is_headers_with(&self, flag: u8) -> bool {
        self.header().is_some_and(|(_, kind, flags)| kind == kind::HEADERS && flags & flag != 0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// `:method: GET`, and then `custom-key: custom-value` in Huffman's code (RFC 7541, C.4.3).
    const SOUGHT: &[u8] =
        b"\x82\x40\x88\x25\xa8\x49\xe9\x5b\xa9\x7d\x7f\x89\x25\xa8\x49\xe9\x5b\xb8\xe8\xb4\xbf";
    /// A large table, an entry of it, and `a: custom-key`.
    const HARMLESS: &[u8] = b"\x3f\xe1\xff\x03\xff\x10\x00\x01a\x0acustom-key";

    fn frame(kind: u8, flags: u8, payload: &[u8]) -> Vec<u8> {
        [&(payload.len() as u32).to_be_bytes()[1..], &[kind, flags, 0, 0, 0, 1], payload].concat()
    }

    /// After how many bytes the name is found, when they come one at a time. It must make no difference
    /// if they come at once.
    fn found_after(frames: &[Vec<u8>]) -> Result<Option<usize>, ConnectionError> {
        let is_sought = |name: &[u8]| name == b"custom-key";
        let bytes = frames.concat();
        let at_once = NameScanner::default().finds(&bytes, is_sought)?;
        let mut scanner = NameScanner::default();
        let found = bytes.iter().position(|byte| scanner.finds(&[*byte], is_sought).unwrap());
        assert_eq!(found.is_some(), at_once);
        Ok(found.map(|index| index + 1))
    }

    #[test]
    fn values_and_data_of_any_size_are_passed_over() {
        let frames = [
            frame(kind::SETTINGS, 0, b""),
            frame(kind::HEADERS, flag::END_HEADERS, HARMLESS),
            frame(kind::DATA, 0, &frame(kind::HEADERS, flag::END_HEADERS, SOUGHT).repeat(1000)),
        ];
        assert_eq!(found_after(&frames).unwrap(), None);
    }

    #[test]
    fn a_name_is_found_across_frames() {
        let frames = [
            frame(kind::HEADERS, 0, &SOUGHT[..5]),
            frame(kind::CONTINUATION, 0, &SOUGHT[5..]),
            frame(kind::CONTINUATION, flag::END_HEADERS, b""),
        ];
        assert_eq!(found_after(&frames).unwrap(), Some(3 * HEADER_SIZE + SOUGHT.len()));
    }

    #[test]
    fn a_name_is_found_before_its_frames_padding_has_come() {
        let flags = flag::END_HEADERS | flag::PADDED | flag::PRIORITY;
        let padded = |block: &[u8]| {
            frame(kind::HEADERS, flags, &[&[3, 0, 0, 0, 0, 9], block, &[0; 3]].concat())
        };
        let frames = [padded(HARMLESS), padded(SOUGHT)];
        assert_eq!(found_after(&frames).unwrap(), Some(frames.concat().len() - 3));
    }

    #[test]
    fn frames_that_cannot_be_followed_are_an_error() {
        let begun = frame(kind::HEADERS, 0, b"\x82");
        for frames in [
            vec![frame(kind::HEADERS, flag::END_HEADERS, &SOUGHT[..5])],
            vec![frame(kind::HEADERS, flag::PADDED, b"")],
            vec![frame(kind::HEADERS, flag::PADDED, b"\x01")],
            vec![frame(kind::HEADERS, flag::PRIORITY, b"\0")],
            vec![frame(kind::CONTINUATION, 0, b"")],
            vec![frame(kind::PUSH_PROMISE, 0, b"")],
            vec![begun.clone(), begun.clone()],
            vec![begun, frame(kind::CONTINUATION, 0, &vec![0x82; MAX_BLOCK])],
        ] {
            assert!(found_after(&frames).is_err());
        }
    }
}
