//! Configuration documents: Kubernetes-shaped YAML that is carried in ConfigMaps.
//!
//! `apiVersion` is the version of the stored format.

mod egress;
mod federation;
mod parameters;
mod placeholders;
mod policy;
mod project;
mod rate_limit;
mod reference;
mod rollout;
pub mod route;
mod schema;
mod template;
#[cfg(test)]
mod tests;
mod tracing;

use std::{collections::BTreeMap, fmt, str::FromStr};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::{Value, json};
use serde_path_to_error::Segment;

pub use self::{
    egress::{EgressRule, EgressSpec},
    federation::{
        BundleSpec, Export, FederationSpec, HostPort, Jwk, Location, MAX_EXPORTS,
        MAX_LISTED_NAMESPACES, SpiffeBundle, holds_private_key,
    },
    parameters::{Parameter, ParameterType},
    placeholders::Filling,
    policy::{Cidr, Labels, Method, PolicyMode, PolicySpec, Route, RoutePath, Rule, Source},
    project::{MayOffer, ProjectAccount, ProjectSpec, Subject, SubjectKind},
    rate_limit::{Period, RateLimit},
    reference::{
        DATA_KEY, DocumentRef, MAX_DOCUMENT_BYTES, MAX_KEYS, OWNERS_POLICIES, is_keyed, roster_of,
    },
    rollout::{Bounds, Percent, RolloutCommand, RolloutSpec, RolloutStep, Timespan},
    template::{ClaimSpec, Claimants, Output, TemplateRef, TemplateSpec},
    tracing::{Collector, CollectorUrl, InvalidUrl, OtlpProtocol, TracingSpec},
};
use crate::{
    ClaimName, EgressName, FaultName, InvalidName, Namespace, ObjectUid, PeerName, PolicyName,
    ProjectName, RolloutName, RouteObjectName, TemplateName, TracingName,
};

pub const API_VERSION: &str = "borough.mesh/v1";

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    Member,
    Federation,
    Policy,
    Egress,
    Project,
    Template,
    Claim,
    HttpRoute,
    GrpcRoute,
    Fault,
    Rollout,
    Tracing,
    /// A file that one plane's admin hands to another. It is never applied.
    Bundle,
}

#[derive(Debug, Clone, PartialEq)]
pub enum Document {
    Member(Member),
    Federation(Federation),
    Policy(Policy),
    Egress(Egress),
    Project(Project),
    Template(Template),
    Claim(Claim),
    HttpRoute(HttpRoute),
    GrpcRoute(GrpcRoute),
    Fault(Fault),
    Rollout(Rollout),
    Tracing(Tracing),
    Bundle(Bundle),
}

pub type Member = Body<Namespace, MemberSpec>;
pub type Federation = Body<PeerName, FederationSpec>;
pub type Policy = Body<PolicyName, PolicySpec>;
pub type Egress = Body<EgressName, EgressSpec>;
pub type Project = Body<ProjectName, ProjectSpec>;
pub type Template = Body<TemplateName, TemplateSpec>;
pub type Claim = Body<ClaimName, ClaimSpec>;
pub type HttpRoute = Body<RouteObjectName, route::HttpRouteSpec>;
pub type GrpcRoute = Body<RouteObjectName, route::GrpcRouteSpec>;
pub type Fault = Body<FaultName, route::FaultSpec>;
pub type Rollout = Body<RolloutName, RolloutSpec>;
pub type Tracing = Body<TracingName, TracingSpec>;
pub type Bundle = Body<PeerName, BundleSpec>;

/// A document less its `apiVersion` and `kind`.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, expecting = "a mapping")]
pub struct Body<Name, Spec> {
    pub metadata: Metadata<Name>,
    pub spec: Spec,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, expecting = "a mapping")]
pub struct Metadata<Name> {
    pub name: Name,
    /// If it is given, it must be where the document is applied.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub namespace: Option<Namespace>,
    /// Copied to the ConfigMap.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub labels: BTreeMap<String, String>,
    /// Copied to the ConfigMap.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub annotations: BTreeMap<String, String>,
}

/// Offers the plane to the namespace that has the document's name.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, expecting = "a mapping")]
pub struct MemberSpec {
    /// The namespace's UID. Without it, the offer is pinned to the first namespace of that name
    /// that consents.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub uid: Option<ObjectUid>,
}

/// What is wrong with a document, and where. It never quotes a key.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub struct Flaw {
    /// The keys and indices that lead to the value.
    pub path: Vec<String>,
    pub problem: String,
}

impl Kind {
    pub const ALL: [Self; 13] = [
        Self::Member,
        Self::Federation,
        Self::Policy,
        Self::Egress,
        Self::Project,
        Self::Template,
        Self::Claim,
        Self::HttpRoute,
        Self::GrpcRoute,
        Self::Fault,
        Self::Rollout,
        Self::Tracing,
        Self::Bundle,
    ];

    /// Whether it counts in a member, and not in the plane's own namespace alone.
    pub fn lives_in_member(self) -> bool {
        matches!(
            self,
            Self::Policy
                | Self::Egress
                | Self::Template
                | Self::Claim
                | Self::Rollout
                | Self::Tracing
        ) || self.is_for_routing()
    }

    pub fn is_route(self) -> bool {
        matches!(self, Self::HttpRoute | Self::GrpcRoute)
    }

    /// Whether it is a route, or something that a route names.
    pub fn is_for_routing(self) -> bool {
        self.is_route() || self == Self::Fault
    }

    pub fn api_version(self) -> &'static str {
        if self.is_route() { route::GATEWAY_API_VERSION } else { API_VERSION }
    }

    pub fn as_str(self) -> &'static str {
        match self {
            Self::Member => "Member",
            Self::Federation => "Federation",
            Self::Policy => "Policy",
            Self::Egress => "Egress",
            Self::Project => "Project",
            Self::Template => "Template",
            Self::Claim => "Claim",
            Self::HttpRoute => "HTTPRoute",
            Self::GrpcRoute => "GRPCRoute",
            Self::Fault => "Fault",
            Self::Rollout => "Rollout",
            Self::Tracing => "Tracing",
            Self::Bundle => "Bundle",
        }
    }
}

impl Document {
    /// Whether an object is meant to be a document, however badly it is written.
    pub fn is_meant(object: &Value) -> bool {
        match object["apiVersion"].as_str() {
            Some(_) if route::is_route(object) => route::has_service_parent(&object["spec"]),
            Some(version) => version.to_ascii_lowercase().contains("borough"),
            None => true,
        }
    }

    /// Checks all but the roots themselves, which is the work of `borough-pki`.
    pub fn read(object: &Value) -> Result<Self, Flaw> {
        federation::refuse_private_keys(object)?;
        let kind = Kind::ALL.into_iter().find(|kind| object["kind"] == kind.as_str());
        let tidied = kind.filter(|kind| kind.is_route()).map(|kind| route::tidy(kind, object));
        let tidied = tidied.transpose()?;
        let object = tidied.as_ref().unwrap_or(object);
        let Some(mut fields) = object.as_object().cloned() else {
            return Err(Flaw::new(&[], "expected a mapping with apiVersion and kind"));
        };
        let version = kind.map_or(API_VERSION, Kind::api_version);
        if object["apiVersion"] != version {
            return Err(Flaw::new(&["apiVersion"], format!("this release reads {version} only")));
        }
        let kind = kind.ok_or_else(|| {
            let named = object["kind"].as_str().unwrap_or_default();
            Flaw::new(&["kind"], schema::unknown("kind", named, Kind::ALL.map(Kind::as_str)))
        })?;
        schema::refuse_unknown_fields(object, &kind.schema())?;

        fields.retain(|key, value| {
            !["apiVersion", "kind"].contains(&key.as_str()) && !value.is_null()
        });
        fields.entry("spec").or_insert_with(|| json!({}));
        let body = Value::Object(fields);
        Ok(match kind {
            Kind::Member => {
                let member: Member = typed(&body)?;
                if member.metadata.name.is_system() {
                    return Err(Flaw::new(
                        &["metadata", "name"],
                        "it belongs to the cluster, not to a tenant",
                    ));
                }
                Self::Member(member)
            }
            Kind::Policy => {
                policy::refuse_blanks(&body["spec"], &mut vec!["spec".into()])?;
                let policy: Policy = typed(&body)?;
                policy.spec.check()?;
                Self::Policy(policy)
            }
            Kind::Egress => {
                policy::refuse_blanks(&body["spec"], &mut vec!["spec".into()])?;
                let egress: Egress = typed(&body)?;
                egress.spec.check()?;
                Self::Egress(egress)
            }
            Kind::Project => {
                let project: Project = typed(&body)?;
                project.spec.check()?;
                Self::Project(project)
            }
            Kind::Template => {
                let template: Template = typed(&body)?;
                template.spec.check()?;
                Self::Template(template)
            }
            Kind::Claim => {
                let claim: Claim = typed(&body)?;
                claim.spec.check()?;
                Self::Claim(claim)
            }
            Kind::HttpRoute => {
                let route: HttpRoute = typed(&body)?;
                route.spec.check()?;
                Self::HttpRoute(route)
            }
            Kind::GrpcRoute => {
                let route: GrpcRoute = typed(&body)?;
                route.spec.check()?;
                Self::GrpcRoute(route)
            }
            Kind::Fault => {
                let fault: Fault = typed(&body)?;
                fault.spec.check()?;
                Self::Fault(fault)
            }
            Kind::Rollout => {
                let rollout: Rollout = typed(&body)?;
                rollout.spec.check()?;
                Self::Rollout(rollout)
            }
            Kind::Tracing => {
                policy::refuse_blanks(&body["spec"], &mut vec!["spec".into()])?;
                let tracing: Tracing = typed(&body)?;
                tracing.spec.check()?;
                Self::Tracing(tracing)
            }
            Kind::Bundle => {
                let bundle: Bundle = typed(&body)?;
                bundle.spec.check()?;
                Self::Bundle(bundle)
            }
            Kind::Federation => {
                let federation: Federation = typed(&body)?;
                federation.spec.check()?;
                Self::Federation(federation)
            }
        })
    }

    pub fn to_value(&self) -> Value {
        let body = match self {
            Self::Member(body) => json!(body),
            Self::Federation(body) => json!(body),
            Self::Policy(body) => json!(body),
            Self::Egress(body) => json!(body),
            Self::Project(body) => json!(body),
            Self::Template(body) => json!(body),
            Self::Claim(body) => json!(body),
            Self::HttpRoute(body) => json!(body),
            Self::GrpcRoute(body) => json!(body),
            Self::Fault(body) => json!(body),
            Self::Rollout(body) => json!(body),
            Self::Tracing(body) => json!(body),
            Self::Bundle(body) => json!(body),
        };
        json!({"apiVersion": self.kind().api_version(), "kind": self.kind().as_str(), "metadata": body["metadata"], "spec": body["spec"]})
    }

    pub fn kind(&self) -> Kind {
        match self {
            Self::Member(_) => Kind::Member,
            Self::Federation(_) => Kind::Federation,
            Self::Policy(_) => Kind::Policy,
            Self::Egress(_) => Kind::Egress,
            Self::Project(_) => Kind::Project,
            Self::Template(_) => Kind::Template,
            Self::Claim(_) => Kind::Claim,
            Self::HttpRoute(_) => Kind::HttpRoute,
            Self::GrpcRoute(_) => Kind::GrpcRoute,
            Self::Fault(_) => Kind::Fault,
            Self::Rollout(_) => Kind::Rollout,
            Self::Tracing(_) => Kind::Tracing,
            Self::Bundle(_) => Kind::Bundle,
        }
    }

    pub fn name(&self) -> &str {
        match self {
            Self::Member(body) => body.metadata.name.as_str(),
            Self::Federation(body) => body.metadata.name.as_str(),
            Self::Policy(body) => body.metadata.name.as_str(),
            Self::Egress(body) => body.metadata.name.as_str(),
            Self::Project(body) => body.metadata.name.as_str(),
            Self::Template(body) => body.metadata.name.as_str(),
            Self::Claim(body) => body.metadata.name.as_str(),
            Self::HttpRoute(body) => body.metadata.name.as_str(),
            Self::GrpcRoute(body) => body.metadata.name.as_str(),
            Self::Fault(body) => body.metadata.name.as_str(),
            Self::Rollout(body) => body.metadata.name.as_str(),
            Self::Tracing(body) => body.metadata.name.as_str(),
            Self::Bundle(body) => body.metadata.name.as_str(),
        }
    }

    pub fn namespace(&self) -> Option<&Namespace> {
        match self {
            Self::Member(body) => body.metadata.namespace.as_ref(),
            Self::Federation(body) => body.metadata.namespace.as_ref(),
            Self::Policy(body) => body.metadata.namespace.as_ref(),
            Self::Egress(body) => body.metadata.namespace.as_ref(),
            Self::Project(body) => body.metadata.namespace.as_ref(),
            Self::Template(body) => body.metadata.namespace.as_ref(),
            Self::Claim(body) => body.metadata.namespace.as_ref(),
            Self::HttpRoute(body) => body.metadata.namespace.as_ref(),
            Self::GrpcRoute(body) => body.metadata.namespace.as_ref(),
            Self::Fault(body) => body.metadata.namespace.as_ref(),
            Self::Rollout(body) => body.metadata.namespace.as_ref(),
            Self::Tracing(body) => body.metadata.namespace.as_ref(),
            Self::Bundle(body) => body.metadata.namespace.as_ref(),
        }
    }
}

impl<Name, Spec> Body<Name, Spec> {
    pub fn new(name: Name, spec: Spec) -> Self {
        let (labels, annotations) = Default::default();
        Self { metadata: Metadata { name, namespace: None, labels, annotations }, spec }
    }
}

impl Flaw {
    pub fn new(path: &[&str], problem: impl ToString) -> Self {
        Self { path: path.iter().map(ToString::to_string).collect(), problem: problem.to_string() }
    }
}

fn typed<T: DeserializeOwned>(body: &Value) -> Result<T, Flaw> {
    serde_path_to_error::deserialize(body).map_err(|error| {
        let path = error.path().iter().map(|segment| match segment {
            Segment::Seq { index } => index.to_string(),
            other => other.to_string(),
        });
        // serde quotes a misplaced string whole, and YAML reads a bare `no` or `123` as no string.
        let problem = match error.inner().to_string().rsplit_once(", expected ") {
            Some((found, "a string")) if found.contains("boolean") || found.contains("integer") => {
                "expected text: put it in quotes".to_owned()
            }
            Some((found, expected)) if found.starts_with("invalid type") => {
                format!(
                    "expected {}",
                    expected
                        .replace("a sequence", "a list")
                        .replace("u64", "a whole number")
                        .replace("u32", "a whole number")
                        .replace("usize", "a whole number")
                        .replace("i64", "a whole number")
                        .replace("a nonzero u16", "a port number")
                        .replace("a nonzero u32", "a whole number above 0")
                )
            }
            _ => error.inner().to_string(),
        };
        Flaw { path: path.collect(), problem }
    })
}

impl FromStr for Kind {
    type Err = InvalidName;

    fn from_str(text: &str) -> Result<Self, InvalidName> {
        let kind = Self::ALL.into_iter().find(|kind| kind.as_str().eq_ignore_ascii_case(text));
        kind.ok_or_else(|| {
            InvalidName::new(
                text,
                "kind",
                "Member, Federation, Policy, Egress, Project, Template, Claim, HTTPRoute, GRPCRoute, Fault, Rollout, Tracing or Bundle",
            )
        })
    }
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.as_str())
    }
}

impl fmt::Display for Flaw {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (position, step) in self.path.iter().enumerate() {
            match step.parse::<usize>() {
                Ok(index) => write!(f, "[{index}]")?,
                Err(_) => write!(f, "{}{step}", if position == 0 { "" } else { "." })?,
            }
        }
        write!(f, "{}{}", if self.path.is_empty() { "" } else { ": " }, self.problem)
    }
}
