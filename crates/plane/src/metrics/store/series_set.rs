//! The series of one observer, and the limits on them.

use std::{collections::HashMap, time::Duration};

use borough_api::quota::Quota;
use borough_pki::SpiffeId;

use super::host_set::{HostSet, HostUsage};
use crate::{
    directory::Directory,
    metrics::{
        hashed::Hashed,
        key::Key,
        series::{ALWAYS, Counters, HOUR, Series},
    },
};

/// Past this limit, calls are still counted, but under no peer and no Service. It does not count the
/// series of named routes, so those cannot crowd out a peer.
pub(crate) const MAX_SERIES: usize = 4000;
/// Plaintext has a series for each private address, and gets none past this. So the many clients of an
/// ingress leave room for its calls in the mesh. It is above the size at which idle series make room.
const MAX_SERIES_FOR_ADDRESSES: usize = 3500;
/// The series of named routes, shared between the identities at the far end.
pub(crate) const ROUTES: Quota = Quota { shared: 2000, max: 4000, reserved: 128 };
/// Past this much memory for a member's series, its calls are also counted under no peer and no
/// Service. It holds about 10,000 series that have been busy for a day.
pub(super) const MAX_BYTES_PER_MEMBER: usize = 64 << 20;
/// Routes stop getting names before that. `shared` and `max` are bytes of the member's series, and
/// `reserved` is the number of named series that a far end may hold and still get one past `shared`.
const ROUTE_BYTES: Quota = Quota { shared: 48 << 20, max: 56 << 20, reserved: ROUTES.reserved };
/// Nothing says when another namespace's pod is deleted, so its series are merged once they are idle.
const FOREIGN_POD_IDLE_TIME: Duration = Duration::from_secs(300);

#[derive(Default)]
pub(super) struct SeriesSet {
    series: HashMap<Hashed<Key>, Series>,
    bytes: usize,
    /// How many of the series are of named routes, in all and by the far end's identity.
    routes: usize,
    routes_by_peer: HashMap<Option<SpiffeId>, usize>,
    /// None of the fields above counts these.
    pub(super) hosts: HostSet,
}

/// What some sets take, such as all those of a member.
#[derive(Default, Clone, Copy)]
pub(super) struct Usage {
    /// The memory of the series within the mesh.
    pub(super) bytes: usize,
    pub(super) hosts: HostUsage,
}

impl Usage {
    pub(super) fn add(&mut self, other: Self) {
        self.bytes += other.bytes;
        self.hosts.bytes += other.hosts.bytes;
        self.hosts.series += other.hosts.series;
    }

    pub(super) fn subtract(&mut self, other: Self) {
        self.bytes = self.bytes.saturating_sub(other.bytes);
        self.hosts.bytes = self.hosts.bytes.saturating_sub(other.hosts.bytes);
        self.hosts.series = self.hosts.series.saturating_sub(other.hosts.series);
    }
}

impl SeriesSet {
    pub(super) fn iter(&self) -> impl Iterator<Item = (&Hashed<Key>, &Series)> {
        self.series.iter().chain(&self.hosts.series)
    }

    pub(super) fn usage(&self) -> Usage {
        Usage { bytes: self.bytes, hosts: self.hosts.usage() }
    }

    /// The number of series within the mesh.
    pub(super) fn len(&self) -> usize {
        self.series.len()
    }

    /// The set's own copy of `key`, if it has such a series within the mesh.
    pub(super) fn own_key(&self, key: &Hashed<Key>) -> Option<Hashed<Key>> {
        self.series.get_key_value(key).map(|(own, _)| own.clone())
    }

    pub(super) fn is_empty(&self) -> bool {
        self.series.is_empty() && self.hosts.series.is_empty()
    }

    /// `member` is what all the member's series take, and grows with this set.
    pub(super) fn add(
        &mut self,
        key: Hashed<Key>,
        counters: &Counters,
        open: Option<u64>,
        at: Duration,
        member: &mut Usage,
    ) {
        // The counts may go to the overflow series. The gauge of open connections takes no more memory,
        // so it is set on the key's own series if that exists, and else goes with the counts.
        let series = if key.is_outside() { &mut self.hosts.series } else { &mut self.series };
        let known = series.get_mut(&key);
        let open_of_new_key = open.filter(|_| known.is_none());
        if let Some((known, open)) = known.zip(open) {
            known.open = open;
        }
        self.update(key, member, |series| {
            series.open = open_of_new_key.unwrap_or(series.open);
            series.add(counters, at);
        });
    }

    /// Takes over the history of another series.
    pub(super) fn absorb(&mut self, key: Hashed<Key>, other: &Series, member: &mut Usage) {
        self.update(key, member, |series| series.absorb(other, ALWAYS));
    }

    /// Changes the series of `key`, or else the most detailed one that there is room for.
    pub(super) fn update(
        &mut self,
        key: Hashed<Key>,
        member: &mut Usage,
        change: impl FnOnce(&mut Series),
    ) {
        if key.is_outside() {
            return self.hosts.update(key, &mut member.hosts, change);
        }
        let key = self.fit(key, member.bytes);
        let mut grown = 0;
        let series = self.series.entry(key).or_insert_with_key(|key| {
            grown = key.bytes();
            if key.has_named_route() {
                self.routes += 1;
                *self.routes_by_peer.entry(key.peer.identity.clone()).or_default() += 1;
            }
            Series::default()
        });
        let before = series.bytes();
        change(series);
        grown += series.bytes().saturating_sub(before);
        self.bytes += grown;
        member.bytes += grown;
    }

    /// Like [`Self::update`], but returns `None` and does nothing unless the series of `key` itself is
    /// there to be changed.
    pub(super) fn update_existing(
        &mut self,
        key: &Hashed<Key>,
        member: &mut Usage,
        change: impl FnOnce(&mut Series),
    ) -> Option<()> {
        let series = self.series.get_mut(key).filter(|_| member.bytes < MAX_BYTES_PER_MEMBER)?;
        let before = series.bytes();
        change(series);
        let grown = series.bytes().saturating_sub(before);
        self.bytes += grown;
        member.bytes += grown;
        Some(())
    }

    fn fit(&self, mut key: Hashed<Key>, member_bytes: usize) -> Hashed<Key> {
        if member_bytes >= MAX_BYTES_PER_MEMBER {
            return Hashed::new(key.into_inner().into_overflow());
        }
        if self.series.contains_key(&key) {
            return key;
        }
        if key.has_named_route() {
            let held = self.routes_by_peer.get(&key.peer.identity).copied().unwrap_or_default();
            if ROUTES.admits(self.routes, held) && ROUTE_BYTES.admits(member_bytes, held) {
                return key;
            }
            key = Hashed::new(key.into_inner().with_overflow_route());
        }
        let limit = if key.address.is_some() { MAX_SERIES_FOR_ADDRESSES } else { MAX_SERIES };
        let has_room = self.series.len() - self.routes < limit || self.series.contains_key(&key);
        if has_room { key } else { Hashed::new(key.into_inner().into_overflow()) }
    }

    /// Merges the series of far pods that are gone under their workloads, and forgets old slots.
    pub(super) fn prune(&mut self, directory: &Directory, now: Duration) {
        let is_gone = |key: &Key, series: &Series| {
            key.peer.pod_is_gone(directory)
                || (key.peer.is_one_foreign_pod() && series.is_idle_for(FOREIGN_POD_IDLE_TIME, now))
        };
        self.merge_where(is_gone, |key| Key { peer: key.peer.without_pod(), ..key });
        self.series.retain(|_, series| {
            series.compact(now);
            !series.is_empty()
        });
        self.recount();
    }

    /// When the set is nearly full, gives up the far ends and routes of the series that have been idle
    /// for an hour, so that old history never keeps a new caller out. Returns whether there were any.
    pub(super) fn make_room(&mut self, now: Duration) -> bool {
        let is_crowded = self.series.len() - self.routes > MAX_SERIES / 4 * 3
            || self.routes > ROUTES.shared / 4 * 3;
        if !is_crowded {
            return false;
        }
        let has_detail = |key: &Key, series: &Series| {
            series.is_idle_for(HOUR, now) && *key != key.without_peer()
        };
        let merged = self.merge_where(has_detail, |key| key.without_peer());
        self.recount();
        merged
    }

    /// Returns whether there were any such slots.
    pub(super) fn drop_before(&mut self, time: Duration) -> bool {
        let mut has_dropped = false;
        for series in self.all_mut() {
            has_dropped |= series.drop_before(time);
        }
        has_dropped
    }

    /// Zeroes the gauges of open connections. A proxy reports them again when it connects.
    pub(super) fn close_connections(&mut self) {
        for series in self.all_mut() {
            series.open = 0;
        }
    }

    fn all_mut(&mut self) -> impl Iterator<Item = &mut Series> {
        self.series.values_mut().chain(self.hosts.series.values_mut())
    }

    fn merge_where(
        &mut self,
        wanted: impl Fn(&Key, &Series) -> bool,
        coarser: impl Fn(Key) -> Key,
    ) -> bool {
        let taken = Vec::from_iter(self.series.extract_if(|key, series| wanted(key, series)));
        let is_any = !taken.is_empty();
        for (key, series) in taken {
            let key = Hashed::new(coarser(key.into_inner()));
            self.series.entry(key).or_default().absorb(&series, ALWAYS);
        }
        is_any
    }

    fn recount(&mut self) {
        if self.series.len() < self.series.capacity() / 4 {
            self.series.shrink_to_fit();
        }
        self.bytes = self.series.iter().map(|(key, series)| key.bytes() + series.bytes()).sum();
        // Pruning only merges and removes, so if the total is the same then so is each peer's part.
        let named = || self.series.keys().filter(|key| key.has_named_route());
        let routes = named().count();
        if routes != self.routes {
            self.routes = routes;
            self.routes_by_peer = HashMap::new();
            for key in named() {
                *self.routes_by_peer.entry(key.peer.identity.clone()).or_default() += 1;
            }
        }
    }
}
