//! How one endpoint has been doing, as this proxy has seen it.

use std::time::Duration;

use tokio::time::Instant;

/// Failures in a row that set an endpoint aside. After that, one is enough until it has succeeded.
const MAX_FAILED_REQUESTS: u32 = 5;
const MAX_FAILED_DIALS: u32 = 2;
const FIRST_REST: Duration = Duration::from_secs(5);
const LONGEST_REST: Duration = Duration::from_secs(60);
/// The weight of the newest latency.
const SMOOTHING: f64 = 0.3;
/// Differences below this are noise.
const LATENCY_FLOOR: f64 = 0.001;

#[derive(Debug, Default, Clone, Copy)]
pub(crate) struct Load {
    in_flight: u32,
    /// In seconds.
    latency: Option<f64>,
    failed_requests: u32,
    failed_dials: u32,
    rest: Duration,
    aside_until: Option<Instant>,
}

impl Load {
    pub(crate) fn begin(&mut self) {
        self.in_flight += 1;
    }

    /// `success` is `None` for a request that says nothing of the endpoint's health.
    pub(crate) fn end(&mut self, wait: Duration, success: Option<bool>) {
        self.in_flight -= 1;
        let wait = wait.as_secs_f64();
        let known = self.latency.unwrap_or(wait);
        // Failing fast must not draw traffic.
        if success == Some(true) || wait > known {
            self.latency = Some(known + SMOOTHING * (wait - known));
        }
        match success {
            Some(true) => self.failed_requests = 0,
            Some(false) => self.failed_requests = self.failed_requests.saturating_add(1),
            None => return,
        }
        self.judge(success == Some(false) && self.failed_requests >= MAX_FAILED_REQUESTS);
    }

    pub(super) fn dialled(&mut self, success: bool) {
        self.failed_dials = if success { 0 } else { self.failed_dials.saturating_add(1) };
        self.judge(self.failed_dials >= MAX_FAILED_DIALS);
    }

    pub(super) fn is_aside(&self) -> bool {
        self.aside_until.is_some_and(|until| Instant::now() < until)
    }

    /// The chance that this gets a request and not `other`. It is never nil, so a slow endpoint can
    /// show that it has recovered.
    pub(super) fn chance_against(&self, other: &Self) -> f64 {
        let cost = |it: &Self, rival: &Self| {
            (it.latency.or(rival.latency).unwrap_or_default() + LATENCY_FLOOR)
                * f64::from(it.in_flight + 1)
        };
        cost(other, self) / (cost(self, other) + cost(other, self))
    }

    fn judge(&mut self, keeps_failing: bool) {
        if keeps_failing && !self.is_aside() {
            self.rest = (2 * self.rest).clamp(FIRST_REST, LONGEST_REST);
            self.aside_until = Some(Instant::now() + self.rest);
        } else if self.failed_requests == 0 && self.failed_dials == 0 {
            (self.rest, self.aside_until) = (Duration::ZERO, None);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn after(mut load: Load, requests: &[(u64, bool)]) -> Load {
        for &(millis, success) in requests {
            load.begin();
            load.end(Duration::from_millis(millis), Some(success));
        }
        load
    }

    #[test]
    fn a_slow_or_busy_endpoint_gets_less_and_one_that_fails_fast_no_more() {
        let [fast, slow] = [1, 199].map(|millis| after(Load::default(), &[(millis, true)]));
        let busy = Load { in_flight: 3, ..fast };
        let percent = |load: Load, rival| (100.0 * load.chance_against(rival)).round();
        assert_eq!(
            [percent(slow, &fast), percent(busy, &fast), percent(Load::default(), &slow)],
            [1.0, 20.0, 50.0]
        );
        assert_eq!(percent(after(slow, &[(0, false); 4]), &slow), 50.0);
    }

    #[tokio::test(start_paused = true)]
    async fn failures_in_a_row_set_it_aside_for_longer_each_time_until_it_succeeds() {
        let mut load = after(
            Load::default(),
            &[(1, false), (1, true), (1, false), (1, false), (1, false), (1, false)],
        );
        for seconds in [5, 10, 20, 40, 60, 60] {
            assert!(!load.is_aside());
            load = after(load, &[(1, false)]);
            tokio::time::advance(Duration::from_secs(seconds - 1)).await;
            assert!(load.is_aside());
            tokio::time::advance(Duration::from_secs(1)).await;
        }
        load = after(load, &[(1, true), (1, false)]);
        load.dialled(false);
        assert!(!load.is_aside());
        load.dialled(false);
        assert!(load.is_aside() && load.rest == FIRST_REST);
    }
}
