//! `borough stat`.

use anyhow::Result;
use borough_admin::stat::{self, MergedStat};
use borough_api::{
    Client, ClientError,
    hosts::HOST_KIND,
    v1::{Resource, StatRequest, StatResponse, stat_request},
};
use serde_json::json;

use super::watch::{Answer, Watch};
use crate::{
    access::Access,
    output,
    scope::Scope,
    selector::{FarEnd, Target, Window},
};

#[derive(clap::Args)]
#[command(after_help = "Examples:
  borough stat deploy                      what each Deployment received
  borough stat svc/api --from deploy/web   what api received from web
  borough stat pod --to svc/api -t 10m     what each pod sent to api
  borough stat hosts --from deploy/web     what web called outside the mesh
  borough stat deploy -A                   each Deployment of every member that you may read")]
#[command(mut_arg("interval", |arg| arg.requires("watch")), mut_arg("count", |arg| arg.requires("watch")))]
pub struct Args {
    #[command(flatten)]
    target: Target,
    #[command(flatten)]
    peer: FarEnd,
    #[command(flatten)]
    window: Window,
    /// Every member of the plane that you may read
    #[arg(short = 'A', long)]
    all_namespaces: bool,
    #[command(flatten)]
    watch: Watch,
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
        let client = if self.all_namespaces {
            self.access.connect_to_plane(scope).await?
        } else {
            self.access.connect(scope).await?.client
        };
        let ask = async || {
            if self.all_namespaces {
                across_members(&client, &request).await
            } else {
                of_namespace(&client, &request).await
            }
        };
        self.watch.show(scope, ask).await
    }
}

async fn of_namespace(client: &Client, request: &StatRequest) -> Result<Answer, ClientError> {
    let stat = client.stat(request.clone()).await?;
    let if_empty = format!("Namespace {} has no pods of that kind.", client.namespace());
    Ok(answer_of(request, &stat, false, if_empty))
}

async fn across_members(client: &Client, request: &StatRequest) -> Result<Answer, ClientError> {
    let MergedStat { stat, left_out, failed } = stat::across_members(client, request).await?;
    let mut answer = answer_of(
        request,
        &stat,
        true,
        "No namespace that you may read has pods of that kind.".to_owned(),
    );
    answer.value["leftOut"] = json!(left_out);
    answer.value["failed"] = failed
        .iter()
        .map(|(namespace, error)| json!({"namespace": namespace, "error": error.to_string()}))
        .collect();
    answer.notes.extend(
        failed.iter().map(|(namespace, error)| format!("warning: {namespace} is missing: {error}")),
    );
    answer.notes.extend(match left_out {
        0 => None,
        1 => Some("Left out 1 namespace that you may not read.".to_owned()),
        count => Some(format!("Left out {count} namespaces that you may not read.")),
    });
    Ok(answer)
}

fn answer_of(
    request: &StatRequest,
    stat: &StatResponse,
    with_namespace: bool,
    if_empty: String,
) -> Answer {
    let value = output::stat::json(stat);
    let is_host = |resource: &Resource| resource.kind == HOST_KIND;
    let is_by_host = request.target.as_ref().is_some_and(is_host);
    if stat.rows.is_empty() && !is_by_host {
        return Answer { value, table: String::new(), notes: vec![if_empty] };
    }
    let mut notes = output::warnings(stat.unheard_proxies, stat.has_gaps);
    if is_by_host || matches!(&request.peer, Some(stat_request::Peer::To(to)) if is_host(to)) {
        notes.extend(output::hosts::warning(stat.proxies_without_hosts));
    }
    if stat.rows.is_empty() {
        notes.push("No such calls were seen. Try a longer --window, or `borough check`.".into());
        return Answer { value, table: String::new(), notes };
    }
    Answer { value, table: output::stat::table(stat, with_namespace), notes }
}
