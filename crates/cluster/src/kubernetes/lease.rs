//! The Lease of the replica that writes.
//!
//! The plane makes it, and not the install: Argo CD leaves Leases out of what it applies.

use std::time::Duration;

use borough_config::{PlaneRef, Role, keys};
use k8s_openapi::{
    api::{authentication::v1::SelfSubjectReview, coordination::v1 as coordination},
    apimachinery::pkg::apis::meta::v1::MicroTime,
    jiff::Timestamp,
};
use kube::{
    Api, Client, ResourceExt,
    api::{Patch, PatchParams, PostParams},
};
use serde_json::json;

use super::{has_code, owned, requests::attempt};
use crate::{error::ClusterError, interface::Lease};

pub(super) const DURATION: Duration = Duration::from_secs(15);

pub(super) async fn read(client: &Client, plane: &PlaneRef) -> Result<Lease, ClusterError> {
    let name = plane.object_name(Role::Plane);
    let lease = attempt(format!("read the Lease {name}"), async {
        match owned::get_opt(&leases(client, plane), plane, &name).await? {
            Some(lease) => Ok(lease),
            None => make(client, plane, &name).await,
        }
    });
    let lease = lease.await?;
    let version = lease.resource_version().unwrap_or_default();
    Ok(Lease { holder: lease.spec.and_then(|spec| spec.holder_identity), version })
}

pub(super) async fn write(
    client: &Client,
    plane: &PlaneRef,
    read: &Lease,
    holder: Option<&str>,
) -> Result<bool, ClusterError> {
    let name = plane.object_name(Role::Plane);
    let patch = Patch::Merge(json!({
        "metadata": {"resourceVersion": read.version},
        "spec": {"holderIdentity": holder, "renewTime": MicroTime(Timestamp::now()), "leaseDurationSeconds": DURATION.as_secs()},
    }));
    attempt(format!("write the Lease {name}"), async {
        match leases(client, plane).patch(&name, &PatchParams::default(), &patch).await {
            Err(error) if has_code(&error, 409) => Ok(false),
            patched => patched.map(|_| true),
        }
    })
    .await
}

/// Creates the Lease with an apply, because RBAC can limit that kind of `create` to one name. The
/// plane's account owns the Lease, so it is deleted with the install.
async fn make(client: &Client, plane: &PlaneRef, name: &str) -> kube::Result<coordination::Lease> {
    let own: SelfSubjectReview = Api::all(client.clone())
        .create(&PostParams::default(), &SelfSubjectReview::default())
        .await?;
    let uid = own.status.and_then(|status| status.user_info?.uid);
    let lease = json!({
        "apiVersion": "coordination.k8s.io/v1",
        "kind": "Lease",
        "metadata": {
            "name": name,
            "labels": {keys::PLANE_NAMESPACE: plane.namespace, keys::PLANE_NAME: plane.name, keys::ROLE: Role::Plane.as_str()},
            "ownerReferences": [{"apiVersion": "v1", "kind": "ServiceAccount", "name": name, "uid": uid}],
        },
    });
    leases(client, plane).patch(name, &PatchParams::apply("borough"), &Patch::Apply(lease)).await
}

fn leases(client: &Client, plane: &PlaneRef) -> Api<coordination::Lease> {
    Api::namespaced(client.clone(), plane.namespace.as_str())
}
