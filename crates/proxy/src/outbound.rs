//! Carries the app's connections to where they were meant to go.

mod connector;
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

use borough_api::{listen, v1::Direction};
use borough_pki::tls::Keyring;
use parking_lot::Mutex;
use tokio::{
    net::{TcpListener, TcpStream},
    time::{Instant, timeout},
};
use tokio_util::task::TaskTracker;

use self::connector::PoolKey;
use crate::{
    admission::Admissions,
    balance::Balancers,
    egress::Egress,
    io::{reset, tune_for_network, tune_for_pod},
    memory::{Account, Budget, Caller},
    metrics::{Metrics, plaintext_key},
    pipeline::Handler,
    ports::Ports,
    relay::{self, Plan, Server},
    routing::Router,
    tunnel,
    upstream::{Dialer, Pool, Upstream},
    view::{Destination, SharedView},
    workers::{Assigned, Dispatcher, Work},
};

/// Longer than for a pod, since a slow network outside the cluster is not the proxy's to judge.
const OUTSIDE_CONNECT_TIME_LIMIT: Duration = Duration::from_secs(30);
/// How long the app's dial waits for a Service's own endpoints, if its routes may lead elsewhere.
const ROUTED_DIAL_WAIT: Duration = Duration::from_millis(100);

pub(crate) struct Outbound {
    pub(crate) keyring: Arc<Keyring>,
    pub(crate) view: SharedView,
    pub(crate) tunnels: tunnel::Pool,
    pub(crate) balancers: Balancers,
    pub(crate) pools: Mutex<HashMap<PoolKey, Weak<Pool>>>,
    pub(crate) keep_time: Duration,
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
    if let Some(until) = router.own.kept_until() {
        return Ok(Server::Kept { until });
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
