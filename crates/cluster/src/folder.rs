//! A folder that stands in for a cluster, for the demo and for tests.
//!
//! ```text
//! manifests/*.yaml              Pods, Services, EndpointSlices, ConfigMaps, accounts and RBAC
//! objects/<namespace>/<name>/   what a plane stores, a file for each key
//! signing-key.der               signs the tokens; whoever can read it is the cluster's admin
//! ```

mod annotate;
mod ca;
mod cluster;
mod login;
mod manifests;
mod rbac;
mod signing;

use std::{
    fs, io,
    io::Write,
    net::SocketAddr,
    path::{Path, PathBuf},
    sync::Arc,
};

use borough_api::Login;
use borough_config::{Namespace, PlaneRef, Role, TrustRecord, TrustRecordError};
use tempfile::NamedTempFile;

pub use self::signing::TokenSpec;
use crate::{ca::CaAdmin, error::ClusterError, interface::Cluster, store::Store};

#[derive(Debug, Clone)]
pub struct Folder {
    root: PathBuf,
    parsed: Arc<manifests::Cache>,
}

impl Folder {
    /// Gives `root` a new signing key. The caller must make sure that nobody else can read `root`.
    pub fn create(root: &Path) -> Result<Self, ClusterError> {
        let folder = Self { root: root.to_owned(), parsed: Arc::default() };
        folder.generate_key()?;
        Ok(folder)
    }

    pub fn open(root: &Path) -> Result<Self, ClusterError> {
        let folder = Self { root: root.to_owned(), parsed: Arc::default() };
        folder.signing_key()?;
        Ok(folder)
    }

    /// The folder as `plane` sees it.
    pub fn cluster(&self, plane: PlaneRef) -> Arc<dyn Cluster> {
        Arc::new(cluster::FolderCluster { folder: self.clone(), plane })
    }

    /// The folder as `plane`'s admin sees it.
    pub fn ca_admin(&self, plane: PlaneRef) -> Box<dyn CaAdmin> {
        Box::new(cluster::FolderCluster { folder: self.clone(), plane })
    }

    /// The folder as `user` sees it, with the rights that its RoleBindings give.
    pub fn login(&self, user: &str) -> Arc<dyn Login> {
        Arc::new(login::FolderLogin { folder: self.clone(), user: user.to_owned() })
    }

    /// Writes `manifests/<name>.yaml`. Empty text deletes its objects.
    pub fn apply(&self, name: &str, yaml: &str) -> Result<(), ClusterError> {
        replace(&self.manifests_dir().join(format!("{name}.yaml")), yaml.as_bytes())
    }

    /// Where a pod would have the trust ConfigMap mounted.
    pub fn trust_dir(&self, plane: &PlaneRef, namespace: &Namespace) -> PathBuf {
        self.object_dir(namespace, plane.object_name(Role::Trust))
    }

    /// Where the CA Secret's document is.
    pub fn ca_file(&self, plane: &PlaneRef) -> PathBuf {
        self.secret_dir(&plane.namespace, &plane.object_name(Role::Ca)).join(crate::ca::CA_KEY)
    }

    pub fn ca_copy_file(&self, plane: &PlaneRef) -> PathBuf {
        self.secret_dir(&plane.namespace, &plane.copy_name(Role::Ca)).join(crate::ca::CA_KEY)
    }

    pub fn metrics_file(&self, plane: &PlaneRef) -> PathBuf {
        self.secret_dir(&plane.namespace, &plane.object_name(Role::Metrics))
            .join(crate::store::METRICS_KEY)
    }

    /// The directory of a Secret, which has a file for each key.
    pub fn secret_dir(&self, namespace: &Namespace, name: &str) -> PathBuf {
        self.object_dir(namespace, format!("secret-{name}"))
    }

    pub fn store_file(&self, plane: &PlaneRef, store: Store) -> PathBuf {
        self.object_dir(&plane.namespace, plane.object_name(store.role())).join(store.key())
    }

    /// The file of the Events about a ConfigMap, which has a line for each.
    pub fn events_file(&self, namespace: &Namespace, config_map: &str) -> PathBuf {
        self.object_dir(namespace, config_map.to_owned()).join("events")
    }

    /// Tells logins where the plane's API is, in place of a port-forward.
    pub fn announce(&self, plane: &PlaneRef, api: SocketAddr) -> Result<(), ClusterError> {
        replace(&self.address_file(plane), api.to_string().as_bytes())
    }

    /// The Lease's file, which holds a version number, a space, and the name of the holder.
    pub fn lease_file(&self, plane: &PlaneRef) -> PathBuf {
        self.object_dir(&plane.namespace, plane.object_name(Role::Plane)).join("lease")
    }

    fn address_file(&self, plane: &PlaneRef) -> PathBuf {
        self.object_dir(&plane.namespace, plane.service_name()).join("address")
    }

    fn manifests_dir(&self) -> PathBuf {
        self.root.join("manifests")
    }

    fn object_dir(&self, namespace: &Namespace, name: String) -> PathBuf {
        self.root.join("objects").join(namespace.as_str()).join(name)
    }

    fn read_trust(
        &self,
        plane: &PlaneRef,
        namespace: &Namespace,
    ) -> Result<TrustRecord, TrustRecordError> {
        let dir = self.trust_dir(plane, namespace);
        TrustRecord::read(|key| fs::read_to_string(dir.join(key)).ok())
    }
}

/// A private file beside `path` that holds `content`, to be renamed into place.
fn stage(path: &Path, content: &[u8]) -> io::Result<NamedTempFile> {
    let dir = path.parent().unwrap_or(path);
    fs::create_dir_all(dir)?;
    let mut file = NamedTempFile::new_in(dir)?;
    file.write_all(content)?;
    Ok(file)
}

/// Locks `dir` until the returned file is dropped.
fn lock(dir: &Path) -> Result<fs::File, ClusterError> {
    let lock = || {
        fs::create_dir_all(dir)?;
        let lock = fs::File::open(dir)?;
        lock.lock().map(|()| lock)
    };
    lock().map_err(file_error("read", dir))
}

fn read_if_there(path: &Path) -> Result<Option<Vec<u8>>, ClusterError> {
    match fs::read(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        read => read.map(Some).map_err(file_error("read", path)),
    }
}

fn replace(path: &Path, content: &[u8]) -> Result<(), ClusterError> {
    let replaced = stage(path, content).and_then(|file| Ok(file.persist(path)?));
    replaced.map(drop).map_err(file_error("write", path))
}

fn file_error(verb: &str, path: &Path) -> impl FnOnce(io::Error) -> ClusterError + use<> {
    let action = format!("{verb} {}", path.display());
    move |error| ClusterError::new(action, error)
}
