//! A request's deadline and retries, and the budget that all retries of a Service share.

use std::{sync::Arc, time::Duration};

use borough_api::{catalog::rules::MAX_BUDGET_PERCENT, v1::CallRules};
use tokio::time::{Instant, timeout_at};
use tower::retry::budget::{Budget, TpsBudget};

use super::host::Host;

/// A longer request is not kept, and so is never sent again.
pub(crate) const MAX_REPLAY_BYTES: usize = 64 * 1024;
/// How often a request is sent again after servers have said that they did not begin on it.
const MAX_RESENDS: u32 = 3;
const BUDGET_WINDOW: Duration = Duration::from_secs(10);
/// These come on top of the percentage, so that a quiet caller can retry too.
const FREE_RETRIES_A_SECOND: u32 = 3;

/// The annotations of one Service, as this proxy applies them.
pub(super) struct Rules {
    pub(super) spec: CallRules,
    budget: TpsBudget,
}

/// What is left to one request. The default has no deadline and no retries.
#[derive(Default)]
pub(crate) struct Attempts {
    rules: Option<Arc<Rules>>,
    deadline: Option<Instant>,
    retries_left: u32,
    resends: u32,
    is_balanced: bool,
    tried: Vec<Arc<Host>>,
}

/// How an attempt went, as far as the decision to try again needs to know.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Outcome {
    Status(u16),
    /// The server may have acted on the request.
    NoResponse,
    /// The server is known not to have acted on the request, so sending it again is always safe.
    Unprocessed,
}

impl Rules {
    pub(super) fn new(spec: CallRules) -> Arc<Self> {
        let share = spec.retry_budget_percent.min(MAX_BUDGET_PERCENT) as f32 / 100.0;
        Arc::new(Self { spec, budget: TpsBudget::new(BUDGET_WINDOW, FREE_RETRIES_A_SECOND, share) })
    }

    pub(super) fn timeout(&self) -> Option<Duration> {
        let millis = self.spec.timeout_millis;
        (millis > 0).then(|| Duration::from_millis(millis.into()))
    }
}

impl Attempts {
    pub(super) fn new(
        rules: Option<Arc<Rules>>,
        method: &str,
        started: Option<Instant>,
        is_balanced: bool,
    ) -> Self {
        let mut attempts = Self { is_balanced, ..Self::default() };
        if let Some(rules) = rules {
            rules.budget.deposit();
            attempts.deadline =
                rules.timeout().map(|timeout| started.unwrap_or_else(Instant::now) + timeout);
            if rules.spec.retry_methods.iter().any(|listed| listed == method) {
                attempts.retries_left = rules.spec.retries;
            }
            attempts.rules = Some(rules);
        }
        attempts
    }

    /// Whether any endpoint may take the request, and not only the one that its connection has.
    pub(crate) fn is_balanced(&self) -> bool {
        self.is_balanced
    }

    pub(crate) fn has_retries(&self) -> bool {
        self.retries_left > 0
    }

    /// The next attempt goes to such a host only if there is no other.
    pub(crate) fn has_tried(&self, host: &Arc<Host>) -> bool {
        host.is_among(&self.tried)
    }

    /// Runs `work` until the deadline. `None` if that came first.
    pub(crate) async fn before_deadline<F: Future + Unpin>(&self, work: F) -> Option<F::Output> {
        match self.deadline {
            // Boxed, so that a request with no deadline does not carry the size of a timer.
            Some(deadline) => Box::pin(timeout_at(deadline, work)).await.ok(),
            None => Some(work.await),
        }
    }

    /// Decides whether the request is sent again after its attempt at `host`, and pays for that.
    pub(crate) fn try_again(&mut self, outcome: Outcome, host: Option<&Arc<Host>>) -> bool {
        let is_granted = match outcome {
            Outcome::Unprocessed => {
                self.resends += 1;
                self.resends <= MAX_RESENDS
            }
            Outcome::NoResponse => self.spend_retry(),
            Outcome::Status(status) => self.retries_after(status) && self.spend_retry(),
        };
        // A server that closed an idle connection is not at fault, so a sticky caller stays with it.
        if is_granted && (self.is_balanced || outcome != Outcome::Unprocessed) {
            self.tried.extend(host.cloned());
        }
        is_granted
    }

    fn retries_after(&self, status: u16) -> bool {
        self.rules.as_ref().is_some_and(|rules| rules.spec.retry_statuses.contains(&status.into()))
    }

    fn spend_retry(&mut self) -> bool {
        let is_granted =
            self.has_retries() && self.rules.as_ref().is_some_and(|rules| rules.budget.withdraw());
        self.retries_left -= u32::from(is_granted);
        is_granted
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn three_retries_of_get_after_503() -> Arc<Rules> {
        Rules::new(CallRules {
            retries: 3,
            retry_methods: vec!["GET".into()],
            retry_statuses: vec![503],
            retry_budget_percent: 20,
            timeout_millis: 0,
        })
    }

    fn repeats(rules: &Arc<Rules>, method: &str, outcome: Outcome) -> usize {
        let mut attempts = Attempts::new(Some(rules.clone()), method, None, true);
        (0..9).filter(|_| attempts.try_again(outcome, None)).count()
    }

    #[test]
    fn only_a_listed_method_with_a_listed_status_or_no_response_is_retried() {
        let rules = three_retries_of_get_after_503();
        assert_eq!(repeats(&rules, "GET", Outcome::NoResponse), 3);
        assert_eq!(repeats(&rules, "POST", Outcome::NoResponse), 0);
        assert_eq!(repeats(&rules, "GET", Outcome::Status(500)), 0);
    }

    #[test]
    fn an_unprocessed_request_is_sent_again_unasked_but_not_for_ever() {
        assert_eq!(repeats(&three_retries_of_get_after_503(), "POST", Outcome::Unprocessed), 3);
    }

    #[tokio::test(start_paused = true)]
    async fn a_service_that_always_fails_gets_its_percentage_of_retries_and_no_storm() {
        let rules = three_retries_of_get_after_503();
        let retries: usize = (0..1000).map(|_| repeats(&rules, "GET", Outcome::Status(503))).sum();
        assert_eq!(retries, 200 + 30);
    }
}
