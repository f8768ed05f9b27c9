//! What the launcher knows of the app's TCP sockets.
//!
//! The launcher makes each of them itself and keeps a copy, because the runtime's seccomp profile
//! refuses the call that would fetch one later. It lets go once the socket is connected. A listener's
//! copy stays, so the launcher looks now and then whether the app still has that socket.

use std::{
    collections::{BTreeMap, VecDeque},
    io,
    net::SocketAddr,
    num::NonZeroU32,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use libc::c_int;
use parking_lot::Mutex;
use socket2::Socket;

use super::processes::{self, Holder, Inode, Processes};

/// Closed connections are forgotten when there are this many, and twice as many as were last open.
const FIRST_CLEAN_UP: usize = 4096;
/// No event tells the app of a connection in a backlog, so its caller could otherwise wait for ever.
const BACKLOG_TIME_LIMIT: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(super) struct Sockets {
    held: Mutex<BTreeMap<Inode, Arc<Held>>>,
    shown: Mutex<BTreeMap<Inode, Shown>>,
    last_open: Mutex<usize>,
}

/// The launcher's copy of a socket.
pub(super) struct Held {
    pub(super) socket: Socket,
    pub(super) inode: Inode,
    /// Where the app had it when the launcher last looked.
    holder: Mutex<Holder>,
    pub(super) binding: OnceLock<Binding>,
    has_listened: AtomicBool,
    /// Locked by the one thread that watches the socket for a blocking `accept`.
    pub(super) watch: Mutex<()>,
    /// Connections that the launcher has accepted, and that the app could not take just then.
    pub(super) backlog: Mutex<VecDeque<LeftOver>>,
    /// The device that the app has asked to tie it to. The kernel has not been told yet.
    pub(super) put_off_tie: Mutex<Option<NonZeroU32>>,
}

pub(super) struct LeftOver {
    pub(super) socket: Socket,
    pub(super) peer: SocketAddr,
    pub(super) since: Instant,
}

#[derive(Clone, Copy)]
pub(super) struct Binding {
    pub(super) asked: SocketAddr,
    /// The launcher has moved it to loopback, or tied it to that device, so it cannot dial out.
    pub(super) is_confined: bool,
}

/// What the app is told of a socket, in place of what the kernel would say.
#[derive(Clone, Copy, Default)]
pub(super) struct Shown {
    pub(super) peer: Option<SocketAddr>,
    pub(super) local: Option<SocketAddr>,
    pub(super) dial: Option<Dial>,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Dial {
    Pending {
        is_blocking: bool,
    },
    /// The first `connect` after that succeeds, and later ones say that it is connected.
    Connected {
        is_known: bool,
    },
    Failed(c_int),
}

impl Sockets {
    /// `holder` is where the app has it.
    pub(super) fn hold(&self, socket: Socket, inode: Inode, holder: Holder) -> Arc<Held> {
        let held = Arc::new(Held {
            socket,
            inode,
            holder: Mutex::new(holder),
            binding: OnceLock::new(),
            has_listened: AtomicBool::new(false),
            watch: Mutex::default(),
            backlog: Mutex::default(),
            put_off_tie: Mutex::default(),
        });
        self.held.lock().insert(inode, held.clone());
        held
    }

    pub(super) fn held(&self, inode: Inode) -> Option<Arc<Held>> {
        self.held.lock().get(&inode).cloned()
    }

    pub(super) fn release(&self, inode: Inode) -> Option<Arc<Held>> {
        self.held.lock().remove(&inode)
    }

    /// Lets go of the listeners of hidden processes that are `of_interest`. Says whether there was one.
    pub(super) fn release_hidden(&self, of_interest: impl Fn(&Held) -> bool) -> bool {
        let is_chosen = |_: &Inode, held: &mut Arc<Held>| {
            of_interest(held) && held.is_listener() && held.holder.lock().is_hidden()
        };
        self.held.lock().extract_if(.., is_chosen).count() > 0
    }

    pub(super) fn shown(&self, inode: Inode) -> Shown {
        self.shown.lock().get(&inode).copied().unwrap_or_default()
    }

    pub(super) fn show(&self, inode: Inode, shown: Shown) {
        self.shown.lock().insert(inode, shown);
    }

    pub(super) fn set_dial(&self, inode: Inode, dial: Dial) {
        self.shown.lock().entry(inode).and_modify(|shown| shown.dial = Some(dial));
    }

    pub(super) fn forget(&self, inode: Inode) {
        self.shown.lock().remove(&inode);
    }

    /// Closes the copies that the app has closed, among those that are `of_interest`. Says whether a
    /// listener was among them.
    pub(super) fn close_abandoned(
        &self,
        processes: &Processes,
        of_interest: impl Fn(&Held) -> bool,
    ) -> bool {
        // No copy is kept alive meanwhile, so that each closes the moment it is let go.
        let mut missing = {
            let all = self.held.lock();
            let chosen = all.values().filter(|held| of_interest(held));
            Vec::from_iter(chosen.map(|held| (held.inode, *held.holder.lock())))
        };
        missing.retain(|(inode, holder)| processes.inode(*holder) != Some(*inode));
        // A daemon's socket can pass to a new child during one look, but not during two.
        for _ in 0..2 {
            missing.retain(|(inode, _)| self.held.lock().contains_key(inode));
            if missing.is_empty() {
                return false;
            }
            let Ok(open) = processes.open_sockets() else { return false };
            missing.retain(|(inode, _)| {
                if let Some((held, holder)) = self.held(*inode).zip(open.get(inode)) {
                    *held.holder.lock() = *holder;
                }
                !open.contains_key(inode)
            });
        }
        let mut had_listener = false;
        for (inode, _) in missing {
            let mut all = self.held.lock();
            had_listener |= all.remove(&inode).is_some_and(|held| held.is_listener());
            self.forget(inode);
        }
        had_listener
    }

    /// Resets the connections that no `accept` has come for, so that their callers can dial again.
    pub(super) fn reset_left_overs(&self) {
        for held in self.held.lock().values() {
            held.backlog.lock().retain(|left_over| {
                let is_overdue = left_over.since.elapsed() > BACKLOG_TIME_LIMIT;
                if is_overdue {
                    let _ = left_over.socket.set_linger(Some(Duration::ZERO));
                }
                !is_overdue
            });
        }
    }

    pub(super) fn forget_closed(&self, processes: &Processes) {
        let mut last_open = self.last_open.lock();
        if self.shown.lock().len() < FIRST_CLEAN_UP.max(2 * *last_open) {
            return;
        }
        let known = Vec::from_iter(self.shown.lock().keys().copied());
        // The launcher's own count: a connection may be on its way to the app.
        let ours = processes::own_sockets();
        let Ok(open) = processes.open_sockets() else { return };
        let mut shown = self.shown.lock();
        for inode in known.iter().filter(|inode| !open.contains_key(inode) && !ours.contains(inode))
        {
            shown.remove(inode);
        }
        *last_open = shown.len();
    }
}

impl Held {
    pub(super) fn listen(&self, backlog: c_int) -> io::Result<()> {
        self.socket.listen(backlog)?;
        self.has_listened.store(true, Relaxed);
        Ok(())
    }

    /// Makes the tie that the app has asked for, if there is one.
    pub(super) fn tie_as_asked(&self) -> io::Result<()> {
        let Some(device) = self.put_off_tie.lock().take() else { return Ok(()) };
        self.socket.bind_device_by_index_v4(Some(device))
    }

    /// Unlike [`Self::is_listener`], this asks the kernel nothing if the launcher has made it listen.
    pub(super) fn is_or_was_listener(&self) -> bool {
        self.has_listened.load(Relaxed) || self.is_listener()
    }

    pub(super) fn is_listener(&self) -> bool {
        self.socket.is_listener().unwrap_or(false)
    }

    pub(super) fn port(&self) -> Option<u16> {
        Some(self.socket.local_addr().ok()?.as_socket()?.port())
    }
}

pub(super) fn inode_of(socket: &Socket) -> io::Result<Inode> {
    Ok(rustix::fs::fstat(socket)?.st_ino)
}
