//! Who belongs in a Project's bindings.

use std::collections::{BTreeMap, BTreeSet};

use borough_config::{Namespace, ProjectName, document::Subject};

use crate::{
    controller_status::{ProjectConsent, ProjectMemberStatus},
    state::{ProjectRecord, State},
};

pub(super) type Subjects = BTreeSet<Subject>;

/// Works out subjects from the Projects in force and their members' consents.
pub(super) struct SubjectResolver<'a> {
    pub(super) state: &'a State,
    pub(super) members: &'a BTreeMap<Namespace, ProjectMemberStatus>,
}

impl SubjectResolver<'_> {
    /// Returns the readers and the owners for a member whose owners are `now`. Both are empty
    /// unless the Project has the namespace and the namespace consents to that Project.
    pub(super) fn in_member(
        &self,
        namespace: &Namespace,
        consent: &ProjectConsent,
        now: &Subjects,
    ) -> [Subjects; 2] {
        let Some(project) =
            self.state.projects.get(&consent.project).filter(|project| project.has(namespace))
        else {
            return Default::default();
        };
        let owners = if consent.accepts_act_as_owner {
            self.owners(&consent.project, project, now)
        } else {
            project.spec.owners.clone()
        };
        [project.spec.readers.clone(), owners]
    }

    /// The Project's owners, and the promoted accounts of each namespace that accepts `actAsOwner`.
    /// Just after a start some consents have not been read, and those namespaces' accounts stay as
    /// they are `now`.
    pub(super) fn owners(
        &self,
        name: &ProjectName,
        project: &ProjectRecord,
        now: &Subjects,
    ) -> Subjects {
        let promoted = project.namespaces().flat_map(|namespace| {
            let is_member = self.state.offers.get(namespace).is_some_and(|offer| offer.joined);
            project.spec.promoted_in(namespace).filter(move |account| {
                match self.members.get(namespace) {
                    _ if !is_member => false,
                    Some(member) => member.consent.as_ref().is_some_and(|consent| {
                        consent.project == *name && consent.accepts_act_as_owner
                    }),
                    None => now.contains(account),
                }
            })
        });
        project.spec.owners.iter().cloned().chain(promoted).collect()
    }
}
