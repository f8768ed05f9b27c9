//! Reaches the hosts of one destination, each through a tunnel or, if it has no proxy, in plaintext.

use std::{
    io,
    sync::{Arc, Weak},
    time::Duration,
};

use borough_api::v1::{Direction, GatewayFault, SeriesKey};
use borough_config::ServiceKey;
use borough_pki::tls::Expected;
use rustix::io::Errno;

use super::Outbound;
use crate::{
    balance::{Balancer, Host},
    metrics::ConnectionMetrics,
    tunnel::{self, Open, Path},
    upstream::{Connect, Dialer, Dialling, Pool, Upstream},
    view::Destination,
    workers::WorkerId,
};

const CONNECT_TIME_LIMIT: Duration = Duration::from_secs(5);

/// The server sees the family of the address that the app dialled, so each family has its own pool.
pub(crate) type PoolKey = (Destination, Option<bool>, WorkerId);

struct Connector {
    outbound: Arc<Outbound>,
    balancer: Arc<Balancer>,
    /// The family of the address that the app dialled, unless that was a loopback address from the proxy's DNS.
    is_ipv6: Option<bool>,
}

impl Outbound {
    pub(super) fn dialer(
        self: &Arc<Self>,
        destination: &Destination,
        is_ipv6: Option<bool>,
    ) -> Arc<Dialer> {
        let balancer = self.balancers.of(destination);
        let connector = Connector { outbound: self.clone(), balancer: balancer.clone(), is_ipv6 };
        Dialer::new(balancer, Arc::new(connector))
    }
}

impl Connector {
    /// A meshed host is only ever dialled under its identity.
    async fn open(&self, host: &Host) -> io::Result<Upstream> {
        let Outbound { keyring, view, tunnels, admissions, metrics, .. } = &*self.outbound;
        let endpoint = Arc::clone(&host.endpoint());
        let gateway;
        let path = if endpoint.via_gateway {
            gateway = view.load().as_ref().map(|view| view.gateway.clone()).unwrap_or_default();
            Path::Gateway(&gateway)
        } else {
            Path::Direct(endpoint.address.parse().map_err(io::Error::other)?)
        };
        if let Path::Direct(address) = path
            && !host.is_meshed
        {
            let address = (address, host.port).into();
            let stream = self.outbound.dial_plain(address, CONNECT_TIME_LIMIT).await?;
            return Ok(Upstream::plain(stream, metrics.opened(self.series_key(Some(host)))));
        }
        let expected = Expected {
            id: endpoint.spiffe_id.parse().map_err(io::Error::other)?,
            pod_uid: Some(endpoint.pod_uid.parse().map_err(io::Error::other)?),
        };
        let open = Open {
            port: host.port,
            service: self.service().map(|key| key.at_home().to_string()).unwrap_or_default(),
            is_for_other_address: endpoint.opens_any_port
                && !endpoint.other_address.is_empty()
                && matches!(path, Path::Direct(address) if self.is_ipv6 == Some(address.is_ipv4())),
        };
        let session = tunnel::open(keyring, tunnels, path, expected, &open).await;
        if session.as_ref().is_err_and(is_unanswered) {
            metrics.unanswered(self.series_key(Some(host)));
        }
        let session = session?;
        let admitted = admissions.admit(session.tunnel().admission(None))?;
        let metrics = metrics.opened(self.series_key(Some(host)));
        Ok(Upstream::tunnelled(session, admitted, self.outbound.keep_time, metrics))
    }

    fn pool_key(&self) -> PoolKey {
        (self.balancer.destination.clone(), self.is_ipv6, WorkerId::current())
    }

    fn service(&self) -> Option<ServiceKey<'_>> {
        let key = ServiceKey::split(self.balancer.destination.service());
        key.filter(|key| key.name != ServiceKey::EVERY_POD)
    }

    fn series_key(&self, host: Option<&Host>) -> SeriesKey {
        let mut key = SeriesKey {
            direction: Direction::Outbound.into(),
            service: self.service().map(|key| key.to_string()).unwrap_or_default(),
            ..SeriesKey::default()
        };
        if let Some(host) = host {
            let endpoint = host.endpoint();
            key.peer_pod_uid.clone_from(&endpoint.pod_uid);
            if host.is_meshed {
                key.peer_spiffe_id.clone_from(&endpoint.spiffe_id);
            }
        }
        key
    }
}

impl Connect for Connector {
    fn connect(self: Arc<Self>, host: Arc<Host>) -> Dialling {
        Box::pin(async move { self.open(&host).await })
    }

    fn takes_detour(&self) -> bool {
        self.outbound.tunnels.detour.is_some()
    }

    fn dialer_for(self: Arc<Self>, destination: &Destination) -> Arc<Dialer> {
        self.outbound.dialer(destination, self.is_ipv6)
    }

    fn existing_pool(&self) -> Option<Arc<Pool>> {
        self.outbound.pools.lock().get(&self.pool_key())?.upgrade()
    }

    fn pool(&self) -> Arc<Pool> {
        let key = self.pool_key();
        let mut pools = self.outbound.pools.lock();
        if let Some(pool) = pools.get(&key).and_then(Weak::upgrade) {
            return pool;
        }
        pools.retain(|_, pool| pool.strong_count() > 0);
        let pool = Pool::start();
        pools.insert(key, Arc::downgrade(&pool));
        pool
    }

    fn unconnected_metrics(&self) -> ConnectionMetrics {
        self.outbound.metrics.unconnected(self.series_key(None))
    }

    fn count_failure(&self, host: Option<&Host>, error: &io::Error) {
        self.outbound.metrics.failed(self.series_key(host), error);
    }
}

/// Whether a failed dial says that the far proxy is down. It does not if that proxy has turned the dial
/// down, if this pod has run out of descriptors, memory or ports, or if a hop on the way has failed.
pub(super) fn is_unanswered(error: &io::Error) -> bool {
    let own = [Errno::MFILE, Errno::NFILE, Errno::NOBUFS, Errno::NOMEM, Errno::ADDRNOTAVAIL];
    let is_own = Errno::from_io_error(error).is_some_and(|errno| own.contains(&errno));
    let is_on_the_way =
        GatewayFault::of(error).is_some_and(|fault| fault != GatewayFault::PodUnreachable);
    !is_own && !is_on_the_way && !tunnel::OpenReply::is_cause_of(error)
}
