//! Answers `borough policy`.

use std::sync::Arc;

use borough_api::v1::{
    self, GuardedPod, PodExport, PodService, PoliciesRequest, PoliciesResponse, ProxyHealth,
    SuggestEgressRequest, SuggestRequest, SuggestResponse, ask_request::Question,
    ask_response::Answer, policy_service_server::PolicyService,
};
use borough_cluster::model::Service;
use borough_config::Capabilities;
use tonic::{Request, Response, Status};

use crate::{
    access::AccessControl,
    controller_status::{Exposure, SharedStatus},
    directory::{Directory, DirectoryReader, PodEntry, egress_selecting},
    grpc,
    metrics::{call_end::CallEnd, store::MetricsStore},
    queries::{Queries, policies_in_force, wrong_answer},
    status::egress_gap,
};

pub(crate) struct PolicyApi {
    pub(crate) access: Arc<AccessControl>,
    pub(crate) directory: DirectoryReader,
    pub(crate) status: SharedStatus,
    pub(crate) store: Arc<MetricsStore>,
    pub(crate) queries: Arc<Queries>,
}

#[tonic::async_trait]
impl PolicyService for PolicyApi {
    async fn policies(
        &self,
        request: Request<PoliciesRequest>,
    ) -> Result<Response<PoliciesResponse>, Status> {
        let permit = self
            .access
            .admit_stat(&grpc::credentials(&request), &request.get_ref().namespace)
            .await?;
        let directory = self.directory.current();
        let policies = policies_in_force(&directory, permit.namespace())?;
        let member = directory.member(permit.namespace());
        let egress = member.and_then(|member| member.egress.clone()).unwrap_or_default();
        let proxies = self.store.proxies(&permit, &directory);
        let pods = directory
            .pods_in(permit.namespace())
            .filter(|entry| !entry.pod.finished && !entry.is_borough_component());
        let status = self.status.borrow();
        let exposure = |entry: &PodEntry| status.exposures.get(&entry.pod.uid);
        let pods = pods.map(|entry| {
            let missing = Capabilities::all().without(status.capabilities_of(&entry.pod.uid));
            GuardedPod {
                missing_capabilities: missing.names(),
                egress: egress_selecting(&egress, &entry.pod.labels)
                    .map(|egress| egress.name.clone())
                    .collect(),
                egress_gap: egress_gap(entry, &status),
                ..guarded(entry, &directory, &proxies, exposure(entry))
            }
        });
        let in_force = egress.iter().map(|egress| serde_json::json!(egress.in_force).to_string());
        Ok(Response::new(PoliciesResponse {
            egress: Some(v1::EgressDocuments { in_force: in_force.collect() }),
            policies: policies.iter().map(|policy| policy.json.clone()).collect(),
            pods: pods.collect(),
            members: directory.namespaces().map(ToString::to_string).collect(),
        }))
    }

    async fn suggest(
        &self,
        request: Request<SuggestRequest>,
    ) -> Result<Response<SuggestResponse>, Status> {
        let permit = self
            .access
            .admit_stat(&grpc::credentials(&request), &request.get_ref().namespace)
            .await?;
        suggestion(self.queries.answer(&permit, Question::Suggest(request.into_inner())).await?)
    }

    async fn suggest_egress(
        &self,
        request: Request<SuggestEgressRequest>,
    ) -> Result<Response<SuggestResponse>, Status> {
        let permit = self
            .access
            .admit_stat(&grpc::credentials(&request), &request.get_ref().namespace)
            .await?;
        let question = Question::SuggestEgress(request.into_inner());
        suggestion(self.queries.answer(&permit, question).await?)
    }
}

fn suggestion(answer: Answer) -> Result<Response<SuggestResponse>, Status> {
    match answer {
        Answer::Suggestion(answer) => Ok(Response::new(answer)),
        _ => Err(wrong_answer()),
    }
}

fn guarded(
    entry: &PodEntry,
    directory: &Directory,
    proxies: &[ProxyHealth],
    exposure: Option<&Exposure>,
) -> GuardedPod {
    let pod = &entry.pod;
    let mut local = directory.local_pod(entry);
    let exports = directory.peers().filter_map(|(name, peer, _)| {
        let ports = local.exports.remove(peer.spec.trust_domain.as_str())?.ports;
        Some(PodExport {
            peer: name.to_string(),
            namespaces: peer.trusted.iter().map(ToString::to_string).collect(),
            ports,
        })
    });
    let coverage = proxies
        .iter()
        .filter(|proxy| proxy.pod == pod.name)
        .flat_map(|proxy| &proxy.coverage)
        .flat_map(|coverage| &coverage.ports);
    let service = |service: &Service| PodService {
        name: service.name.clone(),
        ports: service
            .ports
            .iter()
            .filter_map(|port| pod.resolve(&port.target))
            .map(u32::from)
            .collect(),
        has_opted_out: service.opted_out,
    };
    GuardedPod {
        name: pod.name.clone(),
        workload: CallEnd::of_pod(entry, None).workload_resource(),
        service_account: pod.account.name.to_string(),
        address: pod.address.map(|address| address.to_string()).unwrap_or_default(),
        is_meshed: entry.has_live_proxy(),
        exports: exports.collect(),
        services: directory.services_of(entry).map(service).collect(),
        opaque_ports: local.opaque_ports,
        policies: directory
            .policies_of(entry)
            .into_iter()
            .flatten()
            .map(|policy| policy.in_force.name.clone())
            .collect(),
        ports: local.open_ports,
        opens_any_port: pod.opens_any_port,
        served_ports: coverage.filter(|port| port.is_served()).map(|port| port.port).collect(),
        uncovered_ports: exposure.map(|exposure| exposure.ports.clone()).unwrap_or_default(),
        remedy: exposure.map(|exposure| exposure.remedy.clone()).unwrap_or_default(),
        other_plane: pod
            .plane
            .iter()
            .filter(|_| entry.identity.is_none())
            .map(ToString::to_string)
            .collect(),
        ..GuardedPod::default()
    }
}
