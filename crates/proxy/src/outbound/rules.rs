//! A Service's timeout and retries, as they apply to one request.

use std::{sync::Arc, time::Duration};

use borough_api::{catalog::rules::MAX_BUDGET_PERCENT, v1::CallRules};
use tokio::time::Instant;
use tower::retry::budget::{Budget, TpsBudget};

/// A longer request is not kept, and so is never sent again.
pub(crate) const MAX_REPLAY_BYTES: usize = 64 * 1024;
const BUDGET_WINDOW: Duration = Duration::from_secs(10);
/// Beside the percentage, so that a quiet caller can retry too.
const FREE_RETRIES_A_SECOND: u32 = 3;

pub(super) struct Rules {
    pub(super) spec: CallRules,
    budget: TpsBudget,
}

/// What is left to one request.
#[derive(Default)]
pub(crate) struct Allowance {
    pub(crate) deadline: Option<Instant>,
    retries: u32,
    rules: Option<Arc<Rules>>,
}

impl Rules {
    pub(super) fn new(spec: CallRules) -> Arc<Self> {
        let share = spec.retry_budget_percent.min(MAX_BUDGET_PERCENT) as f32 / 100.0;
        Arc::new(Self { spec, budget: TpsBudget::new(BUDGET_WINDOW, FREE_RETRIES_A_SECOND, share) })
    }

    pub(super) fn allow(self: Arc<Self>, method: &str) -> Allowance {
        self.budget.deposit();
        let CallRules { timeout_millis, retries, retry_methods, .. } = &self.spec;
        Allowance {
            deadline: (*timeout_millis > 0)
                .then(|| Instant::now() + Duration::from_millis((*timeout_millis).into())),
            retries: if retry_methods.iter().any(|it| it == method) { *retries } else { 0 },
            rules: Some(self),
        }
    }
}

impl Allowance {
    pub(crate) fn has_retries(&self) -> bool {
        self.retries > 0
    }

    /// Whether the request goes again after this status, or with `None` after no response.
    pub(crate) fn spend_retry(&mut self, status: Option<u16>) -> bool {
        let is_granted = self.rules.as_ref().is_some_and(|rules| {
            self.retries > 0
                && status.is_none_or(|it| rules.spec.retry_statuses.contains(&it.into()))
                && rules.budget.withdraw()
        });
        self.retries -= u32::from(is_granted);
        is_granted
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_service_that_always_fails_gets_its_percentage_of_retries_and_no_storm() {
        let (retry_methods, retry_statuses) = (vec!["GET".into()], vec![503]);
        let rules = Rules::new(CallRules {
            retries: 3,
            retry_methods,
            retry_statuses,
            retry_budget_percent: 20,
            timeout_millis: 0,
        });
        let retries = |method, status| {
            let mut allowance = rules.clone().allow(method);
            (0..9).filter(|_| allowance.spend_retry(status)).count()
        };
        assert_eq!(
            [retries("GET", None), retries("POST", None), retries("GET", Some(500))],
            [3, 0, 0]
        );
        assert_eq!((0..997).map(|_| retries("GET", Some(503))).sum::<usize>() + 3, 200 + 30);
    }
}
