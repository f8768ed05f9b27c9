//! The fields that the plane's container and the proxy's have in common.

use borough_config::{WorkerCount, pod, ports};
use serde_json::{Value, json};

use crate::LogLevel;

/// Meets Pod Security `restricted` whatever the pod sets. It names no UID, since some clusters
/// assign their own and refuse any other.
pub(crate) fn security_context() -> Value {
    json!({
        "allowPrivilegeEscalation": false,
        "capabilities": {"drop": ["ALL"]},
        "readOnlyRootFilesystem": true,
        "runAsNonRoot": true,
        "seccompProfile": {"type": "RuntimeDefault"},
    })
}

pub(crate) fn readiness_probe(period_seconds: u32) -> Value {
    json!({"httpGet": {"path": "/ready", "port": ports::HEALTH}, "periodSeconds": period_seconds})
}

/// Patient, because a container at its CPU limit is slow but not dead.
pub(crate) fn liveness_probe() -> Value {
    json!({"httpGet": {"path": "/live", "port": ports::HEALTH}, "timeoutSeconds": 5})
}

pub(crate) fn log_variable(level: LogLevel) -> Value {
    json!({"name": pod::LOG_VARIABLE, "value": level.as_str()})
}

/// A variable with a field of the container's own pod.
pub(crate) fn field_variable(name: &str, path: &str) -> Value {
    json!({"name": name, "valueFrom": {"fieldRef": {"apiVersion": "v1", "fieldPath": path}}})
}

pub(crate) fn memory_limit_variable() -> Value {
    let limit = json!({"resource": "limits.memory", "divisor": "1"});
    json!({"name": pod::MEMORY_LIMIT_VARIABLE, "valueFrom": {"resourceFieldRef": limit}})
}

pub(crate) fn workers_variable(count: WorkerCount) -> Value {
    json!({"name": pod::WORKERS_VARIABLE, "value": count.to_string()})
}

/// Drops the fields that are null, which is how `json!` writes an option that is not set.
pub(crate) fn without_unset(mut object: Value) -> Value {
    if let Some(fields) = object.as_object_mut() {
        fields.retain(|_, value| !value.is_null());
    }
    object
}
