//! The audit trail: a log line and a count for each access decision and each certificate.

mod connect;
#[cfg(test)]
pub(crate) mod fixtures;
mod gateway;
mod svids;

use std::{
    collections::{BTreeMap, HashMap},
    net::SocketAddr,
    num::NonZeroU32,
    sync::Arc,
    time::SystemTime,
};

use borough_api::text::printable;
use borough_config::{AUDIT_TARGET, Namespace, PodUid, Right};
use borough_pki::{Issued, SpiffeId};
use governor::{DefaultDirectRateLimiter, Quota, RateLimiter};
use parking_lot::{Mutex, MutexGuard};

pub(crate) use self::{connect::ConnectEvent, svids::SvidKind};
use crate::{
    attest::Attested,
    directory::Directory,
    error::{ErrorKind, RequestError},
};

/// Limits the log lines about refusals, because anyone can cause those. Lines about access that was
/// granted are never dropped.
const REFUSAL_LINES: Quota = Quota::per_second(NonZeroU32::new(100).expect("not zero"));

pub(crate) struct Audit {
    counts: Mutex<Counts>,
    /// A limiter and a count of dropped lines, for anonymous callers and for known ones. They are
    /// separate so that junk cannot hide a known caller's refusal.
    refusal_lines: [Mutex<(DefaultDirectRateLimiter, u64)>; 2],
}

/// The counts since the plane started. A member's start again when it joins.
#[derive(Default)]
pub(crate) struct Counts {
    pub(crate) members: HashMap<Namespace, MemberCounts>,
    /// Calls that were refused before they were known to be about a member, by gRPC code.
    pub(crate) calls_refused: BTreeMap<String, u64>,
    pub(crate) certificates_refused: BTreeMap<String, u64>,
    pub(crate) svids_refused: BTreeMap<String, u64>,
    /// The latest expiry of a certificate that each pod's proxy is known to have.
    pub(crate) expiries: HashMap<PodUid, SystemTime>,
}

#[derive(Default)]
pub(crate) struct MemberCounts {
    pub(crate) certificates_issued: u64,
    pub(crate) svids_issued: HashMap<SvidKind, u64>,
    /// The number of decisions, by the right and by whether it was granted.
    pub(crate) decisions: HashMap<(Right, bool), u64>,
}

/// Where a call came from, and what it called.
#[derive(Debug, Clone)]
pub(crate) struct Origin {
    pub(crate) source: SocketAddr,
    pub(crate) method: Arc<str>,
}

/// What has been proven about a caller. It never holds their token.
#[derive(Debug, Clone, Default)]
pub(crate) struct Caller {
    pub(crate) proof: Option<&'static str>,
    pub(crate) name: Option<String>,
    /// The `jti`, which the API server's audit log ties to whoever minted the token.
    pub(crate) token_id: Option<String>,
}

/// One access decision.
pub(crate) struct Decision<'a> {
    pub(crate) origin: Option<&'a Origin>,
    pub(crate) caller: &'a Caller,
    pub(crate) right: Right,
    /// The namespace as the caller wrote it. For a scrape, all the namespaces that were granted.
    pub(crate) namespace: &'a str,
    /// The members whose counts this decision adds to.
    pub(crate) members: &'a [Namespace],
    pub(crate) refusal: Option<&'a RequestError>,
}

/// A Rollout's run that has begun, moved on or ended.
pub(crate) struct RolloutChange {
    pub(crate) name: String,
    pub(crate) run: String,
    /// From 1.
    pub(crate) step: usize,
    pub(crate) outcome: &'static str,
    /// Why the run has ended, if it has.
    pub(crate) reason: Option<&'static str>,
    /// Set if a person asked for the change. The API server's audit log shows who.
    pub(crate) command: Option<&'static str>,
}

impl Default for Audit {
    fn default() -> Self {
        Self {
            counts: Mutex::default(),
            refusal_lines: [(); 2].map(|()| Mutex::new((RateLimiter::direct(REFUSAL_LINES), 0))),
        }
    }
}

impl Audit {
    pub(crate) fn decided(
        &self,
        Decision { origin, caller, right, namespace, members, refusal }: Decision,
    ) {
        let mut counts = self.counts.lock();
        for member in members {
            *counts
                .members
                .entry(member.clone())
                .or_default()
                .decisions
                .entry((right, refusal.is_none()))
                .or_default() += 1;
        }
        if let Some(error) = refusal.filter(|_| members.is_empty()) {
            *counts.calls_refused.entry(code_name(error.kind())).or_default() += 1;
        }
        drop(counts);

        let Some(skipped) =
            refusal.map_or(Some(0), |_| self.room_for_refusal(caller.name.is_some()))
        else {
            return;
        };
        tracing::info!(
            target: AUDIT_TARGET,
            event = right.role().as_str(),
            outcome = if refusal.is_some() { "refused" } else { "allowed" },
            method = origin.map(|origin| printable(&origin.method)),
            namespace = if refusal.is_some() { printable(namespace) } else { namespace.to_owned() },
            proof = caller.proof,
            caller = caller.name.as_deref().map(printable),
            tokenId = caller.token_id.as_deref().map(printable),
            source = origin.map(address_of),
            code = refusal.map(|error| code_name(error.kind())),
            reason = refusal.map(|error| printable(error.message())),
            skipped = (skipped > 0).then_some(skipped),
        );
    }

    /// `pod` is `None` for the plane's own certificate.
    pub(crate) fn issued(&self, origin: Option<&Origin>, pod: Option<&Attested>, leaf: &Issued) {
        if let Some(pod) = pod {
            self.counts
                .lock()
                .members
                .entry(pod.account().namespace.clone())
                .or_default()
                .certificates_issued += 1;
            self.saw_certificate(pod.uid(), leaf.not_after);
        }
        tracing::info!(
            target: AUDIT_TARGET,
            event = "certificate",
            outcome = "issued",
            namespace = pod.map(|pod| pod.account().namespace.as_str()),
            identity = %leaf.id,
            podUid = pod.map(|pod| pod.uid().as_str()),
            serial = leaf.serial,
            expires = %humantime::format_rfc3339_seconds(leaf.not_after),
            source = origin.map(address_of),
        );
    }

    pub(crate) fn refused_certificate(
        &self,
        origin: Option<&Origin>,
        caller: Option<&str>,
        error: &RequestError,
    ) {
        *self.counts.lock().certificates_refused.entry(code_name(error.kind())).or_default() += 1;
        let Some(skipped) = self.room_for_refusal(caller.is_some()) else { return };
        tracing::info!(
            target: AUDIT_TARGET,
            event = "certificate",
            outcome = "refused",
            caller,
            source = origin.map(address_of),
            code = code_name(error.kind()),
            reason = printable(error.message()),
            skipped = (skipped > 0).then_some(skipped),
        );
    }

    /// A peer has asked for more than to follow. `caller` is `None` if it showed no certificate.
    pub(crate) fn refused_peer(&self, source: SocketAddr, caller: Option<&SpiffeId>, reason: &str) {
        let code = code_name(ErrorKind::PermissionDenied);
        *self.counts.lock().calls_refused.entry(code).or_default() += 1;
        let Some(skipped) = self.room_for_refusal(caller.is_some()) else { return };
        tracing::info!(
            target: AUDIT_TARGET,
            event = "peer",
            outcome = "refused",
            caller = caller.map(ToString::to_string),
            source = source.ip().to_canonical().to_string(),
            reason = printable(reason),
            skipped = (skipped > 0).then_some(skipped),
        );
    }

    pub(crate) fn rollout_changed(&self, namespace: &Namespace, change: &RolloutChange) {
        tracing::info!(
            target: AUDIT_TARGET,
            event = "rollout",
            outcome = change.outcome,
            namespace = namespace.as_str(),
            rollout = printable(&change.name),
            run = printable(&change.run),
            step = change.step,
            reason = change.reason,
            command = change.command,
        );
    }

    pub(crate) fn saw_certificate(&self, pod: &PodUid, not_after: SystemTime) {
        let mut counts = self.counts.lock();
        let known = counts.expiries.entry(pod.clone()).or_insert(not_after);
        *known = not_after.max(*known);
    }

    pub(crate) fn counts(&self) -> MutexGuard<'_, Counts> {
        self.counts.lock()
    }

    pub(crate) fn prune(&self, directory: &Directory) {
        let mut counts = self.counts.lock();
        counts.members.retain(|namespace, _| directory.member(namespace).is_some());
        counts.expiries.retain(|uid, _| directory.pod(uid).is_some());
    }

    /// Returns how many lines were dropped since the last one, or `None` if this one must be
    /// dropped too.
    fn room_for_refusal(&self, has_name: bool) -> Option<u64> {
        let (limiter, skipped) = &mut *self.refusal_lines[usize::from(has_name)].lock();
        if limiter.check().is_ok() {
            return Some(std::mem::take(skipped));
        }
        *skipped += 1;
        None
    }
}

fn address_of(origin: &Origin) -> String {
    origin.source.ip().to_canonical().to_string()
}

/// The kinds are named as gRPC's codes are, which is what the log and the metrics show.
fn code_name(kind: ErrorKind) -> String {
    format!("{kind:?}")
}
