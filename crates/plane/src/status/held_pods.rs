//! Records an Event on a pod that its proxy keeps from becoming Ready, so that whoever looks at a
//! rollout that has stopped finds the fix.

use std::collections::HashMap;

use borough_cluster::{Agent, Event, model::ObjectRef};
use borough_config::Namespace;
use governor::RateLimiter;

use super::events::{EventRecorder, QUOTA, RETRY_INTERVAL, SETTLING_TIME};
use crate::{controller_status::ControllerStatus, directory::Directory};

pub(crate) async fn keep_reporting_held_pods(
    recorder: &EventRecorder,
    namespace: &Namespace,
    agent: &dyn Agent,
) -> ! {
    let mut directories = recorder.directory.subscribe();
    let mut statuses = recorder.status.subscribe();
    let mut recorded = HashMap::<ObjectRef, String>::new();
    // The whole namespace shares one limiter, because all the pods of a rollout have the same
    // fault.
    let limiter = RateLimiter::direct(QUOTA);
    loop {
        tokio::time::sleep(SETTLING_TIME).await;
        let directory = directories.borrow_and_update().clone();
        let held = held_pods(&directory, &statuses.borrow_and_update(), namespace);
        drop(directory);
        recorded.retain(|pod, message| held.get(pod) == Some(message));
        if !recorder.election.is_writer() && recorder.election.another_writes() {
            recorded.clone_from(&held);
        }
        for (pod, message) in &held {
            if recorded.contains_key(pod)
                || !recorder.election.is_writer()
                || limiter.check().is_err()
            {
                continue;
            }
            let event =
                Event { is_warning: true, reason: "PortOpen".into(), message: message.clone() };
            match agent.record_event(pod, &event).await {
                Ok(()) => {
                    recorded.insert(pod.clone(), event.message);
                }
                Err(error) => tracing::warn!("{error}"),
            }
        }
        tokio::select! {
            _ = directories.changed() => {}
            _ = statuses.changed() => {}
            () = tokio::time::sleep(RETRY_INTERVAL), if recorded.len() < held.len() => {}
        }
    }
}

/// Returns each pod that is kept from becoming Ready, with the message for its Event.
fn held_pods(
    directory: &Directory,
    controllers: &ControllerStatus,
    namespace: &Namespace,
) -> HashMap<ObjectRef, String> {
    let held = directory.pods_in(namespace).filter_map(|entry| {
        let exposure = controllers.exposures.get(&entry.pod.uid).filter(|exposure| exposure.holds_readiness)?;
        let message = format!(
            "The pod is kept from becoming Ready: its Policy would not be in force, with {} open around the proxy. {}",
            exposure.ports_in_words(),
            exposure.remedy
        );
        Some((entry.pod.to_ref(), message))
    });
    held.collect()
}
