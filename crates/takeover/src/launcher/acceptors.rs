//! What the launcher remembers of each thread that accepts. A busy server does so thousands of times a
//! second, and a walk through `/proc` each time would be much of the launcher's cost.

use std::{
    collections::BTreeMap,
    os::fd::RawFd,
    time::{Duration, Instant},
};

use parking_lot::Mutex;

use super::processes::{self, Holder, Inode, Link, Processes};

/// Each takes a descriptor. Past this many, all are forgotten, as most will have ended.
const MAX_ACCEPTORS: usize = 256;
/// A thread that had this many descriptors to spare is trusted to have one for [`SPARE_TIME`].
const SPARE_DESCRIPTORS: RawFd = 64;
const SPARE_TIME: Duration = Duration::from_millis(20);

/// By the thread and its listener's descriptor.
#[derive(Default)]
pub(super) struct Acceptors(Mutex<BTreeMap<Holder, Acceptor>>);

struct Acceptor {
    link: Link,
    room: Option<Room>,
}

/// What a look at a process's descriptors has shown.
struct Room {
    seen_at: Instant,
    limit: RawFd,
    /// No more than this many are free now.
    free: RawFd,
}

impl Acceptors {
    /// As [`Processes::inode`].
    pub(super) fn inode(&self, processes: &Processes, holder: Holder) -> Option<Inode> {
        let mut all = self.0.lock();
        if let Some(inode) = all.get(&holder).and_then(|acceptor| acceptor.link.look().ok()) {
            return Some(inode);
        }
        all.remove(&holder);
        if all.len() >= MAX_ACCEPTORS {
            all.clear();
        }
        if let Ok(link) = Link::open(holder) {
            all.insert(holder, Acceptor { link, room: None });
        }
        processes.inode(holder)
    }

    /// Whether the thread's process is known to have no free descriptor for a connection.
    pub(super) fn is_full(&self, holder: Holder) -> bool {
        let has_spare = |acceptor: &Acceptor| {
            let room = acceptor.room.as_ref();
            room.is_some_and(|room| {
                room.free > SPARE_DESCRIPTORS && room.seen_at.elapsed() < SPARE_TIME
            })
        };
        if self.0.lock().get(&holder).is_some_and(has_spare) {
            return false;
        }
        let Some(limit) = processes::descriptor_limit(holder.thread) else { return false };
        let counted = processes::free_descriptors(holder.thread, limit);
        if let Some(acceptor) = self.0.lock().get_mut(&holder) {
            // With no count, the number of the next connection is the first sign of how many are free.
            let free = counted.unwrap_or(limit);
            acceptor.room = Some(Room { seen_at: Instant::now(), limit, free });
        }
        counted == Some(0)
    }

    pub(super) fn note_given(&self, holder: Holder, descriptor: RawFd) {
        let mut all = self.0.lock();
        if let Some(room) = all.get_mut(&holder).and_then(|acceptor| acceptor.room.as_mut()) {
            // All lower numbers are taken. That does not show that the higher ones are free.
            room.free = room.free.min(room.limit - descriptor) - 1;
        }
    }
}
