//! Listeners for the dials that the preloaded library asks about: of a literal address, or of a
//! name's address at a port that the proxy does not hold.

use std::{
    collections::HashMap,
    net::{IpAddr, SocketAddr, SocketAddrV4},
    time::Duration,
};

use borough_api::listen;
use tokio::time::Instant;
use tokio_util::task::AbortOnDropHandle;

use super::{Capture, names::Meshed};
use crate::outbound::{self, Route};

const MAX_DETOURS: usize = 1024;
/// The dial follows its question at once.
const IDLE_LIMIT: Duration = Duration::from_secs(60);

pub(super) type Detours = HashMap<Route, Detour>;

pub(super) struct Detour {
    address: SocketAddrV4,
    asked: Instant,
    _serving: AbortOnDropHandle<()>,
}

impl Capture {
    /// Where to dial instead. `None` to dial `address` itself.
    pub(crate) fn detour(&self, address: SocketAddr) -> Option<SocketAddrV4> {
        let route = self
            .route_to(address)
            .filter(|route| !matches!(route, Route::Outside(_)) && !self.holds(address))?;
        let mut detours = self.detours.lock();
        if let Some(detour) = detours.get_mut(&route) {
            detour.asked = Instant::now();
            return Some(detour.address);
        }
        let listener = (detours.len() < MAX_DETOURS)
            .then(|| listen::bind((self.mesh.config.dns_address.ip(), 0).into()))?
            .ok()?;
        let SocketAddr::V4(address) = listener.local_addr().ok()? else { return None };
        let _serving = AbortOnDropHandle::new(tokio::spawn(outbound::serve(
            listener,
            self.mesh.clone(),
            route.clone(),
        )));
        detours.insert(route, Detour { address, asked: Instant::now(), _serving });
        Some(address)
    }

    pub(crate) fn close_idle_detours(&self) {
        self.detours.lock().retain(|_, detour| detour.asked.elapsed() < IDLE_LIMIT);
    }

    fn holds(&self, address: SocketAddr) -> bool {
        let (IpAddr::V4(ip), state) = (address.ip(), self.state.lock()) else { return false };
        let held = state.book.name_at(ip).and_then(|line| state.held.get(&Meshed::of_line(line)));
        held.is_some_and(|held| held.listeners.contains_key(&address.port().into()))
    }
}
