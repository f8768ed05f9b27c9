//! The subcommands, one module each.

mod check;
mod demo;
mod demo_app;
mod edges;
mod grant;
mod inject;
mod install;
mod plane;
mod stat;
mod tap;

use std::process::ExitCode;

use anyhow::Result;
use borough_config::VERSION;
use clap::CommandFactory;
use serde_json::json;

pub use self::demo::DemoDir;
use crate::{Cli, output, scope::Scope};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Print the objects of a plane, for `kubectl apply`
    Install(install::Args),
    /// Check a plane and its proxies, and say how to mend what is wrong
    Check(check::Args),
    /// Print a manifest with the proxy added to its pods
    Inject(inject::Args),
    /// Print a manifest with the proxy taken out again
    Uninject(inject::Input),
    /// Show request rate, success, latency and TCP figures
    Stat(stat::Args),
    /// Show who calls whom, and under which identities
    Edges(edges::Args),
    /// Show requests as they happen
    Tap(tap::Args),
    /// Print a RoleBinding that lets someone stat or tap a namespace
    Grant(grant::Args),
    /// Run a plane, proxies and a small app on loopback, with no cluster
    Demo(demo::Args),
    /// Print this program's release
    Version,
    /// Print a script that completes commands in a shell
    #[command(alias = "completions")]
    Completion { shell: clap_complete::Shell },
    /// Run a plane. Its StatefulSet does this
    #[command(hide = true)]
    Plane(plane::Args),
    /// Run a part of the demo's app in a pod
    #[command(hide = true, subcommand)]
    DemoApp(demo_app::Command),
}

impl Command {
    pub async fn run(self, scope: &Scope) -> Result<ExitCode> {
        match self {
            Self::Check(args) => return args.run(scope).await,
            Self::Install(args) => args.run(scope)?,
            Self::Inject(args) => args.run(scope).await?,
            Self::Uninject(input) => input.rewrite(scope, borough_manifest::uninject)?,
            Self::Stat(args) => args.run(scope).await?,
            Self::Edges(args) => args.run(scope).await?,
            Self::Tap(args) => args.run(scope).await?,
            Self::Grant(args) => args.run(scope)?,
            Self::Demo(args) => args.run().await?,
            Self::Version => output::report(scope.output, json!({"version": VERSION}), || {
                format!("borough {VERSION}")
            })?,
            Self::Completion { shell } => {
                let mut script = Vec::new();
                clap_complete::generate(shell, &mut Cli::command(), "borough", &mut script);
                output::print(&String::from_utf8(script)?)?;
            }
            Self::Plane(args) => args.run(scope).await?,
            Self::DemoApp(command) => command.run().await?,
        }
        Ok(ExitCode::SUCCESS)
    }
}
