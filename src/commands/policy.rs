//! `borough policy`.

mod explanation;

use std::{
    path::PathBuf,
    process::ExitCode,
    time::{Duration, SystemTime},
};

use anyhow::{Context, Result, ensure};
use borough_admin::policy::in_force;
use borough_api::v1::SuggestRequest;
use borough_config::{PlaneRef, document::Document, policy::InForce};
use borough_manifest::{Entry, PlaintextPeers, network_policy, open_to_plane, plaintext_opening};
use serde_json::Value;

use super::documents::namespace_of;
use crate::{access::Access, input, output, scope::Scope, selector::Target};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Print, in audit mode, the least Policies that allow the calls that were seen
    #[command(after_help = "Example:
  borough policy suggest deploy/api > policy.yaml
  borough render policy.yaml | kubectl apply -f -")]
    Suggest {
        #[command(flatten)]
        target: Target,
        /// How far back to look, from 5s to 24h
        #[arg(short = 't', long, value_parser = humantime::parse_duration, default_value = "1h", value_name = "DURATION")]
        window: Duration,
        /// Allow each caller only the gRPC methods and the routes' rules that it used
        #[arg(long)]
        routes: bool,
        #[command(flatten)]
        access: Access,
    },
    /// Say whether one workload may call another, and by which rule
    Explain(explanation::Args),
    /// Print the NetworkPolicies that match the enforcing Policies, for `kubectl apply`
    Network {
        /// Files with Policies; - is standard input [default: the Policies that are in force]
        #[arg(value_name = "FILE")]
        files: Vec<PathBuf>,
        /// Who may reach a proxy at the ports that have listed plaintext. On Cilium an address matches no pod or node
        #[arg(long, value_enum, default_value = "pods", value_name = "SOURCE")]
        plaintext_from: PlaintextFrom,
        #[command(flatten)]
        access: Access,
    },
}

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum PlaintextFrom {
    /// The listed addresses only
    Addresses,
    /// Those, and any pod of the cluster
    Pods,
    /// Any source, such as a node
    Anyone,
}

impl Command {
    pub async fn run(self, scope: &Scope) -> Result<ExitCode> {
        match self {
            Self::Explain(args) => return args.run(scope).await,
            Self::Suggest { target, window, routes, access } => {
                let request = SuggestRequest {
                    target: target.into_resource()?,
                    window: Some(window.try_into()?),
                    with_routes: routes,
                    ..Default::default()
                };
                let suggested = access.connect(scope).await?.client.suggest(request).await?;
                let which = "to the pods that run now";
                output::suggestion::print(scope.output, &suggested, "Policy", which)?;
            }
            Self::Network { files, plaintext_from, access } => {
                let (policies, plane) = if files.is_empty() {
                    let client = access.connect(scope).await?.client;
                    (in_force(&client.policies().await?)?, Some(client.plane().clone()))
                } else {
                    (read(&files, scope)?, scope.plane.clone())
                };
                if let Some(broken) = policies.iter().find(|policy| policy.is_broken) {
                    anyhow::bail!(
                        "the Policy {} is invalid; `borough check` says why",
                        broken.name
                    );
                }
                for audited in policies.iter().filter(|policy| !policy.is_enforcing()) {
                    output::note(&format!(
                        "The Policy {} is in audit, and gets no NetworkPolicy.",
                        audited.name
                    ));
                }
                let objects = network_policies(&policies, plane.as_ref(), plaintext_from);
                ensure!(!objects.is_empty(), "there is no enforcing Policy");
                output::objects(scope.output, &objects)?;
            }
        }
        Ok(ExitCode::SUCCESS)
    }
}

fn network_policies(
    policies: &[InForce],
    plane: Option<&PlaneRef>,
    plaintext_from: PlaintextFrom,
) -> Vec<Value> {
    let mut objects = Vec::from_iter(policies.iter().filter_map(network_policy));
    if let Some(plane) = plane {
        objects = objects.into_iter().map(|object| open_to_plane(object, plane)).collect();
    }
    let (peers, who) = match plaintext_from {
        PlaintextFrom::Addresses => return objects,
        PlaintextFrom::Pods => (PlaintextPeers::AnyPod, "any pod"),
        PlaintextFrom::Anyone => (PlaintextPeers::Anyone, "anyone"),
    };
    for policy in policies {
        let Some(opening) = plaintext_opening(policy, peers) else { continue };
        output::note(&format!(
            "A second NetworkPolicy of {} lets {who} reach the proxy at its plaintext ports, and the proxy checks the address. Cilium and Dataplane V2 need that; elsewhere, --plaintext-from addresses leaves it out.",
            policy.name
        ));
        objects.push(opening);
    }
    objects
}

fn read(files: &[PathBuf], scope: &Scope) -> Result<Vec<InForce>> {
    let mut policies = Vec::new();
    for file in files {
        let (name, bytes) = input::read(file)?;
        for entry in borough_manifest::read_documents(&bytes, SystemTime::now(), |_| Ok(()))
            .context(name.clone())?
        {
            let entry = entry.context(name.clone())?;
            let Some(Document::Policy(mut policy)) = entry.document().cloned() else { continue };
            if let Entry::Carried { config_map, .. } = &entry {
                policy.metadata.namespace =
                    config_map["metadata"]["namespace"].as_str().and_then(|name| name.parse().ok());
            }
            let namespace = namespace_of(&policy, scope)?;
            borough_manifest::render_policy(&namespace, &policy).context(name.clone())?;
            policies.push(InForce {
                name: policy.metadata.name.to_string(),
                namespace,
                spec: policy.spec,
                is_broken: false,
            });
        }
    }
    Ok(policies)
}
