//! Offers, and the consent that makes members of them.

mod member;
mod offer;
#[cfg(test)]
mod tests;

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use borough_cluster::Cluster;
use borough_config::{
    Namespace,
    document::{Document, Flaw, Kind},
};

pub(crate) use self::member::{Home, MemberControllers};
use self::offer::Offer;
use crate::{
    controller_status::{OfferState, SharedStatus},
    directory::DirectoryReader,
    documents::{Documents, Records, Rules, Source},
    limits::MAX_OFFERS,
    projects,
    state::{OfferRecord, StateStore},
    tasks::Tasks,
};

/// How long a restart waits for a member that does not answer.
const STARTUP_TIME_LIMIT: Duration = Duration::from_secs(10);

/// Admits Members and Projects, and keeps a task for each namespace that they offer.
pub(crate) struct OfferController {
    pub(crate) cluster: Arc<dyn Cluster>,
    pub(crate) state: Arc<StateStore>,
    pub(crate) status: SharedStatus,
    pub(crate) members: Arc<MemberControllers>,
    pub(crate) tasks: Tasks<Namespace, ()>,
    /// The plane has started with no stored state, and has not admitted its documents yet.
    pub(crate) is_first_start: bool,
}

#[derive(Default)]
struct MemberRules {
    is_first_start: bool,
}

impl OfferController {
    pub(crate) async fn apply(&mut self, documents: &Documents<'_>) {
        let rules = MemberRules { is_first_start: std::mem::take(&mut self.is_first_start) };
        // The offers' tasks write to their records at any time, so reading and replacing them is one change.
        let mut outcome = None;
        self.state.change(|state| {
            let before = state.clone();
            let admission = documents.admit(rules, &before.offers);
            let results = admission.results();
            state.offers = admission.records;
            let mut projects = projects::admit(documents, &before.projects);
            projects.offer(&mut state.offers, &before);
            continue_memberships(&mut state.offers, &before.offers);
            state.projects = std::mem::take(&mut projects.records);
            let wanted: BTreeMap<_, _> =
                state.offers.keys().map(|namespace| (namespace.clone(), ())).collect();
            outcome = Some((before, wanted, results, projects));
        });
        let (before, wanted, results, projects) = outcome.expect("the change has been made");

        let start = |namespace: Namespace, ()| {
            let earlier = before.offers.get(&namespace);
            let offer = Offer {
                earlier_pin: earlier.and_then(|earlier| earlier.namespace_uid.clone()),
                cluster: self.cluster.clone(),
                state: self.state.clone(),
                status: self.status.clone(),
                members: self.members.clone(),
                namespace,
            };
            offer.run()
        };
        self.tasks.match_to(wanted.clone(), start).await;
        self.status.send_modify(|status| {
            status.offers.retain(|namespace, _| wanted.contains_key(namespace));
            status.admissions.insert(Kind::Member, results);
            status.admissions.insert(Kind::Project, projects.results);
            status.projects.admitted = projects.admitted;
        });
    }
}

impl Rules for MemberRules {
    const KIND: Kind = Kind::Member;
    type Record = OfferRecord;

    fn accept(
        &mut self,
        source: &Source,
        last_valid: Option<&OfferRecord>,
        records: &Records<OfferRecord>,
    ) -> Result<OfferRecord, Flaw> {
        let Document::Member(member) = source.parse()? else { return Err(source.wrong_kind()) };
        if last_valid.is_none() && records.len() >= MAX_OFFERS {
            return Err(Flaw::new(&[], format!("a plane can have {MAX_OFFERS} offers")));
        }
        let namespace_uid = member.spec.uid.clone().or_else(|| last_valid?.namespace_uid.clone());
        let earlier = last_valid.filter(|offer| offer.namespace_uid == namespace_uid).cloned();
        // A restore makes pinned offers, and the plane finds them at its first start.
        let is_restored = self.is_first_start && last_valid.is_none() && namespace_uid.is_some();
        let earlier = earlier.unwrap_or(OfferRecord { is_restored, ..OfferRecord::default() });
        Ok(OfferRecord { config_map_uid: source.config_map.uid.clone(), namespace_uid, ..earlier })
    }
}

/// Lets a member go on whose offer was made anew and was never seen to be missing, as after a prune that
/// is undone. Its certificates have counted all along, so a new epoch would only close its connections.
fn continue_memberships(offers: &mut Records<OfferRecord>, before: &Records<OfferRecord>) {
    for (namespace, offer) in offers.iter_mut().filter(|(_, offer)| !offer.joined) {
        let was_replaced = |earlier: &&OfferRecord| {
            earlier.joined && earlier.config_map_uid != offer.config_map_uid
        };
        let Some(earlier) = before.get(namespace).filter(was_replaced) else { continue };
        if offer.namespace_uid == earlier.namespace_uid {
            offer.joined = true;
            offer.epoch.clone_from(&earlier.epoch);
        } else if offer.namespace_uid.is_none() {
            // The offer is pinned anew, which shows whether the namespace is still the same.
            offer.is_restored = true;
            offer.epoch.clone_from(&earlier.epoch);
        }
    }
}

/// Waits until the plane's own namespace is in the directory, and then until each namespace whose
/// offer is pinned or restored is there too or is known not to be a member.
pub(crate) async fn await_known_members(
    home: &Namespace,
    directory: &DirectoryReader,
    state: &StateStore,
    status: &SharedStatus,
) {
    let mut directories = directory.subscribe();
    let mut states = state.subscribe();
    let mut statuses = status.subscribe();
    let _ = directories
        .wait_for(|directory| directory.member(home).is_some_and(|member| member.is_synced))
        .await;
    let settled = async {
        loop {
            let directory = directories.borrow_and_update().clone();
            let offer_states = statuses.borrow_and_update().offers.clone();
            let is_settled = |(namespace, offer): (&Namespace, &OfferRecord)| {
                let may_be_member = matches!(
                    offer_states.get(namespace),
                    None | Some(OfferState::Unknown(_) | OfferState::Member)
                );
                (offer.namespace_uid.is_none() && !offer.is_restored)
                    || !may_be_member
                    || directory.member(namespace).is_some_and(|member| member.is_synced)
            };
            if states.borrow_and_update().offers.iter().all(is_settled) {
                return;
            }
            tokio::select! {
                _ = states.changed() => {}
                _ = statuses.changed() => {}
                _ = directories.changed() => {}
            }
        }
    };
    if tokio::time::timeout(STARTUP_TIME_LIMIT, settled).await.is_err() {
        tracing::warn!("starting, though not every member has answered; see `borough members`");
    }
}
