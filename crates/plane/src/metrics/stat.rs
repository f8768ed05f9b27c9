//! Sums observations into the rows of `stat`.

use std::collections::BTreeMap;

use borough_api::refusals;
use borough_api::v1::{
    Direction, Resource, StatRequest, StatResponse, StatRow, stat_request::Peer,
};

use super::{
    call_end::CallEnd,
    selector::{Kind, Scope, Selector},
    series::Counters,
    store::WindowMetrics,
};
use crate::{
    directory::{Directory, PodEntry},
    error::RequestError,
};

/// Kind and name.
type RowName<'a> = (&'a str, &'a str);

#[derive(Default)]
struct Row {
    pods: u32,
    meshed_pods: u32,
    counters: Counters,
    workload: Option<Resource>,
}

pub(crate) fn stat(
    metrics: &WindowMetrics<'_>,
    directory: &Directory,
    request: StatRequest,
) -> Result<StatResponse, RequestError> {
    let peer = request.peer.map(|peer| match peer {
        Peer::From(from) => (Direction::Inbound, from),
        Peer::To(to) => (Direction::Outbound, to),
    });
    let Scope { target, peer } = Scope::new(&metrics.namespace, request.target, peer)?;
    target.must_exist(directory)?;
    // A peer is known if it has been observed, even when its pods are gone.
    if let Some((_, peer)) = &peer
        && !metrics.observations.iter().any(|(_, key, _)| peer.matches(&key.peer, &key.service))
    {
        peer.must_exist(directory)?;
    }

    let mut rows = empty_rows(&target, metrics, directory);
    for (entry, key, counters) in &metrics.observations {
        let wanted = match &peer {
            None => key.direction == Direction::Inbound,
            Some((direction, peer)) => {
                key.direction == *direction && peer.matches(&key.peer, &key.service)
            }
        };
        let name = row_name(&target, entry, &key.service).filter(|_| wanted);
        if let Some(row) = name.and_then(|name| rows.get_mut(&name)) {
            row.counters.add(counters);
        }
    }

    // Reports come once a second, so a shorter time would give a rate out of all proportion.
    let seconds = metrics.covered.as_secs_f64().max(1.0);
    let rows = rows.into_iter().map(|((kind, name), row)| StatRow {
        resource: Some(Resource {
            kind: kind.into(),
            namespace: metrics.namespace.to_string(),
            name: name.into(),
            peer: String::new(),
        }),
        pods: row.pods,
        meshed_pods: row.meshed_pods,
        requests: row.counters.requests,
        failures: row.counters.failures,
        requests_per_second: row.counters.requests as f64 / seconds,
        latency: row.counters.latency(),
        tcp: Some(row.counters.tcp),
        workload: row.workload,
        refusals: refusals::to_messages(&row.counters.refusals),
    });
    Ok(StatResponse {
        window: metrics.covered.try_into().ok(),
        rows: rows.collect(),
        unheard_proxies: metrics.unheard,
    })
}

fn empty_rows<'a>(
    target: &Selector,
    metrics: &'a WindowMetrics<'_>,
    directory: &'a Directory,
) -> BTreeMap<RowName<'a>, Row> {
    let mut rows = BTreeMap::<_, Row>::new();
    let Some(member) = directory.member(&metrics.namespace) else { return rows };
    let mut planes_own = Vec::new();
    for entry in member.pods.values() {
        if entry.is_borough_component() {
            planes_own.extend(&entry.local.services);
            continue;
        }
        let names: Vec<_> = match target.kind {
            Kind::Service => entry
                .local
                .services
                .iter()
                .filter_map(|service| row_name(target, entry, service))
                .collect(),
            _ => row_name(target, entry, "").into_iter().collect(),
        };
        for name in names {
            let row = rows.entry(name).or_default();
            row.pods += u32::from(!entry.pod.finished);
            row.meshed_pods += u32::from(entry.has_live_proxy());
            if target.kind == Kind::Pod {
                row.workload = CallEnd::of_pod(entry, None).workload_resource();
            }
        }
    }
    let podless: Vec<RowName<'a>> = match target.kind {
        Kind::Namespace => vec![("Namespace", metrics.namespace.as_str())],
        Kind::Service => {
            let services = member
                .catalog
                .0
                .keys()
                .filter(|service| !planes_own.iter().any(|own| own.as_str() == &***service));
            services
                .filter_map(|service| Some(("Service", target.service_name(service)?)))
                .collect()
        }
        _ => Vec::new(),
    };
    for name in podless {
        rows.entry(name).or_default();
    }
    rows
}

/// The row to which a pod's part in a call to `service` adds.
fn row_name<'a>(target: &Selector, entry: &'a PodEntry, service: &'a str) -> Option<RowName<'a>> {
    let pod = &entry.pod;
    let name = match target.kind {
        Kind::Service => return Some(("Service", target.service_name(service)?)),
        Kind::Namespace => ("Namespace", pod.account.namespace.as_str()),
        Kind::Pod => ("Pod", pod.name.as_str()),
        Kind::Workload | Kind::Owner(_) | Kind::Account => {
            (&*pod.workload.kind, &*pod.workload.name)
        }
    };
    target.matches_pod(entry).then_some(name)
}
