//! Sums observations into the rows of `edges`.

use std::collections::{BTreeMap, HashMap};

use borough_api::refusals;
use borough_api::v1::{Direction, Edge, EdgesRequest, EdgesResponse, Resource};
use tonic::Status;

use super::{
    party::{self, Party},
    selector::{Kind, Selector},
    series::Tally,
    store::Figures,
};
use crate::directory::Directory;

type End = (Option<Resource>, String);

pub(super) fn edges(
    figures: &Figures<'_>,
    directory: &Directory,
    request: EdgesRequest,
) -> Result<EdgesResponse, Status> {
    let target = Selector::new(&figures.namespace, request.target.unwrap_or_default())?;
    let end = |party: &Party| -> End {
        let resource =
            if target.kind == Kind::Pod { party.pod_resource() } else { party.workload_resource() };
        (resource, party.spiffe_id())
    };

    let mut seen = HashMap::<(End, End), BTreeMap<Direction, Tally>>::new();
    for (entry, key, tally) in &figures.observations {
        let observer = Party::observer(entry, &key.peer);
        let (client, server) = party::ends(key.direction, &observer, &key.peer);
        let wanted = target.matches(client, "") || target.matches(server, &key.service);
        if wanted
            && (tally.has_calls() || !tally.refusals.is_empty())
            && key.peer != Party::default()
        {
            seen.entry((end(client), end(server)))
                .or_default()
                .entry(key.direction)
                .or_default()
                .add(tally);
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
                .map(|it| refusals::to_messages(&it.refusals))
                .unwrap_or_default();
            // A call within the namespace was observed twice, or once if a pod has since been deleted.
            let tally = by_direction
                .into_values()
                .max_by_key(|tally| (tally.requests, tally.tcp.opened))?;
            Some(Edge {
                client,
                server,
                client_spiffe_id,
                server_spiffe_id,
                requests: tally.requests,
                tcp: Some(tally.tcp),
                failures: tally.failures,
                latency: tally.latency(),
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
        window: figures.covered.try_into().ok(),
        edges,
        unheard_proxies: figures.unheard,
    })
}
