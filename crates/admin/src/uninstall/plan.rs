//! What `uninstall` would do in one namespace.

use std::{collections::BTreeSet, fmt};

use anyhow::{Result, bail};
use borough_config::{
    PlaneRef, Role,
    document::{DATA_KEY, Document, DocumentRef, Kind, OWNERS_POLICIES},
    keys,
};
use borough_manifest::{EGRESS_FENCE_PREFIX, UNMESHED_FENCE_PREFIX, auto};
use kube::api::ListParams;
use serde_json::Value;

use crate::live::{
    CONFIG_MAP, HELM_RELEASE, LiveNamespace, OWN_KINDS, SECRET, items, kind_of, name_of, title_of,
};

pub struct Plan {
    heading: String,
    pub(super) deletes_ca: bool,
    pub delete: Vec<Value>,
    /// The workloads that the plane has injected.
    pub uninject: Vec<Value>,
    pub keep: Vec<Value>,
    /// The workloads that someone else has injected, as `KIND/NAME`.
    pub still_injected: BTreeSet<String>,
    pub warnings: Vec<String>,
}

impl Plan {
    pub async fn make(live: LiveNamespace<'_>, plane: &PlaneRef, deletes_ca: bool) -> Result<Self> {
        let namespace = live.namespace;
        let mut own = Vec::new();
        for kind in OWN_KINDS {
            own.extend(live.own(kind, plane).await?);
        }
        let set = own.iter().find(|object| kind_of(object).1 == "StatefulSet");
        if let Some(release) =
            set.and_then(|set| set["metadata"]["annotations"][HELM_RELEASE].as_str())
        {
            bail!(
                "plane {plane} belongs to a Helm release. Run `helm uninstall -n {namespace} {release}` first, and then this for what Helm leaves"
            );
        }
        let (keep, mut delete): (Vec<_>, Vec<_>) =
            own.into_iter().partition(|object| is_ca(object) && !deletes_ca);
        let documents =
            live.list(CONFIG_MAP, &ListParams::default().labels(keys::DOCUMENT)).await?;
        delete.extend(
            documents.iter().filter(|config_map| names_as_sibling(config_map, plane)).cloned(),
        );

        let injected = live
            .workloads()
            .await?
            .into_iter()
            .filter(|workload| borough_manifest::plane_of(workload).as_ref() == Some(plane));
        let (uninject, by_others): (Vec<_>, Vec<_>) =
            injected.partition(|workload| auto::undo(workload, plane).is_some());
        let pods = live.meshed_pods(plane).await?;
        let loose = pods
            .iter()
            .filter(|pod| {
                !["Succeeded", "Failed"].iter().any(|phase| pod["status"]["phase"] == *phase)
            })
            .filter_map(loose_owner);
        let still_injected: BTreeSet<_> = by_others.iter().map(title_of).chain(loose).collect();

        let mut warnings = Vec::new();
        if !still_injected.is_empty() {
            warnings.push(format!(
                "still injected: {}. Their new pods will not start, and their calls will fail. Apply them without the proxy first; `borough uninject` takes it out",
                Vec::from_iter(still_injected.iter().map(String::as_str)).join(", ")
            ));
        }
        let of_kind = |kind| {
            let owners = documents
                .iter()
                .filter(|config_map| name_of(config_map) == OWNERS_POLICIES)
                .filter_map(|config_map| config_map["data"].as_object());
            let references = documents
                .iter()
                .filter_map(|config_map| DocumentRef::of_config_map(name_of(config_map)))
                .chain(owners.flatten().map(|(key, _)| DocumentRef::of_key(key)));
            Vec::from_iter(
                references
                    .filter(|reference| {
                        reference.kind == kind
                            && (reference.is_of(plane) || reference.plane.is_none())
                    })
                    .map(|reference| reference.name),
            )
            .join(", ")
        };
        for (names, warning) in [
            (
                of_kind(Kind::Member),
                format!(
                    "these members lose their plane, and their admins each remove their own part with `borough uninstall -n NAMESPACE --plane {plane}`"
                ),
            ),
            (
                of_kind(Kind::Federation),
                "these peers lose this plane and its gateway, if it has one, and their admins each delete their own Federation for it"
                    .to_owned(),
            ),
            (
                of_kind(Kind::Project),
                "the readers and owners of these Projects lose their rights in every member"
                    .to_owned(),
            ),
            (
                of_kind(Kind::Template),
                format!(
                    "the instances of these Templates stay, with their data, and have the label {}",
                    keys::INSTANCE
                ),
            ),
            (
                of_kind(Kind::Claim),
                format!(
                    "these Claims are yours and stay, with their instances and the Secret {}. Delete them first to have the instances removed",
                    plane.outputs_secret()
                ),
            ),
            (
                of_kind(Kind::Policy),
                "these Policies are yours and stay, and only a proxy enforces them".to_owned(),
            ),
            (
                of_kind(Kind::Egress),
                "these Egress documents are yours and stay, and only a proxy enforces them".to_owned(),
            ),
            (
                of_kind(Kind::HttpRoute),
                "these HTTPRoutes are yours and stay, and only a proxy applies them".to_owned(),
            ),
            (
                of_kind(Kind::GrpcRoute),
                "these GRPCRoutes are yours and stay, and only a proxy applies them".to_owned(),
            ),
            (
                of_kind(Kind::Tracing),
                "these Tracings are yours and stay, and only a proxy applies them".to_owned(),
            ),
        ] {
            warnings.extend((!names.is_empty()).then(|| format!("{warning}: {names}")));
        }
        let fences =
            live.list(("networking.k8s.io/v1", "NetworkPolicy"), &ListParams::default()).await?;
        let closing =
            fences.iter().map(name_of).filter(|name| name.starts_with(UNMESHED_FENCE_PREFIX));
        let closing = Vec::from_iter(closing).join(" ");
        if !closing.is_empty() {
            warnings.push(format!(
                "once the pods of enforcing Policies have no proxy, NetworkPolicies of yours close them to all callers. To open them: kubectl delete networkpolicy -n {namespace} {closing}"
            ));
        }
        let confining =
            fences.iter().map(name_of).filter(|name| name.starts_with(EGRESS_FENCE_PREFIX));
        let confining = Vec::from_iter(confining).join(" ");
        if !confining.is_empty() {
            warnings.push(format!(
                "NetworkPolicies of yours go on limiting what pods may call. To end that: kubectl delete networkpolicy -n {namespace} {confining}"
            ));
        }
        let fences = Vec::from_iter(
            fences.iter().map(name_of).filter(|name| DocumentRef::of_config_map(name).is_some()),
        );
        warnings.extend((!fences.is_empty()).then(|| format!("these NetworkPolicies are yours and stay, and block calls that do not come through the mesh: {}", fences.join(", "))));
        let heading = format!("Plane {plane}, in namespace {namespace}:");
        Ok(Self { heading, deletes_ca, delete, uninject, keep, still_injected, warnings })
    }

    pub fn is_empty(&self) -> bool {
        self.delete.is_empty() && self.uninject.is_empty()
    }
}

impl fmt::Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{}", self.heading)?;
        for (verb, objects) in
            [("delete", &self.delete), ("uninject", &self.uninject), ("keep", &self.keep)]
        {
            for object in objects {
                let remark = match (is_ca(object), verb) {
                    (true, "keep") => {
                        "  (the CA, which a new install takes up; --delete-ca destroys it)"
                    }
                    (true, _) => "  (the CA)",
                    (false, _) => "",
                };
                writeln!(f, "  {verb:<9} {}{remark}", title_of(object))?;
            }
        }
        if self.is_empty() { writeln!(f, "Nothing to remove.") } else { Ok(()) }
    }
}

/// The CA's Secret, or its copy.
fn is_ca(object: &Value) -> bool {
    kind_of(object) == SECRET && object["metadata"]["labels"][keys::ROLE] == Role::Ca.as_str()
}

/// Another plane's Federation for this one, which would go on trusting its roots.
fn names_as_sibling(config_map: &Value, plane: &PlaneRef) -> bool {
    let read = |reference| {
        borough_manifest::read_carried(&reference, config_map["data"][DATA_KEY].as_str()).ok()
    };
    matches!(DocumentRef::of_config_map(name_of(config_map)).and_then(read), Some(Document::Federation(federation)) if federation.spec.sibling_plane().as_ref() == Some(plane))
}

/// The pod, or what controls it, unless that is a workload which was listed already.
fn loose_owner(pod: &Value) -> Option<String> {
    let Some(owner) =
        items(&pod["metadata"]["ownerReferences"]).iter().find(|owner| owner["controller"] == true)
    else {
        return Some(title_of(pod));
    };
    let kind = owner["kind"].as_str()?;
    let name = owner["name"].as_str()?;
    let is_listed = ["StatefulSet", "DaemonSet"].contains(&kind)
        || (kind == "ReplicaSet" && pod["metadata"]["labels"]["pod-template-hash"].is_string());
    (!is_listed).then(|| format!("{kind}/{name}"))
}
