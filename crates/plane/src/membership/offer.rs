//! One offer: waits for consent, and keeps the namespace a member for as long as that lasts.

use std::sync::Arc;

use borough_cluster::{Agent, Cluster, ClusterError, Consent};
use borough_config::{Epoch, Namespace, ObjectUid};
use tokio::sync::Notify;

use super::member::{MemberControllers, MemberWorker, Membership};
use crate::{
    controller_status::{OfferState, SharedStatus},
    state::{OfferRecord, State, StateStore},
};

/// So many refusals in a row are a withdrawal. The agent confirms each with the API server, but the
/// first may have come just before that had finished starting.
const REFUSALS_TO_LEAVE: u32 = 2;

pub(super) struct Offer {
    pub(super) cluster: Arc<dyn Cluster>,
    pub(super) state: Arc<StateStore>,
    pub(super) status: SharedStatus,
    pub(super) members: Arc<MemberControllers>,
    pub(super) namespace: Namespace,
    /// The pin that the state had for this name when the task started.
    pub(super) earlier_pin: Option<ObjectUid>,
}

impl Offer {
    pub(super) async fn run(self) {
        loop {
            // Each attempt makes a new agent, which sends nothing to the namespace until that
            // consents.
            if let Err(error) = self.join_once().await {
                self.set_offer_state(OfferState::Unknown(error.to_string()));
                self.pause().await;
            }
        }
    }

    async fn join_once(&self) -> Result<(), ClusterError> {
        let agent = self.cluster.agent(&self.namespace)?;
        let known = self.own_record().filter(|record| record.joined).unwrap_or_default();
        let membership = Membership::new(&self.members, &self.namespace);
        let uid = match known.namespace_uid {
            Some(uid) => {
                membership.resume(&uid, known.epoch);
                uid
            }
            None => self.await_consent(&*agent).await?,
        };
        let offer_state = tokio::select! {
            biased;
            () = self.until_pin_is_not(Some(uid.clone())) => OfferState::Unknown("its offer has changed".into()),
            offer_state = self.serve(agent.clone(), &uid, &membership) => offer_state,
        };
        if offer_state == OfferState::Left {
            self.members.bindings.keep_last_login(&self.namespace, agent);
        }
        self.record(|offer| {
            offer.joined = false;
            offer.is_restored = false;
        });
        self.set_offer_state(offer_state);
        Ok(())
    }

    /// Pins the offer to the namespace that consents, and proposes an epoch for its membership.
    async fn await_consent(&self, agent: &dyn Agent) -> Result<ObjectUid, ClusterError> {
        loop {
            let pinned = self.pin(&self.state.subscribe().borrow());
            match agent.log_in(pinned.as_ref()).await? {
                Consent::Given(uid) => {
                    self.record(|offer| {
                        if offer.namespace_uid.is_none() {
                            offer.namespace_uid = Some(uid.clone());
                            // A new namespace of the same name does not continue the membership.
                            offer.is_restored &= self.earlier_pin == offer.namespace_uid;
                        }
                        if !offer.is_restored {
                            offer.epoch = Some(new_epoch());
                        }
                    });
                    self.set_offer_state(OfferState::Unknown(
                        "it consents, and joins once the plane has stored that".into(),
                    ));
                    return Ok(uid);
                }
                Consent::Withheld(_) if self.offer_state() == Some(OfferState::Left) => {}
                Consent::Withheld(cause) => {
                    self.record(|offer| offer.is_restored = false);
                    self.set_offer_state(OfferState::Waiting(cause));
                }
                Consent::OfAnother => {
                    self.set_offer_state(OfferState::Replaced);
                    self.until_pin_is_not(pinned).await;
                    continue;
                }
            }
            self.pause().await;
        }
    }

    /// Serves the member until this membership ends.
    async fn serve(
        &self,
        agent: Arc<dyn Agent>,
        uid: &ObjectUid,
        membership: &Membership<'_>,
    ) -> OfferState {
        loop {
            let epoch = self.await_stored_epoch(uid).await;
            tokio::select! {
                offer_state = self.run_member(agent.clone(), uid, epoch.clone(), membership) => return offer_state,
                () = self.until_epoch_is_not(&epoch) => {}
            }
            // A writer of the last release stores the state without its epochs, and nobody leaves by that.
            if !self.own_record().is_some_and(|offer| offer.joined && offer.epoch.is_none()) {
                return OfferState::Unknown("it has left, and joined again".into());
            }
            membership.resume(uid, None);
        }
    }

    /// Runs the member's controllers until the namespace withdraws. It stays a member while
    /// Kubernetes cannot be asked.
    async fn run_member(
        &self,
        agent: Arc<dyn Agent>,
        uid: &ObjectUid,
        epoch: Option<Epoch>,
        membership: &Membership<'_>,
    ) -> OfferState {
        let work = MemberWorker::new(&self.namespace, Some(uid), epoch, agent.clone());
        let logged_in = Notify::new();
        let poll = async {
            let mut refusals = 0;
            loop {
                let consent = agent.log_in(Some(uid)).await;
                work.set_login_error(consent.as_ref().err());
                match consent {
                    Ok(Consent::OfAnother) => return OfferState::Replaced,
                    Ok(Consent::Given(_)) => {
                        refusals = 0;
                        self.record(|offer| {
                            offer.joined = offer.namespace_uid.as_ref() == Some(uid)
                        });
                        logged_in.notify_one();
                    }
                    Ok(Consent::Withheld(_)) => refusals += 1,
                    Err(_) => {}
                }
                if refusals == REFUSALS_TO_LEAVE {
                    return OfferState::Left;
                }
                self.pause().await;
            }
        };
        let work = async {
            logged_in.notified().await;
            work.run(membership).await
        };
        self.set_offer_state(OfferState::Member);
        tokio::select! {
            never = work => never,
            offer_state = poll => offer_state,
        }
    }

    /// Waits until the pin and the epoch are stored, since every replica must issue and accept the same
    /// epoch, after a restart too. The writer's proposal is the one that counts.
    async fn await_stored_epoch(&self, uid: &ObjectUid) -> Option<Epoch> {
        let mut stored_states = self.state.subscribe_to_stored();
        loop {
            // An offer that was replaced meanwhile has lost its proposal.
            self.record(|offer| {
                if !offer.joined && !offer.is_restored {
                    offer.epoch.get_or_insert_with(new_epoch);
                }
            });
            let stored = stored_states.borrow_and_update().offers.get(&self.namespace).cloned();
            let stored = stored.filter(|stored| stored.namespace_uid.as_ref() == Some(uid));
            if let Some((own, stored)) = self.own_record().zip(stored) {
                // Until the writer has seen the namespace join, the stored epoch is the last membership's.
                let is_writers_choice = self.members.election.another_writes()
                    && stored.joined
                    && stored.config_map_uid == own.config_map_uid;
                if stored.epoch == own.epoch || is_writers_choice {
                    self.record(|offer| {
                        offer.epoch.clone_from(&stored.epoch);
                        offer.is_restored = false;
                    });
                    return stored.epoch;
                }
            }
            tokio::select! {
                _ = stored_states.changed() => {}
                () = self.pause() => {}
            }
        }
    }

    async fn until_epoch_is_not(&self, epoch: &Option<Epoch>) {
        let differs = |offer: &OfferRecord| offer.epoch != *epoch;
        let has_changed = |state: &State| state.offers.get(&self.namespace).is_some_and(differs);
        let _ = self.state.subscribe().wait_for(has_changed).await;
    }

    fn own_record(&self) -> Option<OfferRecord> {
        self.state.subscribe().borrow().offers.get(&self.namespace).cloned()
    }

    fn pin(&self, state: &State) -> Option<ObjectUid> {
        state.offers.get(&self.namespace)?.namespace_uid.clone()
    }

    async fn until_pin_is_not(&self, pinned: Option<ObjectUid>) {
        let _ = self.state.subscribe().wait_for(|state| self.pin(state) != pinned).await;
    }

    fn record(&self, change: impl FnOnce(&mut OfferRecord)) {
        self.state.change(|state| {
            if let Some(offer) = state.offers.get_mut(&self.namespace) {
                change(offer);
            }
        });
    }

    fn offer_state(&self) -> Option<OfferState> {
        self.status.borrow().offers.get(&self.namespace).cloned()
    }

    fn set_offer_state(&self, offer_state: OfferState) {
        self.status.send_if_modified(|status| {
            status.offers.insert(self.namespace.clone(), offer_state.clone()) != Some(offer_state)
        });
    }

    async fn pause(&self) {
        tokio::time::sleep(self.cluster.consent_interval()).await;
    }
}

fn new_epoch() -> Epoch {
    format!("{:016x}", fastrand::u64(..)).parse().expect("hexadecimal digits are an epoch")
}
