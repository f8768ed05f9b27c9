//! Seccomp user notification, as `seccomp_unotify(2)` describes it.

use std::{
    cell::Cell,
    io,
    mem::zeroed,
    os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd},
};

use libc::{c_int, c_long, c_ulong, sock_filter};
use rustix::event::{PollFd, PollFlags, poll};

use super::errno::checked;

/// From Linux 6.6, the app and the launcher take turns on one core, which is several times quicker.
const SYNC_WAKE_UP: c_ulong = 1;

/// Where the filtered calls arrive.
pub(in crate::launcher) struct Notifier(OwnedFd);

/// A system call that waits. Only its first answer counts.
pub(in crate::launcher) struct Call {
    notifier: &'static Notifier,
    id: u64,
    is_answered: Cell<bool>,
    pub(in crate::launcher) thread: u32,
    /// The kernel's `AUDIT_ARCH` value, on which the meaning of `number` depends.
    pub(in crate::launcher) arch: u32,
    pub(in crate::launcher) number: u32,
    pub(in crate::launcher) arguments: [u64; 6],
}

/// Where a descriptor goes in the app.
#[derive(Clone, Copy)]
pub(in crate::launcher) enum Placement {
    /// At the lowest free number, which is also the call's result.
    AsResult,
    Anywhere,
    /// In place of whatever has this number.
    At(RawFd),
}

impl Notifier {
    pub(in crate::launcher) fn install(filter: &[sock_filter]) -> io::Result<Self> {
        let program =
            libc::sock_fprog { len: filter.len() as u16, filter: filter.as_ptr().cast_mut() };
        let install = |flags: c_ulong| {
            let mode = c_ulong::from(libc::SECCOMP_SET_MODE_FILTER);
            // Older kernels would otherwise slow a filtered process down, as if it were a sandbox.
            let flags = flags
                | libc::SECCOMP_FILTER_FLAG_NEW_LISTENER
                | libc::SECCOMP_FILTER_FLAG_SPEC_ALLOW;
            // SAFETY: the kernel only reads `program` and `filter`, which outlive the call.
            checked(unsafe { libc::syscall(libc::SYS_seccomp, mode, flags, &raw const program) })
        };
        // From Linux 5.19, a signal need not interrupt a call that is being looked at.
        let number =
            install(libc::SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV).or_else(|_| install(0))?;
        // SAFETY: the descriptor is new, and nothing else owns it.
        let notifier = Self(unsafe { OwnedFd::from_raw_fd(number as RawFd) });
        // SAFETY: this request takes a plain number.
        unsafe { libc::ioctl(number as RawFd, libc::SECCOMP_IOCTL_NOTIF_SET_FLAGS, SYNC_WAKE_UP) };
        Ok(notifier)
    }

    pub(in crate::launcher) fn new(descriptor: OwnedFd) -> Self {
        Self(descriptor)
    }

    pub(in crate::launcher) fn descriptor(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }

    /// `None` when no more can come.
    pub(in crate::launcher) fn next(&'static self) -> Option<Call> {
        loop {
            // SAFETY: it is plain numbers, and the kernel wants it zeroed.
            let mut call: libc::seccomp_notif = unsafe { zeroed() };
            if self.control(libc::SECCOMP_IOCTL_NOTIF_RECV, &mut call).is_ok() {
                return Some(Call {
                    notifier: self,
                    id: call.id,
                    is_answered: Cell::new(false),
                    thread: call.pid,
                    arch: call.data.arch,
                    number: call.data.nr as u32,
                    arguments: call.data.args,
                });
            }
            // The caller was interrupted, or has died, or every filtered process has.
            let mut waited = [PollFd::new(&self.0, PollFlags::IN)];
            if poll(&mut waited, None).is_ok() && waited[0].revents().contains(PollFlags::HUP) {
                return None;
            }
        }
    }

    fn control<T>(&self, request: libc::Ioctl, argument: &mut T) -> io::Result<c_long> {
        let argument = std::ptr::from_mut(argument);
        // SAFETY: each request of this module comes with the type that the kernel has for it.
        checked(unsafe { libc::ioctl(self.0.as_raw_fd(), request, argument) }.into())
    }
}

impl Call {
    /// The first argument, which for most calls is a descriptor.
    pub(in crate::launcher) fn descriptor(&self) -> RawFd {
        self.arguments[0] as RawFd
    }

    pub(in crate::launcher) fn is_answered(&self) -> bool {
        self.is_answered.get()
    }

    /// False once the thread has gone, when its number may be another's.
    pub(in crate::launcher) fn is_waiting(&self) -> bool {
        self.notifier.control(libc::SECCOMP_IOCTL_NOTIF_ID_VALID, &mut { self.id }).is_ok()
    }

    /// The kernel makes the call as the app asked.
    pub(in crate::launcher) fn resume(&self) {
        self.answer(0, libc::SECCOMP_USER_NOTIF_FLAG_CONTINUE as u32);
    }

    pub(in crate::launcher) fn succeed(&self) {
        self.answer(0, 0);
    }

    pub(in crate::launcher) fn fail(&self, error: c_int) {
        self.answer(-error, 0);
    }

    /// Returns the copy's number in the app.
    pub(in crate::launcher) fn give(
        &self,
        descriptor: impl AsFd,
        placement: Placement,
        closes_on_exec: bool,
    ) -> io::Result<RawFd> {
        let (flags, number) = match placement {
            Placement::AsResult => (libc::SECCOMP_ADDFD_FLAG_SEND, 0),
            Placement::Anywhere => (0, 0),
            Placement::At(number) => (libc::SECCOMP_ADDFD_FLAG_SETFD, number),
        };
        let mut request = libc::seccomp_notif_addfd {
            id: self.id,
            flags: flags as u32,
            srcfd: descriptor.as_fd().as_raw_fd() as u32,
            newfd: number as u32,
            newfd_flags: if closes_on_exec { libc::O_CLOEXEC as u32 } else { 0 },
        };
        let number = self.notifier.control(libc::SECCOMP_IOCTL_NOTIF_ADDFD, &mut request)?;
        if let Placement::AsResult = placement {
            self.is_answered.set(true);
        }
        Ok(number as RawFd)
    }

    fn answer(&self, error: c_int, flags: u32) {
        if !self.is_answered.replace(true) {
            let mut answer = libc::seccomp_notif_resp { id: self.id, val: 0, error, flags };
            // It fails only if the caller has gone.
            let _ = self.notifier.control(libc::SECCOMP_IOCTL_NOTIF_SEND, &mut answer);
        }
    }
}

/// So that no thread of the app is left waiting, as when the launcher cannot start one of its own.
impl Drop for Call {
    fn drop(&mut self) {
        self.fail(libc::ENOMEM);
    }
}
