//! Passes the peers' records and imports on to the plane's own TLS trust, and to the directory.

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, SystemTime},
};

use borough_config::PeerName;
use borough_pki::{InvalidRoots, tls::Keyring};
use parking_lot::Mutex;

use super::imports::Imports;
use crate::{
    ca::Ca,
    directory::{DirectoryWriter, FederatedPeer},
    state::StateStore,
};

/// How soon a root that has expired stops being trusted.
const EXPIRY_CHECK_INTERVAL: Duration = Duration::from_secs(10);

pub(crate) struct PeerPublisher {
    /// All publishers of a replica share it.
    pub(crate) publishing: Arc<Mutex<()>>,
    pub(crate) ca: Arc<Ca>,
    pub(crate) keyring: Arc<Keyring>,
    pub(crate) state: Arc<StateStore>,
    pub(crate) imports: Arc<Imports>,
    pub(crate) directory: DirectoryWriter,
}

impl PeerPublisher {
    /// Publishes whatever the followers learn.
    pub(crate) async fn run(&self) -> ! {
        let mut states = self.state.subscribe();
        let mut imports = self.imports.subscribe();
        loop {
            self.publish();
            tokio::select! {
                _ = states.changed() => {}
                _ = imports.changed() => {}
                () = tokio::time::sleep(EXPIRY_CHECK_INTERVAL) => {}
            }
        }
    }

    /// This reads the state and then writes the trust, so two calls must not overlap.
    pub(crate) fn publish(&self) {
        let _publishing = self.publishing.lock();
        let now = SystemTime::now();
        let mut peers = BTreeMap::new();
        for (name, record) in self.state.current().peers {
            let Some(roots) = record.roots() else { continue };
            let imports = self.imports.of(&name, &record.spec.trust_domain);
            peers.insert(name, FederatedPeer::new(record, roots, imports, now));
        }
        if let Err(error) = self.trust_planes(&peers) {
            tracing::error!("{error}");
        }
        self.directory.set_peers(peers);
    }

    /// Trusts each peer for no namespace, so that its plane can connect and its workloads cannot.
    fn trust_planes(&self, peers: &BTreeMap<PeerName, FederatedPeer>) -> Result<(), InvalidRoots> {
        let mut trust = self.ca.trust()?;
        for peer in peers.values().filter(|peer| !peer.anchors.is_empty()) {
            let domain = &peer.spec.trust_domain;
            trust = trust
                .with_domain(domain.clone(), &peer.anchors, [])?
                .with_lineage(domain, &peer.lineage);
        }
        if trust != **self.keyring.trust.load() {
            self.keyring.trust.store(Arc::new(trust));
        }
        Ok(())
    }
}
