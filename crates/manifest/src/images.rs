//! What injection needs to know of images. Its caller asks the registries.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::{Inject, workload};

/// An image, as one pod would run it.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Image {
    /// The container's `image`, as it is written.
    pub name: String,
    /// The one that the pod's `nodeSelector` asks for.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub architecture: Option<String>,
}

/// What a registry says that an image runs.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ImageConfig {
    /// That of the index, if the image has one.
    pub digest: String,
    /// Those of the index's manifests that were read.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub platform_digests: Vec<String>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub entrypoint: Vec<String>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub cmd: Vec<String>,
}

pub type ImageConfigs = BTreeMap<Image, ImageConfig>;

/// An image that a container with no command runs, and where its pod has credentials for it.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct ImageUse {
    pub image: Image,
    /// `None` if the workload names none.
    pub namespace: Option<String>,
    pub service_account: String,
    pub pull_secrets: Vec<String>,
}

/// A container whose command was read from an image.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct CommandSource {
    pub container: String,
    pub read_from: String,
    pub config: ImageConfig,
    /// The container's `image` now.
    pub image: String,
}

/// The images whose configs [`inject`](crate::inject) would use for these objects. One that it
/// would skip or refuse needs none.
pub fn images_to_inject(objects: &[Value], options: &Inject) -> Vec<ImageUse> {
    let workloads = objects.iter().filter_map(|object| workload::open(object).ok().flatten());
    workloads.flat_map(|workload| workload.images_to_read(options).unwrap_or_default()).collect()
}

/// The containers of an injected workload or pod that run a command which was read from an image.
pub fn command_sources(object: &Value) -> Vec<CommandSource> {
    let workload = workload::open(object).ok().flatten();
    workload.map(|workload| workload.command_sources()).unwrap_or_default()
}

/// One for each container of an injected workload that could not get the launcher.
pub fn coverage_warnings(object: &Value) -> Vec<String> {
    let workload = workload::open(object).ok().flatten();
    workload.map(|workload| workload.coverage_warnings()).unwrap_or_default()
}
