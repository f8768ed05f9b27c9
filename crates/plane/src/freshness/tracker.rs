//! Compares this replica's contacts with the API server to those of the others.

use std::time::Duration;

use tokio::time::Instant;

#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Standing {
    /// No replica is known to have a fresher view.
    Serving,
    /// It has lost the API server and the other replicas too, so it cannot tell.
    Isolated,
    /// It is behind, and another replica serves.
    Aside,
    /// It is behind, and the replica that was ahead has gone.
    LastResort,
}

pub(super) struct Tracker {
    lease_duration: Duration,
    own: Option<Streak>,
    /// The contacts that other replicas have had since this one's last.
    lead: Option<Streak>,
    is_behind: bool,
    heard_any: Option<Instant>,
    /// When a replica that is not behind was last heard.
    heard_serving: Option<Instant>,
}

/// Contacts with no long gap between them. Going by streaks keeps a replica from falling behind
/// just because another was the first to find an API server that has come back.
#[derive(Clone, Copy)]
struct Streak {
    first: Instant,
    last: Instant,
}

impl Tracker {
    pub(super) fn new(lease_duration: Duration) -> Self {
        Self {
            lease_duration,
            own: None,
            lead: None,
            is_behind: false,
            heard_any: None,
            heard_serving: None,
        }
    }

    pub(super) fn last_contact(&self) -> Option<Instant> {
        self.own.map(|own| own.last)
    }

    pub(super) fn is_behind(&self) -> bool {
        self.is_behind
    }

    pub(super) fn note_own(&mut self, contact: Instant) {
        if self.last_contact() == Some(contact) {
            return;
        }
        let own = self.extended(self.own, contact);
        self.own = Some(own);
        self.lead.take_if(|lead| lead.first <= contact);
        // The watches come back later than the first request does, as they pause between attempts.
        if own.length() >= self.lease_duration {
            self.is_behind = false;
        }
    }

    /// `contact` is `None` for a replica that has had none, or is behind itself.
    pub(super) fn note_other(&mut self, contact: Option<Instant>, now: Instant) {
        self.heard_any = Some(now);
        let Some(contact) = contact else { return };
        self.heard_serving = Some(now);
        if self.last_contact().is_some_and(|own| contact <= own) {
            return;
        }
        let lead = self.extended(self.lead, contact);
        self.lead = Some(lead);
        if lead.length() >= self.patience() {
            self.is_behind = true;
        }
    }

    pub(super) fn standing(&self, has_other_replica: bool, now: Instant) -> Standing {
        let is_recent = |at: Option<Instant>| at.is_some_and(|at| now - at < self.patience());
        if self.is_behind && is_recent(self.heard_serving) {
            Standing::Aside
        } else if self.is_behind {
            Standing::LastResort
        } else if has_other_replica && !is_recent(self.last_contact()) && !is_recent(self.heard_any)
        {
            Standing::Isolated
        } else {
            Standing::Serving
        }
    }

    fn patience(&self) -> Duration {
        self.lease_duration * 2 / 3
    }

    fn extended(&self, streak: Option<Streak>, contact: Instant) -> Streak {
        match streak {
            Some(Streak { first, last }) if contact <= last + self.lease_duration / 2 => {
                Streak { first, last: last.max(contact) }
            }
            _ => Streak { first: contact, last: contact },
        }
    }
}

impl Streak {
    fn length(self) -> Duration {
        self.last - self.first
    }
}
