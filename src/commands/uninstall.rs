//! `borough uninstall`.

mod plan;

use std::{
    io::{self, IsTerminal},
    time::Duration,
};

use anyhow::{Result, anyhow, bail, ensure};
use borough_cluster::kubernetes::{describe, has_code, timed};
use borough_config::PlaneRef;
use borough_manifest::auto;
use kube::api::{DeleteParams, PostParams, Preconditions};
use serde_json::{Value, json};
use tokio::time::Instant;

pub(super) use self::plan::HELM_RELEASE;
use self::plan::Plan;
use crate::{
    live::{Live, kind_of, name_of, title_of},
    output,
    scope::Scope,
};

const STOP_TIME_LIMIT: Duration = Duration::from_secs(90);
const PAUSE: Duration = Duration::from_millis(300);
/// Its own controller writes a workload many times as it rolls.
const UPDATE_ATTEMPTS: usize = 10;

#[derive(clap::Args)]
#[command(
    after_help = "In the plane's namespace it removes the plane. In a member it removes that namespace's consent and grants.
It also takes out the proxies that the plane injected by itself, which restarts those workloads."
)]
pub struct Args {
    /// Only list what would be done
    #[arg(long, conflicts_with = "yes")]
    dry_run: bool,
    /// Do not ask
    #[arg(short, long)]
    yes: bool,
    /// Destroy the CA too. No proxy or peer will trust a later install
    #[arg(long)]
    delete_ca: bool,
}

impl Args {
    pub async fn run(self, scope: &Scope) -> Result<()> {
        let (login, namespace, plane) = scope.online_at_home().await?;
        let live = Live { client: login.client(), namespace: &namespace };
        let plan = Plan::make(live, &plane, self.delete_ca).await?;
        if scope.output.is_none() {
            output::say(&plan.to_string())?;
        }
        plan.warnings.iter().for_each(|warning| output::note(&format!("warning: {warning}")));
        let acts = !self.dry_run && !plan.is_empty();
        if acts {
            ensure!(self.yes || agrees()?, "nothing was changed");
            for object in &plan.delete {
                delete(live, object).await?;
            }
            // Only now, or the plane would inject them again.
            for workload in &plan.uninject {
                uninject(live, &plane, workload).await?;
            }
        }
        let titles = |objects: &[Value]| Vec::from_iter(objects.iter().map(title_of));
        let report = json!({
            "plane": plane.to_string(),
            "namespace": namespace,
            "dryRun": self.dry_run,
            "delete": titles(&plan.delete),
            "uninject": titles(&plan.uninject),
            "keep": titles(&plan.keep),
            "stillInjected": plan.still_injected,
            "warnings": plan.warnings,
        });
        output::report(scope.output, report, || if acts { "Done.".into() } else { String::new() })
    }
}

fn agrees() -> Result<bool> {
    ensure!(
        io::stdin().is_terminal(),
        "nothing was changed, as there is no terminal to ask on. Add --yes to go ahead"
    );
    output::note("Go ahead? Type yes.");
    let mut answer = String::new();
    io::stdin().read_line(&mut answer)?;
    Ok(["y", "yes"].contains(&answer.trim().to_lowercase().as_str()))
}

/// Deletes the very object that was listed, and waits until any pods of it have gone.
async fn delete(live: Live<'_>, object: &Value) -> Result<()> {
    let (api, name, has_pods) =
        (live.api(kind_of(object)), name_of(object), kind_of(object).0 == "apps/v1");
    let uid = object["metadata"]["uid"].as_str().map(str::to_owned);
    let params = if has_pods { DeleteParams::foreground() } else { DeleteParams::background() };
    let params = params.preconditions(Preconditions { uid: uid.clone(), resource_version: None });
    match timed(api.delete(name, &params)).await {
        Err(error) if !has_code(&error, 404) => bail!(
            "cannot delete {}: {}. Run this again to go on",
            title_of(object),
            describe(&error)
        ),
        _ => {}
    }
    let deadline = Instant::now() + STOP_TIME_LIMIT;
    while has_pods
        && timed(api.get_metadata_opt(name))
            .await
            .map_or(true, |it| it.is_some_and(|it| it.metadata.uid == uid))
    {
        ensure!(
            Instant::now() < deadline,
            "the pods of {} have not stopped. Run this again to go on",
            title_of(object)
        );
        tokio::time::sleep(PAUSE).await;
    }
    Ok(())
}

async fn uninject(live: Live<'_>, plane: &PlaneRef, workload: &Value) -> Result<()> {
    let (api, name) = (live.api(kind_of(workload)), name_of(workload));
    let attempt = async || {
        let current = timed(api.get_opt(name)).await?;
        let Some(bare) = current.and_then(|it| auto::undo(&json!(it), plane)) else {
            return Ok(());
        };
        let bare = serde_json::from_value(bare).map_err(kube::Error::SerdeError)?;
        timed(api.replace(name, &PostParams::default(), &bare)).await.map(drop)
    };
    let mut outcome = attempt().await;
    for _ in 1..UPDATE_ATTEMPTS {
        if outcome.as_ref().is_err_and(|error| has_code(error, 409)) {
            outcome = attempt().await;
        }
    }
    outcome.map_err(|error| {
        anyhow!(
            "cannot take the proxy out of {}: {}. Run this again, with --plane {plane}",
            title_of(workload),
            describe(&error)
        )
    })
}
