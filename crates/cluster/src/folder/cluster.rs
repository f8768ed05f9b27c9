//! The folder as a plane sees it.

use std::{fs, io, sync::Arc, time::Duration};

use borough_api::Token;
use borough_config::{Namespace, PlaneRef, Right, TrustRecord, TrustRecordError};
use k8s_openapi::api::{
    core::v1::{Pod, Service},
    discovery::v1::EndpointSlice,
};
use kube::ResourceExt;
use tokio::sync::watch;

use super::{
    Folder, file_error,
    manifests::{Files, Objects},
    replace, stage,
};
use crate::{
    Agent, Cluster, ClusterError, Review,
    model::{Account, Followed, Listed, Snapshot},
    tokens::SigningKeys,
};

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

#[async_trait::async_trait]
impl Cluster for FolderCluster {
    async fn signing_keys(&self) -> Result<SigningKeys, ClusterError> {
        self.folder.public_keys()
    }

    async fn read_ca(&self) -> Result<Option<Vec<u8>>, ClusterError> {
        let path = self.folder.ca_file(&self.plane);
        match fs::read(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            read => read.map(Some).map_err(file_error("read", &path)),
        }
    }

    async fn initialize_ca(&self, candidate: Vec<u8>) -> Result<Vec<u8>, ClusterError> {
        let path = self.folder.ca_file(&self.plane);
        match stage(&path, &candidate).and_then(|file| Ok(file.persist_noclobber(&path)?)) {
            Err(error) if error.kind() != io::ErrorKind::AlreadyExists => {
                Err(file_error("write", &path)(error))
            }
            _ => fs::read(&path).map_err(file_error("read", &path)),
        }
    }

    async fn review_token(
        &self,
        token: &Token,
        right: Right,
        namespace: &Namespace,
    ) -> Result<Review, ClusterError> {
        let Some(user) = self.folder.user_of(token)? else { return Ok(Review::Unauthenticated) };
        let allowed = self.folder.allows(&user, &[], &self.plane, namespace, right)?;
        Ok(Review::Known { user, allowed })
    }

    fn agent(&self, member: &Namespace) -> Result<Arc<dyn Agent>, ClusterError> {
        let (folder, plane) = (self.folder.clone(), self.plane.clone());
        Ok(Arc::new(FolderAgent { folder, plane, namespace: member.clone() }))
    }
}

#[async_trait::async_trait]
impl Agent for FolderAgent {
    async fn follow(&self, snapshot: &watch::Sender<Snapshot>) {
        let mut seen = None;
        loop {
            let files = self.folder.files();
            if files.as_ref().ok() != seen.as_ref() || seen.is_none() {
                match files.as_ref().map_err(Clone::clone).and_then(|files| self.snapshot(files)) {
                    Ok(current) => snapshot.send_modify(|snapshot| *snapshot = current),
                    Err(error) => snapshot
                        .send_modify(|last| last.errors = [("folder", error.to_string())].into()),
                }
                seen = files.ok();
            }
            tokio::time::sleep(POLL_INTERVAL).await;
        }
    }

    async fn read_trust(&self) -> Result<Result<TrustRecord, TrustRecordError>, ClusterError> {
        Ok(self.folder.read_trust(&self.plane, &self.namespace))
    }

    async fn publish_trust(&self, record: &TrustRecord) -> Result<(), ClusterError> {
        let dir = self.folder.trust_dir(&self.plane, &self.namespace);
        record
            .to_data()
            .iter()
            .try_for_each(|(key, value)| replace(&dir.join(key), value.as_bytes()))
    }

    async fn review_account(&self, account: &Account, right: Right) -> Result<bool, ClusterError> {
        self.folder.allows(
            &account.to_string(),
            &account.groups(),
            &self.plane,
            &self.namespace,
            right,
        )
    }
}

impl FolderAgent {
    fn snapshot(&self, files: &Files) -> Result<Snapshot, ClusterError> {
        let objects = files.objects(&self.namespace)?;
        Ok(Snapshot {
            pods: list::<Pod>(&objects)?,
            services: list::<Service>(&objects)?,
            slices: list::<EndpointSlice>(&objects)?,
            errors: Default::default(),
        })
    }
}

fn list<K: Followed>(objects: &Objects) -> Result<Listed<K::Model>, ClusterError> {
    let models = objects.of_kind::<K>()?.into_iter();
    Ok(Some(
        models
            .filter_map(|object| Some((object.name_any(), Arc::new(object.to_model()?))))
            .collect(),
    ))
}
