//! Rate limits on issuing certificates and on reading reports. No member can use up another's
//! share.

use std::{collections::HashMap, num::NonZeroU32, time::Duration};

use borough_config::{Namespace, PodUid};
use governor::{DefaultKeyedRateLimiter, Quota, RateLimiter};
use parking_lot::Mutex;
use tokio::time::Instant;

use crate::{
    attest::Attested,
    error::RequestError,
    scheduler::{self, Limit},
};

/// Once this many pods are tracked, those whose limit has fully recovered are forgotten.
const PRUNE_PAST: usize = 4096;

/// About 25,000 busy series a second, which is more than a member has room for.
const REPORTED_BYTES_PER_SECOND: u32 = 4 << 20;
const REPORTS_AT_ONCE: Duration = Duration::from_secs(10);
/// The fixed cost of a message, which is added to its size.
const MESSAGE_BYTES: usize = 256;

/// Limits one kind of credential for each pod and each member.
pub(super) struct IssuanceLimiter {
    /// What it limits, as its refusals call that.
    what: &'static str,
    pods: DefaultKeyedRateLimiter<PodUid>,
    members: DefaultKeyedRateLimiter<Namespace>,
}

/// Limits the bytes of each member's reports. It holds the time by which the member's allowance
/// will have covered all that was read. A message is charged before it is read, so none waits in
/// memory, and reconnecting does not reset the charge.
#[derive(Default)]
pub(super) struct ReportLimiter(Mutex<HashMap<Namespace, Instant>>);

impl IssuanceLimiter {
    /// A pod gets a hundredth of its member's rate. Both allow a burst of many seconds' worth.
    pub(super) fn new(what: &'static str, per_member: NonZeroU32) -> Self {
        Self {
            what,
            pods: RateLimiter::keyed(quota(per_member.get().div_ceil(100), 50)),
            members: RateLimiter::keyed(quota(per_member.get(), 10)),
        }
    }

    pub(super) fn check(&self, pod: &Attested) -> Result<(), RequestError> {
        if self.pods.len() > PRUNE_PAST && self.pods.len().is_multiple_of(PRUNE_PAST / 4) {
            self.pods.retain_recent();
            self.members.retain_recent();
        }
        let refusal = |whose: String| {
            RequestError::resource_exhausted(format!(
                "{whose} asks for {} too fast; try again",
                self.what
            ))
        };
        let uid = pod.uid();
        let namespace = &pod.account().namespace;
        self.pods.check_key(uid).map_err(|_| refusal(format!("the pod with UID {uid}")))?;
        self.members.check_key(namespace).map_err(|_| refusal(format!("namespace {namespace}")))
    }
}

impl ReportLimiter {
    /// Waits until the member may send again. Refusing would not help, because the proxy would send
    /// the same report again.
    pub(super) async fn await_turn(&self, pod: &Attested) {
        let paid = self.0.lock().get(&pod.account().namespace).copied();
        if let Some(paid) = paid.filter(|paid| *paid > Instant::now() + REPORTS_AT_ONCE) {
            scheduler::record_hit(Limit::Reports);
            // The box keeps the timer out of the state of the many streams that never wait.
            Box::pin(tokio::time::sleep_until(paid - REPORTS_AT_ONCE)).await;
        }
    }

    pub(super) fn charge(&self, pod: &Attested, bytes: usize) {
        let cost = Duration::from_secs((bytes + MESSAGE_BYTES) as u64) / REPORTED_BYTES_PER_SECOND;
        let mut members = self.0.lock();
        let now = Instant::now();
        let paid = members.entry(pod.account().namespace.clone()).or_insert(now);
        *paid = now.max(*paid) + cost;
    }
}

fn quota(rate: u32, seconds_at_once: u32) -> Quota {
    let [rate, burst] = [rate, rate.saturating_mul(seconds_at_once)]
        .map(|count| NonZeroU32::new(count).unwrap_or(NonZeroU32::MIN));
    Quota::per_second(rate).allow_burst(burst)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::directory::fixtures::*;

    #[tokio::test(start_paused = true)]
    async fn a_member_that_floods_with_reports_waits_and_another_does_not() {
        use futures::FutureExt;
        let directory = directory(vec![pod("web-0"), bank_pod("teller-1")], vec![], vec![]);
        let limiter = ReportLimiter::default();
        let [web, teller] = ["web-0", "teller-1"].map(|uid| Attested::assume(&directory, uid));
        let flood = || {
            let turns = std::iter::from_fn(|| limiter.await_turn(&web).now_or_never()).take(10_000);
            turns.map(|()| limiter.charge(&web, 256 << 10)).count()
        };
        assert_eq!([flood(), flood()], [160, 0]);
        assert!(limiter.await_turn(&teller).now_or_never().is_some());
        tokio::time::advance(Duration::from_secs(1)).await;
        assert_eq!(flood(), 16);
    }

    #[test]
    fn a_greedy_pod_leaves_its_member_a_share_and_a_greedy_member_leaves_others_theirs() {
        let pods =
            (0..40).map(|number| pod(&format!("web-{number}"))).chain([bank_pod("teller-1")]);
        let directory = directory(pods.collect(), vec![], vec![]);
        let limiter = IssuanceLimiter::new("certificates", NonZeroU32::new(20).unwrap());
        let refusal = |uid: &str| {
            let pod = Attested::assume(&directory, uid);
            (0..10_000).find_map(|count| Some((count, limiter.check(&pod).err()?))).unwrap()
        };
        for uid in ["web-0", "web-1"] {
            let (count, error) = refusal(uid);
            assert!(count >= 50 && error.message().contains(uid), "{count}: {error}");
        }
        let mut refusals = (2..40).map(|number| refusal(&format!("web-{number}")).1);
        assert!(refusals.any(|error| error.message().contains("namespace shop")));
        assert!(refusal("teller-1").0 >= 50);
    }
}
