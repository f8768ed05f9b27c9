//! The app's processes, as `/proc` shows them: their descriptors and their memory.
//!
//! The kernel hides a process that has changed its user since its last `execve`, or has asked to be
//! hidden. So the launcher opens its memory just before that, and from then on keeps its own list of
//! that process's sockets.

use std::{
    collections::{HashMap, HashSet},
    fs, io,
    mem::MaybeUninit,
    os::{
        fd::{OwnedFd, RawFd},
        unix::fs::MetadataExt,
    },
};

use parking_lot::Mutex;
use rustix::{
    fs::{Mode, OFlags},
    io::Errno,
};

use super::{memory::Memory, sys};

/// A socket's number in the kernel's file system of sockets.
pub(super) type Inode = u64;

/// A descriptor of one thread or process.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Holder {
    pub(super) thread: u32,
    pub(super) descriptor: RawFd,
}

/// A holder's link in `/proc`, kept open. It always shows what that descriptor is now, and cannot be
/// read once the thread has ended, even if another has its number.
pub(super) struct Link {
    thread: u32,
    link: OwnedFd,
}

#[derive(Default)]
pub(super) struct Processes {
    /// By process ID.
    hidden: Mutex<HashMap<u32, Hidden>>,
}

#[derive(Default, Clone)]
struct Hidden {
    /// `None` for a process that was born hidden, or has run a program that its user cannot read.
    memory: Option<Memory>,
    tcp_sockets: HashMap<RawFd, Inode>,
}

/// `/proc/PID/status`, which the kernel never hides.
pub(super) struct Status(String);

impl Processes {
    /// `None` if the descriptor is closed, or is of a hidden process and not known to be for TCP.
    pub(super) fn inode(&self, holder: Holder) -> Option<Inode> {
        match holder.look() {
            Err(error) if is_denied(&error) => self.hidden_socket(holder),
            inode => inode.ok(),
        }
    }

    pub(super) fn is_tcp(&self, holder: Holder) -> bool {
        match holder.is_tcp() {
            Err(error) if is_denied(&error) => self.hidden_socket(holder).is_some(),
            is_tcp => is_tcp.unwrap_or(false),
        }
    }

    /// `None` if the kernel hides it.
    pub(super) fn memory(&self, thread: u32) -> io::Result<Option<Memory>> {
        if let Some(memory) = Memory::direct(thread) {
            return Ok(Some(memory));
        }
        match as_owner(thread, || Memory::open(thread)) {
            Err(error) if is_denied(&error) => {
                Ok(self.with_hidden(thread, Hidden::current_memory).flatten())
            }
            memory => memory.map(Some),
        }
    }

    /// The launcher has put a TCP socket there, or with `None` something else is there now.
    pub(super) fn note_descriptor(&self, holder: Holder, inode: impl FnOnce() -> Option<Inode>) {
        let may_be_hidden = !self.hidden.lock().is_empty();
        if may_be_hidden && holder.is_hidden() {
            self.with_hidden(holder.thread, |hidden| match inode() {
                Some(inode) => hidden.tcp_sockets.insert(holder.descriptor, inode),
                None => hidden.tcp_sockets.remove(&holder.descriptor),
            });
        }
    }

    /// A process that has made a network of its own, as a sandbox may, is none of the mesh's business.
    pub(super) fn is_in_pods_network(&self, thread: u32) -> bool {
        let network = |path: &str| fs::read_link(path);
        match as_owner(thread, || network(&format!("/proc/{thread}/ns/net"))) {
            Ok(theirs) => network("/proc/self/ns/net").is_ok_and(|ours| ours == theirs),
            Err(_) => {
                self.with_hidden(thread, |_| ());
                true
            }
        }
    }

    /// For a thread that is about to be hidden. After a `vfork` that hides its parent too.
    pub(super) fn keep_in_sight(&self, thread: u32) {
        let Ok(status) = Status::of(thread) else { return };
        for process in [status.number("Tgid"), status.number("PPid")].into_iter().flatten() {
            if let Some(sockets) = sockets_of(process).filter(|_| process != std::process::id()) {
                let is_tcp = |(holder, _): &(Holder, Inode)| holder.is_tcp().unwrap_or(false);
                let sockets = sockets.into_iter().filter(is_tcp);
                let hidden = Hidden {
                    memory: as_owner(process, || Memory::open(process)).ok(),
                    tcp_sockets: sockets.map(|(at, inode)| (at.descriptor, inode)).collect(),
                };
                self.hidden.lock().insert(process, hidden);
            }
        }
    }

    pub(super) fn forget_ended(&self) {
        self.hidden.lock().retain(|process, _| fs::metadata(format!("/proc/{process}")).is_ok());
    }

    /// Every socket that a process other than the launcher has open, with one of its holders.
    pub(super) fn open_sockets(&self) -> io::Result<HashMap<Inode, Holder>> {
        let mut open = HashMap::new();
        for process in numbered("/proc")?.filter(|process| *process != std::process::id()) {
            let sockets = sockets_of(process).unwrap_or_else(|| self.hidden_sockets(process));
            open.extend(sockets.into_iter().map(|(holder, inode)| (inode, holder)));
        }
        Ok(open)
    }

    fn hidden_sockets(&self, process: u32) -> Vec<(Holder, Inode)> {
        let hidden = self.hidden.lock();
        let known = hidden.get(&process).into_iter().flat_map(|hidden| &hidden.tcp_sockets);
        known
            .map(|(&descriptor, &inode)| (Holder { thread: process, descriptor }, inode))
            .filter(|(holder, _)| holder.may_be_open())
            .collect()
    }

    fn hidden_socket(&self, holder: Holder) -> Option<Inode> {
        let find = |hidden: &mut Hidden| hidden.tcp_sockets.get(&holder.descriptor).copied();
        self.with_hidden(holder.thread, find)?.filter(|_| holder.may_be_open())
    }

    /// A process that is new to the launcher has the descriptors of its parent.
    fn with_hidden<T>(&self, thread: u32, work: impl FnOnce(&mut Hidden) -> T) -> Option<T> {
        let status = Status::of(thread).ok()?;
        let process = status.number("Tgid")?;
        let parent = status.number("PPid")?;
        let mut all = self.hidden.lock();
        if !all.contains_key(&process) {
            let parents = all.get(&parent).cloned().unwrap_or_default();
            all.insert(process, Hidden { memory: None, ..parents });
        }
        all.get_mut(&process).map(work)
    }
}

impl Hidden {
    fn current_memory(&mut self) -> Option<Memory> {
        self.memory.take_if(|memory| memory.is_gone());
        self.memory.clone()
    }
}

impl Holder {
    /// Its `O_NONBLOCK` and `O_CLOEXEC`, among others.
    pub(super) fn flags(self) -> io::Result<i32> {
        let path = format!("/proc/{}/fdinfo/{}", self.thread, self.descriptor);
        let info = Status(as_owner(self.thread, || fs::read_to_string(&path))?);
        let flags = info.field("flags").and_then(|flags| i32::from_str_radix(flags, 8).ok());
        flags.ok_or_else(|| Errno::BADF.into())
    }

    pub(super) fn is_hidden(self) -> bool {
        self.look().is_err_and(|error| is_denied(&error))
    }

    fn path(self) -> String {
        format!("/proc/{}/fd/{}", self.thread, self.descriptor)
    }

    /// It reads the link and does not follow it, since that could wait for a file server.
    fn look(self) -> io::Result<Inode> {
        let target = as_owner(self.thread, || fs::read_link(self.path()))?;
        socket_named(target.as_os_str().as_encoded_bytes())
    }

    fn is_tcp(self) -> io::Result<bool> {
        as_owner(self.thread, || {
            let mut name = [0; 32];
            rustix::fs::getxattr(self.path(), "system.sockprotoname", &mut name)?;
            Ok(name.starts_with(b"TCP") || name.starts_with(b"MPTCP"))
        })
    }

    /// Root sees which descriptors a hidden process has, though not what they are.
    fn may_be_open(self) -> bool {
        fs::symlink_metadata(self.path()).map_or_else(|error| is_denied(&error), |_| true)
    }
}

impl Link {
    pub(super) fn open(holder: Holder) -> io::Result<Self> {
        let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let open = || Ok(rustix::fs::open(holder.path(), flags, Mode::empty())?);
        Ok(Self { thread: holder.thread, link: as_owner(holder.thread, open)? })
    }

    pub(super) fn look(&self) -> io::Result<Inode> {
        as_owner(self.thread, || {
            let mut buffer = [MaybeUninit::uninit(); 32];
            let (target, _) = rustix::fs::readlinkat_raw(&self.link, c"", &mut buffer)?;
            socket_named(target)
        })
    }
}

impl Status {
    pub(super) fn of(thread: u32) -> io::Result<Self> {
        // A thread's name can be any bytes.
        let bytes = fs::read(format!("/proc/{thread}/status"))?;
        Ok(Self(String::from_utf8_lossy(&bytes).into_owned()))
    }

    pub(super) fn field(&self, name: &str) -> Option<&str> {
        self.0.lines().find_map(|line| Some(line.strip_prefix(name)?.strip_prefix(':')?.trim()))
    }

    pub(super) fn numbers(&self, name: &str) -> Vec<u32> {
        let words = self.field(name).unwrap_or_default().split_whitespace();
        words.filter_map(|word| word.parse().ok()).collect()
    }

    pub(super) fn number(&self, name: &str) -> Option<u32> {
        self.field(name)?.parse().ok()
    }

    /// A set of signals or of capabilities.
    pub(super) fn bits(&self, name: &str) -> u64 {
        self.field(name).and_then(|bits| u64::from_str_radix(bits, 16).ok()).unwrap_or_default()
    }
}

/// Root in a container lacks `CAP_SYS_PTRACE`, so it sees another user's process only as that user.
pub(super) fn as_owner<T>(thread: u32, work: impl Fn() -> io::Result<T>) -> io::Result<T> {
    match work() {
        Err(error) if is_denied(&error) && rustix::process::geteuid().is_root() => {
            let owner = fs::metadata(format!("/proc/{thread}"))?;
            sys::as_file_user(owner.uid(), owner.gid(), work)
        }
        outcome => outcome,
    }
}

/// The entries of a folder that are numbers.
pub(super) fn numbered(folder: &str) -> io::Result<impl Iterator<Item = u32> + use<>> {
    Ok(fs::read_dir(folder)?.filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok()))
}

/// The soft limit. Unlike `prlimit`, this file is open to any user.
pub(super) fn descriptor_limit(thread: u32) -> Option<RawFd> {
    let limits = fs::read_to_string(format!("/proc/{thread}/limits")).ok()?;
    let values = limits.lines().find_map(|line| line.strip_prefix("Max open files"))?;
    values.split_whitespace().next()?.parse().ok()
}

/// How many numbers below `limit` are free. `None` if the highest is, or if the kernel does not tell.
pub(super) fn free_descriptors(thread: u32, limit: RawFd) -> Option<RawFd> {
    // The kernel hands the highest out last, so this spares nearly every listing.
    if !(Holder { thread, descriptor: limit - 1 }).may_be_open() {
        return None;
    }
    let open = as_owner(thread, || numbered(&format!("/proc/{thread}/fd"))).ok()?;
    Some(limit - open.filter(|number| *number < limit as u32).count() as RawFd)
}

pub(super) fn own_sockets() -> HashSet<Inode> {
    sockets_of(std::process::id()).into_iter().flatten().map(|(_, inode)| inode).collect()
}

/// `None` if the process is hidden, or has ended.
fn sockets_of(process: u32) -> Option<Vec<(Holder, Inode)>> {
    let mut sockets = Vec::new();
    for descriptor in as_owner(process, || numbered(&format!("/proc/{process}/fd"))).ok()? {
        let holder = Holder { thread: process, descriptor: descriptor as RawFd };
        match holder.look() {
            Ok(inode) => sockets.push((holder, inode)),
            Err(error) if is_denied(&error) => return None,
            Err(_) => {}
        }
    }
    Some(sockets)
}

/// `target` is that of a link in `/proc/PID/fd`.
fn socket_named(target: &[u8]) -> io::Result<Inode> {
    let parse = || {
        let number = target.strip_prefix(b"socket:[")?.strip_suffix(b"]")?;
        str::from_utf8(number).ok()?.parse().ok()
    };
    parse().ok_or_else(|| Errno::NOTSOCK.into())
}

fn is_denied(error: &io::Error) -> bool {
    error.kind() == io::ErrorKind::PermissionDenied
}
