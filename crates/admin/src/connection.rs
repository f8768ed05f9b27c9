//! A plane's API, together with the cluster that the plane runs in.

use std::sync::Arc;

use borough_api::Client;
use borough_cluster::kubernetes::KubeLogin;

use crate::live::LiveNamespace;

/// A plane, as one caller can reach it.
pub struct Connection {
    pub client: Client,
    /// `None` if the plane runs in no Kubernetes cluster, as the demo's planes do.
    pub cluster: Option<Arc<KubeLogin>>,
}

impl Connection {
    /// The client's namespace in the cluster.
    pub fn live(&self) -> Option<LiveNamespace<'_>> {
        let login = self.cluster.as_ref()?;
        Some(LiveNamespace { client: login.client(), namespace: self.client.namespace() })
    }
}
