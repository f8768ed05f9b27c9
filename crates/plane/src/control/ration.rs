//! How fast certificates are issued. One pod cannot use up its member's share, nor a member another's.

use std::num::NonZeroU32;

use borough_config::{Namespace, PodUid};
use governor::{DefaultKeyedRateLimiter, Quota, RateLimiter};
use tonic::Status;

use super::Attested;

/// Holders that are back at their full share are forgotten past this many.
const TIDY_PAST: usize = 4096;

pub(super) struct Ration {
    pods: DefaultKeyedRateLimiter<PodUid>,
    members: DefaultKeyedRateLimiter<Namespace>,
}

impl Ration {
    /// A pod has a hundredth of its member's rate. Either may have many seconds' worth at once.
    pub(super) fn new(per_member: NonZeroU32) -> Self {
        let quota = |rate: u32, seconds: u32| {
            let [rate, burst] = [rate, rate.saturating_mul(seconds)]
                .map(|count| NonZeroU32::new(count).unwrap_or(NonZeroU32::MIN));
            Quota::per_second(rate).allow_burst(burst)
        };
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::directory::fixtures::*;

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
