//! Counts the connections that went round the proxy, by looking at the pod's sockets now and then.
//!
//! The end that closes first stays listed for a minute, so a short connection is seen by one of its
//! two pods at least, unless it ends in a reset.

use std::{
    collections::{HashMap, HashSet},
    net::SocketAddr,
    time::Duration,
};

use borough_api::v1::{Direction, SeriesKey};
use borough_config::{Mode, ports};

use crate::{
    config::Config,
    egress::Egress,
    kernel::sockets::{self, Socket},
    metrics::{ConnectionMetrics, Metrics, plaintext_key},
    ports::Ports,
    view::{SharedView, View},
};

const INTERVAL: Duration = Duration::from_secs(5);
const MAX_SIGHTED: usize = 8192;
/// Linux's default. A socket with a lower port most likely came from a listener that has closed since.
const FIRST_EPHEMERAL_PORT: u16 = 32768;
const OF_MESH: [u16; 6] =
    [ports::TUNNEL, ports::HEALTH, ports::CONTROL, ports::API, ports::GATEWAY, ports::DNS];

/// The connections seen, by their two ends. Each counts as open while it is established.
type Sighted = HashMap<(SocketAddr, SocketAddr), Option<ConnectionMetrics>>;

pub(crate) struct BypassCounter<'a> {
    pub(crate) config: &'a Config,
    pub(crate) view: &'a SharedView,
    pub(crate) ports: &'a Ports,
    pub(crate) metrics: &'a Metrics,
    pub(crate) egress: &'a Egress,
}

impl BypassCounter<'_> {
    pub(crate) async fn keep_counting(&self) -> ! {
        let mut sighted = Sighted::new();
        loop {
            tokio::time::sleep(INTERVAL).await;
            if let Some(view) = self
                .view
                .load_full()
                .filter(|_| self.config.owns_network && self.config.mode != Mode::Nftables)
            {
                sighted = self.look(&view, sighted);
            }
        }
    }

    fn look(&self, view: &View, mut before: Sighted) -> Sighted {
        let mut known = self.ports.state();
        let reachable = known.listeners.iter().flatten().map(|listener| listener.address);
        let reachable = reachable.filter(|address| !address.ip().is_loopback());
        let declared = view.pod.reserved_ports.iter().filter_map(|&port| port.try_into().ok());
        let served: HashSet<u16> =
            reachable.map(|address| address.port()).chain(declared).collect();
        let mut now = Sighted::new();
        let mut own_dials = HashSet::new();

        // `check` says so if the sockets cannot be listed.
        let _ = sockets::connections(|socket| {
            let Socket { local, remote, is_established, .. } = socket;
            let is_within = remote.ip().is_loopback() || self.config.is_pod_ip(remote.ip());
            if known.own_dials.contains(&remote) {
                own_dials.insert(remote);
            } else if !is_within
                && ![local, remote].iter().any(|end| OF_MESH.contains(&end.port()))
                && !known.is_taken_over(local.port())
                && now.len() < MAX_SIGHTED
            {
                let direction = if served.contains(&local.port()) {
                    Direction::Inbound
                } else {
                    Direction::Outbound
                };
                let metrics = before.remove(&(local, remote)).unwrap_or_else(|| {
                    let is_dial =
                        direction == Direction::Outbound && local.port() >= FIRST_EPHEMERAL_PORT;
                    if is_dial && self.egress.count_found(&socket) {
                        return None;
                    }
                    let port =
                        if direction == Direction::Inbound { local.port().into() } else { 0 };
                    let service = view.service_at(remote.ip()).unwrap_or_default().to_owned();
                    Some(self.metrics.sighted(SeriesKey {
                        service,
                        port,
                        went_round: true,
                        ..plaintext_key(direction, remote.ip())
                    }))
                });
                now.insert((local, remote), metrics.filter(|_| is_established));
            }
        });
        known.own_dials = own_dials;
        now
    }
}
