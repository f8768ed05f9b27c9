//! `borough ca revoke`.

use std::str::FromStr;

use anyhow::{Context, Result, bail};
use borough_config::{AccountName, PodUid, Revocation};
use borough_pki::ca::{AdminCommand, Reason};
use serde_json::json;

use super::Desk;
use crate::output;

#[derive(clap::Args)]
#[command(
    after_help = "Name a member with -n. For a pod that is gone, or that you may not read, give the podUid from the audit trail."
)]
pub(super) struct Args {
    /// pod/NAME, uid/POD_UID or sa/NAME
    target: Target,
    /// Lift the revocation. Certificates that have not expired count again
    #[arg(long)]
    lift: bool,
}

#[derive(Clone)]
enum Target {
    Pod(String),
    Uid(PodUid),
    Account(AccountName),
}

impl Args {
    pub(super) async fn run(self, desk: &Desk) -> Result<()> {
        let (namespace, pods) = (desk.namespace.clone(), desk.admin.pods(&desk.namespace).await);
        let (revocation, pod) = match &self.target {
            Target::Account(name) => (Revocation::Account(namespace, name.clone()), None),
            Target::Uid(uid) => (Revocation::Pod(namespace, uid.clone()), None),
            Target::Pod(name) if self.lift => {
                let revoked = desk.report().await?.ca.into_iter().flat_map(|ca| ca.revoked);
                let mut named = revoked.filter(|(it, revoked)| {
                    *it.namespace() == namespace && revoked.pod.as_ref() == Some(name)
                });
                (
                    named
                        .next()
                        .with_context(|| {
                            format!("no pod {name:?} of {namespace} is revoked by name")
                        })?
                        .0,
                    None,
                )
            }
            Target::Pod(name) => {
                let listed = match &pods {
                    Ok(listed) => listed,
                    Err(error) => bail!("{error}; give uid/POD_UID"),
                };
                let pod = listed.iter().find(|pod| pod.name == *name);
                let pod = pod.with_context(|| {
                    format!("{namespace} has no pod {name:?}; if it is gone, give uid/POD_UID")
                })?;
                (Revocation::Pod(namespace, pod.uid.clone()), Some(name.clone()))
            }
        };
        let order = match self.lift {
            true => AdminCommand::Lift { revocation: revocation.clone() },
            false => AdminCommand::Revoke { revocation: revocation.clone(), pod },
        };
        let mut ca = desk.order(&order).await?.ca.context("the plane has no CA")?;

        let unnamed = ca.behind_count.unwrap_or_default().saturating_sub(ca.behind.len());
        ca.behind.retain(|it| it.reason == Reason::NotConnected);
        let names = desk.pod_names(&ca).await;
        for holdout in &ca.behind {
            output::note(&format!(
                "warning: {}, and hears of this when it is back",
                output::ca::holdout(holdout, &names)
            ));
        }
        if unnamed > 0 {
            output::note(&format!("warning: up to {unnamed} more are not connected"));
        }
        let reached = pods.ok().map(|pods| {
            let reached = pods.into_iter().filter(|pod| {
                let is_ours = pod.plane.as_ref() == Some(&desk.plane) && !pod.finished;
                is_ours
                    && Revocation::reaching(&pod.account.namespace, &pod.account.name, &pod.uid)
                        .contains(&revocation)
            });
            reached.map(|pod| pod.name).collect::<Vec<_>>()
        });
        let result = json!({"revocation": revocation, "revoked": !self.lift, "pods": reached});
        output::report(desk.format, result, || {
            let state = if self.lift { "is revoked no longer" } else { "is revoked" };
            match reached.as_deref() {
                None => format!("{revocation} {state}."),
                Some([]) => format!("{revocation} {state}. No meshed pod matches it now."),
                Some(pods) => format!("{revocation} {state}. Its pods: {}", pods.join(", ")),
            }
        })
    }
}

impl FromStr for Target {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let (kind, name) = text.split_once('/').unwrap_or_default();
        Ok(match kind.to_ascii_lowercase().as_str() {
            "po" | "pod" | "pods" => Self::Pod(name.to_owned()),
            "uid" => Self::Uid(name.parse()?),
            "sa" | "serviceaccount" | "serviceaccounts" => Self::Account(name.parse()?),
            _ => bail!("use pod/NAME, uid/POD_UID or sa/NAME"),
        })
    }
}
