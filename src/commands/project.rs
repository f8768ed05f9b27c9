//! `borough project`: the two things that an owner may patch.
//!
//! These write to the cluster themselves. Piped to `kubectl apply`, a part of a shared ConfigMap
//! would take the place of the whole.

use std::path::PathBuf;

use anyhow::Result;
use borough_admin::{live::LiveNamespace, project};
use borough_config::{
    Namespace, PolicyName, ProjectName,
    document::{Document, Kind},
};
use serde_json::json;

use super::documents;
use crate::{output, scope::Scope};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Offer a further namespace, within the Project's mayOffer
    Offer(Offer),
    /// Take such an offer back. The namespace leaves the Project, and the plane if nothing else offers it
    Remove(Offer),
    /// Add or replace Policies among the owners' in one namespace
    ApplyPolicy {
        /// YAML or JSON with one or more Policies; - is standard input
        file: PathBuf,
    },
    /// Delete one of those Policies
    DeletePolicy { name: PolicyName },
}

#[derive(clap::Args)]
pub struct Offer {
    #[arg(value_name = "NAMESPACE")]
    member: Namespace,
    #[arg(long, value_name = "NAME")]
    project: ProjectName,
}

impl Command {
    pub async fn run(self, scope: &Scope) -> Result<()> {
        match self {
            Self::Offer(offer) => offer.change(scope, true).await,
            Self::Remove(offer) => offer.change(scope, false).await,
            Self::ApplyPolicy { file } => {
                let policies = documents::read_all(&file, Kind::Policy)?;
                let namespace =
                    documents::member_of(policies.iter().find_map(Document::namespace), scope)?;
                let data = project::policy_data(&namespace, &policies)?;
                let login = scope.login().await?;
                let live = LiveNamespace { client: login.client(), namespace: &namespace };
                project::apply_policies(live, data).await?;
                let names = Vec::from_iter(policies.iter().map(Document::name));
                output::report(
                    scope.output,
                    json!({"namespace": namespace, "applied": names}),
                    || format!("Applied in {namespace}: {}", names.join(", ")),
                )
            }
            Self::DeletePolicy { name } => {
                let namespace = scope.own_namespace()?;
                let login = scope.login().await?;
                let live = LiveNamespace { client: login.client(), namespace: &namespace };
                project::delete_policy(live, &name).await?;
                output::report(
                    scope.output,
                    json!({"namespace": namespace, "deleted": [name]}),
                    || format!("Deleted in {namespace}: {name}"),
                )
            }
        }
    }
}

impl Offer {
    async fn change(self, scope: &Scope, is_offered: bool) -> Result<()> {
        let Self { member, project } = self;
        let (login, _, plane) = scope.online().await?;
        project::set_offered(login.client(), &plane, &project, &member, is_offered).await?;
        let report = json!({"plane": plane.to_string(), "project": project, "namespace": member, "offered": is_offered});
        output::report(scope.output, report, || {
            if is_offered {
                format!(
                    "An admin of {member} consents with: {}",
                    plane.project_enroll_command(member.as_str(), &project)
                )
            } else {
                format!("{member} is off the roster of {project}.")
            }
        })
    }
}
