//! HTTP/1 connections whose clients have gone, and which wait a moment for the app's next connections.

use std::collections::VecDeque;

use tokio::time::Instant;

use super::connection::Upstream;
use crate::balance::Purpose;

/// For one destination.
const MAX_KEPT: usize = 64;

#[derive(Default)]
pub(super) struct Kept {
    /// The newest is last.
    waiting: VecDeque<Waiting>,
    /// Set while a task calls [`expire`](Self::expire).
    pub(super) is_watched: bool,
}

struct Waiting {
    upstream: Upstream,
    purpose: Purpose,
    until: Instant,
}

impl Kept {
    /// Returns the connection if it is not kept.
    pub(super) fn put(&mut self, upstream: Upstream) -> Option<Upstream> {
        let now = Instant::now();
        let has_room = self.waiting.len() < MAX_KEPT;
        let Some((purpose, until)) = has_room.then(|| upstream.begin_wait(now)).flatten() else {
            return Some(upstream);
        };
        self.waiting.push_back(Waiting { upstream, purpose, until });
        None
    }

    /// Until when one of them waits for a request, if any does.
    pub(super) fn waits_until(&mut self) -> Option<Instant> {
        self.find(|_| true).map(|place| self.waiting[place].until)
    }

    /// From now on the connection counts as the new client's.
    pub(super) fn take(&mut self, is_wanted: impl Fn(&Upstream) -> bool) -> Option<Upstream> {
        let place = self.find(is_wanted)?;
        let Waiting { mut upstream, purpose, .. } = self.waiting.remove(place)?;
        upstream.inherit(purpose);
        Some(upstream)
    }

    /// Closes those whose time is up, and returns when the next one's is.
    pub(super) fn expire(&mut self) -> Option<Instant> {
        let now = Instant::now();
        while let Some(expired) = self.waiting.pop_front_if(|waiting| waiting.until <= now) {
            expired.upstream.close_in_background();
        }
        self.is_watched = !self.waiting.is_empty();
        self.waiting.front().map(|waiting| waiting.until)
    }

    /// The place of the newest that can take a request, so that a surplus expires. It closes those that cannot.
    fn find(&mut self, is_wanted: impl Fn(&Upstream) -> bool) -> Option<usize> {
        loop {
            let is_fit = |waiting: &Waiting| is_wanted(&waiting.upstream) && waiting.is_on_offer();
            let place = self.waiting.iter().rposition(is_fit)?;
            if self.waiting[place].upstream.can_take_request() {
                return Some(place);
            }
            self.waiting.remove(place)?.upstream.close_in_background();
        }
    }
}

impl Waiting {
    fn is_on_offer(&self) -> bool {
        let host = self.upstream.meters.host.as_ref();
        self.purpose == Purpose::NextClient
            || host.is_some_and(|host| host.reuse().has_answered_another())
    }
}
