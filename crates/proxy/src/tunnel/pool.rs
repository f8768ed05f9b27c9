//! A proxy's tunnels to others, by the identity and the pod that they were verified to reach.
//!
//! Each worker uses the tunnels that it has dialled. They are in one table, so that the workers take turns
//! at dialling, and share what they learn of a far end.

use std::{
    collections::HashMap,
    io,
    net::SocketAddr,
    pin::Pin,
    sync::{Arc, OnceLock},
    time::Duration,
};

use borough_api::v1::GatewayFault;
use borough_pki::{
    Principal,
    tls::{Expected, Keyring},
};
use parking_lot::Mutex;
use tokio::{net::TcpStream, sync::Semaphore, time::Instant};

use super::{Open, Resources, Session, Socket, Tunnel, spread::Spread};
use crate::workers::WorkerId;

const TIDY_INTERVAL: Duration = Duration::from_secs(10);
/// A replica of the gateway that could not be reached is tried last for this long.
const SUSPICION: Duration = Duration::from_secs(10);

/// The way to pods for a proxy that cannot dial their addresses, as that of `borough connect` cannot.
pub(crate) trait Detour: Send + Sync {
    /// A socket that leads to the tunnel port of a pod, or of a replica of the gateway.
    fn dial(self: Arc<Self>, pod: &Expected) -> Detouring;

    /// Takes note of a tunnel to a pod that has been dialled.
    fn note(&self, tunnel: &Arc<Tunnel>);
}

pub(crate) type Detouring = Pin<Box<dyn Future<Output = io::Result<TcpStream>> + Send>>;

/// Locked when a connection opens, and never for a request.
#[cfg_attr(test, derive(Default))]
pub(crate) struct Pool {
    pub(crate) resources: Resources,
    pub(crate) detour: Option<Arc<dyn Detour>>,
    tunnels: Mutex<HashMap<Expected, Vec<Pooled>>>,
    dials: Mutex<HashMap<Expected, Arc<Dials>>>,
    /// When each replica of the gateway last failed.
    pub(super) failed_gateways: Arc<Mutex<HashMap<Expected, Instant>>>,
}

struct Pooled {
    tunnel: Arc<Tunnel>,
    /// The one that runs its driver.
    worker: WorkerId,
}

/// The dials of one pod.
struct Dials {
    turns: Semaphore,
    /// Set if one has failed on its way through the gateways.
    fault: OnceLock<GatewayFault>,
}

impl Pool {
    pub(crate) fn new(resources: Resources) -> Self {
        Self {
            resources,
            detour: None,
            tunnels: Mutex::default(),
            dials: Mutex::default(),
            failed_gateways: Arc::default(),
        }
    }

    /// The one place where a proxy dials another proxy, or its gateway.
    pub(super) async fn connect(&self, pod: &Expected, address: SocketAddr) -> io::Result<Socket> {
        Socket::of(match self.detour.clone() {
            Some(detour) => detour.dial(pod).await?,
            None => TcpStream::connect(address).await?,
        })
    }

    pub(crate) async fn keep_tidy(&self) -> ! {
        loop {
            tokio::time::sleep(TIDY_INTERVAL).await;
            self.dials.lock().retain(|_, dials| Arc::strong_count(dials) > 1);
            self.failed_gateways.lock().retain(|_, since| since.elapsed() < SUSPICION);
            self.tunnels.lock().retain(|_, tunnels| {
                tunnels.retain(|pooled| pooled.tunnel.mux.lock().is_open());
                !tunnels.is_empty()
            });
        }
    }

    pub(super) fn add(&self, peer: Expected, tunnel: Arc<Tunnel>) {
        if let Some(detour) = &self.detour {
            detour.note(&tunnel);
        }
        let pooled = Pooled { tunnel, worker: WorkerId::current() };
        self.tunnels.lock().entry(peer).or_default().push(pooled);
    }

    /// `None` if a tunnel should be dialled for it.
    pub(super) fn open(&self, peer: &Expected, keyring: &Keyring, open: &Open) -> Option<Session> {
        // Each tunnel on a detour costs the plane a splice.
        self.open_with(peer, keyring, open, self.detour.is_some())
    }

    /// For a peer that cannot be dialled. Any worker's tunnel will do.
    pub(super) fn open_on_any(
        &self,
        peer: &Expected,
        keyring: &Keyring,
        open: &Open,
    ) -> Option<Session> {
        self.open_with(peer, keyring, open, true)
    }

    /// Takes the oldest tunnel with room, so that the extra tunnels of a burst fall idle and close. While
    /// the far end uses several workers, it takes the emptiest.
    fn open_with(
        &self,
        peer: &Expected,
        keyring: &Keyring,
        open: &Open,
        is_settled: bool,
    ) -> Option<Session> {
        let mut tunnels = self.tunnels.lock();
        let tunnels = tunnels.get_mut(peer)?;
        for distrusted in tunnels.extract_if(.., |pooled| !pooled.tunnel.is_still_trusted(keyring))
        {
            distrusted.tunnel.mux.lock().retire();
        }
        let mut spread = Spread::new(is_settled);
        for Pooled { tunnel, .. } in tunnels.iter() {
            let mux = tunnel.mux.lock();
            if mux.is_open() {
                spread.add(mux.far_workers(), tunnel.is_draining());
            }
        }
        let own = tunnels.iter().filter(|pooled| spread.may_use(pooled.worker));
        let mut calm = own.filter_map(|Pooled { tunnel, .. }| {
            let mux = tunnel.mux.lock();
            (mux.is_open() && !mux.moves_bulk()).then(|| (mux.session_count(), tunnel))
        });
        if !spread.has_several_workers() {
            return calm.find_map(|(_, tunnel)| tunnel.open(open));
        }
        let (sessions, emptiest) = calm.min_by_key(|(sessions, _)| *sessions)?;
        if spread.wants_another(sessions) { None } else { emptiest.open(open) }
    }

    /// Retires every tunnel to `peer`, as what broke one has most likely broken the others. If `failed`
    /// has already left the pool, those in it are newer, and stay.
    pub(super) fn give_up(&self, peer: &Expected, failed: &Arc<Tunnel>) {
        let mut tunnels = self.tunnels.lock();
        let has_failed =
            |all: &&mut Vec<Pooled>| all.iter().any(|pooled| Arc::ptr_eq(&pooled.tunnel, failed));
        for Pooled { tunnel, .. } in
            tunnels.get_mut(peer).filter(has_failed).map(std::mem::take).unwrap_or_default()
        {
            tunnel.mux.lock().retire();
        }
    }

    /// The replicas of the gateway to which a tunnel is open.
    pub(super) fn open_gateways(&self) -> Vec<Expected> {
        let tunnels = self.tunnels.lock();
        let open = tunnels.iter().filter(|(peer, tunnels)| {
            peer.id.principal == Principal::Gateway
                && tunnels.iter().any(|pooled| pooled.tunnel.mux.lock().is_open())
        });
        open.map(|(peer, _)| peer.clone()).collect()
    }

    /// Whether this replica of the gateway has failed lately, or has said that it is stopping.
    pub(super) fn avoids_gateway(&self, replica: &Expected) -> bool {
        let failed_at = self.failed_gateways.lock().get(replica).copied();
        let is_draining =
            |tunnels: &Vec<Pooled>| tunnels.iter().any(|pooled| pooled.tunnel.is_draining());
        failed_at.is_some_and(|since| since.elapsed() < SUSPICION)
            || self.tunnels.lock().get(replica).is_some_and(is_draining)
    }

    /// Runs `dial` once no other to that pod is under way. When one fails, so do those that wait, and
    /// their connections go on to another endpoint.
    pub(super) async fn in_turn<T>(
        &self,
        peer: &Expected,
        dial: impl Future<Output = io::Result<T>>,
    ) -> io::Result<T> {
        let new = || Arc::new(Dials { turns: Semaphore::new(1), fault: OnceLock::new() });
        let dials = self.dials.lock().entry(peer.clone()).or_insert_with(new).clone();
        let _turn = dials.turns.acquire().await.map_err(|_| match dials.fault.get() {
            Some(fault) => io::Error::from(*fault),
            None => io::Error::other("another dial of that pod has just failed"),
        })?;
        dial.await.inspect_err(|error| {
            self.dials.lock().retain(|_, other| !Arc::ptr_eq(other, &dials));
            if let Some(fault) = GatewayFault::of(error) {
                dials.fault.get_or_init(|| fault);
            }
            dials.turns.close();
        })
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

    use tokio::{task::JoinSet, time::Instant};

    use super::*;

    /// How many of 100 dials, each a second long, were tried, and how many seconds all took.
    async fn burst(pool: &Arc<Pool>, outcome: Result<(), io::ErrorKind>) -> (usize, u64) {
        let tried = Arc::new(AtomicUsize::new(0));
        let started = Instant::now();
        let mut dials = JoinSet::new();
        for _ in 0..100 {
            let pool = pool.clone();
            let tried = tried.clone();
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
        assert_eq!(burst(&pool, Err(io::ErrorKind::TimedOut)).await, (1, 1));
        assert_eq!(burst(&pool, Ok(())).await, (100, 100));
    }
}
