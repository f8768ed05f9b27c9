//! The objects of a gateway. `charts/borough` must render the same.

use borough_config::{Role, keys, pod, ports};
use serde_json::{Value, json};

use super::{Install, InstallError, disruption_budget, pod_spec};
use crate::{
    GatewayOptions, PullPolicy, container,
    objects::{Objects, named},
    resources,
};

/// A new pod must have been ready for this long before an old one stops. A peer that dials us needs
/// that time to find the new pod behind the Service.
const SETTLING_SECONDS: u32 = 10;
/// A pod that is being deleted goes on taking links for this long, while kube-proxy and the load
/// balancer take it out of the Service.
const UNLISTING_SECONDS: u32 = 5;
/// Covers [`UNLISTING_SECONDS`] and the longest drain.
const GRACE_SECONDS: u32 = 60;

/// The gateway never calls Kubernetes, so its account is in no binding.
pub(super) fn objects(
    install: &Install,
    own: &Objects,
    options: &GatewayOptions,
) -> Result<[Value; 4], InstallError> {
    options.check()?;
    Ok([
        own.account(Role::Gateway),
        service(own, options),
        disruption_budget(own, Role::Gateway),
        deployment(install, own, options)?,
    ])
}

fn service(own: &Objects, options: &GatewayOptions) -> Value {
    let mut service = named(own.blank("v1", "Service", Role::Gateway), &own.plane.gateway_name());
    let mut annotations = json!({keys::CAPTURE: keys::OFF});
    for annotation in &options.annotations {
        annotations[&annotation.key] = json!(annotation.value);
    }
    service["metadata"]["annotations"] = annotations;

    let port = container::without_unset(json!({
        "name": "tls",
        "port": options.port,
        "targetPort": ports::GATEWAY,
        "nodePort": options.node_port,
    }));
    let ranges = &options.source_ranges;
    service["spec"] = container::without_unset(json!({
        "type": options.service_type.as_str(),
        "selector": own.labels(Role::Gateway),
        "ports": [port],
        "loadBalancerSourceRanges": (!ranges.is_empty()).then_some(ranges),
    }));
    service
}

fn deployment(
    install: &Install,
    own: &Objects,
    options: &GatewayOptions,
) -> Result<Value, InstallError> {
    let plane = &install.plane;
    let labels = own.labels(Role::Gateway);
    let mut spread = pod_spec::spread(&labels);
    for constraint in &mut spread {
        // An update would otherwise count the old pods, and could leave the new ones on one node.
        constraint["matchLabelKeys"] = json!(["pod-template-hash"]);
    }

    let deployment = own.blank("apps/v1", "Deployment", Role::Gateway);
    let mut deployment = named(deployment, &plane.gateway_name());
    deployment["spec"] = json!({
        "replicas": options.replicas,
        "minReadySeconds": SETTLING_SECONDS,
        "strategy": {"type": "RollingUpdate", "rollingUpdate": {"maxSurge": 1, "maxUnavailable": 0}},
        "selector": {"matchLabels": labels},
        "template": {
            "metadata": {"labels": labels, "annotations": {keys::INJECT: keys::OFF}},
            "spec": container::without_unset(json!({
                "serviceAccountName": plane.object_name(Role::Gateway),
                "automountServiceAccountToken": false,
                "enableServiceLinks": false,
                "terminationGracePeriodSeconds": GRACE_SECONDS,
                "topologySpreadConstraints": spread,
                "imagePullSecrets": install.pull_secrets()?,
                "containers": [container(install, options)?],
                "volumes": pod_spec::identity_volumes(plane),
            })),
        },
    });
    Ok(deployment)
}

fn container(install: &Install, options: &GatewayOptions) -> Result<Value, InstallError> {
    let mut env = vec![
        container::field_variable(pod::POD_IP_VARIABLE, "status.podIP"),
        container::memory_limit_variable(),
    ];
    env.extend(install.log_level.map(container::log_variable));
    env.extend(options.workers.map(container::workers_variable));
    Ok(container::without_unset(json!({
        "name": Role::Gateway.as_str(),
        "image": install.image.as_str(),
        "imagePullPolicy": install.image_pull_policy.map(PullPolicy::as_str),
        "command": [pod::CLI_PROGRAM],
        "args": ["gateway", "--plane", install.plane.to_string()],
        "env": env,
        "ports": [
            {"name": "tls", "containerPort": ports::GATEWAY},
            {"name": "health", "containerPort": ports::HEALTH},
        ],
        "volumeMounts": pod_spec::identity_mounts(),
        "readinessProbe": container::readiness_probe(2),
        "livenessProbe": container::liveness_probe(),
        "lifecycle": {"preStop": {"sleep": {"seconds": UNLISTING_SECONDS}}},
        "resources": options.resources.field(&resources::GATEWAY)?,
        "securityContext": container::security_context(),
        "terminationMessagePolicy": "FallbackToLogsOnError",
    })))
}
