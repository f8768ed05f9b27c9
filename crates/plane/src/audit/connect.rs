//! The audit trail of `borough connect`.

use borough_api::text::printable;
use borough_cluster::model::Account;
use borough_config::{AUDIT_TARGET, PodUid};
use borough_pki::{Issued, SpiffeId};

use super::{Audit, Caller, Origin, address_of, code_name};
use crate::error::RequestError;

/// What has happened to a session.
#[derive(Clone, Copy)]
pub(crate) enum ConnectEvent<'a> {
    Started,
    Issued(&'a Issued),
    /// The plane has spliced it to this pod.
    Reached(&'a SpiffeId, &'a PodUid),
    Refused(&'a RequestError),
    /// With the reason.
    Ended(&'a str),
}

impl Audit {
    pub(crate) fn connect(
        &self,
        origin: Option<&Origin>,
        caller: &Caller,
        account: &Account,
        session: &PodUid,
        event: ConnectEvent<'_>,
    ) {
        let mut skipped = 0;
        let mut leaf = None;
        let mut server = None;
        let mut code = None;
        let mut reason = None;
        let outcome = match event {
            ConnectEvent::Started => "started",
            ConnectEvent::Issued(issued) => {
                let mut counts = self.counts.lock();
                counts.members.entry(account.namespace.clone()).or_default().certificates_issued +=
                    1;
                leaf = Some(issued);
                "issued"
            }
            ConnectEvent::Reached(id, pod) => {
                server = Some((id, pod));
                "reached"
            }
            ConnectEvent::Refused(error) => {
                *self.counts.lock().calls_refused.entry(code_name(error.kind())).or_default() += 1;
                let Some(dropped) = self.room_for_refusal(caller.name.is_some()) else { return };
                skipped = dropped;
                code = Some(code_name(error.kind()));
                reason = Some(error.message());
                "refused"
            }
            ConnectEvent::Ended(why) => {
                reason = Some(why);
                "ended"
            }
        };
        tracing::info!(
            target: AUDIT_TARGET,
            event = "connect",
            outcome,
            namespace = account.namespace.as_str(),
            account = account.name.as_str(),
            session = session.as_str(),
            proof = caller.proof,
            caller = caller.name.as_deref().map(printable),
            tokenId = caller.token_id.as_deref().map(printable),
            source = origin.map(address_of),
            identity = leaf.map(|leaf| leaf.id.to_string()),
            serial = leaf.map(|leaf| leaf.serial.as_str()),
            expires = leaf.map(|leaf| humantime::format_rfc3339_seconds(leaf.not_after).to_string()),
            server = server.map(|(id, _)| id.to_string()),
            serverPodUid = server.map(|(_, pod)| pod.as_str()),
            code,
            reason = reason.map(printable),
            skipped = (skipped > 0).then_some(skipped),
        );
    }
}
