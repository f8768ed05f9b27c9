//! The Job that creates the objects for the plane's copies. `charts/borough` must render the same.
//!
//! The install cannot print those objects, since `kubectl delete -f` deletes all that is printed.
//! The plane must not create them either: whoever may both create and read a Secret, even of one
//! name, can have Kubernetes put any ServiceAccount's token in it. So the Job's account may create
//! and not read, and the plane's may read and not create.

use borough_config::{Role, keys, pod};
use data_encoding::HEXLOWER;
use ring::digest::{SHA256, digest};
use serde_json::{Value, json};

use super::{Install, InstallError};
use crate::{
    PullPolicy, container,
    objects::{Objects, named, rule},
    resources,
};

const REVISION_BYTES: usize = 4;

pub(super) fn objects(install: &Install, own: &Objects) -> Result<[Value; 4], InstallError> {
    Ok([
        own.account(Role::Protect),
        own.role(Role::Protect, &[rule("", &["secrets", "configmaps"], &["create"])]),
        own.binding(Role::Protect, own.subject(Role::Protect)),
        job(install, own)?,
    ])
}

fn job(install: &Install, own: &Objects) -> Result<Value, InstallError> {
    let pod = pod_spec(install)?;
    let revision = revision_of(&pod);
    let mut labels = own.labels(Role::Protect);
    labels[keys::JOB_REVISION] = json!(revision);

    let job = own.blank("batch/v1", "Job", Role::Protect);
    let mut job = named(job, &install.plane.protect_job(&revision));
    // Kustomize can change the pod and leave the name. Flux and Argo CD then have to make the Job anew.
    job["metadata"]["annotations"] = json!({
        "kustomize.toolkit.fluxcd.io/force": "enabled",
        "argocd.argoproj.io/sync-options": "Force=true,Replace=true",
    });
    job["spec"] = json!({
        // `kubectl replace` fails for a Job whose selector Kubernetes has generated.
        "manualSelector": true,
        "selector": {"matchLabels": labels},
        "template": {
            "metadata": {"labels": labels, "annotations": {keys::INJECT: keys::OFF}},
            "spec": pod,
        },
    });
    Ok(job)
}

/// It has the plane's requests and limits, so a LimitRange that admits the one admits the other.
fn pod_spec(install: &Install) -> Result<Value, InstallError> {
    let container = container::without_unset(json!({
        "name": Role::Protect.as_str(),
        "image": install.image.as_str(),
        "imagePullPolicy": install.image_pull_policy.map(PullPolicy::as_str),
        "command": [pod::CLI_PROGRAM],
        "args": ["protect", "--plane", install.plane.to_string()],
        "resources": install.resources.field(&resources::PLANE)?,
        "securityContext": container::security_context(),
        "terminationMessagePolicy": "FallbackToLogsOnError",
    }));
    Ok(container::without_unset(json!({
        "serviceAccountName": install.plane.object_name(Role::Protect),
        "automountServiceAccountToken": true,
        "enableServiceLinks": false,
        "restartPolicy": "OnFailure",
        "imagePullSecrets": install.pull_secrets()?,
        "containers": [container],
    })))
}

/// A digest of the pod, as JSON with sorted keys, which is how Helm writes it too.
fn revision_of(pod: &Value) -> String {
    let mut sorted = pod.clone();
    sorted.sort_all_objects();
    HEXLOWER.encode(&digest(&SHA256, sorted.to_string().as_bytes()).as_ref()[..REVISION_BYTES])
}
