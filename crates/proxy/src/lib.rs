//! The data plane: a sidecar that carries its pod's calls over mutual TLS, and counts them.
//!
//! A call goes from [`capture`] through [`outbound`] and a [`tunnel`] to the other pod's
//! [`inbound`]. At both ends a [`relay`] moves the bytes and tells [`observe`] what it saw.
//! [`admission`] ends it when trust does, and [`authz`] holds it to the Policies.
//! [`takeover`] works with the launcher, which brings the app's ports and dials here.
//! [`control`] talks to the plane, and nothing on the data path waits for it.

mod admission;
mod alarm;
mod authz;
mod capture;
mod control;
mod inbound;
mod kernel;
mod observe;
mod outbound;
mod relay;
mod spare;
mod takeover;
mod tunnel;
mod view;

use std::{
    io,
    net::{IpAddr, Ipv4Addr, SocketAddr},
    path::PathBuf,
    pin::pin,
    sync::{Arc, OnceLock},
    time::{Duration, SystemTime},
};

use arc_swap::ArcSwapOption;
use borough_api::{listen, probes};
use borough_config::{Mode, PlaneRef, pod, ports};
use borough_pki::{SpiffeId, tls::Keyring};
use borough_takeover::callers::CallerTable;
use ipnet::Ipv4Net;
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use self::{
    admission::Admissions,
    authz::Authorizer,
    capture::Capture,
    observe::Observer,
    outbound::Balancers,
    takeover::{Ports, Takeover, readiness::Readiness},
    tunnel::Pool,
    view::View,
};
pub use self::{kernel::nftables::redirect, observe::AccessLog};

#[cfg(feature = "fuzz")]
pub mod fuzz {
    pub use crate::{capture::fuzz::pod_files, relay::fuzz::http, tunnel::fuzz::tunnel};
}

/// The kubelet stops a sidecar after the app, so only the last bytes are still under way.
const DRAIN_TIME_LIMIT: Duration = Duration::from_secs(3);
const LAST_REPORT_TIME_LIMIT: Duration = Duration::from_secs(2);

#[derive(Debug, Clone)]
pub struct Config {
    /// The plane's control port, as `HOST:PORT`.
    pub plane_address: String,
    pub pod_ip: IpAddr,
    /// A dual-stack pod's second address.
    pub other_ip: Option<IpAddr>,
    pub mode: Mode,
    /// The app's containers that run for as long as the pod.
    pub containers: Vec<String>,
    /// Whether every socket that the proxy can see is its own pod's.
    pub owns_network: bool,
    pub token_file: PathBuf,
    /// The keys of the trust ConfigMap, as files.
    pub trust_dir: PathBuf,
    /// Outlives a restart of the proxy.
    pub state_dir: PathBuf,
    /// The pod's real `resolv.conf`.
    pub resolv_conf: PathBuf,
    /// The port of the name servers in it.
    pub nameserver_port: u16,
    pub dns_address: SocketAddr,
    /// The loopback addresses that stand for Services.
    pub capture_range: Ipv4Net,
    pub access_log: Option<AccessLog>,
}

impl Config {
    /// For a pod as `inject` leaves it.
    pub fn in_pod(plane: &PlaneRef, pod_ip: IpAddr) -> Self {
        Self {
            plane_address: format!("{}:{}", plane.host(), ports::CONTROL),
            pod_ip,
            other_ip: None,
            mode: Mode::default(),
            containers: Vec::new(),
            owns_network: true,
            token_file: [pod::IDENTITY_DIR, pod::TOKEN_FILE].iter().collect(),
            trust_dir: pod::IDENTITY_DIR.into(),
            state_dir: pod::STATE_DIR.into(),
            resolv_conf: "/etc/resolv.conf".into(),
            nameserver_port: ports::DNS,
            dns_address: (pod::PROXY_ADDRESS, ports::DNS).into(),
            capture_range: Ipv4Net::new_assert(Ipv4Addr::new(127, 128, 0, 0), 9),
            access_log: None,
        }
    }
}

/// What the data path works with.
struct Mesh {
    config: Config,
    keyring: Arc<Keyring>,
    /// `None` until the plane has first answered. It is kept while the plane is away.
    view: ArcSwapOption<View>,
    pool: Pool,
    balancers: Balancers,
    ports: Ports,
    /// Set in a pod with a launcher.
    callers: OnceLock<CallerTable>,
    readiness: Readiness,
    admissions: Admissions,
    authorizer: Arc<Authorizer>,
    observer: Observer,
    /// The app's connections that are being carried.
    relays: TaskTracker,
}

impl Mesh {
    fn new(config: &Config) -> Arc<Self> {
        let resources = tunnel::Resources::default();
        Arc::new(Self {
            config: config.clone(),
            keyring: Arc::default(),
            view: ArcSwapOption::empty(),
            pool: Pool::new(resources.clone()),
            balancers: Balancers::default(),
            ports: Ports::default(),
            callers: OnceLock::new(),
            readiness: Readiness::new(config),
            admissions: Admissions::default(),
            authorizer: Authorizer::new(config.pod_ip, config.owns_network),
            observer: Observer::new(config.access_log.clone()),
            relays: resources.relays,
        })
    }

    fn identity(&self) -> Option<SpiffeId> {
        self.keyring.credential.load().as_ref().map(|own| own.holder().id.clone())
    }

    fn pod_ips(&self) -> impl Iterator<Item = IpAddr> {
        [self.config.pod_ip].into_iter().chain(self.config.other_ip)
    }

    fn passes_probe(&self, path: &str, prober: IpAddr) -> Option<bool> {
        if ![probes::READY_PATH, pod::ENFORCED_PATH].contains(&path) {
            return None;
        }
        self.authorizer.note_prober(prober);
        Some(self.is_ready() && (path == probes::READY_PATH || self.readiness.passes(self)))
    }

    fn is_ready(&self) -> bool {
        let credential = self.keyring.credential.load();
        let certified = credential.as_ref().map(|own| own.holder()).is_some_and(|own| {
            let revocation = self.keyring.trust.load().revocation_of(&own.id, own.pod_uid.as_ref());
            SystemTime::now() < own.not_after && revocation.is_none()
        });
        certified && self.view.load().is_some() && self.authorizer.has_policies()
    }
}

/// Runs a proxy until `stop`, then lets the last bytes and the last report out.
pub async fn run(config: Config, stop: impl Future<Output = ()>) -> io::Result<()> {
    let mesh = Mesh::new(&config);
    let tunnels = listen::bind((config.pod_ip, ports::TUNNEL).into())?;
    let health = listen::bind((config.pod_ip, ports::HEALTH).into())?;
    let capture = Arc::new(Capture::open(&config, mesh.clone())?);
    let dns = capture::dns::Server::bind(&config, capture.clone())?;

    let variables = listen::bind((config.dns_address.ip(), ports::OUTBOUND).into())?;
    let names = dns.names();
    let _redirected = capture::redirected::listen(&mesh, &capture)?;
    let takeover = Takeover::open(&mesh, &capture).await?;
    let drained = CancellationToken::new();
    let probed = mesh.clone();
    let passes = move |path: &str, prober| probed.passes_probe(path, prober);
    let settings = control::Settings {
        plane_address: &config.plane_address,
        token_file: &config.token_file,
        trust_dir: &config.trust_dir,
    };
    let handles = control::Handles {
        keyring: &mesh.keyring,
        view: &mesh.view,
        authorizer: &mesh.authorizer,
        observer: &mesh.observer,
        capture: &capture,
        review_admissions: &|| mesh.review_admissions(),
    };
    let mut control = pin!(control::run(settings, handles, &drained));
    let until_drained = async {
        tokio::select! {
            () = stop => {}
            never = inbound::serve(tunnels, &mesh) => never,
            never = dns.serve() => never,
            never = mesh.pool.keep_tidy() => never,
            never = mesh.balancers.keep_tidy() => never,
            never = capture::variables::serve(variables, &mesh, names.clone()) => never,
            never = capture::snapshot::keep_current(&names) => never,
            never = takeover.serve() => never,
            never = takeover::bypass::keep_counting(&mesh) => never,
            never = probes::serve_paths(health, passes) => never,
        }
        tracing::info!(connections = mesh.relays.len(), "stopping");
        mesh.relays.close();
        let _ = tokio::time::timeout(DRAIN_TIME_LIMIT, mesh.relays.wait()).await;
        drained.cancel();
        tokio::time::sleep(LAST_REPORT_TIME_LIMIT).await;
    };
    tokio::select! {
        () = until_drained => {}
        () = &mut control => {}
    }
    Ok(())
}
