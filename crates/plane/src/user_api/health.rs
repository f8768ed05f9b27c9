//! Gathers the plane's answer to `borough check`.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
};

use borough_api::v1::{CaConcern, HealthResponse, ProxyHealth, ReplicaHealth};
use borough_config::{Capability, Namespace, PlaneRef, VERSION};
use borough_pki::ca::Concern;

use super::limits;
use crate::{
    access::StatPermit,
    auto_inject,
    ca::{Ca, TrustAcks},
    config::Config,
    connect,
    controller_status::{ControllerStatus, SharedStatus},
    copies,
    directory::Directory,
    election::Election,
    freshness::Freshness,
    metrics::store::MetricsStore,
    replication::Holders,
    scheduler::Scheduler,
    status::{self, Reporter},
};

pub(crate) struct HealthCheck {
    pub(crate) config: Arc<Config>,
    pub(crate) election: Arc<Election>,
    pub(crate) freshness: Arc<Freshness>,
    pub(crate) ca: Arc<Ca>,
    pub(crate) acks: Arc<TrustAcks>,
    pub(crate) status: SharedStatus,
    pub(crate) scheduler: Arc<Scheduler>,
    pub(crate) sessions: Arc<connect::Registry>,
}

impl HealthCheck {
    pub(super) fn report(
        &self,
        permit: &StatPermit,
        directory: &Directory,
        store: &MetricsStore,
        holders: &Holders,
    ) -> HealthResponse {
        let plane = &self.config.plane;
        let reader = permit.namespace();
        let member = directory.member(reader);
        let authority = self.ca.authority();
        let concerns = self.ca.concerns().into_iter();
        let mut proxies = store.proxies(permit, directory);
        let terminating = terminating_pods(directory, reader);
        proxies.retain(|proxy| !terminating.contains(proxy.pod.as_str()));
        proxies.sort_by(|a, b| a.pod.cmp(&b.pod));

        let controllers = &*self.status.borrow();
        mark_old_proxies(&mut proxies, directory, reader, controllers);
        let reporter = Reporter { plane, reader, directory, controllers };
        let injection_problems = controllers.injections.get(reader).cloned();
        let mut watch_errors = member.map(|member| member.watch_errors.clone()).unwrap_or_default();
        watch_errors.extend(reporter.project_problem());
        let state_error = controllers.state_error.clone().filter(|_| *reader == plane.namespace);
        let metrics_error =
            controllers.metrics_error.clone().filter(|_| *reader == plane.namespace);
        let no_copy = copies::concern(plane, controllers).filter(|_| *reader == plane.namespace);
        HealthResponse {
            metrics_error: metrics_error.unwrap_or_default(),
            proxy_image: self.config.proxy_image.clone(),
            plane_id: plane_id(plane, directory),
            replicas: self.replicas(controllers, directory),
            metrics_holders: holders.of(reader),
            lease_error: self.election.error().unwrap_or_default(),
            moves: status::moves(plane, directory, controllers, &self.acks, permit),
            may_inject: injection_problems.is_some(),
            uninjected: auto_inject::uninjected(
                plane,
                directory.pods_in(reader),
                injection_problems,
            ),
            version: VERSION.to_owned(),
            trust_domain: authority.trust_domain().to_string(),
            root_expiry: Some(authority.root_expiry().into()),
            issuer_expiry: Some(authority.issuer_expiry().into()),
            ca_concerns: concerns
                .chain(no_copy)
                .map(|Concern { is_failure, detail, remedy }| CaConcern {
                    is_failure,
                    detail,
                    remedy,
                })
                .collect(),
            ca_is_rotating: self.ca.is_rotating(),
            jwt_issuer: self.ca.jwt_issuer().to_string(),
            jwt_key_ids: authority.jwt_keys().iter().map(|key| key.id().to_owned()).collect(),
            withheld_bundles: directory.withheld_bundles(reader),
            service_flaws: member.map(|member| member.service_flaws.clone()).unwrap_or_default(),
            balancing: reporter.balancing(),
            watch_errors,
            limits: limits::reached(reader, directory, &self.scheduler),
            connect_sessions: self.sessions.sessions_in(permit),
            templates: reporter.offered_templates(),
            instances: reporter.instances(),
            proxies,
            uncaptured_services: member.map(|member| member.uncaptured.clone()).unwrap_or_default(),
            documents: reporter.documents().into_iter().map(|(_, status)| status).collect(),
            state_error: state_error.unwrap_or_default(),
        }
    }

    /// This replica first, and then the others.
    fn replicas(
        &self,
        controllers: &ControllerStatus,
        directory: &Directory,
    ) -> Vec<ReplicaHealth> {
        let writer = self.election.writer();
        let terminating = terminating_pods(directory, &self.config.plane.namespace);
        let own = (self.config.replica.clone(), None);
        let replicas = std::iter::once(own).chain(controllers.replicas.clone());
        let replicas = replicas.map(|(pod, error)| ReplicaHealth {
            is_cut_off: if pod == self.config.replica {
                self.freshness.contact().is_behind
            } else {
                error.is_none() && self.freshness.has_heard_behind(&pod)
            },
            writes: writer.as_ref() == Some(&pod),
            error: error.filter(|_| !terminating.contains(pod.as_str())).unwrap_or_default(),
            pod,
        });
        replicas.collect()
    }
}

/// A pod that is being deleted is expected to go quiet, and there is nothing in it to mend.
fn terminating_pods<'a>(directory: &'a Directory, namespace: &Namespace) -> HashSet<&'a str> {
    let pods = directory.pods_in(namespace).map(|entry| &entry.pod);
    pods.filter(|pod| pod.is_terminating).map(|pod| pod.name.as_str()).collect()
}

fn mark_old_proxies(
    proxies: &mut [ProxyHealth],
    directory: &Directory,
    namespace: &Namespace,
    controllers: &ControllerStatus,
) {
    let pods: HashMap<_, _> =
        directory.pods_in(namespace).map(|entry| (entry.pod.name.as_str(), &entry.pod)).collect();
    for proxy in proxies {
        let Some(pod) = pods.get(proxy.pod.as_str()) else { continue };
        let capabilities = controllers.capabilities_of(&pod.uid);
        proxy.lacks_client_id = !capabilities.contains(Capability::ClientId);
        proxy.is_too_old_for_workload_api =
            pod.workload_api.is_some() && !capabilities.contains(Capability::WorkloadApi);
        proxy.is_too_old_for_workers =
            pod.wants_workers && !capabilities.contains(Capability::Workers);
    }
}

/// A CA can be restored in a second cluster, so the ID also has the UID of the plane's first pod.
fn plane_id(plane: &PlaneRef, directory: &Directory) -> String {
    let pods = directory.pods_in(&plane.namespace).map(|entry| &entry.pod);
    let replicas = pods.filter(|pod| plane.ordinal_of(&pod.name).is_some());
    let uid = replicas.min_by_key(|pod| &pod.name).map(|pod| pod.uid.to_string());
    format!("{}/{}", directory.ca.roots.lineage, uid.unwrap_or_default())
}
