//! Figures for people, and the parts of JSON that several commands share.

use std::time::Duration;

use borough_api::{
    refusals,
    v1::{Refusals, Resource, TcpFigures},
};
use serde_json::{Value, json};

pub(super) const NOTHING: &str = "-";

pub(super) fn millis(millis: f64) -> String {
    match millis {
        ..0.9995 => format!("{:.0}µs", millis * 1000.0),
        ..99.95 => format!("{millis:.1}ms"),
        ..999.5 => format!("{millis:.0}ms"),
        _ => format!("{:.2}s", millis / 1000.0),
    }
}

pub(super) fn bytes(count: u64) -> String {
    let exponent = count.checked_ilog(1024).unwrap_or(0);
    match exponent.checked_sub(1).and_then(|index| "KMGTPE".chars().nth(index as usize)) {
        Some(prefix) => format!("{:.1}{prefix}iB", count as f64 / 1024f64.powi(exponent as i32)),
        None => format!("{count}B"),
    }
}

/// Rounded down, so that 100% means that nothing failed.
pub(super) fn percent(part: u64, whole: u64) -> String {
    let hundredths = (u128::from(part) * 10_000).checked_div(whole.into());
    hundredths
        .map_or_else(|| NOTHING.to_owned(), |share| format!("{}.{:02}%", share / 100, share % 100))
}

pub(super) fn as_millis(duration: Option<prost_types::Duration>) -> Option<f64> {
    Some(Duration::try_from(duration?).ok()?.as_micros() as f64 / 1000.0)
}

pub(super) fn window_seconds(window: Option<prost_types::Duration>) -> f64 {
    as_millis(window).unwrap_or_default().round() / 1000.0
}

pub(super) fn resource_json(resource: Option<&Resource>) -> Value {
    resource.map(|it| json!({"kind": it.kind, "namespace": it.namespace, "name": it.name, "peer": unless_empty(&it.peer)})).into()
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
        .map(|it| json!({"reason": it.reason, "enforced": it.enforced, "count": it.count}))
        .collect()
}

/// The columns for refusals that some row has, each with whether it is of enforced ones.
pub(super) fn refusal_columns<'a>(
    all: impl Iterator<Item = &'a Refusals> + Clone,
) -> Vec<(&'static str, bool)> {
    [("REFUSED", true), ("WOULD_REFUSE", false)]
        .into_iter()
        .filter(|(_, enforced)| all.clone().any(|it| it.enforced == *enforced))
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn figures_are_short_and_never_flatter() {
        assert_eq!([0.25, 1.0, 99.96, 2500.0].map(millis), ["250µs", "1.0ms", "100ms", "2.50s"]);
        assert_eq!([0, 1023, 1536, u64::MAX].map(bytes), ["0B", "1023B", "1.5KiB", "16.0EiB"]);
        assert_eq!(
            [percent(999_999, 1_000_000), percent(1, 1), percent(0, 0)],
            ["99.99%", "100.00%", "-"]
        );
    }
}
