//! The data plane: a sidecar that carries its pod's calls over mutual TLS, and counts them.
//!
//! A call goes from [`capture`] through [`outbound`] and a [`tunnel`] to the other pod's
//! [`inbound`]. At both ends a [`relay`] moves the bytes and tells [`observe`] what it saw.
//! [`admission`] ends it when trust does.
//! [`control`] talks to the plane, and nothing on the data path waits for it.

mod admission;
mod capture;
mod control;
mod inbound;
mod observe;
mod outbound;
mod relay;
mod tunnel;

use std::{
    io,
    net::{IpAddr, Ipv4Addr, SocketAddr},
    path::PathBuf,
    pin::pin,
    sync::Arc,
    time::{Duration, SystemTime},
};

use arc_swap::ArcSwapOption;
use borough_api::{
    catalog::{Catalog, Service},
    listen, probes,
    v1::{LocalPod, TrustReport},
};
use borough_config::{PlaneRef, ServiceKey, pod, ports};
use borough_pki::{SpiffeId, tls::Keyring};
use ipnet::Ipv4Net;
use tokio::time::Instant;
use tokio_util::{sync::CancellationToken, task::TaskTracker};

pub use self::observe::AccessLog;
use self::{admission::Admissions, capture::Capture, observe::Observer, tunnel::Pool};

/// The kubelet stops a sidecar after the app, so only the last bytes are still under way.
const DRAIN_TIME_LIMIT: Duration = Duration::from_secs(3);
const LAST_REPORT_TIME_LIMIT: Duration = Duration::from_secs(2);

#[derive(Debug, Clone)]
pub struct Config {
    /// The plane's control port, as `HOST:PORT`.
    pub plane_address: String,
    pub pod_ip: IpAddr,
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
            token_file: [pod::IDENTITY_DIR, pod::TOKEN_FILE].iter().collect(),
            trust_dir: pod::IDENTITY_DIR.into(),
            state_dir: pod::STATE_DIR.into(),
            resolv_conf: "/etc/resolv.conf".into(),
            nameserver_port: ports::DNS,
            dns_address: (Ipv4Addr::new(127, 127, 0, 53), ports::DNS).into(),
            capture_range: Ipv4Net::new_assert(Ipv4Addr::new(127, 128, 0, 0), 9),
            access_log: None,
        }
    }
}

/// What the data path works with.
struct Mesh {
    pod_ip: IpAddr,
    keyring: Arc<Keyring>,
    /// What the keyring holds, as the plane is told it.
    held: parking_lot::Mutex<TrustReport>,
    /// `None` until the plane has first answered. It is kept while the plane is away.
    view: ArcSwapOption<View>,
    pool: Pool,
    admissions: Admissions,
    observer: Observer,
    /// The app's connections that are being carried.
    relays: TaskTracker,
}

/// What the plane last said.
#[derive(Debug, Clone, Default)]
struct View {
    pod: LocalPod,
    catalog: Catalog,
    /// Members whose Services the plane cannot list.
    unknown_namespaces: Vec<String>,
    /// When the plane was lost, if it is not back.
    unconfirmed_since: Option<Instant>,
}

impl View {
    fn is_unknown(&self, service: &str) -> bool {
        ServiceKey::split(service).is_some_and(|key| {
            key.peer.is_none() && self.unknown_namespaces.iter().any(|it| it == key.namespace)
        })
    }

    /// Adds what was last known of the unknown namespaces, but for endpoints that prove no identity.
    fn with_last_known(mut self, before: &Self) -> Self {
        for (name, service) in &before.catalog.0 {
            if self.is_unknown(name) {
                let mut service = Service::clone(service);
                service.endpoints.retain(|_, endpoint| !endpoint.spiffe_id.is_empty());
                self.catalog.0.insert(name.clone(), Arc::new(service));
            }
        }
        self
    }
}

impl Mesh {
    fn new(pod_ip: IpAddr, access_log: Option<AccessLog>) -> Arc<Self> {
        Arc::new(Self {
            pod_ip,
            keyring: Arc::default(),
            held: Default::default(),
            view: ArcSwapOption::empty(),
            pool: Pool::default(),
            admissions: Admissions::default(),
            observer: Observer::new(access_log),
            relays: TaskTracker::new(),
        })
    }

    fn identity(&self) -> Option<SpiffeId> {
        self.keyring.credential.load().as_ref().map(|own| own.holder().id.clone())
    }

    fn note_plane_lost(&self) {
        if let Some(view) = self.view.load_full().filter(|view| view.unconfirmed_since.is_none()) {
            self.view.store(Some(Arc::new(View {
                unconfirmed_since: Some(Instant::now()),
                ..View::clone(&view)
            })));
        }
    }

    fn is_ready(&self) -> bool {
        let credential = self.keyring.credential.load();
        let certified = credential.as_ref().map(|own| own.holder()).is_some_and(|own| {
            let revocation = self.keyring.trust.load().revocation_of(&own.id, own.pod_uid.as_ref());
            SystemTime::now() < own.not_after && revocation.is_none()
        });
        certified && self.view.load().is_some()
    }
}

/// Runs a proxy until `stop`, then lets the last bytes and the last report out.
pub async fn run(config: Config, stop: impl Future<Output = ()>) -> io::Result<()> {
    let mesh = Mesh::new(config.pod_ip, config.access_log.clone());
    let tunnels = listen::bind((config.pod_ip, ports::TUNNEL).into())?;
    let health = listen::bind((config.pod_ip, ports::HEALTH).into())?;
    let capture = Arc::new(Capture::open(&config, mesh.clone())?);
    let dns = capture::dns::Server::bind(&config, capture.clone()).await?;

    let drained = CancellationToken::new();
    let probed = mesh.clone();
    let mut control = pin!(control::run(&config, &mesh, &capture, &drained));
    let until_drained = async {
        tokio::select! {
            () = stop => {}
            never = inbound::serve(tunnels, &mesh) => never,
            never = dns.serve() => never,
            never = mesh.pool.keep_tidy() => never,
            never = probes::serve(health, move || probed.is_ready()) => never,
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
