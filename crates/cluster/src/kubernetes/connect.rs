//! Finds the plane that a namespace belongs to.

use std::sync::Arc;

use borough_api::{Client, LoginError};
use borough_config::{Namespace, PlaneName, PlaneRef};

use super::KubeLogin;

#[derive(Debug, thiserror::Error)]
pub enum ConnectError {
    /// The parser's error is left out, because it quotes the kubeconfig, which may hold a key.
    #[error("there is neither a kubeconfig that can be read nor a pod's token")]
    NoLogin,
    #[error("namespace {namespace} belongs to the planes {}", .planes.iter().map(PlaneRef::to_string).collect::<Vec<_>>().join(" and "))]
    SeveralPlanes { namespace: Namespace, planes: Vec<PlaneRef> },
    #[error(transparent)]
    Login(#[from] LoginError),
}

/// A client of the plane that `namespace` belongs to, which acts as the user of the kubeconfig or,
/// in a pod, as its account. For another login or plane, give a [`KubeLogin`] to [`Client::new`].
///
/// ```no_run
/// # async fn example() -> Result<(), Box<dyn std::error::Error>> {
/// let client = borough_cluster::kubernetes::connect("team-a".parse()?).await?;
/// for row in client.stat(Default::default()).await?.rows {
///     println!("{}: {} requests", row.resource.unwrap_or_default().name, row.requests);
/// }
/// # Ok(())
/// # }
/// ```
pub async fn connect(namespace: Namespace) -> Result<Client, ConnectError> {
    let config = kube::Config::infer().await.or(Err(ConnectError::NoLogin))?;
    let login = KubeLogin::open(config).await?;
    let plane = login.plane_of(&namespace).await?;
    Ok(Client::new(Arc::new(login), plane, namespace))
}

impl KubeLogin {
    /// The plane that `namespace` belongs to, if the caller can see one, or else the plane `main`
    /// in that namespace.
    pub async fn plane_of(&self, namespace: &Namespace) -> Result<PlaneRef, ConnectError> {
        let mut planes = self.planes_of(namespace).await?;
        let namespace = namespace.clone();
        match planes.len() {
            0 => Ok(PlaneRef { namespace, name: PlaneName::default() }),
            1 => Ok(planes.remove(0)),
            _ => Err(ConnectError::SeveralPlanes { namespace, planes }),
        }
    }
}
