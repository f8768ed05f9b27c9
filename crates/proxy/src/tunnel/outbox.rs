//! The frames that wait to be sealed. Those of many sessions leave in one write.

use std::{collections::VecDeque, io, task::Waker};

use super::wire::{Frame, SessionId, Version, data_header};
use crate::io::buffers;

/// Past this many staged bytes, data waits for its turn. It is a chunk and a few control frames.
const ROOM: usize = buffers::CHUNK + 256;
/// Larger batches cost less CPU, but then the two pods work by turns and not at once.
const BATCH: usize = 6;
/// Control frames never wait for room. A far end that provokes this many and reads none is cut off.
const MAX_CONTROL_BYTES: usize = 256 * 1024;

pub(super) struct Outbox {
    version: Version,
    staged: Vec<u8>,
    /// Data that was sealed without being staged. It takes room as if it had been, so that sessions take turns.
    sealed_bytes: usize,
    control_bytes: usize,
    writes: usize,
    /// The sessions that found no room, with how much they have to send.
    queue: VecDeque<(SessionId, usize)>,
    /// Set while the tunnel's task sleeps.
    pub(super) driver: Option<Waker>,
}

impl Outbox {
    pub(super) fn new(version: Version) -> Self {
        Self {
            version,
            staged: Vec::new(),
            sealed_bytes: 0,
            control_bytes: 0,
            writes: 0,
            queue: VecDeque::new(),
            driver: None,
        }
    }

    pub(super) fn put(&mut self, session: SessionId, frame: &Frame<'_>) {
        buffers::borrow(&mut self.staged);
        let before = self.staged.len();
        frame.encode(self.version, session, &mut self.staged);
        match frame {
            Frame::Data(_) => self.writes += 1,
            _ => self.control_bytes += self.staged.len() - before,
        }
        self.wake_driver();
    }

    /// Gives `seal` what is staged, and then up to a chunk of `data`, which is thus not copied here.
    pub(super) fn pass_through(
        &mut self,
        session: SessionId,
        data: &[u8],
        mut seal: impl FnMut(&[u8]) -> io::Result<()>,
    ) -> io::Result<()> {
        let length = data.len().try_into().map_err(io::Error::other)?;
        self.staged.extend_from_slice(&data_header(session, length));
        let sealed = seal(&self.staged).and_then(|()| seal(data));
        self.sealed_bytes += self.staged.len() + data.len();
        self.staged.clear();
        self.wake_driver();
        sealed
    }

    pub(super) fn wake_driver(&mut self) {
        if let Some(driver) = self.driver.take() {
            driver.wake();
        }
    }

    /// Whether a batch of small writes is whole. Large ones wait for the driver, and so take turns.
    pub(super) fn has_full_batch(&self) -> bool {
        self.writes >= BATCH && self.staged.len() < buffers::SMALL_REST
    }

    pub(super) fn has_room_for(&self, count: usize) -> bool {
        self.queue.is_empty() && self.sealed_bytes + self.staged.len() + count <= ROOM
    }

    pub(super) fn enqueue(&mut self, session: SessionId, count: usize) {
        self.queue.push_back((session, count));
    }

    pub(super) fn dequeue(&mut self, session: SessionId) {
        self.queue.retain(|(other, _)| *other != session);
    }

    pub(super) fn is_overfull(&self) -> bool {
        self.control_bytes > MAX_CONTROL_BYTES
    }

    pub(super) fn is_empty(&self) -> bool {
        self.sealed_bytes == 0 && self.staged.is_empty() && self.queue.is_empty()
    }

    pub(super) fn footprint(&self) -> usize {
        self.staged.capacity()
    }

    pub(super) fn staged(&self) -> &[u8] {
        &self.staged
    }

    /// Forgets what is staged, and says whose turn it is to fill the room.
    pub(super) fn clear(&mut self) -> impl Iterator<Item = SessionId> {
        self.staged.clear();
        buffers::give_back(&mut self.staged);
        self.sealed_bytes = 0;
        self.control_bytes = 0;
        self.writes = 0;
        let mut room = ROOM;
        std::iter::from_fn(move || {
            let (session, count) = self.queue.pop_front_if(|(_, count)| *count <= room)?;
            room -= count;
            Some(session)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn data_that_is_not_staged_follows_what_was_and_takes_room_until_the_driver_has_run() {
        let data = vec![7; buffers::CHUNK];
        let mut expected = Vec::new();
        Frame::End.encode(Version::V3, 1, &mut expected);
        Frame::Data(&data).encode(Version::V3, 2, &mut expected);

        let mut outbox = Outbox::new(Version::V3);
        outbox.put(1, &Frame::End);
        let mut sealed = Vec::new();
        let seal = |bytes: &[u8]| {
            sealed.extend_from_slice(bytes);
            Ok(())
        };
        outbox.pass_through(2, &data, seal).unwrap();
        assert!(sealed == expected && outbox.staged().is_empty());
        assert!(!outbox.is_empty() && !outbox.has_room_for(buffers::CHUNK));
        assert_eq!(outbox.clear().count(), 0);
        assert!(outbox.is_empty() && outbox.has_room_for(buffers::CHUNK));
    }
}
