//! Whether a host's connections are kept for the app's next ones, after their clients have gone.
//!
//! A server that serves one connection at a time can do nothing while a kept one waits. So a host first has
//! to pass a trial: it must answer on a new connection while an earlier one is left open.

use std::time::Duration;

use tokio::time::Instant;

/// How long a kept connection waits. An app that connects less often gains little, and keeps none.
pub(crate) const KEEP_TIME: Duration = Duration::from_millis(20);
/// The pause after a failed trial doubles from the first to the longest.
const FIRST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(60);

#[derive(Default)]
pub(crate) struct Reuse {
    stage: Stage,
    last_answer: Option<Instant>,
    /// Whether the last two answers came within [`KEEP_TIME`] of each other.
    is_frequent: bool,
    pause: Duration,
}

#[derive(Default)]
enum Stage {
    #[default]
    Untried,
    Trial {
        since: Instant,
        has_answered_another: bool,
    },
    Paused {
        until: Instant,
    },
    Passed,
}

/// What a connection is kept for.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Purpose {
    Trial,
    NextClient,
}

impl Reuse {
    /// The host has answered a client's first request, on a connection that was made at `dialled_at`.
    pub(crate) fn note_answer(&mut self, dialled_at: Instant, now: Instant) {
        self.is_frequent = self.has_just_answered(now);
        self.last_answer = Some(now);
        if let Stage::Trial { since, has_answered_another } = &mut self.stage {
            *has_answered_another |= dialled_at > *since;
        }
    }

    /// What a connection would be kept for now, if for anything.
    pub(crate) fn purpose(&self, now: Instant) -> Option<Purpose> {
        if !self.is_frequent || !self.has_just_answered(now) {
            return None;
        }
        match self.stage {
            Stage::Passed => Some(Purpose::NextClient),
            Stage::Trial { .. } => None,
            Stage::Paused { until } if now < until => None,
            Stage::Untried | Stage::Paused { .. } => Some(Purpose::Trial),
        }
    }

    /// Like [`purpose`](Self::purpose), for a connection that is then kept. A trial begins with that.
    pub(crate) fn keep(&mut self, now: Instant) -> Option<Purpose> {
        let purpose = self.purpose(now)?;
        if purpose == Purpose::Trial {
            self.stage = Stage::Trial { since: now, has_answered_another: false };
        }
        Some(purpose)
    }

    /// `is_open` says whether the server has left the trial's connection open and quiet.
    pub(crate) fn end_trial(&mut self, is_open: bool, now: Instant) {
        if is_open && matches!(self.stage, Stage::Trial { has_answered_another: true, .. }) {
            self.stage = Stage::Passed;
        } else {
            self.pause = (self.pause * 2).clamp(FIRST_PAUSE, LONGEST_PAUSE);
            self.stage = Stage::Paused { until: now + self.pause };
        }
    }

    fn has_just_answered(&self, now: Instant) -> bool {
        self.last_answer.is_some_and(|last| now < last + KEEP_TIME)
    }
}
