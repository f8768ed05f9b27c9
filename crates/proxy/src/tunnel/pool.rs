//! Idle tunnels, by the identity and the pod that they were verified to reach.

use std::{collections::HashMap, sync::Arc, time::Duration};

use borough_pki::tls::Expected;
use parking_lot::Mutex;
use tokio::{sync::Semaphore, time::Instant};

use super::{MAX_DIALS_PER_POD, Tunnel};

const IDLE_LIMIT: Duration = Duration::from_secs(20);
const MAX_IDLE_PER_POD: usize = 128;

/// Locked when a connection opens or closes, and never for a request.
#[derive(Default)]
pub(crate) struct Pool {
    idle: Mutex<HashMap<Expected, Vec<Idle>>>,
    dials: Mutex<HashMap<Expected, Arc<Semaphore>>>,
}

struct Idle {
    tunnel: Box<Tunnel>,
    since: Instant,
}

impl Pool {
    pub(crate) fn put(&self, tunnel: Box<Tunnel>) {
        let peer = Expected { id: tunnel.peer.id.clone(), pod_uid: tunnel.peer.pod_uid.clone() };
        let mut idle = self.idle.lock();
        let tunnels = idle.entry(peer).or_default();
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

    /// The turns at dialling one pod.
    pub(super) fn dials(&self, peer: &Expected) -> Arc<Semaphore> {
        self.dials
            .lock()
            .entry(peer.clone())
            .or_insert_with(|| Arc::new(Semaphore::new(MAX_DIALS_PER_POD)))
            .clone()
    }

    /// When the newest is no good, the older ones are no better.
    pub(super) fn forget(&self, peer: &Expected) {
        self.idle.lock().remove(peer);
    }
}
