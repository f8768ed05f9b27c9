//! `borough inject` and `borough uninject`.

use std::{path::PathBuf, sync::Arc};

use anyhow::{Context, Result};
use borough_admin::{
    live::LiveNamespace,
    pull_secrets::{self, Missing},
    registry,
};
use borough_api::{ClientError, Login, LoginError};
use borough_cluster::kubernetes::KubeLogin;
use borough_config::{Namespace, PlaneRef};
use borough_manifest::{CaptureMode, ImageRef, Inject, Quantity, Resources, Rewritten, Takeover};
use serde_json::Value;

use super::install::ContainerOptions;
use crate::{
    input,
    output::{self, Format},
    scope::Scope,
};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    input: Input,
    /// Print a strategic merge patch for each workload, to commit for Kustomize, Flux or Argo CD
    #[arg(long)]
    patch: bool,
    #[command(flatten)]
    options: Options,
}

#[derive(clap::Args)]
pub struct Options {
    /// Ask no cluster for the plane and its image, and no registry for entrypoints
    #[arg(long, requires = "image")]
    offline: bool,
    /// The proxy's image, with a tag or a digest [default: the plane's]
    #[arg(long)]
    image: Option<ImageRef>,
    #[command(flatten)]
    container: ContainerOptions,
    /// Have the proxy print a JSON line for each request and connection
    #[arg(long)]
    access_log: bool,
    /// rootless, or nftables where pods may have NET_ADMIN [default: rootless]
    #[arg(long, value_name = "MODE")]
    capture: Option<CaptureMode>,
    /// launcher, preload to leave commands alone, or off [default: launcher]
    #[arg(long, value_name = "HOW")]
    takeover: Option<Takeover>,
    /// Has no effect: only the annotation borough.mesh/proxy-variables sets those
    #[arg(long)]
    no_proxy_variables: bool,
    /// The proxy's CPU request
    #[arg(long, value_name = "QUANTITY")]
    proxy_cpu_request: Option<Quantity>,
    /// The proxy's CPU limit
    #[arg(long, value_name = "QUANTITY")]
    proxy_cpu_limit: Option<Quantity>,
    /// The proxy's memory request
    #[arg(long, value_name = "QUANTITY")]
    proxy_memory_request: Option<Quantity>,
    /// The proxy's memory limit
    #[arg(long, value_name = "QUANTITY")]
    proxy_memory_limit: Option<Quantity>,
}

#[derive(clap::Args)]
pub struct Input {
    /// A manifest in YAML or JSON, or - for standard input
    file: PathBuf,
}

impl Args {
    pub async fn run(self, scope: &Scope) -> Result<()> {
        let (name, bytes) = input::read(&self.input.file)?;
        let options = self.options.resolve(scope, &name, &bytes).await?;
        if !self.patch {
            return print(scope, &borough_manifest::inject(&bytes, &options).context(name)?);
        }
        let (patches, notes) = borough_manifest::patches(&bytes, &options).context(name)?;
        for note in notes.iter() {
            output::note(&note.to_string());
        }
        output::objects(scope.output, &patches)
    }
}

impl Options {
    /// All that it takes to inject this manifest, which messages call `name`.
    pub async fn resolve(mut self, scope: &Scope, name: &str, manifest: &[u8]) -> Result<Inject> {
        let target = match self.image.take() {
            Some(image) if self.offline => return Ok(self.for_plane(scope.offline()?.1, image)),
            image => ask_cluster(scope, image).await?,
        };
        let mut options = self.for_plane(target.plane.clone(), target.image.clone());
        if options.image_pull_secrets.is_empty() {
            options.image_pull_secrets.clone_from(&target.pull_secrets);
        }
        let objects = borough_manifest::objects_in(manifest).with_context(|| name.to_owned())?;
        let uses = borough_manifest::images_to_inject(&objects, &options);
        options.image_configs = registry::read(&uses, &objects, target.live()).await?;
        target.warn_if_missing(&options.image_pull_secrets, &objects).await;
        options.member = Some(target.namespace);
        Ok(options)
    }

    fn for_plane(self, plane: PlaneRef, image: ImageRef) -> Inject {
        let ContainerOptions { image_pull_policy, image_pull_secrets, log_level } = self.container;
        let resources = Resources {
            cpu_request: self.proxy_cpu_request,
            cpu_limit: self.proxy_cpu_limit,
            memory_request: self.proxy_memory_request,
            memory_limit: self.proxy_memory_limit,
        };
        Inject {
            image_pull_policy,
            image_pull_secrets,
            resources,
            log_level,
            access_log: self.access_log,
            capture: self.capture,
            takeover: self.takeover,
            ..Inject::new(plane, image)
        }
    }
}

/// A namespace of a cluster, with the plane that it is part of and the image for its proxies.
pub struct Target {
    pub login: Arc<KubeLogin>,
    pub namespace: Namespace,
    pub plane: PlaneRef,
    pub image: ImageRef,
    /// The plane's, if they are for that image.
    pub pull_secrets: Vec<String>,
}

impl Target {
    pub fn live(&self) -> LiveNamespace<'_> {
        LiveNamespace { client: self.login.client(), namespace: &self.namespace }
    }

    /// It is no error, as the nodes or a pod's account may have credentials of their own.
    pub async fn warn_if_missing(&self, secrets: &[String], manifest: &[Value]) {
        let missing = pull_secrets::missing(self.live(), secrets, self.image.as_str(), manifest);
        if let Some(Missing { detail, remedy }) = missing.await {
            output::note(&format!("warning: {detail}. {remedy}"));
        }
    }
}

/// A pod of a namespace that is not part of the plane would wait for ever, so that is an error here.
pub async fn ask_cluster(scope: &Scope, image: Option<ImageRef>) -> Result<Target> {
    let hint = "to inject with no plane at hand, use --offline and --image";
    let (login, namespace, plane) =
        scope.online().await.map_err(|error| anyhow::anyhow!("{error:#}\n{hint}"))?;
    let record = match login.trust_record(&plane, &namespace).await {
        Ok(record) => record,
        Err(LoginError::NotFound(_)) => {
            return Err(ClientError::NoPlane { plane, namespace }.into());
        }
        Err(error) => anyhow::bail!("{error}\nRun `borough check --wait 60s`, or {hint}"),
    };
    let image = image.map_or_else(|| record.proxy_image.parse(), Ok)?;
    let pull_secrets = pull_secrets::of_plane(&record, &image);
    Ok(Target { login, namespace, plane, image, pull_secrets })
}

impl Input {
    pub fn uninject(&self, scope: &Scope) -> Result<()> {
        let (name, bytes) = input::read(&self.file)?;
        print(scope, &borough_manifest::uninject(&bytes).context(name)?)
    }
}

fn print(scope: &Scope, rewritten: &Rewritten) -> Result<()> {
    for note in &rewritten.notes {
        output::note(&note.to_string());
    }
    match scope.output {
        Some(Format::Json) => output::objects(scope.output, &rewritten.objects()?),
        _ => output::print(&rewritten.text),
    }
}
