//! The upstream connections of one client connection. No other client uses them, so that the stalled
//! streams of one client cannot hold up another's.

use std::{collections::VecDeque, io, sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::{sync::OnceCell, time::Instant};

use super::connection::Connection;
use crate::{
    balance::{Attempts, Host, better_of},
    upstream::Dialer,
};

/// This bounds the memory of one client connection to a large Service.
const MAX_CONNECTIONS: usize = 32;
/// At that limit, the oldest connection gives way to another endpoint this often. So every endpoint gets
/// its share in time, also one that was added after the client connected.
const ROTATION_INTERVAL: Duration = Duration::from_millis(250);

pub(super) enum Upstreams {
    /// A Policy refuses all that this caller could send.
    None,
    /// Every request goes to one server, whose fate the client shares.
    Only(Arc<Connection>),
    Balanced(Mutex<ConnectionSet>),
}

pub(super) struct ConnectionSet {
    /// The oldest is first.
    slots: VecDeque<(Arc<Host>, Slot)>,
    rotated_at: Instant,
}

/// Empty while it is being dialled, so that the requests of a burst share one dial.
type Slot = Arc<OnceCell<Result<Arc<Connection>, String>>>;

impl Upstreams {
    pub(super) fn new(first: Option<Arc<Connection>>, dialer: Option<&Dialer>) -> Self {
        let is_balanced = dialer.is_some_and(|dialer| dialer.balancer.spreads_requests());
        let slot = match first {
            Some(first) if !is_balanced => return Self::Only(first),
            None if dialer.is_none() => return Self::None,
            Some(first) => first.meters.host.clone().map(|host| (host, Arc::new(Ok(first).into()))),
            None => None,
        };
        let slots = VecDeque::from_iter(slot);
        Self::Balanced(Mutex::new(ConnectionSet { slots, rotated_at: Instant::now() }))
    }

    pub(super) fn only(&self) -> Option<&Arc<Connection>> {
        match self {
            Self::Only(connection) => Some(connection),
            Self::None | Self::Balanced(_) => None,
        }
    }

    /// `None` if no endpoint can be reached.
    pub(super) async fn check_out(
        &self,
        dialer: Option<&Dialer>,
        attempts: &Attempts,
    ) -> Option<Arc<Connection>> {
        let (Self::Balanced(set), Some(dialer)) = (self, dialer) else {
            return self.only().cloned();
        };
        let mut search = dialer.search();
        loop {
            let chosen = {
                let mut set = set.lock();
                set.drop_closed();
                let wants_open = set.wants_open();
                let rank = |host: &Arc<Host>| {
                    let is_unwanted = wants_open.is_some_and(|open| set.has(host) != open);
                    2 * u8::from(attempts.has_tried(host)) + u8::from(is_unwanted)
                };
                let open = (wants_open == Some(true)).then(|| set.choose_open(attempts)).flatten();
                open.or_else(|| search.next(rank)).map(|host| (set.slot_for(&host), host))
            };
            let Some((slot, host)) = chosen else { break };
            // Boxed, so that a request does not carry the size of a handshake.
            match slot.get_or_init(|| Box::pin(dial(dialer, host.clone()))).await {
                Ok(connection) => return Some(connection.clone()),
                Err(cause) => search.note_failure(host, io::Error::other(cause.clone())),
            }
        }
        search.give_up();
        None
    }
}

async fn dial(dialer: &Dialer, host: Arc<Host>) -> Result<Arc<Connection>, String> {
    let connecting = async { Connection::start(dialer.dial(host).await?, Vec::new()).await };
    connecting.await.map_err(|error| error.to_string())
}

impl ConnectionSet {
    fn drop_closed(&mut self) {
        self.slots.retain(|(host, slot)| match slot.get() {
            _ if host.is_gone() => false,
            Some(Ok(connection)) => !connection.signals.closing.is_cancelled(),
            Some(Err(_)) => false,
            None => true,
        });
    }

    /// Whether the next request should go to a host that has a connection, or to one that has none.
    /// `None` while there is room for any.
    fn wants_open(&mut self) -> Option<bool> {
        if self.slots.len() < MAX_CONNECTIONS {
            return None;
        }
        let is_rotation_due = self.rotated_at.elapsed() >= ROTATION_INTERVAL;
        if is_rotation_due {
            self.rotated_at = Instant::now();
        }
        Some(!is_rotation_due)
    }

    /// Chooses between two hosts that have a connection, without looking at the rest of a large Service.
    /// `None` if either is unfit.
    fn choose_open(&self, attempts: &Attempts) -> Option<Arc<Host>> {
        let pick = || {
            let (host, slot) = fastrand::choice(&self.slots)?;
            (slot.initialized() && host.is_healthy() && !attempts.has_tried(host)).then_some(host)
        };
        Some(better_of([pick()?, pick()?]).clone())
    }

    fn has(&self, host: &Arc<Host>) -> bool {
        self.slots.iter().any(|(known, _)| Arc::ptr_eq(known, host))
    }

    /// A connection that gives way stays open until its streams have ended.
    fn slot_for(&mut self, host: &Arc<Host>) -> Slot {
        if let Some((_, slot)) = self.slots.iter().find(|(known, _)| Arc::ptr_eq(known, host)) {
            return slot.clone();
        }
        if self.slots.len() >= MAX_CONNECTIONS {
            self.slots.pop_front();
        }
        let slot = Slot::default();
        self.slots.push_back((host.clone(), slot.clone()));
        slot
    }
}
