//! The proxy's container and volumes.

use borough_config::{Mode, Role, keys, pod, ports};
use serde_json::{Value, json};

use super::{Flaw, Inject, Workload, list, name};
use crate::{PullPolicy, container, resources};

pub(super) const IDENTITY_VOLUME: &str = "borough-identity";
pub(super) const STATE_VOLUME: &str = "borough-state";
pub(super) const TUNNEL_PORT_NAME: &str = "borough-tunnel";
pub(super) const HEALTH_PORT_NAME: &str = "borough-health";
pub(super) const RESOLV_CONF: &str = "/etc/resolv.conf";
/// The lowest port that a process with no capabilities may bind. The proxy serves DNS.
pub(super) const SYSCTL: &str = "net.ipv4.ip_unprivileged_port_start";

pub(super) const RESOURCE_ANNOTATIONS: [&str; 4] = [
    keys::PROXY_CPU_REQUEST,
    keys::PROXY_CPU_LIMIT,
    keys::PROXY_MEMORY_REQUEST,
    keys::PROXY_MEMORY_LIMIT,
];

/// The user that the image runs as.
const IMAGE_USER: u32 = 65532;
const TOKEN_SECONDS: u32 = 3600;

impl Inject {
    /// The one container that needs a privilege, and that only while it runs.
    pub(super) fn redirector(
        &self,
        workload: &Workload,
        mode: Mode,
    ) -> Result<Option<Value>, Flaw> {
        let mut security = container::security_context();
        security["capabilities"]["add"] = json!(["NET_ADMIN"]);
        (security["runAsNonRoot"], security["runAsUser"]) = (json!(false), json!(0));
        let container = container::without_unset(json!({
            "name": pod::REDIRECT_CONTAINER,
            "image": self.image.as_str(),
            "imagePullPolicy": self.image_pull_policy.map(PullPolicy::as_str),
            "command": [pod::PROXY_PROGRAM, "--redirect"],
            "resources": self.resources(workload)?,
            "securityContext": security,
            "terminationMessagePolicy": "FallbackToLogsOnError",
        }));
        Ok((mode == Mode::Nftables).then_some(container))
    }

    pub(super) fn container(&self, workload: &Workload, mode: Mode) -> Result<Value, Flaw> {
        let mut env = vec![
            json!({"name": pod::PLANE_VARIABLE, "value": self.plane.to_string()}),
            json!({
                "name": pod::POD_IP_VARIABLE,
                "valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}},
            }),
        ];
        env.extend(self.log_level.map(container::log_variable));
        env.extend(
            self.wants_access_log(workload)?
                .then(|| json!({"name": pod::ACCESS_LOG_VARIABLE, "value": "json"})),
        );

        env.push(json!({"name": pod::POD_IPS_VARIABLE, "valueFrom": {"fieldRef": {"fieldPath": "status.podIPs"}}}));
        env.push(json!({"name": pod::MODE_VARIABLE, "value": mode.as_str()}));
        env.push(json!({"name": pod::CONTAINERS_VARIABLE, "value": lasting_containers(workload)}));
        env.push(container::memory_limit_variable());
        env.extend(workload.setting(keys::PROXY_WORKERS)?.map(container::workers_variable));
        if workload.wants_workload_api()? {
            env.push(json!({"name": pod::WORKLOAD_API_VARIABLE, "value": "true"}));
        }

        let mut readiness = container::readiness_probe(2);
        readiness["httpGet"]["path"] = json!(pod::ENFORCED_PATH);

        // The app starts only when this passes, and no restart would bring the plane any sooner.
        let mut startup = container::readiness_probe(1);
        startup["failureThreshold"] = json!(i32::MAX);

        // The proxy would inherit UID 0, which the kubelet refuses beside `runAsNonRoot`. A
        // cluster that assigns UIDs would not admit this pod in any case.
        let mut security = container::security_context();
        if mode == Mode::Nftables {
            security["runAsUser"] = json!(pod::REDIRECT_EXEMPT_USER);
        } else if workload.template["spec"]["securityContext"]["runAsUser"] == 0 {
            security["runAsUser"] = json!(IMAGE_USER);
        }

        Ok(container::without_unset(json!({
            "name": pod::PROXY_CONTAINER,
            "image": self.image.as_str(),
            "imagePullPolicy": self.image_pull_policy.map(PullPolicy::as_str),
            "restartPolicy": "Always",
            "command": [pod::PROXY_PROGRAM],
            "env": env,
            "ports": [
                {"name": TUNNEL_PORT_NAME, "containerPort": ports::TUNNEL},
                {"name": HEALTH_PORT_NAME, "containerPort": ports::HEALTH},
            ],
            "startupProbe": startup,
            "readinessProbe": readiness,
            "livenessProbe": container::liveness_probe(),
            "resources": self.resources(workload)?,
            "securityContext": security,
            "terminationMessagePolicy": "FallbackToLogsOnError",
            "volumeMounts": [
                {"name": IDENTITY_VOLUME, "mountPath": pod::IDENTITY_DIR, "readOnly": true},
                {"name": STATE_VOLUME, "mountPath": pod::STATE_DIR},
            ],
        })))
    }

    fn wants_access_log(&self, workload: &Workload) -> Result<bool, Flaw> {
        match workload.annotation(keys::ACCESS_LOG) {
            Value::Null => Ok(self.access_log),
            value if value == "json" || value == keys::OFF => Ok(value == "json"),
            _ => {
                Err(workload
                    .annotation_flaw(keys::ACCESS_LOG, "write \"json\" or \"off\", in quotes"))
            }
        }
    }

    fn resources(&self, workload: &Workload) -> Result<Value, Flaw> {
        let mut chosen = self.resources.clone();
        let mut last = keys::PROXY_CPU_REQUEST;
        for (key, figure) in [
            (keys::PROXY_CPU_REQUEST, &mut chosen.cpu_request),
            (keys::PROXY_CPU_LIMIT, &mut chosen.cpu_limit),
            (keys::PROXY_MEMORY_REQUEST, &mut chosen.memory_request),
            (keys::PROXY_MEMORY_LIMIT, &mut chosen.memory_limit),
        ] {
            let text = match workload.annotation(key) {
                Value::Null => continue,
                Value::String(text) => text,
                _ => return Err(workload.annotation_flaw(key, "put its value in quotes")),
            };
            *figure = Some(text.parse().map_err(|error| workload.annotation_flaw(key, error))?);
            last = key;
        }
        if workload.is_guaranteed_by_containers() {
            chosen = chosen.with_limits_as_requests(&resources::PROXY);
        }
        chosen.field(&resources::PROXY).map_err(|error| Flaw {
            problem: format!("with this pod's annotations, {error}"),
            ..workload.annotation_flaw(last, "")
        })
    }

    pub(super) fn volumes(&self) -> [Value; 2] {
        let token = json!({
            "audience": self.plane.identity_audience(),
            "expirationSeconds": TOKEN_SECONDS,
            "path": pod::TOKEN_FILE,
        });
        // Optional, so that a pod which comes before its plane starts and waits.
        let trust = json!({"name": self.plane.object_name(Role::Trust), "optional": true});
        let sources = json!([{"serviceAccountToken": token}, {"configMap": trust}]);
        [
            json!({"name": IDENTITY_VOLUME, "projected": {"sources": sources}}),
            // The proxy writes to it for each connection.
            json!({"name": STATE_VOLUME, "emptyDir": {"medium": "Memory"}}),
        ]
    }
}

/// The app's containers that run for as long as the pod. They are sorted, since other tools may
/// change their order.
fn lasting_containers(workload: &Workload) -> String {
    let spec = &workload.template["spec"];
    let sidecars = list(&spec["initContainers"])
        .iter()
        .filter(|container| container["restartPolicy"] == "Always");
    let mut names = Vec::from_iter(sidecars.chain(list(&spec["containers"])).map(name));
    names.sort_unstable();
    names.join(",")
}

/// Makes a container ask the proxy for names.
pub(super) fn resolv_conf_mount() -> Value {
    json!({
        "name": STATE_VOLUME,
        "mountPath": RESOLV_CONF,
        "subPath": pod::RESOLV_CONF_FILE,
        "readOnly": true,
    })
}
