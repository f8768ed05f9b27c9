//! Offers, and the consent that makes members of them.

mod member;
#[cfg(test)]
mod tests;

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use borough_cluster::{Agent, ClusterError, Consent};
use borough_config::{
    Namespace, ObjectUid,
    document::{Document, Flaw, Kind},
};

pub(crate) use self::member::Home;
use self::member::Work;
use crate::{
    Plane,
    documents::{Filing, Verdict},
    ledger::{OfferRecord, State},
    tasks::Tasks,
};

const MAX_OFFERS: usize = 100;
/// How long a restart waits for a member that does not answer.
const STARTUP_PATIENCE: Duration = Duration::from_secs(15);

type Records = BTreeMap<Namespace, OfferRecord>;

/// Keeps a task for each offer.
pub(crate) struct Offers {
    plane: Arc<Plane>,
    tasks: Tasks<Namespace, ()>,
}

/// Where one offer stands.
#[derive(Debug, Clone, PartialEq)]
pub(crate) enum Standing {
    /// Kubernetes has not said, or its answer could not be stored.
    Unknown(String),
    Waiting(&'static str),
    Member,
    /// It was a member, since the plane last started.
    Left,
    Replaced,
}

impl Offers {
    pub(crate) fn new(plane: &Arc<Plane>) -> Self {
        Self { plane: plane.clone(), tasks: Tasks::new() }
    }

    pub(crate) async fn apply(&mut self, filings: &[Filing]) {
        let plane = &self.plane;
        let (records, verdicts) = admit(filings, &plane.ledger.subscribe().borrow().offers);
        let wanted: BTreeMap<_, _> =
            records.keys().map(|namespace| (namespace.clone(), ())).collect();
        plane.ledger.change(|state| state.offers = records);
        self.tasks
            .match_to(wanted.clone(), |namespace, ()| {
                Offer { plane: plane.clone(), namespace }.pursue()
            })
            .await;
        plane.board.send_modify(|board| {
            board.standings.retain(|namespace, _| wanted.contains_key(namespace));
            board.verdicts.insert(Kind::Member, verdicts);
        });
    }
}

/// The offers in force, given the documents and the offers until now.
fn admit(filings: &[Filing], before: &Records) -> (Records, Vec<Verdict>) {
    let earlier = |filing: &Filing| {
        let (name, record) = before.get_key_value(&filing.name.parse().ok()?)?;
        (record.config_map_uid == filing.config_map.uid).then(|| (name.clone(), record.clone()))
    };
    let filings = filings.iter().filter(|filing| filing.kind == Kind::Member);
    let mut records: Records = filings.clone().filter_map(earlier).collect();
    let verdicts = filings.map(|filing| {
        let kept = earlier(filing).map(|(_, record)| record);
        let outcome = filing.document.clone().and_then(|document| {
            let Document::Member(member) = document else { return Ok(()) };
            if kept.is_none() && records.len() >= MAX_OFFERS {
                return Err(Flaw::new(&[], format!("a plane can have {MAX_OFFERS} offers")));
            }
            let namespace_uid =
                member.spec.uid.or(kept.clone().and_then(|kept| kept.namespace_uid));
            let config_map_uid = filing.config_map.uid.clone();
            records.insert(member.metadata.name, OfferRecord { config_map_uid, namespace_uid });
            Ok(())
        });
        filing.verdict(outcome, kept.is_some())
    });
    let verdicts = verdicts.collect();
    (records, verdicts)
}

/// Returns once each namespace that has ever consented is listed whole, or known to have left.
pub(crate) async fn await_known_members(plane: &Plane) {
    let (mut board, mut directory, ledger) =
        (plane.board.subscribe(), plane.directory.subscribe(), plane.ledger.subscribe());
    let settled = async {
        loop {
            let (standings, listed) = (
                board.borrow_and_update().standings.clone(),
                directory.borrow_and_update().clone(),
            );
            let is_settled =
                |(namespace, offer): (&Namespace, &OfferRecord)| match standings.get(namespace) {
                    None | Some(Standing::Unknown(_) | Standing::Member) => {
                        offer.namespace_uid.is_none()
                            || listed.member(namespace).is_some_and(|it| it.is_whole)
                    }
                    Some(_) => true,
                };
            if ledger.borrow().offers.iter().all(is_settled) {
                return;
            }
            tokio::select! {
                _ = board.changed() => {}
                _ = directory.changed() => {}
            }
        }
    };
    if tokio::time::timeout(STARTUP_PATIENCE, settled).await.is_err() {
        tracing::warn!("starting, though not every member has answered; see `borough members`");
    }
}

struct Offer {
    plane: Arc<Plane>,
    namespace: Namespace,
}

impl Offer {
    async fn pursue(self) {
        loop {
            // Nothing is remembered of a consent, so one that is gone leads to no more requests.
            let outcome = match self.plane.cluster.agent(&self.namespace) {
                Ok(agent) => self.await_consent_and_serve(agent).await,
                Err(error) => Err(error),
            };
            if let Err(error) = outcome {
                self.set(Standing::Unknown(error.to_string()));
                self.pause().await;
            }
        }
    }

    async fn await_consent_and_serve(&self, agent: Arc<dyn Agent>) -> Result<(), ClusterError> {
        let (pinned, uid) = loop {
            let pinned = self.pin(&self.plane.ledger.subscribe().borrow());
            match agent.log_in(pinned.as_ref()).await? {
                Consent::Given(uid) => break (pinned, uid),
                Consent::Withheld(_) if matches!(self.standing(), Some(Standing::Left)) => {}
                Consent::Withheld(cause) => self.set(Standing::Waiting(cause)),
                Consent::OfAnother => {
                    self.set(Standing::Replaced);
                    self.until_pin_is_not(pinned).await;
                    continue;
                }
            }
            self.pause().await;
        };
        if pinned.is_none() {
            self.plane.ledger.change(|state| {
                if let Some(offer) = state.offers.get_mut(&self.namespace) {
                    offer.namespace_uid.get_or_insert_with(|| uid.clone());
                }
            });
        }
        tokio::select! {
            biased;
            () = self.until_pin_is_not(Some(uid.clone())) => self.set(Standing::Unknown("its offer has changed".into())),
            standing = self.serve(agent, &uid) => self.set(standing),
        }
        Ok(())
    }

    /// Until the namespace withdraws. While Kubernetes cannot be asked, it stays a member.
    async fn serve(&self, agent: Arc<dyn Agent>, uid: &ObjectUid) -> Standing {
        self.set(Standing::Unknown(
            "it consents, and joins once the plane has stored its UID".into(),
        ));
        self.plane.ledger.until_stored(|state| self.pin(state).as_ref() == Some(uid)).await;
        let work = Work::new(&self.namespace, agent.clone());
        let poll = async {
            let mut refused_before = false;
            loop {
                self.pause().await;
                let consent = agent.log_in(Some(uid)).await;
                work.note_login(consent.as_ref().err());
                // An API server that has just started can refuse what it will allow a moment later.
                match consent {
                    Ok(Consent::OfAnother) => return Standing::Replaced,
                    Ok(Consent::Withheld(_)) if refused_before => return Standing::Left,
                    Ok(Consent::Withheld(_)) => refused_before = true,
                    Ok(Consent::Given(_)) => refused_before = false,
                    Err(_) => {}
                }
            }
        };
        self.set(Standing::Member);
        tokio::select! {
            never = work.run(&self.plane) => never,
            standing = poll => standing,
        }
    }

    fn pin(&self, state: &State) -> Option<ObjectUid> {
        state.offers.get(&self.namespace)?.namespace_uid.clone()
    }

    async fn until_pin_is_not(&self, pinned: Option<ObjectUid>) {
        let _ = self.plane.ledger.subscribe().wait_for(|state| self.pin(state) != pinned).await;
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
