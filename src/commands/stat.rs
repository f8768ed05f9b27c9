//! `borough stat`.

use anyhow::Result;
use borough_api::{
    Client, Survey,
    v1::{StatRequest, StatResponse, stat_request},
};
use serde_json::{Value, json};

use crate::{
    output,
    resource::{Peer, Target, Window},
    scope::{Access, Scope},
};

#[derive(clap::Args)]
#[command(after_help = "Examples:
  borough stat deploy                      what each Deployment received
  borough stat svc/api --from deploy/web   what api received from web
  borough stat pod --to svc/api -t 10m     what each pod sent to api
  borough stat deploy -A                   each Deployment of every member that you may read")]
pub struct Args {
    #[command(flatten)]
    target: Target,
    #[command(flatten)]
    peer: Peer,
    #[command(flatten)]
    window: Window,
    /// Every member of the plane that you may read
    #[arg(short = 'A', long)]
    all_namespaces: bool,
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
        if self.all_namespaces {
            return across_members(&self.access.connect_to_plane(scope).await?, &request, scope)
                .await;
        }
        let client = self.access.connect(scope).await?.client;
        let stat = client.stat(request).await?;
        if stat.rows.is_empty() && scope.output.is_none() {
            output::note(&format!("Namespace {} has no pods of that kind.", client.namespace()));
            return Ok(());
        }
        output::report(scope.output, output::stat::json(&stat), || {
            output::stat::table(&stat, false)
        })
    }
}

async fn across_members(client: &Client, request: &StatRequest, scope: &Scope) -> Result<()> {
    let Survey { answers, refused, mut failed } =
        client.survey(async |member| member.stat(request.clone()).await).await?;
    if answers.is_empty() && !failed.is_empty() {
        return Err(failed.remove(0).1.into());
    }
    // A name need not exist in every member.
    failed.retain(|(_, error)| !error.is_not_found());
    let stat = StatResponse {
        window: answers.first().and_then(|(_, stat)| stat.window),
        rows: answers.iter().flat_map(|(_, stat)| stat.rows.clone()).collect(),
    };
    let mut report = output::stat::json(&stat);
    report["leftOut"] = json!(refused.len());
    report["failed"] = failed
        .iter()
        .map(|(namespace, error)| json!({"namespace": namespace, "error": error.to_string()}))
        .collect::<Value>();
    output::report(scope.output, report, || {
        if stat.rows.is_empty() { String::new() } else { output::stat::table(&stat, true) }
    })?;

    if scope.output.is_none() {
        failed.iter().for_each(|(namespace, error)| {
            output::note(&format!("warning: {namespace} is missing: {error}"))
        });
        if stat.rows.is_empty() {
            output::note("No namespace that you may read has pods of that kind.");
        }
        match refused.len() {
            0 => {}
            1 => output::note("Left out 1 namespace that you may not read."),
            count => output::note(&format!("Left out {count} namespaces that you may not read.")),
        }
    }
    Ok(())
}
