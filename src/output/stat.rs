//! What `stat` prints.

use borough_api::{
    hosts::HOST_KIND,
    resource, units,
    v1::{Resource, StatResponse, StatRow},
};
use serde_json::{Value, json};

use super::{
    cells::{self, NOTHING, RequestCounts},
    hosts::{self, HostRow},
    zones::ZoneColumns,
};

pub fn table(stat: &StatResponse, with_namespace: bool) -> String {
    let skipped = usize::from(!with_namespace);
    if stat.rows.iter().any(|row| is_host(stat, row)) {
        let rows = stat.rows.iter().map(|row| {
            let Resource { namespace, name, .. } = row.resource.clone().unwrap_or_default();
            HostRow {
                names: [namespace, name][skipped..].to_vec(),
                tcp: row.tcp.unwrap_or_default(),
                refusals: &row.refusals,
            }
        });
        return hosts::table(&["NAMESPACE", "HOST"][skipped..], &Vec::from_iter(rows));
    }
    let refusals = cells::refusal_columns(stat.rows.iter().flat_map(|row| &row.refusals));
    let has_statuses = stat.rows.iter().any(|row| row.statuses.is_some());
    let zones = ZoneColumns::of(stat.rows.iter().filter_map(|row| row.tcp));
    let mut header = vec!["NAMESPACE", "NAME", "MESHED"];
    header.extend(RequestCounts::COLUMNS);
    header.extend(["TCP_OPEN", "TCP_NEW", "TCP_FAILED", "BYTES"]);
    header.extend(zones.titles());
    header.extend(refusals.iter().map(|(name, _)| *name));
    header.extend(has_statuses.then_some(cells::STATUSES));
    let rows = stat.rows.iter().map(|row| {
        let resource = row.resource.clone().unwrap_or_default();
        let tcp = row.tcp.unwrap_or_default();
        let mut values = Vec::from(counts(row).cells());
        values.extend([tcp.open, tcp.opened, tcp.failed].map(|count| count.to_string()));
        values.push(units::bytes(tcp.bytes()));
        values.extend(zones.cells(tcp));
        // With no proxy to look, zero would be a claim.
        if row.meshed_pods == 0 && row.requests == 0 && tcp == Default::default() {
            values.fill(NOTHING.to_owned());
        }
        let name = resource::display(&resource, &resource.namespace);
        [resource.namespace, name, format!("{}/{}", row.meshed_pods, row.pods)]
            .into_iter()
            .chain(values)
            .chain(cells::refusal_cells(&row.refusals, &refusals))
            .chain(has_statuses.then(|| counts(row).statuses_cell()))
            .skip(skipped)
    });
    super::table(&header[skipped..], 2 - skipped, rows)
}

pub fn json(stat: &StatResponse) -> Value {
    let rows = stat.rows.iter().map(|row| {
        let resource = row.resource.clone().unwrap_or_default();
        let mut value = counts(row).added_to(json!({
            "kind": resource.kind,
            "namespace": resource.namespace,
            "name": resource.name,
            "pods": row.pods,
            "meshedPods": row.meshed_pods,
        }));
        value["tcp"] = cells::tcp_json(row.tcp.unwrap_or_default());
        value["refusals"] = cells::refusals_json(&row.refusals);
        if is_host(stat, row) {
            hosts::add_host(&mut value, &resource.name);
        }
        value
    });
    let mut value = json!({"windowSeconds": cells::window_seconds(stat.window), "partial": stat.is_partial(), "rows": rows.collect::<Value>()});
    if let Some(count) = stat.proxies_without_hosts {
        value["proxiesWithoutHosts"] = json!(count);
    }
    value
}

/// A pod's owner can have that kind too, so the answer must be one about hosts.
fn is_host(stat: &StatResponse, row: &StatRow) -> bool {
    stat.proxies_without_hosts.is_some()
        && row.resource.as_ref().is_some_and(|resource| resource.kind == HOST_KIND)
}

fn counts(row: &StatRow) -> RequestCounts<'_> {
    RequestCounts {
        requests: row.requests,
        failures: row.failures,
        per_second: row.requests_per_second,
        latency: row.latency,
        statuses: row.statuses.as_ref(),
    }
}
