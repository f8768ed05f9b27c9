//! Follows the documents of the plane's own namespace.

use std::sync::Arc;

use borough_cluster::model::{ConfigMap, Snapshot};
use tokio::sync::watch;

pub(crate) struct DocumentWatch {
    snapshots: watch::Receiver<Snapshot>,
    /// Records that came from another replica must be checked against the documents again.
    merges: watch::Receiver<u64>,
    seen: Option<Vec<Arc<ConfigMap>>>,
}

impl DocumentWatch {
    pub(crate) fn new(snapshots: watch::Receiver<Snapshot>, merges: watch::Receiver<u64>) -> Self {
        Self { snapshots, merges, seen: None }
    }

    /// Returns all the ConfigMaps: first when the namespace has been listed, and then whenever they
    /// need to be admitted again.
    pub(crate) async fn next(&mut self) -> Vec<Arc<ConfigMap>> {
        loop {
            let listed = listed_config_maps(&self.snapshots.borrow_and_update());
            if let Some(config_maps) = listed
                && self.seen.as_ref() != Some(&config_maps)
            {
                self.seen = Some(config_maps.clone());
                return config_maps;
            }
            tokio::select! {
                _ = self.snapshots.changed() => {}
                _ = self.merges.changed() => self.seen = None,
            }
        }
    }
}

fn listed_config_maps(snapshot: &Snapshot) -> Option<Vec<Arc<ConfigMap>>> {
    snapshot.is_synced().then(|| snapshot.documents().cloned().collect())
}
