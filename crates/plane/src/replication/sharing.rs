//! Takes the members that this replica should hold, and gives up those that it need not.

use std::{collections::HashMap, sync::atomic::Ordering, time::Duration};

use borough_api::{
    text,
    v1::{
        NamespaceList, ShareRequest, ShareResponse, replica_service_client::ReplicaServiceClient,
        share_response::Message,
    },
};
use borough_config::Namespace;
use futures::StreamExt;
use tokio::{sync::Notify, time::Instant};
use tokio_util::sync::CancellationToken;
use tower::BoxError;

use super::{
    feed::ReplicationFeed,
    holders::Holders,
    placement::{COPIES, Placement},
};
use crate::{
    controller_status::SharedStatus, directory::DirectoryReader, lifecycle::Lifecycle,
    metrics::store::MetricsStore,
};

const INTERVAL: Duration = Duration::from_millis(250);
/// A replica that starts decides without those that have not answered by then.
const ANSWER_TIME_LIMIT: Duration = Duration::from_secs(5);
/// A member that has had no holder for so long starts anew. A holder may only be reconnecting.
const ORPHAN_TIME: Duration = Duration::from_secs(5);
/// Members are taken a few at a time, as their reports wait in memory meanwhile.
const PODS_PER_TRANSFER: usize = 500;
/// Lets the reports that are on their way to a holder arrive there, before it is asked for the history.
const SETTLING_TIME: Duration = Duration::from_millis(100);
const MESSAGE_TIME_LIMIT: Duration = Duration::from_secs(10);
/// Replicas that are told to stop together learn that of each other within this time.
const STOPPING_SPREAD: Duration = Duration::from_secs(2);

pub(super) struct Sharing<'a> {
    pub(super) directory: &'a DirectoryReader,
    pub(super) status: &'a SharedStatus,
    pub(super) store: &'a MetricsStore,
    pub(super) feed: &'a ReplicationFeed,
    pub(super) holders: &'a Holders,
    pub(super) lifecycle: &'a Lifecycle,
}

impl Sharing<'_> {
    /// `answered` fires once each replica that is ready has answered or failed. `caught_up` then fires when
    /// this one has taken its share.
    pub(super) async fn keep_own_share(
        &self,
        answered: &CancellationToken,
        caught_up: &Notify,
    ) -> ! {
        let Self { store, holders, .. } = self;
        let started_without_members = !store.lacking().is_empty();
        let mut others = holders.subscribe();
        let mut orphans = HashMap::new();
        let _ = tokio::time::timeout(ANSWER_TIME_LIMIT, answered.cancelled()).await;
        let mut has_caught_up = false;
        loop {
            others.mark_unchanged();
            let placement = self.placement();
            let missing = self.release_and_list_missing(&placement);
            self.adopt_orphans(&placement, &missing, &mut orphans);
            if let Some((holder, members)) = self.next_transfer(&placement, &missing) {
                if let Err(error) = self.transfer(holder, &members).await {
                    let cause = text::printable(&text::root_cause(&*error));
                    tracing::warn!(holder, cause, "cannot take metrics from another replica");
                    tokio::time::sleep(INTERVAL).await;
                }
                continue;
            }
            // The others hold what this replica has not taken, so the stored metrics are not needed.
            if started_without_members && !placement.others.is_empty() {
                store.note_history();
            }
            if !has_caught_up && answered.is_cancelled() {
                has_caught_up = true;
                caught_up.notify_one();
            }
            let is_sharing = placement.others.len() >= COPIES || !store.lacking().is_empty();
            tokio::select! {
                _ = others.changed() => {}
                () = answered.cancelled(), if !has_caught_up => {}
                () = tokio::time::sleep(INTERVAL), if is_sharing => {}
            }
        }
    }

    /// Keeps a replica that is told to stop until the others have what it holds.
    pub(super) async fn hand_over_on_stop(&self) -> ! {
        let Self { store, holders, directory, .. } = self;
        let work = self.lifecycle.last_work.token();
        self.lifecycle.stopping.cancelled().await;
        holders.leaving.cancel();
        if !store.lacking().is_empty() && !self.placement().is_last() {
            tokio::time::sleep(STOPPING_SPREAD).await;
        }
        let is_done = || {
            let placement = self.placement();
            directory.current().namespaces().all(|member| {
                if store.holds(member) {
                    placement.is_handed_over(member)
                } else {
                    !placement.is_last() || placement.holders(member).is_empty()
                }
            })
        };
        while !is_done() {
            tokio::time::sleep(INTERVAL).await;
        }
        drop(work);
        std::future::pending().await
    }

    fn placement(&self) -> Placement<'_> {
        self.holders.placement(self.lifecycle.has_other_replica.load(Ordering::Relaxed))
    }

    fn release_and_list_missing(&self, placement: &Placement<'_>) -> Vec<Namespace> {
        let Self { store, directory, status, .. } = self;
        let directory = directory.current();
        let mut missing = Vec::new();
        for member in directory.namespaces() {
            // Every replica judges a member's Rollouts, and so needs its metrics.
            let is_judged = status.borrow().rollouts.get(member).is_some_and(|all| !all.is_empty());
            if store.holds(member) {
                if !is_judged && placement.may_release(member) {
                    store.release(member, &directory);
                }
            } else if is_judged || placement.should_hold(member) {
                missing.push(member.clone());
            }
        }
        missing
    }

    /// `orphans` has the time since which each has had no holder.
    fn adopt_orphans(
        &self,
        placement: &Placement<'_>,
        missing: &[Namespace],
        orphans: &mut HashMap<Namespace, Instant>,
    ) {
        let Self { store, directory, .. } = self;
        let before = std::mem::take(orphans);
        // Until then the stored metrics may still be taken.
        if !self.lifecycle.has_started.load(Ordering::Relaxed) {
            return;
        }
        for member in missing.iter().filter(|member| placement.holders(member).is_empty()) {
            let since = before.get(member).copied().unwrap_or_else(Instant::now);
            if since.elapsed() < ORPHAN_TIME {
                orphans.insert(member.clone(), since);
            } else {
                tracing::warn!(%member, "no replica has the member's metrics, so they start anew");
                store.hold_anew(member, &directory.current());
            }
        }
    }

    /// A holder, and some members to take from it. It is chosen at random, so that one which fails does
    /// not keep the other from being asked.
    fn next_transfer<'a>(
        &self,
        placement: &'a Placement<'_>,
        missing: &[Namespace],
    ) -> Option<(&'a str, Vec<Namespace>)> {
        let holder =
            missing.iter().find_map(|member| fastrand::choice(placement.holders(member)))?;
        let sends_everything = placement.others.get(holder)?.is_none();
        let directory = self.directory.current();
        let mut members = Vec::new();
        let mut pods = 0;
        for member in missing.iter().filter(|member| placement.holders(member).contains(&holder)) {
            pods += directory.pods_in(member).count();
            if pods > PODS_PER_TRANSFER && !members.is_empty() && !sends_everything {
                break;
            }
            members.push(member.clone());
        }
        Some((holder, members))
    }

    async fn transfer(&self, holder: &str, members: &[Namespace]) -> Result<(), BoxError> {
        let Self { store, holders, directory, feed, .. } = self;
        let channel = holders.channel_to(holder).ok_or("it is no longer heard")?;
        // This makes the other replicas pass the members' reports on, beginning with their recent ones.
        let mut transfer = store.transfer(members, &directory.current());
        tokio::time::sleep(SETTLING_TIME).await;
        for member in members {
            for (pod, instance, report) in feed.recent_of(member) {
                transfer.add_earlier(member, &pod, instance, &report, &directory.current());
            }
        }

        let namespaces = members.iter().map(ToString::to_string).collect();
        let request = ShareRequest {
            wants_history: true,
            takes_members: true,
            history_of: Some(NamespaceList { namespaces }),
            ..ShareRequest::default()
        };
        // The last release ends its answer when the requests end.
        let requests = tokio_stream::once(request).chain(tokio_stream::pending());
        let mut client = ReplicaServiceClient::new(channel);
        let mut history =
            tokio::time::timeout(MESSAGE_TIME_LIMIT, client.share(requests)).await??.into_inner();
        loop {
            let next = tokio::time::timeout(MESSAGE_TIME_LIMIT, history.message()).await??;
            let ShareResponse { pod_uid, message } = next.ok_or("it ended the history early")?;
            let Some(message) = message else { continue };
            let is_last = matches!(message, Message::Synced(_));
            transfer.take(pod_uid.parse().ok(), message, &directory.current());
            if is_last {
                transfer.finish(&directory.current());
                return Ok(());
            }
        }
    }
}
