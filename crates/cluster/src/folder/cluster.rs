//! The folder as a plane sees it.

use std::{
    collections::BTreeMap,
    fs::{self, File},
    path::Path,
    sync::Arc,
    time::Duration,
};

use borough_api::Token;
use borough_config::{
    Namespace, ObjectUid, PlaneRef, Right, Role, TemplateName, TrustRecord, TrustRecordError, ports,
};
use k8s_openapi::api::{
    core::v1::{self as core, ConfigMap, Pod, Service, ServiceAccount},
    discovery::v1::EndpointSlice,
};
use kube::ResourceExt;
use tokio::sync::watch;

use super::{Folder, lock, manifests::Objects, read_if_there, replace};
use crate::{
    budget::Budget,
    error::ClusterError,
    interface::{Agent, Cluster, Consent, Event, Lease, Review, Workloads},
    json_filter::JsonFilter,
    ledger::Ledger,
    model::{
        Account, Followed, GrpcRoute, HttpRoute, ObjectRef, Observed, RealRoute, Snapshot,
        set_error,
    },
    objects::{self, Failure},
    signing_keys::SigningKeys,
    store::{MemberStore, Store},
};

const ROUTE_STATUS_FILE: &str = "status.json";
const POLL_INTERVAL: Duration = Duration::from_millis(100);

pub(super) struct FolderCluster {
    pub(super) folder: Folder,
    pub(super) plane: PlaneRef,
}

struct FolderAgent {
    folder: Folder,
    plane: PlaneRef,
    namespace: Namespace,
}

impl FolderCluster {
    /// Reads the Lease under a lock, which is held until the returned file is dropped.
    fn locked_lease(&self) -> Result<(Lease, File), ClusterError> {
        let path = self.folder.lease_file(&self.plane);
        let lock = lock(path.parent().unwrap_or(&path))?;
        let text = String::from_utf8_lossy(&read_if_there(&path)?.unwrap_or_default()).into_owned();
        let (version, holder) = text.split_once(' ').unwrap_or_default();
        Ok((
            Lease { holder: (!holder.is_empty()).then(|| holder.into()), version: version.into() },
            lock,
        ))
    }
}

/// Returns false, and writes nothing, if the file no longer holds what was `read`.
fn swap(path: &Path, read: Option<&[u8]>, content: &[u8]) -> Result<bool, ClusterError> {
    let _lock = lock(path.parent().unwrap_or(path))?;
    let written = (read_if_there(path)?.as_deref() == read).then(|| replace(path, content));
    written.transpose().map(|written| written.is_some())
}

#[async_trait::async_trait]
impl Cluster for FolderCluster {
    async fn signing_keys(&self) -> Result<SigningKeys, ClusterError> {
        self.folder.public_keys()
    }

    async fn review_token(
        &self,
        token: &Token,
        right: Right,
        namespace: &Namespace,
    ) -> Result<Review, ClusterError> {
        let Some(user) = self.folder.user_of(token)? else { return Ok(Review::Unauthenticated) };
        let allowed = self.folder.allows(&user, &[], &self.plane, namespace, right.role())?;
        Ok(Review::Known { user, allowed })
    }

    async fn read_store(&self, store: Store) -> Result<Option<Vec<u8>>, ClusterError> {
        read_if_there(&self.folder.store_file(&self.plane, store))
    }

    async fn write_store(&self, store: Store, content: &[u8]) -> Result<(), ClusterError> {
        replace(&self.folder.store_file(&self.plane, store), content)
    }

    async fn swap_state(&self, read: Option<&[u8]>, content: &[u8]) -> Result<bool, ClusterError> {
        swap(&self.folder.store_file(&self.plane, Store::State), read, content)
    }

    async fn read_metrics(&self) -> Result<Option<Vec<u8>>, ClusterError> {
        read_if_there(&self.folder.metrics_file(&self.plane))
    }

    async fn swap_metrics(
        &self,
        read: Option<&[u8]>,
        content: &[u8],
    ) -> Result<bool, ClusterError> {
        swap(&self.folder.metrics_file(&self.plane), read, content)
    }

    async fn read_lease(&self) -> Result<Lease, ClusterError> {
        Ok(self.locked_lease()?.0)
    }

    async fn write_lease(&self, read: &Lease, holder: Option<&str>) -> Result<bool, ClusterError> {
        let (current, _lock) = self.locked_lease()?;
        let next = format!(
            "{} {}",
            current.version.parse::<u64>().unwrap_or_default() + 1,
            holder.unwrap_or_default()
        );
        let written = (current == *read)
            .then(|| replace(&self.folder.lease_file(&self.plane), next.as_bytes()));
        written.transpose().map(|written| written.is_some())
    }

    fn lease_duration(&self) -> Duration {
        30 * POLL_INTERVAL
    }

    fn control_address(&self, plane: &PlaneRef) -> String {
        let api = fs::read_to_string(self.folder.address_file(plane)).unwrap_or_default();
        format!("{}:{}", api.rsplit_once(':').unwrap_or_default().0, ports::CONTROL)
    }

    fn consent_interval(&self) -> Duration {
        2 * POLL_INTERVAL
    }

    fn objects_in(&self, _: &Namespace) -> Option<Arc<dyn objects::Objects>> {
        None
    }

    fn agent(&self, member: &Namespace) -> Result<Arc<dyn Agent>, ClusterError> {
        let folder = self.folder.clone();
        let plane = self.plane.clone();
        Ok(Arc::new(FolderAgent { folder, plane, namespace: member.clone() }))
    }
}

#[async_trait::async_trait]
impl Agent for FolderAgent {
    /// If the folder has no Namespace object for this namespace, its name serves as its UID.
    async fn log_in(&self, pinned: Option<&ObjectUid>) -> Result<Consent, ClusterError> {
        let Self { folder, plane, namespace } = self;
        let user =
            format!("system:serviceaccount:{}:{}", plane.namespace, plane.object_name(Role::Plane));
        if !folder.allows(&user, &[], plane, namespace, Role::Agent)? {
            return Ok(Consent::NOT_ENROLLED);
        }
        let objects = folder.objects(namespace)?;
        let agent = plane.object_name(Role::Agent);
        if !objects.of_kind::<ServiceAccount>()?.iter().any(|account| account.name_any() == agent) {
            return Ok(Consent::NO_ACCOUNT);
        }
        let uid = objects.of_kind::<core::Namespace>()?.pop().and_then(|object| object.uid());
        let uid = uid.as_deref().unwrap_or(namespace.as_str()).parse();
        Ok(Consent::of(
            uid.map_err(|error| ClusterError::new("read the namespace", error))?,
            pinned,
        ))
    }

    async fn follow(&self, snapshot: &watch::Sender<Snapshot>) {
        let mut seen = None;
        loop {
            let mirrored = async {
                let objects = self.folder.objects(&self.namespace)?;
                if seen.as_ref() != Some(&objects) {
                    let mut current = lists(&objects).await?;
                    snapshot.send_modify(|last| {
                        let of_jobs = last.errors.iter();
                        let of_jobs = of_jobs.filter(|(job, _)| !last.breaches.contains_key(*job));
                        current.errors.extend(of_jobs.map(|(job, error)| (*job, error.clone())));
                        *last = current;
                    });
                    seen = Some(objects);
                }
                Ok::<_, ClusterError>(())
            };
            let mirrored = mirrored.await;
            set_error(snapshot, "folder", mirrored.err().map(|error| error.to_string()));
            tokio::time::sleep(POLL_INTERVAL).await;
        }
    }

    async fn read_trust(&self) -> Result<Result<TrustRecord, TrustRecordError>, ClusterError> {
        Ok(self.folder.read_trust(&self.plane, &self.namespace))
    }

    async fn publish_trust(&self, record: &TrustRecord) -> Result<(), ClusterError> {
        let dir = self.folder.trust_dir(&self.plane, &self.namespace);
        // The keys are written in reverse order, so that a reader who finds the format and the
        // lineage also finds the roots.
        record
            .to_data()
            .iter()
            .rev()
            .try_for_each(|(key, value)| replace(&dir.join(key), value.as_bytes()))
    }

    async fn read_stored(&self, store: MemberStore) -> Result<Option<String>, ClusterError> {
        let stored =
            read_if_there(&self.folder.trust_dir(&self.plane, &self.namespace).join(store.key()))?;
        Ok(stored.map(|bytes| String::from_utf8_lossy(&bytes).into_owned()))
    }

    async fn swap_stored(
        &self,
        store: MemberStore,
        read: Option<&[u8]>,
        text: &str,
    ) -> Result<bool, ClusterError> {
        let path = self.folder.trust_dir(&self.plane, &self.namespace).join(store.key());
        swap(&path, read, text.as_bytes())
    }

    /// Only a folder's owner edits its manifests, so the status goes into a file beside the Events.
    async fn write_route_status(
        &self,
        route: &RealRoute,
        parents: &[serde_json::Value],
    ) -> Result<(), ClusterError> {
        let events = self.folder.events_file(&self.namespace, &route.object.name);
        let status = serde_json::json!({"parents": parents}).to_string();
        replace(&events.with_file_name(ROUTE_STATUS_FILE), status.as_bytes())
    }

    async fn review_account(&self, account: &Account, right: Right) -> Result<bool, ClusterError> {
        self.folder.allows(
            &account.to_string(),
            &account.groups(),
            &self.plane,
            &self.namespace,
            right.role(),
        )
    }

    /// A folder has no controller that would make pods of workloads, so there is nothing to inject.
    async fn workloads(&self) -> Result<Option<Arc<dyn Workloads>>, ClusterError> {
        Ok(None)
    }

    /// The plane writes no objects in a folder: only its owner edits it, and it has no garbage
    /// collector.
    fn objects(&self) -> Option<Arc<dyn objects::Objects>> {
        None
    }

    async fn objects_as(&self, _: &TemplateName) -> Result<Arc<dyn objects::Objects>, Failure> {
        Err(Failure { code: None, message: "a Template needs a real cluster".into() })
    }

    async fn record_event(&self, about: &ObjectRef, event: &Event) -> Result<(), ClusterError> {
        let path = self.folder.events_file(&self.namespace, &about.name);
        let mut lines = read_if_there(&path)?.unwrap_or_default();
        let kind = if event.is_warning { "Warning" } else { "Normal" };
        lines.extend(format!("{kind} {} {}\n", event.reason, event.message).bytes());
        replace(&path, &lines)
    }
}

async fn lists(objects: &Objects) -> Result<Snapshot, ClusterError> {
    let mut snapshot = Snapshot::default();
    list::<Pod>(objects, &mut snapshot).await?;
    list::<Service>(objects, &mut snapshot).await?;
    list::<EndpointSlice>(objects, &mut snapshot).await?;
    list::<ConfigMap>(objects, &mut snapshot).await?;
    list::<HttpRoute>(objects, &mut snapshot).await?;
    list::<GrpcRoute>(objects, &mut snapshot).await?;
    Ok(snapshot)
}

/// Keeps the same fields as a real cluster's list, within the same limits for one member.
async fn list<K: Followed>(objects: &Objects, snapshot: &mut Snapshot) -> Result<(), ClusterError> {
    let share = Budget::default().share();
    let mut ledger = Ledger::<K>::default();
    let mut listed = BTreeMap::new();
    for object in objects.unparsed(K::KIND) {
        let metadata = &object["metadata"];
        if K::LABEL.is_some_and(|label| metadata["labels"].get(label).is_none()) {
            continue;
        }
        let json = object.to_string();
        let observed = Observed::read(&mut JsonFilter::new(json.as_bytes())).await;
        let observed = observed.map_err(|error| {
            ClusterError::new(format!("read the {} {}", K::KIND, metadata["name"]), error)
        })?;
        if let Err(breach) = ledger.put(&mut listed, observed, &share) {
            breach.report::<K>(snapshot);
            return Ok(());
        }
    }
    *K::slot_in(snapshot) = Some(listed);
    ledger.report(snapshot);
    Ok(())
}
