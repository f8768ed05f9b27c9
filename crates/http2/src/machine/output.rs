//! The frames that go to the peer in the next write. A connection has a buffer only while it has some.

use std::cell::RefCell;

use crate::error::ConnectionError;

/// Streams add to a batch only while it is smaller than this.
const BATCH: usize = 64 * 1024;
/// Answers to the peer's frames cannot wait, and are added to a full batch too, up to this.
const MAX_ANSWER_BYTES: usize = 256 * 1024;
const MAX_SPARES: usize = 8;
const MAX_SPARE_CAPACITY: usize = 2 * BATCH;

thread_local! {
    static SPARES: RefCell<Vec<Vec<u8>>> = const { RefCell::new(Vec::new()) };
}

#[derive(Default)]
pub(super) struct Output {
    bytes: Vec<u8>,
    answer_bytes: usize,
}

impl Output {
    pub(super) fn is_empty(&self) -> bool {
        self.bytes.is_empty()
    }

    pub(super) fn footprint(&self) -> usize {
        self.bytes.capacity()
    }

    pub(super) fn has_room(&self) -> bool {
        self.bytes.len() < BATCH
    }

    pub(super) fn buffer(&mut self) -> &mut Vec<u8> {
        if self.bytes.capacity() == 0 {
            self.bytes = SPARES.with_borrow_mut(Vec::pop).unwrap_or_default();
        }
        &mut self.bytes
    }

    /// Adds a frame that the peer can cause at will: an acknowledgement, a reset or a window update.
    pub(super) fn answer(&mut self, write: impl FnOnce(&mut Vec<u8>)) {
        let before = self.bytes.len();
        write(self.buffer());
        self.answer_bytes += self.bytes.len() - before;
    }

    /// A small window is meant to keep a connection's memory small, and so lowers this limit too.
    pub(super) fn check_backlog(&self, connection_window: u32) -> Result<(), ConnectionError> {
        if self.answer_bytes > MAX_ANSWER_BYTES.min(connection_window as usize / 2) {
            return Err(ConnectionError::flood("frames and read none of the answers"));
        }
        Ok(())
    }

    pub(super) fn take(&mut self) -> Vec<u8> {
        std::mem::take(self).bytes
    }
}

/// Keeps the buffer of a batch that has been written, for any connection of this thread.
pub(crate) fn recycle(mut buffer: Vec<u8>) {
    if !(1..=MAX_SPARE_CAPACITY).contains(&buffer.capacity()) {
        return;
    }
    buffer.clear();
    SPARES.with_borrow_mut(|spares| {
        if spares.len() < MAX_SPARES {
            spares.push(buffer);
        }
    });
}
