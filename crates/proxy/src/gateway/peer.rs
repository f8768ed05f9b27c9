//! One peer: what it may reach, its share of this gateway, and how its links fare.

use std::{
    net::IpAddr,
    num::NonZeroU32,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use borough_api::{
    keyed_semaphore::KeyedSemaphore,
    text,
    v1::{GatewayPeer, GatewayPeerReport, LinkFailure, PathTest},
};
use borough_config::{Namespace, TrustDomain};
use governor::{DefaultDirectRateLimiter, DefaultKeyedRateLimiter, Quota, RateLimiter};
use parking_lot::Mutex;
use tokio::sync::{Semaphore, watch};
use tokio_util::sync::CancellationToken;

use super::{
    context::{Context, spawn_until},
    grants::Grants,
    links::Links,
};
use crate::tunnel::Resources;

/// All peers reach the plane from this gateway's address, and the plane limits handshakes by address.
const MAX_PLANE_STREAMS: usize = 16;
const PLANE_STREAM_RATE: Quota =
    Quota::per_second(NonZeroU32::new(10).unwrap()).allow_burst(NonZeroU32::new(20).unwrap());
/// So does a pod's proxy, which drops the oldest when it has 256. At this rate of new streams to one
/// pod, a peer cannot push out the handshake of another.
const POD_STREAM_RATE: Quota =
    Quota::per_second(NonZeroU32::new(200).unwrap()).allow_burst(NonZeroU32::new(50).unwrap());

pub(super) struct Peer {
    pub(super) domain: TrustDomain,
    pub(super) context: Arc<Context>,
    pub(super) settings: Mutex<Arc<GatewayPeer>>,
    pub(super) grants: watch::Sender<Grants>,
    pub(super) links: Links,
    pub(super) share: Share,
    pub(super) counters: Counters,
    pub(super) tests: Mutex<Vec<PathTest>>,
    /// Fires when the plane lists it no longer, or the gateway has stopped.
    pub(super) removed: CancellationToken,
    failure: Mutex<Option<LinkFailure>>,
    last_refusal: Mutex<String>,
}

/// Each peer has its own, so that none can use up another's. Memory is shared by the budget.
pub(super) struct Share {
    pub(super) resources: Resources,
    pub(super) links: Arc<Semaphore>,
    pub(super) streams_to_pods: Semaphore,
    pub(super) streams_to_plane: Semaphore,
    pub(super) plane_rate: DefaultDirectRateLimiter,
    /// By the pod's address.
    pub(super) pod_rates: DefaultKeyedRateLimiter<IpAddr>,
    /// By the caller's namespace. The plane has none.
    pub(super) streams_to_peer: KeyedSemaphore<Option<Namespace>>,
}

#[derive(Default)]
pub(super) struct Counters {
    open: AtomicU64,
    opened: AtomicU64,
    refused: AtomicU64,
    pub(super) sent_bytes: AtomicU64,
    pub(super) received_bytes: AtomicU64,
}

/// Counts a stream as open until it is dropped.
pub(super) struct Counted<'a>(&'a Counters);

impl Peer {
    pub(super) fn new(domain: TrustDomain, context: Arc<Context>) -> Self {
        let share = Share {
            resources: context.resources.clone().with_own_reserve(),
            links: Arc::new(Semaphore::new(context.links_per_peer)),
            streams_to_pods: Semaphore::new(context.streams_per_peer),
            streams_to_plane: Semaphore::new(MAX_PLANE_STREAMS),
            plane_rate: RateLimiter::direct(PLANE_STREAM_RATE),
            pod_rates: RateLimiter::keyed(POD_STREAM_RATE),
            streams_to_peer: KeyedSemaphore::new(context.streams_per_peer.div_ceil(2)),
        };
        Self {
            domain,
            removed: context.ended.child_token(),
            context,
            settings: Mutex::default(),
            grants: watch::Sender::default(),
            links: Links::default(),
            share,
            counters: Counters::default(),
            tests: Mutex::default(),
            failure: Mutex::default(),
            last_refusal: Mutex::default(),
        }
    }

    pub(super) fn settings(&self) -> Arc<GatewayPeer> {
        self.settings.lock().clone()
    }

    /// The task ends when the peer is removed.
    pub(super) fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        spawn_until(self.removed.clone(), task);
    }

    /// Logs one line for each new kind of failure.
    pub(super) fn note_failure(&self, failure: LinkFailure) {
        let mut last = self.failure.lock();
        if last.as_ref().is_none_or(|last| last.kind != failure.kind) {
            tracing::warn!(peer = %self.domain, cause = failure.detail, "cannot make a link");
        }
        *last = Some(failure);
    }

    pub(super) fn clear_failure(&self) {
        *self.failure.lock() = None;
    }

    /// `cause` may quote the peer.
    pub(super) fn note_refusal(&self, cause: &str) {
        let cause = text::printable(cause);
        tracing::debug!(peer = %self.domain, cause, "refused a stream");
        self.counters.refused.fetch_add(1, Relaxed);
        *self.last_refusal.lock() = cause;
    }

    pub(super) fn report(&self) -> GatewayPeerReport {
        GatewayPeerReport {
            trust_domain: self.domain.to_string(),
            links: self.links.report(),
            failure: self.failure.lock().clone(),
            tests: self.tests.lock().clone(),
            streams_open: self.counters.open.load(Relaxed),
            streams_opened: self.counters.opened.load(Relaxed),
            streams_refused: self.counters.refused.load(Relaxed),
            last_refusal: self.last_refusal.lock().clone(),
            sent_bytes: self.counters.sent_bytes.load(Relaxed),
            received_bytes: self.counters.received_bytes.load(Relaxed),
        }
    }
}

impl Counters {
    pub(super) fn count_stream(&self) -> Counted<'_> {
        self.opened.fetch_add(1, Relaxed);
        self.open.fetch_add(1, Relaxed);
        Counted(self)
    }
}

impl Drop for Counted<'_> {
    fn drop(&mut self) {
        self.0.open.fetch_sub(1, Relaxed);
    }
}
