//! The open taps: which proxies serve each, and the way from those proxies to its reader.

use std::{
    collections::{BTreeMap, HashMap},
    num::NonZeroU32,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
};

use borough_api::{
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
use tonic::Status;

use super::{
    party::{self, Party},
    selector::{Kind, Scope},
};
use crate::{
    access::{Call, StatPermit, TapPermit},
    directory::{Directory, PodEntry},
};

pub(super) const MAX_TAPS_PER_NAMESPACE: usize = 32;
/// Over all namespaces.
pub(super) const MAX_TAPS_PER_CALLER: usize = 8;
/// Events that wait for a slow reader.
pub(super) const BACKLOG: usize = 1024;
const DEFAULT_PER_SECOND: NonZeroU32 = NonZeroU32::new(100).expect("not zero");
const MAX_PER_SECOND: u32 = 1000;

pub(super) type Reader = mpsc::Receiver<Result<TapResponse, Status>>;

#[derive(Default)]
pub(crate) struct Taps {
    open: watch::Sender<BTreeMap<u64, Arc<OpenTap>>>,
    /// The taps that are open at other replicas. A change is announced through `open`.
    guests: Mutex<HashMap<u64, Vec<SharedTap>>>,
}

/// Another replica, whose taps this one's proxies serve until it is dropped.
pub(crate) struct Guest<'a> {
    taps: &'a Taps,
    id: u64,
}

impl Guest<'_> {
    pub(crate) fn replace(&self, taps: Vec<SharedTap>) {
        self.taps.guests.lock().insert(self.id, taps);
        self.taps.open.send_modify(|_| ());
    }
}

impl Drop for Guest<'_> {
    fn drop(&mut self) {
        self.taps.guests.lock().remove(&self.id);
        self.taps.open.send_modify(|_| ());
    }
}

pub(crate) struct OpenTap {
    pub(super) id: u64,
    pub(super) namespace: Namespace,
    /// The caller's latest proof.
    pub(super) proof: Mutex<Call>,
    holder: Option<String>,
    pub(super) out: mpsc::Sender<Result<TapResponse, Status>>,
    scope: Scope,
    filter: RequestFilter,
    per_second: NonZeroU32,
    limiter: DefaultDirectRateLimiter,
    dropped: AtomicU64,
}

impl Taps {
    /// Opens a tap, whose reader first gets `started`.
    pub(super) fn open(
        &self,
        permit: &TapPermit,
        call: Call,
        request: TapRequest,
        directory: &Directory,
    ) -> Result<(Arc<OpenTap>, Reader), Status> {
        let (out, reader) = mpsc::channel(BACKLOG);
        let tap = Arc::new(OpenTap::new(permit, call, request, out)?);
        let Scope { target, peer } = &tap.scope;
        target.must_exist(directory)?;
        peer.iter().try_for_each(|(_, peer)| peer.must_exist(directory))?;
        let proxies = tap.pods(directory).count();
        tap.offer(Message::Started(borough_api::v1::TapStarted {
            tap_id: tap.id,
            proxies: proxies as u32,
        }));

        let mut refusal = None;
        self.open.send_if_modified(|open| {
            let count = |is_like: &dyn Fn(&OpenTap) -> bool| {
                open.values().filter(|other| is_like(other)).count()
            };
            refusal = [
                (
                    "a namespace",
                    MAX_TAPS_PER_NAMESPACE,
                    count(&|other| other.namespace == tap.namespace),
                ),
                (
                    "a caller",
                    MAX_TAPS_PER_CALLER,
                    count(&|other| other.holder.is_some() && other.holder == tap.holder),
                ),
            ]
            .into_iter()
            .find(|(_, limit, open)| open >= limit)
            .map(|(who, limit, _)| {
                Status::resource_exhausted(format!("{who} can have {limit} open taps; close one"))
            });
            refusal.is_none() && open.insert(tap.id, tap.clone()).is_none()
        });
        refusal.map_or(Ok((tap, reader)), Err)
    }

    pub(super) fn count_in(&self, permit: &StatPermit) -> usize {
        self.open.borrow().values().filter(|tap| tap.namespace == *permit.namespace()).count()
    }

    pub(super) fn close(&self, id: u64) {
        self.open.send_if_modified(|open| open.remove(&id).is_some());
    }

    pub(super) fn get(&self, id: u64) -> Option<Arc<OpenTap>> {
        self.open.borrow().get(&id).cloned()
    }

    /// Changes when a tap opens or closes.
    pub(crate) fn subscribe(&self) -> watch::Receiver<impl Sized + use<>> {
        self.open.subscribe()
    }

    pub(crate) fn guest(&self) -> Guest<'_> {
        Guest { taps: self, id: fastrand::u64(..) }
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
        let guests = self.guests.lock();
        let theirs = guests
            .values()
            .flatten()
            .filter(|tap| tap.pod_uids.iter().any(|uid| uid == proxy.pod.uid.as_str()));
        orders.extend(theirs.filter_map(|tap| tap.order.clone()));
        // A replica that has connected anew is a guest twice for a while.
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
        call: Call,
        request: TapRequest,
        out: mpsc::Sender<Result<TapResponse, Status>>,
    ) -> Result<Self, Status> {
        let peer = request.peer.map(|peer| match peer {
            Peer::From(from) => (Direction::Inbound, from),
            Peer::To(to) => (Direction::Outbound, to),
        });
        if request.max_per_second > MAX_PER_SECOND {
            return Err(Status::invalid_argument(format!(
                "a tap shows {MAX_PER_SECOND} requests a second at most"
            )));
        }
        let per_second = NonZeroU32::new(request.max_per_second).unwrap_or(DEFAULT_PER_SECOND);
        Ok(Self {
            // Within 53 bits, so that any JSON client keeps it whole. `Renew` needs the right too.
            id: fastrand::u64(1..1 << 53),
            namespace: permit.namespace().clone(),
            proof: Mutex::new(call),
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
    pub(super) fn report_dropped(&self) {
        let dropped = self.dropped.swap(0, Ordering::Relaxed);
        if dropped > 0 && !self.offer(Message::Dropped(dropped)) {
            self.dropped.fetch_add(dropped, Ordering::Relaxed);
        }
    }

    pub(super) fn pods<'a>(
        &'a self,
        directory: &'a Directory,
    ) -> impl Iterator<Item = &'a PodEntry> {
        directory
            .pods_in(&self.namespace)
            .filter(|entry| self.covers(entry) && entry.has_live_proxy())
    }

    pub(super) fn offer(&self, message: Message) -> bool {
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

fn event(
    scope: &Scope,
    proxy: &PodEntry,
    request: TappedRequest,
    directory: &Directory,
) -> Option<TapEvent> {
    let (key, exchange) = (request.key?, request.exchange?);
    let peer = Party::peer(&key, &proxy.pod.account.namespace, directory);
    // A proxy's own filter does not tell one plane from another.
    if scope.peer.as_ref().is_some_and(|(_, wanted)| !wanted.matches(&peer, &key.service)) {
        return None;
    }
    let (client, server) = party::ends(key.direction(), Party::observer(proxy, &peer), peer);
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
            ..exchange
        }),
    })
}
