//! A call that blocks, such as an `accept` with no caller.
//!
//! The kernel keeps signals from a thread while the launcher has its call, so that the launcher never
//! writes to a stack that has moved on. A call that blocks must still end for a signal, so the
//! launcher looks for one.

use std::{
    sync::atomic::{AtomicU32, Ordering::Relaxed},
    time::{Duration, Instant},
};

use libc::c_int;

use super::{
    processes::{self, Status},
    sys::Call,
};

/// The kernel's own error for a call that is made again if the handler has `SA_RESTART`.
const RESTART_IF_ASKED: c_int = 512;
const SHORTEST_PAUSE: Duration = Duration::from_millis(25);
/// So that hundreds of waiting workers cost no more than a few.
const PAUSE_PER_WAIT: Duration = Duration::from_millis(2);

const LOOKS_IN_DOUBT: u32 = 4;

static WAITS: AtomicU32 = AtomicU32::new(0);

pub(super) struct Wait<'a> {
    call: &'a Call,
    /// When the socket's own timeout ends the call, and with which error.
    deadline: Option<(Instant, c_int)>,
    looks_with_signal: u32,
}

impl<'a> Wait<'a> {
    pub(super) fn new(call: &'a Call, timeout: Option<Duration>, error: c_int) -> Self {
        WAITS.fetch_add(1, Relaxed);
        let deadline = timeout.and_then(|timeout| Instant::now().checked_add(timeout));
        Self { call, deadline: deadline.map(|at| (at, error)), looks_with_signal: 0 }
    }

    /// How long to block before the next look.
    pub(super) fn pause(&self) -> Duration {
        pause()
    }

    /// Ends the call if a signal or its timeout has come, and says whether it has ended.
    pub(super) fn is_over(&mut self) -> bool {
        if !self.call.is_answered()
            && let Some(error) = self.interruption()
        {
            self.call.fail(error);
        }
        self.call.is_answered()
    }

    fn interruption(&mut self) -> Option<c_int> {
        let status = Status::of(self.call.thread).ok().filter(|_| self.call.is_waiting());
        let Some(status) = status else { return Some(libc::EINTR) };
        if has_signal(&status, "SigPnd") {
            return Some(RESTART_IF_ASKED);
        }
        // A thread that the kernel has chosen for a signal no longer sleeps lightly.
        if has_signal(&status, "ShdPnd") && may_have_been_chosen(&status) {
            self.looks_with_signal += 1;
            if is_only_one_chosen(self.call.thread) {
                return Some(RESTART_IF_ASKED);
            }
            // If the signal is another thread's after all, that error would reach the app as it is.
            if self.looks_with_signal > LOOKS_IN_DOUBT {
                return Some(libc::EINTR);
            }
        } else {
            self.looks_with_signal = 0;
        }
        self.deadline.filter(|(at, _)| Instant::now() >= *at).map(|(_, error)| error)
    }
}

impl Drop for Wait<'_> {
    fn drop(&mut self) {
        WAITS.fetch_sub(1, Relaxed);
    }
}

/// By then, each wait whose thread has died has ended, and has let go of its socket.
pub(super) fn time_to_notice_deaths() -> Duration {
    if WAITS.load(Relaxed) == 0 { Duration::ZERO } else { 3 * pause() }
}

fn pause() -> Duration {
    SHORTEST_PAUSE.max(PAUSE_PER_WAIT * WAITS.load(Relaxed))
}

fn has_signal(status: &Status, set: &str) -> bool {
    status.bits(set) & !status.bits("SigBlk") != 0
}

fn may_have_been_chosen(status: &Status) -> bool {
    !status.field("State").is_some_and(|state| state.starts_with(['S', 'Z']))
}

/// Whether no other thread of the process can be about to take its pending signal.
fn is_only_one_chosen(thread: u32) -> bool {
    let is_candidate = |thread| {
        Status::of(thread)
            .is_ok_and(|status| has_signal(&status, "ShdPnd") && may_have_been_chosen(&status))
    };
    let threads = processes::numbered(&format!("/proc/{thread}/task"));
    threads.is_ok_and(|mut all| all.all(|other| other == thread || !is_candidate(other)))
        && is_candidate(thread)
}
