//! Makes the upstream connections for one connection of the app.

mod monitor;

use std::{
    io,
    pin::Pin,
    sync::{Arc, OnceLock},
    time::Duration,
};

use tokio::time::{Instant, timeout};

use super::{
    connection::{Meters, Upstream},
    pool::Pool,
};
use crate::{
    balance::{Balancer, Host, Rank},
    metrics::ConnectionMetrics,
    view::Destination,
};

/// How many endpoints are dialled for one connection, and how many of its fallback's. Nothing has been
/// sent when a dial fails.
const MAX_DIALS: usize = 3;
/// How long a dial may take while a farther host could take the call. It outlasts one lost SYN, and a
/// call still reaches its fallback within five seconds after [`MAX_DIALS`] of them.
const DIAL_PATIENCE: Duration = Duration::from_millis(1200);
/// The same on a detour, where a first dial of a healthy host takes several round trips to the cluster.
const DETOUR_PATIENCE: Duration = Duration::from_secs(4);
const OVERDUE_MESSAGE: &str = "the endpoint is slow to answer";
/// A request that had used up its time before it dialled says nothing of the host.
const SHORTEST_OVERDUE: Duration = Duration::from_millis(20);

pub(crate) type Dialling = Pin<Box<dyn Future<Output = io::Result<Upstream>> + Send>>;

/// How the hosts of one destination are reached and counted.
pub(crate) trait Connect: Send + Sync {
    fn connect(self: Arc<Self>, host: Arc<Host>) -> Dialling;

    /// Whether its dials come from outside the cluster, as those of `borough connect` do.
    fn takes_detour(&self) -> bool {
        false
    }

    /// A dialer for another destination, to which a route sends the same connection's requests.
    fn dialer_for(self: Arc<Self>, destination: &Destination) -> Arc<Dialer>;

    /// The pool that all of the app's connections to this destination share.
    fn pool(&self) -> Arc<Pool>;

    /// That pool, if it exists already.
    fn existing_pool(&self) -> Option<Arc<Pool>> {
        None
    }

    /// Where a request counts that reached no host.
    fn unconnected_metrics(&self) -> ConnectionMetrics;

    /// Counts a connection that could not be made. `host` is the last that was dialled.
    fn count_failure(&self, host: Option<&Host>, error: &io::Error);
}

pub(crate) struct Dialer {
    pub(crate) balancer: Arc<Balancer>,
    connector: Arc<dyn Connect>,
    pool: OnceLock<Arc<Pool>>,
}

/// The search for a host that can be reached. It tries one after another.
pub(crate) struct Search<'a> {
    dialer: &'a Dialer,
    failed: Vec<Arc<Host>>,
    /// A host that was only slow. If all others fail, it is dialled again and given its full time.
    last_resort: Option<Arc<Host>>,
    last_error: Option<io::Error>,
    has_waited: bool,
}

/// Ejects a host if its dial is given up after a good part of the request's time. The dial's own
/// time limit is longer, and until then every request that chose this host would time out.
struct PendingDial {
    host: Option<Arc<Host>>,
    overdue_at: Instant,
}

impl Dialer {
    pub(crate) fn new(balancer: Arc<Balancer>, connector: Arc<dyn Connect>) -> Arc<Self> {
        Arc::new(Self { balancer, connector, pool: OnceLock::new() })
    }

    pub(crate) fn for_destination(&self, destination: &Destination) -> Arc<Self> {
        self.connector.clone().dialer_for(destination)
    }

    /// Whether its destination is this port of this Service.
    pub(crate) fn leads_to(&self, key: &str, service_port: u32) -> bool {
        matches!(
            &self.balancer.destination,
            Destination::Service { service, port } if u32::from(*port) == service_port && **service == *key
        )
    }

    /// Dials the connection's first upstream, before anything is known of its protocol.
    pub(crate) fn dial_first(self: Arc<Self>) -> Dialling {
        Box::pin(async move {
            let timeout = self.balancer.settings().timeout();
            let mut search = self.search();
            loop {
                let Some(host) = search.next(|_| Rank::default()) else {
                    if search.await_new_endpoints().await {
                        continue;
                    }
                    return Err(search.give_up());
                };
                let deadline = timeout.map(|timeout| Instant::now() + timeout);
                match self.dial(host.clone(), deadline).await {
                    Ok(upstream) => return Ok(upstream),
                    Err(error) => search.note_failure(host, error),
                }
            }
        })
    }

    pub(crate) fn search(&self) -> Search<'_> {
        Search {
            dialer: self,
            failed: Vec::new(),
            last_resort: None,
            last_error: None,
            has_waited: false,
        }
    }

    pub(crate) fn pool(&self) -> &Arc<Pool> {
        self.pool.get_or_init(|| self.connector.pool())
    }

    /// Until when a connection that an earlier client has left waits for a request, if one is open.
    pub(crate) fn kept_until(&self) -> Option<Instant> {
        let existing = self.connector.existing_pool()?;
        self.pool.get_or_init(|| existing).kept_until()
    }

    pub(crate) fn unconnected(&self) -> Meters {
        Meters { metrics: Arc::new(self.connector.unconnected_metrics()), host: None }
    }

    /// `deadline` is when the request that waits for the dial will give up.
    pub(crate) async fn dial(
        &self,
        host: Arc<Host>,
        deadline: Option<Instant>,
    ) -> io::Result<Upstream> {
        let connecting = self.connector_of(&host).connect(host.clone());
        let dialling = record_dial(host.clone(), connecting);
        // An ejected host is dialled only when no better one is left.
        if self.balancer.has_spare_for(&host) && host.is_healthy() {
            let patience = patience_of(&*self.connector);
            return Box::pin(give_up_early(dialling, host, patience, deadline)).await;
        }
        match deadline {
            Some(deadline) => Box::pin(outlive_request(dialling, host, deadline)).await,
            None => dialling.await,
        }
    }

    /// A fallback's host is reached and counted as if the app had dialled the peer's Service.
    fn connector_of(&self, host: &Host) -> Arc<dyn Connect> {
        match &host.fallback {
            Some(fallback) => self.for_destination(fallback).connector.clone(),
            None => self.connector.clone(),
        }
    }
}

fn patience_of(connector: &dyn Connect) -> Duration {
    if connector.takes_detour() { DETOUR_PATIENCE } else { DIAL_PATIENCE }
}

async fn record_dial(host: Arc<Host>, connecting: Dialling) -> io::Result<Upstream> {
    let connected = connecting.await;
    host.load().note_dial(connected.is_ok());
    let mut upstream = connected?;
    upstream.is_opaque = host.is_opaque();
    upstream.meters.host = Some(host);
    Ok(upstream)
}

/// Stops waiting for a slow dial, which ejects its host until the dial succeeds.
async fn give_up_early(
    dialling: impl Future<Output = io::Result<Upstream>> + Send + 'static,
    host: Arc<Host>,
    patience: Duration,
    deadline: Option<Instant>,
) -> io::Result<Upstream> {
    let patience_ends = Instant::now() + patience;
    let deadline = deadline.map_or(patience_ends, |deadline| deadline.min(patience_ends));
    let dialled = timeout(patience, outlive_request(dialling, host, deadline)).await;
    dialled.unwrap_or_else(|_| Err(io::Error::new(io::ErrorKind::TimedOut, OVERDUE_MESSAGE)))
}

/// Lets a dial go on after its request has timed out. Only its end shows whether the host is well, and
/// whether the tunnel to it has to be replaced.
async fn outlive_request(
    dialling: impl Future<Output = io::Result<Upstream>> + Send + 'static,
    host: Arc<Host>,
    deadline: Instant,
) -> io::Result<Upstream> {
    let now = Instant::now();
    let overdue_at = now + (deadline.saturating_duration_since(now) / 4).max(SHORTEST_OVERDUE);
    let mut pending = PendingDial { host: Some(host), overdue_at };
    let dialled = tokio::spawn(dialling).await;
    pending.host = None;
    dialled?
}

impl Drop for PendingDial {
    fn drop(&mut self) {
        if let Some(host) = &self.host
            && Instant::now() >= self.overdue_at
        {
            host.load().eject();
        }
    }
}

impl Search<'_> {
    /// The next host to try. `rank` says what the request has against each.
    pub(crate) fn next(&self, rank: impl Fn(&Arc<Host>) -> Rank) -> Option<Arc<Host>> {
        let limit = if self.has_waited { 2 * MAX_DIALS } else { MAX_DIALS };
        let fallback_failures = self.failed.iter().filter(|host| host.fallback.is_some()).count();
        let own_failures = self.failed.len() - fallback_failures;
        // Near hosts often fail together, as in the outage of a zone, so the last dial goes far.
        let prefers_far = own_failures % MAX_DIALS == MAX_DIALS - 1;
        let balancer = &self.dialer.balancer;
        let chosen = balancer.choose(|host| {
            let failures = if host.fallback.is_some() { fallback_failures } else { own_failures };
            (failures < limit && !host.is_among(&self.failed))
                .then(|| Rank { prefers_far, ..rank(host) })
        });
        if balancer.has_fallback()
            && let Some(host) = chosen.as_ref().filter(|host| host.fallback.is_none())
        {
            monitor::watch(self.dialer, host);
        }
        chosen.or_else(|| self.last_resort.clone())
    }

    /// For when [`next`](Self::next) has nothing. While the plane is away the known pods may have been
    /// replaced, so this waits for one attempt to reach it. Returns whether the search should go on.
    pub(crate) async fn await_new_endpoints(&mut self) -> bool {
        let balancer = &self.dialer.balancer;
        let Some(outage) = balancer.outage().filter(|_| !self.has_waited) else { return false };
        self.has_waited = true;
        // Boxed, so that a request does not carry the size of a timer.
        Box::pin(outage.await_attempt()).await;
        balancer.outage().is_none()
    }

    pub(crate) fn note_failure(&mut self, host: Arc<Host>, error: io::Error) {
        if host.is_among(&self.failed) {
            self.last_resort = None;
        } else {
            // The requests of an HTTP/2 connection share a dial, and get only the text of its error.
            if self.last_resort.is_none() && error.to_string() == OVERDUE_MESSAGE {
                self.last_resort = Some(host.clone());
            }
            self.failed.push(host);
        }
        self.last_error = Some(error);
    }

    /// Counts the failure, and returns its cause.
    pub(crate) fn give_up(self) -> io::Error {
        let Dialer { balancer, connector, .. } = self.dialer;
        let error = self.last_error.unwrap_or_else(|| io::Error::other(balancer.why_empty()));
        match self.failed.last() {
            Some(host) => self.dialer.connector_of(host).count_failure(Some(host.as_ref()), &error),
            None => connector.count_failure(None, &error),
        }
        error
    }
}
