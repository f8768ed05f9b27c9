//! The cap on the hosts that have series of their own.

use std::{
    collections::HashMap,
    time::{Duration, Instant},
};

use borough_api::v1::OutsideTarget;

/// Pairs of host and port.
pub(super) const MAX_HOSTS: usize = 200;
/// A host that has had no new call for this long makes room for another.
const IDLE_LIMIT: Duration = Duration::from_secs(3600);

/// When each was last called.
#[derive(Default)]
pub(super) struct Hosts(HashMap<OutsideTarget, Instant>);

impl Hosts {
    /// `None` if there is no room for it.
    pub(super) fn target(
        &mut self,
        host: String,
        port: u16,
        now: Instant,
    ) -> Option<OutsideTarget> {
        let target = OutsideTarget { host, port: port.into() };
        if self.0.len() >= MAX_HOSTS && !self.0.contains_key(&target) {
            self.0.retain(|_, called| now.duration_since(*called) < IDLE_LIMIT);
            if self.0.len() >= MAX_HOSTS {
                return None;
            }
        }
        self.0.insert(target.clone(), now);
        Some(target)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_host_past_the_cap_gets_a_series_once_another_has_been_idle() {
        let start = Instant::now();
        let mut hosts = Hosts::default();
        for port in 1..=MAX_HOSTS as u16 {
            assert!(hosts.target("a.test".into(), port, start).is_some());
        }
        assert_eq!(hosts.target("b.test".into(), 1, start), None);
        assert!(hosts.target("a.test".into(), 1, start).is_some());
        assert!(hosts.target("b.test".into(), 1, start + IDLE_LIMIT).is_some());
    }
}
