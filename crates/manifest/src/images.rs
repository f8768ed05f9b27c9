//! What injection needs to know of images. Its caller asks the registries.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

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
    /// The digest of the image's index if it has one, and else of its manifest.
    pub digest: String,
    /// The digests of the platforms' manifests that were read from the index.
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
