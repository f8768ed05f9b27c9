//! `borough uninstall`.

use std::io::{self, IsTerminal};

use anyhow::{Result, ensure};
use borough_admin::{
    live::{LiveNamespace, title_of},
    uninstall::Plan,
};
use serde_json::{Value, json};

use crate::{output, scope::Scope};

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
        let live = LiveNamespace { client: login.client(), namespace: &namespace };
        let mut plan = Plan::make(live, &plane, self.delete_ca).await?;
        if scope.output.is_none() {
            output::say(&plan.to_string())?;
        }
        for warning in &plan.warnings {
            output::note(&format!("warning: {warning}"));
        }
        let acts = !self.dry_run && !plan.is_empty();
        if acts {
            ensure!(self.yes || agrees()?, "nothing was changed");
            for warning in plan.take_back_projects(&login, live, &plane).await? {
                output::note(&format!("warning: {warning}"));
                plan.warnings.push(warning);
            }
            plan.execute(live, &plane).await?;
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
