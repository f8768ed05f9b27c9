//! The names and labels of a plane's objects, and its RBAC objects.

use borough_config::{Namespace, PlaneRef, Role, keys};
use serde_json::{Value, json};

pub(crate) const RBAC_GROUP: &str = "rbac.authorization.k8s.io";

/// Makes objects of one plane in one namespace.
pub(crate) struct Objects<'a> {
    pub plane: &'a PlaneRef,
    pub namespace: &'a Namespace,
}

impl Objects<'_> {
    pub fn labels(&self, role: Role) -> Value {
        json!({
            keys::PLANE_NAMESPACE: self.plane.namespace,
            keys::PLANE_NAME: self.plane.name,
            keys::ROLE: role.as_str(),
        })
    }

    /// An object with the usual name for its role, and nothing but metadata.
    pub fn blank(&self, api_version: &str, kind: &str, role: Role) -> Value {
        json!({
            "apiVersion": api_version,
            "kind": kind,
            "metadata": {
                "name": self.plane.object_name(role),
                "namespace": self.namespace,
                "labels": self.labels(role),
            },
        })
    }

    /// Only the plane's account gives its pods a token unasked. Most exist to have tokens minted.
    pub fn account(&self, role: Role) -> Value {
        let mut account = self.blank("v1", "ServiceAccount", role);
        account["automountServiceAccountToken"] = json!(role == Role::Plane);
        account
    }

    pub fn role(&self, role: Role, rules: &[Value]) -> Value {
        let mut object = self.blank(&format!("{RBAC_GROUP}/v1"), "Role", role);
        object["rules"] = json!(rules);
        object
    }

    pub fn binding(&self, role: Role, subject: Value) -> Value {
        self.binding_to(role, &self.plane.object_name(role), Some(subject))
    }

    /// A Role and its binding, under a name of their own.
    pub fn granted(
        &self,
        role: Role,
        name: &str,
        rules: &[Value],
        subject: Option<Value>,
    ) -> [Value; 2] {
        [named(self.role(role, rules), name), named(self.binding_to(role, name, subject), name)]
    }

    /// With no subject it has no such field, so that applying it again keeps those filled in.
    pub fn binding_to(&self, role: Role, target: &str, subject: Option<Value>) -> Value {
        let mut binding = self.blank(&format!("{RBAC_GROUP}/v1"), "RoleBinding", role);
        binding["roleRef"] = json!({"apiGroup": RBAC_GROUP, "kind": "Role", "name": target});
        if let Some(subject) = subject {
            binding["subjects"] = json!([subject]);
        }
        binding
    }

    /// One of the plane's accounts, as the subject of a binding.
    pub fn subject(&self, role: Role) -> Value {
        let name = self.plane.object_name(role);
        json!({"kind": "ServiceAccount", "name": name, "namespace": self.namespace})
    }

    pub fn mint_rule(&self, accounts: &[Role]) -> Value {
        self.own_rule("serviceaccounts/token", accounts, &["create"])
    }

    /// A rule that reaches only the plane's own objects of these roles.
    pub fn own_rule(&self, resource: &str, roles: &[Role], verbs: &[&str]) -> Value {
        let names: Vec<_> = roles.iter().map(|role| self.plane.object_name(*role)).collect();
        named_rule(resource, &names, verbs)
    }
}

pub(crate) fn named(mut object: Value, name: &str) -> Value {
    object["metadata"]["name"] = json!(name);
    object
}

pub(crate) fn rule(group: &str, resources: &[&str], verbs: &[&str]) -> Value {
    json!({"apiGroups": [group], "resources": resources, "verbs": verbs})
}

pub(crate) fn named_rule(resource: &str, names: &[String], verbs: &[&str]) -> Value {
    json!({"apiGroups": [""], "resources": [resource], "resourceNames": names, "verbs": verbs})
}

/// The Role that each offer binds, as the install has it.
pub fn forward_role(plane: &PlaneRef) -> Value {
    // A port-forward is a `get` over WebSocket and a `create` over SPDY.
    let rule = named_rule("pods/portforward", &plane.forwarded_pods(), &["get", "create"]);
    Objects { plane, namespace: &plane.namespace }.role(Role::Forward, &[rule])
}
