//! `borough stat`.

use std::time::Duration;

use anyhow::Result;
use borough_admin::stat::{self, MergedStat};
use borough_api::{
    Client, ClientError,
    v1::{StatRequest, StatResponse, stat_request},
};
use serde_json::{Value, json};

use crate::{
    access::Access,
    output::{
        self,
        screen::{Refresh, Screen, Wake},
    },
    scope::Scope,
    selector::{FarEnd, Target, Window},
};

#[derive(clap::Args)]
#[command(after_help = "Examples:
  borough stat deploy                      what each Deployment received
  borough stat svc/api --from deploy/web   what api received from web
  borough stat pod --to svc/api -t 10m     what each pod sent to api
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
    /// Show it again and again. For programs, one result a line
    #[arg(short, long)]
    watch: bool,
    #[command(flatten)]
    refresh: Refresh,
    #[command(flatten)]
    access: Access,
}

/// One result. The notes are for people.
struct Answer {
    value: Value,
    table: String,
    notes: Vec<String>,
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
        let first = ask().await?;
        if self.watch {
            return watch(
                Screen::open(scope.output, &self.refresh, Duration::from_secs(2))?,
                first,
                ask,
            )
            .await;
        }
        output::report(scope.output, first.value, || first.table)?;
        if scope.output.is_none() {
            for note in &first.notes {
                output::note(note);
            }
        }
        Ok(())
    }
}

/// A plane that is away is shown as such, and waited for. A refusal ends it.
async fn watch(
    mut screen: Screen,
    mut answer: Answer,
    ask: impl AsyncFn() -> Result<Answer, ClientError>,
) -> Result<()> {
    loop {
        let hint = screen.is_interactive().then(|| "q quits".to_owned());
        let text: Vec<_> =
            [answer.table.clone()].into_iter().chain(answer.notes.clone()).chain(hint).collect();
        screen.show(answer.value.clone(), text.join("\n").trim_start())?;
        match screen.wake().await? {
            Wake::Quit => return Ok(()),
            Wake::Input(_) => continue,
            Wake::Tick => {}
        }
        answer = match screen.unless_quit(ask()).await? {
            None => return Ok(()),
            Some(Err(error)) if error.may_pass() || error.is_not_found() => Answer {
                value: json!({"error": error.to_string()}),
                table: String::new(),
                notes: vec![format!("warning: {error}")],
            },
            Some(answer) => answer?,
        };
    }
}

async fn of_namespace(client: &Client, request: &StatRequest) -> Result<Answer, ClientError> {
    let stat = client.stat(request.clone()).await?;
    Ok(Answer::new(
        &stat,
        false,
        format!("Namespace {} has no pods of that kind.", client.namespace()),
    ))
}

async fn across_members(client: &Client, request: &StatRequest) -> Result<Answer, ClientError> {
    let MergedStat { stat, left_out, failed } = stat::across_members(client, request).await?;
    let mut answer = Answer::new(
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

impl Answer {
    fn new(stat: &StatResponse, with_namespace: bool, if_empty: String) -> Self {
        let value = output::stat::json(stat);
        if stat.rows.is_empty() {
            Self { value, table: String::new(), notes: vec![if_empty] }
        } else {
            Self {
                value,
                table: output::stat::table(stat, with_namespace),
                notes: Vec::from_iter(output::partial(stat.unheard_proxies)),
            }
        }
    }
}
