//! The requests that the kubelet sends to a container.

use borough_api::v1::Probe;
use k8s_openapi::{
    api::core::v1::{Container, HTTPGetAction},
    apimachinery::pkg::util::intstr::IntOrString,
};

const GRPC_HEALTH: &str = "/grpc.health.v1.Health/Check";

/// The requests of a container's probes and hooks. A TCP probe sends no request.
pub(super) fn of(container: &Container) -> Vec<Probe> {
    let probes = [&container.startup_probe, &container.readiness_probe, &container.liveness_probe]
        .into_iter()
        .flatten();
    let hooks =
        container.lifecycle.iter().flat_map(|hooks| hooks.post_start.iter().chain(&hooks.pre_stop));
    let gets = probes
        .clone()
        .flat_map(|probe| &probe.http_get)
        .chain(hooks.flat_map(|hook| &hook.http_get));
    let grpc = probes.filter_map(|probe| {
        Some(Probe {
            port: probe.grpc.as_ref()?.port.try_into().ok()?,
            method: "POST".into(),
            path: GRPC_HEALTH.into(),
        })
    });
    gets.filter_map(|get| of_get(get, container)).chain(grpc).collect()
}

fn of_get(get: &HTTPGetAction, container: &Container) -> Option<Probe> {
    let port = match &get.port {
        IntOrString::Int(port) => *port,
        IntOrString::String(name) => {
            container
                .ports
                .iter()
                .flatten()
                .find(|port| port.name.as_ref() == Some(name))?
                .container_port
        }
    };
    let mut probe = Probe { port: port.try_into().ok()?, ..Probe::default() };
    if get.scheme.as_deref() != Some("HTTPS") {
        let path = get.path.as_deref().unwrap_or_default();
        probe.method = "GET".into();
        probe.path = format!("/{}", path.strip_prefix('/').unwrap_or(path));
    }
    Some(probe)
}
