//! Fills in a Project's RoleBindings, each as the agent of the namespace that has it.

use std::{collections::BTreeMap, time::Duration};

use borough_cluster::{
    Agent,
    objects::{Failure, Kind, Method, Objects, Write, name_of},
};
use borough_config::{
    Namespace, ObjectUid, ProjectName, Role,
    document::{Subject, SubjectKind, roster_of},
    keys,
};
use serde_json::{Value, json};

use super::{
    Consent, MemberFinding,
    subjects::{Roll, Subjects},
};
use crate::{
    Plane,
    ledger::{ProjectRecord, State},
};

const BINDING: Kind = ("rbac.authorization.k8s.io/v1", "RoleBinding");
const FIELD_MANAGER: &str = "borough-project";
/// The most that a change of documents or findings can speed a round up to.
const LEAST_PAUSE: Duration = Duration::from_millis(500);

/// One namespace's bindings.
struct Bindings<'a> {
    plane: &'a Plane,
    objects: &'a dyn Objects,
}

/// Consent is polled, as the membership is. A member that no Project has gets no request.
pub(crate) async fn keep_member_bindings(
    plane: &Plane,
    namespace: &Namespace,
    agent: &dyn Agent,
) -> ! {
    let Some(objects) = agent.objects() else {
        loop {
            std::future::pending::<()>().await
        }
    };
    let bindings = Bindings { plane, objects: &*objects };
    in_rounds(plane, || async {
        let state = state_of(plane);
        if !state.granting.contains_key(namespace)
            && !state.projects.values().any(|it| it.has(namespace))
        {
            plane
                .board
                .send_if_modified(|board| board.projects.members.remove(namespace).is_some());
            return;
        }
        let trouble = bindings.settle_member(namespace).await.err().map(|it| it.message);
        plane.board.send_if_modified(|board| {
            let finding = board.projects.members.get_mut(namespace);
            finding.is_some_and(|it| std::mem::replace(&mut it.trouble, trouble.clone()) != trouble)
        });
    })
    .await
}

/// Who may patch each roster, and whose CLI may reach the plane.
pub(crate) async fn keep_home_bindings(plane: &Plane) -> ! {
    in_rounds(plane, || async {
        let agent = plane.agents.read().get(&plane.config.plane.namespace).cloned();
        let Some(objects) = agent.and_then(|agent| agent.objects()) else { return };
        let (bindings, mut troubles) = (Bindings { plane, objects: &*objects }, BTreeMap::new());
        let (own, projects) = (&plane.config.plane, state_of(plane).projects);
        let config_maps = plane
            .directory()
            .member(&own.namespace)
            .map(|it| it.config_maps.clone())
            .unwrap_or_default();
        let rosters = config_maps.iter().filter_map(|it| roster_of(&it.name));
        let deleted =
            Vec::from_iter(rosters.filter(|(of, name)| of == own && !projects.contains_key(name)));
        for (_, name) in &deleted {
            if let Err(failure) = bindings.clear_home(name).await {
                tracing::warn!(project = %name, "cannot take a Project's rights back: {failure}");
            }
        }
        for (name, project) in &projects {
            if let Err(failure) = bindings.settle_home(name, project).await {
                troubles.insert(name.clone(), failure.message);
            }
        }
        plane.board.send_if_modified(|board| {
            std::mem::replace(&mut board.projects.home_troubles, troubles.clone()) != troubles
        });
    })
    .await
}

/// A namespace that loses its offer still lets the plane log in, and would go on granting.
pub(crate) async fn keep_clearing_former_members(plane: &Plane) -> ! {
    in_rounds(plane, || async {
        let State { offers, granting, .. } = state_of(plane);
        for (namespace, uid) in
            granting.iter().filter(|(namespace, _)| !offers.contains_key(*namespace))
        {
            let mut outcome = clear(plane, namespace, uid).await;
            // An API server that has just started can refuse what it will allow a moment later.
            if outcome == Ok(true) {
                tokio::time::sleep(plane.cluster.consent_interval()).await;
                outcome = clear(plane, namespace, uid).await;
            }
            match outcome {
                Ok(true) => plane.ledger.change(|state| {
                    state.granting.retain(|it, _| it != namespace || state.offers.contains_key(it))
                }),
                Ok(false) => {}
                Err(error) => {
                    tracing::warn!(%namespace, "cannot take a Project's rights back: {error}")
                }
            }
        }
    })
    .await
}

/// True once nothing is left that the plane could take back.
async fn clear(plane: &Plane, namespace: &Namespace, uid: &ObjectUid) -> Result<bool, String> {
    let agent = plane.cluster.agent(namespace).map_err(|error| error.to_string())?;
    let consent = agent.log_in(Some(uid)).await.map_err(|error| error.to_string())?;
    let (borough_cluster::Consent::Given(_), Some(objects)) = (consent, agent.objects()) else {
        return Ok(true);
    };
    let bindings = Bindings { plane, objects: &*objects };
    let cleared = async {
        let mut was_empty = true;
        for binding in bindings.of_member().await?.iter().flatten() {
            was_empty &= bindings.fill(binding, &Subjects::new(), None).await?;
        }
        Ok(was_empty)
    };
    cleared.await.map_err(|failure: Failure| failure.message)
}

async fn in_rounds<F: Future<Output = ()>>(plane: &Plane, round: impl Fn() -> F) -> ! {
    let (mut states, mut stored) = (plane.ledger.subscribe(), plane.ledger.subscribe_to_stored());
    loop {
        round().await;
        tokio::time::sleep(LEAST_PAUSE).await;
        tokio::select! {
            _ = states.changed() => {}
            _ = stored.changed() => {}
            () = tokio::time::sleep(plane.cluster.consent_interval()) => {}
        }
    }
}

fn state_of(plane: &Plane) -> State {
    plane.ledger.subscribe().borrow().clone()
}

impl Bindings<'_> {
    async fn settle_member(&self, namespace: &Namespace) -> Result<(), Failure> {
        let (plane, [readers, owners]) = (self.plane, self.of_member().await?);
        let ceiling = self.read(&plane.config.plane.object_name(Role::Ceiling)).await?;
        let consent = ceiling.as_ref().and_then(consent_of);
        let members = self.note(namespace, consent.clone());
        let (state, now) = (state_of(plane), owners.as_ref().map(subjects_of).unwrap_or_default());
        let roll = Roll { state: &state, members: &members };
        let wanted = consent.map(|it| roll.in_member(namespace, &it, &now)).unwrap_or_default();

        let grants = wanted.iter().any(|subjects| !subjects.is_empty());
        let mut account = None;
        if grants {
            // Stored first, so that no crash can make the plane forget what it has granted.
            let Some(uid) = state.offers.get(namespace).and_then(|it| it.namespace_uid.clone())
            else {
                return Ok(());
            };
            plane
                .ledger
                .change(|state| drop(state.granting.insert(namespace.clone(), uid.clone())));
            if plane.ledger.subscribe_to_stored().borrow().granting.get(namespace) != Some(&uid) {
                return Ok(());
            }
            account = self
                .objects
                .get(("v1", "ServiceAccount"), &plane.config.plane.object_name(Role::Agent))
                .await?;
        }
        let mut was_settled = true;
        for (binding, subjects) in [owners, readers].iter().zip(wanted.iter().rev()) {
            if let Some(binding) = binding {
                was_settled &= self.fill(binding, subjects, account.as_ref()).await?;
            }
        }
        if was_settled && !grants {
            plane.ledger.change(|state| drop(state.granting.remove(namespace)));
        }
        Ok(())
    }

    /// Returns what all members have said.
    fn note(
        &self,
        namespace: &Namespace,
        consent: Option<Consent>,
    ) -> BTreeMap<Namespace, MemberFinding> {
        self.plane.board.send_if_modified(|board| {
            let is_new = !board.projects.members.contains_key(namespace);
            let finding = board.projects.members.entry(namespace.clone()).or_default();
            (std::mem::replace(&mut finding.consent, consent.clone()) != consent) || is_new
        });
        self.plane.board.borrow().projects.members.clone()
    }

    async fn settle_home(
        &self,
        name: &ProjectName,
        project: &ProjectRecord,
    ) -> Result<(), Failure> {
        let plane = &self.plane.config.plane;
        let read = async |role| {
            let binding = plane.project_object(role, name);
            self.read(&binding).await?.ok_or_else(|| Failure {
                code: None,
                message: format!("the plane cannot use the RoleBinding {binding}"),
            })
        };
        let (roster, forward) = (read(Role::Roster).await?, read(Role::Forward).await?);
        let (state, members) =
            (state_of(self.plane), self.plane.board.borrow().projects.members.clone());
        let owners =
            Roll { state: &state, members: &members }.owners(name, project, &subjects_of(&roster));
        self.fill(&roster, &owners, None).await?;
        let accounts =
            project.namespaces().map(|it| Subject::account(it, &plane.object_name(Role::Stat)));
        self.fill(&forward, &accounts.collect(), None).await.map(drop)
    }

    async fn clear_home(&self, name: &ProjectName) -> Result<(), Failure> {
        for role in [Role::Roster, Role::Forward] {
            if let Some(binding) =
                self.read(&self.plane.config.plane.project_object(role, name)).await?
            {
                self.fill(&binding, &Subjects::new(), None).await?;
            }
        }
        Ok(())
    }

    /// Those of readers and of owners.
    async fn of_member(&self) -> Result<[Option<Value>; 2], Failure> {
        let name = |role| self.plane.config.plane.object_name(role);
        Ok([self.read(&name(Role::Readers)).await?, self.read(&name(Role::Owners)).await?])
    }

    /// `None` for one that is missing, or is not the plane's to read. Its labels have no say: whoever
    /// removed them would keep their rights.
    async fn read(&self, name: &str) -> Result<Option<Value>, Failure> {
        match self.objects.get(BINDING, name).await {
            Err(failure) if failure.is_forbidden() => Ok(None),
            found => found,
        }
    }

    /// True if it was so already. A binding that `account` owns goes when the consent does.
    async fn fill(
        &self,
        binding: &Value,
        subjects: &Subjects,
        account: Option<&Value>,
    ) -> Result<bool, Failure> {
        let (metadata, count) =
            (&binding["metadata"], binding["subjects"].as_array().map_or(0, Vec::len));
        let owner = account.map(|it| json!([{"apiVersion": "v1", "kind": "ServiceAccount", "name": name_of(it), "uid": it["metadata"]["uid"]}]));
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
        // A dry run shows a replica that does not write what is in the writer's way.
        let is_dry_run = !self.plane.election.is_writer();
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

fn consent_of(ceiling: &Value) -> Option<Consent> {
    let annotations = &ceiling["metadata"]["annotations"];
    Some(Consent {
        project: annotations[keys::PROJECT].as_str()?.parse().ok()?,
        accepts_act_as_owner: annotations[keys::ACT_AS_OWNER] == keys::ON,
    })
}

fn subjects_of(binding: &Value) -> Subjects {
    let read = |it: &Value| {
        serde_json::from_value(
            json!({"kind": it["kind"], "name": it["name"], "namespace": it["namespace"]}),
        )
        .ok()
    };
    binding["subjects"].as_array().into_iter().flatten().filter_map(read).collect()
}
