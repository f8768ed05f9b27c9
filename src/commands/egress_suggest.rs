//! `borough egress suggest`.

use std::time::Duration;

use anyhow::Result;
use borough_api::v1::SuggestEgressRequest;

use crate::{access::Access, output, scope::Scope, selector::Target};

#[derive(clap::Args)]
#[command(after_help = "Example:
  borough egress suggest deploy/web > egress.yaml
  borough render egress.yaml | kubectl apply -f -")]
pub struct Args {
    #[command(flatten)]
    target: Target,
    /// How far back to look, from 5s to 24h
    #[arg(short = 't', long, value_parser = humantime::parse_duration, default_value = "1h", value_name = "DURATION")]
    window: Duration,
    #[command(flatten)]
    access: Access,
}

impl Args {
    pub async fn run(self, scope: &Scope) -> Result<()> {
        let request = SuggestEgressRequest {
            target: self.target.into_resource()?,
            window: Some(self.window.try_into()?),
            ..SuggestEgressRequest::default()
        };
        let suggested = self.access.connect(scope).await?.client.suggest_egress(request).await?;
        output::suggestion::print(scope.output, &suggested, "Egress", "from the pods that run now")
    }
}
