use std::process::ExitCode;

use anyhow::{Result, bail};

use crate::scope::Scope;

#[derive(clap::Args)]
pub struct Args {}

impl Args {
    pub async fn run(self, _: &Scope) -> Result<ExitCode> {
        bail!("not built yet")
    }
}
