//! `borough project`: the two things that an owner may patch.
//!
//! These write to the cluster themselves. Piped to `kubectl apply`, a part of a shared ConfigMap
//! would take the place of the whole.

use std::path::PathBuf;

use anyhow::{Context, Result, anyhow, bail, ensure};
use borough_cluster::kubernetes::{describe, has_code, timed};
use borough_config::{
    Namespace, PolicyName, ProjectName, Role,
    document::{DATA_KEY, Document, Kind, MayOffer, OWNERS_POLICIES},
    keys,
};
use kube::{
    ResourceExt,
    api::{Patch, PatchParams},
};
use serde_json::{Map, Value, json};

use super::documents;
use crate::{
    live::{CONFIG_MAP, Live},
    output,
    scope::Scope,
};

const FIELD_MANAGER: &str = "borough-project";

#[derive(clap::Subcommand)]
pub enum Command {
    /// Offer a further namespace, within the Project's mayOffer
    Offer(Roster),
    /// Take such an offer back. The namespace leaves the Project, and the plane if nothing else offers it
    Remove(Roster),
    /// Add or replace Policies among the owners' in one namespace
    ApplyPolicy {
        /// YAML or JSON with one or more Policies; - is standard input
        file: PathBuf,
    },
    /// Delete one of those Policies
    DeletePolicy { name: PolicyName },
}

#[derive(clap::Args)]
pub struct Roster {
    #[arg(value_name = "NAMESPACE")]
    member: Namespace,
    #[arg(long, value_name = "NAME")]
    project: ProjectName,
}

impl Command {
    pub async fn run(self, scope: &Scope) -> Result<()> {
        match self {
            Self::Offer(roster) => roster.change(scope, true).await,
            Self::Remove(roster) => roster.change(scope, false).await,
            Self::ApplyPolicy { file } => {
                let policies = documents::read_all(&file, Kind::Policy)?;
                let namespace =
                    documents::member_of(policies.iter().find_map(Document::namespace), scope)?;
                let mut data = Map::new();
                for document in &policies {
                    let Document::Policy(policy) = document else { continue };
                    let config_map = borough_manifest::render_policy(&namespace, policy)
                        .map_err(|flaw| anyhow!("Policy {}: {flaw}", document.name()))?;
                    data.extend(
                        keys_of(document.name())
                            .into_iter()
                            .zip([config_map["data"][DATA_KEY].clone(), Value::Null]),
                    );
                }
                Shared::open(scope, &namespace, OWNERS_POLICIES).await?.patch(data).await?;
                let names = Vec::from_iter(policies.iter().map(Document::name));
                output::report(
                    scope.output,
                    json!({"namespace": namespace, "applied": names}),
                    || format!("Applied in {namespace}: {}", names.join(", ")),
                )
            }
            Self::DeletePolicy { name } => {
                let (namespace, keys) = (scope.own_namespace()?, keys_of(name.as_str()));
                let policies = Shared::open(scope, &namespace, OWNERS_POLICIES).await?;
                ensure!(
                    keys.iter().any(|key| policies.keys().contains(&key.as_str())),
                    "the owners of {namespace} have no Policy {name}"
                );
                policies.patch(keys.into_iter().map(|key| (key, Value::Null)).collect()).await?;
                output::report(
                    scope.output,
                    json!({"namespace": namespace, "deleted": [name]}),
                    || format!("Deleted in {namespace}: {name}"),
                )
            }
        }
    }
}

impl Roster {
    async fn change(self, scope: &Scope, is_offered: bool) -> Result<()> {
        let (Self { member, project }, (.., plane)) = (self, scope.online().await?);
        let roster =
            Shared::open(scope, &plane.namespace, &plane.project_object(Role::Roster, &project))
                .await?;
        let is_listed = roster.keys().contains(&member.as_str());
        ensure!(
            is_offered || is_listed,
            "{member} is not on the roster of {project}. What the Project itself lists, an admin of {} takes out",
            plane.namespace
        );
        // The plane decides. This only spares an owner an offer that would do nothing.
        if let Some(limits) = roster.metadata["annotations"][keys::MAY_OFFER]
            .as_str()
            .filter(|_| is_offered && !is_listed)
        {
            let limits: Option<MayOffer> =
                serde_json::from_str(limits).context("the roster's note of mayOffer is damaged")?;
            let taken = roster
                .keys()
                .iter()
                .filter(|key| limits.as_ref().is_some_and(|it| key.starts_with(&it.prefix)))
                .count();
            if let Some(why) = MayOffer::refusal(limits.as_ref(), &member, taken) {
                bail!("an owner of {project} may not offer {member}: {why}");
            }
        }
        roster
            .patch(Map::from_iter([(
                member.to_string(),
                if is_offered { json!("") } else { Value::Null },
            )]))
            .await?;
        let report = json!({"plane": plane.to_string(), "project": project, "namespace": member, "offered": is_offered});
        output::report(scope.output, report, || match is_offered {
            true => format!(
                "An admin of {member} consents with: {}",
                plane.project_enroll_command(member.as_str(), &project)
            ),
            false => format!("{member} is off the roster of {project}."),
        })
    }
}

/// A ConfigMap that owners may get and patch.
struct Shared {
    api: kube::Api<kube::api::DynamicObject>,
    name: String,
    metadata: Value,
    data: Value,
}

impl Shared {
    async fn open(scope: &Scope, namespace: &Namespace, name: &str) -> Result<Self> {
        let api = Live { client: scope.login().await?.client(), namespace }.api(CONFIG_MAP);
        let found = timed(api.get(name)).await.map_err(|error| {
            match has_code(&error, 403) || has_code(&error, 404) {
                true => anyhow!(
                    "you are no owner of a Project that has the ConfigMap {namespace}/{name}: {}",
                    describe(&error)
                ),
                false => {
                    anyhow!("cannot read the ConfigMap {namespace}/{name}: {}", describe(&error))
                }
            }
        })?;
        ensure!(
            found.labels().contains_key(keys::DOCUMENT),
            "the ConfigMap {namespace}/{name} lacks the label {}, so no plane reads it",
            keys::DOCUMENT
        );
        Ok(Self {
            api,
            name: name.to_owned(),
            metadata: json!(found.metadata),
            data: found.data["data"].clone(),
        })
    }

    fn keys(&self) -> Vec<&str> {
        self.data.as_object().into_iter().flat_map(Map::keys).map(String::as_str).collect()
    }

    async fn patch(&self, data: Map<String, Value>) -> Result<()> {
        let patch = Patch::Merge(json!({"metadata": {"uid": self.metadata["uid"]}, "data": data}));
        let patched =
            timed(self.api.patch(&self.name, &PatchParams::apply(FIELD_MANAGER), &patch)).await;
        patched.map(drop).map_err(|error| {
            anyhow!("cannot change the ConfigMap {}: {}", self.name, describe(&error))
        })
    }
}

fn keys_of(policy: &str) -> [String; 2] {
    [policy.to_owned(), format!("{policy}.yaml")]
}
