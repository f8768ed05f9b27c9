//! Reads back the options with which a workload was injected.

use borough_config::{Mode, PlaneRef, keys, pod};
use serde_json::Value;

use super::{CaptureMode, Inject, Takeover, Workload, capture, containers, list, record::Record};
use crate::Resources;

impl Workload {
    pub fn proxy(&self) -> Option<&Value> {
        containers(&self.template["spec"]).find(|it| it["name"] == pod::PROXY_CONTAINER)
    }

    /// The plane whose proxy it has.
    pub fn plane(&self) -> Option<PlaneRef> {
        let label = |key| self.proxy().and(self.template["metadata"]["labels"][key].as_str());
        Some(PlaneRef {
            namespace: label(keys::PLANE_NAMESPACE)?.parse().ok()?,
            name: label(keys::PLANE_NAME)?.parse().ok()?,
        })
    }

    /// With the plane and the image of `base`.
    pub fn options_in_use(&self, record: &Record, base: &Inject) -> Inject {
        let proxy = self.proxy().unwrap_or(&Value::Null);
        let variable = |name: &str| {
            list(&proxy["env"])
                .iter()
                .find(|it| it["name"] == name)
                .and_then(|it| it["value"].as_str())
        };
        let figure = |bound: &str, resource: &str| {
            proxy["resources"][bound][resource].as_str().and_then(|it| it.parse().ok())
        };
        let sets = |container: &Value, variable: &Value| list(&container["env"]).contains(variable);
        let all = || containers(&self.template["spec"]);
        let insists_on_preload = all()
            .any(|it| !list(&it["envFrom"]).is_empty() && sets(it, &capture::preload_variable()));
        let mode = variable(pod::MODE_VARIABLE).and_then(|mode| mode.parse().ok());
        Inject {
            image_pull_policy: proxy["imagePullPolicy"].as_str().and_then(|it| it.parse().ok()),
            image_pull_secrets: record.pull_secrets.clone(),
            resources: Resources {
                cpu_request: figure("requests", "cpu"),
                cpu_limit: figure("limits", "cpu"),
                memory_request: figure("requests", "memory"),
                memory_limit: figure("limits", "memory"),
            },
            log_level: variable(pod::LOG_VARIABLE).and_then(|level| level.parse().ok()),
            access_log: variable(pod::ACCESS_LOG_VARIABLE).is_some(),
            capture: (mode == Some(Mode::Nftables)).then_some(CaptureMode::Nftables),
            takeover: match mode {
                Some(Mode::Launcher) => Some(Takeover::Launcher),
                Some(Mode::Off) => Some(Takeover::Off),
                _ => insists_on_preload.then_some(Takeover::Preload),
            },
            proxy_variables: all().any(|it| sets(it, &capture::proxy_variables()[0])),
            ..base.clone()
        }
    }
}
