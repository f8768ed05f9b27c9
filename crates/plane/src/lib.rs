//! The control plane: a CA, and gRPC services over a view of its member namespaces.
//!
//! [`control`] serves proxies and [`telemetry`] serves people. Both read the [`directory`].

mod access;
mod ca;
mod control;
mod directory;
mod server;
mod telemetry;

use std::{
    collections::BTreeMap,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use borough_api::probes;
use borough_cluster::{Cluster, ClusterError, tokens::TokenVerifier};
use borough_config::{PlaneRef, TrustDomain};
use borough_pki::tls::{ClientCertificate, Keyring};
use tokio::net::TcpListener;

pub use self::ca::CaError;
use self::{access::Gate, ca::Ca, directory::Directory, telemetry::Telemetry};

#[derive(Debug, Clone)]
pub struct Config {
    pub plane: PlaneRef,
    pub trust_domain: TrustDomain,
    /// Published for `inject`.
    pub proxy_image: String,
    pub leaf_lifetime: Duration,
}

impl Config {
    pub const DEFAULT_LEAF_LIFETIME: Duration = Duration::from_secs(24 * 60 * 60);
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
}

/// Runs a plane until it is dropped, which closes its connections.
pub async fn run(config: Config, cluster: Arc<dyn Cluster>, listeners: Listeners) -> PlaneError {
    let Listeners { api, control, health } = listeners;
    let ready = Arc::new(AtomicBool::new(false));
    let probed = ready.clone();
    tokio::select! {
        Err(error) = serve(config, cluster, api, control, &ready) => error,
        never = probes::serve(health, move || probed.load(Ordering::Relaxed)) => never,
    }
}

async fn serve(
    config: Config,
    cluster: Arc<dyn Cluster>,
    api: TcpListener,
    control: TcpListener,
    ready: &AtomicBool,
) -> Result<std::convert::Infallible, PlaneError> {
    let home = config.plane.namespace.clone();
    let agent = cluster.agent(&home)?;
    let ca = Arc::new(Ca::open(&config, &*cluster, &*agent).await?);
    let keyring = Keyring::anonymous(ca.trust(std::iter::once(home.clone()))?);
    ca.certify_plane(&keyring)?;

    let (publisher, mut directory) = tokio::sync::watch::channel(Arc::new(Directory::default()));
    let services = async {
        // A proxy that was told of no Services would drop the endpoints that it has.
        let _ = directory.wait_for(|directory| directory.member(&home).is_some()).await;
        let tokens = Arc::new(TokenVerifier::new(cluster.clone()));
        let agents = BTreeMap::from([(home.clone(), agent.clone())]);
        let gate = Gate::new(config.plane.clone(), cluster.clone(), tokens.clone(), agents);
        let telemetry = Arc::new(Telemetry::new(gate, ca.clone(), directory.clone()));
        let for_proxies = control::routes(&config.plane, &ca, tokens, &directory, &telemetry);

        ready.store(true, Ordering::Relaxed);
        tracing::info!(plane = %config.plane, trust_domain = %config.trust_domain, "ready");
        tokio::select! {
            never = server::serve(control, &keyring, ClientCertificate::Optional, for_proxies) => never,
            never = server::serve(api, &keyring, ClientCertificate::NotAsked, telemetry.routes()) => never,
            never = telemetry.keep_tidy() => never,
        }
    };
    tokio::select! {
        never = services => never,
        never = directory::follow(&config, &home, &*agent, &publisher) => never,
        never = ca.keep_published(&*agent) => never,
        never = ca.keep_plane_certified(&keyring) => never,
    }
}
