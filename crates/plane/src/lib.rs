//! The control plane: a CA, and gRPC services over a view of its member namespaces.
//!
//! [`control`] serves proxies and peers, and [`telemetry`] serves people. Both read the
//! [`directory`]. [`membership`] and [`federation`] fill it as the [`documents`] say, and keep what
//! they have accepted in the [`ledger`]. Of several [`replicas`] each does all of that, and the
//! [`election`] picks the one that writes.

mod access;
mod audit;
mod auto_inject;
mod ca;
mod claims;
mod control;
mod directory;
mod documents;
mod election;
mod federation;
mod ledger;
mod membership;
mod policies;
mod projects;
mod replicas;
mod server;
mod status;
mod tasks;
mod telemetry;

use std::{
    num::NonZeroU32,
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
    ca::Settings,
    tls::{ClientCertificate, Keyring},
};
use tokio::{
    net::TcpListener,
    sync::{Notify, watch},
};
use tokio_util::sync::CancellationToken;

use self::{
    access::{Agents, Gate},
    audit::Audit,
    ca::Ca,
    directory::Directory,
    election::Election,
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
/// For the Service to stop sending new connections here, and for calls under way to end.
const DRAIN_TIME: Duration = Duration::from_secs(2);
const STAND_ASIDE_TIME_LIMIT: Duration = Duration::from_secs(3);

#[derive(Debug, Clone)]
pub struct Config {
    pub plane: PlaneRef,
    /// The name of this replica's pod.
    pub replica: String,
    pub trust_domain: TrustDomain,
    /// Published for `inject`.
    pub proxy_image: String,
    /// For auto-injection.
    pub image_pull_policy: Option<borough_manifest::PullPolicy>,
    pub image_pull_secrets: Vec<String>,
    pub lifetimes: Lifetimes,
    /// A Secret of the plane's namespace, whose CA is used in place of own roots.
    pub issuer_secret: Option<SecretName>,
    /// For each member.
    pub certificates_per_second: NonZeroU32,
}

impl Config {
    pub const CERTIFICATES_PER_SECOND: NonZeroU32 = NonZeroU32::new(200).expect("not zero");

    pub fn new(plane: PlaneRef, proxy_image: String) -> Self {
        let trust_domain = plane.default_trust_domain();
        Self {
            replica: plane.pod_name(0),
            plane,
            trust_domain,
            proxy_image,
            image_pull_policy: None,
            image_pull_secrets: Vec::new(),
            lifetimes: Lifetimes::DEFAULT,
            issuer_secret: None,
            certificates_per_second: Self::CERTIFICATES_PER_SECOND,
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
    election: Arc<Election>,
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

/// Runs a replica until `stop`, and then hands over to any other.
pub async fn run(
    config: Config,
    cluster: Arc<dyn Cluster>,
    listeners: Listeners,
    stop: impl Future<Output = ()>,
) -> Result<(), PlaneError> {
    let Listeners { api, control, health } = listeners;
    let (election, stage) =
        (Arc::new(Election::new(&config.replica, &cluster)), Arc::<Stage>::default());
    let probed = stage.clone();
    let is_ready =
        move || probed.has_started.load(Ordering::Relaxed) && !probed.stopping.is_cancelled();
    let stopped = async {
        stop.await;
        tracing::info!("stopping");
        stage.stopping.cancel();
        let drain =
            if stage.has_company.load(Ordering::Relaxed) { DRAIN_TIME } else { Duration::ZERO };
        let _ = tokio::join!(
            tokio::time::timeout(STAND_ASIDE_TIME_LIMIT, election.stand_aside()),
            tokio::time::sleep(drain)
        );
    };
    tokio::select! {
        Err(error) = serve(config, cluster, &election, api, control, &stage) => Err(error),
        never = probes::serve(health, is_ready) => never,
        () = stopped => Ok(()),
    }
}

/// Where a replica is in its life.
#[derive(Default)]
struct Stage {
    /// It knows its members, and has the other replicas' history.
    has_started: AtomicBool,
    /// Another replica is ready.
    has_company: AtomicBool,
    stopping: CancellationToken,
}

async fn serve(
    config: Config,
    cluster: Arc<dyn Cluster>,
    election: &Arc<Election>,
    api: TcpListener,
    control: TcpListener,
    stage: &Stage,
) -> Result<std::convert::Infallible, PlaneError> {
    let home = membership::Home::log_in(&config.plane, &*cluster).await?;
    let audit = Arc::<Audit>::default();
    // Trust is read before the CA: a replica that has published it has stored the CA before.
    let had_ca = retrying(|| home.agent().read_trust()).await != Err(TrustRecordError::Empty);
    let (ca, upkeep) = Ca::open(&config, &cluster, election, had_ca, audit.clone()).await;
    retrying(|| async {
        // The wait for a repair can outlast a login.
        home.renew_login().await?;
        election.contend().await;
        match election.error() {
            _ if election.is_writer() => {
                ca.publish(home.agent()).await.map_err(|error| error.to_string())
            }
            Some(error) if !had_ca => Err(error),
            _ => Ok(()),
        }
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
        election: election.clone(),
        ca,
        keyring,
    });
    let contend = async {
        stage.stopping.run_until_cancelled(election.keep_contending()).await;
        std::future::pending().await
    };
    tokio::select! {
        never = home.tend(&plane) => never,
        never = upkeep.run(&plane, &stage.has_started) => never,
        never = contend => never,
        never = plane.ca.keep_plane_certified(&plane.keyring) => never,
        never = plane.ledger.keep_stored(&*plane.cluster, election) => never,
        never = govern_and_answer(&plane, api, control, stage) => never,
    }
}

/// No proxy is answered before the documents are read: it would drop the endpoints of members and
/// peers, and close their connections.
async fn govern_and_answer(
    plane: &Arc<Plane>,
    api: TcpListener,
    control: TcpListener,
    stage: &Stage,
) -> ! {
    let mut documents = documents::Filed::of(plane);
    let (mut offers, mut federations) = (Offers::new(plane), Federations::new(plane));
    let mut apply_next = async || {
        let filed = documents.next().await;
        plane.ledger.adopt(&filed);
        federations.apply(&filed).await;
        offers.apply(&filed, documents.config_maps()).await;
    };
    apply_next().await;
    let govern = async {
        loop {
            apply_next().await;
        }
    };
    let answer = async {
        membership::await_known_members(plane).await;
        answer(plane, api, control, stage).await
    };
    tokio::select! {
        never = govern => never,
        never = answer => never,
        never = federation::keep_published(plane) => never,
        never = projects::keep_home_bindings(plane) => never,
        never = projects::keep_clearing_former_members(plane) => never,
        never = plane.imports.keep_stored(&*plane.cluster, &plane.election) => never,
    }
}

async fn answer(plane: &Arc<Plane>, api: TcpListener, control: TcpListener, stage: &Stage) -> ! {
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
    let regulars = Arc::new(server::Regulars::of(plane.directory.subscribe()));

    let caught_up = Notify::new();
    let listen = async {
        let _ = tokio::time::timeout(replicas::CATCH_UP_TIME_LIMIT, caught_up.notified()).await;
        stage.has_started.store(true, Ordering::Relaxed);
        tracing::info!(plane = %config.plane, trust_domain = %config.trust_domain, "ready");
        tokio::select! {
            never = server::serve(control, keyring, ClientCertificate::Optional, &regulars, for_proxies) => never,
            never = server::serve(api, keyring, ClientCertificate::NotAsked, &regulars, for_people) => never,
        }
    };
    tokio::select! {
        never = listen => never,
        never = replicas::keep_listening(plane, &telemetry, stage, &caught_up) => never,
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
