//! Decides which of a member's routes and Faults are in force. The directory compiles them.
//!
//! Their last valid versions are stored in that member, beside those of its Policies.

mod admit;
mod real_status;
mod sources;
#[cfg(test)]
mod tests;

use std::{sync::Arc, time::Duration};

use borough_cluster::{
    Agent, MemberStore,
    model::{Snapshot, set_error},
};
use borough_config::{Namespace, PlaneRef};
use tokio::{sync::watch, time::Instant};

pub(crate) use self::real_status::StatusWriter;
use self::{
    admit::{StoredRoutes, admit},
    sources::Sources,
};
use crate::{
    directory::AdmittedRoutes,
    documents::{Documents, LastValidStore, MemberStorage},
    election::Election,
};

/// How long a plane that starts holds a member back for a request that has not been answered.
const PATIENCE: Duration = Duration::from_secs(12);
const RETRY_INTERVAL: Duration = Duration::from_secs(2);
/// How soon the stored versions are written again after someone has removed them.
const RESYNC_INTERVAL: Duration = Duration::from_secs(60);

struct Controller<'a> {
    plane: &'a PlaneRef,
    namespace: &'a Namespace,
    snapshot: &'a watch::Sender<Snapshot>,
    publisher: &'a watch::Sender<Option<Arc<AdmittedRoutes>>>,
    store: LastValidStore<StoredRoutes>,
    patient_until: Instant,
}

/// Publishes the member's routes whenever they change. It publishes nothing until it knows them, as
/// proxies would otherwise drop those that they have.
pub(crate) async fn keep_in_force(
    plane: &PlaneRef,
    namespace: &Namespace,
    agent: &dyn Agent,
    election: &Election,
    snapshot: &watch::Sender<Snapshot>,
    publisher: &watch::Sender<Option<Arc<AdmittedRoutes>>>,
) -> ! {
    let store = LastValidStore::default();
    let patient_until = Instant::now() + PATIENCE;
    let controller = Controller { plane, namespace, snapshot, publisher, store, patient_until };
    // The two run side by side, so that a slow write never holds up the next change of a route.
    tokio::select! {
        never = controller.keep_admitting() => never,
        never = controller.keep_stored(agent, election) => never,
    }
}

impl Controller<'_> {
    async fn keep_admitting(&self) -> ! {
        let mut snapshots = self.snapshot.subscribe();
        loop {
            let sources = Sources::of(&snapshots.borrow_and_update());
            let is_patient = self.is_patient();
            self.publish(&sources);
            let changed = async {
                let _ = snapshots.wait_for(|snapshot| Sources::of(snapshot) != sources).await;
            };
            tokio::select! {
                () = changed => {}
                () = tokio::time::sleep_until(self.patient_until), if is_patient => {}
            }
        }
    }

    async fn keep_stored(&self, agent: &dyn Agent, election: &Election) -> ! {
        let storage =
            MemberStorage { namespace: self.namespace, agent, store: MemberStore::Routes };
        let mut published = self.publisher.subscribe();
        let mut terms = election.subscribe();
        loop {
            published.mark_unchanged();
            let sync = async {
                let loaded = self.store.load(&storage).await?;
                let sources = Sources::of(&self.snapshot.borrow());
                // Until the routes are known the store holds none, and a write would erase the stored ones.
                let may_write = self.publish(&sources) && election.is_writer();
                published.mark_unchanged();
                self.store.save(&storage, loaded, may_write).await
            };
            let failure = sync.await.err();
            let awaits_writer = !election.is_writer()
                && self.publisher.borrow().as_deref().is_some_and(has_rejections);
            let pause =
                if failure.is_some() || awaits_writer { RETRY_INTERVAL } else { RESYNC_INTERVAL };
            set_error(self.snapshot, "routes", failure.map(|error| error.to_string()));
            tokio::select! {
                _ = published.changed() => {}
                _ = terms.changed() => {}
                () = tokio::time::sleep(pause) => {}
            }
        }
    }

    /// Returns false if the routes are not known yet.
    fn publish(&self, sources: &Sources) -> bool {
        if self.store.is_unreadable() && sources.has_failed_unlisted() {
            return false;
        }
        let stored = self.store.subscribe_to_stored().borrow().clone();
        let stored = self.store.has_loaded().then_some(&stored);
        let Some(config_maps) = sources.or_stored(stored, self.is_patient()) else { return false };
        let documents =
            Documents { plane: self.plane, namespace: self.namespace, config_maps: &config_maps };
        let routes = admit(&documents, &self.store);
        let is_first = self.publisher.borrow().is_none();
        // A rejected route's last valid version may be in the store.
        if is_first && stored.is_none() && has_rejections(&routes) && self.is_patient() {
            return false;
        }
        self.publisher.send_if_modified(|published| {
            let has_changed = published.as_deref() != Some(&routes);
            if has_changed {
                *published = Some(Arc::new(routes));
            }
            has_changed
        });
        true
    }

    fn is_patient(&self) -> bool {
        Instant::now() < self.patient_until
    }
}

fn has_rejections(routes: &AdmittedRoutes) -> bool {
    routes.admissions.iter().any(|admission| admission.rejection.is_some())
}
