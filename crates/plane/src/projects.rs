//! Projects: which namespaces each has, and who reads and owns them.

mod bindings;
mod editor;
mod subjects;
mod take_back;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

use borough_config::{
    Namespace, PlaneRef, ProjectName, Role,
    document::{Document, Flaw, Kind, MayOffer},
};

pub use self::take_back::ProjectGrants;
pub(crate) use self::{
    bindings::{BindingsController, keep_home_bindings, keep_member_bindings},
    take_back::{keep_clearing_former_members, take_back_on_removal},
};
use crate::{
    controller_status::ProjectNamespaces,
    documents::{AdmissionResult, Documents, Records, Rules, Source},
    limits::MAX_OFFERS,
    state::{OfferRecord, ProjectRecord, State},
};

const MAX_PROJECTS: usize = 20;

pub(crate) struct Admission {
    pub(crate) records: Records<ProjectRecord>,
    pub(crate) results: Vec<AdmissionResult>,
    pub(crate) admitted: BTreeMap<ProjectName, ProjectNamespaces>,
}

struct ProjectRules;

impl Rules for ProjectRules {
    const KIND: Kind = Kind::Project;
    type Record = ProjectRecord;

    fn accept(
        &mut self,
        source: &Source,
        last_valid: Option<&ProjectRecord>,
        records: &Records<ProjectRecord>,
    ) -> Result<ProjectRecord, Flaw> {
        let Document::Project(project) = source.parse()? else { return Err(source.wrong_kind()) };
        if last_valid.is_none() && records.len() >= MAX_PROJECTS {
            return Err(Flaw::new(&[], format!("a plane can have {MAX_PROJECTS} Projects")));
        }
        Ok(ProjectRecord {
            config_map_uid: source.config_map.uid.clone(),
            spec: project.spec.clone(),
            offered: last_valid.map(|record| record.offered.clone()).unwrap_or_default(),
        })
    }
}

/// Admits the Projects, and reads the roster of each that is in force.
pub(crate) fn admit(documents: &Documents, before: &Records<ProjectRecord>) -> Admission {
    let admission = documents.admit(ProjectRules, before);
    let results = admission.results();
    let mut records = admission.records;
    let mut admitted = BTreeMap::new();
    for (name, record) in &mut records {
        let roster_name = documents.plane.project_object(Role::Roster, name);
        let roster =
            documents.config_maps.iter().filter(|config_map| config_map.name == roster_name);
        let entries = roster.flat_map(|config_map| &config_map.entries);
        let keys = entries.filter_map(|entry| entry.key.as_deref()).collect();
        let refused = record.read_roster(documents.plane, keys);
        let namespaces = record.namespaces().cloned().collect();
        admitted.insert(name.clone(), ProjectNamespaces { namespaces, refused });
    }
    Admission { records, results, admitted }
}

impl Admission {
    /// Adds an offer for each namespace of a Project that no Member offers.
    pub(crate) fn offer(&mut self, offers: &mut BTreeMap<Namespace, OfferRecord>, before: &State) {
        // When a Member replaces a Project's offer, the namespace keeps its pin and stays a member.
        for (namespace, offer) in
            offers.iter_mut().filter(|(_, offer)| offer.namespace_uid.is_none())
        {
            let is_projects = |earlier: &OfferRecord| {
                before
                    .projects
                    .values()
                    .any(|project| project.config_map_uid == earlier.config_map_uid)
            };
            if let Some(earlier) = before
                .offers
                .get(namespace)
                .filter(|earlier| earlier.joined && is_projects(earlier))
            {
                let config_map_uid = offer.config_map_uid.clone();
                *offer = OfferRecord { config_map_uid, ..earlier.clone() };
            }
        }
        let mut wanted = Vec::from_iter(self.records.iter().flat_map(|(name, record)| {
            record.namespaces().map(move |namespace| (namespace, name, record))
        }));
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
            let earlier = before.offers.get(namespace).cloned().unwrap_or_default();
            let config_map_uid = record.config_map_uid.clone();
            offers.insert(namespace.clone(), OfferRecord { config_map_uid, ..earlier });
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

    /// Takes the roster's namespaces that are within the Project's limits, and returns the other
    /// keys with the reasons. A namespace that was offered before keeps its place ahead of new
    /// ones.
    fn read_roster(&mut self, plane: &PlaneRef, mut keys: Vec<&str>) -> BTreeMap<String, String> {
        let before = std::mem::take(&mut self.offered);
        keys.sort_by_key(|key| !before.iter().any(|offered| offered.as_str() == *key));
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
