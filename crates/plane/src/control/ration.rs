//! How fast certificates are issued and reports are read. No member can use up another's share.

use std::num::NonZeroU32;

use borough_config::{Namespace, PodUid};
use governor::{DefaultKeyedRateLimiter, Quota, RateLimiter};
use tonic::Status;

use super::Attested;

/// Holders that are back at their full share are forgotten past this many.
const TIDY_PAST: usize = 4096;

/// About 25,000 busy series a second, which is more than a member has room for.
const REPORTED_BYTES_PER_SECOND: u32 = 4 << 20;
/// What the smallest message counts as.
const MESSAGE_BYTES: NonZeroU32 = NonZeroU32::new(256).expect("not zero");

/// Of certificates.
pub(super) struct Ration {
    pods: DefaultKeyedRateLimiter<PodUid>,
    members: DefaultKeyedRateLimiter<Namespace>,
}

/// Of reports, in units of [`MESSAGE_BYTES`].
pub(super) struct Pace(DefaultKeyedRateLimiter<Namespace>);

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
    pub(super) fn new() -> Self {
        Self(RateLimiter::keyed(quota(REPORTED_BYTES_PER_SECOND / MESSAGE_BYTES, 10)))
    }

    /// It waits and does not refuse, since a proxy would send the same again.
    pub(super) async fn await_turn(&self, pod: &Attested, bytes: usize) {
        let units = NonZeroU32::MIN.saturating_add(bytes as u32 / MESSAGE_BYTES);
        // Boxed, so that a stream which never waits has no room for a timer.
        let member = &pod.account().namespace;
        if self.0.check_key_n(member, units) != Ok(Ok(())) {
            let _ = Box::pin(self.0.until_key_n_ready(member, units)).await;
        }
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

    #[test]
    fn a_member_that_floods_with_reports_waits_and_another_does_not() {
        use futures::FutureExt;
        let (directory, pace) =
            (directory(vec![pod("web-0"), bank_pod("teller-1")], vec![], vec![]), Pace::new());
        let is_read = |uid| {
            pace.await_turn(&Attested::assume(&directory, uid), 256 << 10).now_or_never().is_some()
        };
        assert!((150..10_000).contains(&(0..10_000).take_while(|_| is_read("web-0")).count()));
        assert!(is_read("teller-1"));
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
