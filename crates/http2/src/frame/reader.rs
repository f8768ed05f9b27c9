//! Cuts the bytes of a connection into frames.

use super::{Frame, HEADER_SIZE, MAX_PAYLOAD, PREFACE};
use crate::error::ConnectionError;

#[derive(Default)]
pub(crate) struct Reader {
    /// What has yet to come of the client's preface.
    preface: &'static [u8],
    /// The beginning of a frame whose end has not come.
    partial: Vec<u8>,
}

impl Reader {
    /// For a server, which gets the client's preface before any frame.
    pub(crate) fn after_preface() -> Self {
        Self { preface: PREFACE, partial: Vec::new() }
    }

    pub(crate) fn footprint(&self) -> usize {
        self.partial.capacity()
    }

    /// Gives `sink` each frame that `bytes` completes. Only a frame that spans two calls is copied.
    pub(crate) fn read(
        &mut self,
        mut bytes: &[u8],
        mut sink: impl FnMut(Frame<'_>) -> Result<(), ConnectionError>,
    ) -> Result<(), ConnectionError> {
        let count = self.preface.len().min(bytes.len());
        if bytes.split_off(..count) != self.preface.split_off(..count) {
            return Err(ConnectionError::protocol("a wrong preface"));
        }

        while !self.partial.is_empty() && !bytes.is_empty() {
            let missing = size_of_first(&self.partial)? - self.partial.len();
            let (part, rest) = bytes.split_at(missing.min(bytes.len()));
            self.partial.extend_from_slice(part);
            bytes = rest;
            if let Some(frame) = split_first(&mut self.partial.as_slice())? {
                sink(frame)?;
                self.partial = Vec::new();
            }
        }

        while let Some(frame) = split_first(&mut bytes)? {
            sink(frame)?;
        }
        if !bytes.is_empty() {
            self.partial.reserve_exact(size_of_first(bytes)?);
            self.partial.extend_from_slice(bytes);
        }
        Ok(())
    }
}

/// Takes the first frame off `bytes`, if it is whole.
fn split_first<'a>(bytes: &mut &'a [u8]) -> Result<Option<Frame<'a>>, ConnectionError> {
    let size = size_of_first(bytes)?;
    let whole = bytes.split_off(..size).and_then(<[u8]>::split_first_chunk);
    whole.map(|(header, payload)| Frame::parse(header, payload)).transpose()
}

/// The size of the first frame with its header. Until the header is whole, that of a header.
fn size_of_first(bytes: &[u8]) -> Result<usize, ConnectionError> {
    let Some(&[high, middle, low, ..]) = bytes.first_chunk::<HEADER_SIZE>() else {
        return Ok(HEADER_SIZE);
    };
    let length = u32::from_be_bytes([0, high, middle, low]) as usize;
    if length > MAX_PAYLOAD {
        return Err(ConnectionError::frame_size("a frame above the largest size"));
    }
    Ok(HEADER_SIZE + length)
}
