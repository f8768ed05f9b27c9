//! The launcher's system calls. They are `unsafe` because the standard library has no seccomp, no
//! signals and no extended attributes.

#![allow(unsafe_code)]

use std::{
    ffi::CString,
    io,
    mem::{offset_of, zeroed},
    os::{
        fd::{AsRawFd, FromRawFd, OwnedFd},
        unix::process::CommandExt,
    },
    process::Command,
    ptr::null_mut,
};

use libc::{c_long, c_ulong, seccomp_data, sock_filter};

const AUDIT_ARCH: u32 = if cfg!(target_arch = "x86_64") { 0xc000_003e } else { 0xc000_00b7 };

/// Where the filtered calls arrive.
pub(super) struct Listener(OwnedFd);

/// A system call that waits.
pub(super) struct Call {
    id: u64,
    pub(super) thread: u32,
    pub(super) kind: Kind,
    pub(super) arguments: [u64; 6],
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Kind {
    Bind,
    Listen,
    SetV6Only,
}

/// All signals are blocked, so that they wait to be passed on.
pub(super) struct Signals(libc::sigset_t);

impl Listener {
    /// For this thread, and all that it starts.
    pub(super) fn install() -> io::Result<Self> {
        let mut filter = filter();
        let program = libc::sock_fprog { len: filter.len() as u16, filter: filter.as_mut_ptr() };
        let install = |flags: c_ulong| {
            let (mode, flags) = (
                c_ulong::from(libc::SECCOMP_SET_MODE_FILTER),
                libc::SECCOMP_FILTER_FLAG_NEW_LISTENER | flags,
            );
            // SAFETY: the kernel only reads `program` and `filter`, which outlive the call.
            checked(unsafe { libc::syscall(libc::SYS_seccomp, mode, flags, &raw const program) })
        };
        let [on, unused]: [c_ulong; 2] = [1, 0];
        // SAFETY: no pointer is passed.
        let outcome = unsafe { libc::prctl(libc::PR_SET_NO_NEW_PRIVS, on, unused, unused, unused) };
        checked(outcome.into())?;
        // From Linux 5.19, a signal need not interrupt a call that is being looked at.
        let fd = install(libc::SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV).or_else(|_| install(0))?;
        // SAFETY: the descriptor is new, and nothing else owns it.
        Ok(Self(unsafe { OwnedFd::from_raw_fd(fd as i32) }))
    }

    /// `None` when no more can come.
    pub(super) fn next(&self) -> Option<Call> {
        loop {
            // SAFETY: it is plain numbers, and the kernel wants it zeroed.
            let mut call: libc::seccomp_notif = unsafe { zeroed() };
            match self.control(libc::SECCOMP_IOCTL_NOTIF_RECV, &mut call) {
                // The caller was interrupted, or has died.
                Err(error) if matches!(error.raw_os_error(), Some(libc::ENOENT | libc::EINTR)) => {
                    continue;
                }
                received => received.ok()?,
            };
            let kind = match c_long::from(call.data.nr) {
                libc::SYS_bind => Kind::Bind,
                libc::SYS_listen => Kind::Listen,
                _ => Kind::SetV6Only,
            };
            return Some(Call { id: call.id, thread: call.pid, kind, arguments: call.data.args });
        }
    }

    pub(super) fn is_waiting(&self, call: &Call) -> bool {
        self.control(libc::SECCOMP_IOCTL_NOTIF_ID_VALID, &mut { call.id }).is_ok()
    }

    pub(super) fn resume(&self, call: &Call) {
        let flags = libc::SECCOMP_USER_NOTIF_FLAG_CONTINUE as u32;
        let mut answer = libc::seccomp_notif_resp { id: call.id, val: 0, error: 0, flags };
        // It fails only if the caller has gone.
        let _ = self.control(libc::SECCOMP_IOCTL_NOTIF_SEND, &mut answer);
    }

    fn control<T>(&self, request: libc::Ioctl, argument: &mut T) -> io::Result<c_long> {
        // SAFETY: each request of this module comes with the type that the kernel has for it.
        checked(
            unsafe { libc::ioctl(self.0.as_raw_fd(), request, std::ptr::from_mut(argument)) }
                .into(),
        )
    }
}

/// Holds `bind`, `listen` and the setting of `IPV6_V6ONLY`.
fn filter() -> [sock_filter; 12] {
    let step = |code: u32, k: u32, jt, jf| sock_filter { code: code as u16, jt, jf, k };
    let load =
        |offset: usize| step(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, offset as u32, 0, 0);
    let skip_if = |value: c_long, equal, other| {
        step(libc::BPF_JMP | libc::BPF_JEQ, value as u32, equal, other)
    };
    let argument = |index: usize| load(offset_of!(seccomp_data, args) + 8 * index);
    [
        load(offset_of!(seccomp_data, arch)),
        skip_if(AUDIT_ARCH.into(), 0, 9),
        load(offset_of!(seccomp_data, nr)),
        skip_if(libc::SYS_bind, 6, 0),
        skip_if(libc::SYS_listen, 5, 0),
        skip_if(libc::SYS_setsockopt, 0, 5),
        argument(1),
        skip_if(libc::IPPROTO_IPV6.into(), 0, 3),
        argument(2),
        skip_if(libc::IPV6_V6ONLY.into(), 0, 1),
        step(libc::BPF_RET, libc::SECCOMP_RET_USER_NOTIF, 0, 0),
        step(libc::BPF_RET, libc::SECCOMP_RET_ALLOW, 0, 0),
    ]
}

/// `path` is a descriptor under `/proc`.
pub(super) fn is_tcp(path: &str) -> bool {
    let (Ok(path), mut name) = (CString::new(path), [0u8; 32]) else { return false };
    // SAFETY: both names are C strings, and the kernel writes no more than `name` holds.
    unsafe {
        libc::getxattr(
            path.as_ptr(),
            c"system.sockprotoname".as_ptr(),
            name.as_mut_ptr().cast(),
            name.len(),
        )
    };
    name.starts_with(b"TCP") || name.starts_with(b"MPTCP")
}

impl Signals {
    /// Before any thread starts. `command` gets the mask that the launcher came with.
    pub(super) fn hold(command: &mut Command) -> Self {
        // SAFETY: a signal set is plain numbers. The closure runs between fork and exec, where
        // setting the mask is allowed.
        unsafe {
            let (mut all, mut before) = (zeroed(), zeroed());
            libc::sigfillset(&raw mut all);
            libc::pthread_sigmask(libc::SIG_BLOCK, &raw const all, &raw mut before);
            command.pre_exec(move || {
                libc::pthread_sigmask(libc::SIG_SETMASK, &raw const before, null_mut());
                Ok(())
            });
            Self(all)
        }
    }

    /// Returns the app's exit status, or 128 and the signal that killed it, as a runtime reports it.
    pub(super) fn pass_on_until_end(&self, app: u32) -> u8 {
        loop {
            // SAFETY: it is plain numbers, which the kernel fills.
            let (signal, info) = unsafe {
                let mut info: libc::siginfo_t = zeroed();
                (libc::sigwaitinfo(&raw const self.0, &raw mut info), info)
            };
            if signal == libc::SIGCHLD {
                if let Some(status) = reap(app) {
                    return status;
                }
            // What a terminal sends has reached the app already.
            } else if signal > 0 && info.si_code != libc::SI_KERNEL {
                // SAFETY: no pointer is passed.
                unsafe { libc::kill(app as i32, signal) };
            }
        }
    }
}

/// As a container's first process, the launcher is also the parent of every orphan.
fn reap(app: u32) -> Option<u8> {
    loop {
        let mut status = 0;
        // SAFETY: the kernel writes one number.
        match unsafe { libc::waitpid(-1, &raw mut status, libc::WNOHANG) } {
            ..=0 => return None,
            child if child as u32 != app => {}
            _ if libc::WIFSIGNALED(status) => return Some(128 + libc::WTERMSIG(status) as u8),
            _ => return Some(libc::WEXITSTATUS(status) as u8),
        }
    }
}

fn checked(outcome: c_long) -> io::Result<c_long> {
    if outcome < 0 { Err(io::Error::last_os_error()) } else { Ok(outcome) }
}
