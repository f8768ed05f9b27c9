//! The links to one peer: the choice among them, and which are missing.

use std::{cmp::Reverse, collections::BTreeSet, sync::Arc, time::Duration};

use borough_api::v1::{GatewayFault, LinkReport};
use borough_pki::PeerIdentity;
use parking_lot::Mutex;
use tokio::{
    sync::Notify,
    time::{Instant, timeout_at},
};

use crate::{
    tunnel::{Session, Tunnel, Usage},
    workers::WorkerId,
};

/// Another link is dialled once either end can open fewer streams than this on each that there is.
const SPARE_STREAMS: usize = 32;
/// A large transfer delays all else on its link, so more are dialled, up to this many to a replica.
const MAX_LINKS_FOR_BULK: usize = 4;
/// How long a stream waits for a new link when all are full.
const ROOM_TIME_LIMIT: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(super) struct Links {
    links: Mutex<Vec<Link>>,
    /// Fires when a link comes or goes.
    changed: Notify,
}

#[derive(Clone)]
struct Link {
    tunnel: Arc<Tunnel>,
    is_dialled: bool,
    worker: WorkerId,
}

/// Keeps a link in the set until it is dropped.
pub(super) struct Listed<'a> {
    links: &'a Links,
    tunnel: Arc<Tunnel>,
}

impl Links {
    /// For a link that the current worker runs.
    pub(super) fn add(&self, tunnel: Arc<Tunnel>, is_dialled: bool) -> Listed<'_> {
        let link = Link { tunnel: tunnel.clone(), is_dialled, worker: WorkerId::current() };
        self.links.lock().push(link);
        self.changed.notify_waiters();
        Listed { links: self, tunnel }
    }

    /// Opens a session on the best link. One that is draining serves only if no other has room. The
    /// current worker's come before the rest, for which each message has to wake another worker.
    pub(super) async fn open(&self) -> Result<Session, GatewayFault> {
        let deadline = Instant::now() + ROOM_TIME_LIMIT;
        loop {
            let changed = self.changed.notified();
            let mut links = self.links.lock().clone();
            links.retain(|link| link.tunnel.usage().is_open);
            if links.is_empty() {
                return Err(GatewayFault::NoLink);
            }
            fastrand::shuffle(&mut links);
            links.sort_by_cached_key(|Link { tunnel, worker, .. }| {
                let usage = tunnel.usage();
                let is_elsewhere = *worker != WorkerId::current();
                (tunnel.is_draining(), usage.moves_bulk, is_elsewhere, Reverse(usage.room))
            });
            if let Some(session) = links.iter().find_map(|link| link.tunnel.open_stream()) {
                return Ok(session);
            }
            if Instant::now() >= deadline {
                return Err(GatewayFault::PeerOverShare);
            }
            let _ = timeout_at(deadline, changed).await;
        }
    }

    /// The pod UIDs of the peer's replicas to which no further link is needed.
    pub(super) fn covered_replicas(&self, own_workers: usize) -> BTreeSet<String> {
        let links = self.lasting();
        let usages = links.iter().map(|link| (replica_of(link.tunnel.peer()), link.tunnel.usage()));
        covered(&Vec::from_iter(usages), own_workers)
    }

    /// The worker of each link to that replica.
    pub(super) fn workers_linked_to(&self, replica: &PeerIdentity) -> Vec<WorkerId> {
        let mut links = self.lasting();
        links.retain(|link| link.tunnel.peer().pod_uid == replica.pod_uid);
        links.iter().map(|link| link.worker).collect()
    }

    /// The first link to each replica comes before any second one, as the plane cuts a long list short.
    pub(super) fn report(&self) -> Vec<LinkReport> {
        let report = |Link { tunnel, is_dialled, .. }: Link| LinkReport {
            replica: replica_of(tunnel.peer()).to_owned(),
            is_dialled,
            round_trip_micros: tunnel.usage().round_trip.map_or(0, |time| time.as_micros() as u64),
        };
        let mut seen = BTreeSet::new();
        let reports = self.lasting().into_iter().map(report);
        let (mut first, further): (Vec<_>, Vec<_>) =
            reports.partition(|link| seen.insert(link.replica.clone()));
        first.extend(further);
        first
    }

    fn lasting(&self) -> Vec<Link> {
        self.links.lock().iter().filter(|link| !link.tunnel.is_draining()).cloned().collect()
    }
}

impl Drop for Listed<'_> {
    fn drop(&mut self) {
        self.links.links.lock().retain(|link| !Arc::ptr_eq(&link.tunnel, &self.tunnel));
        self.links.changed.notify_waiters();
    }
}

fn replica_of(gateway: &PeerIdentity) -> &str {
    gateway.pod_uid.as_ref().map_or("", |uid| uid.as_str())
}

/// A link stays on one worker at each end, so a replica needs one for each worker of the end with more.
fn covered(links: &[(&str, Usage)], own_workers: usize) -> BTreeSet<String> {
    let of = |replica| links.iter().filter(move |(other, _)| *other == replica);
    let covering = links.iter().filter(|(replica, usage)| {
        let count = of(*replica).count();
        let workers =
            of(*replica).map(|(_, usage)| usage.far_workers).fold(own_workers, usize::max);
        usage.is_open
            && usage.room >= SPARE_STREAMS
            && count >= workers
            && (!usage.moves_bulk || count >= MAX_LINKS_FOR_BULK)
    });
    covering.map(|(replica, _)| (*replica).to_owned()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    const IDLE: Usage =
        Usage { is_open: true, moves_bulk: false, room: 128, round_trip: None, far_workers: 1 };
    const BULK: Usage = Usage { moves_bulk: true, ..IDLE };
    const FULL: Usage = Usage { room: SPARE_STREAMS - 1, ..IDLE };

    #[test]
    fn a_replica_needs_another_link_when_each_that_it_has_is_nearly_full() {
        let links = [("a", FULL), ("b", FULL), ("b", IDLE)];
        assert_eq!(Vec::from_iter(covered(&links, 1)), ["b"]);
    }

    #[test]
    fn large_transfers_get_more_links_up_to_a_limit() {
        let is_covered_by = |count| {
            let links = Vec::from_iter((0..count).map(|_| ("a", BULK)));
            covered(&links, 1).contains("a")
        };
        assert_eq!([1, 3, 4].map(is_covered_by), [false, false, true]);
    }

    #[test]
    fn a_replica_needs_a_link_for_each_worker_of_the_end_that_has_more() {
        let is_covered = |own_workers, far_workers| {
            let links = [("a", IDLE), ("a", Usage { far_workers, ..IDLE })];
            covered(&links, own_workers).contains("a")
        };
        assert_eq!([is_covered(2, 2), is_covered(3, 1), is_covered(1, 3)], [true, false, false]);
    }

    #[tokio::test(start_paused = true)]
    async fn with_no_link_a_stream_fails_at_once() {
        let began = Instant::now();
        assert_eq!(Links::default().open().await.err(), Some(GatewayFault::NoLink));
        assert_eq!(began.elapsed(), Duration::ZERO);
    }
}
