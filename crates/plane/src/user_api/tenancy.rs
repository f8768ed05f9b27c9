//! Answers `borough members` and `borough federation status`.

use std::{collections::BTreeMap, sync::Arc};

use borough_api::v1::{
    self, ExportStatus, Import, Member, MembersRequest, MembersResponse, PeerRoot, PeersRequest,
    PeersResponse, member::State, tenancy_service_server::TenancyService,
};
use borough_config::{Namespace, PeerName, ServiceKey, document::Location};
use tonic::{Request, Response, Status};

use crate::{
    access::{AccessControl, StatPermit},
    config::Config,
    controller_status::{OfferState, PeerStatus, SharedStatus},
    directory::{DirectoryReader, Exports, FederatedPeer},
    grpc,
    status::Reporter,
};

pub(crate) struct TenancyApi {
    pub(crate) config: Arc<Config>,
    pub(crate) access: Arc<AccessControl>,
    pub(crate) directory: DirectoryReader,
    pub(crate) status: SharedStatus,
}

#[tonic::async_trait]
impl TenancyService for TenancyApi {
    async fn members(
        &self,
        request: Request<MembersRequest>,
    ) -> Result<Response<MembersResponse>, Status> {
        let named = &request.get_ref().namespace;
        let home = self.config.plane.namespace.as_str();
        let permit = self
            .access
            .admit_anyone(&grpc::credentials(&request), if named.is_empty() { home } else { named })
            .await?;
        let members = match permit {
            Some(permit) if permit.namespace().as_str() == home => {
                self.report(&permit, members_and_offers)
            }
            _ => self
                .directory
                .current()
                .namespaces()
                .map(|namespace| row(namespace, State::Member, String::new()))
                .collect(),
        };
        Ok(Response::new(MembersResponse { members }))
    }

    async fn peers(
        &self,
        request: Request<PeersRequest>,
    ) -> Result<Response<PeersResponse>, Status> {
        let permit = self
            .access
            .admit_stat(&grpc::credentials(&request), &request.get_ref().namespace)
            .await?;
        let peers = self.report(&permit, |reporter| {
            reporter
                .directory
                .peers()
                .map(|(name, federated, exports)| peer(reporter, name, federated, exports))
                .collect()
        });
        Ok(Response::new(PeersResponse { peers }))
    }
}

impl TenancyApi {
    fn report<T>(&self, permit: &StatPermit, read: impl FnOnce(&Reporter) -> T) -> T {
        let directory = &self.directory.current();
        let status = &self.status.borrow();
        read(&Reporter {
            plane: &self.config.plane,
            reader: permit.namespace(),
            directory,
            controllers: status,
        })
    }
}

fn members_and_offers(reporter: &Reporter) -> Vec<Member> {
    let offers = reporter.controllers.offers.iter().map(|(namespace, standing)| {
        (
            namespace,
            if *standing == OfferState::Replaced { State::Replaced } else { State::Offered },
        )
    });
    let members = reporter.directory.namespaces().map(|namespace| (namespace, State::Member));
    let states: BTreeMap<_, _> = offers.chain(members).collect();
    let rows = states.into_iter().map(|(namespace, state)| {
        let status = reporter.offer(namespace).filter(|status| !status.remedy.is_empty());
        row(
            namespace,
            state,
            status
                .map(|status| format!("{}. {}", status.detail, status.remedy))
                .unwrap_or_default(),
        )
    });
    rows.collect()
}

fn row(namespace: &Namespace, state: State, detail: String) -> Member {
    Member { namespace: namespace.to_string(), state: state.into(), detail }
}

fn peer(reporter: &Reporter, name: &PeerName, peer: &FederatedPeer, exports: &Exports) -> v1::Peer {
    fn names<'a>(namespaces: impl IntoIterator<Item = &'a Namespace>) -> Vec<String> {
        namespaces.into_iter().map(ToString::to_string).collect()
    }
    let spec = &peer.spec;
    let reader = reporter.reader;
    let link = reporter.controllers.peers.get(name).cloned().unwrap_or_else(PeerStatus::connecting);
    let visible = spec
        .exports
        .iter()
        .filter(|export| [&export.namespace, &reporter.plane.namespace].contains(&reader));
    let exports = visible.map(|export| ExportStatus {
        service: export.to_string(),
        obstacle: exports
            .obstacles
            .get(export)
            .map(|obstacle| reporter.obstacle(name, export, *obstacle))
            .unwrap_or_default(),
    });
    let imports = peer.imports.0.iter().map(|(service, imported)| {
        let keys = reporter.directory.keys_of_import(name, service);
        Import {
            service: service.to_string(),
            hosts: keys.iter().filter_map(|key| Some(ServiceKey::split(key)?.host())).collect(),
            endpoints: imported.endpoints.len() as u32,
        }
    });
    let roots = peer.roots.iter().map(|root| PeerRoot {
        fingerprint: root.fingerprint().to_string(),
        expiry: Some(root.not_after.into()),
    });
    v1::Peer {
        name: name.to_string(),
        trust_domain: spec.trust_domain.to_string(),
        endpoint: spec.endpoint.to_string(),
        same_cluster: spec.cluster == Location::Same,
        roots: roots.collect(),
        roots_sequence: peer.roots.sequence,
        namespaces: if spec.sibling {
            names(reporter.directory.trusted_of(peer))
        } else {
            names(&spec.namespaces)
        },
        is_sibling: spec.sibling,
        absent_namespaces: names(spec.namespaces.difference(&peer.trusted)),
        connected: link.failure.is_none(),
        accepted_namespaces: names(&link.accepted),
        error: link.failure.unwrap_or_default(),
        exports: exports.collect(),
        imports: imports.collect(),
    }
}
