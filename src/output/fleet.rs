//! What `fleet` prints.

use std::time::SystemTime;

use borough_api::fleet::{Finding, Metrics, Report, Snapshot, Status, Summary};
use borough_api::units;
use serde_json::{Map, Value, json};

use super::cells::{self, NOTHING};

const HEADER: [&str; 11] = [
    "CONTEXT",
    "PLANE",
    "STATUS",
    "VERSION",
    "MEMBERS",
    "PROXIES",
    "ROOT",
    "ISSUER",
    "RPS",
    "SUCCESS",
    "WORST_P99",
];
/// The most findings that the text shows for one plane. JSON has all.
const FINDINGS_SHOWN: usize = 5;

pub fn text(reports: &[Report], now: SystemTime) -> String {
    let rows = reports.iter().map(|Report { entry, status, snapshot, .. }| {
        let names = [entry.context.clone(), entry.plane.to_string(), status.as_str().to_owned()];
        let unknown = || std::array::from_fn(|_| NOTHING.to_owned());
        names
            .into_iter()
            .chain(snapshot.as_ref().map_or_else(unknown, |snapshot| row_of(snapshot, now)))
    });
    let mut paragraphs = vec![super::table(&HEADER, 4, rows)];
    paragraphs.extend(troubles(reports));
    paragraphs.push(summary(reports));
    paragraphs.join("\n\n") + "\n"
}

fn row_of(snapshot: &Snapshot, now: SystemTime) -> [String; 8] {
    let total = &snapshot.total;
    let read = snapshot.namespaces.len();
    [
        snapshot.version.clone(),
        format!("{read}/{}", read + snapshot.left_out + snapshot.unanswered),
        format!("{}/{}", total.connected, total.proxies),
        time_left(snapshot.root_expiry, now),
        time_left(snapshot.issuer_expiry, now),
        format!("{:.1}", total.requests_per_second),
        cells::percent(total.successes(), total.requests),
        total.worst_p99.map_or_else(|| NOTHING.to_owned(), units::compact_latency),
    ]
}

/// Rounded down.
fn time_left(expiry: Option<SystemTime>, now: SystemTime) -> String {
    match expiry.map(|expiry| expiry.duration_since(now).map(|left| left.as_secs() / 60)) {
        None => NOTHING.to_owned(),
        Some(Err(_)) => "expired".to_owned(),
        Some(Ok(minutes @ ..120)) => format!("{minutes}m"),
        Some(Ok(minutes @ ..2880)) => format!("{}h", minutes / 60),
        Some(Ok(minutes)) => format!("{}d", minutes / 1440),
    }
}

/// A context that does not work is told of once, for all its planes.
fn troubles(reports: &[Report]) -> Vec<String> {
    let mut groups = Vec::<(&Report, Vec<String>)>::new();
    for report in reports.iter().filter(|report| !report.findings.is_empty()) {
        let plane = report.entry.plane.to_string();
        match groups.iter_mut().find(|(first, _)| {
            first.findings == report.findings && first.entry.context == report.entry.context
        }) {
            Some((_, planes)) => planes.push(plane),
            None => groups.push((report, vec![plane])),
        }
    }
    groups.iter().map(|(report, planes)| trouble(report, &planes.join(", "))).collect()
}

fn trouble(Report { entry, findings, .. }: &Report, planes: &str) -> String {
    let mut lines = vec![format!("{planes} in {}:", entry.context)];
    let shown = &findings[..findings.len().min(FINDINGS_SHOWN)];
    for alike in shown.chunk_by(|one, other| one.command == other.command) {
        for Finding { is_failure, namespace, detail, .. } in alike {
            let place =
                namespace.as_ref().map(|namespace| format!("{namespace}: ")).unwrap_or_default();
            lines.push(format!(
                "  {:<8} {place}{detail}",
                if *is_failure { "FAILED" } else { "warning" }
            ));
        }
        lines.push(format!("{0:<11}{1}:\n{0:<13}{2}", "", alike[0].remedy, alike[0].command));
    }
    if findings.len() > shown.len() {
        lines.push(format!("  and {} more, which -o json lists", findings.len() - shown.len()));
    }
    lines.join("\n")
}

fn summary(reports: &[Report]) -> String {
    let summary = Summary::of(reports);
    let statuses =
        summary.statuses.iter().map(|(status, count)| format!("{count} {}", status.as_str()));
    let mut text = format!(
        "{}: {}.",
        units::count(summary.planes(), "plane"),
        Vec::from_iter(statuses).join(", ")
    );
    for (repeat, first) in &summary.repeats {
        let repeat = &reports[*repeat].entry;
        let first = &reports[*first].entry;
        text += &format!(
            " {} in {} is the one in {}, and counts once.",
            repeat.plane, repeat.context, first.context
        );
    }
    if summary.left_out > 0 {
        text += &format!(
            " Left out {} that you may not read.",
            units::count(summary.left_out, "namespace")
        );
    }
    match summary.partial {
        0 => text,
        partial => format!("{text} The traffic of {} is partial.", units::count(partial, "plane")),
    }
}

pub fn json(reports: &[Report]) -> Value {
    let summary = Summary::of(reports);
    let statuses =
        Status::ALL.map(|status| (status.as_str().to_owned(), json!(summary.count(status))));
    let planes = reports.iter().enumerate().map(|(index, report)| {
        let mut plane = plane_json(report);
        plane["sameAs"] = json!(summary.repeats.get(&index));
        plane
    });
    json!({
        "planes": planes.collect::<Value>(),
        "summary": {
            "planes": summary.planes(),
            "statuses": Map::from_iter(statuses),
            "versions": summary.versions,
            "firstExpiry": summary.first_expiry.map(|(expiry, _)| time_json(expiry)),
            "leftOut": summary.left_out,
            "proxies": proxies_json(&summary.total),
            "traffic": traffic_json(&summary.total),
        },
    })
}

/// Every plane has every key. What is not known is null, and never 0.
fn plane_json(Report { entry, status, findings, snapshot }: &Report) -> Value {
    let findings = findings.iter().map(|finding| {
        json!({
            "severity": if finding.is_failure { "failed" } else { "warning" },
            "namespace": finding.namespace,
            "detail": finding.detail,
            "remedy": finding.remedy,
            "command": finding.command,
        })
    });
    let member = |(namespace, metrics): &(_, Metrics)| json!({"namespace": namespace, "proxies": proxies_json(metrics), "traffic": traffic_json(metrics)});
    let snapshot = snapshot.as_ref();
    json!({
        "context": entry.context,
        "plane": entry.plane.to_string(),
        "status": status.as_str(),
        "findings": findings.collect::<Value>(),
        "version": snapshot.map(|snapshot| &snapshot.version),
        "trustDomain": snapshot.map(|snapshot| &snapshot.trust_domain),
        "replicas": snapshot.map(|snapshot| snapshot.replicas),
        "ca": snapshot.map(|snapshot| json!({
            "rootExpiry": snapshot.root_expiry.map(time_json),
            "issuerExpiry": snapshot.issuer_expiry.map(time_json),
            "rotating": snapshot.is_rotating,
        })),
        "windowSeconds": snapshot.map(|snapshot| snapshot.window.as_millis() as f64 / 1000.0),
        "proxies": snapshot.map(|snapshot| proxies_json(&snapshot.total)),
        "traffic": snapshot.map(|snapshot| traffic_json(&snapshot.total)),
        "members": snapshot.map(|snapshot| snapshot.namespaces.iter().map(member).collect::<Value>()),
        "leftOut": snapshot.map(|snapshot| snapshot.left_out),
        "unanswered": snapshot.map(|snapshot| snapshot.unanswered),
    })
}

fn proxies_json(metrics: &Metrics) -> Value {
    json!({"total": metrics.proxies, "connected": metrics.connected, "outdated": metrics.outdated, "versions": metrics.versions})
}

fn traffic_json(metrics: &Metrics) -> Value {
    json!({
        "requests": metrics.requests,
        "failures": metrics.failures,
        "successRate": (metrics.requests > 0).then(|| metrics.successes() as f64 / metrics.requests as f64),
        "requestsPerSecond": metrics.requests_per_second,
        "worstP99Ms": metrics.worst_p99,
        "tcpOpen": metrics.open_connections,
        "refused": metrics.refused,
        "partial": metrics.is_partial,
    })
}

fn time_json(time: SystemTime) -> String {
    prost_types::Timestamp::from(time).to_string()
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use borough_api::fleet::Entry;

    use super::*;

    #[test]
    fn time_left_never_flatters() {
        let at = |minutes: u64| SystemTime::UNIX_EPOCH + Duration::from_secs(minutes * 60);
        let left = |minutes| time_left(Some(at(minutes)), at(1));
        assert_eq!([0, 120, 121, 2880, 4320].map(left), ["expired", "119m", "2h", "47h", "2d"]);
    }

    #[test]
    fn what_repeats_is_said_once_and_many_findings_are_cut_short() {
        let finding = |number: usize| Finding {
            is_failure: number == 0,
            namespace: None,
            detail: format!("trouble {number}"),
            remedy: "Run".into(),
            command: "borough check".into(),
        };
        let report = |plane: &str| Report {
            entry: Entry::new("eu", plane.parse().unwrap()),
            status: Status::Failing,
            findings: (0..7).map(finding).collect(),
            snapshot: None,
        };
        let [text] = troubles(&["a/main", "b/main"].map(report)).try_into().unwrap();
        let lines = Vec::from_iter(text.lines().map(str::trim));
        assert_eq!(
            lines[..3],
            ["a/main, b/main in eu:", "FAILED   trouble 0", "warning  trouble 1"]
        );
        assert_eq!(lines[6..], ["Run:", "borough check", "and 2 more, which -o json lists"]);
    }
}
