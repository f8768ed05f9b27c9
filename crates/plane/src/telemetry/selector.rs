//! Which pods and calls a request is about.

use borough_api::v1::{Direction, Resource};
use borough_config::Namespace;
use tonic::Status;

use super::party::Party;
use crate::directory::{Directory, PodEntry};

/// A [`Resource`] of a request, checked.
#[derive(Debug, Clone, PartialEq)]
pub(super) struct Selector {
    pub(super) kind: Kind,
    namespace: Namespace,
    pub(super) name: Option<String>,
}

#[derive(Debug, Clone, PartialEq)]
pub(super) enum Kind {
    Namespace,
    Pod,
    Service,
    Workload,
    /// A workload of one kind, in lower case.
    Owner(String),
}

/// The target of a stat or a tap, and the far end that it is narrowed to.
pub(super) struct Scope {
    pub(super) target: Selector,
    pub(super) peer: Option<(Direction, Selector)>,
}

impl Scope {
    /// The target must lie in the namespace that the caller may read.
    pub(super) fn new(
        namespace: &Namespace,
        target: Option<Resource>,
        peer: Option<(Direction, Resource)>,
    ) -> Result<Self, Status> {
        let target = Selector::new(namespace, target.unwrap_or_default())?;
        if target.namespace != *namespace {
            return Err(Status::invalid_argument(format!(
                "the target must be in namespace {namespace}"
            )));
        }
        let Some((direction, peer)) = peer else { return Ok(Self { target, peer: None }) };
        let peer = Selector::new(namespace, peer)?;
        let caller = if direction == Direction::Inbound { &peer } else { &target };
        if caller.kind == Kind::Service {
            return Err(Status::invalid_argument(
                "a Service makes no calls; name the workload behind it",
            ));
        }
        if peer.kind == Kind::Service && peer.name.is_none() {
            return Err(Status::invalid_argument("name the Service that the calls go to"));
        }
        Ok(Self { target, peer: Some((direction, peer)) })
    }
}

impl Selector {
    pub(super) fn new(default_namespace: &Namespace, resource: Resource) -> Result<Self, Status> {
        let kind = match resource.kind.to_ascii_lowercase().as_str() {
            "namespace" => Kind::Namespace,
            "pod" => Kind::Pod,
            "service" => Kind::Service,
            "workload" | "" => Kind::Workload,
            owner => Kind::Owner(owner.to_owned()),
        };
        let (namespace, name) = match kind {
            Kind::Namespace if !resource.name.is_empty() => (resource.name, String::new()),
            _ => (resource.namespace, resource.name),
        };
        let namespace = match namespace.as_str() {
            "" => default_namespace.clone(),
            named => named.parse().map_err(|error| Status::invalid_argument(format!("{error}")))?,
        };
        Ok(Self { kind, namespace, name: Some(name).filter(|name| !name.is_empty()) })
    }

    /// Whether one end of a call matches. `service` is the one called, if this end is the server.
    pub(super) fn matches(&self, party: &Party, service: &str) -> bool {
        let workload = party.workload.as_ref();
        let here = party.namespace.as_ref() == Some(&self.namespace);
        match &self.kind {
            Kind::Service => self.service_name(service).is_some(),
            Kind::Namespace => here,
            Kind::Pod => here && party.pod.as_ref().is_some_and(|(_, name)| self.is_named(name)),
            Kind::Workload => {
                here && workload.is_some_and(|workload| self.is_named(&workload.name))
            }
            Kind::Owner(kind) => {
                here && workload
                    .is_some_and(|w| w.kind.eq_ignore_ascii_case(kind) && self.is_named(&w.name))
            }
        }
    }

    pub(super) fn matches_pod(&self, entry: &PodEntry) -> bool {
        match self.kind {
            Kind::Service => {
                entry.local.services.iter().any(|service| self.service_name(service).is_some())
            }
            _ => self.matches(&Party::of_pod(entry, None), ""),
        }
    }

    /// The short name of `NAMESPACE/NAME`, if that matches.
    pub(super) fn service_name<'a>(&self, service: &'a str) -> Option<&'a str> {
        let (namespace, name) = service.split_once('/')?;
        (namespace == self.namespace.as_str() && self.is_named(name)).then_some(name)
    }

    /// `NAMESPACE/NAME`, if this is one Service.
    pub(super) fn as_service(&self) -> Option<String> {
        let name = self.name.as_ref().filter(|_| self.kind == Kind::Service)?;
        Some(format!("{}/{name}", self.namespace))
    }

    /// Refuses a name that matches nothing, which is most often a typing error. What exists in a
    /// namespace other than `readable` is not the caller's to learn.
    pub(super) fn must_exist(
        &self,
        readable: &Namespace,
        directory: &Directory,
    ) -> Result<(), Status> {
        let namespace = &self.namespace;
        let Some(name) = self.name.as_ref().filter(|_| namespace == readable) else {
            return Ok(());
        };
        let is_service =
            self.as_service().is_some_and(|service| directory.catalog.0.contains_key(&*service));
        if is_service || directory.pods().any(|entry| self.matches_pod(entry)) {
            return Ok(());
        }
        let what = match &self.kind {
            Kind::Pod => "pod",
            Kind::Service => "Service with a selector",
            Kind::Owner(kind) => &format!("{kind} with pods"),
            Kind::Workload | Kind::Namespace => "workload with pods",
        };
        Err(Status::not_found(format!("namespace {namespace} has no {what} named {name:?}")))
    }

    fn is_named(&self, name: &str) -> bool {
        self.name.as_ref().is_none_or(|wanted| wanted == name)
    }
}
