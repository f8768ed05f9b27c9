//! Who belongs to the plane, and whom it trusts.

use std::collections::BTreeMap;

use borough_api::v1::{
    self, ExportStatus, Import, Member, MembersRequest, MembersResponse, PeerRoot, PeersRequest,
    PeersResponse, member::State, tenancy_service_server::TenancyService,
};
use borough_config::{Namespace, PeerName, ServiceKey, document::Location};
use tonic::{Request, Response, Status};

use super::Telemetry;
use crate::{
    access::{Call, StatPermit},
    directory::{Exports, Peer},
    federation::Link,
    membership::Standing,
    status::Reporter,
};

#[tonic::async_trait]
impl TenancyService for Telemetry {
    async fn members(
        &self,
        request: Request<MembersRequest>,
    ) -> Result<Response<MembersResponse>, Status> {
        let (named, home) =
            (&request.get_ref().namespace, self.plane.config.plane.namespace.as_str());
        let permit = self
            .gate
            .admit_anyone(&Call::of(&request), if named.is_empty() { home } else { named })
            .await?;
        let members = match permit {
            Some(permit) if permit.namespace().as_str() == home => {
                self.report(&permit, members_and_offers)
            }
            _ => self
                .directory()
                .namespaces()
                .map(|it| row(it, State::Member, String::new()))
                .collect(),
        };
        Ok(Response::new(MembersResponse { members }))
    }

    async fn peers(
        &self,
        request: Request<PeersRequest>,
    ) -> Result<Response<PeersResponse>, Status> {
        let permit =
            self.gate.admit_stat(&Call::of(&request), &request.get_ref().namespace).await?;
        let peers = self.report(&permit, |reporter| {
            reporter
                .directory
                .peers()
                .map(|(name, it, exports)| peer(reporter, name, it, exports))
                .collect()
        });
        Ok(Response::new(PeersResponse { peers }))
    }
}

impl Telemetry {
    fn report<T>(&self, permit: &StatPermit, read: impl FnOnce(&Reporter) -> T) -> T {
        let (directory, board) = (&self.directory(), &self.plane.board.borrow());
        read(&Reporter {
            plane: &self.plane.config.plane,
            reader: permit.namespace(),
            directory,
            board,
        })
    }
}

fn members_and_offers(reporter: &Reporter) -> Vec<Member> {
    let offers = reporter.board.standings.iter().map(|(namespace, standing)| {
        (namespace, if *standing == Standing::Replaced { State::Replaced } else { State::Offered })
    });
    let members = reporter.directory.namespaces().map(|namespace| (namespace, State::Member));
    let states: BTreeMap<_, _> = offers.chain(members).collect();
    let rows = states.into_iter().map(|(namespace, state)| {
        let status = reporter.offer(namespace).filter(|status| !status.remedy.is_empty());
        row(
            namespace,
            state,
            status.map(|it| format!("{}. {}", it.detail, it.remedy)).unwrap_or_default(),
        )
    });
    rows.collect()
}

fn row(namespace: &Namespace, state: State, detail: String) -> Member {
    Member { namespace: namespace.to_string(), state: state.into(), detail }
}

fn peer(reporter: &Reporter, name: &PeerName, peer: &Peer, exports: &Exports) -> v1::Peer {
    fn names<'a>(namespaces: impl IntoIterator<Item = &'a Namespace>) -> Vec<String> {
        namespaces.into_iter().map(ToString::to_string).collect()
    }
    let (spec, reader) = (&peer.spec, reporter.reader);
    let link = reporter.board.links.get(name).cloned().unwrap_or_else(Link::connecting);
    let visible = spec
        .exports
        .iter()
        .filter(|export| [&export.namespace, &reporter.plane.namespace].contains(&reader));
    let exports = visible.map(|export| ExportStatus {
        service: export.to_string(),
        obstacle: exports
            .obstacles
            .get(export)
            .map(|it| reporter.obstacle(name, export, *it))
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
