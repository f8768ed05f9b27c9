//! Tells a peer's plane our roots, and the Services that are exported to it.

use std::sync::Arc;

use borough_api::{
    catalog::Catalog,
    v1::{FollowRequest, FollowResponse, PeerFacts, federation_service_server::FederationService},
};
use borough_config::{ServiceKey, document::MAX_LISTED_NAMESPACES};
use borough_pki::{Principal, Verified};
use tonic::{Request, Response, Status};

use super::{Out, Stream, attest::certified, if_changed, respond, send};
use crate::{
    Plane,
    directory::{Directory, Exports, Peer},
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
        Ok(respond(async move |out| federation.stream(&caller, &listed, &out).await))
    }
}

impl Federation {
    async fn stream(
        &self,
        caller: &Verified,
        listed: &[String],
        out: &Out<FollowResponse>,
    ) -> Result<(), Status> {
        let (mut sent_facts, mut sent, mut directories) =
            (None, Catalog::default(), self.0.directory.subscribe());
        let is_listed = |namespace: &str| listed.iter().any(|it| it == namespace);
        loop {
            let directory = directories.borrow_and_update().clone();
            let (peer, exports) = self.peer(caller, &directory)?;
            let facts = PeerFacts {
                roots: self.0.ca.roots().iter().map(|root| root.to_vec()).collect(),
                roots_sequence: self.0.ca.roots_sequence(),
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
            let _ = directories.changed().await;
        }
    }

    /// The caller's Federation, for as long as it stands and its roots vouch for the caller.
    fn peer<'a>(
        &self,
        caller: &Verified,
        directory: &'a Directory,
    ) -> Result<(&'a Peer, &'a Exports), Status> {
        let is_trusted_plane = caller.peer.id.principal == Principal::Plane
            && caller.holds_under(&self.0.keyring.trust.load()).is_ok();
        let peer = directory.peer_of(&caller.peer.id.trust_domain).filter(|_| is_trusted_plane);
        let (_, peer, exports) = peer.ok_or_else(|| {
            Status::permission_denied(format!("it has no Federation for {}", caller.peer.id))
        })?;
        Ok((peer, exports))
    }
}
