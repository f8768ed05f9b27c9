//! Copies one direction of a connection.

use std::{
    io,
    pin::Pin,
    task::{Context, Poll, ready},
};

use bytes::BufMut;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio_util::io::poll_read_buf;

use crate::spare;

pub(super) struct Pipe {
    buffer: Vec<u8>,
    written: usize,
    /// The gate has let this much of the buffer through.
    cleared: usize,
    is_end_cleared: bool,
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

/// Sees what the source does before the other side can react to it.
pub(super) trait Gate {
    /// What it does not pass is offered again.
    fn admit(&mut self, bytes: &mut [u8]) -> Admit;

    /// Whether the source's end goes on. Bytes that the gate has not passed are then dropped.
    fn admit_end(&mut self, is_clean: bool) -> bool;
}

pub(super) enum Admit {
    /// One byte or more.
    Pass(usize),
    NeedMore,
    /// Nothing more is read, and the gate's owner must drive the pipe again.
    Wait,
}

impl Pipe {
    /// `first` has been read from the source already.
    pub(super) fn new(first: Vec<u8>) -> Self {
        Self {
            buffer: first,
            written: 0,
            cleared: 0,
            is_end_cleared: false,
            unflushed: false,
            source_was_reset: false,
            source_end: None,
            outcome: None,
        }
    }

    pub(super) fn outcome(&self) -> Option<Result<(), Fault>> {
        self.outcome
    }

    pub(super) fn unwritten(&self) -> &[u8] {
        &self.buffer[self.written..self.cleared]
    }

    /// `again` is offered to the gate anew, before all that waits.
    pub(super) fn change_destination(&mut self, mut again: Vec<u8>) {
        again.extend(&self.buffer[self.cleared..]);
        *self = Self { source_end: self.source_end, ..Self::new(again) };
    }

    /// Drops what the gate has not passed.
    pub(super) fn change_source(&mut self) {
        self.buffer.truncate(self.cleared);
        self.source_end = None;
    }

    pub(super) fn drive(
        &mut self,
        cx: &mut Context<'_>,
        from: &mut (impl AsyncRead + Unpin),
        to: &mut (impl AsyncWrite + Unpin),
        opposite: &Self,
        gate: &mut impl Gate,
    ) {
        // A socket reports a reset once. After a write has been told, a read sees a clean end.
        self.source_was_reset =
            matches!(opposite.outcome, Some(Err(Fault::Write(io::ErrorKind::ConnectionReset))));
        if self.outcome.is_none()
            && let Poll::Ready(outcome) = self.poll_copy(cx, Pin::new(from), Pin::new(to), gate)
        {
            self.outcome = Some(outcome.unwrap_or_else(|error| Err(Fault::Write(error.kind()))));
        }
        spare::give_back(&mut self.buffer);
    }

    /// The outer error is the destination's.
    fn poll_copy(
        &mut self,
        cx: &mut Context<'_>,
        mut from: Pin<&mut impl AsyncRead>,
        mut to: Pin<&mut impl AsyncWrite>,
        gate: &mut impl Gate,
    ) -> Poll<io::Result<Result<(), Fault>>> {
        loop {
            let is_open = self.offer(gate);
            while self.written < self.cleared {
                match ready!(to.as_mut().poll_write(cx, self.unwritten()))? {
                    0 => return Poll::Ready(Err(io::ErrorKind::WriteZero.into())),
                    count => self.written += count,
                }
                self.unflushed = true;
            }
            match self.source_end {
                _ if !is_open => break,
                Some(Ok(())) => return to.poll_shutdown(cx).map_ok(Ok),
                Some(Err(fault)) => return to.poll_flush(cx).map(|_| Ok(Err(fault))),
                None => self.recycle_buffer(),
            }
            let room = spare::CHUNK.min(self.buffer.capacity() - self.buffer.len());
            match poll_read_buf(from.as_mut(), cx, &mut (&mut self.buffer).limit(room)) {
                Poll::Ready(Ok(0)) if self.source_was_reset => {
                    self.source_end = Some(Err(Fault::Read(io::ErrorKind::ConnectionReset)))
                }
                Poll::Ready(Ok(0)) => self.source_end = Some(Ok(())),
                Poll::Ready(Ok(_)) => {}
                Poll::Ready(Err(error)) => self.source_end = Some(Err(Fault::Read(error.kind()))),
                Poll::Pending => break,
            }
        }
        if self.unflushed {
            ready!(to.poll_flush(cx))?;
            self.unflushed = false;
        }
        Poll::Pending
    }

    /// False if the gate says to wait.
    fn offer(&mut self, gate: &mut impl Gate) -> bool {
        while self.cleared < self.buffer.len() && !self.is_end_cleared {
            match gate.admit(&mut self.buffer[self.cleared..]) {
                Admit::Pass(count) => self.cleared += count,
                Admit::NeedMore => break,
                Admit::Wait => return false,
            }
        }
        let Some(end) = self.source_end else { return true };
        self.is_end_cleared = self.is_end_cleared || gate.admit_end(end.is_ok());
        self.is_end_cleared
    }

    fn recycle_buffer(&mut self) {
        self.buffer.drain(..self.cleared);
        (self.written, self.cleared) = (0, 0);
        spare::borrow(&mut self.buffer);
        // A read with no room would look like the end.
        self.buffer.reserve(1);
    }
}

#[cfg(test)]
mod tests {
    use std::task::Waker;

    use super::*;

    struct Open;

    impl Gate for Open {
        fn admit(&mut self, bytes: &mut [u8]) -> Admit {
            Admit::Pass(bytes.len())
        }

        fn admit_end(&mut self, _: bool) -> bool {
            true
        }
    }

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
                &mut Open,
            );
            assert_eq!((&passed[..], pipe.outcome().unwrap().is_ok()), (&b"half"[..], is_clean));
        }
    }
}
