//! Holds the traffic of one inbound connection to the Policies for as long as it lasts, and counts what
//! they refuse. Requests of either HTTP version and plain TCP all go through [`PolicyCheck`].

use std::{sync::Arc, time::Duration};

use borough_config::policy::{Reason, Refusal, Traffic};

use tokio::task::coop::unconstrained;

use crate::{
    authz::{ConnectionAuthorizer, Excess, PolicyChanges},
    metrics::ConnectionMetrics,
};

/// Only a connection from outside the pod has one.
pub(crate) struct Enforcer {
    pub(crate) authorizer: Arc<ConnectionAuthorizer>,
    pub(crate) metrics: Arc<ConnectionMetrics>,
}

/// Follows one request, or one connection that is not a series of requests. With no enforcer it
/// refuses nothing.
pub(crate) struct PolicyCheck<'a> {
    enforcer: Option<&'a Enforcer>,
    changes: PolicyChanges,
    /// What the traffic has been counted as, so that it counts once. In audit mode it is not enforced.
    refusal: Option<Refusal>,
    /// Whether a tap has to be shown the refusal on its own, for lack of a request to show it on.
    is_connection: bool,
}

impl<'a> PolicyCheck<'a> {
    pub(crate) fn for_request(enforcer: Option<&'a Enforcer>) -> Self {
        let changes = PolicyChanges::of(enforcer.map(|enforcer| &*enforcer.authorizer));
        Self { enforcer, changes, refusal: None, is_connection: false }
    }

    pub(crate) fn for_connection(enforcer: Option<&'a Enforcer>) -> Self {
        Self { is_connection: true, ..Self::for_request(enforcer) }
    }

    pub(crate) fn refusal(&self) -> Option<Refusal> {
        self.refusal
    }

    /// Whether the Policies, as they are now, refuse the traffic.
    pub(crate) fn refuses(&mut self, traffic: Traffic<'_>) -> bool {
        let refusal = self.enforcer.and_then(|enforcer| enforcer.authorizer.check(traffic));
        refusal.is_some_and(|refusal| self.count(refusal))
    }

    /// Counts the traffic against its caller's rate limits, which is to be done once. If one of them
    /// refuses it, returns how long the caller has to wait.
    pub(crate) fn charge(&mut self, traffic: Traffic<'_>) -> Option<Duration> {
        let Excess { wait, is_enforced } = self.enforcer?.authorizer.charge(traffic)?;
        self.count(Refusal { reason: Reason::RateLimit, is_enforced }).then_some(wait)
    }

    /// Counts the traffic as refused for carrying a caller's identity of its own.
    pub(crate) fn count_forgery(&mut self) {
        self.count(Refusal { reason: Reason::ForgedIdentity, is_enforced: true });
    }

    /// Returns whether the refusal is enforced.
    fn count(&mut self, refusal: Refusal) -> bool {
        if let Some(Enforcer { metrics, .. }) = self.enforcer
            && self.refusal.replace(refusal) != Some(refusal)
        {
            metrics.count_refusal(refusal);
            if self.is_connection {
                metrics.show_refusal(refusal);
            }
        }
        refusal.is_enforced
    }

    /// Runs `work` until a change of the Policies refuses the traffic. `None` if that came first.
    pub(crate) async fn unless_refused<F: Future + Unpin>(
        &mut self,
        traffic: Traffic<'_>,
        mut work: F,
    ) -> Option<F::Output> {
        if self.enforcer.is_none() {
            return Some(work.await);
        }
        loop {
            tokio::select! {
                biased;
                output = &mut work => return Some(output),
                // Busy work uses up the task's budget, and that must not hide a change.
                () = unconstrained(self.changes.next()) => {}
            }
            if self.refuses(traffic) {
                return None;
            }
        }
    }

    /// Returns at the next change of the Policies.
    pub(crate) async fn changed(&mut self) {
        self.changes.next().await;
    }
}
