//! Idle tunnels, by the identity and the pod that they were verified to reach.

use std::{collections::HashMap, io, sync::Arc, time::Duration};

use borough_pki::{Verified, tls::Expected};
use parking_lot::Mutex;
use rustls::ClientConfig;
use tokio::{sync::Semaphore, time::Instant};

use super::{MAX_DIALS_PER_POD, Shared, Tunnel, pod_of};

const IDLE_LIMIT: Duration = Duration::from_secs(20);
const MAX_IDLE_PER_POD: usize = 128;

/// Locked when a connection opens or closes, and never for a request.
#[derive(Default)]
pub(crate) struct Pool {
    idle: Mutex<HashMap<Expected, Vec<Idle>>>,
    dials: Mutex<HashMap<Expected, Arc<Semaphore>>>,
    pub(super) configs: Shared<ClientConfig>,
    pub(super) servers: Shared<Verified>,
}

struct Idle {
    tunnel: Box<Tunnel>,
    since: Instant,
}

impl Pool {
    pub(crate) fn put(&self, tunnel: Box<Tunnel>) {
        let mut idle = self.idle.lock();
        let tunnels = idle.entry(pod_of(tunnel.peer())).or_default();
        if tunnels.len() < MAX_IDLE_PER_POD {
            tunnels.push(Idle { tunnel, since: Instant::now() });
        }
    }

    pub(crate) async fn keep_tidy(&self) -> ! {
        loop {
            tokio::time::sleep(IDLE_LIMIT / 2).await;
            self.dials.lock().retain(|_, dials| Arc::strong_count(dials) > 1);
            self.idle.lock().retain(|_, tunnels| {
                tunnels.retain(|idle| idle.since.elapsed() < IDLE_LIMIT);
                !tunnels.is_empty()
            });
        }
    }

    /// The most recently used, so that the surplus of a burst grows old and closes.
    pub(super) fn take(&self, peer: &Expected) -> Option<Box<Tunnel>> {
        Some(self.idle.lock().get_mut(peer)?.pop()?.tunnel)
    }

    /// Runs `dial` once few others to that pod are under way. When one fails, so do those that wait,
    /// and their connections go on to another endpoint.
    pub(super) async fn in_turn<T>(
        &self,
        peer: &Expected,
        dial: impl Future<Output = io::Result<T>>,
    ) -> io::Result<T> {
        let new = || Arc::new(Semaphore::new(MAX_DIALS_PER_POD));
        let turns = self.dials.lock().entry(peer.clone()).or_insert_with(new).clone();
        let _turn = turns
            .acquire()
            .await
            .map_err(|_| io::Error::other("another dial of that pod has just failed"))?;
        dial.await.inspect_err(|_| {
            self.dials.lock().retain(|_, other| !Arc::ptr_eq(other, &turns));
            turns.close();
        })
    }

    /// When the newest is no good, the older ones are no better.
    pub(super) fn forget(&self, peer: &Expected) {
        self.idle.lock().remove(peer);
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

    use tokio::task::JoinSet;

    use super::*;

    /// How many of 100 dials, each a second long, were tried, and how many seconds all took.
    async fn burst(pool: &Arc<Pool>, outcome: Result<(), io::ErrorKind>) -> (usize, u64) {
        let (tried, started, mut dials) =
            (Arc::new(AtomicUsize::new(0)), Instant::now(), JoinSet::new());
        for _ in 0..100 {
            let (pool, tried) = (pool.clone(), tried.clone());
            let dial = async move {
                tried.fetch_add(1, Relaxed);
                tokio::time::sleep(Duration::from_secs(1)).await;
                Ok(outcome?)
            };
            dials.spawn(
                async move { pool.in_turn(&Expected::plane("a".parse().unwrap()), dial).await },
            );
        }
        assert!(dials.join_all().await.iter().all(|dial| dial.is_ok() == outcome.is_ok()));
        (tried.load(Relaxed), started.elapsed().as_secs())
    }

    #[tokio::test(start_paused = true)]
    async fn dials_take_turns_and_a_dead_pod_fails_its_whole_queue_at_once_and_no_later_one() {
        let pool = Arc::default();
        assert_eq!(burst(&pool, Err(io::ErrorKind::TimedOut)).await, (MAX_DIALS_PER_POD, 1));
        assert_eq!(burst(&pool, Ok(())).await, (100, 7));
    }
}
