//! Sums observations into the rows of `stat`.

use std::{collections::BTreeMap, time::Duration};

use borough_api::{
    hosts::HOST_KIND,
    refusals, statuses,
    v1::{Direction, Resource, StatRequest, StatResponse, StatRow, stat_request::Peer},
};
use borough_config::Namespace;

use super::{
    call_end::CallEnd,
    key::Key,
    losses::Detail,
    observer::Observer,
    selector::{Kind, Scope, Selector},
    series::{self, Counters},
    store::{MetricsStore, Observation, WindowMetrics},
};
use crate::{access::StatPermit, directory::Directory, error::RequestError};

/// Kind and name.
pub(super) type RowName<'a> = (&'a str, &'a str);

/// Which calls a request is about, and the rows that they count in.
pub(super) struct Query<'a> {
    scope: Scope,
    /// The rows are the hosts that the target has called.
    is_by_host: bool,
    directory: &'a Directory,
}

#[derive(Default)]
struct Row {
    pods: u32,
    meshed_pods: u32,
    counters: Counters,
    workload: Option<Resource>,
}

/// Reads the request's window, and in it only the series that its answer depends on.
pub(crate) fn read(
    store: &MetricsStore,
    permit: &StatPermit,
    directory: &Directory,
    request: &StatRequest,
    now: Duration,
) -> Result<WindowMetrics, RequestError> {
    let window = series::window(request.window)?;
    let query = Query::parse(permit.namespace(), directory, request.clone())?;
    // Any series may show that a name has existed, though its pods are gone.
    if query.check_names(&[]).is_err() {
        return Ok(store.read(permit, directory, window, now));
    }
    Ok(store.read_where(permit, directory, window, now, |observer, key| query.needs(observer, key)))
}

pub(crate) fn stat(
    metrics: &WindowMetrics,
    directory: &Directory,
    request: StatRequest,
) -> Result<StatResponse, RequestError> {
    Ok(Query::new(metrics, directory, request)?.stat(metrics))
}

impl<'a> Query<'a> {
    /// A name is known if it has been observed in `metrics`, even when its pods are gone.
    pub(super) fn new(
        metrics: &WindowMetrics,
        directory: &'a Directory,
        request: StatRequest,
    ) -> Result<Self, RequestError> {
        let query = Self::parse(&metrics.namespace, directory, request)?;
        query.check_names(&metrics.observations)?;
        Ok(query)
    }

    fn parse(
        namespace: &Namespace,
        directory: &'a Directory,
        request: StatRequest,
    ) -> Result<Self, RequestError> {
        let peer = request.peer.map(|peer| match peer {
            Peer::From(from) => (Direction::Inbound, from),
            Peer::To(to) => (Direction::Outbound, to),
        });
        let mut target = request.target;
        let hosts = target.take_if(|target| target.kind.eq_ignore_ascii_case(HOST_KIND));
        let is_by_host = hosts.is_some();
        let scope = match hosts {
            Some(hosts) => callers_of(hosts, peer, namespace)?,
            None => Scope::with_hosts(namespace, target, peer)?,
        };
        Ok(Self { scope, is_by_host, directory })
    }

    fn check_names(&self, seen: &[Observation]) -> Result<(), RequestError> {
        let Self { scope, directory, .. } = self;
        if !seen.iter().any(|seen| scope.target.matches(&seen.observer.end, "")) {
            scope.target.must_exist(directory)?;
        }
        if let Some((_, peer)) = &scope.peer
            && !seen.iter().any(|seen| is_far_end(peer, &seen.key))
        {
            peer.must_exist(directory)?;
        }
        Ok(())
    }

    /// Whether a series counts in a row, or may show that the answer is partial.
    pub(super) fn needs(&self, observer: &Observer, key: &Key) -> bool {
        key.is_overflow
            || (self.is_about_hosts() && key.is_outside())
            || !self.rows_of_series(observer, key).is_empty()
    }

    pub(super) fn is_about_hosts(&self) -> bool {
        self.scope.hosts().is_some()
    }

    pub(super) fn direction(&self) -> Direction {
        self.scope.peer.as_ref().map_or(Direction::Inbound, |(direction, _)| *direction)
    }

    /// The one Service whose received calls are asked for, as `NAMESPACE/NAME`.
    pub(super) fn called_service(&self) -> Option<String> {
        self.scope.target.as_service()
    }

    pub(super) fn detail(&self) -> Detail {
        let Scope { target, peer } = &self.scope;
        match peer.as_ref().map(|(_, peer)| &peer.kind) {
            _ if target.kind == Kind::Pod => Detail::Pods,
            Some(Kind::Pod) => Detail::Pods,
            None | Some(Kind::Service | Kind::Host(_)) => Detail::Totals,
            Some(_) => Detail::Peers,
        }
    }

    /// Whether the answer goes by Service, and some calls in its direction have lost theirs.
    fn lacks_services(&self, metrics: &WindowMetrics) -> bool {
        let Scope { target, peer } = &self.scope;
        let is_by_service = target.kind == Kind::Service
            || peer.as_ref().is_some_and(|(_, peer)| peer.kind == Kind::Service);
        is_by_service && metrics.overflows().any(|seen| seen.key.direction == self.direction())
    }

    /// Whether the answer is about some hosts, and some of the target's calls have lost theirs.
    fn lacks_hosts(&self, metrics: &WindowMetrics) -> bool {
        let Some(filter) = self.scope.hosts() else { return false };
        metrics.observations.iter().any(|seen| {
            seen.key.peer.host().is_some_and(|host| filter.hides(host))
                && self.scope.target.matches(&seen.observer.end, "")
        })
    }

    pub(super) fn rows_of<'b>(&self, seen: &'b Observation) -> Vec<RowName<'b>> {
        self.rows_of_series(&seen.observer, &seen.key)
    }

    /// A call that a route led from one Service to another counts in the rows of both.
    fn rows_of_series<'b>(&self, observer: &'b Observer, key: &'b Key) -> Vec<RowName<'b>> {
        let Scope { target, peer } = &self.scope;
        if key.direction != self.direction()
            || !peer.as_ref().is_none_or(|(_, peer)| is_far_end(peer, key))
        {
            return Vec::new();
        }
        if self.is_by_host {
            let host = key.peer.host().filter(|_| target.matches(&observer.end, ""));
            return Vec::from_iter(host.map(|host| (HOST_KIND, host.as_str())));
        }
        let services =
            key.services().filter(|service| self.directory.catalog.0.contains_key(*service));
        row_names(target, &observer.end, services)
    }

    pub(super) fn stat(&self, metrics: &WindowMetrics) -> StatResponse {
        let target = &self.scope.target;
        let pods = self
            .directory
            .pods_in(&metrics.namespace)
            .filter(|entry| !entry.is_borough_component());
        let pods = Vec::from_iter(pods.map(|entry| (entry, CallEnd::of_pod(entry, None))));
        let podless = podless_rows(target, &metrics.namespace, self.directory);
        let mut rows: BTreeMap<_, _> =
            podless.into_iter().map(|name| (name, Row::default())).collect();
        for (entry, end) in &pods {
            for name in row_names(target, end, entry.local.services.iter().map(String::as_str)) {
                let row = rows.entry(name).or_default();
                row.pods += u32::from(!entry.pod.finished);
                row.meshed_pods += u32::from(entry.has_live_proxy());
                row.workload = end.workload_resource().filter(|_| target.kind == Kind::Pod);
            }
        }
        // A host has a row only if it was called, and its callers have none.
        if self.is_by_host {
            rows.clear();
        }
        for observation in &metrics.observations {
            for name in self.rows_of(observation) {
                rows.entry(name).or_default().counters.add(&observation.counters);
            }
        }

        let rows = rows.into_iter().map(|(name, row)| StatRow {
            resource: Some(resource(name, &metrics.namespace)),
            pods: row.pods,
            meshed_pods: row.meshed_pods,
            requests: row.counters.requests,
            failures: row.counters.failures,
            requests_per_second: row.counters.requests_per_second(metrics.covered),
            latency: row.counters.latency(),
            tcp: Some(row.counters.tcp),
            workload: row.workload,
            refusals: refusals::to_messages(&row.counters.refusals),
            statuses: statuses::to_message(&row.counters.statuses),
        });
        StatResponse {
            window: metrics.covered.try_into().ok(),
            rows: rows.collect(),
            unheard_proxies: metrics.unheard,
            has_gaps: metrics.has_gaps(self.detail())
                || self.lacks_services(metrics)
                || self.lacks_hosts(metrics),
            // The store does not know what the proxies can do, so the API puts the number in.
            proxies_without_hosts: self.is_about_hosts().then_some(0),
        }
    }
}

pub(super) fn resource((kind, name): RowName<'_>, namespace: &Namespace) -> Resource {
    Resource {
        kind: kind.into(),
        namespace: namespace.to_string(),
        name: name.into(),
        peer: String::new(),
    }
}

/// Only a host's callers can observe it. So what it received is what they sent to it.
fn callers_of(
    hosts: Resource,
    peer: Option<(Direction, Resource)>,
    namespace: &Namespace,
) -> Result<Scope, RequestError> {
    let callers = match peer {
        None => Resource { kind: "Namespace".into(), ..Resource::default() },
        Some((Direction::Inbound, from)) if !from.kind.eq_ignore_ascii_case(HOST_KIND) => from,
        Some(_) => return Err(RequestError::invalid_argument("a host can only be called")),
    };
    Scope::with_hosts(namespace, Some(callers), Some((Direction::Outbound, hosts)))
}

fn is_far_end(peer: &Selector, key: &Key) -> bool {
    key.services().any(|service| peer.matches(&key.peer, service))
}

/// The rows that are listed even if they have no pod and no calls.
fn podless_rows<'a>(
    target: &Selector,
    namespace: &'a Namespace,
    directory: &'a Directory,
) -> Vec<RowName<'a>> {
    let Some(member) = directory.member(namespace) else { return Vec::new() };
    match target.kind {
        Kind::Namespace => vec![("Namespace", namespace.as_str())],
        Kind::Service => {
            let components = member.pods.values().filter(|entry| entry.is_borough_component());
            let planes_own = Vec::from_iter(components.flat_map(|entry| &entry.local.services));
            let services = member.catalog.0.keys().map(|service| &**service);
            let services = services.filter(|service| !planes_own.iter().any(|own| own == service));
            services
                .filter_map(|service| Some(("Service", target.service_name(service)?)))
                .collect()
        }
        _ => Vec::new(),
    }
}

/// The rows to which one end's part in calls to `services` adds.
fn row_names<'a>(
    target: &Selector,
    end: &'a CallEnd,
    services: impl Iterator<Item = &'a str>,
) -> Vec<RowName<'a>> {
    let name = match target.kind {
        Kind::Service => {
            return services
                .filter_map(|service| Some(("Service", target.service_name(service)?)))
                .collect();
        }
        Kind::Namespace => {
            end.namespace.as_ref().map(|namespace| ("Namespace", namespace.as_str()))
        }
        Kind::Host(_) => None,
        Kind::Pod => end.pod.as_ref().map(|(_, name)| ("Pod", name.as_str())),
        Kind::Workload | Kind::Owner(_) | Kind::Account => {
            end.workload.as_ref().map(|workload| (&*workload.kind, &*workload.name))
        }
    };
    Vec::from_iter(name.filter(|_| target.matches(end, "")))
}
