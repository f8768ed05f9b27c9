//! The controller for the kinds of document that select pods.
//!
//! A broken one keeps its last valid version, which is stored in its member. With none, a Policy or an
//! Egress allows nothing, and a Tracing sends nothing.

use std::{sync::Arc, time::Duration};

use borough_cluster::{
    Agent, MemberStore,
    model::{ConfigMap, Snapshot, set_error},
};
use borough_config::{Namespace, PlaneRef, document::Kind};
use serde::Serialize;
use tokio::sync::watch;

use super::{
    member_storage::MemberStorage,
    pipeline::{AdmissionResult, Documents},
    record::{Record, Records},
    store::{Contents, LastValidStore},
};
use crate::election::Election;

const RETRY_INTERVAL: Duration = Duration::from_secs(2);
/// How soon the ConfigMap is filled again after someone has emptied it.
const RESYNC_INTERVAL: Duration = Duration::from_secs(60);

/// Implemented by what a member stores of such a kind.
pub(crate) trait StoredKind: Contents {
    const KIND: Kind;
    const STORE: MemberStore;
    /// The name under which a failure of the store is among the member's errors.
    const JOB: &'static str;
    type Admitted;

    /// Returns one entry for each document, valid or not, and leaves the valid versions in `store`.
    fn admit(documents: &Documents, store: &LastValidStore<Self>) -> Vec<Self::Admitted>;

    fn admission(admitted: &Self::Admitted) -> &AdmissionResult;
}

/// Holds the records of one pass to a size in JSON.
#[derive(Default)]
pub(crate) struct SizeBudget {
    /// The size of the records that are in force so far. It is first summed when it is needed.
    bytes: Option<usize>,
}

/// Publishes the member's documents of one kind whenever they change. If the stored versions are
/// missing or cannot be decoded, a broken document has no earlier version and closes its target.
pub(crate) async fn keep_in_force<C: StoredKind>(
    plane: &PlaneRef,
    namespace: &Namespace,
    agent: &dyn Agent,
    election: &Election,
    snapshot: &watch::Sender<Snapshot>,
    publisher: &watch::Sender<Option<Arc<Vec<C::Admitted>>>>,
) -> ! {
    let store = LastValidStore::<C>::default();
    let storage = MemberStorage { namespace, agent, store: C::STORE };
    let mut snapshots = snapshot.subscribe();
    let mut terms = election.subscribe();
    loop {
        let config_maps = snapshots
            .wait_for(|snapshot| snapshot.config_maps.is_some())
            .await
            .map(|snapshot| config_maps_of(C::KIND, &snapshot))
            .expect("the member's worker holds the sender");
        let documents = Documents { plane, namespace, config_maps: &config_maps };
        let publish = || {
            let admitted = C::admit(&documents, &store);
            let rejections = admitted.iter().filter_map(|one| C::admission(one).rejection.as_ref());
            let has_rejections = rejections.clone().next().is_some();
            let has_broken = rejections.clone().any(|rejection| !rejection.keeps_earlier);
            // A broken document's last valid version may select other pods than its broken text
            // does, so it must wait for the store to be read.
            if store.has_loaded() || !has_broken {
                publisher.send_replace(Some(Arc::new(admitted)));
            }
            has_rejections
        };
        let mut has_rejections = publish();
        let sync = async {
            let loaded = store.load(&storage).await?;
            has_rejections = publish();
            store.save(&storage, loaded, election.is_writer()).await
        };
        let failure = sync.await.err();
        let awaits_writer = has_rejections && !election.is_writer();
        let pause =
            if failure.is_some() || awaits_writer { RETRY_INTERVAL } else { RESYNC_INTERVAL };
        set_error(snapshot, C::JOB, failure.map(|error| error.to_string()));
        let documents_changed = async {
            let has_changed =
                |snapshot: &Snapshot| config_maps_of(C::KIND, snapshot) != config_maps;
            let _ = snapshots.wait_for(has_changed).await;
        };
        tokio::select! {
            () = documents_changed => {}
            _ = terms.changed() => {}
            () = tokio::time::sleep(pause) => {}
        }
    }
}

/// As [`keep_in_force`], for a kind that many members do without. Until a member has such a document its
/// store is not read, and so costs the API server nothing.
pub(crate) async fn keep_in_force_once_used<C: StoredKind>(
    plane: &PlaneRef,
    namespace: &Namespace,
    agent: &dyn Agent,
    election: &Election,
    snapshot: &watch::Sender<Snapshot>,
    publisher: &watch::Sender<Option<Arc<Vec<C::Admitted>>>>,
) -> ! {
    let is_used = |snapshot: &Snapshot| !config_maps_of(C::KIND, snapshot).is_empty();
    let mut snapshots = snapshot.subscribe();
    let _ = snapshots.wait_for(|snapshot| snapshot.config_maps.is_some()).await;
    if !is_used(&snapshots.borrow()) {
        publisher.send_replace(Some(Arc::default()));
        let _ = snapshots.wait_for(is_used).await;
    }
    keep_in_force::<C>(plane, namespace, agent, election, snapshot, publisher).await
}

fn config_maps_of(kind: Kind, snapshot: &Snapshot) -> Vec<Arc<ConfigMap>> {
    let is_of_kind = |config_map: &&Arc<ConfigMap>| {
        config_map.document_ref().is_some_and(|reference| reference.kind == kind)
    };
    snapshot.documents().filter(is_of_kind).cloned().collect()
}

impl SizeBudget {
    /// Counts `record` in place of `last_valid`, unless all would then take more than `limit` bytes.
    pub(crate) fn try_take<R: Record + Serialize>(
        &mut self,
        limit: usize,
        record: &R,
        last_valid: Option<&R>,
        records: &Records<R>,
    ) -> bool {
        let size = |record: &R| serde_json::json!(record).to_string().len();
        let bytes = self.bytes.get_or_insert_with(|| records.values().map(size).sum());
        let total = *bytes - last_valid.map_or(0, size) + size(record);
        if total > limit {
            return false;
        }
        *bytes = total;
        true
    }
}
