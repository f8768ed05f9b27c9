//! Reads and changes a Project's RoleBindings in one namespace.

use borough_cluster::objects::{Failure, Kind, Method, Objects, Write, name_of};
use borough_config::{PlaneRef, Role, document::SubjectKind};
use serde_json::{Value, json};

use super::subjects::Subjects;
use crate::election::Election;

const BINDING: Kind = ("rbac.authorization.k8s.io/v1", "RoleBinding");
const FIELD_MANAGER: &str = "borough-project";

pub(super) struct BindingEditor<'a> {
    pub(super) plane: &'a PlaneRef,
    pub(super) objects: &'a dyn Objects,
    /// With this, only the elected writer changes anything. A plane that is being removed has none.
    pub(super) writer: Option<&'a Election>,
}

impl BindingEditor<'_> {
    /// Takes the readers' and the owners' rights back in a member. Returns true if they had none.
    pub(super) async fn empty(&self) -> Result<bool, Failure> {
        let mut was_empty = true;
        for binding in self.of_member().await?.iter().flatten() {
            was_empty &= self.set_subjects(binding, &Subjects::new(), None).await?;
        }
        Ok(was_empty)
    }

    /// Reads the member's binding of readers and its binding of owners.
    pub(super) async fn of_member(&self) -> Result<[Option<Value>; 2], Failure> {
        let name = |role| self.plane.object_name(role);
        Ok([self.read(&name(Role::Readers)).await?, self.read(&name(Role::Owners)).await?])
    }

    /// Returns `None` for a binding that is missing, or that the plane may not read. Its labels are
    /// not checked, or whoever removed them would keep their rights.
    pub(super) async fn read(&self, name: &str) -> Result<Option<Value>, Failure> {
        match self.objects.get(BINDING, name).await {
            Err(failure) if failure.is_forbidden() => {
                self.objects.confirm_refusal().await.map(|()| None)
            }
            found => found,
        }
    }

    /// Sets a binding's subjects, and returns true if they were so already. `account` becomes the
    /// binding's owner, so that withdrawing the consent deletes the binding.
    pub(super) async fn set_subjects(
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
        let is_dry_run = self.writer.is_some_and(|election| !election.is_writer());
        match self
            .objects
            .write(&patch, Write { method: Method::Merge, manager: FIELD_MANAGER, is_dry_run })
            .await
        {
            Err(Failure { code: Some(409), .. }) => {}
            // Only who holds a binding's rights may change it, even to take them away. Deleting it takes
            // no such right.
            Err(failure) if failure.is_forbidden() && subjects.is_empty() => {
                if !is_dry_run {
                    self.delete(binding).await.or(Err(failure))?;
                }
            }
            Err(failure) => return Err(failure),
            Ok(_) if is_dry_run => {}
            Ok(stored) => {
                tracing::info!(namespace = stored["metadata"]["namespace"].as_str(), binding = name_of(binding), subjects = %patch["subjects"], "changed a Project's binding")
            }
        }
        Ok(false)
    }

    async fn delete(&self, binding: &Value) -> Result<(), Failure> {
        let metadata = &binding["metadata"];
        let uid = metadata["uid"].as_str().unwrap_or_default();
        self.objects.delete(BINDING, name_of(binding), uid).await?;
        tracing::info!(
            namespace = metadata["namespace"].as_str(),
            binding = name_of(binding),
            "deleted a Project's binding"
        );
        Ok(())
    }
}

pub(super) fn subjects_of(binding: &Value) -> Subjects {
    let read = |subject: &Value| {
        serde_json::from_value(
            json!({"kind": subject["kind"], "name": subject["name"], "namespace": subject["namespace"]}),
        )
        .ok()
    };
    binding["subjects"].as_array().into_iter().flatten().filter_map(read).collect()
}
