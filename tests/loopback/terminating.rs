//! A plane reports no trouble of a pod that is being deleted.

use anyhow::ensure;
use borough_api::v1::document_status::State;
use borough_config::{keys, pod::PROXY_CONTAINER};
use borough_demo::sandbox::eventually;
use serde_json::{Value, json};

use crate::{mesh::Mesh, policy::put};

/// A pod that asks for a proxy, and one whose proxy has not connected.
fn troubled(mesh: &Mesh, deleted: Option<&str>) -> Vec<Value> {
    let plane = &mesh.sandbox.plane.plane;
    let pod = |name: &str, container: &str| {
        let labels = json!({"app": name, keys::PLANE_NAMESPACE: plane.namespace, keys::PLANE_NAME: plane.name});
        json!({
            "apiVersion": "v1",
            "kind": "Pod",
            "metadata": {
                "name": name,
                "namespace": plane.namespace,
                "labels": labels,
                "annotations": {keys::INJECT: keys::ON},
                "deletionTimestamp": deleted,
            },
            "spec": {"containers": [{"name": container}]},
        })
    };
    vec![pod("bare", "app"), pod("silent", PROXY_CONTAINER)]
}

#[tokio::test]
async fn a_pods_troubles_end_when_it_starts_to_terminate() {
    let mut mesh = Mesh::lay_out(|_, _, _| ());
    mesh.plane = Some(mesh.sandbox.start_plane().await.unwrap());
    put(&mesh, "{selector: {app: bare}}");
    for deleted in [None, Some("2030-01-01T00:00:00Z")] {
        for (name, pod) in ["bare", "silent"].into_iter().zip(troubled(&mesh, deleted)) {
            mesh.sandbox.apply(name, vec![pod]).unwrap();
        }
        let settled = eventually(async || {
            let health = mesh.admin().health().await?;
            let troubles = [
                health.proxies.iter().any(|proxy| proxy.pod == "silent"),
                !health.uninjected.is_empty(),
                health.documents.iter().any(|policy| policy.state() == State::NotInForce),
            ];
            ensure!(troubles == [deleted.is_none(); 3], "{health:#?}");
            Ok(())
        });
        settled.await.unwrap();
    }
}
