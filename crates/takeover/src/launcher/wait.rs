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

use super::{processes::Status, sys::Call};

/// The kernel's own error for a call that is made again if the handler has `SA_RESTART`.
const RESTART_IF_ASKED: c_int = 512;
const SHORTEST_PAUSE: Duration = Duration::from_millis(25);
/// So that hundreds of waiting workers cost no more than a few.
const PAUSE_PER_WAIT: Duration = Duration::from_millis(2);

static WAITS: AtomicU32 = AtomicU32::new(0);

pub(super) struct Wait<'a> {
    call: &'a Call,
    /// When the socket's own timeout ends the call, and with which error.
    deadline: Option<(Instant, c_int)>,
    had_shared_signal: bool,
}

impl<'a> Wait<'a> {
    pub(super) fn new(call: &'a Call, timeout: Option<Duration>, error: c_int) -> Self {
        WAITS.fetch_add(1, Relaxed);
        let deadline = timeout.and_then(|timeout| Instant::now().checked_add(timeout));
        Self { call, deadline: deadline.map(|at| (at, error)), had_shared_signal: false }
    }

    /// How long to block before the next look.
    pub(super) fn pause(&self) -> Duration {
        SHORTEST_PAUSE.max(PAUSE_PER_WAIT * WAITS.load(Relaxed))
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
        let has_signal = |set| status.bits(set) & !status.bits("SigBlk") != 0;
        let had_shared_signal =
            std::mem::replace(&mut self.had_shared_signal, has_signal("ShdPnd"));
        if has_signal("SigPnd") || (self.had_shared_signal && status.number("Threads") == Some(1)) {
            return Some(RESTART_IF_ASKED);
        }
        // No other thread has taken it. If it is not this one's after all, the kernel would let the
        // error above through to the app.
        if had_shared_signal && self.had_shared_signal {
            return Some(libc::EINTR);
        }
        self.deadline.filter(|(at, _)| Instant::now() >= *at).map(|(_, error)| error)
    }
}

impl Drop for Wait<'_> {
    fn drop(&mut self) {
        WAITS.fetch_sub(1, Relaxed);
    }
}
