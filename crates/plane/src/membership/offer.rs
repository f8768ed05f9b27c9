//! One offer: waits for consent, and keeps the namespace a member for as long as that lasts.

use std::sync::Arc;

use borough_cluster::{Agent, ClusterError, Consent};
use borough_config::{Namespace, ObjectUid};
use tokio::sync::Notify;

use super::{
    Standing,
    member::{Membership, Work},
};
use crate::{
    Plane,
    ledger::{OfferRecord, State},
};

pub(super) struct Offer {
    pub(super) plane: Arc<Plane>,
    pub(super) namespace: Namespace,
}

impl Offer {
    pub(super) async fn pursue(self) {
        loop {
            // With a new agent each time, which sends nothing to the namespace until it consents.
            if let Err(error) = self.join_once().await {
                self.set(Standing::Unknown(error.to_string()));
                self.pause().await;
            }
        }
    }

    async fn join_once(&self) -> Result<(), ClusterError> {
        let agent = self.plane.cluster.agent(&self.namespace)?;
        let record = self.plane.ledger.subscribe().borrow().offers.get(&self.namespace).cloned();
        let known = record.filter(|record| record.joined).and_then(|record| record.namespace_uid);
        let membership = Membership::new(&self.plane, &self.namespace);
        let uid = match known {
            Some(uid) => {
                membership.resume();
                uid
            }
            None => self.await_consent(&*agent).await?,
        };
        let standing = tokio::select! {
            biased;
            () = self.until_pin_is_not(Some(uid.clone())) => Standing::Unknown("its offer has changed".into()),
            standing = self.serve(agent, &uid, &membership) => standing,
        };
        self.record(|offer| offer.joined = false);
        self.set(standing);
        Ok(())
    }

    /// Pins the offer to the namespace that consents.
    async fn await_consent(&self, agent: &dyn Agent) -> Result<ObjectUid, ClusterError> {
        loop {
            let pinned = self.pin(&self.plane.ledger.subscribe().borrow());
            match agent.log_in(pinned.as_ref()).await? {
                Consent::Given(uid) => {
                    self.record(|offer| {
                        offer.namespace_uid = offer.namespace_uid.take().or(Some(uid.clone()))
                    });
                    self.set(Standing::Unknown(
                        "it consents, and joins once the plane has stored its UID".into(),
                    ));
                    return Ok(uid);
                }
                Consent::Withheld(_) if self.standing() == Some(Standing::Left) => {}
                Consent::Withheld(cause) => self.set(Standing::Waiting(cause)),
                Consent::OfAnother => {
                    self.set(Standing::Replaced);
                    self.until_pin_is_not(pinned).await;
                    continue;
                }
            }
            self.pause().await;
        }
    }

    /// Until the namespace withdraws. While Kubernetes cannot be asked, it stays a member.
    async fn serve(
        &self,
        agent: Arc<dyn Agent>,
        uid: &ObjectUid,
        membership: &Membership<'_>,
    ) -> Standing {
        self.plane.ledger.until_stored(|state| self.pin(state).as_ref() == Some(uid)).await;
        let (work, logged_in) = (Work::new(&self.namespace, agent.clone()), Notify::new());
        let poll = async {
            let mut refused_before = false;
            loop {
                let consent = agent.log_in(Some(uid)).await;
                work.note_login(consent.as_ref().err());
                // An API server that has just started can refuse what it will allow a moment later.
                match consent {
                    Ok(Consent::OfAnother) => return Standing::Replaced,
                    Ok(Consent::Withheld(_)) if refused_before => return Standing::Left,
                    Ok(Consent::Withheld(_)) => refused_before = true,
                    Ok(Consent::Given(_)) => {
                        refused_before = false;
                        self.record(|offer| {
                            offer.joined = offer.namespace_uid.as_ref() == Some(uid)
                        });
                        logged_in.notify_one();
                    }
                    Err(_) => {}
                }
                self.pause().await;
            }
        };
        let work = async {
            logged_in.notified().await;
            work.run(membership).await
        };
        self.set(Standing::Member);
        tokio::select! {
            never = work => never,
            standing = poll => standing,
        }
    }

    fn pin(&self, state: &State) -> Option<ObjectUid> {
        state.offers.get(&self.namespace)?.namespace_uid.clone()
    }

    async fn until_pin_is_not(&self, pinned: Option<ObjectUid>) {
        let _ = self.plane.ledger.subscribe().wait_for(|state| self.pin(state) != pinned).await;
    }

    fn record(&self, change: impl FnOnce(&mut OfferRecord)) {
        self.plane.ledger.change(|state| state.offers.get_mut(&self.namespace).map_or((), change));
    }

    fn standing(&self) -> Option<Standing> {
        self.plane.board.borrow().standings.get(&self.namespace).cloned()
    }

    fn set(&self, standing: Standing) {
        self.plane.board.send_if_modified(|board| {
            board.standings.insert(self.namespace.clone(), standing.clone()) != Some(standing)
        });
    }

    async fn pause(&self) {
        tokio::time::sleep(self.plane.cluster.consent_interval()).await;
    }
}
