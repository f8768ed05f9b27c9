//! Records an Event on a pod that its proxy keeps from becoming Ready, so that whoever looks at a
//! rollout that has stopped finds the fix.

use std::collections::HashMap;

use borough_cluster::{Agent, Event, model::ObjectRef};
use borough_config::Namespace;
use governor::RateLimiter;

use super::{
    Board,
    events::{QUOTA, RETRY, SETTLING_TIME},
};
use crate::{Plane, directory::Directory};

pub(crate) async fn keep_reporting_held_pods(
    plane: &Plane,
    namespace: &Namespace,
    agent: &dyn Agent,
) -> ! {
    let mut directories = plane.directory.subscribe();
    let mut boards = plane.board.subscribe();
    let mut recorded = HashMap::<ObjectRef, String>::new();
    // One for the namespace, as all the pods of a rollout have the same fault.
    let limiter = RateLimiter::direct(QUOTA);
    loop {
        tokio::time::sleep(SETTLING_TIME).await;
        let directory = directories.borrow_and_update().clone();
        let held = held_pods(&directory, &boards.borrow_and_update(), namespace);
        drop(directory);
        recorded.retain(|pod, message| held.get(pod) == Some(message));
        if !plane.election.is_writer() && plane.election.another_writes() {
            recorded.clone_from(&held);
        }
        for (pod, message) in &held {
            if recorded.contains_key(pod) || !plane.election.is_writer() || limiter.check().is_err()
            {
                continue;
            }
            let event =
                Event { is_warning: true, reason: "PortOpen".into(), message: message.clone() };
            match agent.record_event(pod, &event).await {
                Ok(()) => drop(recorded.insert(pod.clone(), event.message)),
                Err(error) => tracing::warn!("{error}"),
            }
        }
        tokio::select! {
            _ = directories.changed() => {}
            _ = boards.changed() => {}
            () = tokio::time::sleep(RETRY), if recorded.len() < held.len() => {}
        }
    }
}

/// Each with its Event's message.
fn held_pods(
    directory: &Directory,
    board: &Board,
    namespace: &Namespace,
) -> HashMap<ObjectRef, String> {
    let held = directory.pods_in(namespace).filter_map(|entry| {
        let exposure = board.exposures.get(&entry.pod.uid).filter(|it| it.holds_readiness)?;
        let message = format!(
            "The pod is kept from becoming Ready: its Policy would not be in force, with {} open around the proxy. {}",
            exposure.ports_in_words(),
            exposure.remedy
        );
        Some((entry.pod.to_ref(), message))
    });
    held.collect()
}
