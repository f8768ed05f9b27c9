//! How a Project and its roster fare.

use borough_api::v1::DocumentStatus;
use borough_config::{Namespace, ProjectName};

use super::{Reporter, pending, ready};
use crate::{membership::Standing, projects::MemberFinding};

impl Reporter<'_> {
    pub(super) fn project(&self, name: &ProjectName) -> Option<DocumentStatus> {
        let (plane, findings) = (self.plane, &self.board.projects);
        let namespaces = &findings.admitted.get(name)?.namespaces;
        if let Some(trouble) = findings.home_troubles.get(name) {
            return Some(pending(
                "Degraded",
                trouble,
                "Apply all that `borough render` prints for it.",
            ));
        }
        let those = |test: &dyn Fn(&Namespace) -> bool| {
            Vec::from_iter(namespaces.iter().filter(|it| test(it)).map(Namespace::as_str))
                .join(", ")
        };
        let finding = |namespace: &Namespace| {
            findings
                .members
                .get(namespace)
                .filter(|it| it.consent.as_ref().is_some_and(|it| it.project == *name))
        };
        let replaced = those(&|it| self.board.standings.get(it) == Some(&Standing::Replaced));
        let (absent, broken) = (
            those(&|it| finding(it).is_none()),
            those(&|it| finding(it).is_some_and(|it| it.trouble.is_some())),
        );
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
                format!("its readers and owners have their rights in {}", those(&|_| true)),
            )
        })
    }

    /// Nothing is said of one that offers only what it may.
    pub(super) fn roster(&self, project: &ProjectName) -> Option<DocumentStatus> {
        let refused = &self
            .board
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
    pub(crate) fn project_trouble(&self) -> Option<String> {
        let MemberFinding { trouble, .. } = self.board.projects.members.get(self.reader)?;
        trouble.as_ref().map(|trouble| format!("cannot fill in a Project's bindings: {trouble}"))
    }
}
