//! Starts a replica's parts in order, and stops it.
//!
//! The controllers are arms of `select!` in one task, so none of them runs while another is between
//! two awaits. Each offer, peer, other replica, connection and request has a task of its own, and those
//! may run at the same time as the controllers and as each other.

mod cores;
mod wiring;

use std::{
    convert::Infallible,
    sync::{Arc, atomic::Ordering},
    time::{Duration, SystemTime},
};

use borough_api::probes;
use borough_cluster::{Cluster, ClusterError};
use borough_config::TrustRecordError;
use borough_pki::tls::{ClientCertificate, Keyring};
use tokio::{net::TcpListener, runtime::Handle, sync::Notify};

pub use self::cores::{available_cores, runtime};
use self::wiring::{Services, Wiring};
use crate::{
    agents::Agents,
    audit::Audit,
    ca::{Ca, CaError, CaReconciler},
    config::Config,
    controller_status::SharedStatus,
    copies,
    directory::{Directory, DirectoryWriter},
    documents::{DocumentWatch, Documents},
    election::Election,
    federation::{Imports, keep_listings_published},
    freshness::Freshness,
    lifecycle::Lifecycle,
    membership::{self, Home, MemberControllers},
    metrics::{archive::MetricsArchive, store::MetricsStore, suggest::RuleChanges},
    projects, replication,
    retry::retrying,
    scheduler::{Scheduler, Work},
    server::{KnownClients, Server},
    state::{self, StateError},
};

/// The time for the Service to stop sending new connections here, and for open calls to end.
const DRAIN_TIME: Duration = Duration::from_secs(2);
const RELEASE_LEASE_TIME_LIMIT: Duration = Duration::from_secs(3);
/// With the time for storing the metrics, this stays within a pod's default grace period.
const LAST_WORK_TIME_LIMIT: Duration = Duration::from_secs(8);

pub struct Listeners {
    pub api: TcpListener,
    pub control: TcpListener,
    pub health: TcpListener,
}

/// A fault that retrying would not repair.
#[derive(Debug, thiserror::Error)]
pub enum PlaneError {
    #[error(transparent)]
    Ca(#[from] CaError),
    #[error(transparent)]
    Cluster(#[from] ClusterError),
    #[error(transparent)]
    State(#[from] StateError),
}

/// Runs a replica until `stop`, and then hands over to any other, or stores its metrics.
pub async fn run(
    config: Config,
    cluster: Arc<dyn Cluster>,
    listeners: Listeners,
    stop: impl Future<Output = ()>,
) -> Result<(), PlaneError> {
    let Listeners { api, control, health } = listeners;
    let election = Arc::new(Election::new(&config.replica, &cluster));
    let lifecycle = Arc::<Lifecycle>::default();
    let probed = lifecycle.clone();
    let store = Arc::new(MetricsStore::aligned_to(SystemTime::now()));
    let archive = MetricsArchive { cluster: cluster.clone(), store: store.clone() };
    let stopped = async {
        stop.await;
        tracing::info!("stopping");
        lifecycle.stopping.cancel();
        let has_other_replica = lifecycle.has_other_replica.load(Ordering::Relaxed);
        let drain = if has_other_replica { DRAIN_TIME } else { Duration::ZERO };
        lifecycle.last_work.close();
        let _ = tokio::join!(
            tokio::time::timeout(LAST_WORK_TIME_LIMIT, lifecycle.last_work.wait()),
            tokio::time::timeout(RELEASE_LEASE_TIME_LIMIT, election.release_lease()),
            tokio::time::sleep(drain)
        );
        // This is asked again, as the other replicas may have been told to stop at the same time.
        let is_last = !lifecycle.has_other_replica.load(Ordering::Relaxed);
        if is_last && lifecycle.has_started.load(Ordering::Relaxed) {
            archive.save_for_next_start().await;
        }
    };
    tokio::select! {
        Err(error) = start(config, cluster, store, &election, api, control, &lifecycle) => Err(error),
        never = probes::serve(health, move || probed.is_ready()) => never,
        () = stopped => Ok(()),
    }
}

/// Opens what is stored, and then runs everything else.
async fn start(
    config: Config,
    cluster: Arc<dyn Cluster>,
    store: Arc<MetricsStore>,
    election: &Arc<Election>,
    api: TcpListener,
    control: TcpListener,
    lifecycle: &Lifecycle,
) -> Result<Infallible, PlaneError> {
    let home = Home::log_in(&config.plane, &*cluster).await?;
    let audit = Arc::<Audit>::default();
    let (ca, reconciler) = open_ca(&config, &cluster, election, &home, &audit).await;
    let keyring = Keyring::anonymous(ca.trust().map_err(CaError::Roots)?);
    ca.certify_plane(&keyring)?;
    copies::restore(&*cluster).await;
    let state = state::open(&config.plane, &*cluster).await?;
    let wiring = Wiring {
        state: Arc::new(state.store),
        had_no_state: state.was_empty,
        imports: Arc::new(Imports::open(&*cluster).await),
        directory: DirectoryWriter::new(Directory::new(&config, ca.snapshot())),
        status: SharedStatus::default(),
        agents: Agents::default(),
        acks: Arc::default(),
        publishing_peers: Arc::default(),
        scheduler: Arc::new(Scheduler::new(cores_in_use())),
        config: Arc::new(config),
        ca: Arc::new(ca),
        election: election.clone(),
        freshness: Arc::new(Freshness::new(cluster.lease_duration())),
        rule_changes: Arc::new(RuleChanges::since(store.started())),
        cluster,
        store,
        keyring,
        audit,
    };
    let members = Arc::new(wiring.member_controllers());
    let directory = wiring.directory.reader();
    let campaign = async {
        lifecycle.stopping.run_until_cancelled(election.keep_campaigning()).await;
        std::future::pending().await
    };
    tokio::select! {
        never = home.run(&members) => never,
        never = wiring.trust_controller().run(reconciler, lifecycle) => never,
        never = campaign => never,
        never = wiring.freshness.keep_judging(election, home.snapshots(), lifecycle) => never,
        never = projects::take_back_on_removal(&members.bindings, home.agent(), lifecycle) => never,
        never = wiring.rule_changes.keep_following(&directory) => never,
        never = wiring.ca.keep_plane_certified(&wiring.keyring) => never,
        never = state::keep_stored(&wiring.state, &*wiring.cluster, election, &wiring.status) => never,
        never = copies::keep_updated(&*wiring.cluster, &wiring.state, election, &wiring.status) => never,
        never = apply_documents_and_serve(&wiring, &home, &members, api, control, lifecycle) => never,
    }
}

fn cores_in_use() -> usize {
    Handle::current().metrics().num_workers()
}

/// Loads or makes the CA, and publishes its roots in the plane's namespace if this replica writes.
async fn open_ca(
    config: &Config,
    cluster: &Arc<dyn Cluster>,
    election: &Election,
    home: &Home,
    audit: &Arc<Audit>,
) -> (Ca, CaReconciler) {
    // A replica stores the CA before it publishes the roots. So if the roots are read first and are
    // there, an empty Secret is a loss and not a first start.
    let published = retrying(|| home.agent().read_trust()).await;
    let had_ca = published != Err(TrustRecordError::Empty);
    // A later release's roots are left in place. The plane still starts, and `check` reports them.
    let may_publish = !published.is_err_and(|error| error.is_later_format());
    let (ca, reconciler) = Ca::open(config, cluster, election, had_ca, audit.clone()).await;
    retrying(|| async {
        // Waiting for the CA to be repaired can take longer than a login lasts.
        home.renew_login().await?;
        election.campaign().await;
        if election.is_writer() && may_publish {
            return ca.publish(home.agent()).await.map_err(|error| error.to_string());
        }
        match election.error() {
            Some(error) if !had_ca => Err(error),
            _ => Ok(()),
        }
    })
    .await;
    (ca, reconciler)
}

/// No proxy is served before the documents have been applied once. It would otherwise drop the
/// endpoints of members and peers, and close their connections.
async fn apply_documents_and_serve(
    wiring: &Wiring,
    home: &Home,
    members: &Arc<MemberControllers>,
    api: TcpListener,
    control: TcpListener,
    lifecycle: &Lifecycle,
) -> ! {
    let Wiring { config, cluster, election, state, imports, status, .. } = wiring;
    let plane = &config.plane;
    let mut watch = DocumentWatch::new(home.snapshots(), state.subscribe_to_merges());
    let mut federations = wiring.federation_controller();
    let mut offers = wiring.offer_controller(members);
    let mut apply_next = async || {
        let config_maps = watch.next().await;
        let documents = Documents { plane, namespace: &plane.namespace, config_maps: &config_maps };
        state.adopt(&documents);
        federations.apply(&documents).await;
        offers.apply(&documents).await;
    };
    apply_next().await;
    let keep_applying = async {
        loop {
            apply_next().await;
        }
    };
    let serve = async {
        let directory = wiring.directory.reader();
        membership::await_known_members(&plane.namespace, &directory, state, status).await;
        serve(wiring, api, control, lifecycle).await
    };
    let peers = wiring.peer_publisher();
    tokio::select! {
        never = keep_applying => never,
        never = serve => never,
        never = peers.run() => never,
        never = keep_listings_published(status, &wiring.directory) => never,
        never = projects::keep_home_bindings(&members.bindings) => never,
        never = projects::keep_clearing_former_members(&members.bindings) => never,
        never = imports.keep_stored(&**cluster, election) => never,
    }
}

/// Takes the other replicas' history, or else the stored one, and then opens the two ports.
async fn serve(
    wiring: &Wiring,
    api: TcpListener,
    control: TcpListener,
    lifecycle: &Lifecycle,
) -> ! {
    let Wiring { config, keyring, audit, election, status, .. } = wiring;
    let archive = MetricsArchive { cluster: wiring.cluster.clone(), store: wiring.store.clone() };
    let Services { user_api, control_api, replication, ingest } = wiring.services();
    let user_routes = user_api.into_routes().await;
    let control_routes = control_api.into_routes();
    let directory = wiring.directory.reader();
    let server = Arc::new(Server {
        trust_domain: config.trust_domain.clone(),
        keyring: keyring.clone(),
        audit: audit.clone(),
        known_clients: KnownClients::of(directory.clone()),
        scheduler: wiring.scheduler.clone(),
    });

    let holders = replication.holders.clone();
    let caught_up = Notify::new();
    let listen = async {
        let _ = tokio::time::timeout(replication::CATCH_UP_TIME_LIMIT, caught_up.notified()).await;
        archive.restore(&directory, status).await;
        lifecycle.has_started.store(true, Ordering::Relaxed);
        let cores = cores_in_use();
        tracing::info!(plane = %config.plane, trust_domain = %config.trust_domain, cores, "ready");
        let checkpoints = async {
            let keep_stored = archive.keep_stored(&directory, election, status, &*holders);
            lifecycle.stopping.run_until_cancelled(keep_stored).await;
            std::future::pending().await
        };
        tokio::select! {
            never = checkpoints => never,
            never = server.serve(control, ClientCertificate::Optional, Work::Proxies, control_routes) => never,
            never = server.serve(api, ClientCertificate::NotAsked, Work::Queries, user_routes) => never,
        }
    };
    tokio::select! {
        never = listen => never,
        never = replication::keep_listening(replication, lifecycle, &caught_up) => never,
        never = ingest.keep_pruned(&directory, audit, &wiring.scheduler) => never,
    }
}
