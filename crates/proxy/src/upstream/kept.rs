//! HTTP/1 connections whose clients have gone, and which wait a moment for the app's next connections.

use std::collections::VecDeque;

use tokio::time::Instant;

use super::connection::Upstream;
use crate::balance::{KEEP_TIME, Purpose};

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
        let host = upstream.host_if_keepable(now).filter(|_| self.waiting.len() < MAX_KEPT);
        let Some(purpose) = host.and_then(|host| host.reuse().keep(now)) else {
            return Some(upstream);
        };
        self.waiting.push_back(Waiting { upstream, purpose, until: now + KEEP_TIME });
        None
    }

    pub(super) fn has_any(&mut self) -> bool {
        self.find(|_| true).is_some()
    }

    pub(super) fn take(&mut self, is_wanted: impl Fn(&Upstream) -> bool) -> Option<Upstream> {
        let place = self.find(is_wanted)?;
        self.waiting.remove(place).map(|waiting| waiting.upstream)
    }

    /// Closes those whose time is up, and returns when the next one's is.
    pub(super) fn expire(&mut self) -> Option<Instant> {
        let now = Instant::now();
        while let Some(Waiting { mut upstream, purpose, .. }) =
            self.waiting.pop_front_if(|waiting| waiting.until <= now)
        {
            if purpose == Purpose::Trial
                && let Some(host) = upstream.meters.host.clone()
            {
                let is_open = upstream.is_reusable();
                host.reuse().end_trial(is_open, now);
            }
            upstream.close_in_background();
        }
        self.is_watched = !self.waiting.is_empty();
        self.waiting.front().map(|waiting| waiting.until)
    }

    /// The place of the newest that can take a request, so that a surplus expires. It closes those that cannot.
    fn find(&mut self, is_wanted: impl Fn(&Upstream) -> bool) -> Option<usize> {
        loop {
            let place = self.waiting.iter().rposition(|waiting| {
                waiting.purpose == Purpose::NextClient && is_wanted(&waiting.upstream)
            })?;
            if self.waiting[place].upstream.can_take_request() {
                return Some(place);
            }
            self.waiting.remove(place)?.upstream.close_in_background();
        }
    }
}
