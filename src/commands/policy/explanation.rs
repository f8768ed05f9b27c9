//! `borough policy explain`.

use std::process::ExitCode;

use anyhow::Result;
use borough_admin::policy::explain::{Origin, Query};
use borough_api::{resource, v1::Resource};
use borough_config::document::Method;

use crate::{access::Access, output, scope::Scope};

#[derive(clap::Args)]
#[command(
    after_help = "Exits with 1 if a call would be refused. -n is the namespace that is called.

Examples:
  borough policy explain deploy/web deploy/api
  borough policy explain bank/sa/teller@east svc/api --method POST --path /v1/orders
  borough policy explain 10.1.2.3 deploy/api --port 9090"
)]
pub struct Args {
    /// The caller: KIND/NAME, NAMESPACE/KIND/NAME, NAMESPACE/sa/NAME[@PEER], or an address for plaintext
    from: Origin,
    /// What is called: KIND/NAME
    #[arg(value_parser = resource::parse)]
    to: Resource,
    /// The pod's own port [default: each that it has]
    #[arg(long, value_parser = clap::value_parser!(u16).range(1..))]
    port: Option<u16>,
    /// Ask about one request, with this method [default: GET]
    #[arg(long)]
    method: Option<Method>,
    /// Ask about one request, with this path [default: /]
    #[arg(long)]
    path: Option<String>,
    #[command(flatten)]
    access: Access,
}

impl Args {
    pub async fn run(self, scope: &Scope) -> Result<ExitCode> {
        let Self { from, to, port, method, path, access } = self;
        let connection = access.connect(scope).await?;
        let query = Query { from, to, port, method, path };
        let explanation = query.explain(&connection, output::note).await?;
        output::report(scope.output, output::explanation::json(&explanation), || {
            output::explanation::text(&explanation)
        })?;
        Ok(if explanation.is_allowed() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
    }
}
