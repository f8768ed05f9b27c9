//! The servers of one client's connection. They are its own, so that no client can stall another.

use std::{io, sync::Arc};

use parking_lot::Mutex;
use tokio::sync::OnceCell;

use super::backend::Backend;
use crate::outbound::{Dialer, Target};

/// Past this, a connection keeps to the endpoints that it has.
const MAX_BACKENDS: usize = 16;

pub(super) struct Backends {
    pub(super) dialer: Option<Dialer>,
    only: Option<Arc<Backend>>,
    open: Mutex<Vec<(Arc<Target>, Slot)>>,
}

/// Empty while it is being dialled.
type Slot = Arc<OnceCell<Result<Arc<Backend>, String>>>;

impl Backends {
    pub(super) fn new(first: Arc<Backend>, dialer: Option<Dialer>) -> Self {
        match first
            .meter
            .target
            .clone()
            .filter(|_| dialer.as_ref().is_some_and(Dialer::spreads_requests))
        {
            Some(target) => Self {
                dialer,
                only: None,
                open: Mutex::new(vec![(target, Arc::new(Ok(first).into()))]),
            },
            None => Self { dialer, only: Some(first), open: Mutex::default() },
        }
    }

    /// Set if requests are not balanced.
    pub(super) fn only(&self) -> Option<&Arc<Backend>> {
        self.only.as_ref()
    }

    /// One that was `tried` only if there is no other.
    pub(super) async fn choose(&self, tried: &[Arc<Target>]) -> io::Result<Arc<Backend>> {
        let Some(dialer) = self.dialer.as_ref().filter(|_| self.only.is_none()) else {
            return self.only.clone().ok_or(io::ErrorKind::NotConnected.into());
        };
        self.open.lock().retain(|(target, slot)| {
            !target.is_gone()
                && slot
                    .get()
                    .is_none_or(|it| it.as_ref().is_ok_and(|it| !it.signs.closing.is_cancelled()))
        });
        let reluctance = |target: &Arc<Target>| {
            let open = self.open.lock();
            let is_one_too_many = open.len() >= MAX_BACKENDS
                && !open.iter().any(|(known, _)| Arc::ptr_eq(known, target));
            2 * u8::from(tried.iter().any(|it| Arc::ptr_eq(it, target))) + u8::from(is_one_too_many)
        };
        dialer.first_reached(reluctance, |target| self.reach(dialer, target)).await
    }

    async fn reach(&self, dialer: &Dialer, target: Arc<Target>) -> io::Result<Arc<Backend>> {
        let slot = {
            let mut open = self.open.lock();
            let known = open
                .iter()
                .find(|(known, _)| Arc::ptr_eq(known, &target))
                .map(|(_, slot)| slot.clone());
            known.unwrap_or_else(|| open.push_mut((target.clone(), Slot::default())).1.clone())
        };
        let dial = async || Backend::start(dialer.dial(target).await?, Vec::new()).await;
        // Boxed, so that a request does not carry the size of a handshake.
        let dialled = slot
            .get_or_init(|| Box::pin(async { dial().await.map_err(|error| error.to_string()) }));
        dialled.await.clone().map_err(io::Error::other)
    }
}
