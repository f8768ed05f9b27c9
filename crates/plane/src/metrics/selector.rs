//! Which pods and calls a request is about.

use borough_api::v1::{Direction, IdentityFilter, Resource};
use borough_config::{InvalidName, Namespace, PeerName, ServiceKey};

use super::{call_end::CallEnd, host_filter::HostFilter};
use crate::{
    directory::{Directory, PodEntry},
    error::RequestError,
};

/// A [`Resource`] of a request, checked.
#[derive(Debug, Clone, PartialEq)]
pub(crate) struct Selector {
    pub(crate) kind: Kind,
    namespace: Namespace,
    pub(crate) name: Option<String>,
    peer: Option<PeerName>,
    /// The resource is in the namespace that the caller may read, and belongs to this plane.
    is_readable: bool,
}

#[derive(Debug, Clone, PartialEq)]
pub(crate) enum Kind {
    Namespace,
    Pod,
    Service,
    Account,
    Workload,
    /// A workload of one kind, in lower case.
    Owner(String),
    Host(HostFilter),
}

/// The target of a stat or a tap, and the far end that it is narrowed to.
pub(crate) struct Scope {
    pub(crate) target: Selector,
    pub(crate) peer: Option<(Direction, Selector)>,
}

impl Scope {
    /// The target must lie in the namespace that the caller may read.
    pub(crate) fn new(
        namespace: &Namespace,
        target: Option<Resource>,
        peer: Option<(Direction, Resource)>,
    ) -> Result<Self, RequestError> {
        let scope = Self::with_hosts(namespace, target, peer)?;
        if scope.hosts().is_some() {
            return Err(not_for_hosts());
        }
        Ok(scope)
    }

    /// Like [`Self::new`], but the calls may go to hosts outside the mesh.
    pub(super) fn with_hosts(
        namespace: &Namespace,
        target: Option<Resource>,
        peer: Option<(Direction, Resource)>,
    ) -> Result<Self, RequestError> {
        let target = Selector::new(namespace, target.unwrap_or_default())?;
        if !target.is_readable {
            return Err(RequestError::invalid_argument(format!(
                "the target must be in namespace {namespace}"
            )));
        }
        if target.hosts().is_some() {
            return Err(not_for_hosts());
        }
        if target.kind == Kind::Account {
            return Err(RequestError::invalid_argument(
                "a ServiceAccount can only be the far end of a call",
            ));
        }
        let Some((direction, peer)) = peer else { return Ok(Self { target, peer: None }) };
        let peer = Selector::new(namespace, peer)?;
        let caller = if direction == Direction::Inbound { &peer } else { &target };
        if caller.kind == Kind::Service {
            return Err(RequestError::invalid_argument(
                "a Service makes no calls; name the workload behind it",
            ));
        }
        if caller.hosts().is_some() {
            return Err(RequestError::invalid_argument("a host can only be called"));
        }
        if peer.kind == Kind::Service && peer.name.is_none() {
            return Err(RequestError::invalid_argument("name the Service that the calls go to"));
        }
        Ok(Self { target, peer: Some((direction, peer)) })
    }

    /// The hosts that the calls went to, if they left the mesh.
    pub(super) fn hosts(&self) -> Option<&HostFilter> {
        self.peer.as_ref()?.1.hosts()
    }
}

pub(super) fn not_for_hosts() -> RequestError {
    RequestError::invalid_argument(
        "only `stat` and `edges` take a host, as a proxy reads no request that leaves the mesh",
    )
}

impl Selector {
    pub(crate) fn new(
        default_namespace: &Namespace,
        resource: Resource,
    ) -> Result<Self, RequestError> {
        let kind = match resource.kind.to_ascii_lowercase().as_str() {
            "namespace" => Kind::Namespace,
            "pod" => Kind::Pod,
            "service" => Kind::Service,
            "serviceaccount" => Kind::Account,
            "host" => Kind::Host(HostFilter::parse(&resource.name)?),
            "workload" | "" => Kind::Workload,
            owner => Kind::Owner(owner.to_owned()),
        };
        let (namespace, name) = match kind {
            Kind::Namespace if !resource.name.is_empty() => (resource.name, String::new()),
            _ => (resource.namespace, resource.name),
        };
        let invalid = |error: InvalidName| RequestError::invalid_argument(error.to_string());
        let namespace = match namespace.as_str() {
            "" => default_namespace.clone(),
            named => named.parse().map_err(invalid)?,
        };
        let peer = Some(resource.peer)
            .filter(|peer| !peer.is_empty())
            .map(|peer| peer.parse())
            .transpose()
            .map_err(invalid)?;
        let is_readable = namespace == *default_namespace && peer.is_none();
        if !is_readable && matches!(kind, Kind::Host(_)) {
            return Err(RequestError::invalid_argument(
                "a host is in no namespace and of no peer; write host/NAME",
            ));
        }
        if !is_readable && ![Kind::Namespace, Kind::Service, Kind::Account].contains(&kind) {
            return Err(RequestError::invalid_argument(format!(
                "{default_namespace} sees the pods of other namespaces by identity only; name a namespace, a ServiceAccount or a Service"
            )));
        }
        Ok(Self {
            kind,
            namespace,
            name: Some(name).filter(|name| !name.is_empty()),
            peer,
            is_readable,
        })
    }

    /// Whether one end of a call matches. `service` is the one called, if this end is the server.
    pub(crate) fn matches(&self, end: &CallEnd, service: &str) -> bool {
        let workload = end.workload.as_ref();
        let here =
            end.namespace.as_ref() == Some(&self.namespace) && self.is_of_plane(end.peer_name());
        match &self.kind {
            Kind::Service => ServiceKey::split(service).is_some_and(|key| {
                key.namespace == self.namespace.as_str()
                    && self.is_named(key.name)
                    && self.is_of_plane(key.peer.or(end.peer_name()))
            }),
            Kind::Host(filter) => end.host().is_some_and(|host| filter.matches(host)),
            Kind::Namespace => here,
            Kind::Account => here && end.account().is_some_and(|account| self.is_named(account)),
            Kind::Pod => here && end.pod.as_ref().is_some_and(|(_, name)| self.is_named(name)),
            Kind::Workload => {
                here && workload.is_some_and(|workload| self.is_named(&workload.name))
            }
            Kind::Owner(kind) => {
                here && workload.is_some_and(|workload| {
                    workload.kind.eq_ignore_ascii_case(kind) && self.is_named(&workload.name)
                })
            }
        }
    }

    pub(super) fn hosts(&self) -> Option<&HostFilter> {
        match &self.kind {
            Kind::Host(filter) => Some(filter),
            _ => None,
        }
    }

    pub(crate) fn matches_pod(&self, entry: &PodEntry) -> bool {
        match self.kind {
            Kind::Service => {
                entry.local.services.iter().any(|service| self.service_name(service).is_some())
            }
            _ => self.matches(&CallEnd::of_pod(entry, None), ""),
        }
    }

    /// Returns the short name of a member's Service, if this selector matches it.
    pub(crate) fn service_name<'a>(&self, service: &'a str) -> Option<&'a str> {
        let key = ServiceKey::split(service).filter(|key| key.peer.is_none())?;
        (key.namespace == self.namespace.as_str() && self.is_named(key.name)).then_some(key.name)
    }

    /// Returns `NAMESPACE/NAME` if this selects one Service.
    pub(crate) fn as_service(&self) -> Option<String> {
        let name = self.name.as_ref().filter(|_| self.kind == Kind::Service)?;
        Some(format!("{}/{name}", self.namespace))
    }

    /// Returns the filter for a proxy, if this selects by identity and not by pod.
    pub(crate) fn as_identity(&self) -> Option<IdentityFilter> {
        let by_identity =
            self.kind == Kind::Account || (self.kind == Kind::Namespace && !self.is_readable);
        by_identity.then(|| IdentityFilter {
            namespace: self.namespace.to_string(),
            account: self.name.clone().unwrap_or_default(),
        })
    }

    /// Refuses a name that matches nothing, which is most often a typing error. Names in other
    /// namespaces are not checked, because the caller may not learn what exists there.
    pub(crate) fn must_exist(&self, directory: &Directory) -> Result<(), RequestError> {
        let namespace = &self.namespace;
        let Some(name) =
            self.name.as_ref().filter(|_| self.is_readable && self.kind != Kind::Account)
        else {
            return Ok(());
        };
        let is_service =
            self.as_service().is_some_and(|service| directory.catalog.0.contains_key(&*service));
        if is_service || directory.pods_in(namespace).any(|entry| self.matches_pod(entry)) {
            return Ok(());
        }
        let what = match &self.kind {
            // Any host may have had no calls.
            Kind::Host(_) => return Ok(()),
            Kind::Pod => "pod",
            Kind::Service => "Service with a selector",
            Kind::Owner(kind) => &format!("{kind} with pods"),
            Kind::Workload | Kind::Namespace | Kind::Account => "workload with pods",
        };
        Err(RequestError::not_found(format!("namespace {namespace} has no {what} named {name:?}")))
    }

    /// With no peer named, a namespace that the caller cannot read may be of any plane.
    fn is_of_plane(&self, peer: Option<&str>) -> bool {
        (self.peer.is_none() && !self.is_readable)
            || self.peer.as_ref().map(PeerName::as_str) == peer
    }

    fn is_named(&self, name: &str) -> bool {
        self.name.as_ref().is_none_or(|wanted| wanted == name)
    }
}
