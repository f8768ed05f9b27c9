//! `borough update`.

use anyhow::Result;
use borough_admin::{
    live::{HELM_RELEASE, kind_of, name_of, title_of},
    registry,
};
use borough_manifest::{ImageRef, Inject, LAST_APPLIED, Update};
use serde_json::Value;

use super::inject::ask_cluster;
use crate::{output, scope::Scope};

#[derive(clap::Args)]
#[command(
    after_help = "Each proxy keeps the options that it was injected with, and entrypoints are read again from their images. Applying the output restarts those workloads.

Example:
  borough update -n team-a | kubectl apply -f -"
)]
pub struct Args {
    /// The proxy's image, with a tag or a digest [default: the plane's]
    #[arg(long)]
    image: Option<ImageRef>,
    /// Ask no registry for entrypoints. The cluster is still asked
    #[arg(long)]
    offline: bool,
}

impl Args {
    pub async fn run(self, scope: &Scope) -> Result<()> {
        let target = ask_cluster(scope, self.image).await?;
        let namespace = &target.namespace;
        let cluster = target.live();
        let workloads = cluster.workloads().await?;
        let mut base = Inject::new(target.plane.clone(), target.image.clone());
        base.image_pull_secrets.clone_from(&target.pull_secrets);
        if !self.offline {
            let uses = workloads
                .iter()
                .flat_map(|workload| borough_manifest::images_to_update(workload, &base));
            base.image_configs = registry::read(&Vec::from_iter(uses), &[], cluster).await?;
        }
        let mut manifests = Vec::new();
        let mut is_current = true;
        for live in workloads {
            let outcome = match borough_manifest::update(&live, &base) {
                Update::NotNeeded => continue,
                Update::ByRollout if kind_of(&live).1 == "CronJob" => "skipped: the plane injected it, and updates it with your next change of its template".to_owned(),
                Update::ByRollout => format!(
                    "skipped: the plane injected it, and updates it at its next rollout: kubectl rollout restart -n {namespace} {}/{}",
                    kind_of(&live).1.to_lowercase(),
                    name_of(&live)
                ),
                Update::Impossible(reason) => format!("skipped: {reason}"),
                Update::Manifest(manifest) => {
                    for warning in borough_manifest::coverage_warnings(&manifest) {
                        output::note(&format!("{} warning: {warning}", title_of(&live)));
                    }
                    manifests.push(manifest);
                    updated(&live)
                }
            };
            is_current = false;
            output::note(&format!("{} {outcome}", title_of(&live)));
        }
        if is_current {
            output::note(&format!(
                "No workload of {namespace} has a proxy of plane {} other than {}.",
                base.plane, base.image
            ));
        }
        if !manifests.is_empty() {
            target.warn_if_missing(&target.pull_secrets, &[]).await;
        }
        output::objects(scope.output, &manifests)
    }
}

/// `kubectl apply` removes only the fields that an earlier apply has set.
fn updated(live: &Value) -> String {
    let annotations = &live["metadata"]["annotations"];
    if let Some(release) = annotations[HELM_RELEASE].as_str() {
        format!(
            "updated, though the Helm release {release} has it: `helm upgrade` with the post-renderer is the better way"
        )
    } else if annotations[LAST_APPLIED].is_null() {
        "updated, though `kubectl apply` did not make it, and so removes none of its fields: \
         `kubectl get -o yaml`, `borough inject` and `kubectl replace` are the better way"
            .to_owned()
    } else {
        "updated".to_owned()
    }
}
