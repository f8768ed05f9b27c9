//! The plane's own client of Kubernetes, run in the test with the plane's rights.

use borough_cluster::kubernetes::Kubernetes;
use serde_json::{Value, json};

use super::{
    tenant::{Tenant, items},
    user::User,
};

impl Tenant {
    /// Applies the accounts and the rights of an install, and starts no plane.
    #[track_caller]
    pub fn install_rights(&self) {
        let install: Value = serde_json::from_str(&self.install_manifest("-o json")).unwrap();
        let is_right = |object: &&Value| {
            ["ServiceAccount", "Role", "RoleBinding"].iter().any(|kind| object["kind"] == *kind)
        };
        let rights = Vec::from_iter(items(&install["items"]).iter().filter(is_right));
        self.admin.apply(json!({"apiVersion": "v1", "kind": "List", "items": rights}));
    }

    pub async fn as_plane(&self) -> Kubernetes {
        let user = User::with_token(&self.kubernetes_token(&self.object("plane")), &self.namespace);
        Kubernetes::new(self.plane().parse().unwrap(), user.config().await).unwrap()
    }
}
