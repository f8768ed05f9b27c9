//! The planes that this one trusts: which Federations count, and what their peers have said.

mod admit;
mod follow;
mod imports;
#[cfg(test)]
mod tests;

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, SystemTime},
};

use borough_config::{PeerName, document::Kind};
use borough_pki::InvalidRoots;

use self::follow::{Follower, Terms};
pub(crate) use self::{admit::MAX_PEERS, follow::Link, imports::Imports};
use crate::{Plane, directory::Peer, documents::Filing, tasks::Tasks};

/// How soon a root that has expired stops counting.
const EXPIRY_CHECK_INTERVAL: Duration = Duration::from_secs(10);

/// Keeps a follower for each Federation in force.
pub(crate) struct Federations {
    plane: Arc<Plane>,
    followers: Tasks<PeerName, Terms>,
}

impl Federations {
    pub(crate) fn new(plane: &Arc<Plane>) -> Self {
        Self { plane: plane.clone(), followers: Tasks::new() }
    }

    pub(crate) async fn apply(&mut self, filings: &[Filing]) {
        let plane = &self.plane;
        let (mut wanted, mut verdicts) = (BTreeMap::new(), Vec::new());
        plane.ledger.change(|state| {
            (state.peers, verdicts) =
                admit::admit(filings, &state.peers, &plane.config.trust_domain, SystemTime::now());
            wanted = state
                .peers
                .iter()
                .map(|(name, record)| (name.clone(), Terms::of(record)))
                .collect();
        });
        plane.imports.retain(|name, domain| {
            wanted.get(name).is_some_and(|terms: &Terms| terms.trust_domain == *domain)
        });
        publish(plane);
        self.followers
            .match_to(wanted.clone(), |name, terms| {
                Follower { plane: plane.clone(), name, terms }.run()
            })
            .await;
        plane.board.send_modify(|board| {
            board.links.retain(|name, _| wanted.contains_key(name));
            board.verdicts.insert(Kind::Federation, verdicts);
        });
    }
}

/// Passes on what followers learn.
pub(crate) async fn keep_published(plane: &Plane) -> ! {
    let (mut ledger, mut imports) = (plane.ledger.subscribe(), plane.imports.subscribe());
    loop {
        publish(plane);
        tokio::select! {
            _ = ledger.changed() => {}
            _ = imports.changed() => {}
            () = tokio::time::sleep(EXPIRY_CHECK_INTERVAL) => {}
        }
    }
}

pub(crate) fn publish(plane: &Plane) {
    let (records, now) = (plane.ledger.subscribe().borrow().peers.clone(), SystemTime::now());
    let peers = records.into_iter().filter_map(|(name, record)| {
        let (roots, imports) =
            (record.roots()?, plane.imports.of(&name, &record.spec.trust_domain));
        Some((name, Peer::new(record, roots, imports, now)))
    });
    let peers: BTreeMap<_, _> = peers.collect();
    if let Err(error) = trust_planes(plane, &peers) {
        tracing::error!("{error}");
    }
    plane.directory.send_if_modified(|directory| {
        directory.with_peers(peers).map(|next| *directory = Arc::new(next)).is_some()
    });
}

/// With no namespaces: a peer's workloads have no business with this plane.
fn trust_planes(plane: &Plane, peers: &BTreeMap<PeerName, Peer>) -> Result<(), InvalidRoots> {
    let mut trust = plane.ca.trust()?;
    for peer in peers.values().filter(|peer| !peer.anchors.is_empty()) {
        let domain = &peer.spec.trust_domain;
        trust = trust
            .with_domain(domain.clone(), &peer.anchors, [])?
            .with_lineage(domain, &peer.lineage);
    }
    if trust != **plane.keyring.trust.load() {
        plane.keyring.trust.store(Arc::new(trust));
    }
    Ok(())
}
