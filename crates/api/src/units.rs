//! Numbers, times and sizes as people read them, in the CLI and in the dashboard.

use std::time::Duration;

/// Stands on a page for a number that is not known.
pub const NOTHING: &str = "–";

pub fn seconds(duration: Option<prost_types::Duration>) -> f64 {
    duration.map_or(0.0, |duration| duration.seconds as f64 + f64::from(duration.nanos) / 1e9)
}

pub fn as_millis(duration: Option<prost_types::Duration>) -> Option<f64> {
    Some(Duration::try_from(duration?).ok()?.as_micros() as f64 / 1000.0)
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

/// A latency with no space in it, for a terminal's columns.
pub fn compact_latency(millis: f64) -> String {
    match millis {
        ..0.9995 => format!("{:.0}µs", millis * 1000.0),
        ..99.95 => format!("{millis:.1}ms"),
        ..999.5 => format!("{millis:.0}ms"),
        _ => format!("{:.2}s", millis / 1000.0),
    }
}

pub fn bytes(count: u64) -> String {
    let exponent = count.checked_ilog(1024).unwrap_or(0);
    match exponent.checked_sub(1).and_then(|index| "KMGTPE".chars().nth(index as usize)) {
        Some(prefix) => format!("{:.1}{prefix}iB", count as f64 / 1024f64.powi(exponent as i32)),
        None => format!("{count}B"),
    }
}

/// The success rate in percent, or `None` with no requests.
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

/// Like [`percent`], to two decimals. `None` if `whole` is 0.
pub fn fine_percent(part: u64, whole: u64) -> Option<String> {
    let hundredths = (u128::from(part) * 10_000).checked_div(whole.into())?;
    Some(format!("{}.{:02}%", hundredths / 100, hundredths % 100))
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn latencies_and_sizes_take_the_unit_that_keeps_them_short() {
        let latencies = [0.25, 1.0, 99.96, 2500.0].map(compact_latency);
        assert_eq!(latencies, ["250µs", "1.0ms", "100ms", "2.50s"]);
        assert_eq!([0, 1023, 1536, u64::MAX].map(bytes), ["0B", "1023B", "1.5KiB", "16.0EiB"]);
    }

    #[test]
    fn a_fine_percentage_is_rounded_down() {
        assert_eq!(fine_percent(999_999, 1_000_000).unwrap(), "99.99%");
        assert_eq!(fine_percent(1, 1).unwrap(), "100.00%");
        assert_eq!(fine_percent(0, 0), None);
    }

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
