//! Converts Kubernetes objects to the model.

use std::{collections::BTreeSet, str::FromStr};

use borough_api::{
    catalog::{MAX_ZONE_BYTES, topology},
    v1::{Fallback, Topology},
};
use borough_config::{
    InjectRequest, PlaneRef, keys,
    pod::{CONTAINERS_VARIABLE, PROXY_CONTAINER, REDIRECT_CONTAINER},
};
use k8s_openapi::{
    api::{
        core::v1 as core,
        discovery::v1::{self as discovery, EndpointSlice},
    },
    apimachinery::pkg::util::intstr::IntOrString,
};
use kube::ResourceExt;

use super::{
    Account, Followed, Listed, Pod, Service, ServicePort, Slice, SliceEndpoint, Snapshot,
    TargetPort, Workload, shapes,
};
use crate::json_filter::Shape;

impl Followed for core::Pod {
    type Model = Pod;

    const SHAPE: Shape = shapes::POD;
    const MAX_OBJECTS: usize = 10_000;
    const MAX_BYTES: usize = 16 << 20;
    const ROUTES_CALLS: bool = true;

    fn to_model(&self) -> Option<Pod> {
        let spec = self.spec.as_ref()?;
        let status = self.status.as_ref();
        let containers = || spec.init_containers.iter().flatten().chain(&spec.containers);
        let app = || containers().filter(|container| container.name != PROXY_CONTAINER);
        let proxy = containers().find(|container| container.name == PROXY_CONTAINER);
        let mut conditions = status.iter().flat_map(|status| status.conditions.iter().flatten());
        let ports = app()
            .flat_map(|container| container.ports.iter().flatten())
            .filter(|port| is_tcp(port.protocol.as_deref()))
            .filter_map(|port| Some((port.name.clone(), port.container_port.try_into().ok()?)));
        Some(Pod {
            name: self.name_any(),
            uid: self.uid()?.parse().ok()?,
            account: Account {
                namespace: self.namespace()?.parse().ok()?,
                name: spec.service_account_name.as_deref().unwrap_or("default").parse().ok()?,
            },
            workload: workload(self),
            labels: self.labels().clone(),
            address: status.and_then(|status| status.pod_ip.as_ref()?.parse().ok()),
            plane: labelled_plane(self).filter(|_| proxy.is_some()),
            proxy_image: proxy.and_then(|proxy| proxy.image.clone()),
            inject_request: self
                .annotations()
                .get(keys::INJECT)
                .and_then(|value| InjectRequest::read(value)),
            workload_api: self
                .annotations()
                .get(keys::WORKLOAD_API)
                .filter(|value| *value == keys::ON)
                .map(|_| annotated_list(self, keys::WORKLOAD_API_PEERS)),
            wants_workers: self
                .annotations()
                .get(keys::PROXY_WORKERS)
                .is_some_and(|count| count.parse().is_ok_and(|count: usize| count > 1)),
            is_terminating: self.metadata.deletion_timestamp.is_some(),
            is_ready: status.is_some_and(|status| status.pod_ip.is_some())
                && self.metadata.deletion_timestamp.is_none()
                && !conditions
                    .any(|condition| condition.type_ == "Ready" && condition.status != "True"),
            finished: matches!(
                status.and_then(|status| status.phase.as_deref()),
                Some("Succeeded" | "Failed")
            ),
            ports: ports.collect(),
            probed_ports: app().flat_map(probed_ports).collect(),
            loopback_ports: annotated_list(self, keys::LOOPBACK_PORTS),
            opaque_ports: annotated_list(self, keys::OPAQUE_PORTS),
            proxy_protocol_ports: annotated_list(self, keys::PROXY_PROTOCOL_PORTS),
            has_other_ports: app()
                .flat_map(|container| container.ports.iter().flatten())
                .any(|port| !is_tcp(port.protocol.as_deref())),
            other_address: status
                .and_then(|status| status.pod_ips.as_ref()?.get(1)?.ip.parse().ok()),
            node: spec.node_name.clone(),
            node_addresses: status
                .iter()
                .flat_map(|status| {
                    status.host_ips.iter().flatten().map(|host| &host.ip).chain(&status.host_ip)
                })
                .filter_map(|ip| ip.parse().ok())
                .collect(),
            probes: app().flat_map(super::probes::of).collect(),
            on_host_network: spec.host_network == Some(true),
            opens_any_port: containers().any(|container| container.name == REDIRECT_CONTAINER)
                || proxy.is_some_and(|proxy| has_variable(proxy, CONTAINERS_VARIABLE)),
            has_started: app_has_started(spec, status),
        })
    }

    fn slot_in(snapshot: &mut Snapshot) -> &mut Listed<Pod> {
        &mut snapshot.pods
    }

    /// A pod that gets an address has changed, so the watch brings it again.
    fn is_dispensable(pod: &Pod) -> bool {
        pod.address.is_none() || pod.finished
    }

    fn is_finished(pod: &Pod) -> bool {
        pod.finished
    }
}

impl Followed for core::Service {
    type Model = Service;

    const SHAPE: Shape = shapes::SERVICE;
    const MAX_OBJECTS: usize = 2000;
    const ROUTES_CALLS: bool = true;

    fn to_model(&self) -> Option<Service> {
        let spec =
            self.spec.as_ref().filter(|spec| spec.type_.as_deref() != Some("ExternalName"))?;
        let (tcp, other): (Vec<_>, Vec<_>) =
            spec.ports.iter().flatten().partition(|port| is_tcp(port.protocol.as_deref()));
        let super::rules::Annotated { rules, max_requests, fallback, backend_for, flaws } =
            super::rules::read(self.annotations());
        let addresses =
            spec.cluster_ips.iter().flatten().filter_map(|address| address.parse().ok());
        let mut service = Service {
            name: self.name_any(),
            selector: spec.selector.clone().unwrap_or_default(),
            ports: tcp.into_iter().filter_map(service_port).collect(),
            has_other_ports: !other.is_empty(),
            headless: spec.cluster_ip.as_deref() == Some("None"),
            opted_out: self
                .annotations()
                .get(keys::CAPTURE)
                .is_some_and(|value| value == keys::OFF),
            sticky: spec.session_affinity.as_deref() == Some("ClientIP"),
            export_to: annotated_list(self, keys::EXPORT_TO),
            addresses: addresses.collect(),
            rules,
            max_requests,
            fallback: None,
            backend_for,
            node_local: spec.internal_traffic_policy.as_deref() == Some("Local"),
            flaws,
        };
        match fallback.as_ref().and_then(|fallback| fallback_obstacle(fallback, &service)) {
            Some(obstacle) => {
                service.flaws.push(format!("its annotation {} {obstacle}", keys::FALLBACK));
            }
            None => service.fallback = fallback,
        }
        Some(service)
    }

    fn slot_in(snapshot: &mut Snapshot) -> &mut Listed<Service> {
        &mut snapshot.services
    }
}

impl Followed for EndpointSlice {
    type Model = Slice;

    const SHAPE: Shape = shapes::SLICE;
    const MAX_OBJECTS: usize = 5000;
    const MAX_BYTES: usize = 8 << 20;
    /// A slice can have 1,000 endpoints, each of which can name its node twice.
    const MAX_FIELD_BYTES: usize = 1 << 20;
    const ROUTES_CALLS: bool = true;

    fn to_model(&self) -> Option<Slice> {
        let ports = self.ports.iter().flatten().filter_map(|port| {
            Some((port.name.clone().unwrap_or_default(), port.port?.try_into().ok()?))
        });
        let endpoints = self.endpoints.iter().filter_map(|endpoint| {
            let conditions = endpoint.conditions.clone().unwrap_or_default();
            // Kubernetes says to read an unknown `ready` as true.
            let ready = conditions.ready.unwrap_or(true);
            let pod_uid =
                endpoint.target_ref.as_ref().and_then(|target| target.uid.as_ref()?.parse().ok());
            // Like kube-proxy, this uses only the first address.
            let address = endpoint.addresses.first().and_then(|address| address.parse().ok());
            let hostname = endpoint.hostname.clone();
            (ready || conditions.serving == Some(true)).then_some(SliceEndpoint {
                pod_uid,
                address,
                ready,
                hostname,
                zone: zone_of(endpoint),
                topology: topology_of(endpoint),
            })
        });
        let zones = self
            .endpoints
            .iter()
            .filter_map(|endpoint| endpoint.node_name.clone().zip(zone_of(endpoint)));
        Some(Slice {
            service: self.labels().get("kubernetes.io/service-name")?.clone(),
            ports: ports.collect(),
            endpoints: endpoints.collect(),
            zones: zones.collect(),
        })
    }

    fn slot_in(snapshot: &mut Snapshot) -> &mut Listed<Slice> {
        &mut snapshot.slices
    }
}

/// Why the Service cannot have this fallback, in words that follow the annotation's name.
fn fallback_obstacle(fallback: &Fallback, service: &Service) -> Option<&'static str> {
    if service.headless {
        Some("cannot apply to a headless Service, whose callers dial its pods")
    } else if service.opted_out {
        Some("cannot apply to a Service that has opted out of the mesh")
    } else if service.ports.is_empty() {
        Some("cannot apply to a Service with no TCP port")
    } else if fallback.port != 0 && service.ports.len() > 1 {
        Some(
            "can have a port only if the Service has one TCP port; without it, each port goes to the same one",
        )
    } else {
        None
    }
}

fn zone_of(endpoint: &discovery::Endpoint) -> Option<String> {
    endpoint.zone.clone().filter(|zone| zone.len() <= MAX_ZONE_BYTES)
}

/// An endpoint loses hints that are past their bounds. Callers then ignore all hints of its Service.
fn topology_of(endpoint: &discovery::Endpoint) -> Topology {
    let hints = endpoint.hints.clone().unwrap_or_default();
    let whole = Topology {
        node: endpoint.node_name.clone().unwrap_or_default(),
        for_nodes: hints.for_nodes.into_iter().flatten().map(|hint| hint.name).collect(),
        for_zones: hints.for_zones.into_iter().flatten().map(|hint| hint.name).collect(),
    };
    if topology::is_sound(&whole) {
        return whole;
    }
    Topology { node: whole.node, ..Topology::default() }
}

/// Parses a comma-separated annotation. It skips items that cannot be read, and stops after 1,024.
fn annotated_list<T: FromStr + Ord>(object: &impl ResourceExt, key: &str) -> BTreeSet<T> {
    let list = object.annotations().get(key).into_iter().flat_map(|list| list.split(','));
    list.filter_map(|item| item.trim().parse().ok()).take(1024).collect()
}

fn is_tcp(protocol: Option<&str>) -> bool {
    protocol.is_none_or(|protocol| protocol == "TCP")
}

fn has_variable(container: &core::Container, name: &str) -> bool {
    container.env.iter().flatten().any(|variable| variable.name == name)
}

/// Looks only at the regular containers, because sidecars start before them.
fn app_has_started(spec: &core::PodSpec, status: Option<&core::PodStatus>) -> bool {
    let statuses =
        status.and_then(|status| status.container_statuses.as_deref()).unwrap_or_default();
    let has_started = |status: &core::ContainerStatus| {
        let mut states = status.state.iter().chain(&status.last_state);
        states.any(|state| state.running.is_some() || state.terminated.is_some())
    };
    spec.containers.iter().all(|container| {
        statuses.iter().any(|status| status.name == container.name && has_started(status))
    })
}

fn labelled_plane(pod: &core::Pod) -> Option<PlaneRef> {
    Some(PlaneRef {
        namespace: pod.labels().get(keys::PLANE_NAMESPACE)?.parse().ok()?,
        name: pod.labels().get(keys::PLANE_NAME)?.parse().ok()?,
    })
}

/// Finds the pod's workload. A ReplicaSet's name is its Deployment's and the template's hash, so
/// the plane need not watch ReplicaSets.
fn workload(pod: &core::Pod) -> Workload {
    let Some(owner) = pod.owner_references().iter().find(|owner| owner.controller == Some(true))
    else {
        return Workload { kind: "Pod".into(), name: pod.name_any().into() };
    };
    let deployment = pod
        .labels()
        .get("pod-template-hash")
        .filter(|_| owner.kind == "ReplicaSet")
        .and_then(|hash| owner.name.strip_suffix(hash.as_str())?.strip_suffix('-'));
    match deployment {
        Some(name) => Workload { kind: "Deployment".into(), name: name.into() },
        None => Workload { kind: owner.kind.as_str().into(), name: owner.name.as_str().into() },
    }
}

fn probed_ports(container: &core::Container) -> BTreeSet<u16> {
    let probes = [&container.startup_probe, &container.readiness_probe, &container.liveness_probe];
    let ports = probes.into_iter().flatten().filter_map(|probe| {
        let http = probe.http_get.as_ref().map(|http| &http.port);
        match http.or(probe.tcp_socket.as_ref().map(|tcp| &tcp.port)) {
            Some(IntOrString::Int(port)) => Some(*port),
            // A port with a name is declared by the container, and so is known already.
            Some(IntOrString::String(_)) => None,
            None => probe.grpc.as_ref().map(|grpc| grpc.port),
        }
    });
    ports.filter_map(|port| port.try_into().ok()).collect()
}

fn service_port(port: &core::ServicePort) -> Option<ServicePort> {
    let target = match &port.target_port {
        Some(IntOrString::String(name)) => TargetPort::Name(name.clone()),
        Some(IntOrString::Int(number)) => TargetPort::Number((*number).try_into().ok()?),
        None => TargetPort::Number(port.port.try_into().ok()?),
    };
    let name = port.name.clone().unwrap_or_default();
    Some(ServicePort { name, port: port.port.try_into().ok()?, target })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{json_filter::JsonFilter, model::Observed};

    /// Also checks that the fields which a watch keeps give the same model.
    fn model<K: Followed>(yaml: &str) -> Option<K::Model> {
        let json = serde_saphyr::from_str::<serde_json::Value>(yaml).unwrap().to_string();
        let whole = serde_json::from_str::<K>(&json).unwrap().to_model();
        let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
        let mut source = JsonFilter::new(json.as_bytes());
        let filtered = runtime.block_on(Observed::<K>::read(&mut source)).unwrap().model;
        assert!(filtered.as_deref() == whole.as_ref(), "the shape lacks a field of {yaml}");
        whole
    }

    fn pod(metadata: &str, spec: &str) -> Pod {
        let yaml =
            format!("metadata: {{name: p, namespace: shop, uid: u1, {metadata}}}\nspec: {spec}");
        model::<core::Pod>(&yaml).unwrap()
    }

    #[test]
    fn a_pod_belongs_to_its_deployment_its_controller_or_itself() {
        let owned = |kind: &str, name: &str| {
            let owner =
                format!("{{apiVersion: v1, kind: {kind}, name: {name}, uid: o, controller: true}}");
            let metadata =
                format!("labels: {{pod-template-hash: 5d9}}, ownerReferences: [{owner}]");
            let workload = pod(&metadata, "{containers: []}").workload;
            format!("{}/{}", workload.kind, workload.name)
        };
        assert_eq!(owned("ReplicaSet", "web-5d9"), "Deployment/web");
        assert_eq!(owned("ReplicaSet", "web"), "ReplicaSet/web");
        assert_eq!(owned("Job", "web-5d9"), "Job/web-5d9");
        assert_eq!(&*pod("", "{containers: []}").workload.kind, "Pod");
    }

    #[test]
    fn a_pod_is_meshed_only_with_both_the_labels_and_the_proxy() {
        let labels = "labels: {borough.mesh/plane-namespace: shop, borough.mesh/plane-name: main}";
        let proxy = "{initContainers: [{name: borough-proxy}], containers: []}";
        assert_eq!(pod(labels, proxy).plane, Some("shop/main".parse().unwrap()));
        assert_eq!(pod(labels, "{containers: []}").plane, None);
        assert_eq!(pod("", proxy).plane, None);
    }

    #[test]
    fn a_pods_ports_are_the_apps_tcp_ports_and_not_the_proxys() {
        let pod = pod(
            "annotations: {borough.mesh/loopback-ports: '1, 2,x'}",
            "{initContainers: [{name: borough-proxy, ports: [{containerPort: 7643}]}],
              containers: [{name: a, ports: [{containerPort: 80}, {containerPort: 81, protocol: UDP}],
                livenessProbe: {grpc: {port: 90}}, startupProbe: {tcpSocket: {port: 91}}}]}",
        );
        assert_eq!(pod.ports, [(None, 80)]);
        assert_eq!(pod.probed_ports, [90, 91].into());
        assert_eq!(pod.loopback_ports, [1, 2].into());
    }

    #[test]
    fn a_slice_keeps_ready_and_still_serving_pods() {
        let slice = model::<EndpointSlice>(
            "
            metadata: {name: s, labels: {kubernetes.io/service-name: web}}
            addressType: IPv4
            endpoints:
            - {addresses: [], targetRef: {uid: a}}
            - {addresses: [10.0.0.7]}
            - {addresses: [], targetRef: {uid: b}, conditions: {ready: false, serving: true}}
            - {addresses: [], targetRef: {uid: c}, conditions: {ready: false, serving: false}}",
        );
        let endpoints = slice.unwrap().endpoints;
        let kept: Vec<_> = endpoints
            .iter()
            .map(|endpoint| (endpoint.pod_uid.as_ref().map(|uid| uid.as_str()), endpoint.ready))
            .collect();
        assert_eq!(kept, [(Some("a"), true), (None, true), (Some("b"), false)]);
        assert_eq!(endpoints[1].address, Some([10, 0, 0, 7].into()));
    }

    #[test]
    fn an_endpoint_keeps_its_zone_unless_no_node_could_have_it() {
        let slice = model::<EndpointSlice>(&format!(
            "
            metadata: {{name: s, labels: {{kubernetes.io/service-name: web}}}}
            addressType: IPv4
            endpoints:
            - {{addresses: [], zone: west-1a}}
            - {{addresses: []}}
            - {{addresses: [], zone: {}}}",
            "z".repeat(MAX_ZONE_BYTES + 1)
        ));
        let zones = Vec::from_iter(slice.unwrap().endpoints.into_iter().map(|listed| listed.zone));
        assert_eq!(zones, [Some("west-1a".to_owned()), None, None]);
    }

    #[test]
    fn a_slice_keeps_the_hints_and_the_zone_of_every_endpoints_node() {
        let slice = model::<EndpointSlice>(
            "
            metadata: {name: s, labels: {kubernetes.io/service-name: web}}
            addressType: IPv4
            endpoints:
            - {addresses: [], nodeName: one, zone: a, hints: {forNodes: [{name: one}], forZones: [{name: b}]}}
            - {addresses: [], nodeName: two, zone: b, conditions: {ready: false}}",
        );
        let slice = slice.unwrap();
        let topology = Topology {
            node: "one".into(),
            for_nodes: vec!["one".into()],
            for_zones: vec!["b".into()],
        };
        assert_eq!(slice.endpoints[0].topology, topology);
        assert_eq!(slice.zones, [("one".into(), "a".into()), ("two".into(), "b".into())].into());
    }

    #[test]
    fn a_pod_keeps_its_node_and_a_service_its_traffic_policy() {
        assert_eq!(pod("", "{nodeName: one, containers: []}").node.as_deref(), Some("one"));
        let yaml = "{metadata: {name: s}, spec: {internalTrafficPolicy: Local}}";
        assert!(model::<core::Service>(yaml).unwrap().node_local);
    }

    #[test]
    fn a_fallback_that_cannot_apply_is_a_flaw_and_is_not_kept() {
        for (more, spec, cause) in [
            ("", "{clusterIP: None, ports: [{port: 80}]}", "headless"),
            ("borough.mesh/capture: 'off'", "{ports: [{port: 80}]}", "opted out"),
            ("", "{ports: [{port: 53, protocol: UDP}]}", "no TCP port"),
            ("", "{ports: [{port: 80}, {port: 81}]}", "one TCP port"),
        ] {
            let annotations = format!("{{borough.mesh/fallback: 'a.b.c.borough:80', {more}}}");
            let yaml =
                format!("{{metadata: {{name: s, annotations: {annotations}}}, spec: {spec}}}");
            let Service { fallback, flaws, .. } = model::<core::Service>(&yaml).unwrap();
            assert!(fallback.is_none() && flaws.concat().contains(cause), "{cause}: {flaws:?}");
        }
    }

    #[test]
    fn a_pod_opens_any_port_if_it_is_redirected_or_its_proxy_knows_its_containers() {
        let opens = |container: &str| {
            pod("", &format!("{{initContainers: [{container}], containers: []}}")).opens_any_port
        };
        assert!(opens("{name: borough-proxy, env: [{name: BOROUGH_CONTAINERS, value: a}]}"));
        assert!(opens("{name: borough-redirect}"));
        assert!(!opens("{name: borough-proxy}"));
        assert!(!opens("{name: other, env: [{name: BOROUGH_CONTAINERS, value: a}]}"));
    }

    #[test]
    fn a_pod_has_started_once_each_of_its_containers_has() {
        let has_started = |second: &str| {
            let statuses = format!("[{{name: a, state: {{running: {{}}}}}}, {second}]");
            let spec = "{containers: [{name: a}, {name: b}]}";
            pod("", &format!("{spec}\nstatus: {{containerStatuses: {statuses}}}")).has_started
        };
        assert!(has_started("{name: b, state: {running: {}}}"));
        assert!(has_started(
            "{name: b, state: {waiting: {}}, lastState: {terminated: {exitCode: 1}}}"
        ));
        assert!(!has_started("{name: b, state: {waiting: {}}}"));
        assert!(!has_started(""));
    }
}
