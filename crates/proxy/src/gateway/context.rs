//! What all tasks of a gateway share.

use std::{
    io,
    num::NonZeroU32,
    sync::Arc,
    time::{Duration, SystemTime},
};

use borough_config::TrustDomain;
use borough_pki::{Verified, tls::Keyring};
use governor::{Quota, RateLimiter};
use tokio::{sync::watch, time::timeout};
use tokio_util::sync::CancellationToken;

use super::config::Config;
use crate::{io::when_woken, memory::Budget, tunnel::Resources, workers::Dispatcher};

/// Timers stand still while a VM is suspended, and the clock by which certificates expire does not.
const CLOCK_CHECK_INTERVAL: Duration = Duration::from_secs(10);

pub(super) struct Context {
    pub(super) keyring: Arc<Keyring>,
    pub(super) plane_address: String,
    pub(super) streams_per_peer: usize,
    pub(super) links_per_peer: usize,
    pub(super) connections_per_caller: usize,
    pub(super) budget: Budget,
    pub(super) resources: Resources,
    pub(super) dispatcher: Dispatcher,
    /// Is sent to after the keyring's trust has changed.
    pub(super) trust_changes: watch::Sender<()>,
    /// Fires when the gateway is told to stop.
    pub(super) stopping: CancellationToken,
    /// Fires a little later, when callers are to move away.
    pub(super) draining: CancellationToken,
    /// Fires when the gateway has stopped, and ends its tasks.
    pub(super) ended: CancellationToken,
}

/// Runs `task` on the current worker, until it is done or `end` fires.
pub(super) fn spawn_until(end: CancellationToken, task: impl Future<Output = ()> + Send + 'static) {
    // Boxed, as the task below would otherwise have room for it twice.
    let task = Box::pin(task);
    tokio::spawn(async move {
        tokio::select! {
            biased;
            () = when_woken(end.cancelled()) => {}
            () = task => {}
        }
    });
}

impl Context {
    pub(super) fn new(config: &Config, dispatcher: Dispatcher) -> Self {
        let warnings = RateLimiter::direct(Quota::per_minute(NonZeroU32::MIN));
        let budget = Budget::new(config.memory.clone(), move |caller| {
            if warnings.check().is_ok() {
                tracing::warn!(
                    ?caller,
                    "short of memory; closing the heaviest caller's connections"
                );
            }
        });
        Self {
            keyring: Arc::default(),
            plane_address: config.plane_address.clone(),
            streams_per_peer: config.streams_per_peer,
            links_per_peer: config.links_per_peer,
            connections_per_caller: config.connections_per_caller,
            resources: Resources::new(budget.clone()),
            budget,
            dispatcher,
            trust_changes: watch::Sender::new(()),
            stopping: CancellationToken::new(),
            draining: CancellationToken::new(),
            ended: CancellationToken::new(),
        }
    }

    pub(super) fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        spawn_until(self.ended.clone(), task);
    }

    pub(super) fn is_own(&self, domain: &TrustDomain) -> bool {
        let credential = self.keyring.credential.load();
        credential.as_ref().is_some_and(|own| own.holder().id.trust_domain == *domain)
    }

    /// Ends when an open connection to `far_end` has to be closed.
    pub(super) async fn until_distrusted(&self, far_end: &Verified) -> io::Error {
        let mut changes = self.trust_changes.subscribe();
        loop {
            let holds = far_end.holds_under(&self.keyring.trust.load());
            if let Err(distrust) = holds {
                return io::Error::new(io::ErrorKind::PermissionDenied, distrust);
            }
            // The sender is a part of `self`, so this cannot fail.
            let _ = changes.changed().await;
        }
    }

    /// Ends when the certificate of `far_end` has expired, or its root has been retired.
    pub(super) async fn until_outdated(&self, far_end: &Verified) {
        let mut changes = self.trust_changes.subscribe();
        while far_end.would_pass(&self.keyring.trust.load(), SystemTime::now()).is_ok() {
            let left = far_end.peer.not_after.duration_since(SystemTime::now()).unwrap_or_default();
            let wait = left.clamp(Duration::from_millis(10), CLOCK_CHECK_INTERVAL);
            let _ = timeout(wait, changes.changed()).await;
        }
    }
}
