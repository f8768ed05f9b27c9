//! The CA's Secret in the folder.

use std::{
    fs::{self, File},
    io,
    path::{Path, PathBuf},
};

use borough_api::LoginError;
use borough_config::{Namespace, Role, SecretName};
use k8s_openapi::api::core::v1::{ConfigMap, Pod};
use kube::ResourceExt;
use serde_json::Value;

use super::{cluster::FolderCluster, file_error, lock, login::failed, read_if_there, replace};
use crate::{
    ca::{CA_KEY, COMMAND_PREFIX, CaAdmin, CaSecret, CaStore, SecretData},
    error::ClusterError,
    interface::Cluster,
    model::{self, Followed},
    store::Store,
};

impl FolderCluster {
    fn ca_dir(&self) -> PathBuf {
        self.folder.secret_dir(&self.plane.namespace, &self.plane.object_name(Role::Ca))
    }

    /// Reads the Secret under a lock, which is held until the returned file is dropped.
    fn locked_ca(&self) -> Result<(CaSecret, File), ClusterError> {
        let dir = self.ca_dir();
        let lock = lock(&dir)?;
        Ok((CaSecret::of(read_files(&dir).map_err(file_error("read", &dir))?, String::new()), lock))
    }
}

#[async_trait::async_trait]
impl CaStore for FolderCluster {
    async fn read_ca(&self) -> Result<Option<CaSecret>, ClusterError> {
        Ok(Some(self.locked_ca()?.0))
    }

    async fn write_ca(
        &self,
        read: &CaSecret,
        ca: Option<&[u8]>,
        done: Option<&str>,
    ) -> Result<bool, ClusterError> {
        let (current, _lock) = self.locked_ca()?;
        let dir = self.ca_dir();
        if current != *read {
            return Ok(false);
        }
        if let Some(ca) = ca {
            replace(&dir.join(CA_KEY), ca)?;
        }
        if let Some(id) = done {
            fs::remove_file(dir.join(format!("{COMMAND_PREFIX}{id}")))
                .map_err(file_error("write", &dir))?;
        }
        Ok(true)
    }

    async fn read_ca_copy(&self) -> Result<Option<CaSecret>, ClusterError> {
        let ca = read_if_there(&self.folder.ca_copy_file(&self.plane))?;
        Ok(Some(CaSecret { ca, ..CaSecret::default() }))
    }

    async fn write_ca_copy(&self, read: &CaSecret, ca: &[u8]) -> Result<bool, ClusterError> {
        let _lock = lock(&self.ca_dir())?;
        let file = self.folder.ca_copy_file(&self.plane);
        if read_if_there(&file)? != read.ca {
            return Ok(false);
        }
        replace(&file, ca).map(|()| true)
    }

    async fn read_secret(&self, name: &SecretName) -> Result<SecretData, ClusterError> {
        let files = read_files(&self.folder.secret_dir(&self.plane.namespace, name.as_str()));
        files.map_err(|error| ClusterError::new(format!("read the Secret {name}"), error))
    }

    async fn read_report(&self) -> Result<Option<Vec<u8>>, ClusterError> {
        Cluster::read_store(self, Store::CaReport).await
    }

    async fn write_report(&self, report: &[u8]) -> Result<(), ClusterError> {
        self.write_store(Store::CaReport, report).await
    }
}

#[async_trait::async_trait]
impl CaAdmin for FolderCluster {
    async fn submit(&self, id: &str, command: &[u8]) -> Result<(), LoginError> {
        let path = self.ca_dir().join(format!("{COMMAND_PREFIX}{id}"));
        self.locked_ca().and_then(|_lock| replace(&path, command)).map_err(failed("give the order"))
    }

    async fn read_store(&self, store: Store) -> Result<Option<Vec<u8>>, LoginError> {
        Cluster::read_store(self, store).await.map_err(failed("read what the plane stored"))
    }

    async fn export(&self) -> Result<Option<Vec<u8>>, LoginError> {
        read_if_there(&self.folder.ca_file(&self.plane)).map_err(failed("read the CA"))
    }

    /// Creates only ConfigMaps: in a folder the Secret always exists, and no binding is needed to
    /// reach a plane.
    async fn create(&self, object: &Value) -> Result<bool, LoginError> {
        let name = object["metadata"]["name"].as_str().unwrap_or_default();
        let create = || {
            let present = self.folder.objects(&self.plane.namespace)?.of_kind::<ConfigMap>()?;
            let is_new = object["kind"] == "ConfigMap"
                && !present.iter().any(|config_map| config_map.name_any() == name);
            is_new.then(|| self.folder.apply(name, &object.to_string())).transpose()
        };
        create().map(|made| made.is_some()).map_err(failed("create an object"))
    }

    async fn is_meant_to_run(&self) -> Result<bool, LoginError> {
        Ok(self.folder.address_file(&self.plane).exists())
    }

    async fn pods(&self, namespace: &Namespace) -> Result<Vec<model::Pod>, LoginError> {
        let pods = self.folder.objects(namespace).and_then(|objects| objects.of_kind::<Pod>());
        Ok(pods.map_err(failed("list the pods"))?.iter().filter_map(Followed::to_model).collect())
    }
}

fn read_files(dir: &Path) -> io::Result<SecretData> {
    let file = |entry: io::Result<fs::DirEntry>| {
        let entry = entry?;
        Ok((entry.file_name().to_string_lossy().into_owned(), fs::read(entry.path())?))
    };
    fs::read_dir(dir)?.map(file).collect()
}
