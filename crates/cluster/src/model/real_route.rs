//! HTTPRoutes and GRPCRoutes that are objects of the cluster, and not documents in ConfigMaps.

use std::sync::Arc;

use borough_config::{
    PlaneRef,
    document::{
        Kind, MAX_DOCUMENT_BYTES,
        route::{GATEWAY_API_VERSION, GATEWAY_GROUP, has_service_parent},
    },
};
use k8s_openapi::{NamespaceResourceScope, jiff::Timestamp};
use kube::api::ObjectMeta;
use serde::Deserialize;
use serde_json::{Value, json};

use super::{
    ConfigMap, Followed, Listed, ObjectRef, Snapshot,
    footprint::{Footprint, OBJECT_BYTES, of_parsed},
    shapes,
};
use crate::json_filter::Shape;

/// Starts the `controllerName` of every plane.
const CONTROLLER_PREFIX: &str = "borough.mesh/";

#[derive(Debug, Clone, PartialEq)]
pub struct RealRoute {
    pub object: ObjectRef,
    pub(crate) resource_version: String,
    generation: i64,
    /// The route as if a ConfigMap carried it. `None` once it has no Service among its parents.
    pub document: Option<Arc<ConfigMap>>,
    pub parent_refs: Vec<Value>,
    /// The entries of its status, those of other controllers too.
    pub(super) parents: Vec<Value>,
}

/// One of the Gateway API's conditions.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Condition {
    pub kind: &'static str,
    pub holds: bool,
    pub reason: &'static str,
    pub message: String,
}

/// The conditions for some of a route's parents, each by its index in `parentRefs`.
pub type ParentConditions = Vec<(usize, Vec<Condition>)>;

#[derive(Debug, Clone, Deserialize)]
pub(crate) struct RouteObject<const IS_GRPC: bool> {
    metadata: ObjectMeta,
    #[serde(default)]
    spec: Value,
    #[serde(default)]
    status: Value,
}

pub(crate) type HttpRoute = RouteObject<false>;
pub(crate) type GrpcRoute = RouteObject<true>;

impl Snapshot {
    pub fn real_routes(&self) -> impl Iterator<Item = &Arc<RealRoute>> {
        self.http_routes.iter().chain(&self.grpc_routes).flat_map(|routes| routes.values())
    }

    /// Whether the last try to list real routes failed.
    pub fn cannot_list_real_routes(&self) -> bool {
        self.cannot_list::<HttpRoute>() || self.cannot_list::<GrpcRoute>()
    }

    pub fn cannot_list_documents(&self) -> bool {
        self.cannot_list::<k8s_openapi::api::core::v1::ConfigMap>()
    }

    pub fn cannot_list_pods(&self) -> bool {
        self.cannot_list::<k8s_openapi::api::core::v1::Pod>()
    }

    fn cannot_list<K: Followed>(&self) -> bool {
        self.errors.contains_key(K::URL_PATH_SEGMENT)
    }
}

impl RealRoute {
    /// `status.parents` with the plane's entries as `wanted` has them, or `None` if they are so
    /// already. Every other entry keeps its place, so two controllers never undo each other's write.
    pub fn status_with(&self, plane: &PlaneRef, wanted: &ParentConditions) -> Option<Vec<Value>> {
        let controller = format!("{CONTROLLER_PREFIX}{plane}");
        let mut missing =
            Vec::from_iter(wanted.iter().filter_map(|(index, conditions)| {
                Some((self.parent_refs.get(*index)?, conditions))
            }));
        let mut parents = Vec::new();
        for entry in &self.parents {
            if entry["controllerName"] != controller {
                parents.push(entry.clone());
            } else if let Some(place) =
                missing.iter().position(|(parent, _)| entry["parentRef"] == **parent)
            {
                parents.push(self.with_conditions(entry.clone(), missing.remove(place).1));
            }
        }
        for (parent, conditions) in missing {
            let entry = json!({"parentRef": parent, "controllerName": controller});
            parents.push(self.with_conditions(entry, conditions));
        }
        (parents != self.parents).then_some(parents)
    }

    fn with_conditions(&self, mut entry: Value, conditions: &[Condition]) -> Value {
        let mut written = items(&entry["conditions"]).to_vec();
        let now = json!(Timestamp::now().strftime("%Y-%m-%dT%H:%M:%SZ").to_string());
        for Condition { kind, holds, reason, message } in conditions {
            let status = if *holds { "True" } else { "False" };
            let place = written.iter().position(|earlier| earlier["type"] == *kind);
            let unchanged =
                place.map(|place| &written[place]).filter(|earlier| earlier["status"] == status);
            let condition = json!({
                "type": kind,
                "status": status,
                "reason": reason,
                "message": message,
                "observedGeneration": self.generation,
                "lastTransitionTime": unchanged.map_or(&now, |earlier| &earlier["lastTransitionTime"]),
            });
            match place {
                Some(place) => written[place] = condition,
                None => written.push(condition),
            }
        }
        entry["conditions"] = written.into();
        entry
    }
}

impl ConfigMap {
    /// Stands for a route or a Fault that does not come from a listed ConfigMap.
    pub fn standing_for(kind: Kind, name: &str, spec: &Value) -> Self {
        let document = json!({"apiVersion": kind.api_version(), "kind": kind.as_str(), "metadata": {"name": name}, "spec": spec});
        let mut text = document.to_string();
        text.truncate(text.ceil_char_boundary(MAX_DOCUMENT_BYTES + 1));
        Self { name: name.into(), real_kind: Some(kind), document: Some(text), ..Self::default() }
    }
}

impl Footprint for RealRoute {
    fn bytes(&self) -> usize {
        OBJECT_BYTES
            + self.document.as_ref().map_or(0, |document| document.bytes())
            + self.parent_refs.iter().chain(&self.parents).map(of_parsed::<Value>).sum::<usize>()
    }
}

impl<const IS_GRPC: bool> Followed for RouteObject<IS_GRPC> {
    type Model = RealRoute;

    const SHAPE: Shape = shapes::ROUTE;
    const MAX_FIELD_BYTES: usize = 512 << 10;
    const MAX_BYTES: usize = 8 << 20;
    const MAX_OBJECTS: usize = 512;
    const IS_OPTIONAL: bool = true;

    fn to_model(&self) -> Option<RealRoute> {
        let kind = if IS_GRPC { Kind::GrpcRoute } else { Kind::HttpRoute };
        let metadata = &self.metadata;
        let name = metadata.name.clone()?;
        let uid = metadata.uid.clone()?;
        let document = has_service_parent(&self.spec).then(|| ConfigMap {
            uid: uid.clone(),
            created: metadata.creation_timestamp.as_ref().map_or(0, |time| time.0.as_second()),
            ..ConfigMap::standing_for(kind, &name, &self.spec)
        });
        let parents = items(&self.status["parents"]);
        let is_a_planes = |entry: &Value| {
            entry["controllerName"].as_str().is_some_and(|name| name.starts_with(CONTROLLER_PREFIX))
        };
        // A route that has lost its last Service is kept until its status is cleared.
        (document.is_some() || parents.iter().any(is_a_planes)).then(|| RealRoute {
            object: ObjectRef { api_version: GATEWAY_API_VERSION, kind: kind.as_str(), name, uid },
            resource_version: metadata.resource_version.clone().unwrap_or_default(),
            generation: metadata.generation.unwrap_or_default(),
            document: document.map(Arc::new),
            parent_refs: items(&self.spec["parentRefs"]).to_vec(),
            parents: parents.to_vec(),
        })
    }

    fn slot_in(snapshot: &mut Snapshot) -> &mut Listed<RealRoute> {
        if IS_GRPC { &mut snapshot.grpc_routes } else { &mut snapshot.http_routes }
    }

    fn documents(route: &RealRoute) -> Vec<&ConfigMap> {
        Vec::from_iter(route.document.as_deref())
    }
}

impl<const IS_GRPC: bool> k8s_openapi::Resource for RouteObject<IS_GRPC> {
    const API_VERSION: &str = GATEWAY_API_VERSION;
    const GROUP: &str = GATEWAY_GROUP;
    const KIND: &str = if IS_GRPC { "GRPCRoute" } else { "HTTPRoute" };
    const VERSION: &str = "v1";
    const URL_PATH_SEGMENT: &str = if IS_GRPC { "grpcroutes" } else { "httproutes" };
    type Scope = NamespaceResourceScope;
}

impl<const IS_GRPC: bool> k8s_openapi::Metadata for RouteObject<IS_GRPC> {
    type Ty = ObjectMeta;

    fn metadata(&self) -> &ObjectMeta {
        &self.metadata
    }

    fn metadata_mut(&mut self) -> &mut ObjectMeta {
        &mut self.metadata
    }
}

fn items(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn route(parent_refs: &Value, parents: &[Value]) -> Option<RealRoute> {
        let metadata = json!({"name": "api", "uid": "u", "generation": 7});
        let object = json!({"metadata": metadata, "spec": {"parentRefs": parent_refs}, "status": {"parents": parents}});
        serde_json::from_value::<HttpRoute>(object).unwrap().to_model()
    }

    fn parent_refs() -> Value {
        json!([{"name": "edge"}, {"group": "", "kind": "Service", "name": "api"}])
    }

    fn status(plane: &str, parents: &[Value], holds: bool) -> Option<Vec<Value>> {
        let accepted = Condition { kind: "Accepted", holds, reason: "Why", message: String::new() };
        let route = route(&parent_refs(), parents).unwrap();
        route.status_with(&plane.parse().unwrap(), &vec![(1, vec![accepted])])
    }

    fn gateways_entry() -> Value {
        json!({"parentRef": {"name": "edge"}, "controllerName": "example.test/edge"})
    }

    #[test]
    fn a_plane_adds_its_entry_beside_those_of_other_controllers() {
        let parents = status("shop/main", &[gateways_entry()], true).unwrap();
        assert_eq!(parents[0], gateways_entry());
        assert_eq!(parents[1]["controllerName"], "borough.mesh/shop/main");
        assert_eq!(parents[1]["parentRef"], parent_refs()[1]);
        assert_eq!(parents[1]["conditions"][0]["observedGeneration"], 7);
    }

    #[test]
    fn two_planes_settle_after_one_write_each() {
        let first = status("shop/blue", &[], true).unwrap();
        let both = status("shop/green", &first, false).unwrap();
        assert_eq!(status("shop/blue", &both, true), None);
        assert_eq!(status("shop/green", &both, false), None);
    }

    #[test]
    fn the_time_of_a_condition_changes_only_with_its_status() {
        let mut parents = status("shop/main", &[], true).unwrap();
        parents[0]["conditions"][0]["lastTransitionTime"] = json!("2020-01-01T00:00:00Z");
        assert_eq!(status("shop/main", &parents, true), None);
        let changed = status("shop/main", &parents, false).unwrap();
        assert_ne!(changed[0]["conditions"][0]["lastTransitionTime"], "2020-01-01T00:00:00Z");
    }

    #[test]
    fn a_route_with_no_service_parent_is_followed_only_until_its_status_is_cleared() {
        let only_gateway = json!([{"name": "edge"}]);
        let stale = status("shop/main", &[gateways_entry()], true).unwrap();
        let former = route(&only_gateway, &stale).unwrap();
        let cleared = former.status_with(&"shop/main".parse().unwrap(), &Vec::new()).unwrap();
        assert_eq!(cleared, [gateways_entry()]);
        assert_eq!(route(&only_gateway, &cleared), None);
    }
}
