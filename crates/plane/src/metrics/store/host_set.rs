//! One observer's series of calls that leave the mesh. They have room of their own, since a pod chooses
//! how many hosts it calls, and must not take the room of the mesh's series with that.

use std::{collections::HashMap, time::Duration};

use borough_api::quota::Quota;

use crate::metrics::{
    hashed::Hashed,
    key::Key,
    series::{ALWAYS, HOUR, Series},
};

/// Past any of these limits, calls are still counted, but under no host.
pub(crate) const MAX_HOSTS: usize = 500;
/// The series of all of a member's observers.
pub(crate) const HOSTS_PER_MEMBER: Quota = Quota { shared: 3000, max: 6000, reserved: 16 };
const MAX_HOST_BYTES_PER_MEMBER: usize = 16 << 20;

#[derive(Default)]
pub(super) struct HostSet {
    pub(super) series: HashMap<Hashed<Key>, Series>,
    bytes: usize,
}

/// What some series of hosts take.
#[derive(Default, Clone, Copy)]
pub(super) struct HostUsage {
    pub(super) series: usize,
    pub(super) bytes: usize,
}

impl HostSet {
    pub(super) fn usage(&self) -> HostUsage {
        HostUsage { series: self.series.len(), bytes: self.bytes }
    }

    /// `key` if there is room for it, and else the key of the other hosts.
    pub(super) fn fit(&self, key: Hashed<Key>, member: HostUsage) -> Hashed<Key> {
        let held = self.series.len();
        let has_place = self.series.contains_key(&key)
            || (held < MAX_HOSTS && HOSTS_PER_MEMBER.admits(member.series, held));
        if has_place && member.bytes < MAX_HOST_BYTES_PER_MEMBER {
            key
        } else {
            Hashed::new(key.without_peer())
        }
    }

    pub(super) fn update(
        &mut self,
        key: Hashed<Key>,
        member: &mut HostUsage,
        change: impl FnOnce(&mut Series),
    ) {
        let key = self.fit(key, *member);
        let mut grown = 0;
        let series = self.series.entry(key).or_insert_with_key(|key| {
            grown = key.bytes();
            member.series += 1;
            Series::default()
        });
        let before = series.bytes();
        change(series);
        grown += series.bytes().saturating_sub(before);
        self.bytes += grown;
        member.bytes += grown;
    }

    /// Forgets old slots. When room is short, it also gives up the hosts that have been idle for an hour,
    /// so that they keep no new one out.
    pub(super) fn prune(&mut self, member: HostUsage, now: Duration) {
        let is_crowded = self.series.len() >= MAX_HOSTS
            || member.bytes >= MAX_HOST_BYTES_PER_MEMBER / 4 * 3
            || !HOSTS_PER_MEMBER.admits(member.series, self.series.len());
        if is_crowded {
            let idle = self
                .series
                .extract_if(|key, series| key.has_named_host() && series.is_idle_for(HOUR, now));
            for (key, series) in Vec::from_iter(idle) {
                self.series
                    .entry(Hashed::new(key.without_peer()))
                    .or_default()
                    .absorb(&series, ALWAYS);
            }
        }
        self.series.retain(|_, series| {
            series.compact(now);
            !series.is_empty()
        });
        if self.series.len() < self.series.capacity() / 4 {
            self.series.shrink_to_fit();
        }
        self.bytes = self.series.iter().map(|(key, series)| key.bytes() + series.bytes()).sum();
    }
}
