//! What a plane does to a workload that asks for the proxy, given that workload as the API server
//! holds it.
//!
//! It only adds fields, which `kubectl apply` and Helm leave in place. It writes nothing while the
//! workload says the same with other defaults, or in another order.

use borough_config::{InjectRequest, PlaneRef, keys, pod};
use serde_json::Value;

use crate::{
    Inject,
    pod::{Flaw, RECORD_ANNOTATION, Record, Workload, Written, list},
    resources::same_amount,
    workload::{self, Object},
};

#[derive(Debug, PartialEq)]
pub enum Decision {
    Leave,
    /// The workload asks for a proxy and cannot get one, for this reason.
    Skip(String),
    Write(Value, Change),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Change {
    Injected,
    Mended,
    Uninjected,
}

/// A proxy of another image or record format is replaced only when the workload `is_rolling` anyway, so that
/// upgrading a plane restarts no app.
pub fn decide(live: &Value, options: &Inject, is_rolling: bool) -> Decision {
    let options = Inject { auto: true, ..options.clone() };
    try_deciding(live, &options, is_rolling).unwrap_or_else(|flaw| Decision::Skip(flaw.problem))
}

/// The workload without the proxy that `plane` has given it, if it has one.
pub fn undo(live: &Value, plane: &PlaneRef) -> Option<Value> {
    let workload = open(live).ok()??;
    let record = workload
        .record()
        .ok()?
        .filter(|record| record.auto && workload::plane_of(live).as_ref() == Some(plane))?;
    Some(without_copy(workload.without_proxy(&record).value()))
}

pub fn names_no_plane(live: &Value) -> bool {
    template_of(live)
        .is_some_and(|template| template["metadata"]["annotations"][keys::INJECT] == keys::ON)
}

pub fn template_of(object: &Value) -> Option<&Value> {
    object.pointer(Object::of(object).template()?)
}

fn try_deciding(live: &Value, options: &Inject, is_rolling: bool) -> Result<Decision, Flaw> {
    let Some(workload) = open(live)? else { return Ok(Decision::Leave) };
    let record = workload.record()?;
    let present = workload::plane_of(live);
    let Some(request) = workload.annotation(keys::INJECT).as_str().and_then(InjectRequest::read)
    else {
        let is_ours = present.as_ref().is_none_or(|plane| *plane == options.plane);
        return Ok(match record.filter(|record| record.auto && is_ours) {
            Some(record) => Decision::Write(
                without_copy(workload.without_proxy(&record).value()),
                Change::Uninjected,
            ),
            None => Decision::Leave,
        });
    };
    // What `inject` has done belongs to the manifest.
    if !request.is_for(&options.plane, present.as_ref())
        || record.as_ref().is_some_and(|record| !record.auto)
    {
        return Ok(Decision::Leave);
    }
    if let Some(owner) =
        list(&live["metadata"]["ownerReferences"]).iter().find(|owner| owner["controller"] == true)
    {
        return Ok(Decision::Skip(format!(
            "a {} controls it, and would undo the change",
            owner["kind"].as_str().unwrap_or_default()
        )));
    }

    let bare =
        record.as_ref().map_or_else(|| workload.clone(), |record| workload.without_proxy(record));
    // Taking the proxy out would move its calls to plaintext, which only its owner may choose.
    let skip = |mut reason: String| {
        if record.is_some() {
            reason.push_str(". It keeps the proxy that it has, so its new pods may not start");
        }
        Ok(Decision::Skip(reason))
    };
    if let Some(reason) = bare.obstacle() {
        return skip(reason);
    }
    let wanted = bare.with_proxy(options, &Written::default())?;
    if let Some(field) = overwritten(&bare, &wanted) {
        return skip(format!(
            "injecting would change its own {field}, and each apply would change that back"
        ));
    }
    let is_in_order =
        leading_containers(workload.template()).eq(leading_containers(wanted.template()));
    let is_outdated =
        workload.proxy().is_some_and(|proxy| proxy["image"] != options.image.as_str())
            || record.as_ref().is_some_and(Record::has_earlier_format);
    let has_record = template_of(live)
        .is_some_and(|template| !template["metadata"]["annotations"][RECORD_ANNOTATION].is_null());
    let is_whole = covers(&workload.template()["spec"], &wanted.template()["spec"])
        || (is_outdated && !is_rolling);
    if has_record && is_in_order && is_whole && present.as_ref() == Some(&options.plane) {
        return Ok(Decision::Leave);
    }

    let mut object = wanted.value();
    let annotation = wanted.annotation(RECORD_ANNOTATION).clone();
    object["metadata"]["annotations"][keys::AUTO_INJECTED] = annotation;
    Ok(Decision::Write(object, if record.is_some() { Change::Mended } else { Change::Injected }))
}

/// `kubectl apply` of a template that has lost its last annotation deletes all the others too, so
/// the workload itself holds a copy of the record.
fn open(live: &Value) -> Result<Option<Workload>, Flaw> {
    let workload = workload::open(live)?;
    let copy = &live["metadata"]["annotations"][keys::AUTO_INJECTED];
    if !copy.is_string()
        || !workload.as_ref().is_some_and(|workload| {
            workload.has_proxy_container() && workload.annotation(RECORD_ANNOTATION).is_null()
        })
    {
        return Ok(workload);
    }
    let mut mended = live.clone();
    set_record(&mut mended, copy);
    workload::open(&mended)
}

fn set_record(object: &mut Value, record: &Value) {
    if let Some(template) = Object::of(object).template().and_then(|at| object.pointer_mut(at)) {
        template["metadata"]["annotations"][RECORD_ANNOTATION] = record.clone();
    }
}

fn without_copy(mut object: Value) -> Value {
    if let Some(Value::Object(annotations)) = object.pointer_mut("/metadata/annotations") {
        annotations.shift_remove(keys::AUTO_INJECTED);
    }
    object
}

/// Kubernetes takes each of these lists as one value, which only one manager can own.
fn overwritten(bare: &Workload, wanted: &Workload) -> Option<&'static str> {
    let sysctls = |workload: &Workload| {
        list(&workload.template()["spec"]["securityContext"]["sysctls"]).len()
    };
    if sysctls(bare) > 0 && sysctls(bare) != sysctls(wanted) {
        Some("sysctls")
    } else {
        (bare.launched() != wanted.launched()).then_some("command")
    }
}

fn leading_containers(template: &Value) -> impl Iterator<Item = &Value> {
    let names =
        list(&template["spec"]["initContainers"]).iter().map(|container| &container["name"]);
    names.take_while(|name| **name == pod::PROXY_CONTAINER || **name == pod::REDIRECT_CONTAINER)
}

/// Whether `live` is `wanted` with defaults filled in, and its lists of mappings in any order.
pub(crate) fn covers(live: &Value, wanted: &Value) -> bool {
    match (live, wanted) {
        (Value::Object(_), Value::Object(fields)) => {
            fields.iter().all(|(key, wanted)| match wanted.as_object() {
                Some(amounts) if key == "limits" || key == "requests" => {
                    amounts.iter().all(|(name, wanted)| same_amount(&live[key][name], wanted))
                }
                _ => covers(&live[key], wanted),
            })
        }
        (Value::Array(live), Value::Array(wanted)) if wanted.iter().all(Value::is_object) => {
            live.len() == wanted.len()
                && wanted.iter().all(|wanted| live.iter().any(|live| covers(live, wanted)))
        }
        _ => live == wanted,
    }
}
