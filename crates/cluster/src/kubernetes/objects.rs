//! Objects of any kind, whose resources are found by discovery.

use std::collections::HashMap;

use borough_config::{Namespace, PlaneRef, Role};
use k8s_openapi::api::authorization::v1::ResourceAttributes;
use kube::{
    Api, Client,
    api::{
        ApiResource, DeleteParams, DynamicObject, GroupVersionKind, ListParams, Patch, PatchParams,
        Preconditions,
    },
    core::Status,
    discovery::{self, Scope},
};
use parking_lot::Mutex;
use serde_json::{Value, json};

use super::{describe, has_code, refusals, requests, timed};
use crate::objects::{Failure, Kind, Method, Objects, Write, kind_of, name_of};

/// A resource version that is older than that of any object. An apply that carries it creates a new
/// object, and conflicts with one that exists. A POST would do that too, but it leaves fields that
/// no later apply can remove.
const BEFORE_ALL_VERSIONS: &str = "1";
/// The kinds that an agent uses, which need no discovery.
const ALWAYS_THERE: [&str; 5] = ["ConfigMap", "Secret", "Service", "ServiceAccount", "RoleBinding"];

pub(super) struct KubeObjects {
    client: Client,
    namespace: Namespace,
    /// A right that the client is known to have.
    held: ResourceAttributes,
    resources: Mutex<HashMap<GroupVersionKind, ApiResource>>,
}

/// Finds the resource of a kind. Fails if the cluster lacks the kind, or if it is cluster-scoped.
pub async fn discover(client: &Client, kind: Kind<'_>) -> Result<ApiResource, Failure> {
    let unusable =
        |why: &str| Failure { code: None, message: format!("{} of {} {why}", kind.1, kind.0) };
    match timed(discovery::pinned_kind(client, &gvk(kind))).await {
        Ok((resource, capabilities)) if capabilities.scope == Scope::Namespaced => Ok(resource),
        Ok(_) => Err(unusable("is cluster-scoped")),
        Err(error) if has_code(&error, 404) || matches!(error, kube::Error::Discovery(_)) => {
            Err(unusable("is no kind of this cluster"))
        }
        Err(error) => Err(error.into()),
    }
}

/// Guesses a kind's resource name by the rules of English, for when no cluster can be asked.
pub fn guess_plural(kind: Kind) -> String {
    ApiResource::from_gvk(&gvk(kind)).plural
}

fn gvk((api_version, kind): Kind) -> GroupVersionKind {
    let (group, version) = api_version.split_once('/').unwrap_or(("", api_version));
    GroupVersionKind::gvk(group, version, kind)
}

impl KubeObjects {
    pub(super) fn new(client: Client, namespace: &Namespace) -> Self {
        let held = refusals::agents_right(namespace.as_str());
        Self { client, namespace: namespace.clone(), held, resources: Mutex::default() }
    }

    /// For the plane's own account, which lacks an agent's rights.
    pub(super) fn of_plane(client: Client, plane: &PlaneRef, namespace: &Namespace) -> Self {
        let held = requests::mint_attributes(plane, &plane.namespace, Role::Agent);
        Self { held, ..Self::new(client, namespace) }
    }

    async fn resource(&self, kind: Kind<'_>) -> Result<ApiResource, Failure> {
        if ALWAYS_THERE.contains(&kind.1)
            && ["v1", "rbac.authorization.k8s.io/v1"].contains(&kind.0)
        {
            return Ok(ApiResource::from_gvk(&gvk(kind)));
        }
        if let Some(known) = self.resources.lock().get(&gvk(kind)) {
            return Ok(known.clone());
        }
        let found = discover(&self.client, kind).await?;
        self.resources.lock().insert(gvk(kind), found.clone());
        Ok(found)
    }

    async fn api(&self, kind: Kind<'_>) -> Result<Api<DynamicObject>, Failure> {
        Ok(Api::namespaced_with(
            self.client.clone(),
            self.namespace.as_str(),
            &self.resource(kind).await?,
        ))
    }
}

#[async_trait::async_trait]
impl Objects for KubeObjects {
    async fn get(&self, kind: Kind<'_>, name: &str) -> Result<Option<Value>, Failure> {
        match timed(self.api(kind).await?.get(name)).await {
            Err(kube::Error::Api(status)) if is_absence_of(name, &status) => Ok(None),
            found => Ok(Some(json!(found?))),
        }
    }

    async fn list(
        &self,
        kind: Kind<'_>,
        selector: &str,
        limit: u32,
    ) -> Result<Vec<Value>, Failure> {
        let params = ListParams::default().labels(selector).limit(limit);
        Ok(timed(self.api(kind).await?.list(&params))
            .await?
            .iter()
            .map(|object| json!(object))
            .collect())
    }

    async fn write(
        &self,
        object: &Value,
        Write { method, manager, is_dry_run }: Write<'_>,
    ) -> Result<Value, Failure> {
        let mut params = PatchParams { dry_run: is_dry_run, ..PatchParams::apply(manager) };
        let mut body = object.clone();
        match method {
            Method::Create => body["metadata"]["resourceVersion"] = json!(BEFORE_ALL_VERSIONS),
            Method::Apply => params.force = true,
            Method::Merge => {}
        }
        let patch = if method == Method::Merge { Patch::Merge(body) } else { Patch::Apply(body) };
        Ok(json!(
            timed(self.api(kind_of(object)).await?.patch(name_of(object), &params, &patch)).await?
        ))
    }

    async fn delete(&self, kind: Kind<'_>, name: &str, uid: &str) -> Result<(), Failure> {
        let preconditions = Preconditions { uid: Some(uid.to_owned()), resource_version: None };
        let params = DeleteParams::foreground().preconditions(preconditions);
        Ok(timed(self.api(kind).await?.delete(name, &params)).await.map(drop)?)
    }

    async fn confirm_refusal(&self) -> Result<(), Failure> {
        Ok(refusals::confirm(&self.client, self.held.clone()).await?)
    }

    async fn may(&self, verb: &str, kind: Kind<'_>) -> Result<bool, Failure> {
        let ApiResource { group, plural, .. } = self.resource(kind).await?;
        let attributes = ResourceAttributes {
            namespace: Some(self.namespace.to_string()),
            verb: Some(verb.into()),
            group: Some(group),
            resource: Some(plural),
            ..Default::default()
        };
        Ok(timed(requests::may(&self.client, attributes)).await?)
    }
}

/// Whether a 404 is the API server's own statement that this object does not exist. A proxy in
/// front of the API server, or a server that is starting, can answer 404 too.
fn is_absence_of(name: &str, status: &Status) -> bool {
    status.code == 404
        && status.reason == "NotFound"
        && status.details.as_ref().is_some_and(|details| details.name == name)
}

impl From<kube::Error> for Failure {
    fn from(error: kube::Error) -> Self {
        let code = if let kube::Error::Api(status) = &error { Some(status.code) } else { None };
        Self { code, message: describe(&error) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_api_servers_own_word_on_that_object_is_an_absence() {
        let is_absent = |status| is_absence_of("a", &serde_json::from_value(status).unwrap());
        assert!(is_absent(json!({"code": 404, "reason": "NotFound", "details": {"name": "a"}})));
        for other in [
            json!({"code": 404, "reason": "NotFound", "details": {}}),
            json!({"code": 404, "reason": "NotFound", "details": {"name": "shop", "kind": "namespaces"}}),
            json!({"code": 404, "reason": "Failed to parse error data"}),
            json!({"code": 403, "reason": "Forbidden", "details": {"name": "a"}}),
            json!({"code": 500, "reason": "NotFound", "details": {"name": "a"}}),
        ] {
            assert!(!is_absent(other.clone()), "{other}");
        }
    }
}
