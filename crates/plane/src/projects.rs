//! Projects: which namespaces each has, and who reads and owns them.

mod bindings;
mod subjects;
#[cfg(test)]
mod tests;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use borough_cluster::model::ConfigMap;
use borough_config::{
    Namespace, PlaneRef, ProjectName, Role,
    document::{Document, Flaw, Kind, MayOffer},
};

pub(crate) use self::bindings::{
    keep_clearing_former_members, keep_home_bindings, keep_member_bindings,
};
use crate::{
    documents::{Filing, Verdict},
    ledger::{OfferRecord, ProjectRecord, State},
    membership::MAX_OFFERS,
};

const MAX_PROJECTS: usize = 20;

type Records = BTreeMap<ProjectName, ProjectRecord>;

/// What the controllers have found.
#[derive(Debug, Default)]
pub(crate) struct Findings {
    pub(crate) admitted: BTreeMap<ProjectName, Admitted>,
    /// Of the members that some Project has, once they have been asked.
    pub(crate) members: BTreeMap<Namespace, MemberFinding>,
    /// Why a Project's bindings in the plane's own namespace are not as they should be.
    pub(crate) home_troubles: BTreeMap<ProjectName, String>,
}

#[derive(Debug, Clone, Default, PartialEq)]
pub(crate) struct Admitted {
    pub(crate) namespaces: BTreeSet<Namespace>,
    /// The keys of its roster that offer nothing, and why.
    pub(crate) refused: BTreeMap<String, String>,
}

#[derive(Debug, Clone, Default, PartialEq)]
pub(crate) struct MemberFinding {
    pub(crate) consent: Option<Consent>,
    /// Why its bindings are not as they should be.
    pub(crate) trouble: Option<String>,
}

#[derive(Debug, Clone, PartialEq)]
pub(crate) struct Consent {
    pub(crate) project: ProjectName,
    pub(crate) accepts_act_as_owner: bool,
}

pub(crate) struct Admission {
    pub(crate) records: Records,
    pub(crate) verdicts: Vec<Verdict>,
    pub(crate) admitted: BTreeMap<ProjectName, Admitted>,
}

/// The Projects in force, given the documents, their rosters and the Projects until now.
pub(crate) fn admit(
    plane: &PlaneRef,
    filings: &[Filing],
    config_maps: &[Arc<ConfigMap>],
    before: &Records,
) -> Admission {
    let earlier = |filing: &Filing| {
        let (name, record) = before.get_key_value(&filing.name.parse().ok()?)?;
        (record.config_map_uid == filing.config_map.uid).then(|| (name.clone(), record.clone()))
    };
    let filings = filings.iter().filter(|filing| filing.kind == Kind::Project);
    let mut records: Records = filings.clone().filter_map(earlier).collect();
    let verdicts = filings.map(|filing| {
        let kept = earlier(filing).map(|(_, record)| record.offered);
        let outcome = filing.document.clone().and_then(|document| {
            let Document::Project(project) = document else { return Ok(()) };
            if kept.is_none() && records.len() >= MAX_PROJECTS {
                return Err(Flaw::new(&[], format!("a plane can have {MAX_PROJECTS} Projects")));
            }
            let (config_map_uid, offered) =
                (filing.config_map.uid.clone(), kept.clone().unwrap_or_default());
            records.insert(
                project.metadata.name,
                ProjectRecord { config_map_uid, spec: project.spec, offered },
            );
            Ok(())
        });
        filing.verdict(outcome, kept.is_some())
    });
    let verdicts = verdicts.collect();
    let admitted = records.iter_mut().map(|(name, record)| {
        let roster = plane.project_object(Role::Roster, name);
        let entries = config_maps.iter().filter(|it| it.name == roster).flat_map(|it| &it.entries);
        let refused =
            record.read_roster(plane, entries.filter_map(|it| it.key.as_deref()).collect());
        (name.clone(), Admitted { namespaces: record.namespaces().cloned().collect(), refused })
    });
    Admission { admitted: admitted.collect(), records, verdicts }
}

impl Admission {
    /// Adds an offer for each namespace of a Project that no Member offers.
    pub(crate) fn offer(&mut self, offers: &mut BTreeMap<Namespace, OfferRecord>, before: &State) {
        // A member stays one when a Member takes the place of its Project's offer.
        for (namespace, offer) in
            offers.iter_mut().filter(|(_, offer)| offer.namespace_uid.is_none())
        {
            let is_projects = |it: &OfferRecord| {
                before.projects.values().any(|project| project.config_map_uid == it.config_map_uid)
            };
            if let Some(earlier) =
                before.offers.get(namespace).filter(|it| it.joined && is_projects(it))
            {
                (offer.namespace_uid, offer.joined) = (earlier.namespace_uid.clone(), true);
            }
        }
        let mut wanted = Vec::from_iter(
            self.records
                .iter()
                .flat_map(|(name, record)| record.namespaces().map(move |it| (it, name, record))),
        );
        wanted.sort_by_key(|(namespace, ..)| !before.offers.contains_key(*namespace));
        for (namespace, name, record) in wanted {
            if offers.contains_key(namespace) {
                continue;
            }
            if offers.len() >= MAX_OFFERS {
                let admitted = self.admitted.entry(name.clone()).or_default();
                admitted
                    .refused
                    .insert(namespace.to_string(), format!("a plane can have {MAX_OFFERS} offers"));
                continue;
            }
            // The pin lasts for as long as anything offers the namespace.
            let (namespace_uid, joined) = before
                .offers
                .get(namespace)
                .map(|it| (it.namespace_uid.clone(), it.joined))
                .unwrap_or_default();
            offers.insert(
                namespace.clone(),
                OfferRecord {
                    config_map_uid: record.config_map_uid.clone(),
                    namespace_uid,
                    joined,
                },
            );
        }
    }
}

impl ProjectRecord {
    fn namespaces(&self) -> impl Iterator<Item = &Namespace> {
        self.spec.namespaces.union(&self.offered)
    }

    fn has(&self, namespace: &Namespace) -> bool {
        self.spec.namespaces.contains(namespace) || self.offered.contains(namespace)
    }

    /// Returns the keys that it refuses. A newcomer never takes an earlier namespace's place.
    fn read_roster(&mut self, plane: &PlaneRef, mut keys: Vec<&str>) -> BTreeMap<String, String> {
        let before = std::mem::take(&mut self.offered);
        keys.sort_by_key(|key| !before.iter().any(|it| it.as_str() == *key));
        let mut take = |key: &str| match key.parse::<Namespace>() {
            Err(_) => Some("it is no name of a namespace".to_owned()),
            Ok(namespace) if namespace == plane.namespace => {
                Some("the plane is installed there".to_owned())
            }
            Ok(namespace) if self.spec.namespaces.contains(&namespace) => None,
            Ok(namespace) => {
                MayOffer::refusal(self.spec.may_offer.as_ref(), &namespace, self.offered.len())
                    .or_else(|| {
                        self.offered.insert(namespace);
                        None
                    })
            }
        };
        keys.into_iter().filter_map(|key| Some((key.to_owned(), take(key)?))).collect()
    }
}
