//! The subcommands, in a module for each or for a few that belong together.

mod ca;
mod check;
mod claims;
mod connect;
mod dashboard;
mod demo;
mod demo_app;
mod diagnose;
mod documents;
mod edges;
mod egress;
mod egress_suggest;
mod federation;
mod fleet;
mod gateway;
mod grant;
mod inject;
mod install;
mod kustomize;
mod membership;
mod policy;
mod preview;
mod project;
mod protect;
mod provide;
mod rollout;
mod route;
mod routes;
mod stat;
mod tap;
mod token;
mod top;
mod uninstall;
mod update;
mod watch;

use std::process::ExitCode;

use anyhow::Result;
use borough_config::{VERSION, document::Kind};
use clap::CommandFactory;
use serde_json::json;

use crate::{
    output::{self, Format},
    scope::Scope,
};

/// A service mesh that the admin of one namespace can install.
#[derive(clap::Parser)]
#[command(name = "borough", version, max_term_width = 100)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
    #[command(flatten)]
    pub scope: Scope,
}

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
    /// Print the workloads whose proxies are outdated, brought up to date, for `kubectl apply`
    Update(update::Args),
    /// Inject as a Kustomize function: read a ResourceList, and print it with the proxy added
    Kustomize,
    /// Create the objects in which a plane keeps copies of its CA and state. The install's Job does this
    Protect,
    /// List and remove a plane, or a namespace's part in one
    Uninstall(uninstall::Args),
    /// Write a support bundle, with no keys or tokens in it
    Diagnose(diagnose::Args),
    /// Show request rate, success, latency, statuses and TCP metrics
    Stat(stat::Args),
    /// Show requests by the rule of a route, by gRPC method and by status
    Routes(routes::Args),
    /// Show who calls whom, and under which identities
    Edges(edges::Args),
    /// Show requests as they happen
    Tap(tap::Args),
    /// Serve a web dashboard on loopback, with your own rights
    Dashboard(dashboard::Args),
    /// Show the health, versions, expiry and traffic of many planes, in many clusters
    Fleet(fleet::Args),
    /// Show live requests by path
    Top(top::Args),
    /// Print a ticket, for grpcurl or another client of the API
    Token(token::Args),
    /// Run a local program, or serve local ports, with an identity in the mesh
    Connect(connect::Args),
    /// Print the objects that let someone stat or tap a namespace, or connect as one of its accounts
    Grant(grant::Args),
    /// Print the offer of a plane to another namespace
    Offer(membership::Offer),
    /// Print a namespace's consent to a plane
    #[command(
        after_help = "It takes an offer too. To withdraw, pipe the same output to `kubectl delete -f -`."
    )]
    Enroll(membership::Enroll),
    /// List a plane's members, and the offers that wait
    Members(membership::Members),
    /// As a Project's owner, offer namespaces and write Policies
    #[command(subcommand)]
    Project(project::Command),
    /// Print a Template with its account and the least rights that it needs, for `kubectl apply`
    Provide(provide::Args),
    /// List a namespace's Claims, the Templates open to it, and the instances that it provides
    Claims(claims::Args),
    /// Trust another plane for some of its namespaces
    #[command(subcommand)]
    Federation(federation::Command),
    /// Write, test and fence the Policies that say who may call a namespace
    #[command(subcommand)]
    Policy(policy::Command),
    /// Write, test and fence the Egress documents that say what pods may call outside the mesh
    #[command(subcommand)]
    Egress(egress::Command),
    /// Work with HTTPRoutes and GRPCRoutes
    #[command(subcommand)]
    Route(route::Command),
    /// Follow, promote and abort canary releases
    #[command(subcommand)]
    Rollout(rollout::Command),
    /// Show, rotate, back up and repair the CA, and revoke identities
    Ca(ca::Args),
    /// Print configuration documents as ConfigMaps, for `kubectl apply`
    Render(documents::Render),
    /// Show what applying a manifest would change, with read-only rights
    Preview(preview::Args),
    /// Check configuration documents, with no cluster
    Validate(documents::Files),
    /// Print the JSON Schema of a kind of document
    Schema {
        /// Member, Federation, Policy, Egress, Project, Template, Claim, HTTPRoute, GRPCRoute, Fault, Rollout, Tracing or Bundle
        kind: Kind,
    },
    /// Run two planes, proxies and a small app on loopback, with no cluster
    Demo(demo::Args),
    /// Print this program's release
    Version,
    /// Print a script that completes commands in a shell
    #[command(alias = "completions")]
    Completion { shell: clap_complete::Shell },
    /// Run a dashboard behind a login proxy. Its Deployment does this
    #[command(hide = true)]
    SharedDashboard(dashboard::Shared),
    /// Run a replica of a plane's gateway. Its Deployment does this
    #[command(hide = true)]
    Gateway(gateway::Args),
    /// Run a part of the demo's app in a pod
    #[command(hide = true, subcommand)]
    DemoApp(demo_app::Command),
}

impl Command {
    pub async fn run(self, scope: &Scope) -> Result<ExitCode> {
        match self {
            Self::Check(args) => return args.run(scope).await,
            Self::Ca(args) => return args.run(scope).await,
            Self::Connect(args) => return args.run(scope).await,
            Self::Preview(args) => return args.run(scope).await,
            Self::Fleet(args) => return args.run(scope).await,
            Self::Policy(command) => return command.run(scope).await,
            Self::Egress(command) => return command.run(scope).await,
            Self::Route(command) => return command.run(scope).await,
            Self::Rollout(command) => return command.run(scope).await,
            Self::Validate(files) => return files.validate(scope),
            Self::Render(args) => args.run(scope)?,
            Self::Schema { kind } => {
                output::report(scope.output.or(Some(Format::Json)), kind.schema(), String::new)?
            }
            Self::Offer(args) => args.run(scope)?,
            Self::Enroll(args) => args.run(scope).await?,
            Self::Update(args) => args.run(scope).await?,
            Self::Kustomize => kustomize::run().await?,
            Self::Protect => protect::run(scope).await?,
            Self::Uninstall(args) => args.run(scope).await?,
            Self::Diagnose(args) => args.run(scope).await?,
            Self::Members(args) => args.run(scope).await?,
            Self::Project(command) => command.run(scope).await?,
            Self::Provide(args) => args.run(scope).await?,
            Self::Claims(args) => args.run(scope).await?,
            Self::Federation(command) => command.run(scope).await?,
            Self::Install(args) => args.run(scope).await?,
            Self::Inject(args) => args.run(scope).await?,
            Self::Uninject(input) => input.uninject(scope)?,
            Self::Stat(args) => args.run(scope).await?,
            Self::Routes(args) => args.run(scope).await?,
            Self::Edges(args) => args.run(scope).await?,
            Self::Tap(args) => args.run(scope).await?,
            Self::Dashboard(args) => args.run(scope).await?,
            Self::Top(args) => args.run(scope).await?,
            Self::Token(args) => args.run(scope).await?,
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
            Self::SharedDashboard(args) => args.run(scope).await?,
            Self::Gateway(args) => args.run(scope).await?,
            Self::DemoApp(command) => command.run().await?,
        }
        Ok(ExitCode::SUCCESS)
    }
}
