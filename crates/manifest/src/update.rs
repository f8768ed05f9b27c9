//! Brings the proxy of a workload in a cluster up to date, with the options that it has.

use serde_json::Value;

use crate::{
    ImageUse, Inject, auto,
    pod::{Flaw, Workload, Written},
    workload,
};

/// The annotation in which `kubectl apply` keeps what it was given.
pub const LAST_APPLIED: &str = "kubectl.kubernetes.io/last-applied-configuration";
/// What the API server and its controllers write.
const NOT_APPLIED: [&str; 5] =
    ["managedFields", "resourceVersion", "uid", "generation", "creationTimestamp"];

#[derive(Debug, PartialEq)]
pub enum Update {
    /// The workload has no proxy of the plane, or is up to date.
    NotNeeded,
    /// The plane has injected it, and updates it at its next rollout.
    ByRollout,
    /// The updated workload, for `kubectl apply`.
    Manifest(Value),
    Impossible(String),
}

/// The images whose configs [`update`] would use for this workload.
pub fn images_to_update(live: &Value, base: &Inject) -> Vec<ImageUse> {
    if let Some(workload) = open_own(live, base)
        && let Ok(Some(record)) = workload.record()
        && !record.auto
    {
        return workload
            .images_to_read(&workload.options_in_use(&record, base))
            .unwrap_or_default();
    }
    Vec::new()
}

/// `base` has the plane, the proxy's image with its pull Secrets, and the image configs.
pub fn update(live: &Value, base: &Inject) -> Update {
    if open_own(live, base).is_none_or(|workload| is_up_to_date(&workload, base)) {
        return Update::NotNeeded;
    }
    if auto::undo(live, &base.plane).is_some() {
        return Update::ByRollout;
    }
    // So that applying it changes the proxy alone, and leaves `replicas` to an autoscaler.
    let applied = live["metadata"]["annotations"][LAST_APPLIED]
        .as_str()
        .and_then(|text| serde_json::from_str::<Value>(text).ok());
    let is_current = |applied: &Value| {
        let templates = auto::template_of(live).zip(auto::template_of(applied));
        workload::plane_of(applied).is_some()
            && templates.is_some_and(|(live, applied)| auto::covers(live, applied))
    };
    let sets_replicas =
        applied.as_ref().is_some_and(|applied| !applied["spec"]["replicas"].is_null());
    let source =
        applied.filter(is_current).unwrap_or_else(|| as_manifest(live.clone(), sets_replicas));
    inject_again(&source, base).unwrap_or_else(|flaw| Update::Impossible(flaw.problem))
}

fn open_own(live: &Value, base: &Inject) -> Option<Workload> {
    workload::open(live).ok()?.filter(|workload| workload.plane().as_ref() == Some(&base.plane))
}

fn is_up_to_date(workload: &Workload, base: &Inject) -> bool {
    if workload.proxy().is_some_and(|proxy| proxy["image"] != base.image.as_str()) {
        return false;
    }
    let Ok(Some(record)) = workload.record() else { return true };
    if record.has_earlier_format() {
        return false;
    }
    let options = workload.options_in_use(&record, base);
    let again = workload.without_proxy(&record).with_proxy(&options, &Written::default());
    record.auto
        || again.is_ok_and(|again| {
            again.launched() == workload.launched()
                && again.command_sources() == workload.command_sources()
        })
}

fn inject_again(source: &Value, base: &Inject) -> Result<Update, Flaw> {
    let Some(workload) = workload::open(source)? else { return Ok(Update::NotNeeded) };
    let Some(record) = workload.record()? else {
        return Ok(Update::Impossible("it lacks the annotation that inject writes".into()));
    };
    let bare = workload.without_proxy(&record);
    Ok(match bare.obstacle() {
        Some(reason) => Update::Impossible(reason),
        None => Update::Manifest(
            bare.with_proxy(&workload.options_in_use(&record, base), &Written::default())?.value(),
        ),
    })
}

/// A field that it adds to those last applied would be deleted by the owner's next apply.
fn as_manifest(mut live: Value, sets_replicas: bool) -> Value {
    let mut remove = |pointer: &str, keys: &[&str]| {
        if let Some(Value::Object(fields)) = live.pointer_mut(pointer) {
            fields.retain(|key, _| !keys.contains(&key.as_str()));
        }
    };
    remove("", &["status"]);
    if !sets_replicas {
        remove("/spec", &["replicas"]);
    }
    remove("/metadata", &NOT_APPLIED);
    remove(
        "/metadata/annotations",
        &[
            LAST_APPLIED,
            "deployment.kubernetes.io/revision",
            "deprecated.daemonset.template.generation",
        ],
    );
    live
}
