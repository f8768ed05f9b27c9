//! The status of a Project and of its roster.

use borough_api::v1::DocumentStatus;
use borough_config::{Namespace, ProjectName};

use super::{Reporter, pending, ready};
use crate::controller_status::{OfferState, ProjectMemberStatus};

impl Reporter<'_> {
    pub(super) fn project(&self, name: &ProjectName) -> Option<DocumentStatus> {
        let plane = self.plane;
        let projects = &self.controllers.projects;
        let namespaces = &projects.admitted.get(name)?.namespaces;
        if let Some(problem) = projects.home_problems.get(name) {
            return Some(pending(
                "Degraded",
                problem,
                "Apply all that `borough render` prints for it.",
            ));
        }
        let names_where = |test: &dyn Fn(&Namespace) -> bool| {
            Vec::from_iter(
                namespaces.iter().filter(|namespace| test(namespace)).map(Namespace::as_str),
            )
            .join(", ")
        };
        let member = |namespace: &Namespace| {
            projects.members.get(namespace).filter(|member| {
                member.consent.as_ref().is_some_and(|consent| consent.project == *name)
            })
        };
        let replaced = names_where(&|namespace| {
            self.controllers.offers.get(namespace) == Some(&OfferState::Replaced)
        });
        let absent = names_where(&|namespace| member(namespace).is_none());
        let broken = names_where(&|namespace| {
            member(namespace).is_some_and(|member| member.problem.is_some())
        });
        Some(if !replaced.is_empty() {
            pending(
                "Replaced",
                format!(
                    "these are not the namespaces that were offered under their names: {replaced}"
                ),
                "If the owner is still yours to trust, take the namespace out of the Project, and then put it back.",
            )
        } else if !broken.is_empty() {
            pending(
                "Degraded",
                format!("the plane cannot fill in its bindings in {broken}"),
                "An admin there sees why with `borough check`.",
            )
        } else if !absent.is_empty() {
            pending(
                "Offered",
                format!("these have not consented to it: {absent}"),
                format!(
                    "The admin of each consents with: {}",
                    plane.project_enroll_command("NAMESPACE", name)
                ),
            )
        } else if namespaces.is_empty() {
            ready("Granting", "it has no namespace yet".to_owned())
        } else {
            ready(
                "Granting",
                format!("its readers and owners have their rights in {}", names_where(&|_| true)),
            )
        })
    }

    /// Returns `None` for a roster that has no refused key.
    pub(super) fn roster(&self, project: &ProjectName) -> Option<DocumentStatus> {
        let refused = &self
            .controllers
            .projects
            .admitted
            .get(project)
            .filter(|_| *self.reader == self.plane.namespace)?
            .refused;
        let (key, why) = refused.first_key_value()?;
        let more = if refused.len() > 1 {
            format!(". Nor are {} more", refused.len() - 1)
        } else {
            String::new()
        };
        Some(pending(
            "NotOffered",
            format!("{key} is not offered for Project {project}: {why}{more}"),
            "Take it off the roster, or widen the Project's mayOffer.",
        ))
    }

    /// Why the reader's own bindings are not as its Project says.
    pub(crate) fn project_problem(&self) -> Option<String> {
        let ProjectMemberStatus { problem, .. } =
            self.controllers.projects.members.get(self.reader)?;
        problem.as_ref().map(|problem| format!("cannot fill in a Project's bindings: {problem}"))
    }
}
