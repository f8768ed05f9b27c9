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

/// An API server that has just started refuses what it will allow once it has read the Roles.
#[derive(Default)]
struct Patience {
    refusals: u32,
    was_away: bool,
}

impl Patience {
    /// `None` is a question that got no answer.
    fn ends_with(&mut self, answer: Option<&Consent>) -> bool {
        match answer {
            None => self.was_away = true,
            Some(Consent::Withheld(_)) => self.refusals += 1,
            Some(_) => *self = Self::default(),
        }
        self.refusals >= if self.was_away { 6 } else { 2 }
    }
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
            let mut patience = Patience::default();
            loop {
                let consent = agent.log_in(Some(uid)).await;
                work.note_login(consent.as_ref().err());
                if patience.ends_with(consent.as_ref().ok()) {
                    return Standing::Left;
                }
                match consent {
                    Ok(Consent::OfAnother) => return Standing::Replaced,
                    Ok(Consent::Given(_)) => {
                        self.record(|offer| {
                            offer.joined = offer.namespace_uid.as_ref() == Some(uid)
                        });
                        logged_in.notify_one();
                    }
                    Ok(Consent::Withheld(_)) | Err(_) => {}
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_withdrawal_is_believed_at_the_second_refusal_or_after_an_outage_at_the_sixth() {
        let ends_at = |answers: &str| {
            let (mut patience, given) = (Patience::default(), Consent::Given("u".parse().unwrap()));
            answers.chars().position(|answer| match answer {
                '+' => patience.ends_with(Some(&given)),
                '-' => patience.ends_with(Some(&Consent::Withheld("no"))),
                _ => patience.ends_with(None),
            })
        };
        let answers = ["+-+--", "??-----+", "?-----+--", "?-?-?-?-?-?-"];
        assert_eq!(answers.map(ends_at), [Some(4), None, Some(8), Some(11)]);
    }
}
