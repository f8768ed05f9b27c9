//! Tells a peer's plane our roots, and the Services that are exported to it.

use std::sync::Arc;

use borough_api::{
    catalog::Catalog,
    v1::{FollowRequest, FollowResponse, PeerFacts, federation_service_server::FederationService},
};
use borough_config::{PeerName, ServiceKey, document::MAX_LISTED_NAMESPACES};
use borough_pki::{Fingerprint, Principal, Root, Roots, Verified, tls::Keyring};
use tonic::{Request, Response, Status};

use super::{Out, Stream, if_changed, respond, send};
use crate::{
    ca::TrustAcks,
    controller_status::{ControllerStatus, SharedStatus},
    directory::{Directory, DirectoryReader, Exports, FederatedPeer, jwt_keys_as_sent},
    freshness::{Caller, Freshness},
    grpc::client_certificate,
    state::{PeerRecord, StateStore},
    status,
};

#[derive(Clone)]
pub(crate) struct FederationApi {
    pub(crate) keyring: Arc<Keyring>,
    pub(crate) acks: Arc<TrustAcks>,
    pub(crate) state: Arc<StateStore>,
    pub(crate) directory: DirectoryReader,
    pub(crate) status: SharedStatus,
    pub(crate) freshness: Arc<Freshness>,
}

#[tonic::async_trait]
impl FederationService for FederationApi {
    type FollowStream = Stream<FollowResponse>;

    async fn follow(
        &self,
        request: Request<FollowRequest>,
    ) -> Result<Response<Self::FollowStream>, Status> {
        let federation = self.clone();
        let caller = client_certificate(&request)?.clone();
        self.peer(&caller, &self.directory.current())?;
        let listed = request.into_inner().namespaces;
        if listed.len() > MAX_LISTED_NAMESPACES {
            return Err(Status::invalid_argument(format!(
                "list {MAX_LISTED_NAMESPACES} namespaces at most"
            )));
        }
        let lineage = self.directory.current().ca.roots.lineage.clone();
        Ok(respond(async move |out| {
            let stream = federation.stream(&caller, &listed, &lineage, &out);
            federation.freshness.while_serving(Caller::WithView, stream).await
        }))
    }
}

impl FederationApi {
    async fn stream(
        &self,
        caller: &Verified,
        listed: &[String],
        lineage: &str,
        out: &Out<FollowResponse>,
    ) -> Result<(), Status> {
        let mut sent_facts = None;
        let mut sent = Catalog::default();
        let mut directories = self.directory.subscribe();
        let mut stored = self.state.subscribe_to_stored();
        let mut acks = self.acks.subscribe();
        let mut statuses = self.status.subscribe();
        loop {
            let directory = directories.borrow_and_update().clone();
            let (name, peer, exports) = self.peer(caller, &directory)?;
            let ca = &directory.ca;
            // The new root is not sent. The peer could not believe it, because whoever stole the
            // old key could send one too.
            if ca.roots.lineage != lineage {
                let facts = Some(PeerFacts { disowned: true, ..PeerFacts::default() });
                send(out, FollowResponse { facts, ..FollowResponse::default() }).await?;
                return Err(Status::failed_precondition("this plane has replaced its roots"));
            }
            let is_listed =
                |namespace: &str| peer.spec.sibling || listed.iter().any(|name| name == namespace);
            statuses.mark_unchanged();
            let held = stored.borrow_and_update().peers.get(name).and_then(PeerRecord::roots);
            let held = held.iter().flat_map(Roots::iter).map(Root::fingerprint);
            let held = held.filter(|root| {
                (directory.trusted_domain(peer).is_none() || self.acks.all_hold(root))
                    && (!peer.spec.gateway
                        || gateways_hold(root, &directory, &self.status.borrow()))
            });
            let revoked = ca.revoked.iter().filter(|revocation| {
                is_listed(revocation.namespace().as_str())
                    || (peer.spec.gateway && directory.may_revoke_gateway(revocation))
            });
            let gateways = directory.ready_gateways().filter(|_| peer.spec.gateway);
            let gateway_replicas = gateways.map(|pod| pod.uid.to_string()).collect();
            let mut epochs = directory.epochs();
            epochs.retain(|namespace, _| is_listed(namespace));
            let facts = PeerFacts {
                epochs,
                gateway_replicas,
                roots: ca.roots.roots.iter().map(|root| root.to_vec()).collect(),
                roots_sequence: ca.roots.sequence,
                jwt_keys: jwt_keys_as_sent(&ca.jwt_keys),
                held_roots: held.map(|root| root.to_string()).collect(),
                revoked: revoked.map(ToString::to_string).collect(),
                disowned: false,
                siblings: directory.siblings().map(ToString::to_string).collect(),
                readiness: peer
                    .spec
                    .sibling
                    .then(|| status::readiness(&directory, &statuses.borrow(), &self.acks, peer)),
                members: directory
                    .namespaces()
                    .map(ToString::to_string)
                    .filter(|namespace| is_listed(namespace))
                    .collect(),
                accepted_namespaces: peer.spec.namespaces.iter().map(ToString::to_string).collect(),
            };
            let mut catalog = exports.catalog.clone();
            catalog.0.retain(|key, _| {
                ServiceKey::split(key).is_some_and(|key| is_listed(key.namespace))
            });
            drop(directory);

            let facts = if_changed(&mut sent_facts, facts);
            let mut groups = sent.advance_to(&catalog);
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
                _ = acks.changed() => {}
                _ = statuses.changed() => {}
            }
        }
    }

    /// Finds the caller's Federation. Fails once that is deleted, or its roots no longer verify the
    /// caller.
    fn peer<'a>(
        &self,
        caller: &Verified,
        directory: &'a Directory,
    ) -> Result<(&'a PeerName, &'a FederatedPeer, &'a Exports), Status> {
        let is_trusted_plane = caller.peer.id.principal == Principal::Plane
            && caller.holds_under(&self.keyring.trust.load()).is_ok();
        let peer = directory.peer_of(&caller.peer.id.trust_domain).filter(|_| is_trusted_plane);
        peer.ok_or_else(|| {
            Status::permission_denied(format!("it has no Federation for {}", caller.peer.id))
        })
    }
}

/// A replica that is not ready gets the peer's latest roots before it is, so it is not waited for.
fn gateways_hold(root: &Fingerprint, directory: &Directory, status: &ControllerStatus) -> bool {
    let mut acks = directory.ready_gateways().map(|pod| status.ack_of_gateway(&pod.uid));
    acks.all(|ack| ack.is_some_and(|ack| ack.roots.contains(root)))
}

#[cfg(test)]
mod tests {
    use borough_api::v1::{GatewayReport, TrustReport};

    use super::*;
    use crate::{directory::fixtures::*, gateway_reports::GatewaySession};

    #[test]
    fn a_peers_root_is_held_only_once_every_ready_gateway_has_acknowledged_it() {
        let directory = directory(vec![gateway_pod("g1"), gateway_pod("g2")], vec![], vec![]);
        let status = SharedStatus::default();
        let root = Fingerprint::of(b"new");
        let is_held = || gateways_hold(&root, &directory, &status.borrow());
        let [first, second] =
            ["g1", "g2"].map(|uid| GatewaySession::local(&status, uid.parse().unwrap()));
        let holding = |root: Fingerprint| {
            let trust = TrustReport { roots: vec![root.to_string()], ..TrustReport::default() };
            GatewayReport { trust: Some(trust), ..GatewayReport::default() }
        };
        first.record(holding(root));
        assert!(!is_held(), "one gateway has not reported");
        second.record(holding(Fingerprint::of(b"old")));
        assert!(!is_held(), "one gateway has only the old root");
        second.record(holding(root));
        assert!(is_held());
    }
}
