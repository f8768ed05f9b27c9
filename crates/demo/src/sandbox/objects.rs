//! The manifests of a sandbox, as the API server and its controllers would hold them.

use std::net::IpAddr;

use anyhow::Result;
use borough_config::{Namespace, PlaneRef, Role, keys};
use borough_manifest::Inject;
use serde_json::{Value, json};

use super::{IMAGE, Pod, PodSpec, ServiceSpec};

pub(super) fn manifest(plane: &PlaneRef, pods: &[Pod], services: &[ServiceSpec]) -> Result<String> {
    let mut objects: Vec<_> = pods.iter().map(pod).collect();
    objects.extend(services.iter().flat_map(|spec| service(plane, spec, pods)));
    let plain = borough_manifest::to_yaml(&objects);
    Ok(borough_manifest::inject(plain.as_bytes(), &Inject::new(plane.clone(), IMAGE.parse()?))?
        .text)
}

pub(super) fn admin_binding(namespace: &Namespace, user: &str) -> Value {
    json!({
        "apiVersion": "rbac.authorization.k8s.io/v1",
        "kind": "RoleBinding",
        "metadata": {"name": "admin", "namespace": namespace},
        "roleRef": {"apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole", "name": "admin"},
        "subjects": [{"kind": "User", "name": user}],
    })
}

/// A pod of the plane or of its gateway. Its name is also its UID.
pub(super) fn own_pod(plane: &PlaneRef, role: Role, name: &str, address: IpAddr) -> Value {
    let labels = json!({keys::PLANE_NAMESPACE: plane.namespace, keys::PLANE_NAME: plane.name, keys::ROLE: role.as_str()});
    json!({
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": name, "namespace": plane.namespace, "uid": name, "labels": labels},
        "spec": {
            "serviceAccountName": plane.object_name(role),
            "containers": [{"name": role.as_str(), "image": IMAGE}],
        },
        "status": {"phase": "Running", "podIP": address},
    })
}

fn pod(pod: &Pod) -> Value {
    let PodSpec { app, ports, loopback_ports, opaque_ports, meshed, template_hash, .. } = &pod.spec;
    let mut annotations = json!({});
    if !meshed {
        annotations[keys::INJECT] = keys::OFF.into();
    }
    for (key, ports) in [
        (keys::LOOPBACK_PORTS, loopback_ports),
        (keys::OPAQUE_PORTS, opaque_ports),
        (keys::PROXY_PROTOCOL_PORTS, &pod.spec.proxy_protocol_ports),
    ] {
        annotations[key] = ports.iter().map(u16::to_string).collect::<Vec<_>>().join(",").into();
    }
    let owner = format!("{app}-{template_hash}");
    let mut labels = json!({"app": app, "pod-template-hash": template_hash});
    // As in an install, a pod of the dashboard's account is labelled as one of Borough's own.
    if PlaneRef::of_object(app, Role::Dashboard).is_some() {
        labels[keys::ROLE] = Role::Dashboard.as_str().into();
    }
    if let Some(zone) = &pod.spec.zone {
        labels["topology.kubernetes.io/zone"] = json!(zone);
    }
    let ports: Vec<_> = ports.iter().map(|port| json!({"containerPort": port})).collect();
    let mut spec = json!({"serviceAccountName": app, "containers": [{"name": app, "image": IMAGE, "ports": ports}]});
    if let Some(node) = &pod.spec.node {
        spec["nodeName"] = json!(node);
    }
    json!({
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {
            "name": pod.name,
            "namespace": pod.namespace,
            "uid": pod.uid,
            "labels": labels,
            "annotations": annotations,
            "ownerReferences": [{"apiVersion": "apps/v1", "kind": "ReplicaSet", "name": owner, "uid": owner, "controller": true}],
        },
        "spec": spec,
        "status": {
            "phase": "Running",
            "podIP": pod.address,
            "containerStatuses": [{"name": app, "state": {"running": {}}}],
        },
    })
}

/// A Service and its EndpointSlice.
fn service(plane: &PlaneRef, spec: &ServiceSpec, pods: &[Pod]) -> [Value; 2] {
    let namespace = spec.namespace.as_ref().unwrap_or(&plane.namespace);
    // Two planes' pods can be behind one Service.
    let slice = format!("{}-{}", spec.name, plane.name);
    let ports = spec.ports.iter();
    let (ports, targets): (Vec<_>, Vec<_>) = ports
        .map(|(port, target)| {
            let name = format!("port-{port}");
            (
                json!({"name": name, "port": port, "targetPort": target}),
                json!({"name": name, "port": target}),
            )
        })
        .unzip();
    let selected =
        pods.iter().filter(|pod| pod.spec.app == spec.app && pod.namespace == *namespace);
    let endpoints: Vec<_> = selected.map(|pod| endpoint(pod, spec)).collect();
    let traffic_policy = if spec.node_local { "Local" } else { "Cluster" };
    let mut annotations: Value = spec.annotations.iter().cloned().collect();
    annotations[keys::EXPORT_TO] = spec.export_to.join(",").into();
    let address = spec.address.map_or("None".to_owned(), |address| address.to_string());
    [
        json!({
            "apiVersion": "v1",
            "kind": "Service",
            "metadata": {"name": spec.name, "namespace": namespace, "annotations": annotations},
            "spec": {"selector": {"app": spec.app}, "ports": ports, "clusterIP": address, "clusterIPs": [address], "internalTrafficPolicy": traffic_policy},
        }),
        json!({
            "apiVersion": "discovery.k8s.io/v1",
            "kind": "EndpointSlice",
            "metadata": {"name": slice, "namespace": namespace, "labels": {"kubernetes.io/service-name": spec.name}},
            "addressType": "IPv4",
            "ports": targets,
            "endpoints": endpoints,
        }),
    ]
}

fn endpoint(pod: &Pod, service: &ServiceSpec) -> Value {
    let mut endpoint =
        json!({"addresses": [pod.address], "hostname": pod.name, "targetRef": {"uid": pod.uid}});
    if let Some(node) = &pod.spec.node {
        endpoint["nodeName"] = json!(node);
    }
    if let Some(zone) = &pod.spec.zone {
        endpoint["zone"] = json!(zone);
        if service.prefers_same_zone {
            endpoint["hints"] = json!({"forZones": [{"name": zone}]});
        }
    }
    endpoint
}
