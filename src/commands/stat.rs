//! `borough stat`.

use anyhow::Result;
use borough_api::v1::{StatRequest, stat_request};

use crate::{
    output,
    resource::{Peer, Target, Window},
    scope::{Access, Scope},
};

#[derive(clap::Args)]
#[command(after_help = "Examples:
  borough stat deploy                      what each Deployment received
  borough stat svc/api --from deploy/web   what api received from web
  borough stat pod --to svc/api -t 10m     what each pod sent to api")]
pub struct Args {
    #[command(flatten)]
    target: Target,
    #[command(flatten)]
    peer: Peer,
    #[command(flatten)]
    window: Window,
    #[command(flatten)]
    access: Access,
}

impl Args {
    pub async fn run(self, scope: &Scope) -> Result<()> {
        let request = StatRequest {
            target: self.target.into_resource()?,
            peer: self.peer.into_oneof(stat_request::Peer::From, stat_request::Peer::To),
            window: self.window.to_message()?,
            ..StatRequest::default()
        };
        let client = self.access.connect(scope).await?.client;
        let stat = client.stat(request).await?;
        if stat.rows.is_empty() && scope.output.is_none() {
            output::note(&format!("Namespace {} has no pods of that kind.", client.namespace()));
            return Ok(());
        }
        output::report(scope.output, output::stat::json(&stat), || output::stat::table(&stat))
    }
}
