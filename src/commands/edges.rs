//! `borough edges`.

use anyhow::Result;
use borough_api::v1::EdgesRequest;

use crate::{
    access::Access,
    output,
    scope::Scope,
    selector::{Target, Window},
};

#[derive(clap::Args)]
#[command(after_help = "Examples:
  borough edges              between workloads
  borough edges pod          between pods
  borough edges deploy/web   to and from web
  borough edges hosts        only the calls that leave the mesh")]
pub struct Args {
    #[command(flatten)]
    target: Target,
    #[command(flatten)]
    window: Window,
    #[command(flatten)]
    access: Access,
}

impl Args {
    pub async fn run(self, scope: &Scope) -> Result<()> {
        let request = EdgesRequest {
            target: self.target.into_resource()?,
            window: self.window.to_message()?,
            ..EdgesRequest::default()
        };
        let client = self.access.connect(scope).await?.client;
        let edges = client.edges(request).await?;
        let namespace = client.namespace();
        if scope.output.is_none() {
            let mut warnings = output::warnings(edges.unheard_proxies, edges.has_gaps);
            warnings.extend(output::hosts::warning(edges.proxies_without_hosts));
            output::note(&warnings.join("\n"));
        }
        if edges.edges.is_empty() && edges.outside.is_empty() && scope.output.is_none() {
            output::note(&format!(
                "No such calls were seen in {namespace}. Try a longer --window, or `borough check`."
            ));
            return Ok(());
        }
        output::report(scope.output, output::edges::json(&edges), || {
            output::edges::table(&edges, namespace.as_str())
        })
    }
}
