//! Injecting and uninjecting a manifest.

use borough_config::PlaneRef;
use serde_json::Value;

use crate::{ImageRef, LogLevel, ManifestError, Note, PullPolicy, Resources};

#[derive(Debug, Clone)]
pub struct Inject {
    pub plane: PlaneRef,
    pub image: ImageRef,
    pub image_pull_policy: Option<PullPolicy>,
    pub image_pull_secrets: Vec<String>,
    pub resources: Resources,
    pub log_level: Option<LogLevel>,
}

impl Inject {
    pub fn new(plane: PlaneRef, image: ImageRef) -> Self {
        Self {
            plane,
            image,
            image_pull_policy: None,
            image_pull_secrets: Vec::new(),
            resources: Resources::default(),
            log_level: None,
        }
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Rewritten {
    pub text: String,
    pub notes: Vec<Note>,
}

impl Rewritten {
    pub fn objects(&self) -> Result<Vec<Value>, ManifestError> {
        Err(unwritten())
    }
}

pub fn inject(_input: &[u8], options: &Inject) -> Result<Rewritten, ManifestError> {
    options.resources.field(&crate::resources::PROXY)?;
    Err(unwritten())
}

pub fn uninject(_input: &[u8]) -> Result<Rewritten, ManifestError> {
    Err(unwritten())
}

fn unwritten() -> ManifestError {
    ManifestError::At {
        document: 1,
        line: 1,
        problem: "this build cannot rewrite manifests".into(),
    }
}
