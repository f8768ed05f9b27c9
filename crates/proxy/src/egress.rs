//! The pod's calls that leave the mesh: which host each is for, whether an Egress allows it, and its series.
//!
//! A launched program's call goes straight to its server, so it behaves as with no mesh and outlives
//! the proxy. The proxy only decides before the dial, and [`direct`] then counts it from the kernel. With
//! nftables or the proxy variables, the proxy carries the call itself.

mod direct;
mod documents;
mod hosts;
mod lookups;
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
    egress::{self, EgressDecision, EgressRefusal, OutsideCall},
    pod,
};
use borough_takeover::{egress::stays_in_pod, lookups::Resolved};
use governor::{DefaultDirectRateLimiter, Quota, RateLimiter};
use parking_lot::Mutex;

use self::{direct::DirectCalls, documents::Documents, hosts::Hosts, lookups::Lookups};
use crate::{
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
    documents: Mutex<Documents>,
    lookups: Mutex<Lookups>,
    hosts: Mutex<Hosts>,
    direct: Arc<DirectCalls>,
    warnings: DefaultDirectRateLimiter,
}

/// An enforcing Egress has refused the call.
#[derive(Debug, PartialEq)]
pub(crate) struct Forbidden;

/// What is known of one call that leaves the mesh.
struct Call {
    address: SocketAddr,
    host: String,
    key: SeriesKey,
    refusal: Option<EgressRefusal>,
}

impl Egress {
    /// With the documents and the lookups from before a restart.
    pub(crate) fn open(
        config: &Arc<Config>,
        view: &SharedView,
        ports: &Arc<Ports>,
        metrics: &Arc<Metrics>,
    ) -> Arc<Self> {
        let folder = config.state_dir.join(pod::TAKEOVER_FOLDER);
        Arc::new(Self {
            config: config.clone(),
            view: view.clone(),
            metrics: metrics.clone(),
            nameservers: OnceLock::new(),
            documents: Mutex::new(Documents::restore(folder.clone(), config.pod_ip)),
            lookups: Mutex::new(Lookups::restore(folder)),
            hosts: Mutex::default(),
            direct: DirectCalls::new(metrics.clone(), ports.clone()),
            warnings: RateLimiter::direct(Quota::per_minute(WARNINGS_PER_MINUTE)),
        })
    }

    /// A lookup over TCP at one of these is no call outside the mesh.
    pub(crate) fn exempt_nameservers(&self, nameservers: &[SocketAddr]) {
        self.nameservers.get_or_init(|| nameservers.to_vec());
    }

    pub(crate) fn update(&self, message: &PodEgress) {
        self.documents.lock().update(message);
    }

    /// Must come before the app has the answer, as it may dial at once.
    pub(crate) fn note_lookup(&self, mut resolved: Resolved) {
        resolved.addresses.retain(|ip| self.is_outside(*ip));
        self.lookups.lock().record(&resolved);
    }

    /// For a call that the proxy is to carry. Returns its series, or `None` if it is not outside.
    pub(crate) fn admit(&self, address: SocketAddr) -> Result<Option<SeriesKey>, Forbidden> {
        let Some(call) = self.examine(address) else { return Ok(None) };
        self.count_refusal(&call)?;
        Ok(Some(call.key))
    }

    /// For a dial that the app is to make itself, from the socket with this cookie. With no cookie it is
    /// most likely a second `connect`, by which an app asks how the first went, and so is not counted.
    pub(crate) fn admit_direct(
        &self,
        address: SocketAddr,
        cookie: Option<u64>,
    ) -> Result<(), Forbidden> {
        let Some(call) = self.examine(address) else { return Ok(()) };
        if cookie.is_some() || call.refusal.is_some_and(|refusal| refusal.is_enforced) {
            self.count_refusal(&call)?;
        }
        if let Some(cookie) = cookie {
            self.direct.follow_dial(cookie, address, call.key);
        }
        Ok(())
    }

    /// For a connection that was found among the pod's sockets. Returns whether it is outside, and so is
    /// counted here. It is too late to refuse it, so it shows as an Egress in audit would show it.
    pub(crate) fn count_found(&self, socket: &Socket) -> bool {
        if self.direct.is_following(socket.cookie) {
            return true;
        }
        let Some(call) = self.examine(socket.remote) else { return false };
        let connection = self.metrics.sighted(SeriesKey { went_round: true, ..call.key });
        if let Some(refusal) = call.refusal {
            connection.count_refusal(EgressRefusal { is_enforced: false, ..refusal }.into());
        }
        if socket.is_established {
            self.direct.follow_found(socket.cookie, connection);
        }
        true
    }

    /// `None` if the call is not outside.
    fn examine(&self, address: SocketAddr) -> Option<Call> {
        let ip = address.ip().to_canonical();
        let address = SocketAddr::new(ip, address.port());
        let is_lookup = self.nameservers.get().is_some_and(|servers| servers.contains(&address));
        if is_lookup || !self.is_outside(ip) {
            return None;
        }
        let mut lookups = self.lookups.lock();
        let names = lookups.names_of(ip);
        let documents = self.documents.lock();
        let decision = egress::decide(documents.in_force(), &OutsideCall { address, names });
        let (listed_name, refusal) = match decision {
            EgressDecision::Open => (None, None),
            EgressDecision::Allowed { name, .. } => (name, None),
            EgressDecision::Refused(refusal) => (None, Some(refusal)),
        };
        let name = listed_name.or(names.first());
        let host = name.map_or_else(|| ip.to_string(), ToString::to_string);
        let key = self.series_key(&host, address);
        Some(Call { address, host, key, refusal })
    }

    fn series_key(&self, host: &str, address: SocketAddr) -> SeriesKey {
        let mut key = plaintext_key(Direction::Outbound, address.ip());
        let target = self.hosts.lock().target(host, address.port(), Instant::now());
        if target.is_none() {
            key.peer_address.clear();
        }
        SeriesKey { outside: Some(target.unwrap_or_default()), ..key }
    }

    fn is_outside(&self, ip: IpAddr) -> bool {
        !stays_in_pod(ip, self.config.pod_ip)
            && !self.config.is_pod_ip(ip)
            && !self.view.load().as_ref().is_some_and(|view| view.is_of_member(ip))
    }

    /// Fails if the call has a refusal that is enforced.
    fn count_refusal(&self, call: &Call) -> Result<(), Forbidden> {
        let Some(refusal) = call.refusal else { return Ok(()) };
        let connection = self.metrics.unconnected(call.key.clone());
        connection.count_refusal(refusal.into());
        connection.show_refusal(refusal.into());
        if !refusal.is_enforced {
            return Ok(());
        }
        if self.warnings.check().is_ok() {
            tracing::warn!(
                host = call.host,
                address = %call.address,
                reason = refusal.reason.name(),
                "an Egress refuses a call"
            );
        }
        Err(Forbidden)
    }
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
