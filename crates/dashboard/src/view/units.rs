//! Figures and names, as people read them.

use borough_api::v1::Resource;

pub const NOTHING: &str = "–";

pub fn seconds(duration: Option<prost_types::Duration>) -> f64 {
    duration.map_or(0.0, |it| it.seconds as f64 + f64::from(it.nanos) / 1e9)
}

/// About three digits, and never 0 for something that happened.
pub fn number(value: f64) -> String {
    match value {
        0.0 => "0".to_owned(),
        ..0.01 => "<0.01".to_owned(),
        ..0.995 => format!("{value:.2}"),
        ..99.95 => format!("{value:.1}"),
        ..9999.5 => format!("{value:.0}"),
        ..999_500.0 => format!("{:.0}k", value / 1e3),
        _ => format!("{:.1}M", value / 1e6),
    }
}

pub fn rate(per_second: f64) -> String {
    format!("{}/s", number(per_second))
}

pub fn latency(millis: Option<f64>) -> String {
    match millis {
        None => NOTHING.to_owned(),
        Some(millis @ ..999.5) => format!("{} ms", number(millis)),
        Some(millis) => format!("{} s", number(millis / 1e3)),
    }
}

/// In percent. `None` with no requests.
pub fn success(requests: u64, failures: u64) -> Option<f64> {
    (requests > 0).then(|| 100.0 * requests.saturating_sub(failures) as f64 / requests as f64)
}

/// Rounded down, so that 100% means that nothing failed.
pub fn percent(value: f64) -> String {
    if value >= 100.0 {
        "100%".to_owned()
    } else {
        format!("{:.1}%", (value * 10.0).floor() / 10.0)
    }
}

pub fn span(seconds: f64) -> String {
    let seconds = seconds.round() as u64;
    match (seconds / 60, seconds % 60) {
        (0, seconds) => format!("{seconds} s"),
        (minutes, 0) | (minutes @ 5.., _) => format!("{minutes} min"),
        (minutes, seconds) => format!("{minutes} min {seconds} s"),
    }
}

pub fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

/// As the CLI writes an identity: `NAMESPACE/sa/NAME[@PEER]`. Else `NAMESPACE/NAME`.
pub fn full_name(resource: &Resource) -> String {
    let Resource { kind, namespace, name, peer } = resource;
    let at = if peer.is_empty() { "" } else { "@" };
    match kind.as_str() {
        "ServiceAccount" => format!("{namespace}/sa/{name}{at}{peer}"),
        "Namespace" => format!("ns/{name}{at}{peer}"),
        "Service" => format!("{namespace}/svc/{name}"),
        "Outside" => "outside the mesh".to_owned(),
        _ => format!("{namespace}/{name}"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rounding_hides_neither_a_failure_nor_a_call() {
        let shown = |failures| success(1_000_000, failures).map(percent).unwrap();
        assert_eq!([0, 1, 50_000, u64::MAX].map(shown), ["100%", "99.9%", "95.0%", "0.0%"]);
        assert_eq!(success(0, 0), None);
        assert_eq!(
            [0.0, 0.001, 0.5, 12.34, 12_345.0].map(number),
            ["0", "<0.01", "0.50", "12.3", "12k"]
        );
    }
}
