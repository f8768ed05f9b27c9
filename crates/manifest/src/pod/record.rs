//! The annotation that says what injection added, where the pod itself cannot tell.

use std::{collections::BTreeMap, ops::Not};

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{Flaw, Inject, Workload};
use crate::{Image, ImageConfig};

pub(crate) const ANNOTATION: &str = borough_config::keys::INJECTED;
const FORMAT: u64 = 2;

/// How something is written, by the name of the place.
pub(crate) type Spellings = BTreeMap<String, String>;

/// What a workload's text says that its value does not.
#[derive(Debug, Default)]
pub(crate) struct Written {
    pub nulls: Spellings,
    /// The lists that a container takes from elsewhere: `*name` for an alias, or `<<` for a merge.
    pub shared: Spellings,
}

/// It always implies the labels, our containers, the two volumes and their mounts, and the
/// variables and the launcher, which are known by their values.
///
/// Format 1 has no `entrypoints` and no `shared`, and implies two more variables.
#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub(crate) struct Record {
    format: u64,
    /// A plane did it, and may undo it.
    #[serde(default, skip_serializing_if = "Not::not")]
    pub auto: bool,
    #[serde(default, skip_serializing_if = "Not::not")]
    pub(super) sysctl: bool,
    #[serde(default, skip_serializing_if = "Not::not")]
    pub(super) selector: bool,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(super) pull_secrets: Vec<String>,
    /// The containers that were given a pause before they stop.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(super) paused: Vec<String>,
    /// The length of that pause, if it is not the default.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) pause_seconds: Option<u64>,
    /// The containers with a variable of their own that reads the same as one of ours: by name for the
    /// proxy variables, and as `CONTAINER/VARIABLE` for any other.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(super) look_alike: Vec<String>,
    /// Collections that were there but empty. Any other goes with its last entry.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub empty: Spellings,
    /// Lists that are written out only while injection makes them differ from their anchors.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub shared: Spellings,
    /// By the name of the container.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub(super) entrypoints: BTreeMap<String, Entrypoint>,
}

/// Where the command of a container that had none came from.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub(super) struct Entrypoint {
    pub(super) image: Image,
    pub(super) config: ImageConfig,
    /// The container had no `args` either, and got the image's CMD there.
    #[serde(default, skip_serializing_if = "Not::not")]
    pub(super) wrote_args: bool,
}

impl Record {
    pub(super) fn new() -> Self {
        Self { format: FORMAT, ..Self::default() }
    }

    pub fn has_earlier_format(&self) -> bool {
        self.format < FORMAT
    }

    /// Fills in the images that no registry has been asked about with what was read before.
    pub fn recall_images(&self, options: &mut Inject) {
        for Entrypoint { image, config, .. } in self.entrypoints.values() {
            options.image_configs.entry(image.clone()).or_insert_with(|| config.clone());
        }
    }

    pub fn to_annotation(&self) -> Value {
        serde_json::to_string(self).unwrap_or_default().into()
    }
}

impl Workload {
    /// `None` if the workload is not injected.
    pub fn record(&self) -> Result<Option<Record>, Flaw> {
        let annotation = self.annotation(ANNOTATION);
        if annotation.is_null() {
            return Ok(None);
        }
        let text = annotation.as_str().unwrap_or_default();
        let fields: Value = serde_json::from_str(text).unwrap_or_default();
        let problem = match (fields["format"].as_u64(), Record::deserialize(&fields)) {
            (Some(1..=FORMAT), Ok(record)) => return Ok(Some(record)),
            (Some(format), _) if format > FORMAT => {
                format!("it has format {format}, and this release reads {FORMAT}: upgrade Borough")
            }
            _ => "it is not as inject wrote it: start from the original manifest".to_owned(),
        };
        Err(self.annotation_flaw(ANNOTATION, problem))
    }
}
