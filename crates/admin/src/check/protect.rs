//! An install's Job whose pod cannot run. Such a pod holds a plane's share of the quota, and `kubectl
//! apply` leaves it there even when a corrected install brings another Job.

use borough_cluster::kubernetes::timed;
use borough_config::{PlaneRef, Role, keys};
use k8s_openapi::api::core::v1::Pod;
use kube::{Api, api::ListParams};

use super::{
    causes::{self, Component},
    finding::{Finding, Status},
    pods::setup_failures,
};
use crate::live::{LiveNamespace, labels_of};

/// These are warnings, since the plane itself says whether it has its copies.
pub(super) async fn stuck_jobs(live: LiveNamespace<'_>, plane: &PlaneRef) -> Vec<Finding> {
    let namespace = live.namespace;
    if *namespace != plane.namespace {
        return Vec::new();
    }
    let api = Api::<Pod>::namespaced(live.client.clone(), namespace.as_str());
    let selector = format!("{},{}={}", labels_of(plane), keys::ROLE, Role::Protect.as_str());
    let pods = timed(api.list(&ListParams::default().labels(&selector))).await;
    let pods = pods.map(|list| list.items).unwrap_or_default();
    let events = setup_failures(live.client, &pods).await;

    let findings = pods.iter().filter_map(|pod| {
        let job = &pod.metadata.owner_references.as_ref()?.first()?.name;
        let mut diagnoses = causes::of_pod(pod, Component::Plane, &events).into_iter();
        let diagnosis = diagnoses.find(|diagnosis| diagnosis.status == Status::Failed)?;
        Some(Finding::warning(
            "plane",
            format!("the install's Job {job} cannot finish: {}", diagnosis.detail),
            format!(
                "{} If it is of an earlier install, it only takes up quota: kubectl delete job -n {namespace} {job}",
                diagnosis.remedy
            ),
        ))
    });
    findings.collect()
}
