//! The pod's calls that leave the mesh: which host each is for, whether an Egress allows it, and its series.
//!
//! A launched program's call goes straight to its server, so it behaves as with no mesh and outlives
//! the proxy. The proxy only decides before the dial, and [`direct`] then counts it from the kernel. With
//! nftables or the proxy variables, the proxy carries the call itself.

mod direct;
mod documents;
mod hosts;
mod lookups;
mod open;
#[cfg(test)]
mod tests;

use std::{
    error::Error,
    fmt, io,
    net::{IpAddr, SocketAddr},
    num::NonZeroU32,
    sync::{Arc, OnceLock},
    time::Instant,
};

use borough_api::v1::{Direction, PodEgress, SeriesKey};
use borough_config::{
    HostName,
    egress::{self, EgressDecision, EgressRefusal, OutsideCall},
    pod,
};
use borough_takeover::{egress::stays_in_pod, lookups::Resolved};
use governor::{DefaultDirectRateLimiter, Quota, RateLimiter};
use parking_lot::Mutex;

use self::{
    direct::DirectCalls,
    documents::Documents,
    hosts::Hosts,
    lookups::Lookups,
    open::{Call, Listing, OpenCalls},
};
use crate::{
    admission::Admitted,
    config::Config,
    kernel::sockets::Socket,
    metrics::{Metrics, plaintext_key},
    ports::Ports,
    view::SharedView,
};

const WARNINGS_PER_MINUTE: NonZeroU32 = NonZeroU32::MIN.saturating_add(11);

pub(crate) struct Egress {
    config: Arc<Config>,
    view: SharedView,
    metrics: Arc<Metrics>,
    nameservers: OnceLock<Vec<SocketAddr>>,
    /// A call is decided and listed under this one lock, so no change of the documents can miss it.
    state: Mutex<State>,
    hosts: Mutex<Hosts>,
    direct: Arc<DirectCalls>,
    warnings: DefaultDirectRateLimiter,
}

struct State {
    documents: Documents,
    lookups: Lookups,
    open: OpenCalls,
}

/// An enforcing Egress has refused the call.
#[derive(Debug, PartialEq)]
pub(crate) struct Forbidden;

impl Egress {
    /// With the documents and the lookups from before a restart.
    pub(crate) fn open(
        config: &Arc<Config>,
        view: &SharedView,
        ports: &Arc<Ports>,
        metrics: &Arc<Metrics>,
    ) -> Arc<Self> {
        let folder = config.state_dir.join(pod::TAKEOVER_FOLDER);
        let documents = Documents::restore(folder.clone(), config.pod_ip);
        let mut lookups = Lookups::restore(folder);
        if let Some(address) = config.api_server {
            lookups.record_api_server(address);
        }
        Arc::new(Self {
            config: config.clone(),
            view: view.clone(),
            metrics: metrics.clone(),
            nameservers: OnceLock::new(),
            state: Mutex::new(State { documents, lookups, open: OpenCalls::default() }),
            hosts: Mutex::default(),
            direct: DirectCalls::new(metrics.clone(), ports.clone()),
            warnings: RateLimiter::direct(Quota::per_minute(WARNINGS_PER_MINUTE)),
        })
    }

    /// A lookup over TCP at one of these is no call outside the mesh.
    pub(crate) fn exempt_nameservers(&self, nameservers: &[SocketAddr]) {
        self.nameservers.get_or_init(|| nameservers.to_vec());
    }

    /// Also holds the open connections to the new documents.
    pub(crate) fn update(&self, message: &PodEgress) {
        let State { documents, lookups, open } = &mut *self.state.lock();
        if !documents.update(message) {
            return;
        }
        open.retain(|call| {
            // The address may have lost its name since, to make room for others.
            let names = call.name.iter().chain(lookups.names_of(call.address.ip()));
            let names = Vec::from_iter(names.cloned());
            let before = call.refusal;
            (call.name, call.refusal) = decide(documents, call.address, &names);
            if call.refusal != before {
                self.report_refusal(call, call.is_carried);
            }
            !(call.is_carried && call.is_forbidden())
        });
    }

    /// Must come before the app has the answer, as it may dial at once.
    pub(crate) fn note_lookup(&self, mut resolved: Resolved) {
        resolved.addresses.retain(|ip| self.is_outside(*ip));
        self.state.lock().lookups.record(&resolved);
    }

    /// For a call that the proxy is to carry. Returns its series and what ends when an Egress comes to
    /// refuse it, or `None` if it is not outside.
    pub(crate) fn admit(
        &self,
        address: SocketAddr,
    ) -> Result<Option<(SeriesKey, Admitted)>, Forbidden> {
        let Some((call, listing)) = self.begin(address, true) else { return Ok(None) };
        self.report_refusal(&call, true);
        if call.is_forbidden() {
            return Err(Forbidden);
        }
        Ok(Some((self.series_key(&call), Admitted::until(listing))))
    }

    /// For a dial that the app is to make itself, from the socket with this cookie. With no cookie it is
    /// most likely a second `connect`, by which an app asks how the first went, and so is not counted.
    pub(crate) fn admit_direct(
        &self,
        address: SocketAddr,
        cookie: Option<u64>,
    ) -> Result<(), Forbidden> {
        let Some((call, listing)) = self.begin(address, false) else { return Ok(()) };
        if call.is_forbidden() {
            self.report_refusal(&call, true);
            return Err(Forbidden);
        }
        if let Some(cookie) = cookie {
            self.report_refusal(&call, true);
            self.direct.follow_dial(cookie, call.address, self.series_key(&call), listing);
        }
        Ok(())
    }

    /// For a connection that was found among the pod's sockets. Returns whether it is outside, and so is
    /// counted here.
    pub(crate) fn count_found(&self, socket: &Socket) -> bool {
        if self.direct.is_following(socket.cookie) {
            return true;
        }
        let Some((call, listing)) = self.begin(socket.remote, false) else { return false };
        self.report_refusal(&call, false);
        let connection = self.metrics.sighted(self.series_key(&call));
        if socket.is_established {
            self.direct.follow_found(socket.cookie, connection, listing);
        }
        true
    }

    /// Decides a new call. `None` if it is not outside.
    fn begin(&self, address: SocketAddr, is_carried: bool) -> Option<(Call, Listing)> {
        let ip = address.ip().to_canonical();
        let address = SocketAddr::new(ip, address.port());
        let is_lookup = self.nameservers.get().is_some_and(|servers| servers.contains(&address));
        if is_lookup || !self.is_outside(ip) {
            return None;
        }
        let State { documents, lookups, open } = &mut *self.state.lock();
        let (name, refusal) = decide(documents, address, lookups.names_of(ip));
        let call = Call { address, name, refusal, is_carried };
        let listing = open.add(call.clone());
        Some((call, listing))
    }

    /// The plane keeps one count of open connections for a host and port, so those alone decide the series.
    fn series_key(&self, call: &Call) -> SeriesKey {
        let mut key = plaintext_key(Direction::Outbound, call.address.ip());
        let target = self.hosts.lock().target(call.host(), call.address.port(), Instant::now());
        if target.is_none() || call.name.is_some() {
            key.peer_address.clear();
        }
        SeriesKey { outside: Some(target.unwrap_or_default()), ..key }
    }

    fn is_outside(&self, ip: IpAddr) -> bool {
        !stays_in_pod(ip, self.config.pod_ip)
            && !self.config.is_pod_ip(ip)
            && !self.view.load().as_ref().is_some_and(|view| view.is_of_member(ip))
    }

    /// Counts and logs the call's refusal, if it has one. Unless the proxy `can_stop` the call, that shows
    /// as an Egress in audit would show it.
    fn report_refusal(&self, call: &Call, can_stop: bool) {
        let Some(refusal) = call.refusal else { return };
        let shown = EgressRefusal { is_enforced: refusal.is_enforced && can_stop, ..refusal };
        let connection = self.metrics.unconnected(self.series_key(call));
        connection.count_refusal(shown.into());
        connection.show_refusal(shown.into());
        if refusal.is_enforced && self.warnings.check().is_ok() {
            let event = if can_stop {
                "an Egress refuses a call"
            } else {
                "an Egress forbids an open connection, which only the app can close"
            };
            tracing::warn!(
                host = call.host(),
                address = %call.address,
                reason = refusal.reason.name(),
                "{event}"
            );
        }
    }
}

/// The name under which a call counts, and its refusal.
fn decide(
    documents: &Documents,
    address: SocketAddr,
    names: &[HostName],
) -> (Option<HostName>, Option<EgressRefusal>) {
    let (listed, refusal) =
        match egress::decide(documents.in_force(), &OutsideCall { address, names }) {
            EgressDecision::Open => (None, None),
            EgressDecision::Allowed { name, .. } => (name, None),
            EgressDecision::Refused(refusal) => (None, Some(refusal)),
        };
    (listed.or(names.first()).cloned(), refusal)
}

impl Forbidden {
    pub(crate) fn is_cause_of(error: &io::Error) -> bool {
        error.get_ref().is_some_and(|cause| cause.is::<Self>())
    }
}

impl From<Forbidden> for io::Error {
    fn from(forbidden: Forbidden) -> Self {
        Self::new(io::ErrorKind::PermissionDenied, forbidden)
    }
}

impl fmt::Display for Forbidden {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an Egress refuses the call")
    }
}

impl Error for Forbidden {}
