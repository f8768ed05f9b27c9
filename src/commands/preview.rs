//! `borough preview`: what applying a manifest would do, with get and list alone.

mod files;
mod style;
mod text;

use std::{path::PathBuf, process::ExitCode};

use anyhow::Result;
use borough_admin::preview::Reader;
use borough_manifest::preview::{
    self, DEFAULT_MANAGER, Destination, Method, Options, Report, Verdict,
};
use clap::builder::NonEmptyStringValueParser;

use self::style::Style;
use crate::{output, scope::Scope};

#[derive(clap::Args)]
#[command(
    after_help = "It exits with 0 for no change, 1 for a change or an object that was not compared, and 2 for a predicted failure or an error."
)]
pub struct Args {
    /// A manifest or Borough's documents, or a folder of them; - is standard input
    #[arg(short = 'f', long = "filename", required = true, value_name = "FILE")]
    files: Vec<PathBuf>,
    /// The same as the target branch has it: for objects that you may not read, and those that go
    #[arg(long, value_name = "FILE")]
    base: Vec<PathBuf>,
    /// The manager as which the deployer applies
    #[arg(long, value_name = "NAME", default_value = DEFAULT_MANAGER, value_parser = NonEmptyStringValueParser::new())]
    field_manager: String,
    /// The deployer applies server-side [default: as each object was last applied]
    #[arg(long)]
    server_side: bool,
    /// The deployer applies client-side, as plain `kubectl apply` does
    #[arg(long, conflicts_with_all = ["server_side", "force_conflicts"])]
    client_side: bool,
    /// The deployer applies server-side, and takes over other managers' fields
    #[arg(long)]
    force_conflicts: bool,
    /// The deployer renders Policies with this flag, and so without their NetworkPolicies
    #[arg(long)]
    no_network_policy: bool,
    #[command(flatten)]
    style: Style,
}

impl Args {
    /// Unlike in other commands, 1 is an answer. So an error is reported here, and exits with 2.
    pub async fn run(self, scope: &Scope) -> Result<ExitCode> {
        let report = self.report(scope).await.unwrap_or_else(|error| Report {
            errors: vec![format!("{error:#}")],
            ..Report::default()
        });
        for error in &report.errors {
            output::note(&format!("error: {}", preview::visible(error)));
        }
        let verdict = match self.style.print(&report, scope.output) {
            Err(error) if !error.is::<output::ReaderGone>() => {
                output::note(&format!("error: {error:#}"));
                Verdict::Error
            }
            _ => report.verdict(),
        };
        Ok(verdict.exit_code().into())
    }

    async fn report(&self, scope: &Scope) -> Result<Report> {
        let login = scope.login().await?;
        let namespace = match &scope.namespace {
            Some(namespace) => namespace.clone(),
            None => login.client().default_namespace().parse()?,
        };
        let to = Destination {
            namespace,
            is_named: scope.namespace.is_some(),
            plane: scope.plane.clone(),
            has_fences: !self.no_network_policy,
        };
        let stdin = self.files.iter().chain(&self.base).filter(|path| path.as_os_str() == "-");
        anyhow::ensure!(stdin.count() <= 1, "standard input can be read only once");

        let manifest = files::read(&self.files, &to)?;
        if !manifest.errors.is_empty() {
            return Ok(Report { errors: manifest.errors, ..Report::default() });
        }
        let base = files::read(&self.base, &to)?;
        let reader = Reader::new(login.client());
        let mut cluster = reader.apis(manifest.objects.iter().chain(&base.objects)).await?;
        let in_base = (!self.base.is_empty()).then_some(base.objects);
        let wanted = preview::pair(manifest.objects, in_base, &cluster, &to)?;
        cluster.config_maps = reader.neighbours(&wanted).await?;
        let mut report =
            preview::preview(&reader.objects(wanted).await?, &cluster, &self.options());
        report.doubt_base(&base.errors);
        Ok(report)
    }

    fn options(&self) -> Options {
        let server_side = (self.server_side || self.force_conflicts).then_some(Method::ServerSide);
        Options {
            field_manager: self.field_manager.clone(),
            method: server_side.or(self.client_side.then_some(Method::ClientSide)),
            force_conflicts: self.force_conflicts,
        }
    }
}
