//! The control plane: a CA, and gRPC services over a view of its member namespaces.
//!
//! [`control`] serves proxies and peers, and [`telemetry`] serves people. Both read the
//! [`directory`]. [`membership`] and [`federation`] fill it as the [`documents`] say, and keep what
//! they have accepted in the [`ledger`].

mod access;
mod audit;
mod ca;
mod control;
mod directory;
mod documents;
mod federation;
mod ledger;
mod membership;
mod policies;
mod server;
mod status;
mod tasks;
mod telemetry;

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use borough_api::probes;
use borough_cluster::{Cluster, ClusterError, tokens::TokenVerifier};
use borough_config::{Lifetimes, PlaneRef, SecretName, TrustDomain, TrustRecordError};
use borough_pki::{
    Peer,
    ca::Settings,
    tls::{ClientCertificate, Keyring},
};
use tokio::{net::TcpListener, sync::watch};

use self::{
    access::{Agents, Gate},
    audit::Audit,
    ca::Ca,
    directory::Directory,
    federation::{Federations, Imports},
    ledger::Ledger,
    membership::Offers,
    status::Board,
    telemetry::Telemetry,
};
pub use self::{
    ca::CaError,
    ledger::{LedgerError, documents_in_force},
};

const RETRY: Duration = Duration::from_secs(1);

#[derive(Debug, Clone)]
pub struct Config {
    pub plane: PlaneRef,
    pub trust_domain: TrustDomain,
    /// Published for `inject`.
    pub proxy_image: String,
    pub lifetimes: Lifetimes,
    /// A Secret of the plane's namespace, whose CA is used in place of own roots.
    pub issuer_secret: Option<SecretName>,
}

impl Config {
    pub fn new(plane: PlaneRef, proxy_image: String) -> Self {
        let trust_domain = plane.default_trust_domain();
        Self {
            plane,
            trust_domain,
            proxy_image,
            lifetimes: Lifetimes::DEFAULT,
            issuer_secret: None,
        }
    }

    fn ca_settings(&self) -> Settings {
        let Self { plane, trust_domain, lifetimes, issuer_secret, .. } = self.clone();
        Settings { plane, trust_domain, lifetimes, issuer_secret }
    }
}

pub struct Listeners {
    pub api: TcpListener,
    pub control: TcpListener,
    pub health: TcpListener,
}

/// A fault that waiting will not mend.
#[derive(Debug, thiserror::Error)]
pub enum PlaneError {
    #[error(transparent)]
    Ca(#[from] CaError),
    #[error(transparent)]
    Cluster(#[from] ClusterError),
    #[error(transparent)]
    Ledger(#[from] LedgerError),
}

/// What the plane's controllers and services share.
struct Plane {
    config: Config,
    cluster: Arc<dyn Cluster>,
    ca: Ca,
    /// Trusts this plane's own domain, and its peers' planes.
    keyring: Arc<Keyring>,
    ledger: Ledger,
    imports: Imports,
    agents: Agents,
    audit: Arc<Audit>,
    directory: watch::Sender<Arc<Directory>>,
    board: watch::Sender<Board>,
}

impl Plane {
    fn directory(&self) -> Arc<Directory> {
        self.directory.borrow().clone()
    }
}

/// Runs a plane until it is dropped, which closes its connections.
pub async fn run(config: Config, cluster: Arc<dyn Cluster>, listeners: Listeners) -> PlaneError {
    let Listeners { api, control, health } = listeners;
    let ready = Arc::new(AtomicBool::new(false));
    let probed = ready.clone();
    tokio::select! {
        Err(error) = serve(config, cluster, api, control, &ready) => error,
        never = probes::serve(health, move |_| probed.load(Ordering::Relaxed)) => never,
    }
}

async fn serve(
    config: Config,
    cluster: Arc<dyn Cluster>,
    api: TcpListener,
    control: TcpListener,
    ready: &AtomicBool,
) -> Result<std::convert::Infallible, PlaneError> {
    let home = membership::Home::log_in(&config.plane, &*cluster).await?;
    let audit = Arc::<Audit>::default();
    // Trust is read before the CA: a replica that has published it has stored the CA before.
    let had_ca = retrying(|| home.agent().read_trust()).await != Err(TrustRecordError::Empty);
    let (ca, upkeep) = Ca::open(&config, &cluster, had_ca, audit.clone()).await;
    retrying(|| async {
        // The wait for a repair can outlast a login.
        home.renew_login().await?;
        ca.publish(home.agent()).await.map_err(|error| error.to_string())
    })
    .await;
    let keyring = Keyring::anonymous(ca.trust().map_err(CaError::Roots)?);
    ca.certify_plane(&keyring)?;
    let plane = Arc::new(Plane {
        ledger: Ledger::open(&config.plane, &*cluster).await?,
        imports: Imports::open(&*cluster).await,
        agents: Agents::default(),
        audit,
        directory: watch::Sender::new(Arc::new(Directory::new(&config, ca.published()))),
        board: watch::Sender::default(),
        config,
        cluster,
        ca,
        keyring,
    });
    tokio::select! {
        never = home.tend(&plane) => never,
        never = upkeep.run(&plane, ready) => never,
        never = plane.ca.keep_plane_certified(&plane.keyring) => never,
        never = plane.ledger.keep_stored(&*plane.cluster) => never,
        never = govern_and_answer(&plane, api, control, ready) => never,
    }
}

/// No proxy is answered before the documents are read: it would drop the endpoints of members and
/// peers, and close their connections.
async fn govern_and_answer(
    plane: &Arc<Plane>,
    api: TcpListener,
    control: TcpListener,
    ready: &AtomicBool,
) -> ! {
    let mut documents = documents::Filed::of(plane);
    let (mut offers, mut federations) = (Offers::new(plane), Federations::new(plane));
    let mut apply_next = async || {
        let filed = documents.next().await;
        federations.apply(&filed).await;
        offers.apply(&filed).await;
    };
    apply_next().await;
    let govern = async {
        loop {
            apply_next().await;
        }
    };
    let answer = async {
        membership::await_known_members(plane).await;
        ready.store(true, Ordering::Relaxed);
        answer(plane, api, control).await
    };
    tokio::select! {
        never = govern => never,
        never = answer => never,
        never = federation::keep_published(plane) => never,
        never = plane.imports.keep_stored(&*plane.cluster) => never,
    }
}

async fn answer(plane: &Arc<Plane>, api: TcpListener, control: TcpListener) -> ! {
    let Plane { config, cluster, keyring, agents, audit, .. } = &**plane;
    let tokens = Arc::new(TokenVerifier::new(cluster.clone()));
    let gate = Gate::new(
        config.plane.clone(),
        cluster.clone(),
        tokens.clone(),
        agents.clone(),
        audit.clone(),
    );
    let telemetry = Arc::new(Telemetry::new(gate, plane.clone()));
    let for_people = telemetry.routes().await;
    let for_proxies = control::routes(plane, tokens, &telemetry);
    let directory = plane.directory.subscribe();
    let is_ours: server::IsOurs =
        Arc::new(move |peer: &Peer| directory.borrow().is_in_good_standing(peer));

    tracing::info!(plane = %config.plane, trust_domain = %config.trust_domain, "ready");
    tokio::select! {
        never = server::serve(control, keyring, ClientCertificate::Optional, &is_ours, for_proxies) => never,
        never = server::serve(api, keyring, ClientCertificate::NotAsked, &is_ours, for_people) => never,
        never = telemetry.keep_tidy() => never,
    }
}

/// The plane's pod can start before the Roles that were applied with it count.
async fn retrying<T, E: std::fmt::Display, F>(attempt: impl Fn() -> F) -> T
where
    F: Future<Output = Result<T, E>>,
{
    loop {
        match attempt().await {
            Ok(value) => return value,
            Err(error) => tracing::warn!("{error}; trying again"),
        }
        tokio::time::sleep(RETRY).await;
    }
}
