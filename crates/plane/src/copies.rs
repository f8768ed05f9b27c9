//! Keeps copies of the plane's ConfigMaps, which outlast the deletion of the install. The CA's copy
//! is kept by its reconciler.

use std::time::Duration;

use backon::{ConstantBuilder, Retryable};
use borough_cluster::{Cluster, ClusterError, Copies};
use borough_config::{PlaneRef, Role};
use borough_pki::ca::Concern;

use crate::{
    controller_status::{ControllerStatus, SharedStatus},
    election::Election,
    retry::{RETRY_INTERVAL, retrying},
    state::StateStore,
};

/// How far a copy may fall behind. A change of the state is copied sooner.
const UPDATE_INTERVAL: Duration = Duration::from_secs(10);
/// The time for a change of the state to be stored, before it is copied.
const STORING_TIME: Duration = Duration::from_secs(1);
/// A plane that starts without a ConfigMap's data soon writes over its copy, so one failed request is
/// no reason to go on.
const RESTORE_RETRIES: usize = 3;

/// Fills the ConfigMaps that a new install has made. It must run before any of them is read.
pub(crate) async fn restore(cluster: &dyn Cluster) {
    let Some(copies) = cluster.copies() else { return };
    // A plane cannot start without its state, but it can without the others.
    retrying(|| copies.restore(Role::State)).await;
    for role in Role::COPIED_CONFIG_MAPS.into_iter().filter(|role| *role != Role::State) {
        let pauses =
            ConstantBuilder::new().with_delay(RETRY_INTERVAL).with_max_times(RESTORE_RETRIES);
        let attempt = || copies.restore(role);
        if let Err(error) = attempt.retry(pauses).await {
            tracing::warn!("{error}");
        }
    }
}

pub(crate) async fn keep_updated(
    cluster: &dyn Cluster,
    state: &StateStore,
    election: &Election,
    status: &SharedStatus,
) -> ! {
    let Some(copies) = cluster.copies() else { std::future::pending().await };
    let mut states = state.subscribe();
    loop {
        let mut outcome = update(copies, election).await;
        // A write fails if it meets one of the plane's own, and that is no fault.
        if outcome.is_err() {
            tokio::time::sleep(RETRY_INTERVAL).await;
            outcome = update(copies, election).await;
        }
        let error = outcome.err().map(|error| error.to_string());
        status.send_if_modified(|status| {
            std::mem::replace(&mut status.copy_error, error.clone()) != error
        });
        let pause = if error.is_some() { RETRY_INTERVAL } else { UPDATE_INTERVAL };
        tokio::select! {
            _ = states.changed() => tokio::time::sleep(STORING_TIME).await,
            () = tokio::time::sleep(pause) => {}
        }
    }
}

/// What the plane's admin is told while a copy cannot be kept.
pub(crate) fn concern(plane: &PlaneRef, status: &ControllerStatus) -> Option<Concern> {
    let (lost, error) = match (&status.ca_copy_error, &status.copy_error) {
        (Some(error), _) => ("the CA", error),
        (None, Some(error)) => ("some of what the plane has stored", error),
        (None, None) => return None,
    };
    Some(Concern::failure(
        format!("deleting the install would destroy {lost}, which has no copy: {error}"),
        format!(
            "The install's Job creates the copies' objects within seconds. If it cannot run, or one was deleted since, run: borough protect --plane {plane}"
        ),
    ))
}

/// Tries every ConfigMap, and returns the first error.
async fn update(copies: &dyn Copies, election: &Election) -> Result<(), ClusterError> {
    let mut outcome = Ok(());
    for role in Role::COPIED_CONFIG_MAPS {
        outcome = outcome.and(copies.update(role, election.is_writer()).await);
    }
    outcome
}
