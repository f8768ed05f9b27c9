//! Carries the app's connections to where they were meant to go.

#[cfg(test)]
mod tests;

use std::{
    collections::HashMap,
    io,
    net::{IpAddr, SocketAddr},
    pin::pin,
    sync::{Arc, Weak},
    time::Duration,
};

use borough_api::{
    listen,
    v1::{Direction, GatewayFault, SeriesKey},
};
use borough_config::ServiceKey;
use borough_pki::tls::{Expected, Keyring};
use parking_lot::Mutex;
use rustix::io::Errno;
use tokio::{
    net::{TcpListener, TcpStream},
    time::{Instant, timeout},
};
use tokio_util::task::TaskTracker;

use crate::{
    admission::Admissions,
    balance::{Balancer, Balancers, Host},
    egress::Egress,
    io::{reset, tune_for_network, tune_for_pod},
    memory::{Account, Budget, Caller},
    metrics::{ConnectionMetrics, Metrics, plaintext_key},
    pipeline::Handler,
    ports::Ports,
    relay::{self, Plan, Server},
    routing::Router,
    tunnel::{self, Open, Path},
    upstream::{Connect, Dialer, Dialling, Pool, Upstream},
    view::{Destination, SharedView},
    workers::{Assigned, Dispatcher, Work, WorkerId},
};

const CONNECT_TIME_LIMIT: Duration = Duration::from_secs(5);
/// Longer, since a slow network outside the cluster is not the proxy's to judge.
const OUTSIDE_CONNECT_TIME_LIMIT: Duration = Duration::from_secs(30);
/// How long the app's dial waits for a Service's own endpoints, if its routes may lead elsewhere.
const ROUTED_DIAL_WAIT: Duration = Duration::from_millis(100);

pub(crate) struct Outbound {
    pub(crate) keyring: Arc<Keyring>,
    pub(crate) view: SharedView,
    pub(crate) tunnels: tunnel::Pool,
    pub(crate) balancers: Balancers,
    pub(crate) pools: Mutex<HashMap<PoolKey, Weak<Pool>>>,
    pub(crate) admissions: Arc<Admissions>,
    pub(crate) ports: Arc<Ports>,
    /// `None` under `borough connect`, which carries no call outside the mesh.
    pub(crate) egress: Option<Arc<Egress>>,
    pub(crate) metrics: Arc<Metrics>,
    pub(crate) budget: Budget,
    pub(crate) dispatcher: Dispatcher,
    /// The app's connections that are being carried. A proxy that stops waits for them.
    pub(crate) relays: TaskTracker,
}

/// The server sees the family of the address that the app dialled, so each family has its own pool.
type PoolKey = (Destination, Option<bool>, WorkerId);

/// Reaches the hosts of one destination.
struct Connector {
    outbound: Arc<Outbound>,
    balancer: Arc<Balancer>,
    /// The family of the address that the app dialled, unless that was a loopback address from the proxy's DNS.
    is_ipv6: Option<bool>,
}

impl Outbound {
    /// Carries every connection that comes to `listener` to one destination.
    pub(crate) fn serve(
        self: Arc<Self>,
        listener: TcpListener,
        destination: Destination,
    ) -> impl Future<Output = ()> {
        // This does not wait for the first poll, by when the app may have connected.
        tune_for_pod(&listener);
        async move {
            loop {
                self.spawn_tuned(listen::accept(&listener).await.0, destination.clone());
            }
        }
    }

    /// Carries a connection that the app takes to be open already.
    pub(crate) fn spawn(self: &Arc<Self>, app: TcpStream, destination: Destination) {
        tune_for_pod(&app);
        self.spawn_tuned(app, destination);
    }

    fn spawn_tuned(self: &Arc<Self>, app: TcpStream, destination: Destination) {
        let outbound = self.clone();
        self.dispatcher.place(Work::Connection).hand_over(app, move |app, assigned| {
            outbound.spawn_here(app, destination, assigned);
        });
    }

    fn spawn_here(
        self: &Arc<Self>,
        mut app: TcpStream,
        destination: Destination,
        assigned: Assigned,
    ) {
        let outbound = self.clone();
        let account = self.budget.open(Caller::App);
        self.relays.spawn(async move {
            let _assigned = assigned;
            let _socket = account.charge_socket(&app);
            let carried = account
                .guard(pin!(async {
                    // Boxed, so that an open connection does not keep the memory of a handshake.
                    let relaying = Box::pin(outbound.connect(&destination, None, &account))
                        .await
                        .map(|plan| relay::relay(&mut app, plan))?;
                    relaying.await
                }))
                .await;
            if let Err(error) = carried {
                tracing::debug!(?destination, %error, "an outbound connection failed");
                reset(app);
            }
        });
    }

    /// Reaches a server, so that the app's dial can fail if there is none. `dialled` is the address
    /// that the app asked for, unless that was a loopback address from the proxy's DNS.
    pub(crate) async fn connect(
        self: &Arc<Self>,
        destination: &Destination,
        dialled: Option<IpAddr>,
        account: &Account,
    ) -> io::Result<Plan> {
        if let Destination::Outside(address) = *destination {
            return Ok(Plan::opaque(self.connect_outside(address).await?, account));
        }
        let dialer = self.dialer(destination, dialled.map(|ip| ip.is_ipv6()));
        let mut plan = plan(dialer, &self.view, account).await?;
        plan.handler.tracer = Some(self.metrics.tracer.clone());
        Ok(plan)
    }

    fn dialer(self: &Arc<Self>, destination: &Destination, is_ipv6: Option<bool>) -> Arc<Dialer> {
        let balancer = self.balancers.of(destination);
        let connector = Connector { outbound: self.clone(), balancer: balancer.clone(), is_ipv6 };
        Dialer::new(balancer, Arc::new(connector))
    }

    async fn connect_outside(&self, address: SocketAddr) -> io::Result<Upstream> {
        let mut key = plaintext_key(Direction::Outbound, address.ip());
        if let Some(view) = &*self.view.load() {
            key.service = view.service_at(address.ip()).unwrap_or_default().to_owned();
        }
        let outside = match &self.egress {
            Some(egress) => egress.admit(address)?,
            None => None,
        };
        let (outside_key, admitted) = outside.unzip();
        let key = outside_key.unwrap_or(key);
        let stream = self.dial_plain(address, OUTSIDE_CONNECT_TIME_LIMIT).await;
        let stream = stream.inspect_err(|error| self.metrics.failed(key.clone(), error))?;
        Ok(Upstream::plain(stream, self.metrics.opened(key)).with_admission(admitted))
    }

    async fn dial_plain(&self, address: SocketAddr, limit: Duration) -> io::Result<TcpStream> {
        // On a user's own machine, a pod's address may be that of something else.
        if self.tunnels.detour.is_some() {
            return Err(io::Error::other("no proxy serves that port"));
        }
        let stream = timeout(limit, TcpStream::connect(address)).await??;
        self.ports.note_own_dial(address);
        tune_for_network(&stream)?;
        Ok(stream)
    }
}

async fn plan(dialer: Arc<Dialer>, view: &SharedView, account: &Account) -> io::Result<Plan> {
    let is_routed = match (&dialer.balancer.destination, &*view.load()) {
        (Destination::Service { service, port }, Some(view)) => {
            view.routes_can_answer(service, *port)
        }
        _ => false,
    };
    let router = Router::new(dialer.clone());
    let server = if dialer.balancer.has_opaque_hosts() {
        Server::Connected(dialer.dial_first().await?)
    } else {
        first_server(&router, is_routed).await?
    };
    Ok(Plan { server, handler: Handler { router: Some(router), ..Handler::new(account.clone()) } })
}

/// Dials the Service's own endpoints for a connection whose protocol is not known yet.
///
/// A timeout covers dialling, but it can only be answered to a request. So if half of it passes, the app
/// is let in with the dial still under way. A port that `is_routed` may not need those endpoints at all.
async fn first_server(router: &Router, is_routed: bool) -> io::Result<Server> {
    if is_routed && !router.own.balancer.may_speak_first() {
        return Ok(Server::Pending(None));
    }
    if router.own.has_kept_connection() {
        return Ok(Server::Kept);
    }
    let half_timeout = router.settings().timeout().map(|timeout| timeout / 2);
    let patience = half_timeout.into_iter().chain(is_routed.then_some(ROUTED_DIAL_WAIT)).min();
    let mut dialling = router.own.clone().dial_first();
    let Some(patience) = patience else { return dialling.await.map(Server::Connected) };
    let began = Instant::now();
    match timeout(patience, &mut dialling).await {
        Ok(Err(_)) if is_routed => Ok(Server::Pending(None)),
        Ok(upstream) => upstream.map(Server::Connected),
        Err(_) => {
            router.note_slow_dial(began);
            Ok(Server::Pending(Some(dialling)))
        }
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
        Ok(Upstream::tunnelled(session, admitted, metrics.opened(self.series_key(Some(host)))))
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
fn is_unanswered(error: &io::Error) -> bool {
    let own = [Errno::MFILE, Errno::NFILE, Errno::NOBUFS, Errno::NOMEM, Errno::ADDRNOTAVAIL];
    let is_own = Errno::from_io_error(error).is_some_and(|errno| own.contains(&errno));
    let is_on_the_way =
        GatewayFault::of(error).is_some_and(|fault| fault != GatewayFault::PodUnreachable);
    !is_own && !is_on_the_way && !tunnel::OpenReply::is_cause_of(error)
}
