//! `borough inject` and `borough uninject`.

use std::path::PathBuf;

use anyhow::{Context, Result};
use borough_api::{ClientError, Login, LoginError};
use borough_config::{Namespace, PlaneRef};
use borough_manifest::{
    CaptureMode, ImageRef, Inject, ManifestError, Quantity, Resources, Rewritten, Takeover,
};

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
    /// Do not ask a cluster for the plane and its image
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
    /// preload, launcher for static binaries, or off [default: preload]
    #[arg(long, value_name = "HOW")]
    takeover: Option<Takeover>,
    /// Do not set HTTP_PROXY, HTTPS_PROXY and NO_PROXY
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
        let options = self.options.resolve(scope).await?;
        if !self.patch {
            return self
                .input
                .rewrite(scope, |manifest| borough_manifest::inject(manifest, &options));
        }
        let (name, bytes) = input::read(&self.input.file)?;
        let (patches, notes) = borough_manifest::patches(&bytes, &options).context(name)?;
        notes.iter().for_each(|note| output::note(&note.to_string()));
        output::objects(scope.output, &patches)
    }
}

impl Options {
    pub async fn resolve(self, scope: &Scope) -> Result<Inject> {
        let (plane, member, image) = match self.image {
            Some(image) if self.offline => (scope.offline()?.1, None, image),
            image => ask_cluster(scope, image).await?,
        };
        let ContainerOptions { image_pull_policy, image_pull_secrets, log_level } = self.container;
        let resources = Resources {
            cpu_request: self.proxy_cpu_request,
            cpu_limit: self.proxy_cpu_limit,
            memory_request: self.proxy_memory_request,
            memory_limit: self.proxy_memory_limit,
        };
        Ok(Inject {
            plane,
            member,
            image,
            image_pull_policy,
            image_pull_secrets,
            resources,
            log_level,
            access_log: self.access_log,
            capture: self.capture,
            takeover: self.takeover,
            proxy_variables: !self.no_proxy_variables,
        })
    }
}

/// A pod of a namespace that is not part of the plane would wait for ever, so that is an error here.
pub async fn ask_cluster(
    scope: &Scope,
    image: Option<ImageRef>,
) -> Result<(PlaneRef, Option<Namespace>, ImageRef)> {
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
    Ok((plane, Some(namespace), image.map_or_else(|| record.proxy_image.parse(), Ok)?))
}

impl Input {
    pub fn rewrite(
        &self,
        scope: &Scope,
        rewrite: impl FnOnce(&[u8]) -> Result<Rewritten, ManifestError>,
    ) -> Result<()> {
        let (name, bytes) = input::read(&self.file)?;
        let rewritten = rewrite(&bytes).context(name)?;
        rewritten.notes.iter().for_each(|note| output::note(&note.to_string()));
        match scope.output {
            Some(Format::Json) => output::objects(scope.output, &rewritten.objects()?),
            _ => output::print(&rewritten.text),
        }
    }
}
