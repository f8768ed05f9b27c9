//! The objects of a Project. Its bindings are made with no subjects, and agents fill them in.
//!
//! An agent must hold what a binding grants, and cannot change its `roleRef`. So RBAC itself keeps
//! a Project under the ceiling that each member has set.

use std::str::FromStr;

use borough_config::{
    PlaneRef, ProjectName, Role,
    document::{OWNERS_POLICIES, Project},
    keys,
};
use serde_json::{Value, json};

use crate::objects::{Objects, RBAC_GROUP, named, named_rule};

/// What a member allows one Project.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ProjectConsent {
    pub project: ProjectName,
    pub owners: OwnersRights,
    pub accepts_act_as_owner: bool,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum OwnersRights {
    /// Stat, tap and one ConfigMap of Policies.
    #[default]
    Mesh,
    /// Kubernetes' own `edit`.
    Edit,
}

pub(crate) fn at_home(plane: &PlaneRef, project: &Project) -> Vec<Value> {
    let own = Objects { plane, namespace: &plane.namespace };
    let [agents, roster, forward] = [Role::Project, Role::Roster, Role::Forward]
        .map(|role| plane.project_object(role, &project.metadata.name));
    let mut config_map = named(own.blank("v1", "ConfigMap", Role::Roster), &roster);
    config_map["metadata"]["labels"][keys::DOCUMENT] = json!(Role::Roster.as_str());
    config_map["metadata"]["annotations"][keys::MAY_OFFER] =
        json!(json!(project.spec.may_offer).to_string());
    let offer = named_rule("configmaps", std::slice::from_ref(&roster), &["get", "patch"]);
    let rules = [
        offer.clone(),
        crate::forward_role(plane)["rules"][0].take(),
        binding_rule(&[roster.clone(), forward.clone()], &["get", "patch"]),
    ];

    let mut objects = vec![
        config_map,
        named(own.binding_to(Role::Forward, &plane.object_name(Role::Forward), None), &forward),
    ];
    objects.extend(own.granted(Role::Roster, &roster, &[offer], None));
    objects.extend(own.granted(Role::Project, &agents, &rules, Some(own.subject(Role::Agent))));
    objects
}

/// A change here must be told in [`ProjectConsent::in_words`].
pub(crate) fn in_member(member: &Objects, consent: &ProjectConsent) -> Vec<Value> {
    let name = |role| member.plane.object_name(role);
    // It has no plane's labels: like any Policy it is the namespace's, and outlives a plane.
    let policies = json!({
        "apiVersion": "v1",
        "kind": "ConfigMap",
        "metadata": {"name": OWNERS_POLICIES, "namespace": member.namespace, "labels": {keys::DOCUMENT: "policies"}},
    });
    let rights = [
        member.mint_rule(&[Role::Stat, Role::Tap]),
        member.own_rule("configmaps", &[Role::Trust], &["get"]),
        named_rule("configmaps", &[OWNERS_POLICIES.to_owned()], &["get", "patch"]),
    ];
    let to_owners_rights = |role, subject| {
        let mut binding = member.binding_to(role, &name(Role::Owners), subject);
        if consent.owners == OwnersRights::Edit {
            binding["roleRef"] =
                json!({"apiGroup": RBAC_GROUP, "kind": "ClusterRole", "name": "edit"});
        }
        binding
    };
    // The agent cannot patch this one, and so neither can an editor, who may act as the agent.
    let mut ceiling = to_owners_rights(Role::Ceiling, Some(member.subject(Role::Agent)));
    ceiling["metadata"]["annotations"] = json!({
        keys::PROJECT: consent.project,
        keys::ACT_AS_OWNER: if consent.accepts_act_as_owner { keys::ON } else { keys::OFF },
    });
    let agents = [
        // Where owner references are guarded, setting one needs `delete`.
        binding_rule(&[name(Role::Readers), name(Role::Owners)], &["get", "patch", "delete"]),
        binding_rule(&[name(Role::Ceiling)], &["get"]),
        member.own_rule("serviceaccounts", &[Role::Agent], &["get"]),
    ];
    // A withdrawal takes the agent from the plane, which must still be able to delete the two bindings.
    // Its own account holds none of their rights, so Kubernetes lets it add no subject to them.
    let plane = Objects { plane: member.plane, namespace: &member.plane.namespace };
    let mut keepers = member.binding_to(Role::Project, &name(Role::Project), None);
    keepers["subjects"] = json!([member.subject(Role::Agent), plane.subject(Role::Plane)]);
    vec![
        policies,
        member.role(Role::Owners, &rights),
        ceiling,
        member.binding_to(Role::Readers, &name(Role::Stat), None),
        to_owners_rights(Role::Owners, None),
        member.role(Role::Project, &agents),
        keepers,
    ]
}

fn binding_rule(bindings: &[String], verbs: &[&str]) -> Value {
    let mut rule = named_rule("rolebindings", bindings, verbs);
    rule["apiGroups"] = json!([RBAC_GROUP]);
    rule
}

impl ProjectConsent {
    pub(crate) fn in_words(&self) -> String {
        let project = &self.project;
        let mut words = format!(
            "For --project, the plane says who the readers and owners of {project} are, and holds their rights itself.\nIt can still delete their two RoleBindings after you have withdrawn.\nReaders may stat. "
        );
        words += &match self.owners {
            OwnersRights::Mesh => format!("Owners may also tap, and write the Policies in the ConfigMap {OWNERS_POLICIES}.\n"),
            OwnersRights::Edit => "Owners, and so the plane, get `edit`: they can change any workload and read any Secret.\n".to_owned(),
        };
        if self.accepts_act_as_owner {
            words += &format!(
                "For --accept-act-as-owner, anyone with `edit` in any namespace of {project} that accepts it too,\nnow or later, can act as an owner here.\n"
            );
        }
        words
    }
}

impl FromStr for OwnersRights {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text {
            "mesh" => Ok(Self::Mesh),
            "edit" => Ok(Self::Edit),
            _ => Err("use mesh or edit"),
        }
    }
}
