//! `borough check`.

mod cluster;
mod coverage;
mod fence;
mod finding;
mod health;
mod network;

use std::{process::ExitCode, time::Duration};

use anyhow::Result;
use borough_api::ClientError;
use serde_json::json;
use tokio::time::Instant;

use self::finding::Finding;
use crate::{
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
    #[command(flatten)]
    access: Access,
}

impl Args {
    pub async fn run(self, scope: &Scope) -> Result<ExitCode> {
        let (started, mut awaited) = (Instant::now(), String::new());
        let findings = loop {
            let findings = self.examine(scope).await;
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
        output::report(scope.output, json!({"ok": passed, "checks": findings}), || {
            findings.iter().map(Finding::to_string).collect()
        })?;
        Ok(if passed { ExitCode::SUCCESS } else { ExitCode::FAILURE })
    }

    /// Stops at a failure on which the later checks depend.
    async fn examine(&self, scope: &Scope) -> Vec<Finding> {
        let Connection { client, cluster } = match self.access.connect(scope).await {
            Ok(connection) => connection,
            Err(error) => {
                let remedy = "See that `kubectl get pods` works with the same -n, --context and --kubeconfig.";
                return vec![Finding::failed("cluster", format!("{error:#}"), remedy)];
            }
        };
        let mut findings = match &cluster {
            Some(login) => cluster::examine(login.client(), client.plane()).await,
            None => Vec::new(),
        };
        let ca_failures = async || match &cluster {
            Some(login) => cluster::ca_failures(login, client.plane()).await,
            None => Vec::new(),
        };
        if findings.iter().any(Finding::has_failed) {
            findings.extend(ca_failures().await);
            return findings;
        }
        match client.health().await {
            Ok(health) => {
                findings.extend(health::examine(&health, client.plane(), client.namespace()));
                findings.extend(coverage::examine(&health));
                if let Some(login) = &cluster {
                    findings.extend(network::examine(login.client(), &client, &health).await);
                }
            }
            Err(error) => {
                let plane = client.plane();
                let logs =
                    format!("Read `kubectl logs -n {} {}`.", plane.namespace, plane.pod_name(0));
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
                findings.extend(ca_failures().await);
            }
        }
        findings
    }
}
