//! Offers, and the consent that makes members of them.

mod member;
mod offer;
#[cfg(test)]
mod tests;

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use borough_cluster::model::ConfigMap;
use borough_config::{
    Namespace,
    document::{Document, Flaw, Kind},
};

pub(crate) use self::member::Home;
use self::offer::Offer;
use crate::{
    Plane,
    documents::{Filing, Verdict},
    ledger::OfferRecord,
    projects,
    tasks::Tasks,
};

pub(crate) const MAX_OFFERS: usize = 100;
/// How long a restart waits for a member that does not answer.
const STARTUP_PATIENCE: Duration = Duration::from_secs(10);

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

    pub(crate) async fn apply(&mut self, filings: &[Filing], config_maps: &[Arc<ConfigMap>]) {
        let plane = &self.plane;
        let before = plane.ledger.subscribe().borrow().clone();
        let (mut records, verdicts) = admit(filings, &before.offers);
        let mut projects =
            projects::admit(&plane.config.plane, filings, config_maps, &before.projects);
        projects.offer(&mut records, &before);
        let wanted: BTreeMap<_, _> =
            records.keys().map(|namespace| (namespace.clone(), ())).collect();
        plane.ledger.change(|state| (state.offers, state.projects) = (records, projects.records));
        self.tasks
            .match_to(wanted.clone(), |namespace, ()| {
                Offer { plane: plane.clone(), namespace }.pursue()
            })
            .await;
        plane.board.send_modify(|board| {
            board.standings.retain(|namespace, _| wanted.contains_key(namespace));
            board.verdicts.insert(Kind::Member, verdicts);
            board.verdicts.insert(Kind::Project, projects.verdicts);
            board.projects.admitted = projects.admitted;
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
            let joined = kept
                .as_ref()
                .is_some_and(|kept| kept.joined && kept.namespace_uid == namespace_uid);
            records.insert(
                member.metadata.name,
                OfferRecord { config_map_uid, namespace_uid, joined },
            );
            Ok(())
        });
        filing.verdict(outcome, kept.is_some())
    });
    let verdicts = verdicts.collect();
    (records, verdicts)
}

/// Returns once each namespace that has been a member, by the ledger or a restored offer, is listed
/// whole or is known to be none.
pub(crate) async fn await_known_members(plane: &Plane) {
    let (mut directories, mut states) = (plane.directory.subscribe(), plane.ledger.subscribe());
    let mut boards = plane.board.subscribe();
    let settled = async {
        loop {
            let directory = directories.borrow_and_update().clone();
            let standings = boards.borrow_and_update().standings.clone();
            let is_settled = |(namespace, offer): (&Namespace, &OfferRecord)| {
                let may_be_member = matches!(
                    standings.get(namespace),
                    None | Some(Standing::Unknown(_) | Standing::Member)
                );
                offer.namespace_uid.is_none()
                    || !may_be_member
                    || directory.member(namespace).is_some_and(|it| it.is_whole)
            };
            if states.borrow_and_update().offers.iter().all(is_settled) {
                return;
            }
            tokio::select! {
                _ = states.changed() => {}
                _ = boards.changed() => {}
                _ = directories.changed() => {}
            }
        }
    };
    if tokio::time::timeout(STARTUP_PATIENCE, settled).await.is_err() {
        tracing::warn!("starting, though not every member has answered; see `borough members`");
    }
}
