//! Fills in a Project's RoleBindings, each as the agent of the namespace that has it.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use borough_cluster::{
    Agent, Cluster,
    objects::{Failure, Objects},
};
use borough_config::{
    Namespace, ProjectName, Role,
    document::{Subject, roster_of},
    keys,
};
use serde_json::Value;

use super::{
    editor::{BindingEditor, subjects_of},
    subjects::{SubjectResolver, Subjects},
};
use crate::{
    agents::Agents,
    config::Config,
    controller_status::{ProjectConsent, ProjectMemberStatus, SharedStatus},
    directory::DirectoryReader,
    election::Election,
    state::{ProjectRecord, StateStore},
};

/// The shortest pause between two rounds, however often the state changes.
const LEAST_PAUSE: Duration = Duration::from_millis(500);

pub(crate) struct BindingsController {
    pub(crate) config: Arc<Config>,
    pub(crate) cluster: Arc<dyn Cluster>,
    pub(crate) election: Arc<Election>,
    pub(crate) state: Arc<StateStore>,
    pub(crate) agents: Agents,
    /// The agents of members that have withdrawn while they had a Project's rights. Their tokens last some
    /// minutes more, and serve only to take those rights back.
    pub(crate) last_logins: Agents,
    pub(crate) directory: DirectoryReader,
    pub(crate) status: SharedStatus,
}

/// One namespace's bindings.
struct Bindings<'a> {
    controller: &'a BindingsController,
    editor: BindingEditor<'a>,
}

impl BindingsController {
    pub(crate) fn keep_last_login(&self, namespace: &Namespace, agent: Arc<dyn Agent>) {
        if self.state.subscribe().borrow().granting.contains_key(namespace) {
            self.last_logins.write().insert(namespace.clone(), agent);
        }
    }
}

/// Fills in one member's bindings. Its consent to a Project is polled, as membership is. A member
/// that is in no Project gets no request.
pub(crate) async fn keep_member_bindings(
    controller: &BindingsController,
    namespace: &Namespace,
    agent: &dyn Agent,
) -> ! {
    let Some(objects) = agent.objects() else {
        loop {
            std::future::pending::<()>().await
        }
    };
    in_rounds(controller, || async {
        let state = controller.state.current();
        if !state.granting.contains_key(namespace)
            && !state.projects.values().any(|project| project.has(namespace))
        {
            controller
                .status
                .send_if_modified(|status| status.projects.members.remove(namespace).is_some());
            return;
        }
        let bindings = Bindings::new(controller, &*objects);
        let problem =
            bindings.reconcile_member(namespace).await.err().map(|failure| failure.message);
        controller.status.send_if_modified(|status| {
            let member = status.projects.members.get_mut(namespace);
            member.is_some_and(|member| {
                std::mem::replace(&mut member.problem, problem.clone()) != problem
            })
        });
    })
    .await
}

/// Fills in the bindings in the plane's own namespace, which say who may patch each roster and
/// whose CLI may reach the plane.
pub(crate) async fn keep_home_bindings(controller: &BindingsController) -> ! {
    in_rounds(controller, || async {
        let agent = controller.agents.read().get(&controller.config.plane.namespace).cloned();
        let Some(objects) = agent.and_then(|agent| agent.objects()) else { return };
        let bindings = Bindings::new(controller, &*objects);
        let mut problems = BTreeMap::new();
        let own = &controller.config.plane;
        let projects = controller.state.current().projects;
        let config_maps = controller
            .directory
            .current()
            .member(&own.namespace)
            .map(|home| home.config_maps.clone())
            .unwrap_or_default();
        let rosters = config_maps.iter().filter_map(|config_map| roster_of(&config_map.name));
        let deleted =
            Vec::from_iter(rosters.filter(|(of, name)| of == own && !projects.contains_key(name)));
        for (_, name) in &deleted {
            if let Err(failure) = bindings.clear_home(name).await {
                tracing::warn!(project = %name, "cannot take a Project's rights back: {failure}");
            }
        }
        for (name, project) in &projects {
            if let Err(failure) = bindings.reconcile_home(name, project).await {
                problems.insert(name.clone(), failure.message);
            }
        }
        controller.status.send_if_modified(|status| {
            std::mem::replace(&mut status.projects.home_problems, problems.clone()) != problems
        });
    })
    .await
}

pub(super) async fn in_rounds<F: Future<Output = ()>>(
    controller: &BindingsController,
    round: impl Fn() -> F,
) -> ! {
    let mut states = controller.state.subscribe();
    let mut stored = controller.state.subscribe_to_stored();
    loop {
        round().await;
        tokio::time::sleep(LEAST_PAUSE).await;
        tokio::select! {
            _ = states.changed() => {}
            _ = stored.changed() => {}
            () = tokio::time::sleep(controller.cluster.consent_interval()) => {}
        }
    }
}

impl<'a> Bindings<'a> {
    fn new(controller: &'a BindingsController, objects: &'a dyn Objects) -> Self {
        let plane = &controller.config.plane;
        let editor = BindingEditor { plane, objects, writer: Some(&controller.election) };
        Self { controller, editor }
    }

    async fn reconcile_member(&self, namespace: &Namespace) -> Result<(), Failure> {
        let controller = self.controller;
        let [readers, owners] = self.editor.of_member().await?;
        let ceiling = self.editor.read(&controller.config.plane.object_name(Role::Ceiling)).await?;
        let consent = ceiling.as_ref().and_then(consent_of);
        let members = self.record_consent(namespace, consent.clone());
        let state = controller.state.current();
        let now = owners.as_ref().map(subjects_of).unwrap_or_default();
        let resolver = SubjectResolver { state: &state, members: &members };
        let wanted = consent
            .map(|consent| resolver.in_member(namespace, &consent, &now))
            .unwrap_or_default();

        let grants = wanted.iter().any(|subjects| !subjects.is_empty());
        let mut account = None;
        if grants {
            // The grant is stored in the state before it is made, so that no crash can make the
            // plane forget it.
            let Some(uid) =
                state.offers.get(namespace).and_then(|offer| offer.namespace_uid.clone())
            else {
                return Ok(());
            };
            controller
                .state
                .change(|state| drop(state.granting.insert(namespace.clone(), uid.clone())));
            if controller.state.subscribe_to_stored().borrow().granting.get(namespace) != Some(&uid)
            {
                return Ok(());
            }
            account = self
                .editor
                .objects
                .get(("v1", "ServiceAccount"), &controller.config.plane.object_name(Role::Agent))
                .await?;
        }
        let mut was_settled = true;
        for (binding, subjects) in [owners, readers].iter().zip(wanted.iter().rev()) {
            if let Some(binding) = binding {
                was_settled &=
                    self.editor.set_subjects(binding, subjects, account.as_ref()).await?;
            }
        }
        if was_settled && !grants {
            controller.state.change(|state| drop(state.granting.remove(namespace)));
        }
        Ok(())
    }

    /// Records this member's consent, and returns the status of all members.
    fn record_consent(
        &self,
        namespace: &Namespace,
        consent: Option<ProjectConsent>,
    ) -> BTreeMap<Namespace, ProjectMemberStatus> {
        self.controller.status.send_if_modified(|status| {
            let is_new = !status.projects.members.contains_key(namespace);
            let member = status.projects.members.entry(namespace.clone()).or_default();
            (std::mem::replace(&mut member.consent, consent.clone()) != consent) || is_new
        });
        self.controller.status.borrow().projects.members.clone()
    }

    async fn reconcile_home(
        &self,
        name: &ProjectName,
        project: &ProjectRecord,
    ) -> Result<(), Failure> {
        let plane = &self.controller.config.plane;
        let read = async |role| {
            let binding = plane.project_object(role, name);
            self.editor.read(&binding).await?.ok_or_else(|| Failure {
                code: None,
                message: format!("the plane cannot use the RoleBinding {binding}"),
            })
        };
        let roster = read(Role::Roster).await?;
        let forward = read(Role::Forward).await?;
        let state = self.controller.state.current();
        let members = self.controller.status.borrow().projects.members.clone();
        let owners = SubjectResolver { state: &state, members: &members }.owners(
            name,
            project,
            &subjects_of(&roster),
        );
        self.editor.set_subjects(&roster, &owners, None).await?;
        let accounts = project
            .namespaces()
            .map(|namespace| Subject::account(namespace, &plane.object_name(Role::Stat)));
        self.editor.set_subjects(&forward, &accounts.collect(), None).await.map(drop)
    }

    async fn clear_home(&self, name: &ProjectName) -> Result<(), Failure> {
        for role in [Role::Roster, Role::Forward] {
            if let Some(binding) =
                self.editor.read(&self.controller.config.plane.project_object(role, name)).await?
            {
                self.editor.set_subjects(&binding, &Subjects::new(), None).await?;
            }
        }
        Ok(())
    }
}

fn consent_of(ceiling: &Value) -> Option<ProjectConsent> {
    let annotations = &ceiling["metadata"]["annotations"];
    Some(ProjectConsent {
        project: annotations[keys::PROJECT].as_str()?.parse().ok()?,
        accepts_act_as_owner: annotations[keys::ACT_AS_OWNER] == keys::ON,
    })
}
