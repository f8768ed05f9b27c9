//! `borough check`.

mod cluster;
mod coverage;
mod entrypoints;
mod fence;
mod finding;
mod health;
mod network;
mod operation;
mod pods;
mod prerequisites;

use std::{process::ExitCode, time::Duration};

use anyhow::Result;
use borough_api::{Client, ClientError, v1::HealthResponse};
use borough_cluster::kubernetes::KubeLogin;
use serde_json::{Value, json};
use tokio::time::Instant;

use self::finding::Finding;
use super::policy::vacant::{self, Vacant};
use crate::{
    live::Live,
    output,
    scope::{Access, Connection, Scope},
};

const RETRY: Duration = Duration::from_secs(1);

#[derive(clap::Args)]
#[command(
    after_help = "Exits with 1 if a check failed. A warning does not change the exit status."
)]
pub struct Args {
    /// Try again for up to this long, until nothing fails
    #[arg(long, value_name = "DURATION", value_parser = humantime::parse_duration, default_value = "0s")]
    wait: Duration,
    /// Check only what an install needs: the cluster's version, your rights, the names and the quota
    #[arg(long)]
    pre: bool,
    #[command(flatten)]
    access: Access,
}

impl Args {
    pub async fn run(self, scope: &Scope) -> Result<ExitCode> {
        let (started, mut awaited) = (Instant::now(), String::new());
        let findings = loop {
            let findings = examine(&self.access, scope, self.pre).await;
            match findings.iter().find(|finding| finding.has_failed()) {
                Some(failure) if started.elapsed() < self.wait => {
                    if awaited != failure.detail {
                        awaited.clone_from(&failure.detail);
                        output::note(&format!("waiting: {awaited}"));
                    }
                    tokio::time::sleep(RETRY).await;
                }
                _ => break findings,
            }
        };
        let passed = !findings.iter().any(Finding::has_failed);
        output::report(scope.output, to_json(&findings), || {
            findings.iter().map(Finding::to_string).collect()
        })?;
        Ok(if passed { ExitCode::SUCCESS } else { ExitCode::FAILURE })
    }
}

/// What `-o json` prints.
pub async fn report(access: &Access, scope: &Scope) -> Value {
    to_json(&examine(access, scope, false).await)
}

fn to_json(findings: &[Finding]) -> Value {
    json!({"ok": !findings.iter().any(Finding::has_failed), "checks": findings})
}

/// Stops at a failure on which the later checks depend.
async fn examine(access: &Access, scope: &Scope, is_before_install: bool) -> Vec<Finding> {
    let Connection { client, cluster } = match access.connect(scope).await {
        Ok(connection) => connection,
        Err(error) => {
            let remedy =
                "See that `kubectl get pods` works with the same -n, --context and --kubeconfig.";
            return vec![Finding::failed("cluster", format!("{error:#}"), remedy)];
        }
    };
    let live = cluster
        .as_ref()
        .map(|login| Live { client: login.client(), namespace: client.namespace() });
    let mut findings = Vec::new();
    if let Some(live) = live {
        findings.push(cluster::version_of(live.client).await);
        if findings[0].has_failed() {
            return findings;
        }
        if is_before_install {
            findings.extend(prerequisites::examine(live, client.plane()).await);
            return findings;
        }
        let (replicas, may_answer) = cluster::examine(live.client, client.plane()).await;
        findings.extend(replicas);
        if !may_answer {
            findings.extend(causes(cluster.as_deref(), &client).await);
            return findings;
        }
    }
    match client.health().await {
        Ok(health) => {
            let vacant = vacant_policies(&client, &health, live).await.unwrap_or_else(|error| {
                findings.push(Finding::warning("policy", format!("{error:#}"), "Try again."));
                Vec::new()
            });
            findings.extend(health::examine(&health, client.plane(), client.namespace(), &vacant));
            findings.extend(operation::examine(&health, client.plane(), client.namespace()));
            findings.extend(coverage::examine(&health));
            if let Some(live) = live {
                findings.extend(pods::examine(live, client.plane(), &health).await);
                findings.extend(network::examine(live.client, &client, &health).await);
            }
        }
        Err(error) => {
            let plane = client.plane();
            let logs = format!("Read `kubectl logs -n {} {}`.", plane.namespace, plane.pod_name(0));
            findings.push(match error {
                    ClientError::Refused(message) => {
                        Finding::failed("api", "you hold no stat right here", message)
                    }
                    ClientError::NoPlane { .. } => {
                        Finding::failed("api", "the plane's objects are missing", error.to_string())
                    }
                    ClientError::Login(cause) if *client.namespace() != plane.namespace => {
                        Finding::failed("api", cause, "A namespace joins within 15 seconds of both `borough offer` and `borough enroll`.")
                    }
                    error if error.is_refusal() && *client.namespace() != plane.namespace => {
                        let remedy = format!("If both were applied, the plane's admin sees why with `borough members --plane {plane}`.");
                        Finding::failed("api", error.to_string(), remedy)
                    }
                    ClientError::Unreachable { cause, .. } => Finding::failed(
                        "api",
                        cause,
                        format!("{logs} If the cluster allows no port-forward, use --address."),
                    ),
                    other => Finding::failed("api", other.to_string(), logs),
                });
            findings.extend(causes(cluster.as_deref(), &client).await);
        }
    }
    findings
}

async fn vacant_policies(
    client: &Client,
    health: &HealthResponse,
    live: Option<Live<'_>>,
) -> Result<Vec<Vacant>> {
    if !health.documents.iter().any(|status| status.reason == "NoPods") {
        return Ok(Vec::new());
    }
    vacant::find(&client.policies().await?, live).await
}

/// What Kubernetes can tell of a plane that does not answer.
async fn causes(login: Option<&KubeLogin>, client: &Client) -> Vec<Finding> {
    let Some(login) = login else { return Vec::new() };
    let live = Live { client: login.client(), namespace: client.namespace() };
    let mut findings = cluster::ca_failures(login, client.plane()).await;
    findings.extend(prerequisites::failures(live, client.plane()).await);
    findings
}
