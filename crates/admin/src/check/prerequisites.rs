//! What an install or an enrolment needs: rights, free names and room.

use std::collections::{BTreeMap, BTreeSet};

use borough_cluster::kubernetes::{describe, timed};
use borough_config::{PlaneRef, Role};
use borough_manifest::{Consent, Install};
use futures::future;
use kube::api::{ApiResource, GroupVersionKind, PostParams};
use serde_json::{Value, json};

use super::finding::Finding;
use crate::live::{LiveNamespace, POD, items, kind_of, name_of};

const REVIEW_API: &str = "authorization.k8s.io/v1";

/// One verb on one resource.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
struct Need {
    resource: String,
    group: String,
    verb: String,
    name: Option<String>,
}

pub(super) async fn examine(live: LiveNamespace<'_>, plane: &PlaneRef) -> Vec<Finding> {
    let objects = objects(live, plane);
    let mut findings = vec![own_rights(live, &objects).await, names(live, plane, &objects).await];
    if let Some(set) = objects
        .iter()
        .find(|object| kind_of(object).1 == "StatefulSet")
        .filter(|_| !findings[0].has_failed())
    {
        findings.push(room(live, set).await);
    }
    findings
}

/// The failed prerequisites that may explain why a plane does not answer.
pub(super) async fn failures(live: LiveNamespace<'_>, plane: &PlaneRef) -> Vec<Finding> {
    let objects = objects(live, plane);
    let mut findings = vec![names(live, plane, &objects).await];
    let account = plane.object_name(Role::Agent);
    let accounts = live.api(("v1", "ServiceAccount"));
    match timed(accounts.get_metadata_opt(&account)).await {
        Ok(None)
            if live.own(crate::live::CONFIG_MAP, plane).await.is_ok_and(|own| own.is_empty()) =>
        {
            findings.push(own_rights(live, &objects).await)
        }
        Ok(_) => {
            for (role, home) in [(Role::Plane, &plane.namespace), (Role::Agent, live.namespace)] {
                let name = plane.object_name(role);
                let setup = super::health::setup_command(plane, live.namespace);
                let needs = objects
                    .iter()
                    .filter(|object| name_of(object) == name)
                    .flat_map(granted_by)
                    .collect();
                if let Some(lacking) =
                    lacking(live, Some(&format!("system:serviceaccount:{home}:{name}")), needs)
                        .await
                {
                    findings.push(Finding::failed(
                        "rights",
                        format!("the account {name} may not {lacking}"),
                        format!("Apply the output of `{setup}` again."),
                    ));
                }
            }
        }
        Err(_) => {}
    }
    findings.retain(Finding::has_failed);
    findings
}

/// The objects of an install or an enrolment, with the Lease and the copies, which are made later.
fn objects(live: LiveNamespace<'_>, plane: &PlaneRef) -> Vec<Value> {
    if *live.namespace != plane.namespace {
        return borough_manifest::enroll(plane, live.namespace, &Consent::default())
            .unwrap_or_default();
    }
    let image = "borough:any".parse().expect("it is well formed");
    let mut objects = Install::new(plane.clone(), image).objects().unwrap_or_default();
    objects.extend(borough_manifest::copies(plane));
    objects.push(json!({"apiVersion": "coordination.k8s.io/v1", "kind": "Lease", "metadata": {"name": plane.object_name(Role::Plane)}}));
    objects
}

/// The caller needs the rights to apply the objects, and also those that their Roles grant, since
/// RBAC lets one grant only what one holds.
async fn own_rights(live: LiveNamespace<'_>, objects: &[Value]) -> Finding {
    let to_apply = objects.iter().flat_map(|object| {
        let (group, version) = kind_of(object).0.split_once('/').unwrap_or_default();
        let resource =
            ApiResource::from_gvk(&GroupVersionKind::gvk(group, version, kind_of(object).1)).plural;
        ["get", "create", "patch"].map(|verb| Need {
            resource: resource.clone(),
            group: group.into(),
            verb: verb.into(),
            name: None,
        })
    });
    match lacking(live, None, to_apply.chain(objects.iter().flat_map(granted_by)).collect()).await {
        None => Finding::ok("rights", format!("you hold all that it takes in {}", live.namespace)),
        Some(lacking) => Finding::failed(
            "rights",
            format!("you may not {lacking}"),
            format!("Ask for the role `admin` in {}.", live.namespace),
        ),
    }
}

async fn names(live: LiveNamespace<'_>, plane: &PlaneRef, objects: &[Value]) -> Finding {
    match &live.taken_names(plane, objects).await[..] {
        [] => {
            Finding::ok("names", format!("no object of yours has a name that plane {plane} needs"))
        }
        taken => Finding::failed(
            "names",
            format!("not Borough's, and under a name that it needs: {}", taken.join(", ")),
            "Borough leaves those alone. Rename them, or give the plane another name with --plane.",
        ),
    }
}

/// A dry run meets the quota, the limit ranges and Pod Security as the real pod would.
async fn room(live: LiveNamespace<'_>, set: &Value) -> Finding {
    let mut pod = json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"generateName": "borough-"}, "spec": set["spec"]["template"]["spec"]});
    pod["spec"]["serviceAccountName"] = Value::Null;
    let params = PostParams { dry_run: true, ..PostParams::default() };
    let create = async {
        live.api(POD)
            .create(&params, &serde_json::from_value(pod).map_err(kube::Error::SerdeError)?)
            .await
    };
    match timed(create).await {
        Ok(_) => Finding::ok(
            "room",
            "the namespace admits a plane's pod, with the default requests and limits",
        ),
        Err(error) => Finding::failed(
            "room",
            format!("a plane's pod would be refused: {}", describe(&error)),
            "If that is a quota, make room, or install with smaller --cpu-limit, --memory-limit and requests.",
        ),
    }
}

fn granted_by(role: &Value) -> Vec<Need> {
    let texts = |list: &Value| {
        Vec::from_iter(items(list).iter().filter_map(Value::as_str).map(str::to_owned))
    };
    let mut needs = Vec::new();
    for rule in items(&role["rules"]) {
        let group = texts(&rule["apiGroups"]).concat();
        let names = texts(&rule["resourceNames"]);
        let names: Vec<_> =
            if names.is_empty() { vec![None] } else { names.into_iter().map(Some).collect() };
        for (resource, verb) in texts(&rule["resources"]).iter().flat_map(|resource| {
            texts(&rule["verbs"]).into_iter().map(move |verb| (resource, verb))
        }) {
            needs.extend(names.iter().map(|name| Need {
                resource: resource.clone(),
                group: group.clone(),
                verb: verb.clone(),
                name: name.clone(),
            }));
        }
    }
    needs
}

/// What `user`, or else the caller, is known not to hold, in words.
async fn lacking(
    live: LiveNamespace<'_>,
    user: Option<&str>,
    needs: BTreeSet<Need>,
) -> Option<String> {
    let is_refused = async |Need { resource, group, verb, name }: &Need| {
        let (resource, subresource) = resource.split_once('/').unwrap_or((resource, ""));
        let attributes = json!({"namespace": live.namespace, "group": group, "resource": resource, "subresource": subresource, "verb": verb, "name": name});
        let mut review = json!({"apiVersion": REVIEW_API, "metadata": {}, "spec": {"resourceAttributes": attributes}});
        let kind =
            if user.is_some() { "LocalSubjectAccessReview" } else { "SelfSubjectAccessReview" };
        let reviews = match user {
            Some(user) => {
                (review["spec"]["user"], review["metadata"]["namespace"]) =
                    (json!(user), json!(live.namespace));
                live.api((REVIEW_API, kind))
            }
            None => kube::Api::all_with(
                live.client.clone(),
                &ApiResource::from_gvk(&GroupVersionKind::gvk("authorization.k8s.io", "v1", kind)),
            ),
        };
        review["kind"] = json!(kind);
        let answer =
            timed(reviews.create(&PostParams::default(), &serde_json::from_value(review).ok()?))
                .await
                .ok()?;
        Some(answer.data["status"]["allowed"] != true)
    };
    let answers = future::join_all(needs.iter().map(is_refused)).await;
    let mut verbs = BTreeMap::<&str, BTreeSet<&str>>::new();
    for (need, _) in needs.iter().zip(answers).filter(|(_, is_refused)| *is_refused == Some(true)) {
        verbs.entry(&need.resource).or_default().insert(&need.verb);
    }
    let words: Vec<_> = verbs
        .into_iter()
        .map(|(resource, verbs)| format!("{} {resource}", Vec::from_iter(verbs).join(" or ")))
        .collect();
    (!words.is_empty()).then(|| words.join("; "))
}
