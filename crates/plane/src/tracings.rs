//! Decides which of a member's Tracing documents are in force.
//!
//! Their last valid versions have a key of their own in the ConfigMap of the member's Policies. A release
//! that knows no such documents leaves that key alone.

#[cfg(test)]
mod tests;

use std::{sync::Arc, time::Duration};

use borough_cluster::{
    Agent, MemberStore,
    model::{ConfigMap, Snapshot, set_error},
};
use borough_config::{
    Namespace, PlaneRef,
    document::{Document, Flaw, Kind, TracingSpec},
};
use serde::{Deserialize, Serialize};
use tokio::sync::watch;

use crate::{
    directory::{AdmittedTracing, Tracings},
    documents::{
        Contents, Documents, LastValidStore, MemberStorage, Records, Rules, Source, Spec,
        adopt_records, merge_records,
    },
    election::Election,
};

const MAX_TRACINGS: usize = 20;
/// The most that all valid Tracings of a namespace may take as JSON. They share a ConfigMap's 1 MiB
/// with its other documents.
const MAX_BYTES: usize = 24 << 10;
const RETRY_INTERVAL: Duration = Duration::from_secs(2);
/// How soon the ConfigMap is filled again after someone has emptied it.
const RESYNC_INTERVAL: Duration = Duration::from_secs(60);

type TracingRecord = Spec<TracingSpec>;

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
struct StoredTracings {
    tracings: Records<TracingRecord>,
}

struct TracingRules;

/// Publishes the member's Tracings whenever they change.
pub(crate) async fn keep_in_force(
    plane: &PlaneRef,
    namespace: &Namespace,
    agent: &dyn Agent,
    election: &Election,
    snapshot: &watch::Sender<Snapshot>,
    publisher: &watch::Sender<Option<Arc<Tracings>>>,
) -> ! {
    let store = LastValidStore::<StoredTracings>::default();
    let storage = MemberStorage { namespace, agent, store: MemberStore::Tracings };
    let mut snapshots = snapshot.subscribe();
    let mut terms = election.subscribe();
    loop {
        let config_maps = snapshots
            .wait_for(|snapshot| snapshot.config_maps.is_some())
            .await
            .map(|snapshot| tracing_config_maps(&snapshot))
            .expect("the member's worker holds the sender");
        let documents = Documents { plane, namespace, config_maps: &config_maps };
        let publish = || {
            let tracings = admit(&documents, &store);
            let has_rejections =
                tracings.iter().any(|tracing| tracing.admission.rejection.is_some());
            // The store may have the last valid version of a rejected document.
            if store.has_loaded() || !has_rejections {
                publisher.send_replace(Some(Arc::new(tracings)));
            }
            has_rejections
        };
        let mut has_rejections = publish();
        // A member that does not trace costs the API server no request.
        let is_unused = config_maps.is_empty() && store.is_saved();
        let sync = async {
            let loaded = store.load(&storage).await?;
            has_rejections = publish();
            store.save(&storage, loaded, election.is_writer()).await
        };
        let failure = if is_unused { None } else { sync.await.err() };
        let awaits_writer = has_rejections && !election.is_writer();
        let pause =
            if failure.is_some() || awaits_writer { RETRY_INTERVAL } else { RESYNC_INTERVAL };
        set_error(snapshot, "tracings", failure.map(|error| error.to_string()));
        let tracings_changed = async {
            let _ =
                snapshots.wait_for(|snapshot| tracing_config_maps(snapshot) != config_maps).await;
        };
        tokio::select! {
            () = tracings_changed => {}
            _ = terms.changed() => {}
            () = tokio::time::sleep(pause), if !is_unused => {}
        }
    }
}

fn tracing_config_maps(snapshot: &Snapshot) -> Vec<Arc<ConfigMap>> {
    let is_tracing = |config_map: &&Arc<ConfigMap>| {
        config_map.document_ref().is_some_and(|reference| reference.kind == Kind::Tracing)
    };
    snapshot.documents().filter(is_tracing).cloned().collect()
}

/// Returns one entry for each Tracing, valid or not, and leaves the valid versions in `store`.
fn admit(documents: &Documents, store: &LastValidStore<StoredTracings>) -> Tracings {
    store.adopt(documents);
    let admission = documents.admit(TracingRules, &store.current().tracings);
    store.change(|stored| stored.tracings = admission.records);
    let tracings = admission.documents.iter().map(|document| AdmittedTracing {
        name: document.source.reference.name.clone(),
        in_force: document.in_force().map(|Spec(spec)| spec.clone()),
        admission: document.result(),
    });
    tracings.collect()
}

fn size_of_record(record: &TracingRecord) -> usize {
    serde_json::json!(record).to_string().len()
}

impl Rules for TracingRules {
    const KIND: Kind = Kind::Tracing;
    type Record = TracingRecord;

    /// The member can write its stored records.
    fn keeps(&self, Spec(spec): &TracingRecord) -> bool {
        spec.check().is_ok()
    }

    fn accept(
        &mut self,
        source: &Source,
        last_valid: Option<&TracingRecord>,
        records: &Records<TracingRecord>,
    ) -> Result<TracingRecord, Flaw> {
        let Document::Tracing(tracing) = source.parse()? else { return Err(source.wrong_kind()) };
        if last_valid.is_none() && records.len() >= MAX_TRACINGS {
            return Err(Flaw::new(&[], format!("a namespace can have {MAX_TRACINGS} Tracings")));
        }
        let record = Spec(tracing.spec.clone());
        let in_force: usize = records.values().map(size_of_record).sum();
        if in_force - last_valid.map_or(0, size_of_record) + size_of_record(&record) > MAX_BYTES {
            let limit = MAX_BYTES >> 10;
            let problem = format!("the Tracings of a namespace may have {limit} KiB in all");
            return Err(Flaw::new(&[], problem));
        }
        Ok(record)
    }
}

impl Contents for StoredTracings {
    const VERSION: u32 = 1;
    const IS_STORED_WHEN_EMPTY: bool = false;

    fn merge(&mut self, before: &Self, stored: &Self) {
        merge_records(&mut self.tracings, &before.tracings, &stored.tracings);
    }

    fn adopt(&mut self, stored: &Self, exists: &dyn Fn(&str) -> bool) {
        adopt_records(&mut self.tracings, &stored.tracings, exists);
    }
}
