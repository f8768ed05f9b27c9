//! What a plane must keep through its admin's mistakes.

use anyhow::ensure;
use serde_json::Value;

use super::{
    tenant::{Tenant, items},
    wait::eventually,
};

/// It holds keys, so it has no `Debug`.
pub struct Kept {
    ca: Value,
    roots: String,
}

impl Tenant {
    /// Waits until each copy holds what its original does.
    #[track_caller]
    pub fn await_copies(&self) -> Kept {
        for (kind, role) in [("secret", "ca"), ("configmap", "state"), ("configmap", "policies")] {
            eventually(&format!("the copy of {role} is up to date"), || {
                let data = |role: &str| {
                    let path = format!("/api/v1/namespaces/{}/{kind}s", self.namespace);
                    let object = self.admin.api.get(&format!("{path}/{}", self.object(role)));
                    object.map(|mut object| object["data"].take())
                };
                ensure!(data(role)? == data(&format!("{role}-copy"))?, "they differ");
                Ok(())
            });
        }
        Kept { ca: self.stored_ca(), roots: self.roots() }
    }

    /// The CA's Secret also has the revocations.
    #[track_caller]
    pub fn assert_has_kept(&self, kept: &Kept) {
        assert_eq!(self.roots(), kept.roots);
        assert!(self.stored_ca() == kept.ca, "the CA's Secret has changed");
    }

    #[track_caller]
    pub fn await_no_plane_pod(&self) {
        eventually("the plane's pods are gone", || {
            let pods = self.admin.get("pods -l borough.mesh/role=plane");
            ensure!(items(&pods["items"]).is_empty(), "{pods}");
            Ok(())
        });
    }

    #[track_caller]
    pub fn assert_lacks_ca_secret(&self) {
        self.admin.kubectl("get secret").arg(self.object("ca")).fails().assert_says("NotFound");
    }
}
