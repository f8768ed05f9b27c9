//! The system calls that no safe library has: seccomp notification, signal masks, `fork`, `ptrace`,
//! and a few options. They are the launcher's only `unsafe`.

#![allow(unsafe_code)]

mod errno;
mod seccomp;
mod signals;
mod trace;

use std::{
    io,
    os::{
        fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd},
        unix::process::CommandExt,
    },
    process::Command,
};

use libc::{c_int, c_long};
use rustix::process::{DumpableBehavior, Pid};
use socket2::Socket;

use self::errno::checked;
pub(super) use self::{
    seccomp::{Call, Notifier, Placement},
    signals::{Signals, kill},
    trace::redirect_exec,
};

/// Returns the child to the parent. Call it only while the process has one thread.
pub(super) fn fork() -> io::Result<Option<Pid>> {
    // SAFETY: with one thread, no lock can be held in the child.
    Ok(Pid::from_raw(checked(unsafe { libc::fork() }.into())? as i32))
}

/// Runs `work` with this thread's access to files checked as that of another user.
pub(super) fn as_file_user<T>(user: u32, group: u32, work: impl FnOnce() -> T) -> T {
    // SAFETY: no pointer is passed, and both calls are for this thread alone.
    let switch = |user, group| unsafe { (libc::setfsuid(user), libc::setfsgid(group)) };
    let (own_user, own_group) = switch(user, group);
    let outcome = work();
    switch(own_user as u32, own_group as u32);
    stay_dumpable();
    outcome
}

/// A change of user closes `/proc/1/fd` to the app, and some write their logs there.
pub(super) fn stay_dumpable() {
    let _ = rustix::process::set_dumpable_behavior(DumpableBehavior::Dumpable);
}

/// Has `command` start as the parent of the orphans among its descendants.
pub(super) fn adopt_orphans_in(command: &mut Command) {
    let adopt = || Ok(rustix::process::set_child_subreaper(Some(rustix::process::getpid()))?);
    // SAFETY: the closure allocates nothing and takes no lock.
    unsafe { command.pre_exec(adopt) };
}

pub(super) fn disable_fast_open(socket: &Socket) -> io::Result<()> {
    set_option(socket, libc::IPPROTO_TCP, libc::TCP_FASTOPEN_CONNECT, 0)
}

/// `IP_BIND_ADDRESS_NO_PORT`. On a listener it has no effect, and is the launcher's mark.
pub(super) fn set_bind_address_no_port(socket: &Socket) -> io::Result<()> {
    set_option(socket, libc::IPPROTO_IP, libc::IP_BIND_ADDRESS_NO_PORT, 1)
}

pub(super) fn set_min_ttl(socket: &Socket, is_ipv4: bool, ttl: u32) -> io::Result<()> {
    if is_ipv4 {
        set_option(socket, libc::IPPROTO_IP, libc::IP_MINTTL, ttl as c_int)
    } else {
        set_option(socket, libc::IPPROTO_IPV6, libc::IPV6_MINHOPCOUNT, ttl as c_int)
    }
}

fn set_option(socket: &Socket, level: c_int, name: c_int, value: c_int) -> io::Result<()> {
    let length = size_of::<c_int>() as u32;
    // SAFETY: the kernel reads one number.
    let outcome = unsafe {
        libc::setsockopt(socket.as_raw_fd(), level, name, (&raw const value).cast(), length)
    };
    checked(outcome.into()).map(drop)
}

pub(super) fn read_memory(thread: u32, at: u64, bytes: &mut [u8]) -> io::Result<usize> {
    let ours = span(bytes.as_mut_ptr(), bytes.len());
    let theirs = span(at as *mut u8, bytes.len());
    // SAFETY: the kernel writes no more than `bytes` holds.
    let count = unsafe { libc::process_vm_readv(thread as i32, &ours, 1, &theirs, 1, 0) };
    Ok(checked(count as c_long)? as usize)
}

pub(super) fn write_memory<const N: usize>(
    thread: u32,
    pieces: [(u64, &[u8]); N],
) -> io::Result<usize> {
    let ours = pieces.map(|(_, bytes)| span(bytes.as_ptr().cast_mut(), bytes.len()));
    let theirs = pieces.map(|(at, bytes)| span(at as *mut u8, bytes.len()));
    // SAFETY: the kernel only reads the pieces, and writes to another process.
    let count = unsafe {
        libc::process_vm_writev(thread as i32, ours.as_ptr(), N as _, theirs.as_ptr(), N as _, 0)
    };
    Ok(checked(count as c_long)? as usize)
}

fn span(start: *mut u8, length: usize) -> libc::iovec {
    libc::iovec { iov_base: start.cast(), iov_len: length }
}

/// The path by which the kernel was asked to run this program.
pub(super) fn started_as() -> &'static [u8] {
    // SAFETY: every kernel with seccomp notification leaves a C string there, on the first stack.
    unsafe { std::ffi::CStr::from_ptr(libc::getauxval(libc::AT_EXECFN) as *const _) }.to_bytes()
}

/// A copy of a descriptor that this process was started with.
pub(super) fn inherited(number: RawFd) -> io::Result<OwnedFd> {
    // SAFETY: no pointer is passed, and the copy is new, so nothing else owns it.
    unsafe {
        let copy = checked(libc::fcntl(number, libc::F_DUPFD_CLOEXEC, 0).into())?;
        Ok(OwnedFd::from_raw_fd(copy as RawFd))
    }
}

/// Has `command` start with just these descriptors at these numbers, and this umask.
pub(super) fn give_descriptors(
    command: &mut Command,
    descriptors: &[(RawFd, BorrowedFd<'_>)],
    umask: u32,
) -> io::Result<()> {
    // Copies above every number that is wanted, so that placing one overwrites no other.
    let above = descriptors.iter().map(|(number, _)| number + 1).max().unwrap_or_default();
    let copies = descriptors.iter().map(|(number, descriptor)| {
        Ok((*number, rustix::io::fcntl_dupfd_cloexec(descriptor, above.max(3))?))
    });
    let copies: Vec<_> = copies.collect::<io::Result<_>>()?;
    let place = move || {
        // SAFETY: these calls take no pointer, and are allowed between fork and exec.
        unsafe {
            libc::umask(umask);
            for standard in 0..3 {
                libc::close(standard);
            }
            for (number, copy) in &copies {
                checked(libc::dup2(copy.as_raw_fd(), *number).into())?;
            }
        }
        Ok(())
    };
    // SAFETY: the closure allocates nothing and takes no lock.
    unsafe { command.pre_exec(place) };
    Ok(())
}

/// The resource limits of a process.
pub(super) struct Limits([libc::rlimit; 16]);

impl Limits {
    pub(super) fn of(thread: u32) -> io::Result<Self> {
        let mut limits = [libc::rlimit { rlim_cur: 0, rlim_max: 0 }; 16];
        for (resource, limit) in limits.iter_mut().enumerate() {
            // SAFETY: the kernel writes one limit.
            let outcome =
                unsafe { libc::prlimit(thread as i32, resource as _, std::ptr::null(), limit) };
            checked(outcome.into())?;
        }
        Ok(Self(limits))
    }

    pub(super) fn apply_in(self, command: &mut Command) {
        let apply = move || {
            for (resource, limit) in self.0.iter().enumerate() {
                // SAFETY: the kernel reads one limit.
                checked(unsafe { libc::setrlimit(resource as _, limit) }.into())?;
            }
            Ok(())
        };
        // SAFETY: the closure allocates nothing and takes no lock.
        unsafe { command.pre_exec(apply) };
    }
}
