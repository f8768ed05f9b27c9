//! Sums observations into the rows of `edges`.

use std::collections::{BTreeMap, HashMap};

use borough_api::refusals;
use borough_api::v1::{Direction, Edge, EdgesRequest, EdgesResponse, Resource};

use super::{
    call_end::{self, CallEnd},
    selector::{Kind, Selector},
    series::Counters,
    store::WindowMetrics,
};
use crate::{directory::Directory, error::RequestError};

type End = (Option<Resource>, String);

pub(crate) fn edges(
    metrics: &WindowMetrics<'_>,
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
    for (entry, key, counters) in &metrics.observations {
        let observer = CallEnd::observer(entry, &key.peer);
        let (client, server) = call_end::ends(key.direction, &observer, &key.peer);
        let wanted = target.matches(client, "") || target.matches(server, &key.service);
        if wanted
            && (counters.has_calls() || !counters.refusals.is_empty())
            && key.peer != CallEnd::default()
        {
            seen.entry((end(client), end(server)))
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
            let refusals = by_direction
                .get(&Direction::Inbound)
                .map(|counters| refusals::to_messages(&counters.refusals))
                .unwrap_or_default();
            // Both ends count a call within the namespace, but a deleted pod's counts are gone. So
            // the larger count is used, and not the sum.
            let counters = by_direction
                .into_values()
                .max_by_key(|counters| (counters.requests, counters.tcp.opened))?;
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
    Ok(EdgesResponse {
        window: metrics.covered.try_into().ok(),
        edges,
        unheard_proxies: metrics.unheard,
    })
}
