//! `borough check`.

use std::{process::ExitCode, time::Duration};

use anyhow::Result;
use borough_admin::check::{self, Finding, Stage};
use tokio::time::Instant;

use crate::{access::Access, output, scope::Scope};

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
        let started = Instant::now();
        let mut awaited = String::new();
        let stage = if self.pre { Stage::BeforeInstall } else { Stage::Installed };
        let findings = loop {
            let findings = match self.access.connect(scope).await {
                Ok(connection) => check::examine(&connection, stage).await,
                Err(error) => vec![check::login_failure(&error)],
            };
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
        output::report(scope.output, check::to_json(&findings), || {
            findings.iter().map(Finding::to_string).collect()
        })?;
        Ok(if passed { ExitCode::SUCCESS } else { ExitCode::FAILURE })
    }
}
