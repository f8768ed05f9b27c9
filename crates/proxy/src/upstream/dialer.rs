//! Makes the upstream connections for one connection of the app.

use std::{
    io,
    pin::Pin,
    sync::{Arc, OnceLock},
    time::Duration,
};

use parking_lot::Mutex;
use tokio::time::Instant;

use super::{
    connection::{Meters, Upstream},
    pool::Pool,
};
use crate::{
    balance::{Attempts, Balancer, Host},
    metrics::ConnectionMetrics,
};

/// How many endpoints are dialled for one connection. Nothing has been sent when a dial fails.
const MAX_DIALS: usize = 3;

pub(crate) type Dialling = Pin<Box<dyn Future<Output = io::Result<Upstream>> + Send>>;

/// How the hosts of one destination are reached and counted.
pub(crate) trait Connect: Send + Sync {
    fn connect(self: Arc<Self>, host: Arc<Host>) -> Dialling;

    /// The pool that all of the app's connections to this destination share.
    fn pool(&self) -> Arc<Pool>;

    /// Where a request counts that reached no host.
    fn unconnected_metrics(&self) -> ConnectionMetrics;

    /// Counts a connection that could not be made. `host` is the last that was dialled.
    fn count_failure(&self, host: Option<&Host>, error: &io::Error);
}

pub(crate) struct Dialer {
    pub(crate) balancer: Arc<Balancer>,
    connector: Arc<dyn Connect>,
    pool: OnceLock<Arc<Pool>>,
    /// When the app dialled, if it then had to wait. Its first request is timed from there.
    slow_dial: Mutex<Option<Instant>>,
}

/// The search for a host that can be reached. It tries one after another.
pub(crate) struct Search<'a> {
    dialer: &'a Dialer,
    failed: Vec<Arc<Host>>,
    last_error: Option<io::Error>,
}

/// Ejects a host if its dial is given up after a good part of the Service's timeout. The dial's own
/// time limit is longer, and until then every request that chose this host would time out.
struct PendingDial {
    host: Option<Arc<Host>>,
    overdue_at: Instant,
}

impl Dialer {
    pub(crate) fn new(balancer: Arc<Balancer>, connector: Arc<dyn Connect>) -> Self {
        Self { balancer, connector, pool: OnceLock::new(), slow_dial: Mutex::default() }
    }

    /// Dials the connection's first upstream, before anything is known of its protocol.
    pub(crate) fn dial_first(&self) -> Dialling {
        let dialer = Self::new(self.balancer.clone(), self.connector.clone());
        Box::pin(async move {
            let mut search = dialer.search();
            while let Some(host) = search.next(|_| 0) {
                match dialer.dial(host.clone()).await {
                    Ok(upstream) => return Ok(upstream),
                    Err(error) => search.note_failure(host, error),
                }
            }
            Err(search.give_up())
        })
    }

    pub(crate) fn note_slow_dial(&self, began: Instant) {
        *self.slow_dial.lock() = Some(began);
    }

    pub(crate) fn attempts(&self, method: &str) -> Attempts {
        // A request that comes much later than the dial has not been waiting for it.
        let follows_dial = |began: &Instant| {
            self.balancer.timeout().is_some_and(|timeout| began.elapsed() < timeout * 3 / 4)
        };
        let started = self.slow_dial.lock().take().filter(follows_dial);
        self.balancer.attempts(method, started)
    }

    pub(crate) fn search(&self) -> Search<'_> {
        Search { dialer: self, failed: Vec::new(), last_error: None }
    }

    pub(crate) fn pool(&self) -> &Arc<Pool> {
        self.pool.get_or_init(|| self.connector.pool())
    }

    pub(crate) fn unconnected(&self) -> Meters {
        Meters { metrics: Arc::new(self.connector.unconnected_metrics()), host: None }
    }

    pub(crate) async fn dial(&self, host: Arc<Host>) -> io::Result<Upstream> {
        let connecting = self.connector.clone().connect(host.clone());
        let dialling = record_dial(host.clone(), connecting);
        match self.balancer.timeout() {
            Some(timeout) => Box::pin(outlive_request(dialling, host, timeout)).await,
            None => dialling.await,
        }
    }
}

async fn record_dial(host: Arc<Host>, connecting: Dialling) -> io::Result<Upstream> {
    let connected = connecting.await;
    host.load().note_dial(connected.is_ok());
    let mut upstream = connected?;
    upstream.is_opaque = host.is_opaque();
    upstream.meters.host = Some(host);
    Ok(upstream)
}

/// Lets a dial go on after its request has timed out. Only its end shows whether the host is well, and
/// whether the tunnel to it has to be replaced.
async fn outlive_request(
    dialling: impl Future<Output = io::Result<Upstream>> + Send + 'static,
    host: Arc<Host>,
    timeout: Duration,
) -> io::Result<Upstream> {
    let mut pending = PendingDial { host: Some(host), overdue_at: Instant::now() + timeout / 4 };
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
    /// The next host to try. Those with the lowest `rank` come first.
    pub(crate) fn next(&self, rank: impl Fn(&Arc<Host>) -> u8) -> Option<Arc<Host>> {
        if self.failed.len() >= MAX_DIALS {
            return None;
        }
        self.dialer.balancer.choose(|host| (!host.is_among(&self.failed)).then(|| rank(host)))
    }

    pub(crate) fn note_failure(&mut self, host: Arc<Host>, error: io::Error) {
        self.failed.push(host);
        self.last_error = Some(error);
    }

    /// Counts the failure, and returns its cause.
    pub(crate) fn give_up(self) -> io::Error {
        let Dialer { balancer, connector, .. } = self.dialer;
        let error = self.last_error.unwrap_or_else(|| io::Error::other(balancer.why_empty()));
        connector.count_failure(self.failed.last().map(Arc::as_ref), &error);
        error
    }
}
