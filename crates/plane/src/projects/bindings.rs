//! Fills in a Project's RoleBindings, each as the agent of the namespace that has it.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use borough_cluster::{
    Agent, Cluster, Consent,
    objects::{Failure, Kind, Method, Objects, Write, name_of},
};
use borough_config::{
    Namespace, ObjectUid, ProjectName, Role,
    document::{Subject, SubjectKind, roster_of},
    keys,
};
use serde_json::{Value, json};

use super::subjects::{SubjectResolver, Subjects};
use crate::{
    agents::Agents,
    config::Config,
    controller_status::{ProjectConsent, ProjectMemberStatus, SharedStatus},
    directory::DirectoryReader,
    election::Election,
    state::{ProjectRecord, State, StateStore},
};

const BINDING: Kind = ("rbac.authorization.k8s.io/v1", "RoleBinding");
const FIELD_MANAGER: &str = "borough-project";
/// The shortest pause between two rounds, however often the state changes.
const LEAST_PAUSE: Duration = Duration::from_millis(500);

pub(crate) struct BindingsController {
    pub(crate) config: Arc<Config>,
    pub(crate) cluster: Arc<dyn Cluster>,
    pub(crate) election: Arc<Election>,
    pub(crate) state: Arc<StateStore>,
    pub(crate) agents: Agents,
    pub(crate) directory: DirectoryReader,
    pub(crate) status: SharedStatus,
}

/// One namespace's bindings.
struct Bindings<'a> {
    controller: &'a BindingsController,
    objects: &'a dyn Objects,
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
    let bindings = Bindings { controller, objects: &*objects };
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
        let bindings = Bindings { controller, objects: &*objects };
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

/// Empties the bindings of namespaces that have lost their offer. They would otherwise go on
/// granting a Project's rights. The plane can still log in there, as they have not withdrawn.
pub(crate) async fn keep_clearing_former_members(controller: &BindingsController) -> ! {
    in_rounds(controller, || async {
        let State { offers, granting, .. } = controller.state.current();
        for (namespace, uid) in
            granting.iter().filter(|(namespace, _)| !offers.contains_key(*namespace))
        {
            let mut outcome = clear(controller, namespace, uid).await;
            // The answer is checked twice, because an API server that has just started can refuse
            // what it will allow a moment later.
            if outcome == Ok(true) {
                tokio::time::sleep(controller.cluster.consent_interval()).await;
                outcome = clear(controller, namespace, uid).await;
            }
            match outcome {
                Ok(true) => {
                    controller.state.change(|state| {
                        state.granting.retain(|granted, _| {
                            granted != namespace || state.offers.contains_key(granted)
                        })
                    });
                }
                Ok(false) => {}
                Err(error) => {
                    tracing::warn!(%namespace, "cannot take a Project's rights back: {error}")
                }
            }
        }
    })
    .await
}

/// Empties a namespace's bindings. Returns true once nothing is left that the plane could take
/// back.
async fn clear(
    controller: &BindingsController,
    namespace: &Namespace,
    uid: &ObjectUid,
) -> Result<bool, String> {
    let agent = controller.cluster.agent(namespace).map_err(|error| error.to_string())?;
    let consent = agent.log_in(Some(uid)).await.map_err(|error| error.to_string())?;
    let (Consent::Given(_), Some(objects)) = (consent, agent.objects()) else {
        return Ok(true);
    };
    let bindings = Bindings { controller, objects: &*objects };
    let cleared = async {
        let mut was_empty = true;
        for binding in bindings.of_member().await?.iter().flatten() {
            was_empty &= bindings.set_subjects(binding, &Subjects::new(), None).await?;
        }
        Ok(was_empty)
    };
    cleared.await.map_err(|failure: Failure| failure.message)
}

async fn in_rounds<F: Future<Output = ()>>(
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

impl Bindings<'_> {
    async fn reconcile_member(&self, namespace: &Namespace) -> Result<(), Failure> {
        let controller = self.controller;
        let [readers, owners] = self.of_member().await?;
        let ceiling = self.read(&controller.config.plane.object_name(Role::Ceiling)).await?;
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
                .objects
                .get(("v1", "ServiceAccount"), &controller.config.plane.object_name(Role::Agent))
                .await?;
        }
        let mut was_settled = true;
        for (binding, subjects) in [owners, readers].iter().zip(wanted.iter().rev()) {
            if let Some(binding) = binding {
                was_settled &= self.set_subjects(binding, subjects, account.as_ref()).await?;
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
            self.read(&binding).await?.ok_or_else(|| Failure {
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
        self.set_subjects(&roster, &owners, None).await?;
        let accounts = project
            .namespaces()
            .map(|namespace| Subject::account(namespace, &plane.object_name(Role::Stat)));
        self.set_subjects(&forward, &accounts.collect(), None).await.map(drop)
    }

    async fn clear_home(&self, name: &ProjectName) -> Result<(), Failure> {
        for role in [Role::Roster, Role::Forward] {
            if let Some(binding) =
                self.read(&self.controller.config.plane.project_object(role, name)).await?
            {
                self.set_subjects(&binding, &Subjects::new(), None).await?;
            }
        }
        Ok(())
    }

    /// Reads the member's binding of readers and its binding of owners.
    async fn of_member(&self) -> Result<[Option<Value>; 2], Failure> {
        let name = |role| self.controller.config.plane.object_name(role);
        Ok([self.read(&name(Role::Readers)).await?, self.read(&name(Role::Owners)).await?])
    }

    /// Returns `None` for a binding that is missing, or that the plane may not read. Its labels are
    /// not checked, or whoever removed them would keep their rights.
    async fn read(&self, name: &str) -> Result<Option<Value>, Failure> {
        match self.objects.get(BINDING, name).await {
            Err(failure) if failure.is_forbidden() => Ok(None),
            found => found,
        }
    }

    /// Sets a binding's subjects, and returns true if they were so already. `account` becomes the
    /// binding's owner, so that withdrawing the consent deletes the binding.
    async fn set_subjects(
        &self,
        binding: &Value,
        subjects: &Subjects,
        account: Option<&Value>,
    ) -> Result<bool, Failure> {
        let metadata = &binding["metadata"];
        let count = binding["subjects"].as_array().map_or(0, Vec::len);
        let owner = account.map(|account| json!([{"apiVersion": "v1", "kind": "ServiceAccount", "name": name_of(account), "uid": account["metadata"]["uid"]}]));
        let owner = owner.filter(|owner| *owner != metadata["ownerReferences"]);
        if subjects_of(binding) == *subjects && count == subjects.len() && owner.is_none() {
            return Ok(true);
        }
        let in_rbac = subjects.iter().map(|subject| {
            let mut written = json!(subject);
            if subject.kind != SubjectKind::ServiceAccount {
                written["apiGroup"] = json!("rbac.authorization.k8s.io");
            }
            written
        });
        let mut patch = json!({
            "apiVersion": BINDING.0,
            "kind": BINDING.1,
            "metadata": {"name": name_of(binding), "resourceVersion": metadata["resourceVersion"]},
            "subjects": Value::from_iter(in_rbac),
        });
        if let Some(owner) = owner {
            patch["metadata"]["ownerReferences"] = owner;
        }
        // A replica that is not the writer sends a dry run, so that it reports the same errors as
        // the writer.
        let is_dry_run = !self.controller.election.is_writer();
        match self
            .objects
            .write(&patch, Write { method: Method::Merge, manager: FIELD_MANAGER, is_dry_run })
            .await
        {
            Err(Failure { code: Some(409), .. }) => {}
            Err(failure) => return Err(failure),
            Ok(_) if is_dry_run => {}
            Ok(stored) => {
                tracing::info!(namespace = stored["metadata"]["namespace"].as_str(), binding = name_of(binding), subjects = %patch["subjects"], "changed a Project's binding")
            }
        }
        Ok(false)
    }
}

fn consent_of(ceiling: &Value) -> Option<ProjectConsent> {
    let annotations = &ceiling["metadata"]["annotations"];
    Some(ProjectConsent {
        project: annotations[keys::PROJECT].as_str()?.parse().ok()?,
        accepts_act_as_owner: annotations[keys::ACT_AS_OWNER] == keys::ON,
    })
}

fn subjects_of(binding: &Value) -> Subjects {
    let read = |subject: &Value| {
        serde_json::from_value(
            json!({"kind": subject["kind"], "name": subject["name"], "namespace": subject["namespace"]}),
        )
        .ok()
    };
    binding["subjects"].as_array().into_iter().flatten().filter_map(read).collect()
}
