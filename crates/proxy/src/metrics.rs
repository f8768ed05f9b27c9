//! What the proxy reports of its traffic: counters always, and single requests for a tap or the access log.
//!
//! A connection looks its series up once. From then on a request costs a few additions under that series'
//! own lock. A gRPC request also looks its method up, under a lock that all series of its direction share.

mod access_log;
mod methods;
mod requests;
mod stats;
mod taps;

use std::{
    io,
    net::IpAddr,
    num::NonZeroU32,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
    time::{Duration, Instant, SystemTime},
};

use borough_api::{
    statuses::Status,
    text,
    v1::{self, Protocol, RouteName, SeriesKey},
};
use borough_config::policy::{Reason, Refusal};
use borough_pki::PeerIdentity;
use governor::{DefaultDirectRateLimiter, Quota, RateLimiter};

pub use self::access_log::AccessLog;
use self::{
    access_log::Entry,
    methods::Method,
    requests::{Outcome, Route, Verdict},
    stats::{PUBLIC_ADDRESS, Series, Stats},
    taps::Taps,
};
use crate::trace::Tracer;

/// The gRPC statuses that stand for HTTP's 5xx: UNKNOWN, DEADLINE_EXCEEDED, UNIMPLEMENTED,
/// INTERNAL, UNAVAILABLE and DATA_LOSS.
pub(crate) const GRPC_SERVER_FAULTS: [u32; 6] = [2, 4, 12, 13, 14, 15];
/// The gRPC statuses that a call can get before its method is looked up, or because the server has no
/// such method: CANCELLED, DEADLINE_EXCEEDED, PERMISSION_DENIED, RESOURCE_EXHAUSTED, UNIMPLEMENTED,
/// UNAVAILABLE and UNAUTHENTICATED.
const GRPC_STATUSES_THAT_PROVE_NO_METHOD: [u32; 7] = [1, 4, 7, 8, 12, 14, 16];

pub(crate) struct Metrics {
    pub(crate) stats: Stats,
    pub(crate) taps: Arc<Taps>,
    pub(crate) tracer: Arc<Tracer>,
    access_log: Option<AccessLog>,
    warnings: DefaultDirectRateLimiter,
}

/// One connection of the app, counted as open until this is dropped.
pub(crate) struct ConnectionMetrics {
    series: Arc<Series>,
    taps: Arc<Taps>,
    logged: Option<Box<Logged>>,
    has_connection: bool,
    /// Nothing counts while it may be the kubelet's probe.
    is_tentative: AtomicBool,
}

/// What the access log will say of a connection.
struct Logged {
    log: AccessLog,
    started: SystemTime,
    request_bytes: AtomicU64,
    response_bytes: AtomicU64,
}

/// A request that has not ended yet.
pub(crate) struct RequestMetrics {
    started: Instant,
    /// How long a route held the request before it began. Its caller waits for that too.
    pub(crate) delay: Duration,
    response: Option<(u16, Duration)>,
    grpc_status: Option<u32>,
    protocol: Protocol,
    is_probe: bool,
    pub(crate) refusal: Option<Refusal>,
    /// The rule that it counts under. Requests of one rule must share the `Arc`, as they are told
    /// apart by its address.
    pub(crate) route: Option<Arc<RouteName>>,
    method: Option<Method>,
    /// Made only for a tap or the access log.
    detail: Option<Box<v1::Exchange>>,
}

/// The parts of a request that a tap may show.
#[derive(Default)]
pub(crate) struct RequestSummary<'a> {
    pub(crate) method: &'a str,
    pub(crate) authority: &'a str,
    pub(crate) target: &'a str,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Ending {
    /// The response arrived whole.
    Complete,
    /// The caller stopped listening, which is how a stream of events usually ends.
    Cancelled,
    /// The server or the network broke off.
    Broken,
}

impl Metrics {
    pub(crate) fn new(access_log: Option<AccessLog>) -> Self {
        let warnings = RateLimiter::direct(Quota::per_minute(NonZeroU32::MIN.saturating_add(11)));
        Self {
            stats: Stats::default(),
            taps: Arc::default(),
            tracer: Arc::default(),
            access_log,
            warnings,
        }
    }

    pub(crate) fn opened(&self, key: SeriesKey) -> ConnectionMetrics {
        let connection = self.tentative(key);
        connection.confirm();
        connection
    }

    /// Counts requests that reach no server, and no connection.
    pub(crate) fn unconnected(&self, key: SeriesKey) -> ConnectionMetrics {
        let mut connection = ConnectionMetrics::new(self.stats.series(key), self.taps.clone());
        connection.logged = self.access_log.clone().map(|log| {
            Box::new(Logged {
                log,
                started: SystemTime::now(),
                request_bytes: 0.into(),
                response_bytes: 0.into(),
            })
        });
        connection
    }

    /// Counts a connection that the proxy has seen in the kernel's list, and does not carry.
    pub(crate) fn sighted(&self, key: SeriesKey) -> ConnectionMetrics {
        let mut connection = self.unconnected(key);
        connection.has_connection = true;
        connection.logged = None;
        connection.series.connection_opened();
        connection
    }

    /// The connection counts once its client has sent something other than a probe.
    pub(crate) fn tentative(&self, key: SeriesKey) -> ConnectionMetrics {
        let mut connection = self.unconnected(key);
        connection.has_connection = true;
        connection.is_tentative = true.into();
        connection
    }

    /// Counts a connection that could not be made. The app sees only a reset, so the log says why.
    pub(crate) fn failed(&self, key: SeriesKey, error: &io::Error) {
        if self.warnings.check().is_ok() {
            tracing::warn!(direction = ?key.direction(), service = key.service, %error, "cannot connect");
        }
        self.failed_quietly(key, error);
    }

    /// As [`Self::failed`], with no warning.
    pub(crate) fn failed_quietly(&self, key: SeriesKey, error: &io::Error) {
        if let Some(log) = &self.access_log {
            log.offer(
                &key,
                Entry::Failure {
                    at: SystemTime::now(),
                    cause: text::printable(&error.to_string()),
                },
            );
        }
        self.stats.series(key).connection_failed();
    }

    /// Counts a connection or a request that the proxy has no memory for.
    pub(crate) fn refused_for_memory(&self, key: SeriesKey) {
        if self.warnings.check().is_ok() {
            let caller =
                if key.peer_address.is_empty() { &key.peer_spiffe_id } else { &key.peer_address };
            tracing::warn!(
                caller,
                "short of memory; refusing calls of the caller that holds the most"
            );
        }
        let refusal = Refusal { reason: Reason::Memory, is_enforced: true };
        let connection = self.unconnected(key);
        connection.count_refusal(refusal);
        connection.show_refusal(refusal);
    }

    /// Counts a dial that the far pod's proxy never answered. The plane counts it for that pod.
    pub(crate) fn unanswered(&self, key: SeriesKey) {
        self.stats.series(key).dial_unanswered();
    }
}

impl ConnectionMetrics {
    /// Counts nothing. It is for a call that stays within the pod.
    pub(crate) fn unobserved() -> Self {
        Self::new(Arc::new(Series::new(SeriesKey::default(), Arc::default())), Arc::default())
    }

    fn new(series: Arc<Series>, taps: Arc<Taps>) -> Self {
        Self { series, taps, logged: None, has_connection: false, is_tentative: false.into() }
    }

    pub(crate) fn key(&self) -> &SeriesKey {
        &self.series.key
    }

    pub(crate) fn confirm(&self) {
        if self.is_tentative.load(Relaxed) && self.is_tentative.swap(false, Relaxed) {
            self.series.connection_opened();
        }
    }

    /// Counts a connection of the app that takes the place of one which has closed.
    pub(crate) fn count_reuse(&self) {
        self.series.connection_opened();
        self.series.connection_closed();
    }

    pub(crate) fn count_refusal(&self, refusal: Refusal) {
        self.series.refused(refusal);
    }

    /// Tells taps and the access log of a refused connection, which has no request to show it on.
    pub(crate) fn show_refusal(&self, refusal: Refusal) {
        let request = self.begin(Protocol::Unspecified, RequestSummary::default);
        self.end(RequestMetrics { refusal: Some(refusal), ..request }, Ending::Complete);
    }

    pub(crate) fn count_request_bytes(&self, count: usize) {
        if self.is_tentative.load(Relaxed) {
            return;
        }
        self.series.request_bytes(count);
        if let Some(logged) = &self.logged {
            logged.request_bytes.fetch_add(count as u64, Relaxed);
        }
    }

    pub(crate) fn count_response_bytes(&self, count: usize) {
        if self.is_tentative.load(Relaxed) {
            return;
        }
        self.series.response_bytes(count);
        if let Some(logged) = &self.logged {
            logged.response_bytes.fetch_add(count as u64, Relaxed);
        }
    }

    /// `summary` is called only for gRPC, a tap or the access log.
    pub(crate) fn begin<'a>(
        &self,
        protocol: Protocol,
        summary: impl Fn() -> RequestSummary<'a>,
    ) -> RequestMetrics {
        self.confirm();
        let detail = (self.logged.is_some() || self.taps.any_open()).then(|| {
            // A tap that is over its rate only needs to know that it has missed a request.
            if self.logged.is_none() && self.taps.are_spent() {
                return Box::default();
            }
            Box::new(detail(protocol, &summary()))
        });
        let started = Instant::now();
        let method = if protocol == Protocol::Grpc {
            self.series.methods().find(summary().target, started)
        } else {
            None
        };
        RequestMetrics { method, detail, ..RequestMetrics::new(protocol, started) }
    }

    pub(crate) fn end(&self, mut request: RequestMetrics, ending: Ending) {
        if request.is_probe {
            return;
        }
        let success = request.succeeded(ending);
        let latency = request.response.map(|(_, latency)| request.delay + latency);
        if request.protocol != Protocol::Unspecified {
            let verdict = if request.is_refused() {
                Verdict::Refused
            } else if success {
                Verdict::Success
            } else {
                Verdict::Failure
            };
            let outcome = Outcome { verdict, status: request.status(), latency };
            self.series.request_ended(self.route_of(&mut request, ending), outcome);
        }
        if let Some(detail) = request.detail {
            let ended = v1::Exchange {
                status: request.response.map_or(0, |(status, _)| status.into()),
                grpc_status: request.grpc_status,
                success,
                latency: latency.and_then(|latency| latency.try_into().ok()),
                duration: (request.delay + request.started.elapsed()).try_into().ok(),
                refusal: request
                    .refusal
                    .map(|refusal| refusal.reason.as_str().to_owned())
                    .unwrap_or_default(),
                refusal_is_audit: request.refusal.is_some_and(|refusal| !refusal.is_enforced),
                ..*detail
            };
            self.taps.offer(&self.series.key, &ended);
            if let Some(logged) = &self.logged {
                logged.log.offer(&self.series.key, Entry::Request(ended));
            }
        }
    }

    fn route_of(&self, request: &mut RequestMetrics, ending: Ending) -> Route {
        let mut route = Route { rule: request.route.take(), method: None, lacks_room: false };
        match request.method.take() {
            Some(Method::Known(name)) => route.method = Some(name),
            // An outbound series with no peer has the proxy's own answers, which prove no method. The
            // overflow series has no peer either, and no caller to charge a new name to.
            Some(Method::Unproven(name))
                if self.series.has_peer() && request.proves_method(ending) =>
            {
                let peer = &self.series.key.peer_spiffe_id;
                route.method = self.series.methods().learn(&name, peer, request.started);
                route.lacks_room = route.method.is_none();
            }
            Some(Method::Unproven(_)) | None => {}
        }
        route
    }
}

impl Drop for ConnectionMetrics {
    fn drop(&mut self) {
        if !self.has_connection || self.is_tentative.load(Relaxed) {
            return;
        }
        self.series.connection_closed();
        if let Some(Logged { log, started, request_bytes, response_bytes }) =
            self.logged.take().map(|logged| *logged)
        {
            let request_bytes = request_bytes.into_inner();
            let response_bytes = response_bytes.into_inner();
            let duration = started.elapsed().unwrap_or_default();
            log.offer(
                &self.series.key,
                Entry::Connection { started, duration, request_bytes, response_bytes },
            );
        }
    }
}

impl RequestMetrics {
    /// For one of the kubelet's probes, which counts nowhere.
    pub(crate) fn of_probe(protocol: Protocol) -> Self {
        Self { is_probe: true, ..Self::new(protocol, Instant::now()) }
    }

    fn new(protocol: Protocol, started: Instant) -> Self {
        Self {
            started,
            delay: Duration::ZERO,
            response: None,
            grpc_status: None,
            protocol,
            is_probe: false,
            refusal: None,
            route: None,
            method: None,
            detail: None,
        }
    }

    /// The head of the final response has arrived.
    pub(crate) fn responded(&mut self, status: u16) {
        self.response = Some((status, self.started.elapsed()));
    }

    /// `trace_id` is called only if a tap or the access log will show the request.
    #[inline]
    pub(crate) fn note_trace(&mut self, trace_id: impl FnOnce() -> Option<String>) {
        if let Some(detail) = self.detail.as_mut().filter(|detail| detail.started.is_some()) {
            detail.trace_id = trace_id().unwrap_or_default();
        }
    }

    pub(crate) fn set_grpc_status(&mut self, status: u32) {
        self.grpc_status = Some(status);
    }

    pub(crate) fn is_refused(&self) -> bool {
        self.refusal.is_some_and(|refusal| refusal.is_enforced)
    }

    fn status(&self) -> Status {
        match (self.grpc_status, self.response) {
            (Some(code), _) if self.protocol == Protocol::Grpc => Status::grpc(code),
            (_, Some((code, _))) => Status::Http(code),
            (_, None) => Status::NoResponse,
        }
    }

    /// Whether the answer shows that the server knows the gRPC method.
    fn proves_method(&self, ending: Ending) -> bool {
        let is_answered =
            self.response.is_some_and(|(status, _)| status == 200) && !self.is_refused();
        is_answered
            && match self.grpc_status {
                Some(status) => !GRPC_STATUSES_THAT_PROVE_NO_METHOD.contains(&status),
                // A server refuses an unknown method in the head, so this is a stream that it was serving.
                None => ending == Ending::Cancelled,
            }
    }

    /// The time to the head of the response, or until now if that has not come.
    pub(crate) fn wait(&self) -> Duration {
        self.response.map_or_else(|| self.started.elapsed(), |(_, latency)| latency)
    }

    pub(crate) fn succeeded(&self, ending: Ending) -> bool {
        let answered =
            self.response.is_some_and(|(status, _)| status < 500) && ending != Ending::Broken;
        answered
            && !self.is_refused()
            && match self.grpc_status {
                Some(status) => !GRPC_SERVER_FAULTS.contains(&status),
                None => self.protocol != Protocol::Grpc || ending == Ending::Cancelled,
            }
    }
}

/// The key of a meshed caller, with no port and no Service.
pub(crate) fn inbound_key(peer: &PeerIdentity) -> SeriesKey {
    SeriesKey {
        direction: v1::Direction::Inbound.into(),
        peer_pod_uid: peer.pod_uid.as_ref().map(ToString::to_string).unwrap_or_default(),
        peer_spiffe_id: peer.id.to_string(),
        ..SeriesKey::default()
    }
}

/// The key of plaintext with an end that is known only by its address. The world's addresses are
/// too many to keep apart.
pub(crate) fn plaintext_key(direction: v1::Direction, address: IpAddr) -> SeriesKey {
    let is_private = match address {
        IpAddr::V4(ip) => {
            ip.is_private() || matches!(ip.octets(), [100, 64..128, ..] | [127 | 240.., ..])
        }
        IpAddr::V6(ip) => ip.is_unique_local() || ip.is_loopback(),
    };
    let peer_address = if is_private { address.to_string() } else { PUBLIC_ADDRESS.to_owned() };
    SeriesKey { direction: direction.into(), peer_address, ..SeriesKey::default() }
}

/// Query strings and user names in URLs often hold credentials, so they stay in the pod.
pub(crate) fn detail(protocol: Protocol, request: &RequestSummary<'_>) -> v1::Exchange {
    let target = request.target.split(['?', '#']).next().unwrap_or_default();
    let (authority, path) = match target.split_once("://").filter(|_| !target.starts_with('/')) {
        Some((_, rest)) => rest.split_at(rest.find('/').unwrap_or(rest.len())),
        None if request.method == "CONNECT" && !target.starts_with('/') => (target, ""),
        None => (request.authority, target),
    };
    v1::Exchange {
        started: Some(SystemTime::now().into()),
        protocol: protocol.into(),
        method: text::printable(request.method),
        authority: text::printable(authority.rsplit('@').next().unwrap_or_default()),
        path: text::printable(path),
        ..v1::Exchange::default()
    }
}

#[cfg(test)]
mod tests;
