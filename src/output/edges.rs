//! What `edges` prints.

use borough_api::v1::{Edge, EdgesResponse, Resource};
use serde_json::{Value, json};

use super::{
    cells::{self, NOTHING, unless_empty},
    hosts::{self, HostRow},
    zones::ZoneColumns,
};
use borough_api::resource;

/// One table of the calls within the mesh, and one of those that left it.
pub fn table(edges: &EdgesResponse, namespace: &str) -> String {
    let mut tables = Vec::new();
    if !edges.edges.is_empty() {
        tables.push(mesh_table(edges, namespace));
    }
    if !edges.outside.is_empty() {
        let rows = edges.outside.iter().map(|edge| HostRow {
            names: vec![name(&edge.client, namespace), host_name(edge).to_owned()],
            tcp: edge.tcp.unwrap_or_default(),
            refusals: &edge.refusals,
        });
        tables.push(hosts::table(&["CLIENT", "HOST"], &Vec::from_iter(rows)));
    }
    tables.join("\n\n")
}

fn name(end: &Option<Resource>, namespace: &str) -> String {
    end.as_ref().map_or_else(|| "(deleted)".into(), |end| resource::display(end, namespace))
}

fn host_name(edge: &Edge) -> &str {
    edge.server.as_ref().map_or("", |host| &host.name)
}

fn mesh_table(edges: &EdgesResponse, namespace: &str) -> String {
    let refusals = cells::refusal_columns(edges.edges.iter().flat_map(|edge| &edge.refusals));
    let failed = |edge: &Edge| edge.tcp.unwrap_or_default().failed;
    let has_failed = edges.edges.iter().any(|edge| failed(edge) > 0);
    let zones = ZoneColumns::of(edges.edges.iter().filter_map(|edge| edge.tcp));
    let rows = edges.edges.iter().map(|edge| {
        [
            name(&edge.client, namespace),
            name(&edge.server, namespace),
            security(edge).to_owned(),
            unless_empty(&edge.client_spiffe_id).unwrap_or(NOTHING).to_owned(),
            unless_empty(&edge.server_spiffe_id).unwrap_or(NOTHING).to_owned(),
            edge.requests.to_string(),
        ]
        .into_iter()
        .chain(has_failed.then(|| failed(edge).to_string()))
        .chain(zones.cells(edge.tcp.unwrap_or_default()))
        .chain(cells::refusal_cells(&edge.refusals, &refusals))
    });
    let header = ["CLIENT", "SERVER", "SECURITY", "CLIENT_ID", "SERVER_ID", "REQUESTS"].into_iter();
    let header = header.chain(has_failed.then_some("TCP_FAILED")).chain(zones.titles());
    super::table(&Vec::from_iter(header.chain(refusals.iter().map(|(name, _)| *name))), 5, rows)
}

pub fn json(edges: &EdgesResponse) -> Value {
    let rows = edges.edges.iter().map(|edge| {
        json!({
            "client": cells::resource_json(edge.client.as_ref()),
            "server": cells::resource_json(edge.server.as_ref()),
            "mtls": (is_mtls(edge) || !edge.has_only_failed_dials()).then(|| is_mtls(edge)),
            "clientId": unless_empty(&edge.client_spiffe_id),
            "serverId": unless_empty(&edge.server_spiffe_id),
            "requests": edge.requests,
            "tcp": cells::tcp_json(edge.tcp.unwrap_or_default()),
            "refusals": cells::refusals_json(&edge.refusals),
        })
    });
    let outside = edges.outside.iter().map(|edge| {
        let mut value = json!({
            "client": cells::resource_json(edge.client.as_ref()),
            "tcp": cells::tcp_json(edge.tcp.unwrap_or_default()),
            "refusals": cells::refusals_json(&edge.refusals),
        });
        hosts::add_host(&mut value, host_name(edge));
        value
    });
    json!({
        "windowSeconds": cells::window_seconds(edges.window),
        "partial": edges.is_partial(),
        "edges": rows.collect::<Value>(),
        "outside": outside.collect::<Value>(),
        "proxiesWithoutHosts": edges.proxies_without_hosts,
    })
}

fn security(edge: &Edge) -> &'static str {
    if edge.has_only_failed_dials() {
        NOTHING
    } else if is_mtls(edge) {
        "mTLS"
    } else {
        "plaintext"
    }
}

fn is_mtls(edge: &Edge) -> bool {
    !edge.client_spiffe_id.is_empty() && !edge.server_spiffe_id.is_empty()
}
