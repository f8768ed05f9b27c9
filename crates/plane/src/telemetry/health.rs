//! What `check` asks of the plane.

use borough_api::v1::{CaConcern, HealthResponse, ReplicaHealth};
use borough_config::VERSION;
use borough_pki::ca::Concern;

use super::store::Store;
use crate::{
    Plane,
    access::StatPermit,
    auto_inject,
    status::{self, Reporter},
};

pub(super) fn health(permit: &StatPermit, plane: &Plane, store: &Store) -> HealthResponse {
    let (ca, directory, reader) = (plane.ca.authority(), &plane.directory(), permit.namespace());
    let (documents, templates, instances, project_trouble) = {
        let reporter = Reporter {
            plane: &plane.config.plane,
            reader,
            directory,
            board: &plane.board.borrow(),
        };
        (
            reporter.documents(),
            reporter.offered_templates(),
            reporter.instances(),
            reporter.project_trouble(),
        )
    };
    let member = directory.member(permit.namespace());
    let concerns = plane.ca.concerns().into_iter();
    let mut proxies = store.proxies(permit, directory);
    proxies.sort_by(|a, b| a.pod.cmp(&b.pod));
    let (others, writer) = (plane.board.borrow().replicas.clone(), plane.election.writer());
    let replicas = [(plane.config.replica.clone(), None)].into_iter().chain(others);
    let replicas = replicas.map(|(pod, error)| ReplicaHealth {
        writes: writer.as_ref() == Some(&pod),
        pod,
        error: error.unwrap_or_default(),
    });
    let troubles = plane.board.borrow().injections.get(reader).cloned();
    HealthResponse {
        proxy_image: plane.config.proxy_image.clone(),
        replicas: replicas.collect(),
        lease_error: plane.election.error().unwrap_or_default(),
        moves: status::moves(plane, directory, permit),
        may_inject: troubles.is_some(),
        uninjected: auto_inject::uninjected(
            &plane.config.plane,
            directory.pods_in(reader),
            troubles,
        ),
        version: VERSION.to_owned(),
        trust_domain: ca.trust_domain().to_string(),
        root_expiry: Some(ca.root_expiry().into()),
        issuer_expiry: Some(ca.issuer_expiry().into()),
        ca_concerns: concerns
            .map(|Concern { is_failure, detail, remedy }| CaConcern { is_failure, detail, remedy })
            .collect(),
        ca_is_rotating: plane.ca.is_rotating(),
        service_flaws: member.map(|member| member.service_flaws.clone()).unwrap_or_default(),
        watch_errors: member
            .iter()
            .flat_map(|member| member.watch_errors.clone())
            .chain(project_trouble)
            .collect(),
        templates,
        instances,
        proxies,
        uncaptured_services: member.map(|member| member.uncaptured.clone()).unwrap_or_default(),
        documents: documents.into_iter().map(|(_, status)| status).collect(),
        state_error: plane
            .ledger
            .error()
            .filter(|_| *reader == plane.config.plane.namespace)
            .unwrap_or_default(),
    }
}
