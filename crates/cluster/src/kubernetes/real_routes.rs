//! Follows a member's real routes while it has granted the right, and writes their status.

use std::time::Duration;

use borough_config::{Namespace, document::route::GATEWAY_GROUP};
use k8s_openapi::{Resource, api::authorization::v1::ResourceAttributes};
use kube::{
    Client,
    api::{Patch, PatchParams},
};
use serde_json::{Value, json};
use tokio::sync::watch;

use super::{
    follow::{Source, follow, set_absent},
    has_code, refusals,
    requests::{attempt, may},
    workloads::dynamic,
};
use crate::{
    error::ClusterError,
    model::{GrpcRoute, HttpRoute, RealRoute, Snapshot, set_error},
};

/// A watch outlives the right to it, so the right is polled.
const REVIEW_INTERVAL: Duration = Duration::from_secs(10);

/// A member that has not granted the right gets no request for routes, so its audit log shows no
/// refusal. While the answer is unknown, all stays as it is. Only a review takes the routes away, since an
/// API server that is starting may refuse a list, and a review's refusal is confirmed first.
pub(super) async fn follow_while_granted(source: &Source, snapshot: &watch::Sender<Snapshot>) {
    let Source { client, namespace, .. } = source;
    loop {
        match is_granted(client, namespace, snapshot).await {
            Ok(true) => {
                tokio::select! {
                    () = follow::<HttpRoute>(source, snapshot) => {}
                    () = follow::<GrpcRoute>(source, snapshot) => {}
                    () = until_withdrawn(client, namespace, snapshot) => continue,
                }
            }
            Ok(false) => {
                set_absent::<HttpRoute>(snapshot);
                set_absent::<GrpcRoute>(snapshot);
            }
            Err(error) if snapshot.borrow().http_routes.is_none() => {
                set_error(snapshot, HttpRoute::URL_PATH_SEGMENT, Some(error.to_string()));
            }
            Err(_) => {}
        }
        tokio::time::sleep(REVIEW_INTERVAL).await;
    }
}

async fn until_withdrawn(
    client: &Client,
    namespace: &Namespace,
    snapshot: &watch::Sender<Snapshot>,
) {
    loop {
        tokio::time::sleep(REVIEW_INTERVAL).await;
        if matches!(is_granted(client, namespace, snapshot).await, Ok(false)) {
            return;
        }
    }
}

async fn is_granted(
    client: &Client,
    namespace: &Namespace,
    snapshot: &watch::Sender<Snapshot>,
) -> Result<bool, ClusterError> {
    let attributes = ResourceAttributes {
        namespace: Some(namespace.to_string()),
        verb: Some("watch".into()),
        group: Some(GATEWAY_GROUP.into()),
        resource: Some(HttpRoute::URL_PATH_SEGMENT.into()),
        ..Default::default()
    };
    let action = format!("ask whether {namespace} lets the plane follow HTTPRoutes");
    let may_have_routes = {
        let snapshot = snapshot.borrow();
        snapshot.http_routes.is_none() || snapshot.real_routes().next().is_some()
    };
    attempt(action, async {
        let is_allowed = may(client, attributes).await?;
        if !is_allowed && may_have_routes {
            refusals::confirm(client, refusals::agents_right(namespace.as_str())).await?;
        }
        Ok(is_allowed)
    })
    .await
}

pub(super) async fn write_status(
    client: &Client,
    namespace: &Namespace,
    route: &RealRoute,
    parents: &[Value],
) -> Result<(), ClusterError> {
    let object = &route.object;
    let routes = dynamic(client, namespace, object.api_version, object.kind);
    // The list is replaced as a whole, so the version keeps another controller's entry from being lost.
    let patch = Patch::Merge(
        json!({"metadata": {"resourceVersion": route.resource_version}, "status": {"parents": parents}}),
    );
    attempt(format!("write the status of the {} {}", object.kind, object.name), async {
        match routes.patch_status(&object.name, &PatchParams::default(), &patch).await {
            Err(error) if has_code(&error, 409) || has_code(&error, 404) => Ok(()),
            written => written.map(drop),
        }
    })
    .await
}
