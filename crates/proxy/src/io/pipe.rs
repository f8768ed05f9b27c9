//! The buffer of one direction of a connection.
//!
//! Bytes are read from the source and *held*. The pipe's owner looks at them and *releases* those that
//! may go on, and only released bytes are written to the destination.

use std::{
    io,
    pin::Pin,
    task::{Context, Poll, ready},
};

use bytes::BufMut;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio_util::io::poll_read_buf;

use super::{Stream, buffers};
use crate::memory::{Account, Charge};

/// A small buffer has this much room to spare, so that a head can gain a line with no second allocation.
const SPARE_ROOM: usize = 128;

#[derive(Default)]
pub(crate) struct Pipe {
    /// In order: bytes that were written, bytes that were released, and bytes that are held.
    buffer: Vec<u8>,
    charge: Charge,
    written: usize,
    released: usize,
    /// While this is set, up to so many written bytes are kept, so that they can be written again.
    recording_limit: Option<usize>,
    needs_flush: bool,
    source_was_reset: bool,
    source_end: Option<Result<(), io::ErrorKind>>,
}

impl Pipe {
    /// `held` has been read from the source already.
    pub(crate) fn new(held: Vec<u8>) -> Self {
        Self { buffer: held, ..Self::default() }
    }

    pub(crate) fn charged_to(mut self, account: &Account) -> Self {
        self.charge = account.charge(self.buffer.capacity());
        self
    }

    #[inline]
    pub(crate) fn held(&self) -> &[u8] {
        &self.buffer[self.released..]
    }

    /// How the source ended, once it has. Bytes that came before the end may still be in the pipe.
    pub(crate) fn source_end(&self) -> Option<Result<(), io::ErrorKind>> {
        self.source_end
    }

    /// Whether every released byte has been written.
    pub(crate) fn is_drained(&self) -> bool {
        self.written == self.released
    }

    pub(crate) fn release(&mut self, count: usize) {
        self.released += count;
    }

    pub(crate) fn release_held(&mut self) {
        self.released = self.buffer.len();
    }

    /// Takes back all that was released since the recording began, for a new destination.
    pub(crate) fn hold_recorded(&mut self) {
        self.written = 0;
        self.released = 0;
    }

    pub(crate) fn discard_held(&mut self) {
        self.buffer.truncate(self.released);
    }

    /// Puts `bytes` in the place of the first `count` held bytes.
    pub(crate) fn replace_held(&mut self, count: usize, bytes: &[u8]) {
        self.buffer.splice(self.released..self.released + count, bytes.iter().copied());
        self.charge.set(self.buffer.capacity());
    }

    /// Puts `bytes` after the first `count` held bytes.
    pub(crate) fn insert_held(&mut self, count: usize, bytes: &[u8]) {
        let place = self.released + count;
        let end = self.buffer.len();
        if self.buffer.capacity() - end < bytes.len() {
            self.buffer.reserve_exact(bytes.len());
            self.charge.set(self.buffer.capacity());
        }
        self.buffer.extend_from_slice(bytes);
        self.buffer.copy_within(place..end, place + bytes.len());
        self.buffer[place..place + bytes.len()].copy_from_slice(bytes);
    }

    /// Forgets what the source has sent and the owner has not released, for a new source.
    pub(crate) fn change_source(&mut self) {
        self.discard_held();
        self.source_end = None;
        self.source_was_reset = false;
    }

    /// Tells the pipe that a write to its source has failed. A socket reports a reset only once, so
    /// after a write has been told of one, a read would take it for a clean end.
    pub(crate) fn note_failed_write_to_source(&mut self, error: io::ErrorKind) {
        self.source_was_reset |= error == io::ErrorKind::ConnectionReset;
    }

    /// Keeps what is written from now on, until that is more than `limit` bytes.
    pub(crate) fn start_recording(&mut self, limit: usize) {
        self.stop_recording();
        self.recording_limit = Some(limit);
    }

    pub(crate) fn stop_recording(&mut self) {
        self.recording_limit = None;
        self.compact();
    }

    pub(crate) fn is_recording(&self) -> bool {
        self.recording_limit.is_some()
    }

    /// Every byte since the recording began, with those that are held.
    pub(crate) fn recorded(&self) -> &[u8] {
        &self.buffer
    }

    /// Those of them that are not held.
    pub(crate) fn recorded_and_released(&self) -> &[u8] {
        &self.buffer[..self.released]
    }

    /// Has the recorded bytes written again, to a new destination.
    pub(crate) fn rewind(&mut self) {
        self.written = 0;
    }

    /// Ready once more bytes are held, or the source has ended.
    pub(crate) fn poll_fill(
        &mut self,
        cx: &mut Context<'_>,
        source: &mut (impl AsyncRead + Unpin + ?Sized),
    ) -> Poll<()> {
        // So little is copied out of the large buffer, which a slow destination then does not tie up.
        let limit = if self.charge.is_throttled() { buffers::SMALL_REST } else { buffers::CHUNK };
        let read = buffers::with_read_buffer(|chunk| {
            let read = poll_read_buf(Pin::new(source), cx, &mut (&mut *chunk).limit(limit));
            if !chunk.is_empty() {
                self.hold(chunk);
            }
            read
        });

        self.source_end = match ready!(read) {
            Ok(0) if self.source_was_reset => Some(Err(io::ErrorKind::ConnectionReset)),
            Ok(0) => Some(Ok(())),
            Ok(_) => None,
            Err(error) => Some(Err(error.kind())),
        };
        Poll::Ready(())
    }

    /// Like [`poll_fill`](Self::poll_fill), but it takes over a source's own buffer where it can.
    pub(crate) fn poll_refill(
        &mut self,
        cx: &mut Context<'_>,
        source: &mut dyn Stream,
    ) -> Poll<()> {
        if self.buffer.is_empty()
            && !self.charge.is_throttled()
            && let Some(mut chunk) = source.take_chunk()
        {
            self.hold(&mut chunk);
            return Poll::Ready(());
        }
        self.poll_fill(cx, source)
    }

    /// Writes all released bytes, and tells `count` of each write.
    pub(crate) fn poll_drain(
        &mut self,
        cx: &mut Context<'_>,
        destination: &mut (impl AsyncWrite + Unpin + ?Sized),
        count: impl Fn(usize),
    ) -> Poll<Result<(), io::ErrorKind>> {
        let mut destination = Pin::new(destination);
        while !self.is_drained() {
            let unwritten = &self.buffer[self.written..self.released];
            let taken = match ready!(destination.as_mut().poll_write(cx, unwritten)) {
                Ok(0) => return Poll::Ready(Err(io::ErrorKind::WriteZero)),
                Ok(taken) => taken,
                Err(error) => return Poll::Ready(Err(error.kind())),
            };
            count(taken);
            self.written += taken;
            self.needs_flush = true;
            self.recording_limit.take_if(|limit| self.written > *limit);
        }
        if self.needs_flush {
            ready!(destination.poll_flush(cx)).map_err(|error| error.kind())?;
            self.needs_flush = false;
            self.compact();
        }
        Poll::Ready(Ok(()))
    }

    fn hold(&mut self, chunk: &mut Vec<u8>) {
        if self.buffer.is_empty() && chunk.len() > buffers::SMALL_REST {
            std::mem::swap(&mut self.buffer, chunk);
        } else {
            if self.buffer.capacity() == 0 {
                self.buffer = Vec::with_capacity(chunk.len() + SPARE_ROOM);
            }
            self.buffer.extend_from_slice(chunk);
        }
        self.charge.set(self.buffer.capacity());
    }

    /// Frees the written bytes, so that a quiet connection holds no buffer.
    fn compact(&mut self) {
        if self.is_recording() || self.written == 0 {
            return;
        }
        if self.written == self.buffer.len() {
            buffers::put(std::mem::take(&mut self.buffer));
        } else {
            self.buffer.drain(..self.written);
            buffers::give_back(&mut self.buffer);
        }
        self.released -= self.written;
        self.written = 0;
        self.charge.set(self.buffer.capacity());
    }
}

#[cfg(test)]
mod tests {
    use std::task::Waker;

    use super::*;

    fn drained(pipe: &mut Pipe) -> Vec<u8> {
        let mut written = Vec::new();
        let mut cx = Context::from_waker(Waker::noop());
        assert!(pipe.poll_drain(&mut cx, &mut written, |_| ()).is_ready());
        written
    }

    #[test]
    fn held_bytes_are_not_written() {
        let mut pipe = Pipe::new(b"headbody".to_vec());
        pipe.release(4);
        assert_eq!((&drained(&mut pipe)[..], pipe.held()), (&b"head"[..], &b"body"[..]));
    }

    #[test]
    fn a_recording_is_written_again_until_it_outgrows_its_limit() {
        let mut pipe = Pipe::new(b"headbody".to_vec());
        pipe.start_recording(7);
        pipe.release(4);
        drained(&mut pipe);
        pipe.rewind();
        pipe.release(3);
        assert_eq!(drained(&mut pipe), b"headbod");
        assert!(pipe.is_recording());
        pipe.release(1);
        drained(&mut pipe);
        assert!(!pipe.is_recording());
    }

    #[test]
    fn an_end_is_clean_unless_a_write_has_already_found_the_source_reset() {
        let reset = io::ErrorKind::ConnectionReset;
        for (write_error, end) in [(io::ErrorKind::BrokenPipe, Ok(())), (reset, Err(reset))] {
            let mut pipe = Pipe::default();
            pipe.note_failed_write_to_source(write_error);
            let _ = pipe.poll_fill(&mut Context::from_waker(Waker::noop()), &mut &b""[..]);
            assert_eq!(pipe.source_end(), Some(end));
        }
    }
}
