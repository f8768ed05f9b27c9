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
    /// Its limit on descriptors, and when that was read.
    limit: Option<(RawFd, Instant)>,
    /// Of the connection that it was last given. All lower ones were taken then.
    last_descriptor: RawFd,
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
            all.insert(holder, Acceptor { link, limit: None, last_descriptor: 0 });
        }
        processes.inode(holder)
    }

    /// Whether the thread's process is known to have no free descriptor for a connection.
    pub(super) fn is_full(&self, holder: Holder) -> bool {
        let has_spare = |acceptor: &Acceptor| {
            acceptor.limit.is_some_and(|(limit, read_at)| {
                limit - acceptor.last_descriptor > SPARE_DESCRIPTORS
                    && read_at.elapsed() < SPARE_TIME
            })
        };
        if self.0.lock().get(&holder).is_some_and(has_spare) {
            return false;
        }
        let Some(limit) = processes::descriptor_limit(holder.thread) else { return false };
        let is_full = processes::has_all_descriptors_below(holder.thread, limit);
        if let Some(acceptor) = self.0.lock().get_mut(&holder) {
            acceptor.limit = (!is_full).then(|| (limit, Instant::now()));
        }
        is_full
    }

    pub(super) fn note_given(&self, holder: Holder, descriptor: RawFd) {
        if let Some(acceptor) = self.0.lock().get_mut(&holder) {
            acceptor.last_descriptor = descriptor;
        }
    }
}
