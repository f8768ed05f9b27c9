//! The proxy of `borough connect`, which runs in the CLI's process on a user's own machine.
//!
//! It is a sidecar's outbound half, so routes, retries and balancing are the same. It has no pod and
//! cannot reach pods. So it has one connection to the plane, over which it gets its certificate and its
//! view, and over which the plane splices its tunnels to the pods.

mod attachment;
mod forward;
mod launcher;
mod names;
mod relay;
mod views;

use std::{
    io,
    net::{Ipv4Addr, SocketAddr},
    path::PathBuf,
    sync::Arc,
    time::Duration,
};

use backon::{BackoffBuilder, ExponentialBuilder};
use borough_api::Connector;
use borough_config::{PodUid, connect::SESSION_PREFIX};
use borough_pki::tls::Keyring;
use parking_lot::Mutex;
use tokio::{sync::watch, task::JoinSet};

pub use self::forward::Forward;
use self::{
    attachment::{Attachment, Failure, Session},
    names::Names,
    relay::Relay,
};
use crate::{
    admission::Admissions,
    balance::{Balancers, KEEP_TIME},
    memory::{Budget, Memory},
    metrics::Metrics,
    outbound::Outbound,
    tunnel,
    view::SharedView,
};

/// The program has ended by then, so only its last bytes are still under way.
const DRAIN_TIME_LIMIT: Duration = Duration::from_secs(3);
const BACKOFF: ExponentialBuilder = ExponentialBuilder::new()
    .with_min_delay(Duration::from_millis(100))
    .with_max_delay(Duration::from_secs(3))
    .with_jitter()
    .without_max_times();

pub struct Config {
    pub connector: Connector,
    pub forwards: Vec<Forward>,
    /// Where a launcher finds the proxy. No other user may be able to enter it.
    pub folder: Option<PathBuf>,
    /// What follows `svc.` in a Service's full name.
    pub cluster_domain: String,
}

pub enum Event {
    /// Calls can be made. It comes once.
    Ready {
        identity: String,
        session: String,
        forwards: Vec<(SocketAddr, Forward)>,
    },
    /// The connection to the plane is lost, and with it the open calls.
    Interrupted {
        cause: String,
    },
    Resumed,
}

/// Runs a session until `stop`. It fails if the session cannot start, and when its right ends.
pub async fn run(
    config: Config,
    report: impl Fn(Event),
    stop: impl Future<Output = ()>,
) -> io::Result<()> {
    let Config { connector, forwards, folder, cluster_domain } = config;
    let name = format!("{SESSION_PREFIX}{:016x}", fastrand::u64(..));
    let name: PodUid = name.parse().map_err(io::Error::other)?;
    let names = Names::new(connector.namespace().clone(), cluster_domain, folder.clone());
    let (link, links) = watch::channel(None);
    let view = SharedView::default();
    let relay = Arc::new(Relay::new(links, view.clone()));
    let outbound = Arc::new(outbound(relay.clone(), view));
    let session = Session {
        connector,
        name,
        link,
        relay,
        names: Arc::new(Mutex::new(names)),
        outbound: outbound.clone(),
    };
    let stopped = async {
        stop.await;
        outbound.relays.close();
        let _ = tokio::time::timeout(DRAIN_TIME_LIMIT, outbound.relays.wait()).await;
    };
    tokio::select! {
        ended = serve(&session, forwards, folder, report) => ended,
        () = stopped => Ok(()),
        never = outbound.tunnels.keep_tidy() => never,
        never = outbound.balancers.keep_tidy() => never,
        never = outbound.budget.keep_reviewing() => never,
    }
}

async fn serve(
    session: &Session,
    forwards: Vec<Forward>,
    folder: Option<PathBuf>,
    report: impl Fn(Event),
) -> io::Result<()> {
    let Session { names, outbound, .. } = session;
    let mut attachment = Attachment::open(session).await?;
    let mut servers = JoinSet::new();
    let mut bound = Vec::new();
    for forward in forwards {
        let destination = forward.destination(&names.lock(), &outbound.view)?;
        let listener = forward.bind()?;
        bound.push((listener.local_addr()?, forward));
        servers.spawn(forward::serve(listener, destination, outbound.clone()));
    }
    if let Some(folder) = folder {
        servers.spawn(launcher::serve(launcher::bind(&folder)?, names.clone(), outbound.clone()));
    }
    let credential = outbound.keyring.credential.load_full();
    report(Event::Ready {
        identity: credential.map(|own| own.holder().id.to_string()).unwrap_or_default(),
        session: session.name.to_string(),
        forwards: bound,
    });
    loop {
        let failure = attachment.hold().await;
        attachment = reattach(session, failure, &report).await?;
        report(Event::Resumed);
    }
}

/// Tries until the plane is back, or the right has ended.
async fn reattach<'a>(
    session: &'a Session,
    mut failure: Failure,
    report: &impl Fn(Event),
) -> Result<Attachment<'a>, Failure> {
    let mut pauses = BACKOFF.build();
    let mut reported = String::new();
    while !failure.is_final
        && let Some(pause) = pauses.next()
    {
        if failure.cause != reported {
            reported = failure.cause.clone();
            report(Event::Interrupted { cause: failure.cause });
        }
        tokio::time::sleep(pause).await;
        match Attachment::open(session).await {
            Ok(attachment) => return Ok(attachment),
            Err(next) => failure = next,
        }
    }
    Err(failure)
}

fn outbound(relay: Arc<Relay>, view: SharedView) -> Outbound {
    let keyring = Arc::<Keyring>::default();
    let budget = Budget::new(Memory::default(), |_| ());
    let resources = tunnel::Resources::new(budget.clone());
    let relays = resources.relays.clone();
    let mut tunnels = tunnel::Pool::new(resources);
    tunnels.detour = Some(relay);
    Outbound {
        admissions: Arc::new(Admissions::new(keyring.clone(), view.clone())),
        // The address only decides to which endpoint of a sticky Service the session keeps.
        balancers: Balancers::new(view.clone(), Ipv4Addr::from_bits(fastrand::u32(..)).into()),
        pools: Default::default(),
        keep_time: KEEP_TIME,
        dispatcher: Default::default(),
        ports: Arc::default(),
        egress: None,
        metrics: Arc::new(Metrics::new(None)),
        keyring,
        view,
        tunnels,
        budget,
        relays,
    }
}
