//! What `stat` and `edges` print of the calls that leave the mesh.

use borough_api::{
    hosts::host_and_port,
    units,
    v1::{Refusals, TcpFigures},
};
use serde_json::{Value, json};

use super::cells;

pub(super) struct HostRow<'a> {
    /// The cells before the figures.
    pub(super) names: Vec<String>,
    pub(super) tcp: TcpFigures,
    pub(super) refusals: &'a [Refusals],
}

/// `names` are the titles of the columns before the figures.
pub(super) fn table(names: &[&str], rows: &[HostRow<'_>]) -> String {
    let refusals = cells::refusal_columns(rows.iter().flat_map(|row| row.refusals));
    let mut header = names.to_vec();
    header.extend(["TCP_OPEN", "TCP_NEW", "TCP_FAILED", "SENT", "RECEIVED"]);
    header.extend(refusals.iter().map(|(name, _)| *name));
    let rows = rows.iter().map(|row| {
        let tcp = row.tcp;
        let mut values = row.names.clone();
        values.extend([tcp.open, tcp.opened, tcp.failed].map(|count| count.to_string()));
        values.extend([tcp.request_bytes, tcp.response_bytes].map(units::bytes));
        values.extend(cells::refusal_cells(row.refusals, &refusals));
        values
    });
    super::table(&header, names.len(), rows)
}

/// Adds `host` and `port`, which are null for the other hosts.
pub(super) fn add_host(object: &mut Value, label: &str) {
    let (host, port) = host_and_port(label).unzip();
    object["host"] = json!(host.map(|host| host.to_string()));
    object["port"] = json!(port);
}

/// Says that a release keeps some calls to hosts from showing, if that is so.
pub fn warning(proxies_without_hosts: Option<u32>) -> Option<String> {
    let (who, remedy) = match proxies_without_hosts {
        Some(0) => return None,
        Some(1) => ("1 proxy is".to_owned(), "see `borough update`"),
        Some(count) => (format!("{count} proxies are"), "see `borough update`"),
        None => ("the plane is".to_owned(), "upgrade it"),
    };
    Some(format!("warning: {who} too old to count the calls that leave the mesh; {remedy}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_planes_hostile_host_name_reaches_neither_the_terminal_nor_a_program() {
        let name = "a\x1b[2J\n.test:443";
        let row = HostRow { names: vec![name.into()], tcp: TcpFigures::default(), refusals: &[] };
        let table = table(&["HOST"], &[row]);
        assert!(table.lines().count() == 2 && !table.contains('\x1b'), "{table}");
        let mut object = json!({});
        add_host(&mut object, name);
        assert_eq!(object, json!({"host": null, "port": null}));
    }

    #[test]
    fn a_plane_that_knows_no_hosts_is_not_taken_for_one_that_saw_none() {
        assert!(warning(None).is_some_and(|text| text.contains("the plane is too old")));
        assert_eq!(warning(Some(0)), None);
    }
}
