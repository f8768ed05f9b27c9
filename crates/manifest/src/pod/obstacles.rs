//! The pods that must not get a proxy, and why.

use borough_config::{Role, keys, pod, ports};
use serde_json::Value;

use super::{
    Workload, containers, is_empty, list, name,
    sidecar::{
        HEALTH_PORT_NAME, IDENTITY_VOLUME, RESOLV_CONF, STATE_VOLUME, SYSCTL, TUNNEL_PORT_NAME,
    },
};

/// The containers by which other meshes are known.
const MESH_CONTAINERS: [&str; 9] = [
    "istio-proxy",
    "istio-init",
    "istio-validation",
    "linkerd-proxy",
    "linkerd-init",
    "kuma-sidecar",
    "kuma-init",
    "consul-dataplane",
    "consul-connect-inject-init",
];

/// The labels and annotations that ask another mesh's webhook for its sidecar.
const MESH_REQUESTS: [&str; 4] = [
    "sidecar.istio.io/inject",
    "linkerd.io/inject",
    "kuma.io/sidecar-injection",
    "consul.hashicorp.com/connect-inject",
];

impl Workload {
    /// Why this workload, which has no proxy, cannot get one.
    pub fn obstacle(&self) -> Option<String> {
        let metadata = &self.template["metadata"];
        let spec = &self.template["spec"];
        let opt_out = self.annotation(keys::INJECT);
        // To YAML 1.1 a bare `off` is a boolean.
        if opt_out == keys::OFF || opt_out == false {
            Some(format!("its pod has the annotation {}: {}", keys::INJECT, keys::OFF))
        } else if metadata["labels"][keys::ROLE] == Role::Plane.as_str() {
            Some("it is a plane, which needs no proxy".into())
        } else if spec["hostNetwork"] == true {
            Some("with hostNetwork the proxy would take the node's ports".into())
        } else if spec["os"]["name"] == "windows"
            || spec["nodeSelector"]["kubernetes.io/os"] == "windows"
        {
            Some("it runs on Windows, and the proxy on Linux only".into())
        } else if !searches_the_cluster(spec) {
            Some("its dnsPolicy leaves out the cluster's search path, by which the proxy finds its plane".into())
        } else if self.selects_by_default
            && is_empty(&self.object["spec"]["selector"])
            && is_empty(&metadata["labels"])
        {
            Some("it has no selector and no labels, so ours would become its selector".into())
        } else {
            other_mesh(metadata, spec)
                .or_else(|| name_in_use(metadata, spec))
                .or_else(|| containers(spec).find_map(container_clash))
                .or_else(|| sysctl_clash(spec))
        }
    }

    pub fn has_proxy_container(&self) -> bool {
        containers(&self.template["spec"]).any(|c| c["name"] == pod::PROXY_CONTAINER)
    }
}

/// The pod's own setting of [`SYSCTL`], whose name may have slashes for dots.
pub(super) fn lowest_port_sysctl(spec: &Value) -> Option<&Value> {
    let sysctls = list(&spec["securityContext"]["sysctls"]);
    sysctls.iter().find(|sysctl| name(sysctl).replace('/', ".") == SYSCTL).map(|s| &s["value"])
}

fn searches_the_cluster(spec: &Value) -> bool {
    let mut searches = list(&spec["dnsConfig"]["searches"]).iter().filter_map(Value::as_str);
    match spec["dnsPolicy"].as_str() {
        Some("Default") => false,
        Some("None") => searches.any(|domain| domain.starts_with("svc.")),
        _ => true,
    }
}

fn other_mesh(metadata: &Value, spec: &Value) -> Option<String> {
    if let Some(name) = containers(spec).map(name).find(|name| MESH_CONTAINERS.contains(name)) {
        return Some(format!("it has another mesh's container, {name}"));
    }
    let asks = |key: &&str| {
        let values = [&metadata["labels"][key], &metadata["annotations"][key]];
        values.iter().any(|value| matches!(value.as_str(), Some("true" | "enabled" | "ingress")))
    };
    let key = MESH_REQUESTS.into_iter().find(asks)?;
    Some(format!("it asks for another mesh's sidecar, with {key}"))
}

fn name_in_use(metadata: &Value, spec: &Value) -> Option<String> {
    let all = |key| containers(spec).flat_map(move |container| list(&container[key]));
    let volumes = list(&spec["volumes"]).iter().chain(all("volumeMounts"));
    let labels = metadata["labels"].as_object().into_iter().flat_map(|labels| labels.keys());
    let taken = |what: &str, name: &str, ours: &[&str]| {
        ours.contains(&name).then(|| format!("it has a {what} named {name}, which inject adds"))
    };
    containers(spec)
        .find_map(|container| {
            taken("container", name(container), &[pod::PROXY_CONTAINER, pod::REDIRECT_CONTAINER])
        })
        .or(volumes
            .map(name)
            .find_map(|name| taken("volume", name, &[IDENTITY_VOLUME, STATE_VOLUME])))
        .or(all("ports")
            .find_map(|port| taken("port", name(port), &[TUNNEL_PORT_NAME, HEALTH_PORT_NAME])))
        .or(all("env").map(name).find_map(|name| {
            taken("variable", name, &[pod::CONTAINER_VARIABLE, pod::ENTRYPOINT_IMAGE_VARIABLE])
        }))
        .or(labels
            .map(String::as_str)
            .find_map(|key| taken("label", key, &[keys::PLANE_NAMESPACE, keys::PLANE_NAME])))
}

fn container_clash(container: &Value) -> Option<String> {
    let name = name(container);
    let declares =
        |port: &u16| list(&container["ports"]).iter().any(|p| p["containerPort"] == *port);
    if let Some(port) = ports::OF_PROXY.into_iter().find(declares) {
        return Some(format!("container {name} declares port {port}, which the proxy needs"));
    }
    if mounts(container, pod::TAKEOVER_DIR) {
        return Some(format!(
            "container {name} mounts its own {}, where the launcher goes",
            pod::TAKEOVER_DIR
        ));
    }
    mounts(container, RESOLV_CONF).then(|| {
        format!("container {name} mounts its own {RESOLV_CONF}, so the proxy would see no calls")
    })
}

pub(super) fn mounts(container: &Value, ours: &str) -> bool {
    let mut paths =
        list(&container["volumeMounts"]).iter().map(|mount| mount["mountPath"].as_str());
    paths.any(|path| path.is_some_and(|path| segments(path).eq(segments(ours))))
}

fn sysctl_clash(spec: &Value) -> Option<String> {
    let value = lowest_port_sysctl(spec)?;
    let port = value.as_str().and_then(|text| text.parse::<u16>().ok());
    port.is_none_or(|port| port > ports::DNS).then(|| {
        format!("its sysctl {SYSCTL} is {value}, and the proxy needs \"{}\" or lower", ports::DNS)
    })
}

fn segments(path: &str) -> impl Iterator<Item = &str> {
    path.split('/').filter(|segment| !matches!(*segment, "" | "."))
}
