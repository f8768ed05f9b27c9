//! What an install or an enrolment needs: rights, free names and room.

use std::collections::{BTreeMap, BTreeSet};

use borough_cluster::kubernetes::{describe, has_code, timed};
use borough_config::{PlaneRef, Role};
use borough_manifest::{Consent, Install};
use futures::future;
use kube::api::{ApiResource, GroupVersionKind, PostParams};
use serde_json::{Value, json};

use super::{
    causes::{self, Component},
    finding::Finding,
};
use crate::live::{LiveNamespace, POD, items, kind_of, name_of};

const REVIEW_API: &str = "authorization.k8s.io/v1";
const RBAC_GROUP: &str = "rbac.authorization.k8s.io";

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
            // Whoever may write Roles is meant to be the admin. If they lack a right, applying
            // again would not help.
            if may(live, "create", RBAC_GROUP, "roles").await
                && (findings.iter().any(Finding::has_failed)
                    || !may(live, "create", "", "serviceaccounts/token").await)
            {
                findings.insert(0, own_rights(live, &objects).await);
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
    let needs = to_apply.chain(objects.iter().flat_map(granted_by)).collect();
    let namespace = live.namespace;
    let detail = if let Some(lacking) = lacking(live, None, needs).await {
        format!("you may not {lacking}")
    } else if !may_grant(live, objects).await {
        "you may not grant the rights that you hold, as they do not come from RBAC".to_owned()
    } else {
        return Finding::ok("rights", format!("you hold all that it takes in {namespace}"));
    };
    let remedy = format!(
        "You need a RoleBinding to the ClusterRole `admin`; a cloud's access policy, such as EKS's, is not enough. Ask the cluster's admin to run: kubectl create rolebinding borough-admins -n {namespace} --clusterrole admin --group YOUR_GROUP"
    );
    Finding::failed("rights", detail, remedy)
}

/// A review counts the rights from every authorizer, but one may grant only those from RBAC. Only a
/// dry run tells the two apart.
async fn may_grant(live: LiveNamespace<'_>, objects: &[Value]) -> bool {
    let roles = objects.iter().filter(|object| kind_of(object).1 == "Role");
    let rules = Vec::from_iter(roles.flat_map(|role| items(&role["rules"])));
    let kind = ("rbac.authorization.k8s.io/v1", "Role");
    let role = json!({"apiVersion": kind.0, "kind": kind.1, "metadata": {"generateName": "borough-"}, "rules": rules});
    let Ok(role) = serde_json::from_value(role) else { return true };
    let params = PostParams { dry_run: true, ..PostParams::default() };
    let is_escalation = |error: kube::Error| {
        has_code(&error, 403)
            && matches!(error, kube::Error::Api(status) if status.message.contains("not currently held"))
    };
    !timed(live.api(kind).create(&params, &role)).await.is_err_and(is_escalation)
}

async fn may(live: LiveNamespace<'_>, verb: &str, group: &str, resource: &str) -> bool {
    let need =
        Need { resource: resource.into(), group: group.into(), verb: verb.into(), name: None };
    lacking(live, None, [need].into()).await.is_none()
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
        Err(error) => {
            let message = describe(&error);
            let remedy = causes::of_refusal(&message, Component::Plane).remedy;
            Finding::failed("room", format!("a plane's pod would be refused: {message}"), remedy)
        }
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
