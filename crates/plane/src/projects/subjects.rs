//! Who belongs in a Project's bindings.

use std::collections::{BTreeMap, BTreeSet};

use borough_config::{Namespace, ProjectName, document::Subject};

use super::{Consent, MemberFinding};
use crate::ledger::{ProjectRecord, State};

pub(super) type Subjects = BTreeSet<Subject>;

/// The Projects in force, and what their namespaces have said.
pub(super) struct Roll<'a> {
    pub(super) state: &'a State,
    pub(super) members: &'a BTreeMap<Namespace, MemberFinding>,
}

impl Roll<'_> {
    /// The readers and the owners of a member that has the owners `now`. None unless both agree.
    pub(super) fn in_member(
        &self,
        namespace: &Namespace,
        consent: &Consent,
        now: &Subjects,
    ) -> [Subjects; 2] {
        let Some(project) =
            self.state.projects.get(&consent.project).filter(|it| it.has(namespace))
        else {
            return Default::default();
        };
        let owners = match consent.accepts_act_as_owner {
            true => self.owners(&consent.project, project, now),
            false => project.spec.owners.clone(),
        };
        [project.spec.readers.clone(), owners]
    }

    /// With the accounts of each namespace that accepts `actAsOwner`. Just after a start not all have
    /// been asked, and the accounts of those neither come nor go.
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
                    Some(finding) => finding
                        .consent
                        .as_ref()
                        .is_some_and(|it| it.project == *name && it.accepts_act_as_owner),
                    None => now.contains(account),
                }
            })
        });
        project.spec.owners.iter().cloned().chain(promoted).collect()
    }
}
