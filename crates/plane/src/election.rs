//! Elects the replica that writes to Kubernetes. All replicas work out the same state, and any of
//! them answers requests.
//!
//! No clock is compared with another's: a Lease has expired when it was seen unchanged for its
//! whole duration.

use std::sync::Arc;

use borough_cluster::{Cluster, ClusterError, Lease};
use parking_lot::Mutex;
use tokio::{sync::watch, time::Instant};

pub(crate) struct Election {
    replica: String,
    cluster: Arc<dyn Cluster>,
    state: Mutex<State>,
    /// Counts the times that this replica has become the writer.
    terms: watch::Sender<u64>,
}

#[derive(Default)]
struct State {
    /// The Lease as last read, and when this replica first saw that version.
    seen: Option<(Lease, Instant)>,
    last_read: Option<Instant>,
    writes_until: Option<Instant>,
    error: Option<String>,
}

impl Election {
    pub(crate) fn new(replica: &str, cluster: &Arc<dyn Cluster>) -> Self {
        Self {
            replica: replica.to_owned(),
            cluster: cluster.clone(),
            state: Mutex::default(),
            terms: watch::Sender::new(0),
        }
    }

    pub(crate) fn is_writer(&self) -> bool {
        self.state.lock().writes_until.is_some_and(|until| Instant::now() < until)
    }

    /// The holder of a Lease that has not run out.
    pub(crate) fn writer(&self) -> Option<String> {
        let (lease, since) = self.state.lock().seen.clone()?;
        lease.holder.filter(|_| since.elapsed() < self.cluster.lease_duration())
    }

    pub(crate) fn another_writes(&self) -> bool {
        self.writer().is_some_and(|writer| writer != self.replica)
    }

    pub(crate) fn error(&self) -> Option<String> {
        self.state.lock().error.clone()
    }

    /// When the API server last answered a read of the Lease.
    pub(crate) fn last_read(&self) -> Option<Instant> {
        self.state.lock().last_read
    }

    /// Changes when this replica becomes the writer.
    pub(crate) fn subscribe(&self) -> watch::Receiver<u64> {
        self.terms.subscribe()
    }

    pub(crate) async fn keep_campaigning(&self) -> ! {
        loop {
            tokio::time::sleep(self.cluster.lease_duration() / 5).await;
            self.campaign().await;
        }
    }

    /// Takes the Lease if it is free, or renews it. A replica that restarts finds it under its own name.
    pub(crate) async fn campaign(&self) {
        let began = Instant::now();
        let was_writer = self.is_writer();
        let is_held = self.record_outcome(async {
            let lease = self.read().await?;
            Ok(!self.another_writes()
                && self.cluster.write_lease(&lease, Some(&self.replica)).await?)
        });
        let Some(is_held) = is_held.await else { return };
        let mut state = self.state.lock();
        // The writer stops writing well before another replica could take the Lease.
        state.writes_until = is_held.then(|| began + self.cluster.lease_duration() * 2 / 3);
        if is_held {
            state.seen =
                Some((Lease { holder: Some(self.replica.clone()), version: String::new() }, began));
        }
        if is_held && !was_writer {
            tracing::info!(replica = self.replica, "this replica writes");
            self.terms.send_modify(|terms| *terms += 1);
        }
    }

    /// Gives up the Lease, so that another replica can take over at once.
    pub(crate) async fn release_lease(&self) {
        self.state.lock().writes_until = None;
        self.record_outcome(async {
            let lease = self.read().await?;
            Ok(lease.holder.as_ref() == Some(&self.replica)
                && self.cluster.write_lease(&lease, None).await?)
        })
        .await;
    }

    async fn read(&self) -> Result<Lease, ClusterError> {
        let lease = self.cluster.read_lease().await?;
        let State { seen, last_read, .. } = &mut *self.state.lock();
        *last_read = Some(Instant::now());
        if seen.as_ref().is_none_or(|(before, _)| *before != lease) {
            *seen = Some((lease.clone(), Instant::now()));
        }
        Ok(lease)
    }

    async fn record_outcome(
        &self,
        attempt: impl Future<Output = Result<bool, ClusterError>>,
    ) -> Option<bool> {
        let outcome = attempt.await.map_err(|error| error.to_string());
        let before = std::mem::replace(&mut self.state.lock().error, outcome.clone().err());
        if let (Err(error), None) = (&outcome, before) {
            tracing::warn!("{error}");
        }
        outcome.ok()
    }
}

#[cfg(test)]
mod tests {
    use borough_cluster::folder::Folder;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn one_writes_until_it_stands_aside_or_falls_silent_and_never_two() {
        let dir = tempfile::tempdir().unwrap();
        let cluster = Folder::create(dir.path()).unwrap().cluster("shop/main".parse().unwrap());
        let [first, second] = ["first", "second"].map(|name| Election::new(name, &cluster));
        let writers = || [first.is_writer(), second.is_writer()];
        let step = cluster.lease_duration() / 5;
        for _ in 0..20 {
            first.campaign().await;
            second.campaign().await;
            assert_eq!(writers(), [true, false]);
            tokio::time::advance(step).await;
        }

        let mut seen = Vec::new();
        for _ in 0..6 {
            second.campaign().await;
            seen.push(writers());
            tokio::time::advance(step).await;
        }
        seen.dedup();
        assert_eq!(seen, [[true, false], [false, false], [false, true]]);
        first.campaign().await;
        first.release_lease().await;
        assert_eq!((writers(), first.writer()), ([false, true], Some("second".into())));

        second.release_lease().await;
        first.campaign().await;
        assert_eq!(writers(), [true, false]);
        let restarted = Election::new("first", &cluster);
        restarted.campaign().await;
        assert!(restarted.is_writer());
    }
}
