//! Whether a host's connections are kept for the app's next ones, after their clients have gone.
//!
//! Not every server can bear that. One that serves a connection at a time can do nothing while a kept one
//! waits, and some never read a second request. So a host first has to pass a *trial*: while one connection is
//! left open it must answer on a new one, and then answer a second request on the one that was left.

use std::time::Duration;

use tokio::time::Instant;

/// How long a kept connection waits. An app that connects less often gains little, and keeps none.
pub(crate) const KEEP_TIME: Duration = Duration::from_millis(20);
/// The pause after a failed trial doubles from the first to the longest.
const FIRST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(60);

#[derive(Default)]
pub(crate) struct Reuse {
    has_passed: bool,
    /// The latest. It counts as failed until it is passed, so nobody has to report how it ended.
    trial: Option<Trial>,
    pause: Duration,
    last_answer: Option<Instant>,
    /// Until when another client is to be expected, if the last two came in quick succession.
    frequent_until: Option<Instant>,
}

struct Trial {
    since: Instant,
    has_answered_another: bool,
    next_at: Instant,
}

/// What a connection is kept for.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Purpose {
    Trial,
    NextClient,
}

impl Reuse {
    /// The host has answered a client's first request, on a connection that was made at `dialled_at`.
    pub(crate) fn note_answer(&mut self, dialled_at: Instant, now: Instant, keep_time: Duration) {
        let is_frequent = self.last_answer.replace(now).is_some_and(|last| now < last + keep_time);
        self.frequent_until = is_frequent.then(|| now + keep_time);
        if let Some(trial) = &mut self.trial {
            trial.has_answered_another |= dialled_at > trial.since;
        }
    }

    /// What a connection would be kept for now, if for anything.
    pub(crate) fn purpose(&self, now: Instant) -> Option<Purpose> {
        if self.frequent_until.is_none_or(|until| until <= now) {
            return None;
        }
        if self.has_passed {
            return Some(Purpose::NextClient);
        }
        self.trial.as_ref().is_none_or(|trial| trial.next_at <= now).then_some(Purpose::Trial)
    }

    /// Like [`purpose`](Self::purpose), for a connection that is then kept. A trial begins with that.
    pub(crate) fn keep(&mut self, now: Instant, keep_time: Duration) -> Option<Purpose> {
        let purpose = self.purpose(now)?;
        if purpose == Purpose::Trial {
            self.pause = (self.pause * 2).clamp(FIRST_PAUSE, LONGEST_PAUSE);
            let next_at = now + keep_time + self.pause;
            self.trial = Some(Trial { since: now, has_answered_another: false, next_at });
        }
        Some(purpose)
    }

    /// Whether the trial's connection is to get its second request.
    pub(crate) fn has_answered_another(&self) -> bool {
        self.trial.as_ref().is_some_and(|trial| trial.has_answered_another)
    }

    /// The host has answered that request.
    pub(crate) fn pass(&mut self) {
        self.has_passed = true;
    }
}
