//! `borough ca revoke`.

use anyhow::Result;
use borough_admin::ca::{Revoked, Target};
use borough_pki::ca::Reason;
use serde_json::json;

use super::session::Session;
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

impl Args {
    pub(super) async fn run(self, session: &Session) -> Result<()> {
        let Revoked { revocation, mut ca, pods } = if self.lift {
            session.client.lift(&session.namespace, &self.target).await?
        } else {
            session.client.revoke(&session.namespace, &self.target).await?
        };

        let unnamed = ca.behind_count.unwrap_or_default().saturating_sub(ca.behind.len());
        ca.behind.retain(|pending| pending.reason == Reason::NotConnected);
        let names = session.client.pod_names(&ca).await;
        for pending in &ca.behind {
            output::note(&format!(
                "warning: {}, and hears of this when it is back",
                output::ca::pending_ack(pending, &names)
            ));
        }
        if unnamed > 0 {
            output::note(&format!("warning: up to {unnamed} more are not connected"));
        }
        let result = json!({"revocation": revocation, "revoked": !self.lift, "pods": pods});
        output::report(session.format, result, || {
            let state = if self.lift { "is revoked no longer" } else { "is revoked" };
            match pods.as_deref() {
                None => format!("{revocation} {state}."),
                Some([]) => format!("{revocation} {state}. No meshed pod matches it now."),
                Some(pods) => format!("{revocation} {state}. Its pods: {}", pods.join(", ")),
            }
        })
    }
}
