//! Calls the API server from this process, for set-up and for looking at objects.
//!
//! Each start of kubectl costs a tenth of a second of CPU, and the tests look thousands of times.
//! What a user would type, such as `apply`, still goes through kubectl.

use std::{
    path::Path,
    sync::{LazyLock, mpsc},
    time::Duration,
};

use anyhow::{Context, Result};
use http::{Method, Request};
use kube::config::Kubeconfig;
use serde_json::Value;
use tokio::runtime::{Builder, Runtime};

use super::environment;

const TIME_LIMIT: Duration = Duration::from_secs(60);

/// The API group of each kind that [`path_of`] knows, and its names, the plural first.
const KINDS: [(&str, &[&str]); 11] = [
    ("api/v1", &["configmaps", "configmap"]),
    ("api/v1", &["events"]),
    ("api/v1", &["pods", "pod"]),
    ("api/v1", &["secrets", "secret"]),
    ("api/v1", &["services", "service"]),
    ("apis/apps/v1", &["deployments", "deploy"]),
    ("apis/apps/v1", &["statefulsets", "statefulset"]),
    ("apis/batch/v1", &["jobs", "job"]),
    ("apis/coordination.k8s.io/v1", &["leases", "lease"]),
    ("apis/discovery.k8s.io/v1", &["endpointslices"]),
    ("apis/rbac.authorization.k8s.io/v1", &["roles", "role"]),
];

static RUNTIME: LazyLock<Runtime> =
    LazyLock::new(|| Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap());

/// The cluster's admin: for set-up only.
pub static OPERATOR: LazyLock<Api> =
    LazyLock::new(|| Api::new(environment::admin_kubeconfig().as_ref()));

/// One login's connection.
pub struct Api(kube::Client);

impl Api {
    pub fn new(kubeconfig: &Path) -> Self {
        let kubeconfig = Kubeconfig::read_from(kubeconfig).unwrap();
        Self(block_on(async {
            let config =
                kube::Config::from_custom_kubeconfig(kubeconfig, &Default::default()).await;
            config.unwrap().try_into().unwrap()
        }))
    }

    pub fn get(&self, path: &str) -> Result<Value> {
        Ok(serde_json::from_str(&self.get_text(path)?)?)
    }

    pub fn get_text(&self, path: &str) -> Result<String> {
        self.call(Method::GET, path, Vec::new())
    }

    #[track_caller]
    pub fn post(&self, path: &str, body: &Value) -> Value {
        self.send(Method::POST, path, body)
    }

    #[track_caller]
    pub fn put(&self, path: &str, body: &Value) -> Value {
        self.send(Method::PUT, path, body)
    }

    /// Does not wait until the object is gone.
    #[track_caller]
    pub fn delete(&self, path: &str) {
        self.call(Method::DELETE, path, Vec::new()).unwrap();
    }

    #[track_caller]
    fn send(&self, method: Method, path: &str, body: &Value) -> Value {
        serde_json::from_str(&self.call(method, path, body.to_string().into()).unwrap()).unwrap()
    }

    fn call(&self, method: Method, path: &str, body: Vec<u8>) -> Result<String> {
        let request = Request::builder().method(&method).uri(path);
        let request = request.header("content-type", "application/json").body(body)?;
        let client = self.0.clone();
        block_on(async move {
            anyhow::Ok(tokio::time::timeout(TIME_LIMIT, client.request_text(request)).await??)
        })
        .with_context(|| format!("{method} {path}"))
    }
}

/// The path that `kubectl get WORDS` would ask for, if the words are of the simplest kinds.
pub fn path_of(namespace: &str, words: &str) -> Option<String> {
    let (kind, rest) = match words.split_whitespace().collect::<Vec<_>>()[..] {
        [kind] => match kind.split_once('/') {
            Some((kind, name)) => (kind, format!("/{name}")),
            None => (kind, String::new()),
        },
        [kind, name] if !name.starts_with('-') => (kind, format!("/{name}")),
        [kind, "-l", labels] => (kind, format!("?labelSelector={labels}")),
        [kind, "--field-selector", fields] => (kind, format!("?fieldSelector={fields}")),
        _ => return None,
    };
    let (group, names) = KINDS.iter().find(|(_, names)| names.contains(&kind))?;
    Some(format!("/{group}/namespaces/{namespace}/{}{rest}", names[0]))
}

/// Unlike `Runtime::block_on`, this also works in a test that has a runtime of its own.
fn block_on<T: Send + 'static>(work: impl Future<Output = T> + Send + 'static) -> T {
    let (sender, receiver) = mpsc::channel();
    RUNTIME.spawn(async move { sender.send(work.await) });
    receiver.recv().unwrap()
}
