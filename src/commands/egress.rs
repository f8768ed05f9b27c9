//! `borough egress`.

use std::{
    net::{IpAddr, SocketAddr},
    process::ExitCode,
};

use anyhow::{Result, ensure};
use borough_admin::egress::{
    explain::{Destination, Query},
    fence,
};
use borough_api::{resource, v1::Resource};
use borough_config::{EgressName, document::Cidr};
use borough_manifest::FenceOptions;

use crate::{
    access::Access,
    output::{self, egress_explanation},
    scope::Scope,
};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Say whether a workload may call a host outside the mesh, and by which rule
    Explain(Explain),
    /// Print the NetworkPolicies that fence the pods of enforcing Egress documents, for `kubectl apply`
    NetworkPolicy(NetworkPolicy),
}

#[derive(clap::Args)]
#[command(after_help = "Exits with 1 if the call would be refused. -n is the caller's namespace.

Examples:
  borough egress explain deploy/web api.example.com:443
  borough egress explain pod/web-0 192.0.2.7:5432")]
pub struct Explain {
    /// The caller: KIND/NAME
    #[arg(value_parser = resource::parse)]
    from: Resource,
    /// What is called: a host name or an address, with a port
    #[arg(value_name = "HOST:PORT")]
    to: Destination,
    /// The address that the pod gets for the host name, to try the listed networks too
    #[arg(long, value_name = "ADDRESS")]
    resolves_to: Option<IpAddr>,
    #[command(flatten)]
    access: Access,
}

#[derive(clap::Args)]
#[command(after_help = "Example:
  borough egress network-policy -n team-a | kubectl apply -f -")]
pub struct NetworkPolicy {
    /// The name of an Egress [default: each that is enforcing]
    name: Option<EgressName>,
    /// Also allow DNS to this address or network, besides the pods of kube-dns
    #[arg(long, value_name = "NETWORK")]
    dns: Vec<Cidr>,
    /// Allow the API server at this address of its own, as `kubectl get endpointslice -n default kubernetes` shows it
    #[arg(long, value_name = "ADDRESS:PORT")]
    api_server: Vec<SocketAddr>,
    /// A public network of the cluster's pods or nodes, which listed hosts must not open
    #[arg(long, value_name = "NETWORK")]
    cluster_network: Vec<Cidr>,
    #[command(flatten)]
    access: Access,
}

impl Command {
    pub async fn run(self, scope: &Scope) -> Result<ExitCode> {
        match self {
            Self::Explain(args) => return args.run(scope).await,
            Self::NetworkPolicy(args) => args.run(scope).await?,
        }
        Ok(ExitCode::SUCCESS)
    }
}

impl Explain {
    async fn run(self, scope: &Scope) -> Result<ExitCode> {
        let Self { from, to, resolves_to, access } = self;
        let client = access.connect(scope).await?.client;
        let explanation = Query { from, to, resolves_to }.explain(&client, output::note).await?;
        output::report(scope.output, egress_explanation::json(&explanation), || {
            egress_explanation::text(&explanation)
        })?;
        Ok(if explanation.is_allowed() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
    }
}

impl NetworkPolicy {
    async fn run(self, scope: &Scope) -> Result<()> {
        let Self { name, dns, api_server, cluster_network, access } = self;
        ensure!(api_server.iter().all(|server| server.port() != 0), "--api-server has port 0");
        let options =
            FenceOptions { dns, api_servers: api_server, cluster_networks: cluster_network };
        let client = access.connect(scope).await?.client;
        let fences = fence::make(&client, name.as_ref(), &options).await?;
        for note in &fences.notes {
            output::note(note);
        }
        output::objects(scope.output, &fences.network_policies)
    }
}
