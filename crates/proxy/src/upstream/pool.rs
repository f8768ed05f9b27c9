//! Idle HTTP/1 connections to the endpoints of one destination.
//!
//! Each of the app's connections keeps the upstream connection that it last used. When its next request
//! goes to another endpoint, it trades that for one from the pool. The app's connections own the pool,
//! so when the last of them closes, the servers are left with no connection, as with no mesh. Only those
//! that are [kept](super::kept) for the app's next connections delay that, by a moment.
//!
//! A pool belongs to the calling pod's proxy, so all its connections have one caller's identity. Each
//! worker has its own, so that a request never waits for another worker's tunnel.

use std::{
    collections::HashMap,
    sync::{Arc, Once, Weak},
    time::Duration,
};

use parking_lot::Mutex;
use tokio::time::Instant;

use super::{connection::Upstream, kept::Kept};
use crate::balance::Host;

/// A connection that no request has needed for this long is not used again.
const IDLE_LIMIT: Duration = Duration::from_secs(10);
/// A request is lost if it crosses the close of a server that no proxy speaks for. So a connection to
/// such a server is used only while it is younger than any server's own idle limit.
const UNREPORTED_IDLE_LIMIT: Duration = Duration::from_millis(500);
const SWEEP_INTERVAL: Duration = Duration::from_secs(5);

pub(crate) struct Pool {
    /// The newest is last. The key is the host's pointer, which cannot be reused while a connection
    /// holds that host.
    idle: Mutex<HashMap<usize, Vec<Upstream>>>,
    sweeper: Once,
    kept: Mutex<Kept>,
}

impl Pool {
    pub(crate) fn start() -> Arc<Self> {
        Arc::new(Self { idle: Mutex::default(), sweeper: Once::new(), kept: Mutex::default() })
    }

    /// The newest connection to `host` that is still open, so that a surplus grows old and closes.
    pub(crate) fn take(&self, host: &Arc<Host>) -> Option<Upstream> {
        let mut idle = self.idle.lock();
        let connections = idle.get_mut(&key(host))?;
        while let Some(mut upstream) = connections.pop() {
            if is_usable(&mut upstream) {
                return Some(upstream);
            }
            upstream.close_in_background();
        }
        None
    }

    /// Keeps the connection, unless its host has left or has one for each of the pool's users already.
    pub(crate) fn put(self: &Arc<Self>, upstream: Upstream) {
        let Some(host) = upstream.meters.host.as_ref().filter(|host| !host.is_gone()) else {
            return upstream.close_in_background();
        };
        self.sweeper.call_once(|| drop(tokio::spawn(keep_swept(Arc::downgrade(self)))));
        let mut idle = self.idle.lock();
        let connections = idle.entry(key(host)).or_default();
        if connections.len() < Arc::strong_count(self) {
            connections.push(upstream);
        } else {
            upstream.close_in_background();
        }
    }

    /// Keeps a connection whose client has gone for the app's next one, or else returns it.
    pub(crate) fn keep(self: &Arc<Self>, upstream: Upstream) -> Option<Upstream> {
        let mut kept = self.kept.lock();
        let unwanted = kept.put(upstream);
        if unwanted.is_none() && !std::mem::replace(&mut kept.is_watched, true) {
            tokio::spawn(expire_kept(self.clone()));
        }
        unwanted
    }

    pub(super) fn kept_until(&self) -> Option<Instant> {
        self.kept.lock().waits_until()
    }

    /// A kept connection to `host`, which from now on counts as the new client's.
    pub(crate) fn take_kept(&self, host: &Arc<Host>) -> Option<Upstream> {
        let is_to_host = |upstream: &Upstream| {
            upstream.meters.host.as_ref().is_some_and(|own| Arc::ptr_eq(own, host))
        };
        self.kept.lock().take(is_to_host)
    }

    fn sweep(&self) {
        let is_spent = |upstream: &mut Upstream| !is_usable(upstream);
        self.idle.lock().retain(|_, connections| {
            connections.extract_if(.., is_spent).for_each(Upstream::close_in_background);
            !connections.is_empty()
        });
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        for (_, connections) in self.idle.get_mut().drain() {
            connections.into_iter().for_each(Upstream::close_in_background);
        }
    }
}

fn is_usable(upstream: &mut Upstream) -> bool {
    let limit = if upstream.reports_idle_close { IDLE_LIMIT } else { UNREPORTED_IDLE_LIMIT };
    upstream.idle_since.is_some_and(|since| since.elapsed() < limit) && upstream.can_take_request()
}

fn key(host: &Arc<Host>) -> usize {
    Arc::as_ptr(host).addr()
}

async fn keep_swept(pool: Weak<Pool>) {
    loop {
        tokio::time::sleep(SWEEP_INTERVAL).await;
        let Some(pool) = pool.upgrade() else { return };
        pool.sweep();
    }
}

/// It holds the pool, which may have no other owner between two of the app's connections.
async fn expire_kept(pool: Arc<Pool>) {
    loop {
        let Some(next) = pool.kept.lock().expire() else { return };
        tokio::time::sleep_until(next).await;
    }
}
