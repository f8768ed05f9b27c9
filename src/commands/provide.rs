//! `borough provide`.

use std::{collections::BTreeMap, path::PathBuf, time::Duration};

use anyhow::{Context, Result, anyhow};
use borough_cluster::kubernetes::{discover, guess_plural};
use borough_config::document::{Document, Kind, Template};
use borough_manifest::ObjectKind;

use super::{documents, install};
use crate::{output, scope::Scope};

const ASKING_TIME_LIMIT: Duration = Duration::from_secs(5);

#[derive(clap::Args)]
#[command(
    after_help = "Run it as an admin of the provider, which is a member other than the plane's own namespace.
To stop providing, pipe the same output to `kubectl delete -f -`. Instances then stay."
)]
pub struct Args {
    /// YAML or JSON with one or more Templates; - is standard input
    file: PathBuf,
    /// Do not ask a cluster for the plane, or for the resources of the objects' kinds
    #[arg(long)]
    offline: bool,
}

impl Args {
    pub async fn run(self, scope: &Scope) -> Result<()> {
        let documents = documents::read_all(&self.file, Kind::Template)?;
        let mut printed = Vec::new();
        for document in documents {
            let Document::Template(template) = document else { continue };
            let provider = documents::member_of(template.metadata.namespace.as_ref(), scope)?;
            let plane = match &scope.plane {
                Some(plane) => plane.clone(),
                None => {
                    let ask = async {
                        scope
                            .login()
                            .await
                            .ok()
                            .filter(|_| !self.offline)?
                            .plane_of(&provider)
                            .await
                            .ok()
                    };
                    let found = tokio::time::timeout(ASKING_TIME_LIMIT, ask).await.ok().flatten();
                    found.with_context(|| format!("name the plane of {provider} with --plane"))?
                }
            };
            let plurals =
                if self.offline { BTreeMap::new() } else { plurals(scope, &template).await? };
            let plural = |kind: ObjectKind| {
                plurals
                    .iter()
                    .find(|(known, _)| **known == kind)
                    .map_or_else(|| guess_plural(kind), |(_, plural)| plural.clone())
            };
            let objects = borough_manifest::provide(&plane, &provider, &template, plural)
                .map_err(|flaw| anyhow!("{flaw}"))?;
            if !self.offline {
                install::refuse_taken_names(scope, &plane, &provider, &objects).await?;
            }
            let kinds = Vec::from_iter(borough_manifest::needs(&template.spec).into_iter().map(
                |(kind, verbs)| {
                    format!("  {:<24} {}", plural(kind), Vec::from_iter(verbs).join(", "))
                },
            ));
            output::note(&format!(
                "With this, plane {plane}, and so every admin of {}, can act in all of {provider} as the account {}:\n{}\nand with whatever the Template's own Roles grant. Whoever can create a workload can read any Secret there.",
                plane.namespace,
                plane.template_account(&template.metadata.name),
                kinds.join("\n"),
            ));
            printed.extend(objects);
        }
        output::objects(scope.output, &printed)
    }
}

/// None where no cluster answers.
async fn plurals<'a>(
    scope: &Scope,
    template: &'a Template,
) -> Result<BTreeMap<ObjectKind<'a>, String>> {
    let mut plurals = BTreeMap::new();
    // The login has a time limit of its own, as its user may have to sign in.
    let Ok(login) = scope.login().await else { return Ok(plurals) };
    let version = login.client().apiserver_version();
    if let Ok(Ok(_)) = tokio::time::timeout(ASKING_TIME_LIMIT, version).await {
        for kind in borough_manifest::needs(&template.spec).into_keys() {
            let resource = discover(login.client(), kind)
                .await
                .map_err(|failure| anyhow!("Template {}: {failure}", template.metadata.name))?;
            plurals.insert(kind, resource.plural);
        }
    }
    Ok(plurals)
}
