//! A port-forward to the API of a replica that is ready.

use std::{pin::pin, time::Duration};

use borough_api::channel::Transport;
use borough_config::{PlaneRef, ports};
use k8s_openapi::api::core::v1::Pod;
use kube::Api;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::timed;

/// How long the first replica is tried alone. If its node is gone, it neither answers nor refuses.
const HEAD_START: Duration = Duration::from_secs(2);
const READY: &[u8; 12] = b"HTTP/1.1 200";

/// Tries the first two replicas. If neither is ready, the error is the first one's.
pub(super) async fn to_ready_replica(
    pods: &Api<Pod>,
    plane: &PlaneRef,
) -> kube::Result<Box<dyn Transport>> {
    let [first, second] = plane.forwarded_pods();
    let mut first = pin!(if_ready(pods, &first));
    let mut second = pin!(if_ready(pods, &second));
    let outcome = match tokio::time::timeout(HEAD_START, &mut first).await {
        Ok(outcome) => outcome,
        Err(_) => tokio::select! {
            outcome = &mut first => outcome,
            outcome = &mut second => return if outcome.is_ok() { outcome } else { first.await },
        },
    };
    match outcome {
        Err(error) => second.await.or(Err(error)),
        connected => connected,
    }
}

/// Asks the readiness probe first, because a port-forward also opens to a pod that is starting or
/// stopping.
async fn if_ready(pods: &Api<Pod>, pod: &str) -> kube::Result<Box<dyn Transport>> {
    let unready = || kube::Error::Service("it is not ready".into());
    let open =
        async |port| pods.portforward(pod, &[port]).await?.take_stream(port).ok_or_else(unready);
    timed(async {
        let mut health = open(ports::HEALTH).await?;
        let mut status = [0; READY.len()];
        health
            .write_all(b"GET /ready HTTP/1.1\r\nhost: plane\r\n\r\n")
            .await
            .map_err(|_| unready())?;
        health
            .read_exact(&mut status)
            .await
            .ok()
            .filter(|_| status == *READY)
            .ok_or_else(unready)?;
        Ok(Box::new(open(ports::API).await?) as _)
    })
    .await
}
