//! The open taps: which proxies serve each, and the way from those proxies to its reader.

#[cfg(test)]
mod tests;

use std::{
    collections::{BTreeMap, HashMap},
    num::NonZeroU32,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
};

use borough_api::{
    hosts::HostLabel,
    text,
    v1::{
        Direction, Exchange, PodSet, RequestFilter, SharedTap, TapBatch, TapEvent, TapOrder,
        TapOrders, TapRequest, TapResponse, TappedRequest, tap_request::Peer,
        tap_response::Message,
    },
};
use borough_config::Namespace;
use governor::{DefaultDirectRateLimiter, Quota, RateLimiter};
use parking_lot::Mutex;
use tokio::sync::{mpsc, watch};

use crate::{
    access::{Credentials, StatPermit, TapPermit},
    directory::{Directory, PodEntry},
    error::RequestError,
    metrics::{
        call_end::{self, CallEnd},
        selector::{Kind, Scope},
    },
};

pub(crate) const MAX_TAPS_PER_NAMESPACE: usize = 32;
/// The limit for one caller, over all namespaces.
pub(crate) const MAX_TAPS_PER_CALLER: usize = 8;
/// The most events that are queued for a slow reader.
pub(crate) const BACKLOG: usize = 1024;
const DEFAULT_PER_SECOND: NonZeroU32 = NonZeroU32::new(100).expect("not zero");
const MAX_PER_SECOND: u32 = 1000;

pub(crate) type Reader = mpsc::Receiver<Result<TapResponse, RequestError>>;

#[derive(Default)]
pub(crate) struct Taps {
    open: watch::Sender<BTreeMap<u64, Arc<OpenTap>>>,
    /// The taps that are open at other replicas. A change is announced through `open`.
    remotes: Mutex<HashMap<u64, Vec<SharedTap>>>,
}

/// The taps of one other replica. This replica's proxies serve them until this is dropped.
pub(crate) struct RemoteTaps<'a> {
    taps: &'a Taps,
    id: u64,
}

impl RemoteTaps<'_> {
    pub(crate) fn replace(&self, taps: Vec<SharedTap>) {
        self.taps.remotes.lock().insert(self.id, taps);
        self.taps.open.send_modify(|_| ());
    }
}

impl Drop for RemoteTaps<'_> {
    fn drop(&mut self) {
        self.taps.remotes.lock().remove(&self.id);
        self.taps.open.send_modify(|_| ());
    }
}

pub(crate) struct OpenTap {
    pub(crate) id: u64,
    pub(crate) namespace: Namespace,
    /// The caller's latest credentials, which `Renew` replaces.
    pub(crate) credentials: Mutex<Credentials>,
    holder: Option<String>,
    pub(crate) out: mpsc::Sender<Result<TapResponse, RequestError>>,
    scope: Scope,
    filter: RequestFilter,
    per_second: NonZeroU32,
    limiter: DefaultDirectRateLimiter,
    dropped: AtomicU64,
}

impl Taps {
    /// Opens a tap, whose reader first gets `started`.
    pub(crate) fn open(
        &self,
        permit: &TapPermit,
        credentials: Credentials,
        request: TapRequest,
        directory: &Directory,
    ) -> Result<(Arc<OpenTap>, Reader), RequestError> {
        let (out, reader) = mpsc::channel(BACKLOG);
        let tap = Arc::new(OpenTap::new(permit, credentials, request, out)?);
        let Scope { target, peer } = &tap.scope;
        target.must_exist(directory)?;
        if let Some((_, peer)) = peer {
            peer.must_exist(directory)?;
        }
        let proxies = tap.pods(directory).count();
        tap.offer(Message::Started(borough_api::v1::TapStarted {
            tap_id: tap.id,
            proxies: proxies as u32,
        }));

        let mut refusal = None;
        self.open.send_if_modified(|open| {
            let in_namespace = open.values().filter(|other| other.namespace == tap.namespace);
            let of_caller =
                open.values().filter(|other| other.holder.is_some() && other.holder == tap.holder);
            if in_namespace.count() >= MAX_TAPS_PER_NAMESPACE {
                refusal = Some(too_many_taps("a namespace", MAX_TAPS_PER_NAMESPACE));
            } else if of_caller.count() >= MAX_TAPS_PER_CALLER {
                refusal = Some(too_many_taps("a caller", MAX_TAPS_PER_CALLER));
            }
            refusal.is_none() && open.insert(tap.id, tap.clone()).is_none()
        });
        refusal.map_or(Ok((tap, reader)), Err)
    }

    pub(crate) fn count_in(&self, permit: &StatPermit) -> usize {
        self.open.borrow().values().filter(|tap| tap.namespace == *permit.namespace()).count()
    }

    pub(crate) fn close(&self, id: u64) {
        self.open.send_if_modified(|open| open.remove(&id).is_some());
    }

    pub(crate) fn get(&self, id: u64) -> Option<Arc<OpenTap>> {
        self.open.borrow().get(&id).cloned()
    }

    /// Changes when a tap opens or closes.
    pub(crate) fn subscribe(&self) -> watch::Receiver<impl Sized + use<>> {
        self.open.subscribe()
    }

    pub(crate) fn remote(&self) -> RemoteTaps<'_> {
        RemoteTaps { taps: self, id: fastrand::u64(..) }
    }

    /// This replica's own taps, for the others.
    pub(crate) fn shared(&self, directory: &Directory) -> Vec<SharedTap> {
        let shared = |tap: &Arc<OpenTap>| SharedTap {
            order: Some(tap.order(directory)),
            pod_uids: tap.pods(directory).map(|entry| entry.pod.uid.to_string()).collect(),
        };
        self.open.borrow().values().map(shared).collect()
    }

    pub(crate) fn orders(&self, proxy: &PodEntry, directory: &Directory) -> TapOrders {
        let mut orders: Vec<_> = self
            .open
            .borrow()
            .values()
            .filter(|tap| tap.covers(proxy))
            .map(|tap| tap.order(directory))
            .collect();
        let remotes = self.remotes.lock();
        let theirs = remotes
            .values()
            .flatten()
            .filter(|tap| tap.pod_uids.iter().any(|uid| uid == proxy.pod.uid.as_str()));
        orders.extend(theirs.filter_map(|tap| tap.order.clone()));
        // A replica that has reconnected has two streams for a while, so its taps can be here
        // twice.
        orders.sort_by_key(|order| order.id);
        orders.dedup_by_key(|order| order.id);
        TapOrders { orders }
    }

    pub(crate) fn deliver(&self, proxy: &PodEntry, batch: TapBatch, directory: &Directory) {
        let Some(tap) = self.get(batch.id).filter(|tap| tap.covers(proxy)) else { return };
        let mut dropped = batch.dropped;
        for event in batch
            .requests
            .into_iter()
            .filter_map(|request| event(&tap.scope, proxy, request, directory))
        {
            let delivered = tap.limiter.check().is_ok() && tap.offer(Message::Event(event));
            dropped = dropped.saturating_add(u64::from(!delivered));
        }
        tap.dropped.fetch_add(dropped, Ordering::Relaxed);
    }
}

impl OpenTap {
    fn new(
        permit: &TapPermit,
        credentials: Credentials,
        request: TapRequest,
        out: mpsc::Sender<Result<TapResponse, RequestError>>,
    ) -> Result<Self, RequestError> {
        let peer = request.peer.map(|peer| match peer {
            Peer::From(from) => (Direction::Inbound, from),
            Peer::To(to) => (Direction::Outbound, to),
        });
        if request.max_per_second > MAX_PER_SECOND {
            return Err(RequestError::invalid_argument(format!(
                "a tap shows {MAX_PER_SECOND} requests a second at most"
            )));
        }
        let per_second = NonZeroU32::new(request.max_per_second).unwrap_or(DEFAULT_PER_SECOND);
        Ok(Self {
            // The ID fits in 53 bits, so that a JSON client does not round it. It need not be
            // secret, because `Renew` checks the right too.
            id: fastrand::u64(1..1 << 53),
            namespace: permit.namespace().clone(),
            credentials: Mutex::new(credentials),
            holder: permit.holder.clone(),
            out,
            scope: Scope::new(permit.namespace(), request.target, peer)?,
            filter: request.filter.unwrap_or_default(),
            per_second,
            limiter: RateLimiter::direct(Quota::per_second(per_second)),
            dropped: AtomicU64::new(0),
        })
    }

    /// Tells the reader what was left out since the last time.
    pub(crate) fn report_dropped(&self) {
        let dropped = self.dropped.swap(0, Ordering::Relaxed);
        if dropped > 0 && !self.offer(Message::Dropped(dropped)) {
            self.dropped.fetch_add(dropped, Ordering::Relaxed);
        }
    }

    pub(crate) fn pods<'a>(
        &'a self,
        directory: &'a Directory,
    ) -> impl Iterator<Item = &'a PodEntry> {
        directory
            .pods_in(&self.namespace)
            .filter(|entry| self.covers(entry) && entry.has_live_proxy())
    }

    pub(crate) fn offer(&self, message: Message) -> bool {
        self.out.try_send(Ok(TapResponse { message: Some(message) })).is_ok()
    }

    fn covers(&self, proxy: &PodEntry) -> bool {
        proxy.pod.account.namespace == self.namespace && self.scope.target.matches_pod(proxy)
    }

    fn order(&self, directory: &Directory) -> TapOrder {
        let mut order = TapOrder {
            id: self.id,
            filter: Some(self.filter.clone()),
            max_per_second: self.per_second.get(),
            ..TapOrder::default()
        };
        if self.scope.target.kind == Kind::Service {
            order.set_direction(Direction::Inbound);
            order.service = self.scope.target.as_service().unwrap_or_default();
        }
        if let Some((direction, peer)) = &self.scope.peer {
            order.set_direction(*direction);
            if let Some(service) = peer.as_service() {
                order.service = service;
            } else if let Some(identity) = peer.as_identity() {
                order.identity = Some(identity);
            } else {
                let pods = directory.pods().filter(|entry| peer.matches_pod(entry));
                order.peers =
                    Some(PodSet { uids: pods.map(|entry| entry.pod.uid.to_string()).collect() });
            }
        }
        order
    }
}

fn too_many_taps(who: &str, limit: usize) -> RequestError {
    RequestError::resource_exhausted(format!("{who} can have {limit} open taps; close one"))
}

fn event(
    scope: &Scope,
    proxy: &PodEntry,
    request: TappedRequest,
    directory: &Directory,
) -> Option<TapEvent> {
    let key = request.key?;
    let exchange = request.exchange?;
    let peer = match HostLabel::of_series(&key) {
        Some(host) => CallEnd::of_host(host),
        None => CallEnd::peer(&key, &proxy.pod.account.namespace, directory),
    };
    // The peer is matched again here, because a proxy's filter cannot tell one plane from another.
    if scope.peer.as_ref().is_some_and(|(_, wanted)| !wanted.matches(&peer, &key.service)) {
        return None;
    }
    let (client, server) = call_end::ends(key.direction(), CallEnd::observer(proxy, &peer), peer);
    Some(TapEvent {
        direction: key.direction,
        client: Some(client.to_message()),
        server: Some(server.to_message()),
        service: text::printable(&key.service),
        exchange: Some(Exchange {
            method: text::printable(&exchange.method),
            authority: text::printable(&exchange.authority),
            path: text::printable(&exchange.path),
            refusal: text::printable(&exchange.refusal),
            trace_id: text::printable(&exchange.trace_id),
            ..exchange
        }),
    })
}
