//! Keeps one kind of object in a snapshot equal to the API server's, within the member's limits.
//!
//! A watch that has failed may have missed changes. So every failure is recorded and leads to a new
//! list, which replaces all.

#[cfg(test)]
mod tests;

use std::{
    collections::BTreeMap,
    convert::Infallible,
    sync::atomic::{AtomicBool, Ordering},
    time::Duration,
};

use backon::{BackoffBuilder, ExponentialBuilder};
use borough_config::Namespace;
use kube::Client;
use parking_lot::Mutex;
use tokio::{sync::watch, time::Instant};

use super::{
    describe, has_code,
    list_watch::{Event, List, Watch},
};
use crate::{
    budget::{Budget, Share},
    ledger::{Breach, Ledger, Objects},
    model::{Followed, Snapshot, set_error},
};

const MIN_PAUSE: Duration = Duration::from_millis(250);
const BACKOFF: ExponentialBuilder = ExponentialBuilder::new()
    .with_min_delay(MIN_PAUSE)
    .with_max_delay(Duration::from_secs(8))
    .without_max_times();
/// A watch that lasted this long was healthy, so the backoff starts again.
const HEALTHY_AFTER: Duration = Duration::from_secs(32);
/// How often to look for a kind that the cluster lacks.
const ABSENCE_INTERVAL: Duration = Duration::from_secs(10);
/// How often to see whether the member's share has shrunk, or what was left out might fit now.
const REVIEW_INTERVAL: Duration = Duration::from_secs(10);
/// A list costs the API server much, so the longer it is, the later it is repeated to end a shortage.
const RELIST_PAUSE_PER_OBJECT: Duration = Duration::from_millis(10);
/// A shortage also ends with no deletion, as when the member's share has grown.
const MAX_RELIST_PAUSE: Duration = Duration::from_secs(240);

/// One member, as its agent reads it.
#[derive(Clone)]
pub(super) struct Source {
    pub(super) client: Client,
    pub(super) namespace: Namespace,
    pub(super) budget: Budget,
}

/// One list, and the watches that follow it.
struct Mirror<'a, K> {
    source: &'a Source,
    snapshot: &'a watch::Sender<Snapshot>,
    share: &'a Share,
    ledger: Mutex<Ledger<K>>,
    has_seen_deletion: AtomicBool,
}

/// Why a new list is needed.
enum Ending {
    ListFailed(kube::Error),
    WatchFailed(kube::Error),
    Breach(Breach),
    MayHaveRoom,
}

pub(super) async fn follow<K: Followed>(source: &Source, snapshot: &watch::Sender<Snapshot>) {
    let share = source.budget.share();
    let mut delays = BACKOFF.build();
    loop {
        let started = Instant::now();
        let Err(ending) = Mirror::<K>::run(source, snapshot, &share).await;
        let kind = K::URL_PATH_SEGMENT;
        match ending {
            // A refusal may pass, so it takes away no objects that are held.
            Ending::ListFailed(error)
                if K::IS_OPTIONAL
                    && (has_code(&error, 404)
                        || (has_code(&error, 403) && count_held::<K>(snapshot) == 0)) =>
            {
                set_absent::<K>(snapshot);
                share.set_used(0);
                tokio::time::sleep(ABSENCE_INTERVAL).await;
                continue;
            }
            // The list that follows finds out whether the kind is gone.
            Ending::WatchFailed(error) if K::IS_OPTIONAL && has_code(&error, 404) => {}
            // A quiet watch usually ends like this, when the server has compacted its version away.
            Ending::WatchFailed(error) if has_code(&error, 410) => {}
            Ending::ListFailed(error) | Ending::WatchFailed(error) => {
                let namespace = &source.namespace;
                let error = format!("cannot watch {kind} in {namespace}: {}", describe(&error));
                set_error(snapshot, kind, Some(error));
            }
            Ending::Breach(breach) => {
                if snapshot.send_if_modified(|snapshot| breach.report::<K>(snapshot)) {
                    tracing::warn!(namespace = %source.namespace, kind, "a member is over a limit");
                }
                if count_held::<K>(snapshot) == 0 {
                    share.set_used(0);
                }
            }
            Ending::MayHaveRoom => {}
        }
        if started.elapsed() > HEALTHY_AFTER {
            delays = BACKOFF.build();
        }
        tokio::time::sleep(delays.next().expect("the backoff has no end")).await;
    }
}

/// Records that the namespace has no objects of an optional kind.
pub(super) fn set_absent<K: Followed>(snapshot: &watch::Sender<Snapshot>) {
    snapshot.send_if_modified(|snapshot| {
        let before = K::slot_in(snapshot).replace(BTreeMap::new());
        let had_error = snapshot.errors.remove(K::URL_PATH_SEGMENT).is_some();
        let had_breach = snapshot.breaches.remove(K::URL_PATH_SEGMENT).is_some();
        had_error || had_breach || before.is_none_or(|objects| !objects.is_empty())
    });
}

fn count_held<K: Followed>(snapshot: &watch::Sender<Snapshot>) -> usize {
    let mut held = 0;
    snapshot.send_if_modified(|snapshot| {
        held = K::slot_in(snapshot).as_ref().map_or(0, BTreeMap::len);
        false
    });
    held
}

impl<'a, K: Followed> Mirror<'a, K> {
    async fn run(
        source: &'a Source,
        snapshot: &'a watch::Sender<Snapshot>,
        share: &'a Share,
    ) -> Result<Infallible, Ending> {
        let mut list = List::new(&source.client, &source.namespace);
        let mut ledger = Ledger::<K>::default();
        let mut objects = BTreeMap::new();
        let mut relist_pause = Duration::ZERO;
        while let Some(observed) = list.next().await.map_err(Ending::ListFailed)? {
            relist_pause += RELIST_PAUSE_PER_OBJECT;
            ledger.put(&mut objects, observed, share).map_err(Ending::Breach)?;
        }
        let version = list.into_version().map_err(Ending::ListFailed)?;
        snapshot.send_modify(|snapshot| {
            *K::slot_in(snapshot) = Some(objects);
            snapshot.errors.remove(K::URL_PATH_SEGMENT);
            ledger.report(snapshot);
        });
        let ledger = Mutex::new(ledger);
        let mirror = Self { source, snapshot, share, ledger, has_seen_deletion: false.into() };
        tokio::select! {
            ending = mirror.keep_watching(version) => ending,
            ending = mirror.keep_reviewing(relist_pause) => ending,
        }
    }

    async fn keep_watching(&self, mut version: String) -> Result<Infallible, Ending> {
        let Source { client, namespace, .. } = self.source;
        loop {
            let opened = Instant::now();
            let mut watch =
                Watch::open::<K>(client, namespace, &version).await.map_err(Ending::WatchFailed)?;
            while let Some(event) = watch.next().await.map_err(Ending::WatchFailed)? {
                if let Some(latest) = self.apply(event)? {
                    version = latest;
                }
            }
            tokio::time::sleep_until(opened + MIN_PAUSE).await;
        }
    }

    /// Returns the event's resource version.
    fn apply(&self, event: Event<K>) -> Result<Option<String>, Ending> {
        match event {
            Event::Put(mut observed) => {
                let version = observed.version.take();
                self.change(|ledger, objects| ledger.put(objects, observed, self.share))?;
                Ok(version)
            }
            Event::Deleted(metadata) => {
                let name = metadata.name.unwrap_or_default();
                self.change(|ledger, objects| Ok(ledger.remove(objects, &name)))?;
                let may_have_room = self.ledger.lock().has_shortage();
                self.has_seen_deletion.store(may_have_room, Ordering::Relaxed);
                Ok(metadata.resource_version)
            }
            Event::Bookmark(metadata) => Ok(metadata.resource_version),
        }
    }

    /// Nothing is kept of the objects that were left out, so only a new list can show that they are gone.
    async fn keep_reviewing(&self, relist_pause: Duration) -> Result<Infallible, Ending> {
        let listed = Instant::now();
        loop {
            tokio::time::sleep(REVIEW_INTERVAL).await;
            self.change(|ledger, objects| ledger.fit(objects, self.share))?;
            let age = listed.elapsed();
            let is_due = age >= MAX_RELIST_PAUSE
                || (age >= relist_pause && self.has_seen_deletion.load(Ordering::Relaxed));
            if is_due && self.ledger.lock().has_shortage() {
                return Err(Ending::MayHaveRoom);
            }
        }
    }

    fn change(
        &self,
        change: impl FnOnce(&mut Ledger<K>, &mut Objects<K>) -> Result<bool, Breach>,
    ) -> Result<(), Ending> {
        let mut ledger = self.ledger.lock();
        let mut outcome = Ok(());
        self.snapshot.send_if_modified(|snapshot| {
            match change(&mut ledger, K::slot_in(snapshot).get_or_insert_default()) {
                Ok(has_changed) => ledger.report(snapshot) || has_changed,
                Err(breach) => {
                    outcome = Err(Ending::Breach(breach));
                    false
                }
            }
        });
        outcome
    }
}
