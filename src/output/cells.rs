//! The cells of tables, and the parts of JSON, that several commands share.

use borough_api::{
    refusals, units,
    v1::{Refusals, Resource, TcpFigures},
};
use serde_json::{Value, json};

pub(super) const NOTHING: &str = "-";

/// The share of successes, or [`NOTHING`] with no requests.
pub(super) fn percent(part: u64, whole: u64) -> String {
    units::fine_percent(part, whole).unwrap_or_else(|| NOTHING.to_owned())
}

pub(super) fn window_seconds(window: Option<prost_types::Duration>) -> f64 {
    units::as_millis(window).unwrap_or_default().round() / 1000.0
}

pub(super) fn resource_json(resource: Option<&Resource>) -> Value {
    resource.map(|resource| json!({"kind": resource.kind, "namespace": resource.namespace, "name": resource.name, "peer": unless_empty(&resource.peer)})).into()
}

pub(super) fn tcp_json(tcp: TcpFigures) -> Value {
    json!({
        "open": tcp.open,
        "opened": tcp.opened,
        "failed": tcp.failed,
        "requestBytes": tcp.request_bytes,
        "responseBytes": tcp.response_bytes,
    })
}

pub(super) fn refusals_json(refusals: &[Refusals]) -> Value {
    refusals
        .iter()
        .map(|refusals| json!({"reason": refusals.reason, "enforced": refusals.enforced, "count": refusals.count}))
        .collect()
}

/// The columns for refusals that some row has, each with whether it is of enforced ones.
pub(super) fn refusal_columns<'a>(
    all: impl Iterator<Item = &'a Refusals> + Clone,
) -> Vec<(&'static str, bool)> {
    [("REFUSED", true), ("WOULD_REFUSE", false)]
        .into_iter()
        .filter(|(_, enforced)| all.clone().any(|refusals| refusals.enforced == *enforced))
        .collect()
}

pub(super) fn refusal_cells(refusals: &[Refusals], columns: &[(&str, bool)]) -> Vec<String> {
    columns
        .iter()
        .map(|(_, enforced)| {
            refusals::in_words(refusals, *enforced).unwrap_or_else(|| NOTHING.to_owned())
        })
        .collect()
}

/// protobuf's empty string is JSON's null.
pub(super) fn unless_empty(text: &str) -> Option<&str> {
    Some(text).filter(|text| !text.is_empty())
}
