//! Tells a peer's plane our roots, and the Services that are exported to it.

use std::sync::Arc;

use borough_api::{
    catalog::Catalog,
    v1::{FollowRequest, FollowResponse, PeerFacts, federation_service_server::FederationService},
};
use borough_config::{PeerName, ServiceKey, document::MAX_LISTED_NAMESPACES};
use borough_pki::{Principal, Root, Roots, Verified};
use tonic::{Request, Response, Status};

use super::{Out, Stream, attest::certified, if_changed, respond, send};
use crate::{
    Plane,
    directory::{Directory, Exports, Peer},
    ledger::PeerRecord,
    status,
};

#[derive(Clone)]
pub(super) struct Federation(pub(super) Arc<Plane>);

#[tonic::async_trait]
impl FederationService for Federation {
    type FollowStream = Stream<FollowResponse>;

    async fn follow(
        &self,
        request: Request<FollowRequest>,
    ) -> Result<Response<Self::FollowStream>, Status> {
        let (federation, caller) = (self.clone(), certified(&request)?.clone());
        self.peer(&caller, &self.0.directory())?;
        let listed = request.into_inner().namespaces;
        if listed.len() > MAX_LISTED_NAMESPACES {
            return Err(Status::invalid_argument(format!(
                "list {MAX_LISTED_NAMESPACES} namespaces at most"
            )));
        }
        let lineage = self.0.directory().ca.roots.lineage.clone();
        Ok(respond(async move |out| federation.stream(&caller, &listed, &lineage, &out).await))
    }
}

impl Federation {
    async fn stream(
        &self,
        caller: &Verified,
        listed: &[String],
        lineage: &str,
        out: &Out<FollowResponse>,
    ) -> Result<(), Status> {
        let (mut sent_facts, mut sent, mut directories) =
            (None, Catalog::default(), self.0.directory.subscribe());
        let (mut stored, mut words) =
            (self.0.ledger.subscribe_to_stored(), self.0.ca.words.subscribe());
        let mut boards = self.0.board.subscribe();
        loop {
            let directory = directories.borrow_and_update().clone();
            let ((name, peer, exports), ca) = (self.peer(caller, &directory)?, &directory.ca);
            // The new root is not sent: whoever stole the old one could send one too.
            if ca.roots.lineage != lineage {
                let facts = Some(PeerFacts { disowned: true, ..PeerFacts::default() });
                send(out, FollowResponse { facts, ..FollowResponse::default() }).await?;
                return Err(Status::failed_precondition("this plane has replaced its roots"));
            }
            let is_listed =
                |namespace: &str| peer.spec.sibling || listed.iter().any(|it| it == namespace);
            boards.mark_unchanged();
            let held = stored.borrow_and_update().peers.get(name).and_then(PeerRecord::roots);
            let held = held.iter().flat_map(Roots::iter).map(Root::fingerprint);
            let held = held.filter(|root| {
                directory.trusted_domain(peer).is_none() || self.0.ca.words.all_hold(root)
            });
            let revoked = ca.revoked.iter().filter(|it| is_listed(it.namespace().as_str()));
            let facts = PeerFacts {
                roots: ca.roots.roots.iter().map(|root| root.to_vec()).collect(),
                roots_sequence: ca.roots.sequence,
                held_roots: held.map(|root| root.to_string()).collect(),
                revoked: revoked.map(ToString::to_string).collect(),
                disowned: false,
                siblings: directory.siblings().map(ToString::to_string).collect(),
                readiness: peer.spec.sibling.then(|| status::readiness(&self.0, &directory, peer)),
                members: directory
                    .namespaces()
                    .map(ToString::to_string)
                    .filter(|it| is_listed(it))
                    .collect(),
                accepted_namespaces: peer.spec.namespaces.iter().map(ToString::to_string).collect(),
            };
            let mut catalog = exports.catalog.clone();
            catalog.0.retain(|key, _| {
                ServiceKey::split(key).is_some_and(|key| is_listed(key.namespace))
            });
            drop(directory);

            let (facts, mut groups) =
                (if_changed(&mut sent_facts, facts), sent.advance_to(&catalog));
            let last = groups.pop();
            for services in groups {
                send(out, FollowResponse { services, ..FollowResponse::default() }).await?;
            }
            if facts.is_some() || last.is_some() {
                send(
                    out,
                    FollowResponse { facts, services: last.unwrap_or_default(), synced: true },
                )
                .await?;
            }
            tokio::select! {
                _ = directories.changed() => {}
                _ = stored.changed() => {}
                _ = words.changed() => {}
                _ = boards.changed() => {}
            }
        }
    }

    /// The caller's Federation, for as long as it stands and its roots vouch for the caller.
    fn peer<'a>(
        &self,
        caller: &Verified,
        directory: &'a Directory,
    ) -> Result<(&'a PeerName, &'a Peer, &'a Exports), Status> {
        let is_trusted_plane = caller.peer.id.principal == Principal::Plane
            && caller.holds_under(&self.0.keyring.trust.load()).is_ok();
        let peer = directory.peer_of(&caller.peer.id.trust_domain).filter(|_| is_trusted_plane);
        peer.ok_or_else(|| {
            Status::permission_denied(format!("it has no Federation for {}", caller.peer.id))
        })
    }
}
