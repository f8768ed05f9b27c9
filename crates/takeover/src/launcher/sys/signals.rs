//! Signals, which the launcher takes one by one and passes on.

use std::{mem::zeroed, os::unix::process::CommandExt, process::Command, ptr::null_mut};

use libc::{c_int, sigset_t};
use rustix::process::Pid;

/// All signals are blocked, so that they wait to be taken.
pub(in crate::launcher) struct Signals {
    all: sigset_t,
    before: sigset_t,
}

impl Signals {
    /// Before any thread starts.
    pub(in crate::launcher) fn hold() -> Self {
        // SAFETY: a signal set is plain numbers, and no handler is installed.
        unsafe {
            let mut signals = Self { all: zeroed(), before: zeroed() };
            libc::sigfillset(&raw mut signals.all);
            libc::pthread_sigmask(libc::SIG_BLOCK, &signals.all, &raw mut signals.before);
            // If it was ignored, no child's status could be collected.
            libc::signal(libc::SIGCHLD, libc::SIG_DFL);
            signals
        }
    }

    /// `command` gets the mask that the launcher came with.
    pub(in crate::launcher) fn release_in(&self, command: &mut Command) {
        set_mask_in(command, self.before);
    }

    pub(in crate::launcher) fn release_all_in(command: &mut Command) {
        // SAFETY: a set of zeros is the empty one.
        set_mask_in(command, unsafe { zeroed() });
    }

    /// Leaves out what a terminal sends, as the app gets that too. A hangup goes to one process only.
    pub(in crate::launcher) fn next(&self) -> c_int {
        loop {
            // SAFETY: it is plain numbers, which the kernel fills.
            let (signal, info) = unsafe {
                let mut info: libc::siginfo_t = zeroed();
                (libc::sigwaitinfo(&self.all, &raw mut info), info)
            };
            if signal == libc::SIGHUP || (signal > 0 && info.si_code != libc::SI_KERNEL) {
                return signal;
            }
        }
    }
}

/// With any signal, the real-time ones too.
pub(in crate::launcher) fn kill(process: Pid, signal: c_int) {
    // SAFETY: no pointer is passed.
    unsafe { libc::kill(process.as_raw_pid(), signal) };
}

fn set_mask_in(command: &mut Command, mask: sigset_t) {
    // SAFETY: the closure runs between fork and exec, where setting the mask is allowed.
    unsafe {
        command.pre_exec(move || {
            libc::pthread_sigmask(libc::SIG_SETMASK, &mask, null_mut());
            Ok(())
        });
    }
}
