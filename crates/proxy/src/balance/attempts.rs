//! A request's deadlines and retries.

use std::{sync::Arc, time::Duration};

use borough_api::v1::{RouteRetry, RouteRule};
use tokio::time::{Instant, timeout_at};
use tower::retry::budget::Budget;

use super::{
    host::Host,
    settings::{Rules, Settings, duration_unless_zero},
};

/// A longer request is not kept, and so is never sent again.
pub(crate) const MAX_REPLAY_BYTES: usize = 64 * 1024;
/// How often a request is sent again after servers have said that they did not begin on it.
const MAX_RESENDS: u32 = 3;

/// What is left to one request. The default has no deadline and no retries.
#[derive(Default)]
pub(crate) struct Attempts {
    deadline: Option<Instant>,
    /// A route's timeout runs to the end of the response, and a Service's only to its head.
    covers_response: bool,
    attempt_timeout: Option<Duration>,
    attempt_deadline: Option<Instant>,
    retries: Option<Box<Retries>>,
    resends: u32,
    is_balanced: bool,
    tried: Vec<Arc<Host>>,
}

struct Retries {
    /// The Service whose budget pays for them.
    rules: Arc<Rules>,
    left: u32,
    statuses: Vec<u32>,
    backoff: Duration,
    /// The wait before the retry that has just been granted.
    next_backoff: Duration,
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

impl Attempts {
    /// What a route's `rule` says takes the place of the annotations. `waiting_since` is given the
    /// timeout, and tells when the request's time began if that was before now.
    pub(crate) fn new(
        settings: &Settings,
        rule: Option<&RouteRule>,
        method: &str,
        waiting_since: impl FnOnce(Duration) -> Option<Instant>,
    ) -> Self {
        let of_rule = rule.and_then(|rule| rule.request_timeout_millis);
        let timeout = of_rule.map_or_else(|| settings.timeout(), duration_unless_zero);
        let retry = rule.and_then(|rule| rule.retry.as_ref());
        Self {
            deadline: timeout
                .map(|timeout| waiting_since(timeout).unwrap_or_else(Instant::now) + timeout),
            covers_response: of_rule.is_some(),
            attempt_timeout: rule
                .and_then(|rule| duration_unless_zero(rule.backend_timeout_millis)),
            retries: Retries::new(&settings.rules, retry, method),
            is_balanced: settings.is_balanced,
            ..Self::default()
        }
    }

    /// Whether any endpoint may take the request, and not only the one that its connection has.
    pub(crate) fn is_balanced(&self) -> bool {
        self.is_balanced
    }

    pub(crate) fn has_retries(&self) -> bool {
        self.retries.as_ref().is_some_and(|retries| retries.left > 0)
    }

    /// Whether a server has turned the request away unprocessed.
    pub(crate) fn has_resent(&self) -> bool {
        self.resends > 0
    }

    /// The next attempt goes to such a host only if there is no other.
    pub(crate) fn has_tried(&self, host: &Arc<Host>) -> bool {
        host.is_among(&self.tried)
    }

    /// How long to wait before the next attempt. The last attempt's own time no longer counts.
    pub(crate) fn take_backoff(&mut self) -> Duration {
        self.attempt_deadline = None;
        self.retries
            .as_mut()
            .map_or(Duration::ZERO, |retries| std::mem::take(&mut retries.next_backoff))
    }

    pub(crate) fn begin(&mut self) {
        self.attempt_deadline = self.attempt_timeout.map(|timeout| Instant::now() + timeout);
    }

    /// Drops the deadlines that do not apply to a response's body, or to what follows an upgrade.
    pub(crate) fn begin_response(&mut self, is_upgrade: bool) {
        self.deadline.take_if(|_| is_upgrade || !self.covers_response);
        self.attempt_deadline.take_if(|_| is_upgrade);
    }

    /// When the request or its present attempt runs out of time.
    pub(crate) fn next_deadline(&self) -> Option<Instant> {
        self.deadline.into_iter().chain(self.attempt_deadline).min()
    }

    /// The end of a wait that has to leave as much time again for another attempt.
    pub(crate) fn end_of_wait(&self, wait: Duration) -> Instant {
        let now = Instant::now();
        let left = self.next_deadline().map(|deadline| deadline.saturating_duration_since(now));
        now + left.map_or(wait, |left| wait.min(left / 2))
    }

    /// Runs `work` until the next deadline. `None` if that came first.
    pub(crate) async fn before_deadline<F: Future + Unpin>(&self, work: F) -> Option<F::Output> {
        match self.next_deadline() {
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
            Outcome::NoResponse | Outcome::Status(_) => {
                self.retries.as_mut().is_some_and(|retries| retries.spend(outcome, self.deadline))
            }
        };
        // A server that closed an idle connection is not at fault, so a sticky caller stays with it.
        if is_granted && (self.is_balanced || outcome != Outcome::Unprocessed) {
            self.tried.extend(host.cloned());
        }
        is_granted
    }
}

impl Retries {
    /// Pays the request's share into the budget, if the Service or the rule has retries.
    fn new(rules: &Arc<Rules>, of_rule: Option<&RouteRetry>, method: &str) -> Option<Box<Self>> {
        let Rules { spec, budget } = &**rules;
        if of_rule.is_none() && spec.retries == 0 {
            return None;
        }
        budget.deposit();
        let (left, statuses, backoff_millis) = match of_rule {
            Some(retry) => (retry.retries, &retry.statuses, retry.backoff_millis),
            None if spec.retry_methods.iter().any(|listed| listed == method) => {
                (spec.retries, &spec.retry_statuses, 0)
            }
            None => return None,
        };
        Some(Box::new(Self {
            rules: rules.clone(),
            left,
            statuses: statuses.clone(),
            backoff: Duration::from_millis(backoff_millis.into()),
            next_backoff: Duration::ZERO,
        }))
    }

    /// A retry that could not begin in time would only hide the server's own answer behind a timeout.
    fn spend(&mut self, outcome: Outcome, deadline: Option<Instant>) -> bool {
        let is_listed = match outcome {
            Outcome::Status(status) => self.statuses.contains(&status.into()),
            Outcome::NoResponse | Outcome::Unprocessed => true,
        };
        // The jitter keeps the callers of a failing server from coming back together.
        let backoff = self.backoff.mul_f64(1.0 + fastrand::f64() / 2.0);
        let is_granted = is_listed
            && self.left > 0
            && deadline.is_none_or(|deadline| Instant::now() + backoff < deadline)
            && self.rules.budget.withdraw();
        if is_granted {
            self.left -= 1;
            self.next_backoff = backoff;
        }
        is_granted
    }
}

#[cfg(test)]
mod tests {
    use borough_api::v1::CallRules;

    use super::*;

    fn three_retries_of_get_after_503() -> Settings {
        let rules = Rules::new(CallRules {
            retries: 3,
            retry_methods: vec!["GET".into()],
            retry_statuses: vec![503],
            retry_budget_percent: 20,
            ..CallRules::default()
        });
        Settings { rules: rules.into(), is_balanced: true, ..Settings::default() }
    }

    fn repeats(rules: &Settings, method: &str, outcome: Outcome) -> usize {
        let mut attempts = Attempts::new(rules, None, method, |_| None);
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
