//! How fast certificates are issued and reports are read. No member can use up another's share.

use std::{collections::HashMap, num::NonZeroU32, time::Duration};

use borough_config::{Namespace, PodUid};
use governor::{DefaultKeyedRateLimiter, Quota, RateLimiter};
use parking_lot::Mutex;
use tokio::time::Instant;
use tonic::Status;

use super::Attested;

/// Holders that are back at their full share are forgotten past this many.
const TIDY_PAST: usize = 4096;

/// About 25,000 busy series a second, which is more than a member has room for.
const REPORTED_BYTES_PER_SECOND: u32 = 4 << 20;
const REPORTS_AT_ONCE: Duration = Duration::from_secs(10);
/// What a message counts as, beyond its size.
const MESSAGE_BYTES: usize = 256;

/// Of certificates.
pub(super) struct Ration {
    pods: DefaultKeyedRateLimiter<PodUid>,
    members: DefaultKeyedRateLimiter<Namespace>,
}

/// Of reports: when each member will have paid for what was read. A message is paid for afterwards,
/// so that none waits in its decoded form, and hanging up forgives nothing.
#[derive(Default)]
pub(super) struct Pace(Mutex<HashMap<Namespace, Instant>>);

impl Ration {
    /// A pod has a hundredth of its member's rate. Either may have many seconds' worth at once.
    pub(super) fn new(per_member: NonZeroU32) -> Self {
        Self {
            pods: RateLimiter::keyed(quota(per_member.get().div_ceil(100), 50)),
            members: RateLimiter::keyed(quota(per_member.get(), 10)),
        }
    }

    pub(super) fn draw(&self, pod: &Attested) -> Result<(), Status> {
        if self.pods.len() > TIDY_PAST && self.pods.len().is_multiple_of(TIDY_PAST / 4) {
            self.pods.retain_recent();
            self.members.retain_recent();
        }
        let refusal = |whose: String| {
            Status::resource_exhausted(format!("{whose} asks for certificates too fast; try again"))
        };
        let (uid, namespace) = (pod.uid(), &pod.account().namespace);
        self.pods.check_key(uid).map_err(|_| refusal(format!("the pod with UID {uid}")))?;
        self.members.check_key(namespace).map_err(|_| refusal(format!("namespace {namespace}")))
    }
}

impl Pace {
    /// It waits and does not refuse, since a proxy would send the same again.
    pub(super) async fn await_turn(&self, pod: &Attested) {
        let paid = self.0.lock().get(&pod.account().namespace).copied();
        if let Some(paid) = paid.filter(|paid| *paid > Instant::now() + REPORTS_AT_ONCE) {
            // Boxed, so that a stream which never waits has no room for a timer.
            Box::pin(tokio::time::sleep_until(paid - REPORTS_AT_ONCE)).await;
        }
    }

    pub(super) fn charge(&self, pod: &Attested, bytes: usize) {
        let cost = Duration::from_secs((bytes + MESSAGE_BYTES) as u64) / REPORTED_BYTES_PER_SECOND;
        let (mut members, now) = (self.0.lock(), Instant::now());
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
        let (directory, pace) =
            (directory(vec![pod("web-0"), bank_pod("teller-1")], vec![], vec![]), Pace::default());
        let [web, teller] = ["web-0", "teller-1"].map(|uid| Attested::assume(&directory, uid));
        let flood = || {
            let turns = std::iter::from_fn(|| pace.await_turn(&web).now_or_never()).take(10_000);
            turns.map(|()| pace.charge(&web, 256 << 10)).count()
        };
        assert_eq!([flood(), flood()], [160, 0]);
        assert!(pace.await_turn(&teller).now_or_never().is_some());
        tokio::time::advance(Duration::from_secs(1)).await;
        assert_eq!(flood(), 16);
    }

    #[test]
    fn a_greedy_pod_leaves_its_member_a_share_and_a_greedy_member_leaves_others_theirs() {
        let pods =
            (0..40).map(|number| pod(&format!("web-{number}"))).chain([bank_pod("teller-1")]);
        let (directory, ration) =
            (directory(pods.collect(), vec![], vec![]), Ration::new(NonZeroU32::new(20).unwrap()));
        let refusal = |uid: &str| {
            let pod = Attested::assume(&directory, uid);
            (0..10_000).find_map(|count| Some((count, ration.draw(&pod).err()?))).unwrap()
        };
        for uid in ["web-0", "web-1"] {
            let (count, status) = refusal(uid);
            assert!(count >= 50 && status.message().contains(uid), "{count}: {status}");
        }
        let mut refusals = (2..40).map(|number| refusal(&format!("web-{number}")).1);
        assert!(refusals.any(|status| status.message().contains("namespace shop")));
        assert!(refusal("teller-1").0 >= 50);
    }
}
