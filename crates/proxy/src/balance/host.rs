//! One port of one endpoint, which is what a connection is made to.

use std::sync::{
    Arc,
    atomic::{AtomicBool, AtomicU8, Ordering::Relaxed},
};

use arc_swap::{ArcSwap, Guard};
use borough_api::v1::Endpoint;
use parking_lot::{Mutex, MutexGuard};

use super::{load::Load, reuse::Reuse, tier::Tier};
use crate::view::Destination;

pub(crate) struct Host {
    /// Its pod, address and identity never change. The other fields may.
    endpoint: ArcSwap<Endpoint>,
    pub(crate) port: u16,
    /// False for a pod with no proxy, and for a port that its proxy does not open.
    pub(crate) is_meshed: bool,
    /// Set if it is not one of the Service's own endpoints, but one of this fallback's.
    pub(crate) fallback: Option<Arc<Destination>>,
    tier: AtomicU8,
    load: Mutex<Load>,
    reuse: Mutex<Reuse>,
    is_gone: AtomicBool,
}

impl Host {
    pub(super) fn new(
        endpoint: &Endpoint,
        port: u16,
        is_meshed: bool,
        fallback: Option<Arc<Destination>>,
    ) -> Arc<Self> {
        Arc::new(Self {
            endpoint: ArcSwap::from_pointee(endpoint.clone()),
            port,
            is_meshed,
            fallback,
            tier: Tier::PREFERRED.0.into(),
            load: Mutex::default(),
            reuse: Mutex::default(),
            is_gone: false.into(),
        })
    }

    pub(crate) fn endpoint(&self) -> Guard<Arc<Endpoint>> {
        self.endpoint.load()
    }

    pub(crate) fn load(&self) -> MutexGuard<'_, Load> {
        self.load.lock()
    }

    pub(crate) fn reuse(&self) -> MutexGuard<'_, Reuse> {
        self.reuse.lock()
    }

    /// Whether it has left its Service.
    pub(crate) fn is_gone(&self) -> bool {
        self.is_gone.load(Relaxed)
    }

    pub(crate) fn is_healthy(&self) -> bool {
        !self.is_gone() && !self.load().is_ejected()
    }

    /// Whether it gets calls only while better hosts are missing or failing. A connection must then
    /// choose again for each request, so that it goes back to those.
    pub(crate) fn is_spare(&self) -> bool {
        self.tier() != Tier::PREFERRED
    }

    pub(super) fn tier(&self) -> Tier {
        Tier(self.tier.load(Relaxed))
    }

    pub(super) fn set_tier(&self, tier: Tier) {
        self.tier.store(tier.0, Relaxed);
    }

    /// Whether its pod asks that this port be carried as plain TCP.
    pub(crate) fn is_opaque(&self) -> bool {
        self.endpoint().opaque_ports.contains(&self.port.into())
    }

    pub(crate) fn is_among(self: &Arc<Self>, hosts: &[Arc<Self>]) -> bool {
        hosts.iter().any(|other| Arc::ptr_eq(self, other))
    }

    pub(super) fn weight(&self) -> f64 {
        self.endpoint().weight.max(1).into()
    }

    /// Takes over the endpoint's new details, unless it is no longer the same server.
    pub(super) fn update(&self, endpoint: &Endpoint, port: u16, is_meshed: bool) -> bool {
        let known = self.endpoint();
        let is_same_server = known.address == endpoint.address
            && known.spiffe_id == endpoint.spiffe_id
            && self.port == port
            && self.is_meshed == is_meshed;
        if is_same_server && **known != *endpoint {
            self.endpoint.store(Arc::new(endpoint.clone()));
        }
        is_same_server
    }

    pub(super) fn mark_gone(&self) {
        self.is_gone.store(true, Relaxed);
    }
}
