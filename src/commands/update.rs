//! `borough update`.

use anyhow::Result;
use borough_manifest::{ImageRef, Inject, Update};

use crate::{
    live::{Live, kind_of, name_of, title_of},
    output,
    scope::Scope,
};

#[derive(clap::Args)]
#[command(
    after_help = "Each proxy keeps the options that it was injected with. Applying the output restarts those workloads.

Example:
  borough update -n team-a | kubectl apply -f -"
)]
pub struct Args {
    /// The proxy's image, with a tag or a digest [default: the plane's]
    #[arg(long)]
    image: Option<ImageRef>,
}

impl Args {
    pub async fn run(self, scope: &Scope) -> Result<()> {
        let (login, namespace, _) = scope.online().await?;
        let (plane, _, image) = super::inject::ask_cluster(scope, self.image).await?;
        let (base, mut manifests, mut is_current) = (Inject::new(plane, image), Vec::new(), true);
        for live in (Live { client: login.client(), namespace: &namespace }).workloads().await? {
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
                    manifests.push(manifest);
                    match live["metadata"]["annotations"][super::uninstall::HELM_RELEASE].as_str() {
                        Some(release) => format!("updated, though the Helm release {release} has it: `helm upgrade` with the post-renderer is the better way"),
                        None => "updated".to_owned(),
                    }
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
        output::objects(scope.output, &manifests)
    }
}
