//! Copies one direction of a connection.

use std::{
    io,
    pin::Pin,
    task::{Context, Poll, ready},
};

use tokio::io::{AsyncRead, AsyncWrite};
use tokio_util::io::poll_read_buf;

/// A buffer starts small, grows while reads fill it, and shrinks when they no longer do.
pub(super) const FIRST_BUFFER: usize = 1024;
const LARGEST_BUFFER: usize = 64 * 1024;

pub(super) struct Pipe {
    buffer: Vec<u8>,
    written: usize,
    last_read: usize,
    unflushed: bool,
    source_was_reset: bool,
    /// How the source ended. What was read before is still written out.
    source_end: Option<Result<(), Fault>>,
    outcome: Option<Result<(), Fault>>,
}

#[derive(Debug, Clone, Copy)]
pub(super) enum Fault {
    Read(io::ErrorKind),
    Write(io::ErrorKind),
}

impl From<Fault> for io::Error {
    fn from((Fault::Read(kind) | Fault::Write(kind)): Fault) -> Self {
        kind.into()
    }
}

/// What the source did, told before the other side can react to it.
pub(super) enum Event<'a> {
    Sent(&'a [u8]),
    Closed,
    Failed,
}

impl Pipe {
    /// `first` has been read from the source already.
    pub(super) fn new(first: Vec<u8>) -> Self {
        Self {
            last_read: first.len(),
            buffer: first,
            written: 0,
            unflushed: false,
            source_was_reset: false,
            source_end: None,
            outcome: None,
        }
    }

    pub(super) fn outcome(&self) -> Option<Result<(), Fault>> {
        self.outcome
    }

    pub(super) fn drive(
        &mut self,
        cx: &mut Context<'_>,
        from: &mut (impl AsyncRead + Unpin),
        to: &mut (impl AsyncWrite + Unpin),
        opposite: &Self,
        observe: impl FnMut(Event<'_>),
    ) {
        // A socket reports a reset once. After a write has been told, a read sees a clean end.
        self.source_was_reset =
            matches!(opposite.outcome, Some(Err(Fault::Write(io::ErrorKind::ConnectionReset))));
        if self.outcome.is_none()
            && let Poll::Ready(outcome) = self.poll_copy(cx, Pin::new(from), Pin::new(to), observe)
        {
            self.outcome = Some(outcome.unwrap_or_else(|error| Err(Fault::Write(error.kind()))));
        }
    }

    /// The outer error is the destination's.
    fn poll_copy(
        &mut self,
        cx: &mut Context<'_>,
        mut from: Pin<&mut impl AsyncRead>,
        mut to: Pin<&mut impl AsyncWrite>,
        mut observe: impl FnMut(Event<'_>),
    ) -> Poll<io::Result<Result<(), Fault>>> {
        loop {
            while self.written < self.buffer.len() {
                match ready!(to.as_mut().poll_write(cx, &self.buffer[self.written..]))? {
                    0 => return Poll::Ready(Err(io::ErrorKind::WriteZero.into())),
                    count => self.written += count,
                }
                self.unflushed = true;
            }
            match self.source_end {
                Some(Ok(())) => return to.poll_shutdown(cx).map_ok(Ok),
                Some(Err(fault)) => return to.poll_flush(cx).map(|_| Ok(Err(fault))),
                None => self.recycle_buffer(),
            }
            let read = match poll_read_buf(from.as_mut(), cx, &mut self.buffer) {
                Poll::Ready(Ok(0)) if self.source_was_reset => {
                    Poll::Ready(Err(io::ErrorKind::ConnectionReset.into()))
                }
                read => read,
            };
            match read {
                Poll::Ready(Ok(0)) => {
                    observe(Event::Closed);
                    self.source_end = Some(Ok(()));
                }
                Poll::Ready(Ok(count)) => {
                    observe(Event::Sent(&self.buffer));
                    self.last_read = count;
                }
                Poll::Ready(Err(error)) => {
                    observe(Event::Failed);
                    self.source_end = Some(Err(Fault::Read(error.kind())));
                }
                Poll::Pending => {
                    if self.unflushed {
                        ready!(to.poll_flush(cx))?;
                        self.unflushed = false;
                    }
                    return Poll::Pending;
                }
            }
        }
    }

    fn recycle_buffer(&mut self) {
        let capacity = self.buffer.capacity();
        let wanted = match self.last_read {
            filled if filled == capacity => capacity * 4,
            little if little < capacity / 16 => capacity / 4,
            _ => capacity,
        };
        match wanted.clamp(FIRST_BUFFER, LARGEST_BUFFER) {
            same if same == capacity => self.buffer.clear(),
            other => self.buffer = Vec::with_capacity(other),
        }
        self.written = 0;
    }
}

#[cfg(test)]
mod tests {
    use std::task::Waker;

    use super::*;

    #[test]
    fn an_end_is_passed_on_unless_a_write_has_already_found_the_source_reset() {
        for (kind, is_clean) in
            [(io::ErrorKind::BrokenPipe, true), (io::ErrorKind::ConnectionReset, false)]
        {
            let opposite = Pipe { outcome: Some(Err(Fault::Write(kind))), ..Pipe::new(Vec::new()) };
            let (mut pipe, mut passed) = (Pipe::new(Vec::new()), Vec::new());
            pipe.drive(
                &mut Context::from_waker(Waker::noop()),
                &mut &b"half"[..],
                &mut passed,
                &opposite,
                |_| (),
            );
            assert_eq!((&passed[..], pipe.outcome().unwrap().is_ok()), (&b"half"[..], is_clean));
        }
    }
}
