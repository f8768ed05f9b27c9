//! Keeps the metrics through a restart, in a Secret of the plane's namespace. Whoever can read that can
//! read the CA's key too, so it shows them nothing new. A ConfigMap would show it to anyone with `view`.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use backon::{ConstantBuilder, Retryable};
use borough_cluster::{Cluster, ClusterError};
use borough_config::Namespace;

use super::store::{MetricsStore, OtherHolders, SnapshotError, check_version, is_checkpoint};
use crate::{
    controller_status::SharedStatus,
    directory::{Directory, DirectoryReader},
    election::Election,
    retry::RETRY_INTERVAL,
};

/// A crash loses no more than this.
const CHECKPOINT_INTERVAL: Duration = Duration::from_secs(15 * 60);
/// After this many of the cluster's intervals for consent, which makes 8 seconds in Kubernetes, the
/// plane looks whether a member has left, or tries again after a failure.
const CONSENT_INTERVALS_PER_CHECK: u32 = 2;
/// Packing the store is costly, so the pause doubles with each write that fails, up to this.
const MAX_PAUSE: Duration = Duration::from_secs(5 * 60);
/// Well within the 30 seconds that Kubernetes gives a pod to stop.
const LAST_SAVE_TIME_LIMIT: Duration = Duration::from_secs(20);
const READ_TIME_LIMIT: Duration = Duration::from_secs(10);
/// As many as fit in [`READ_TIME_LIMIT`]: the first checkpoint replaces whatever could not be read.
const READ_RETRIES: usize = 9;
/// How long a replica that finds a checkpoint waits for the history of the one that may have written it.
const HANDOVER_WAIT: Duration = Duration::from_secs(3);
const HANDOVER_POLL_INTERVAL: Duration = Duration::from_millis(50);
const WRITE_ATTEMPTS: usize = 3;

pub(crate) struct MetricsArchive {
    pub(crate) cluster: Arc<dyn Cluster>,
    pub(crate) store: Arc<MetricsStore>,
}

#[derive(Debug, thiserror::Error)]
enum ArchiveError {
    #[error(transparent)]
    Read(ClusterError),
    #[error(transparent)]
    Write(ClusterError),
    #[error("the stored metrics are left as they are, because {0}")]
    Snapshot(#[from] SnapshotError),
    #[error("something else keeps changing the stored metrics")]
    Conflict,
}

impl MetricsArchive {
    /// Takes what the last start stored, unless another replica has handed its history over. The plane
    /// starts even if that fails.
    pub(crate) async fn restore(&self, directory: &DirectoryReader, status: &SharedStatus) {
        let has_other_replica = !status.borrow().replicas.is_empty();
        let read = || self.cluster.read_metrics();
        restore(&self.store, read, || directory.current(), has_other_replica).await;
        if !self.store.has_history() {
            self.store.hold_all();
        }
    }

    /// The writer stores a checkpoint as soon as it is the writer. That replaces the complete snapshot of
    /// the last stop, so that a crash can be told from a stop.
    pub(crate) async fn keep_stored(
        &self,
        directory: &DirectoryReader,
        election: &Election,
        status: &SharedStatus,
        others: &dyn OtherHolders,
    ) -> ! {
        let mut terms = election.subscribe();
        let mut saved: Option<(Duration, BTreeMap<Namespace, String>)> = None;
        let interval = self.cluster.consent_interval() * CONSENT_INTERVALS_PER_CHECK;
        let mut pause = interval;
        loop {
            let members = members_of(&directory.current());
            let is_due = saved.as_ref().is_none_or(|(at, stored)| {
                let has_left = |(namespace, uid)| members.get(namespace) != Some(uid);
                *at + CHECKPOINT_INTERVAL <= self.store.now() || stored.iter().any(has_left)
            });
            if !election.is_writer() {
                saved = None;
                pause = interval;
                set_error(status, None);
            } else if is_due {
                let outcome = self.save(&directory.current(), others).await;
                pause = next_pause(pause, interval, outcome.as_ref().err());
                saved = outcome.is_ok().then(|| (self.store.now(), members));
                set_error(status, outcome.err().map(|error| error.to_string()));
            }
            tokio::select! {
                _ = terms.changed() => saved = None,
                () = tokio::time::sleep(pause) => {}
            }
        }
    }

    /// For a replica that stops, and leaves no other with its history.
    pub(crate) async fn save_for_next_start(&self) {
        self.store.seal();
        match tokio::time::timeout(LAST_SAVE_TIME_LIMIT, self.write(None)).await {
            Ok(Ok(())) => tracing::info!("stored the metrics"),
            Ok(Err(error)) => tracing::warn!("{error}"),
            Err(_) => tracing::warn!("the metrics could not be stored in time"),
        }
    }

    async fn save(
        &self,
        directory: &Directory,
        others: &dyn OtherHolders,
    ) -> Result<(), ArchiveError> {
        self.store.forget_former_members(directory);
        self.write(Some(others)).await
    }

    async fn write(&self, others: Option<&dyn OtherHolders>) -> Result<(), ArchiveError> {
        let mut snapshot = None;
        for _ in 0..WRITE_ATTEMPTS {
            let stored = self.cluster.read_metrics().await.map_err(ArchiveError::Read)?;
            check_version(stored.as_deref().unwrap_or_default())?;
            let snapshot = match &mut snapshot {
                Some(snapshot) => snapshot,
                empty => empty.insert(self.store.snapshot_with(others).await),
            };
            if self
                .cluster
                .swap_metrics(stored.as_deref(), snapshot)
                .await
                .map_err(ArchiveError::Write)?
            {
                return Ok(());
            }
        }
        Err(ArchiveError::Conflict)
    }
}

pub(super) async fn restore<F>(
    store: &MetricsStore,
    read: impl FnMut() -> F,
    directory: impl Fn() -> Arc<Directory>,
    has_other_replica: bool,
) where
    F: Future<Output = Result<Option<Vec<u8>>, ClusterError>>,
{
    if store.has_history() {
        return;
    }
    let backoff = ConstantBuilder::new().with_delay(RETRY_INTERVAL).with_max_times(READ_RETRIES);
    let stored = match tokio::time::timeout(READ_TIME_LIMIT, read.retry(backoff)).await {
        Ok(Ok(None)) => return,
        Ok(Ok(Some(stored))) => Ok(stored),
        Ok(Err(error)) => Err(error.to_string()),
        Err(elapsed) => Err(elapsed.to_string()),
    };
    // A replica writes a checkpoint as soon as it serves, which is before it is ready. So a checkpoint
    // means a crash only if no other replica hands its history over.
    if has_other_replica && stored.as_deref().is_ok_and(is_checkpoint) {
        let deadline = tokio::time::Instant::now() + HANDOVER_WAIT;
        while !store.has_history() && tokio::time::Instant::now() < deadline {
            tokio::time::sleep(HANDOVER_POLL_INTERVAL).await;
        }
    }
    if store.has_history() {
        return;
    }
    let restored = stored
        .and_then(|stored| store.restore(&stored, &directory()).map_err(|error| error.to_string()));
    if let Err(error) = restored {
        store.note_loss();
        tracing::warn!("starting without the stored metrics: {error}");
    }
}

/// Only a failure that comes after the store has been packed lengthens the pause.
fn next_pause(last: Duration, interval: Duration, error: Option<&ArchiveError>) -> Duration {
    match error {
        Some(ArchiveError::Write(_) | ArchiveError::Conflict) => MAX_PAUSE.min(last * 2),
        Some(ArchiveError::Read(_) | ArchiveError::Snapshot(_)) | None => interval,
    }
}

fn members_of(directory: &Directory) -> BTreeMap<Namespace, String> {
    let uid = |namespace: &Namespace| {
        Some((namespace.clone(), directory.member(namespace)?.namespace_uid.clone()))
    };
    directory.namespaces().filter_map(uid).collect()
}

fn set_error(status: &SharedStatus, error: Option<String>) {
    status.send_if_modified(|status| {
        if status.metrics_error == error {
            return false;
        }
        if let Some(error) = &error {
            tracing::warn!("{error}");
        }
        status.metrics_error = error;
        true
    });
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_pause_doubles_up_to_its_limit_while_writes_fail_and_not_while_reads_do() {
        let after = |seconds, error| {
            next_pause(Duration::from_secs(seconds), Duration::from_secs(8), error).as_secs()
        };
        let refused = ClusterError::new("use the Secret", "refused");
        let write = ArchiveError::Write(refused.clone());
        let read = ArchiveError::Read(refused);
        assert_eq!([after(8, Some(&write)), after(256, Some(&write))], [16, 300]);
        assert_eq!([after(16, Some(&read)), after(16, None)], [8, 8]);
    }
}
