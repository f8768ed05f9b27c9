//! `borough claims`.

use std::time::Duration;

use anyhow::{Result, bail};
use borough_admin::claims::state;
use borough_api::v1::{DocumentStatus, HealthResponse};
use borough_config::{ClaimName, document::Kind};
use tokio::time::Instant;

use crate::{access::Access, output, scope::Scope};

const PAUSE: Duration = Duration::from_millis(500);

#[derive(clap::Args)]
pub struct Args {
    /// Show this Claim alone
    name: Option<ClaimName>,
    /// Wait for the Claims to be ready, and fail if one is refused or is not ready by then
    #[arg(long, value_name = "DURATION", value_parser = humantime::parse_duration)]
    wait: Option<Duration>,
    #[command(flatten)]
    access: Access,
}

impl Args {
    pub async fn run(self, scope: &Scope) -> Result<()> {
        let client = self.access.connect(scope).await?.client;
        let began = Instant::now();
        let (health, fault) = loop {
            let mut health = client.health().await?;
            let is_asked = |status: &DocumentStatus| {
                self.name.as_ref().is_none_or(|name| name.as_str() == status.name)
            };
            health
                .documents
                .retain(|status| status.kind == Kind::Claim.as_str() && is_asked(status));
            let first = |wanted| health.documents.iter().find(|status| state(status) == wanted);
            let fault = match (first("refused").or(first("pending")), &self.name) {
                (Some(claim), _) if self.wait.is_some() => {
                    Some(format!("Claim {} is {}: {}", claim.name, state(claim), claim.detail))
                }
                (_, Some(name)) if health.documents.is_empty() => {
                    Some(format!("{} has no Claim {name}", client.namespace()))
                }
                _ => None,
            };
            // Just after an apply, a refusal may still be that of the Claim's previous version.
            let is_final = first("refused").is_some() && began.elapsed() > 4 * PAUSE;
            if fault.is_none() || is_final || self.wait.is_none_or(|limit| began.elapsed() >= limit)
            {
                break (health, fault);
            }
            tokio::time::sleep(PAUSE).await;
        };
        let health = match self.name {
            Some(_) => HealthResponse { documents: health.documents, ..HealthResponse::default() },
            None => health,
        };
        if self.name.is_none() || !health.documents.is_empty() {
            let report = output::claims::json(client.plane(), client.namespace(), &health);
            output::report(scope.output, report, || output::claims::tables(&health))?;
        }
        fault.map_or(Ok(()), |fault| bail!(fault))
    }
}
