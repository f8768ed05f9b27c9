//! The sealed bytes that a tunnel's socket has not taken yet.
//!
//! rustls writes only to memory that is initialised. So the buffer keeps its length from one use to the next,
//! and is not filled with zeros for each.

use std::cell::Cell;

use crate::io::buffers;

thread_local! {
    /// Most writes are taken whole, so the tunnels of a thread share one buffer.
    static SPARE: Cell<Vec<u8>> = const { Cell::new(Vec::new()) };
}

#[derive(Default)]
pub(super) struct Outgoing {
    /// Only the bytes from `start` to `end` are this tunnel's. It has no buffer while there are none.
    buffer: Vec<u8>,
    start: usize,
    end: usize,
}

impl Outgoing {
    pub(super) fn is_empty(&self) -> bool {
        self.start == self.end
    }

    pub(super) fn footprint(&self) -> usize {
        self.buffer.capacity()
    }

    pub(super) fn unsent(&self) -> &[u8] {
        &self.buffer[self.start..self.end]
    }

    pub(super) fn note_sent(&mut self, count: usize) {
        self.start += count;
        if self.is_empty() {
            let Self { buffer, .. } = std::mem::take(self);
            if (1..=buffers::CAPACITY).contains(&buffer.capacity()) {
                SPARE.set(buffer);
            }
        }
    }

    /// Appends the output of `fill`, which returns the size that it needs, and writes only if it has that
    /// much room.
    pub(super) fn append<E>(
        &mut self,
        mut fill: impl FnMut(&mut [u8]) -> Result<usize, E>,
    ) -> Result<(), E> {
        if self.buffer.is_empty() {
            self.buffer = SPARE.take();
        } else if self.start > 0 {
            self.buffer.copy_within(self.start..self.end, 0);
            self.end -= self.start;
            self.start = 0;
        }
        loop {
            let end = self.end + fill(&mut self.buffer[self.end..])?;
            if end <= self.buffer.len() {
                self.end = end;
                return Ok(());
            }
            self.buffer.reserve_exact(end - self.buffer.len());
            self.buffer.resize(end, 0);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn append(outgoing: &mut Outgoing, bytes: &[u8]) {
        let fill = |room: &mut [u8]| {
            if let Some(room) = room.get_mut(..bytes.len()) {
                room.copy_from_slice(bytes);
            }
            Ok::<_, ()>(bytes.len())
        };
        outgoing.append(fill).unwrap();
    }

    #[test]
    fn what_is_appended_follows_what_a_short_write_has_left() {
        let mut outgoing = Outgoing::default();
        append(&mut outgoing, b"first");
        outgoing.note_sent(3);
        append(&mut outgoing, b" second");
        assert_eq!(outgoing.unsent(), b"st second");
    }

    #[test]
    fn a_tunnel_that_has_sent_all_holds_nothing_and_the_next_sends_none_of_its_bytes() {
        let mut first = Outgoing::default();
        append(&mut first, b"a long record");
        first.note_sent(13);
        let mut second = Outgoing::default();
        append(&mut second, b"short");
        assert_eq!((first.footprint(), second.footprint()), (0, 13));
        assert_eq!(second.unsent(), b"short");
    }
}
