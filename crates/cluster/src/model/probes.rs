//! The requests that the kubelet sends to a container.

use borough_api::v1::{Header, Probe, ProbeDetails};
use k8s_openapi::{
    api::core::v1::{self as core, Container, HTTPGetAction},
    apimachinery::pkg::util::intstr::IntOrString,
};

const GRPC_HEALTH: &str = "/grpc.health.v1.Health/Check";
const DEFAULT_PERIOD_SECONDS: u32 = 10;

/// The requests of a container's probes and hooks. A TCP probe sends no request.
pub(super) fn of(container: &Container) -> Vec<Probe> {
    let probes = [&container.startup_probe, &container.readiness_probe, &container.liveness_probe];
    let probes = probes.into_iter().flatten().filter_map(|probe| of_probe(probe, container));
    let hooks =
        container.lifecycle.iter().flat_map(|hooks| hooks.post_start.iter().chain(&hooks.pre_stop));
    let hooks = hooks.filter_map(|hook| of_get(hook.http_get.as_ref()?, 0, container));
    probes.chain(hooks).collect()
}

fn of_probe(probe: &core::Probe, container: &Container) -> Option<Probe> {
    let period = probe.period_seconds.and_then(|seconds| u32::try_from(seconds).ok());
    let period_seconds = period.filter(|seconds| *seconds > 0).unwrap_or(DEFAULT_PERIOD_SECONDS);
    if let Some(get) = &probe.http_get {
        return of_get(get, period_seconds, container);
    }
    Some(Probe {
        port: probe.grpc.as_ref()?.port.try_into().ok()?,
        method: "POST".into(),
        path: GRPC_HEALTH.into(),
        details: Some(ProbeDetails { period_seconds, ..ProbeDetails::default() }),
    })
}

fn of_get(get: &HTTPGetAction, period_seconds: u32, container: &Container) -> Option<Probe> {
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
    let path = get.path.as_deref().unwrap_or_default();
    let path = format!("/{}", path.strip_prefix('/').unwrap_or(path));
    let headers = get.http_headers.iter().flatten();
    let headers =
        headers.map(|header| Header { name: header.name.clone(), value: header.value.clone() });
    let mut details =
        ProbeDetails { period_seconds, headers: headers.collect(), ..ProbeDetails::default() };
    let mut probe = Probe { port: port.try_into().ok()?, ..Probe::default() };
    if get.scheme.as_deref() == Some("HTTPS") {
        details.https_path = path;
    } else {
        probe.method = "GET".into();
        probe.path = path;
    }
    Some(Probe { details: Some(details), ..probe })
}
