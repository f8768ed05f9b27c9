//! Runs a member's Rollouts: judges each canary by the metrics, and moves its weight.
//!
//! Every replica judges, and the writer stores its decisions in the member. All replicas serve what
//! is stored, so they agree, and a restart repeats no step. Only a rollback is served before it is
//! stored, so that it happens even while Kubernetes cannot be written.

mod evidence;
mod judge;
mod report;
mod run;
mod store;
mod tracker;

use std::{
    collections::HashMap,
    sync::Arc,
    time::{Duration, SystemTime},
};

use borough_cluster::{
    Agent, ClusterError, MemberStore,
    model::{ConfigMap, Snapshot, set_error},
};
use borough_config::{Namespace, document::Kind};
use tokio::{sync::watch, time::Instant};

use self::{
    report::Subject,
    store::{MAX_ROLLOUTS, RolloutRules, StoredRollouts},
    tracker::{Surroundings, Tracker},
};
use crate::{
    audit::{Audit, RolloutChange},
    config::Config,
    controller_status::{RolloutReport, SharedStatus},
    directory::{DirectoryReader, Split},
    documents::{Documents, LastValidStore, MemberStorage},
    election::Election,
    metrics::store::MetricsStore,
};

const JUDGING_INTERVAL: Duration = Duration::from_millis(500);
/// How often the other replicas read the store while a run is under way. They also read it at once
/// when their own judging expects a change.
const FOLLOWING_INTERVAL: Duration = Duration::from_secs(1);
const RETRY_INTERVAL: Duration = Duration::from_secs(2);
/// How soon the ConfigMap is filled again after someone has emptied it.
const RESYNC_INTERVAL: Duration = Duration::from_secs(30);

pub(crate) struct RolloutController {
    pub(crate) config: Arc<Config>,
    pub(crate) election: Arc<Election>,
    pub(crate) audit: Arc<Audit>,
    pub(crate) directory: DirectoryReader,
    pub(crate) metrics: Arc<MetricsStore>,
    pub(crate) status: SharedStatus,
}

/// `None` until the member's stored runs have been read, or it is known to have no Rollout.
pub(crate) type Splits = Option<Vec<Split>>;

/// The Rollouts of one member.
struct MemberRollouts<'a> {
    controller: &'a RolloutController,
    namespace: &'a Namespace,
    publisher: &'a watch::Sender<Splits>,
    /// Its current records are proposals. Only the stored ones are served.
    store: LastValidStore<StoredRollouts>,
    /// By the ID of each Rollout's ConfigMap.
    trackers: HashMap<String, Tracker>,
}

pub(crate) async fn keep_judging(
    controller: &RolloutController,
    namespace: &Namespace,
    agent: &dyn Agent,
    snapshot: &watch::Sender<Snapshot>,
    publisher: &watch::Sender<Splits>,
) -> ! {
    let election = &controller.election;
    let storage = MemberStorage { namespace, agent, store: MemberStore::Rollouts };
    let mut rollouts = MemberRollouts {
        controller,
        namespace,
        publisher,
        store: LastValidStore::default(),
        trackers: HashMap::new(),
    };
    let mut snapshots = snapshot.subscribe();
    let mut terms = election.subscribe();
    let mut next_sync = Instant::now();
    let mut is_failing = false;
    loop {
        let config_maps = snapshots
            .wait_for(|snapshot| snapshot.config_maps.is_some() || snapshot.cannot_list_documents())
            .await
            .map(|snapshot| snapshot.config_maps.is_some().then(|| rollout_config_maps(&snapshot)))
            .expect("the member's worker holds the sender");
        let Some(config_maps) = config_maps else {
            rollouts.serve_stored(&storage).await;
            tokio::time::sleep(RETRY_INTERVAL).await;
            continue;
        };
        // A member that has no Rollout costs no request.
        let is_idle = config_maps.is_empty() && rollouts.stored() == StoredRollouts::default();
        if is_idle {
            rollouts.reconcile(&config_maps);
            set_error(snapshot, "rollouts", None);
            next_sync = Instant::now();
        } else if Instant::now() >= next_sync {
            let failure = rollouts.sync(&storage, &config_maps).await.err();
            is_failing = failure.is_some();
            next_sync = Instant::now() + rollouts.time_to_next_sync(is_failing);
            set_error(snapshot, "rollouts", failure.map(|error| error.to_string()));
        } else {
            rollouts.reconcile(&config_maps);
            if !rollouts.store.is_saved() && !is_failing {
                next_sync = Instant::now();
                continue;
            }
        }
        let rollouts_changed = async {
            let _ =
                snapshots.wait_for(|snapshot| rollout_config_maps(snapshot) != config_maps).await;
        };
        tokio::select! {
            () = rollouts_changed => {}
            _ = terms.changed() => next_sync = Instant::now(),
            () = tokio::time::sleep(JUDGING_INTERVAL), if !is_idle => {}
        }
    }
}

fn rollout_config_maps(snapshot: &Snapshot) -> Vec<Arc<ConfigMap>> {
    let is_rollout = |config_map: &&Arc<ConfigMap>| {
        config_map.document_ref().is_some_and(|reference| reference.kind == Kind::Rollout)
    };
    snapshot.documents().filter(is_rollout).cloned().collect()
}

impl MemberRollouts<'_> {
    fn stored(&self) -> StoredRollouts {
        self.store.subscribe_to_stored().borrow().clone()
    }

    /// Reads the store, judges by what it holds, and stores the result if this replica writes.
    async fn sync(
        &mut self,
        storage: &MemberStorage<'_>,
        config_maps: &[Arc<ConfigMap>],
    ) -> Result<(), ClusterError> {
        let loaded = self.store.load(storage).await;
        let changes = self.reconcile(config_maps);
        let is_writer = self.controller.election.is_writer();
        self.store.save(storage, loaded?, is_writer).await?;
        if is_writer && !changes.is_empty() {
            for change in &changes {
                self.controller.audit.rollout_changed(self.namespace, change);
            }
            self.reconcile(config_maps);
        }
        Ok(())
    }

    /// Keeps the stored weights in force while the member's documents cannot be listed.
    async fn serve_stored(&self, storage: &MemberStorage<'_>) {
        if self.store.load(storage).await.is_ok() && !self.store.is_unreadable() {
            let stored = self.stored();
            let records = stored.rollouts.values().filter(|record| record.has_valid_name());
            self.publish(records.map(|record| record.split(record.run.as_ref())).collect());
        }
    }

    fn publish(&self, mut splits: Vec<Split>) {
        // Records that were adopted from the store have not been counted against the limit.
        splits.truncate(MAX_ROLLOUTS);
        let splits = Some(splits);
        self.publisher.send_if_modified(|known| std::mem::replace(known, splits) != *known);
    }

    fn time_to_next_sync(&self, is_failing: bool) -> Duration {
        let stored = self.stored();
        let mut runs = stored.rollouts.values().filter_map(|record| record.run.as_ref());
        if is_failing {
            RETRY_INTERVAL
        } else if !self.controller.election.is_writer() && runs.any(|run| run.outcome.is_none()) {
            FOLLOWING_INTERVAL
        } else {
            RESYNC_INTERVAL
        }
    }

    /// Admits the documents, judges each Rollout, and publishes the splits and the reports. Returns
    /// how the proposed runs differ from the stored ones.
    fn reconcile(&mut self, config_maps: &[Arc<ConfigMap>]) -> Vec<RolloutChange> {
        let RolloutController { config, election, directory, metrics, status, .. } =
            self.controller;
        let namespace = self.namespace;
        let documents = Documents { plane: &config.plane, namespace, config_maps };
        self.store.adopt(&documents);
        let mut admission = documents.admit(RolloutRules, &self.store.current().rollouts);
        self.trackers.retain(|id, _| admission.records.contains_key(id));

        let stored = self.stored();
        let directory = directory.current();
        let surroundings = Surroundings {
            namespace,
            directory: &directory,
            metrics,
            is_in_charge: !election.another_writes(),
            now: SystemTime::now(),
        };
        let mut splits = Vec::new();
        let mut reports = Vec::new();
        let mut changes = Vec::new();
        for document in &admission.documents {
            let config_map = &document.source.config_map;
            let id = config_map.id();
            let rejection = document.result().rejection.map(|rejection| rejection.cause);
            let Some(record) = admission.records.get_mut(&id) else {
                let status = report::rejected(&document.source, rejection.unwrap_or_default());
                reports.push(RolloutReport { config_map: config_map.clone(), status });
                continue;
            };
            let stored_run = stored.run_of(&id, &record.spec);
            let tracker = self.trackers.entry(id).or_default();
            let judged = tracker.judge(record, stored_run, &config_map.commands, &surroundings);
            changes.extend(judged.change(record, stored_run));
            let subject = Subject { config_map, rejection, surroundings: &surroundings };
            if let Some(status) =
                report::status(subject, &judged, tracker.calls(), &status.borrow())
            {
                reports.push(RolloutReport { config_map: config_map.clone(), status });
            }
            record.run = judged.proposed;
            splits.push(judged.split);
        }

        self.store.change(|current| current.rollouts = admission.records);
        // Without the stored runs, every canary would lose its weight.
        if config_maps.is_empty() || self.store.has_loaded() {
            self.publish(splits);
        }
        status.send_if_modified(|status| status.set_rollouts(namespace, reports));
        changes
    }
}
