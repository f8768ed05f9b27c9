//! `borough token`.

use std::{fs, path::PathBuf};

use anyhow::{Context, Result};
use borough_config::Right;
use serde_json::json;

use crate::{access::Access, output, scope::Scope};

#[derive(clap::Args)]
#[command(after_help = "A ticket counts for 60 seconds, at this plane alone.

Example, beside `kubectl port-forward -n team-a pod/borough-main-0 7443`:
  export TICKET=$(borough token -n team-a --save-roots roots.pem)
  grpcurl -cacert roots.pem -expand-headers -H 'authorization: Bearer ${TICKET}' \\
    -d '{\"namespace\": \"team-a\"}' localhost:7443 borough.v1.StatService/Stat")]
#[command(mut_arg("address", |arg| arg.hide(true)), mut_arg("token_file", |arg| arg.hide(true)))]
pub struct Args {
    /// stat or tap
    #[arg(default_value = "stat")]
    right: Right,
    /// Also write the roots that the plane is checked against to this file, as PEM
    #[arg(long, value_name = "FILE")]
    save_roots: Option<PathBuf>,
    #[command(flatten)]
    access: Access,
}

impl Args {
    pub async fn run(self, scope: &Scope) -> Result<()> {
        let client = self.access.connect(scope).await?.client;
        let ticket = client.ticket(self.right).await?;
        let record = client.trust_record().await?;
        if let Some(path) = &self.save_roots {
            fs::write(path, &record.roots_pem)
                .with_context(|| format!("cannot write {}", path.display()))?;
        }
        let report = json!({
            "token": ticket.expose(),
            "right": self.right.to_string(),
            "namespace": client.namespace(),
            "plane": client.plane().to_string(),
            "serverName": client.plane().host(),
            "roots": record.roots_pem,
        });
        output::report(scope.output, report, || ticket.expose().to_owned())
    }
}
