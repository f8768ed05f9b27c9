//! Sums observations into the rows of `edges`.

use std::collections::{BTreeMap, HashMap};

use borough_api::refusals;
use borough_api::v1::{Direction, Edge, EdgesRequest, EdgesResponse, Resource};
use borough_config::ServiceKey;

use super::{
    call_end::{self, CallEnd},
    key::Key,
    losses::Detail,
    observer::Observer,
    selector::{Kind, Selector},
    series::Counters,
    store::{Observation, WindowMetrics},
};
use crate::{directory::Directory, error::RequestError};

type End = (Option<Resource>, String);

pub(crate) fn edges(
    metrics: &WindowMetrics,
    directory: &Directory,
    request: EdgesRequest,
) -> Result<EdgesResponse, RequestError> {
    let target = Selector::new(&metrics.namespace, request.target.unwrap_or_default())?;
    let end = |end: &CallEnd| -> End {
        let resource =
            if target.kind == Kind::Pod { end.pod_resource() } else { end.workload_resource() };
        (resource, end.spiffe_id())
    };

    let mut seen = HashMap::<(End, End), BTreeMap<Direction, Counters>>::new();
    for Observation { observer, key, counters } in &metrics.observations {
        let is_edge = counters.has_attempts();
        let Some((client, server)) = ends(observer, key, counters).filter(|_| is_edge) else {
            continue;
        };
        if target.matches(&client, "")
            || key.services().any(|service| target.matches(&server, service))
        {
            seen.entry((end(&client), end(&server)))
                .or_default()
                .entry(key.direction)
                .or_default()
                .add(counters);
        }
    }

    if seen.is_empty() {
        target.must_exist(directory)?;
    }

    let mut edges: Vec<_> = seen
        .into_iter()
        .filter_map(|(((client, client_spiffe_id), (server, server_spiffe_id)), by_direction)| {
            // A Policy refuses at the server, and an Egress at the caller.
            let refuser = if is_host(&server) { Direction::Outbound } else { Direction::Inbound };
            let refusals = by_direction
                .get(&refuser)
                .map(|counters| refusals::to_messages(&counters.refusals))
                .unwrap_or_default();
            // Both ends count a call within the namespace, and the reports of either may be missing.
            // So the larger count is used, and not the sum.
            let failed = by_direction.values().map(|counters| counters.tcp.failed).max()?;
            let mut counters = by_direction.into_values().max_by_key(|counters| {
                (counters.requests, counters.tcp.opened, counters.tcp.open)
            })?;
            counters.tcp.failed = failed;
            Some(Edge {
                client,
                server,
                client_spiffe_id,
                server_spiffe_id,
                requests: counters.requests,
                tcp: Some(counters.tcp),
                failures: counters.failures,
                latency: counters.latency(),
                refusals,
            })
        })
        .collect();
    edges.sort_by_cached_key(|edge| {
        let name = |end: &Option<Resource>| {
            end.clone().map(|end| (end.peer, end.namespace, end.name, end.kind))
        };
        (
            name(&edge.client),
            name(&edge.server),
            edge.client_spiffe_id.clone(),
            edge.server_spiffe_id.clone(),
        )
    });
    let (outside, edges) = edges.into_iter().partition(|edge| is_host(&edge.server));
    let hides_hosts = target.hosts().is_some_and(|filter| {
        let mut called = metrics.observations.iter().filter_map(|seen| seen.key.peer.host());
        called.any(|host| filter.hides(host))
    });
    let detail = if target.kind == Kind::Pod { Detail::Pods } else { Detail::Peers };
    Ok(EdgesResponse {
        window: metrics.covered.try_into().ok(),
        edges,
        unheard_proxies: metrics.unheard,
        has_gaps: metrics.has_gaps(detail) || hides_hosts,
        outside,
        proxies_without_hosts: None,
    })
}

fn is_host(end: &Option<Resource>) -> bool {
    end.as_ref().is_some_and(Resource::is_host)
}

/// The client and the server. Where dials found no endpoint and no one workload is known, the Service
/// stands for the server.
fn ends(observer: &Observer, key: &Key, counters: &Counters) -> Option<(CallEnd, CallEnd)> {
    let own = observer.end.clone().towards(&key.peer);
    if key.peer != CallEnd::default() {
        let is_service = key.direction == Direction::Inbound
            && observer.end.identity.is_none()
            && own.workload.is_none();
        let own = if is_service { CallEnd::of_service(&key.service) } else { own };
        return Some(call_end::ends(key.direction, own, key.peer.clone()));
    }
    // The failed dials of the namespace's own Service are among what that Service received.
    let service = ServiceKey::split(&key.service)?;
    let is_foreign = own.namespace.as_ref().is_some_and(|own| own.as_str() != service.namespace);
    let found_no_endpoint = key.direction == Direction::Outbound && counters.tcp.failed > 0;
    (found_no_endpoint && is_foreign && service.peer.is_none())
        .then(|| (observer.end.clone(), CallEnd::of_service(&key.service)))
}
