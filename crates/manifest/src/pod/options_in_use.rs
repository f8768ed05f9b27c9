//! Reads back the options with which a workload was injected.

use borough_config::{Mode, PlaneRef, keys, pod};
use serde_json::Value;

use super::{CaptureMode, Inject, Takeover, Workload, capture, containers, list, record::Record};
use crate::{Resources, resources};

impl Workload {
    pub fn proxy(&self) -> Option<&Value> {
        containers(&self.template["spec"])
            .find(|container| container["name"] == pod::PROXY_CONTAINER)
    }

    /// The plane whose proxy it has.
    pub fn plane(&self) -> Option<PlaneRef> {
        let label = |key| self.proxy().and(self.template["metadata"]["labels"][key].as_str());
        Some(PlaneRef {
            namespace: label(keys::PLANE_NAMESPACE)?.parse().ok()?,
            name: label(keys::PLANE_NAME)?.parse().ok()?,
        })
    }

    /// How its proxy captures.
    pub(super) fn mode(&self) -> Option<Mode> {
        self.proxy_variable(pod::MODE_VARIABLE)?.parse().ok()
    }

    fn proxy_variable(&self, name: &str) -> Option<&str> {
        list(&self.proxy()?["env"]).iter().find(|variable| variable["name"] == name)?["value"]
            .as_str()
    }

    /// The options that the workload was injected with, but the plane, the image and the image
    /// configs of `base`, whose pull Secrets are added too.
    pub fn options_in_use(&self, record: &Record, base: &Inject) -> Inject {
        let proxy = self.proxy().unwrap_or(&Value::Null);
        let figure = |bound: &str, resource: &str| {
            proxy["resources"][bound][resource].as_str().and_then(|quantity| quantity.parse().ok())
        };
        // A Guaranteed pod's requests follow the limits, which an annotation may have changed since.
        let is_guaranteed = self.is_guaranteed_by_containers();
        let request = |resource: &str| figure("requests", resource).filter(|_| !is_guaranteed);
        // In format 1 it was the default, and asking for it by name shows only beside `envFrom`.
        let asked_for_preload = !record.has_earlier_format()
            || containers(&self.template["spec"]).any(|container| {
                !list(&container["envFrom"]).is_empty()
                    && list(&container["env"]).contains(&capture::library_in(capture::PRELOAD))
            });
        let mode = self.mode();
        let mut options = Inject {
            image_pull_policy: proxy["imagePullPolicy"]
                .as_str()
                .and_then(|policy| policy.parse().ok()),
            image_pull_secrets: [&record.pull_secrets[..], &base.image_pull_secrets].concat(),
            resources: Resources {
                cpu_request: request("cpu"),
                cpu_limit: figure("limits", "cpu"),
                memory_request: request("memory"),
                memory_limit: figure("limits", "memory"),
            }
            .without_default_requests(&resources::PROXY),
            log_level: self.proxy_variable(pod::LOG_VARIABLE).and_then(|level| level.parse().ok()),
            access_log: self.proxy_variable(pod::ACCESS_LOG_VARIABLE).is_some(),
            capture: (mode == Some(Mode::Nftables)).then_some(CaptureMode::Nftables),
            takeover: match mode {
                Some(Mode::Preload) if asked_for_preload => Some(Takeover::Preload),
                Some(Mode::Off) => Some(Takeover::Off),
                _ => None,
            },
            ..base.clone()
        };
        record.recall_images(&mut options);
        options
    }
}
