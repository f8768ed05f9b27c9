//! The settings of an injection.

use std::{fmt, str::FromStr};

use borough_config::{Namespace, PlaneRef};

use crate::{
    ImageConfigs, ImageRef, InvalidOption, LogLevel, ManifestError, PullPolicy, Resources,
    options::{self, choice},
    resources,
};

choice!(
    /// How a pod's calls reach its proxy.
    CaptureMode, "capture mode", "rootless or nftables",
    Rootless = "rootless", Nftables = "nftables"
);
choice!(
    /// How a rootless proxy takes the app's ports over.
    Takeover, "takeover", "launcher, preload or off",
    Preload = "preload", Launcher = "launcher", Off = "off"
);

/// The proxy to inject.
#[derive(Debug, Clone)]
pub struct Inject {
    pub plane: PlaneRef,
    /// A namespace that is known to be a member, so that its workloads get no warning.
    pub member: Option<Namespace>,
    pub image: ImageRef,
    pub image_pull_policy: Option<PullPolicy>,
    pub image_pull_secrets: Vec<String>,
    /// A pod's annotations win over these.
    pub resources: Resources,
    pub log_level: Option<LogLevel>,
    /// A pod's annotation wins over this.
    pub access_log: bool,
    /// A pod's annotations win over this and `takeover`.
    pub capture: Option<CaptureMode>,
    pub takeover: Option<Takeover>,
    /// What the registries have said of [these images](crate::images_to_inject).
    pub image_configs: ImageConfigs,
    /// Set when a plane injects by itself. It then leaves commands alone by default.
    pub auto: bool,
}

impl Inject {
    pub fn new(plane: PlaneRef, image: ImageRef) -> Self {
        Self {
            plane,
            member: None,
            image,
            image_pull_policy: None,
            image_pull_secrets: Vec::new(),
            resources: Resources::default(),
            log_level: None,
            access_log: false,
            capture: None,
            takeover: None,
            image_configs: ImageConfigs::new(),
            auto: false,
        }
    }

    pub(crate) fn check(&self) -> Result<(), ManifestError> {
        options::pull_secrets(&self.image_pull_secrets)?;
        self.resources.field(&resources::PROXY)?;
        Ok(())
    }
}
