//! What in a workload will not work as its author meant.

use std::num::NonZeroU16;

use borough_config::InjectRequest;
use borough_config::keys::{
    ACCESS_LOG, CAPTURE, DRAIN_SECONDS, INJECT, LOOPBACK_PORTS, OFF, ON, OPAQUE_PORTS,
    PROXY_PROTOCOL_PORTS, PROXY_VARIABLES, PROXY_WORKERS, TAKEOVER, WORKLOAD_API,
    WORKLOAD_API_PEERS,
};
use serde_json::Value;

use super::{Inject, Workload, sidecar::RESOURCE_ANNOTATIONS};

impl Workload {
    pub fn warnings(&self, options: &Inject) -> Vec<String> {
        let plane = &options.plane;
        let mut warnings = Vec::new();
        let member = options.member.as_ref().unwrap_or(&plane.namespace);
        if let Some(other) = self
            .namespace()
            .filter(|name| ![plane.namespace.as_str(), member.as_str()].contains(name))
        {
            warnings.push(format!(
                "its pods do not start unless namespace {other} is part of plane {plane}"
            ));
        }
        match self.annotation(INJECT) {
            Value::Null => {}
            Value::Bool(false) => {
                warnings.push(format!("kubectl refuses a bare {OFF}: write {INJECT}: \"{OFF}\""));
            }
            Value::Bool(true) => {
                warnings.push(format!("kubectl refuses a bare {ON}: write {INJECT}: \"{ON}\""))
            }
            Value::String(text) if text == OFF || InjectRequest::read(text).is_some() => {}
            value => warnings.push(format!(
                "{INJECT} is {value}, and only \"{OFF}\", \"{ON}\" and a plane's name count"
            )),
        }
        for key in [LOOPBACK_PORTS, OPAQUE_PORTS] {
            let ports = self.annotation(key);
            if !ports.is_null() && !ports.as_str().is_some_and(is_port_list) {
                warnings.push(format!(
                    "{key} is {ports}: write port numbers with commas between them, in \
                 quotes, such as \"8080,9090\""
                ));
            }
        }
        for key in [
            ACCESS_LOG,
            CAPTURE,
            DRAIN_SECONDS,
            INJECT,
            LOOPBACK_PORTS,
            OPAQUE_PORTS,
            PROXY_PROTOCOL_PORTS,
            PROXY_VARIABLES,
            PROXY_WORKERS,
            TAKEOVER,
            WORKLOAD_API,
            WORKLOAD_API_PEERS,
        ]
        .into_iter()
        .chain(RESOURCE_ANNOTATIONS)
        {
            if !self.object["metadata"]["annotations"][key].is_null()
                && self.annotation(key).is_null()
            {
                warnings.push(format!("{key} counts only on the pod template: move it there"));
            }
        }
        warnings
    }

    /// For an injected workload: one for each container that could not get the launcher.
    pub fn coverage_warnings(&self) -> Vec<String> {
        let warning = |name| {
            format!(
                "container {name} has no command and its image was not read, so it is not covered \
                 if its entrypoint is linked statically: write its command, or leave out --offline"
            )
        };
        self.unlaunched().into_iter().map(warning).collect()
    }
}

fn is_port_list(text: &str) -> bool {
    text.is_empty() || text.split(',').all(|port| port.trim().parse::<NonZeroU16>().is_ok())
}
