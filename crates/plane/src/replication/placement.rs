//! Which replicas should hold a member's metrics, as one replica sees it.
//!
//! Each member ranks the replicas by a hash, and the first two hold it (rendezvous hashing). Replicas need
//! not agree on who is there: one gives a member up only when two that rank higher say that they hold it.

use std::collections::BTreeMap;

use borough_api::v1::Holdings;
use borough_config::Namespace;
use ring::digest::{SHA256, digest};

pub(super) const COPIES: usize = 2;

pub(super) struct Placement<'a> {
    pub(super) own: &'a str,
    pub(super) is_leaving: bool,
    /// Kubernetes has another replica as ready. If not, this one stores the metrics when it stops.
    pub(super) has_ready_other: bool,
    /// The replicas that this one hears. One of the last release tells no holdings, and holds everything.
    pub(super) others: BTreeMap<String, Option<Holdings>>,
}

impl Placement<'_> {
    pub(super) fn should_hold(&self, member: &Namespace) -> bool {
        // The last release takes its history from any one replica, which must then have all of it.
        let has_older_replica = self.others.values().any(Option::is_none);
        has_older_replica || self.is_last() || self.chosen(member).contains(&self.own)
    }

    pub(super) fn may_release(&self, member: &Namespace) -> bool {
        !self.is_leaving
            && !self.should_hold(member)
            && self.chosen(member).iter().all(|replica| self.is_held_by(replica, member))
    }

    /// For a replica that is leaving: whether no other still needs the member from it. If all are leaving,
    /// each needs everything, as any of them may be the last to store the metrics.
    pub(super) fn is_handed_over(&self, member: &Namespace) -> bool {
        let mut heirs = self.chosen(member);
        if heirs.is_empty() {
            heirs.extend(self.others.keys().map(String::as_str));
        }
        heirs.iter().all(|replica| self.is_held_by(replica, member))
    }

    /// The other replicas that hold the member, by their rank.
    pub(super) fn holders(&self, member: &Namespace) -> Vec<&str> {
        let others = self.others.keys().map(String::as_str);
        ranked(member, others.filter(|replica| self.is_held_by(replica, member)))
    }

    pub(super) fn is_last(&self) -> bool {
        self.is_leaving && (!self.has_ready_other || self.staying().next().is_none())
    }

    fn chosen(&self, member: &Namespace) -> Vec<&str> {
        let mut chosen = ranked(member, self.staying());
        chosen.truncate(COPIES);
        chosen
    }

    fn staying(&self) -> impl Iterator<Item = &str> {
        let others = self.others.iter();
        let others = others.filter(|(_, told)| told.as_ref().is_none_or(|told| !told.is_leaving));
        others.map(|(replica, _)| replica.as_str()).chain((!self.is_leaving).then_some(self.own))
    }

    fn is_held_by(&self, replica: &str, member: &Namespace) -> bool {
        let lacks = |told: &Holdings| told.lacking.iter().any(|name| name == member.as_str());
        self.others.get(replica).is_some_and(|told| !told.as_ref().is_some_and(lacks))
    }
}

/// Every release must rank alike, or two replicas could give a member up to each other.
fn ranked<'a>(member: &Namespace, replicas: impl Iterator<Item = &'a str>) -> Vec<&'a str> {
    let mut replicas = Vec::from_iter(replicas);
    replicas.sort_by_cached_key(|replica| {
        digest(&SHA256, format!("{member}/{replica}").as_bytes()).as_ref().to_vec()
    });
    replicas
}

#[cfg(test)]
mod tests {
    use super::*;

    const ALL: [&str; 3] = ["plane-0", "plane-1", "plane-2"];

    fn shop() -> Namespace {
        "shop".parse().unwrap()
    }

    /// Every other replica holds everything, and stays.
    fn seen_by(own: &str) -> Placement<'_> {
        let others = ALL.into_iter().filter(|replica| *replica != own);
        let others = others.map(|replica| (replica.to_owned(), Some(Holdings::default())));
        Placement { own, is_leaving: false, has_ready_other: true, others: others.collect() }
    }

    fn by_rank() -> [&'static str; 3] {
        ranked(&shop(), ALL.into_iter()).try_into().unwrap()
    }

    fn lacking_shop(is_leaving: bool) -> Option<Holdings> {
        Some(Holdings { lacking: vec!["shop".into()], is_leaving })
    }

    #[test]
    fn the_ranking_never_changes() {
        assert_eq!(by_rank(), ["plane-1", "plane-2", "plane-0"]);
    }

    #[test]
    fn each_member_has_two_of_three_replicas_and_each_replica_about_two_thirds() {
        let mut shares = [0; 3];
        for index in 0..300 {
            let member = format!("team-{index}").parse().unwrap();
            let holds = ALL.map(|own| seen_by(own).should_hold(&member));
            assert_eq!(holds.iter().filter(|holds| **holds).count(), 2);
            for (share, holds) in shares.iter_mut().zip(holds) {
                *share += usize::from(holds);
            }
        }
        assert!(shares.iter().all(|share| (170..230).contains(share)), "{shares:?}");
    }

    #[test]
    fn a_member_is_given_up_only_while_two_that_rank_higher_hold_it() {
        let [first, _, third] = by_rank();
        assert_eq!(by_rank().map(|own| seen_by(own).may_release(&shop())), [false, false, true]);
        let mut placement = seen_by(third);
        placement.others.insert(first.into(), lacking_shop(false));
        assert!(!placement.may_release(&shop()));
        placement.others.remove(first);
        assert!(placement.should_hold(&shop()));
    }

    #[test]
    fn beside_a_replica_of_the_last_release_each_holds_everything() {
        let [first, _, third] = by_rank();
        let mut placement = seen_by(third);
        placement.others.insert(first.into(), None);
        assert!(placement.should_hold(&shop()));
        assert_eq!(placement.holders(&shop())[0], first);
    }

    #[test]
    fn a_replica_that_leaves_waits_for_its_heirs_whether_they_stay_or_leave_too() {
        let [first, second, third] = by_rank();
        for is_leaving in [false, true] {
            let mut placement = Placement { is_leaving: true, ..seen_by(first) };
            let holding = Some(Holdings { lacking: Vec::new(), is_leaving });
            placement.others.insert(second.into(), holding.clone());
            placement.others.insert(third.into(), lacking_shop(is_leaving));
            assert!(!placement.is_handed_over(&shop()));
            placement.others.insert(third.into(), holding);
            assert!(placement.is_handed_over(&shop()));
            assert_eq!(placement.should_hold(&shop()), is_leaving);
        }
    }
}
