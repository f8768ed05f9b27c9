//! The planes that this one trusts: which Federations are in force, and what their peers have sent.

mod admit;
mod dial;
mod follow;
mod imports;
mod listings;
mod publish;
#[cfg(test)]
mod tests;

use std::{collections::BTreeMap, sync::Arc, time::SystemTime};

use borough_cluster::Cluster;
use borough_config::{PeerName, document::Kind};
use borough_pki::tls::Keyring;

use self::{
    admit::FederationRules,
    follow::{FollowConfig, Follower},
};
pub(crate) use self::{
    imports::Imports, listings::keep_listings_published, publish::PeerPublisher,
};
use crate::{
    config::Config, controller_status::SharedStatus, directory::DirectoryReader,
    documents::Documents, state::StateStore, tasks::Tasks,
};

/// Admits Federations, and keeps a follower for each that is in force.
pub(crate) struct FederationController {
    pub(crate) config: Arc<Config>,
    pub(crate) cluster: Arc<dyn Cluster>,
    pub(crate) keyring: Arc<Keyring>,
    pub(crate) state: Arc<StateStore>,
    pub(crate) imports: Arc<Imports>,
    pub(crate) status: SharedStatus,
    pub(crate) directory: DirectoryReader,
    pub(crate) publisher: PeerPublisher,
    pub(crate) followers: Tasks<PeerName, FollowConfig>,
}

impl FederationController {
    pub(crate) async fn apply(&mut self, documents: &Documents<'_>) {
        let rules =
            FederationRules { own_domain: &self.config.trust_domain, now: SystemTime::now() };
        let mut results = Vec::new();
        let mut wanted = BTreeMap::new();
        self.state.change(|state| {
            let admission = documents.admit(rules, &state.peers);
            results = admission.results();
            state.peers = admission.records;
            for (name, record) in &state.peers {
                wanted.insert(name.clone(), FollowConfig::of(record));
            }
        });
        self.publisher.publish();

        let follow = |name, following| {
            let follower = Follower {
                config: self.config.clone(),
                cluster: self.cluster.clone(),
                keyring: self.keyring.clone(),
                state: self.state.clone(),
                imports: self.imports.clone(),
                status: self.status.clone(),
                directory: self.directory.clone(),
                name,
                following,
            };
            follower.run()
        };
        self.followers.match_to(wanted.clone(), follow).await;
        // Until it has been stopped, a follower may still put its imports back.
        self.imports.retain(|name, domain| {
            wanted.get(name).is_some_and(|following| following.trust_domain == *domain)
        });
        self.status.send_modify(|status| {
            status.peers.retain(|name, _| wanted.contains_key(name));
            status.admissions.insert(Kind::Federation, results);
        });
    }
}
