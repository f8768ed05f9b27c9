//! Which cluster, namespace and plane a command is about, by kubectl's rules.

use std::{path::PathBuf, sync::Arc};

use anyhow::{Context, Result, bail, ensure};
use borough_cluster::kubernetes::{ConnectError, KubeLogin};
use borough_config::{Namespace, PlaneName, PlaneRef};
use kube::config::{KubeConfigOptions, Kubeconfig};

use crate::output::Format;

#[derive(Clone, clap::Args)]
#[command(next_help_heading = "Common options")]
pub struct Scope {
    /// The namespace [default: that of the kubeconfig's context]
    #[arg(short, long, global = true)]
    pub namespace: Option<Namespace>,
    /// The plane [default: the one that the namespace belongs to, or `main` in it]
    #[arg(long, global = true, value_name = "NAMESPACE/NAME")]
    pub plane: Option<PlaneRef>,
    /// The kubeconfig's context to use
    #[arg(long, global = true)]
    pub context: Option<String>,
    /// The kubeconfig [default: $KUBECONFIG, or ~/.kube/config]
    #[arg(long, global = true, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    /// Print for programs
    #[arg(short, long, global = true, value_name = "FORMAT")]
    pub output: Option<Format>,
}

impl Scope {
    /// The namespace and the plane, without asking a cluster.
    pub fn offline(&self) -> Result<(Namespace, PlaneRef)> {
        let namespace =
            match self.namespace.as_ref().or(self.plane.as_ref().map(|plane| &plane.namespace)) {
                Some(namespace) => namespace.clone(),
                None => self.context_namespace().context("name a namespace with -n")?,
            };
        Ok((namespace.clone(), self.plane.clone().unwrap_or_else(|| main_plane(namespace))))
    }

    /// The namespace for objects that belong to no plane, so `--plane` is not looked at.
    pub fn own_namespace(&self) -> Result<Namespace> {
        self.namespace
            .clone()
            .map_or_else(|| self.context_namespace().context("name a namespace with -n"), Ok)
    }

    /// The plane, for a command whose objects go to its own namespace.
    pub fn offline_at_home(&self) -> Result<PlaneRef> {
        let (namespace, plane) = self.offline()?;
        ensure!(
            namespace == plane.namespace,
            "the plane {plane} is installed in {}, not in {namespace}",
            plane.namespace
        );
        Ok(plane)
    }

    /// The same kubeconfig, at another of its contexts.
    pub fn in_context(&self, context: &str) -> Self {
        Self { context: Some(context.to_owned()), ..self.clone() }
    }

    pub async fn login(&self) -> Result<Arc<KubeLogin>> {
        let config = self.config().await.context("cannot load the kubeconfig")?;
        Ok(Arc::new(KubeLogin::open(config).await?))
    }

    pub async fn online(&self) -> Result<(Arc<KubeLogin>, Namespace, PlaneRef)> {
        let config = self.config().await.context("cannot load the kubeconfig")?;
        let namespace = match &self.namespace {
            Some(namespace) => namespace.clone(),
            None => config.default_namespace.parse()?,
        };
        let login = Arc::new(KubeLogin::open(config).await?);
        let plane = match &self.plane {
            Some(plane) => plane.clone(),
            None => match login.plane_of(&namespace).await {
                Err(error @ ConnectError::SeveralPlanes { .. }) => {
                    bail!("{error}; name one with --plane")
                }
                found => found?,
            },
        };
        Ok((login, namespace, plane))
    }

    /// Like [`Self::online`], but --plane with no -n means the plane's own namespace.
    pub async fn online_at_home(&self) -> Result<(Arc<KubeLogin>, Namespace, PlaneRef)> {
        let (login, namespace, plane) = self.online().await?;
        let is_home = self.namespace.is_none() && self.plane.is_some();
        Ok((login, if is_home { plane.namespace.clone() } else { namespace }, plane))
    }

    async fn config(&self) -> Result<kube::Config> {
        // kube's own choice between a kubeconfig and a pod's account hides why the first failed.
        let in_pod = std::env::var_os("KUBERNETES_SERVICE_HOST").is_some();
        if in_pod && self.kubeconfig.is_none() && self.context.is_none() {
            return kube::Config::infer()
                .await
                .map_err(|_| anyhow::anyhow!("there is none, and the pod has no token"));
        }
        let options = KubeConfigOptions { context: self.context.clone(), ..Default::default() };
        kube::Config::from_custom_kubeconfig(self.read_kubeconfig()?, &options)
            .await
            .map_err(kubeconfig_error)
    }

    fn read_kubeconfig(&self) -> Result<Kubeconfig> {
        self.kubeconfig
            .as_ref()
            .map_or_else(Kubeconfig::read, Kubeconfig::read_from)
            .map_err(kubeconfig_error)
    }

    fn context_namespace(&self) -> Result<Namespace> {
        let kubeconfig = self.read_kubeconfig()?;
        let name = self
            .context
            .as_ref()
            .or(kubeconfig.current_context.as_ref())
            .context("the kubeconfig has no current context")?;
        let context = kubeconfig.contexts.iter().find(|context| context.name == *name);
        let context = context.with_context(|| format!("the kubeconfig has no context {name:?}"))?;
        Ok(context
            .context
            .as_ref()
            .and_then(|context| context.namespace.as_deref())
            .unwrap_or("default")
            .parse()?)
    }
}

fn main_plane(namespace: Namespace) -> PlaneRef {
    PlaneRef { namespace, name: PlaneName::default() }
}

/// The YAML parser's error quotes the lines around a fault, and those may hold a key.
fn kubeconfig_error(error: kube::config::KubeconfigError) -> anyhow::Error {
    match error {
        kube::config::KubeconfigError::Parse(_) => {
            anyhow::anyhow!("it is malformed; `kubectl config view` shows where")
        }
        kube::config::KubeconfigError::LoadContext(name) => {
            anyhow::anyhow!("it has no context {name:?}")
        }
        other => anyhow::anyhow!("{other}"),
    }
}
