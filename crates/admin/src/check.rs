//! The checks of `borough check`: of the cluster, a plane, and the proxies of one namespace.

mod annotations;
mod causes;
mod client_id;
mod cluster;
mod connect;
mod coverage;
mod egress_fence;
mod entrypoints;
mod finding;
mod gateway;
mod gateway_network;
mod health;
mod hooks;
mod ingress;
mod key_exchange;
mod memory;
mod network;
mod network_policy;
mod operation;
mod peers;
mod pods;
mod prerequisites;
mod protect;
mod proxy_protocol;
mod svids;
mod trust;
mod workers;
mod workload_api;

use anyhow::Result;
use borough_api::{
    Client, ClientError,
    v1::{HealthResponse, PeersResponse},
};
use serde_json::{Value, json};

pub use self::finding::Finding;
use crate::{
    Connection,
    live::LiveNamespace,
    policy::vacant::{self, Vacant},
    pull_secrets,
};

/// Which checks to run.
#[derive(Clone, Copy, PartialEq)]
pub enum Stage {
    /// Only the checks of what an install needs.
    BeforeInstall,
    Installed,
}

/// Runs the checks. It stops at a failure on which the later ones depend.
pub async fn examine(connection: &Connection, stage: Stage) -> Vec<Finding> {
    let client = &connection.client;
    let live = connection.live();
    let mut findings = Vec::new();
    if let Some(live) = live {
        findings.push(cluster::version_of(live.client).await);
        if findings[0].has_failed() {
            return findings;
        }
        if stage == Stage::BeforeInstall {
            findings.extend(prerequisites::examine(live, client.plane()).await);
            return findings;
        }
        let (replicas, may_answer) = cluster::examine(live.client, client.plane()).await;
        findings.extend(replicas);
        if !may_answer {
            findings.extend(causes(connection).await);
            return findings;
        }
    }
    match client.health().await {
        Ok(health) => findings.extend(of_health(client, &health, live).await),
        Err(error) => {
            let causes = causes(connection).await;
            // The client cannot tell a deleted trust ConfigMap from a namespace that never joined.
            if !causes.iter().any(|cause| cause.check == "trust") {
                findings.push(api_failure(client, error));
            }
            findings.extend(causes);
        }
    }
    findings
}

/// The only finding of a caller who could not log in to the cluster.
pub fn login_failure(error: &anyhow::Error) -> Finding {
    let remedy = "See that `kubectl get pods` works with the same -n, --context and --kubeconfig.";
    Finding::failed("cluster", format!("{error:#}"), remedy)
}

pub fn to_json(findings: &[Finding]) -> Value {
    json!({"ok": !findings.iter().any(Finding::has_failed), "checks": findings})
}

/// The checks that need the plane's answer.
async fn of_health(
    client: &Client,
    health: &HealthResponse,
    live: Option<LiveNamespace<'_>>,
) -> Vec<Finding> {
    let mut findings = Vec::new();
    let vacant = vacant_policies(client, health, live).await.unwrap_or_else(|error| {
        findings.push(Finding::warning("policy", format!("{error:#}"), "Try again."));
        Vec::new()
    });
    findings.extend(health::examine(health, client.plane(), client.namespace(), &vacant));
    findings.extend(operation::examine(health, client.plane(), client.namespace()));
    findings.extend(svids::examine(health));
    findings.extend(workload_api::examine(health));
    findings.extend(workers::examine(health, client.namespace()));
    findings.extend(key_exchange::examine(health, client.namespace()));
    findings.extend(coverage::examine(health));
    findings.extend(proxy_protocol::examine(health, client.namespace()));
    findings.extend(client_id::examine(health, client.plane(), client.namespace()));
    findings.extend(connect::examine(health));
    findings.extend(memory::examine(client).await);
    findings.extend(ingress::examine(client, health).await);
    let listed = client.peers().await.unwrap_or_else(|error| {
        findings.push(Finding::warning("peer", error.to_string(), "Try again."));
        PeersResponse::default()
    });
    let is_home = *client.namespace() == client.plane().namespace;
    if let Some(live) = live.filter(|_| is_home) {
        findings.extend(gateway::examine(live.client, client.plane()).await);
    }
    findings.retain(|finding| !peers::repeats_a_failed_hop(finding, &listed));
    findings.extend(peers::unheard_replicas(&listed, client.plane()));
    findings.extend(peers::examine(&listed, is_home));
    if let Some(live) = live {
        findings.extend(trust::replaced_ca(live, client, health).await);
        findings.extend(protect::stuck_jobs(live, client.plane()).await);
        findings.extend(pods::examine(live, client.plane()).await);
        findings.extend(missing_pull_secret(client, live).await);
        if !health.proxies.is_empty() {
            findings.extend(hooks::examine(live).await);
        }
        findings.extend(annotations::examine(live).await);
        findings.extend(network::examine(live.client, client, health, &listed.peers).await);
    }
    findings
}

/// Tells of it before any pod has failed, which under Helm or auto-injection nothing else does.
async fn missing_pull_secret(client: &Client, live: LiveNamespace<'_>) -> Option<Finding> {
    let record = client.trust_record().await.ok()?;
    let missing =
        pull_secrets::missing(live, &record.proxy_pull_secrets, &record.proxy_image, &[]).await?;
    Some(Finding::warning("proxies", missing.detail, missing.remedy))
}

fn api_failure(client: &Client, error: ClientError) -> Finding {
    let plane = client.plane();
    let is_member = *client.namespace() != plane.namespace;
    let logs = format!("Read `kubectl logs -n {} {}`.", plane.namespace, plane.pod_name(0));
    match error {
        ClientError::Refused(message) => {
            Finding::failed("api", "you hold no stat right here", message)
        }
        ClientError::NoPlane { .. } => {
            Finding::failed("api", "the plane's objects are missing", error.to_string())
        }
        ClientError::Login(cause) if is_member => {
            let remedy =
                "A namespace joins within 15 seconds of both `borough offer` and `borough enroll`.";
            Finding::failed("api", cause, remedy)
        }
        error if error.is_refusal() && is_member => {
            let remedy = format!(
                "If both were applied, the plane's admin sees why with `borough members --plane {plane}`."
            );
            Finding::failed("api", error.to_string(), remedy)
        }
        ClientError::Unreachable { cause, .. } => Finding::failed(
            "api",
            cause,
            format!("{logs} If the cluster allows no port-forward, use --address."),
        ),
        other => Finding::failed("api", other.to_string(), logs),
    }
}

async fn vacant_policies(
    client: &Client,
    health: &HealthResponse,
    live: Option<LiveNamespace<'_>>,
) -> Result<Vec<Vacant>> {
    if !health.documents.iter().any(|status| status.reason == "NoPods") {
        return Ok(Vec::new());
    }
    let known = client.policies().await?;
    let mut vacant = vacant::find(&known, live).await?;
    if known.egress.is_some() {
        vacant.extend(vacant::find_egress(crate::egress::in_force(&known)?, &known, live).await);
    }
    Ok(vacant)
}

/// What Kubernetes can tell of a plane that does not answer.
async fn causes(connection: &Connection) -> Vec<Finding> {
    let Some((login, live)) = connection.cluster.as_ref().zip(connection.live()) else {
        return Vec::new();
    };
    let plane = connection.client.plane();
    let mut findings = cluster::ca_failures(login, plane).await;
    findings.extend(trust::deleted_config_map(live, plane).await);
    findings.extend(protect::stuck_jobs(live, plane).await);
    findings.extend(prerequisites::failures(live, plane).await);
    findings
}
