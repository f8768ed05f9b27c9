//! `borough diagnose`. What cannot be read is noted in the bundle, which is most wanted when
//! little works.

use std::{path::PathBuf, time::SystemTime};

use anyhow::Result;
use borough_admin::{
    check::{self, Stage},
    diagnose::{self, Bundle},
};
use borough_api::Client;
use borough_config::VERSION;
use k8s_openapi::jiff::Timestamp;
use serde_json::json;

use crate::{access::Access, output, scope::Scope};

#[derive(clap::Args)]
#[command(
    after_help = "It holds what you may read of one namespace and its plane: names, addresses, Borough's logs and
figures. It holds no Secret's data, and none of your apps' variables, arguments or logs."
)]
pub struct Args {
    /// The archive to write [default: borough-NAMESPACE-TIME.tar.gz]
    #[arg(long, value_name = "FILE")]
    out: Option<PathBuf>,
    #[command(flatten)]
    access: Access,
}

impl Args {
    pub async fn run(self, scope: &Scope) -> Result<()> {
        let connection = self.access.connect(scope).await?;
        let client = &connection.client;
        let plane = client.plane();
        let namespace = client.namespace();
        let now = Timestamp::try_from(SystemTime::now())?;
        let path = self.out.unwrap_or_else(|| {
            format!("borough-{namespace}-{}.tar.gz", now.strftime("%Y%m%dT%H%M%SZ")).into()
        });
        let mut bundle = Bundle::create(&path)?;

        let about = json!({"format": 1, "version": VERSION, "time": now.to_string(), "plane": plane.to_string(), "namespace": namespace});
        bundle.add_json("about.json", Ok(about))?;
        let findings = check::examine(&connection, Stage::Installed).await;
        bundle.add_json("check.json", Ok(check::to_json(&findings)))?;
        of_plane(&mut bundle, client).await?;
        if let Some(live) = connection.live() {
            diagnose::add_cluster(&mut bundle, live, plane).await?;
        }

        let missing = bundle.finish()?;
        output::report(scope.output, json!({"file": path, "missing": missing}), || {
            match missing.len() {
                0 => format!("Wrote {}.", path.display()),
                count => format!(
                    "Wrote {}. Its missing.txt says why {count} of its parts could not be read.",
                    path.display()
                ),
            }
        })
    }
}

/// Adds the JSON that `members`, `federation status`, `stat` and `edges` print.
async fn of_plane(bundle: &mut Bundle, client: &Client) -> Result<()> {
    let members = client.members().await;
    // If the plane cannot be reached, each further call would wait as long and fail too.
    let is_reachable = !members.as_ref().is_err_and(|error| error.may_pass());
    bundle.add_json(
        "members.json",
        members.map(|members| output::members::json(client.plane(), &members)).map_err(Into::into),
    )?;
    if is_reachable {
        bundle.add_json(
            "peers.json",
            async { Ok(output::peers::json(client.plane(), &client.peers().await?)) }.await,
        )?;
        bundle.add_json(
            "stat.json",
            async { Ok(output::stat::json(&client.stat(Default::default()).await?)) }.await,
        )?;
        bundle.add_json(
            "edges.json",
            async { Ok(output::edges::json(&client.edges(Default::default()).await?)) }.await,
        )?;
    }
    Ok(())
}
